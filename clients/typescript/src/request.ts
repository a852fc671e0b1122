/** One request to the site, from when it is made until it has an answer. */

import { AsyncResource } from "node:async_hooks";
import { randomBytes } from "node:crypto";
import { Answer } from "./answer.js";
import { Held, Unavailable } from "./errors.js";
import type { Order, OrderCode } from "./order.js";
import { scope } from "./scope.js";
import type { Outgoing } from "./session.js";
import type { Json } from "./types.js";
import { digest, type Fields } from "./values.js";

export interface Asked {
  /** Its `op`, and the fields of that. */
  message: Fields & { op: string };
  /** Runs the order that belongs to it, where no declaration can. */
  code?: OrderCode;
  /** Makes the caller's result of the answer's value. */
  read?: (value: Json) => unknown;
  /** Cancels it. */
  signal?: AbortSignal | undefined;
}

const EFFECTS = new Set(["call", "workflow", "model_call"]);
const RECORDS = new Set(["start", "signal", "send", "ask"]);

export class Request {
  readonly answer = Answer.pending();
  readonly order = scope.getStore()?.order;
  readonly tenant = scope.getStore()?.tenant;
  readonly made = performance.now();
  /** The caller's async context, in which its orders run. */
  readonly context = new AsyncResource("onceward");
  /** The order of this app in whose code it is made. */
  inside?: Order;
  token?: string;
  #outgoing?: Outgoing;
  #leftEarlier = false;

  constructor(
    readonly id: number,
    readonly asked: Asked,
  ) {}

  get outgoing(): Outgoing | undefined {
    return this.#outgoing;
  }

  set outgoing(outgoing: Outgoing | undefined) {
    this.#leftEarlier = this.hasLeft;
    this.#outgoing = outgoing;
  }

  /** Whether any session of the site's may have had it. */
  get hasLeft(): boolean {
    return this.#leftEarlier || this.#outgoing?.left === true;
  }

  /** Whether a new session may be asked the same. */
  get isRepeatable(): boolean {
    const { op, retry } = this.asked.message;
    return !this.inside && (!this.hasLeft || !(op === "begin" || retry));
  }

  get message(): Fields {
    const { id, inside, tenant, token, asked } = this;
    const message: Fields = { ...asked.message, id, tenant, token };
    if (inside) return { ...message, in: inside.message.order, after: inside.after };
    if (this.#leftEarlier && typeof message.seconds === "number") {
      message.seconds = Math.max(0, message.seconds - (performance.now() - this.made) / 1000);
    }
    return message;
  }

  /** What is known of it if it gets no answer. */
  get prospects(): string {
    const { op, name, destination, workflow_id: id } = this.asked.message;
    if (!this.hasLeft) return "Nothing was sent for this call.";
    if (op === "begin") return `The block ${id} may be open still. Enter it again to find out.`;
    if (!EFFECTS.has(op) && !RECORDS.has(op)) return "The call got no answer.";
    const what = name ?? `the message to ${destination}`;
    const again = this.token ? "in this process, or anywhere if it has a key" : "in a re-run";
    return (
      `The outcome of ${what} is unknown: it may have happened, or may still. Do not repeat it ` +
      `in another form. The same call is safe ${again}.`
    );
  }

  /** The error for its caller if the site cannot be asked, as `why` says. */
  unanswered(why: string): Error {
    const words = `${why} ${this.prospects}`;
    const mayHaveActed = this.hasLeft && !this.inside && EFFECTS.has(this.asked.message.op);
    return mayHaveActed ? Object.assign(new Held(words), { reason: why }) : new Unavailable(words);
  }
}

/** Tokens stand in for missing keys. One whose caller missed the outcome serves the next call. */
export class Tokens {
  readonly #kept = new Map<string, string[]>();

  take(request: Request): string {
    const name = this.#kept.size ? nameOf(request) : "";
    const token = this.#kept.get(name)?.shift();
    if (!this.#kept.get(name)?.length) this.#kept.delete(name);
    return token ?? randomBytes(16).toString("hex");
  }

  keep(request: Request): void {
    const { op, key } = request.asked.message;
    const needsOne = key == null && op !== "model_call" && (EFFECTS.has(op) || RECORDS.has(op));
    if (!request.token || !needsOne) return;
    const name = nameOf(request);
    this.#kept.set(name, [...(this.#kept.get(name) ?? []), request.token]);
  }
}

function nameOf({ asked, tenant }: Request): string {
  const { seconds: _seconds, time: _time, ...identity } = asked.message;
  return digest([identity, tenant]);
}
