/** Keeps what only this process knows, because its session may die before recording that. */

import type { Outgoing, Session } from "./session.js";
import type { Fields } from "./values.js";

const KEPT_FOR = 60_000;

interface Proof {
  late: Fields;
  since: number;
  isTaken: () => boolean;
}

export class Proofs {
  #proofs: Proof[] = [];

  get isEmpty(): boolean {
    return !this.#proofs.length;
  }

  /** Whether the site has been told of them all. */
  get areTaken(): boolean {
    return this.#proofs.every((proof) => proof.isTaken());
  }

  /** `late` are the fields of its report, and `isTaken` says whether the site has it otherwise. */
  add(late: Fields, isTaken: () => boolean): void {
    const since = performance.now();
    const needed = this.#proofs.findIndex((one) => since - one.since < KEPT_FOR || !one.isTaken());
    this.#proofs.splice(0, needed < 0 ? this.#proofs.length : needed);
    this.#proofs.push({ late: { op: "late", ...late }, since, isTaken });
  }

  tell(session: Session): void {
    for (const proof of this.#proofs) proof.isTaken = takenOf(session.tell(proof.late));
  }

  clear(): void {
    this.#proofs = [];
  }
}

export function takenOf(outgoing: Outgoing | undefined): () => boolean {
  return () => outgoing?.taken === true;
}
