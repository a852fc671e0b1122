/** Runs the agent's code for one order of the site's, and says how it has ended. */

import type { Answer } from "./answer.js";
import { NotSent } from "./errors.js";
import { outcomeOf, requireFinished, requireSuccess } from "./outcomes.js";
import type { OrderMessage, Outcome } from "./protocol.js";
import { type Reviver, reportOf } from "./reports.js";
import type { Request } from "./request.js";
import { detached, scope } from "./scope.js";
import type { Stopwatch } from "./session.js";
import { Timers } from "./timers.js";
import type { Attempt } from "./types.js";
import { camelCased } from "./values.js";

export type OrderCode = (order: Order) => unknown;

const LONGEST_TIMER = 2 ** 31 - 1;
const GRACE = 2; // seconds in which a call can end once it is aborted

export class Order {
  readonly message: OrderMessage;
  /** The worker that it was given to. */
  readonly owner: object;
  readonly attempt?: Attempt;
  readonly timers?: Timers;
  /** Those of its code that have no answer yet. */
  readonly requests = new Set<Request>();
  /** Once it is `dropped`, the site takes no more requests from its code. */
  state: "running" | "ended" | "dropped" = "running";
  /** The id of the last answer that its code was given. */
  after?: number;
  /** Set by a block that is to stay open. */
  suspend = false;
  readonly #began = performance.now();
  readonly #aborted = new AbortController();
  readonly #asked = new Map<Answer, number>();
  readonly #unsent = new Map<Answer, unknown>();
  readonly #failures = new Map<unknown, number>();
  readonly #known: Reviver;
  #thrown: unknown;

  constructor(message: OrderMessage, owner: object, known: Reviver) {
    this.#known = known;
    this.message = message;
    this.owner = owner;
    if (message.op === "run") this.timers = new Timers();
    if (message.op === "tool") {
      this.attempt = { ...camelCased<Attempt>(message.current), signal: this.#aborted.signal };
    }
  }

  /** Whether somebody waits for its code to end, even if the site no longer does. */
  get mustEnd(): boolean {
    return this.message.op === "tool" || this.message.op === "block";
  }

  /** Whether a tool has ignored its timeout. */
  get isOverdue(): boolean {
    const { timeout } = this.message as Limits;
    return performance.now() - this.#began > ((timeout ?? Infinity) + GRACE) * 1000;
  }

  noteRequest(request: Request): void {
    request.answer.silence();
    this.#asked.set(request.answer, request.id);
    this.requests.add(request);
  }

  /** For a call that was refused here, so that the site knows nothing of it. */
  noteUnsent(answer: Answer, error: unknown): void {
    answer.silence();
    this.#unsent.set(answer, error);
  }

  noteFailure(error: unknown, id: number): void {
    this.#failures.set(error, id);
  }

  abort(reason?: unknown): void {
    this.#aborted.abort(reason);
  }

  drop(): void {
    if (this.state === "running") this.state = "dropped";
    this.timers?.stop();
  }

  /** `age` runs from when the `listen` that brought the order left. It never rejects. */
  async carryOut(code: OrderCode, age: Stopwatch): Promise<Outcome> {
    const { message } = this;
    const { timeout, start_within: within } = message.op === "tool" ? message : ({} as Limits);
    const timer = timeout == null ? undefined : detached(() => this.#abortAfter(timeout));
    let outcome: Outcome;
    try {
      const value = await scope.run({ order: this, tenant: message.tenant ?? undefined }, () => {
        if (within != null && age() >= within) throw new NotSent("its order came too late");
        return code(this);
      });
      requireFinished(value);
      for (const [answer, error] of this.#unsent) if (!answer.isSeen) throw error;
      if (message.op !== "run") requireSuccess(value);
      outcome = { ...outcomeOf(value), ...(this.suspend && { suspend: true }) };
    } catch (error) {
      const id = this.#failures.get(error);
      this.#thrown = error;
      outcome = { error: id === undefined ? reportOf(error, this.#known) : { id } };
    }
    clearTimeout(timer);
    this.timers?.stop();
    if (this.state === "running") this.state = "ended";
    const unseen = [...this.#asked].filter(([answer]) => !answer.isSeen).map(([, id]) => id);
    return unseen.length ? { ...outcome, unseen } : outcome;
  }

  /** The same outcome for a later session, to which the ids of this one mean nothing. */
  standalone(outcome: Outcome): Outcome {
    const isById = outcome.error && "id" in outcome.error;
    return isById ? { ...outcome, error: reportOf(this.#thrown, this.#known) } : outcome;
  }

  #abortAfter(seconds: number): NodeJS.Timeout {
    const words = `The call took over ${seconds} seconds.`;
    const abort = () => this.abort(new DOMException(words, "TimeoutError"));
    return setTimeout(abort, Math.min(seconds * 1000, LONGEST_TIMER));
  }
}

interface Limits {
  timeout?: number;
  start_within?: number;
}
