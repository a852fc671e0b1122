/** Watches the app's calls inside a framework's tool that passes through. */

import type { Answer } from "../answer.js";
import { Held, Misconfigured, Unavailable } from "../errors.js";
import type { Watcher } from "../scope.js";
import type { Fields } from "../values.js";
import type { Run } from "./run.js";

export class Delegation implements Watcher {
  /** Work that the tool has started can outlive it. */
  isOver = false;

  constructor(
    readonly run: Run,
    readonly tool: string,
    readonly delegates: boolean,
  ) {}

  onCall(declared: Fields, answer: Answer): void {
    if (this.isOver || declared.model) return;
    const isQuestion = declared.kind === "ask" && !this.delegates;
    if (!(isQuestion || isSafeToRetry(declared))) {
      const error = new Misconfigured(
        `${this.tool} calls ${declared.name}, which has no key, so a model's retry would be a ` +
          `second effect. Give ${declared.name} a key. Nothing was sent.`,
      );
      this.stop(error);
      throw error;
    }
    // Also if the tool catches it, since its model would then try another way.
    Promise.prototype.then.call(answer, undefined, (error) => stopsRun(error) && this.stop(error));
  }

  stop(error: Error): void {
    if (!this.isOver) this.run.stop(error);
  }
}

export function stopsRun(error: unknown): error is Error {
  return [Held, Unavailable, Misconfigured].some((kind) => error instanceof kind);
}

/** Whether a second call of what the app has declared so does no harm. */
export function isSafeToRetry({ kind, key, options }: Fields): boolean {
  const { read_only: isRead, idempotent } = Object(options);
  return Boolean(key || kind === "step" || isRead || idempotent);
}
