/** Keeps what only this process knows, because its session may die before recording that. */

import type { Outgoing, Session } from "./session.js";
import type { Fields } from "./values.js";

const KEPT_FOR = 60_000;

interface Proof {
  message: Fields;
  since: number;
  outgoing: Outgoing | undefined;
}

export class Proofs {
  #proofs: Proof[] = [];

  get isEmpty(): boolean {
    return !this.#proofs.length;
  }

  /** Whether the site has been told of them all. */
  get areTaken(): boolean {
    return this.#proofs.every((proof) => proof.outgoing?.taken);
  }

  /** `message` is for later sessions. `outgoing` tells the present one, if there is any. */
  add(message: Fields, outgoing: Outgoing | undefined): void {
    const since = performance.now();
    const isNeeded = (proof: Proof) => since - proof.since < KEPT_FOR || !proof.outgoing?.taken;
    this.#proofs.push({ message, since, outgoing });
    this.#proofs.splice(0, this.#proofs.findIndex(isNeeded));
  }

  tell(session: Session): void {
    for (const proof of this.#proofs) proof.outgoing = session.tell(proof.message);
  }

  clear(): void {
    this.#proofs = [];
  }
}
