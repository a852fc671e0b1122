/** Makes an app's requests and carries out its orders, through one session after another. */

import { Answer } from "./answer.js";
import { Connection, type Owner } from "./connection.js";
import { Held, Invalid, Misconfigured, TimeoutError, Unavailable } from "./errors.js";
import { Order, type OrderCode } from "./order.js";
import { Proofs } from "./proofs.js";
import type { Answered, Incoming, OrderMessage, Outcome } from "./protocol.js";
import type { Declaration, Registry } from "./registry.js";
import { type Asked, Request, Tokens } from "./request.js";
import { detached, scope } from "./scope.js";
import type { Outgoing, Session, Stopwatch } from "./session.js";
import type { AppOptions } from "./types.js";
import type { Fields } from "./values.js";

const MINUTE = 60_000;
const LAST_WORD = 500; // milliseconds for which a site that is away is told of a close
const LARGEST_REQUEST = 1_000_000;
const QUERIES = new Set(["status", "holds"]);

interface Closing {
  done: Answer<void>;
  /** By the program, and not because it has run out of work. */
  isAsked: boolean;
  since: number;
}

export class Worker implements Owner {
  readonly #registry: Registry;
  readonly #connection: Connection;
  readonly #patience: number;
  readonly #tokens = new Tokens();
  readonly #requests = new Map<number, Request>();
  readonly #declaring = new Map<number, Declaration>();
  readonly #orders = new Map<number, Order>();
  /** The tools that are running, also those whose session has ended. */
  readonly #calls = new Set<Order>();
  readonly #proofs = new Proofs();
  #lastId = 0;
  #callers = 0;
  #serving: Answer<void> | undefined;
  #closing: Closing | undefined;
  /** The site could not be had, so no session is opened only to report. */
  #isStuck = false;
  #watch: NodeJS.Timeout | undefined;
  #warned = "";

  constructor(registry: Registry, options: AppOptions) {
    this.#registry = registry;
    this.#connection = new Connection(options, this);
    this.#patience = (options.patience ?? 60) * 1000;
  }

  declare(declaration: Declaration): void {
    this.#registry.add(declaration);
    const { session } = this.#connection;
    if (!session) return;
    this.#declaring.set(++this.#lastId, declaration);
    session.tell({ op: "declare", id: this.#lastId, declaration: declaration.fields });
  }

  hasDeclared(kind: string, name: string): boolean {
    return this.#registry.has(kind, name);
  }

  /** What `prepare` throws is the answer. Return this promise as it is, so that it can be seen. */
  request<T>(prepare: () => Asked): Promise<T> {
    try {
      const request = new Request(++this.#lastId, prepare());
      const declaration = this.#registry.neededBy(request.asked.message);
      const called = declaration?.fields ?? asBuiltIn(request.asked.message);
      if (called) scope.getStore()?.watcher?.onCall(called, request.answer);
      this.#submit(request);
      return request.answer as Answer<T>;
    } catch (error) {
      const answer = Answer.pending<T>();
      scope.getStore()?.order?.noteUnsent(answer as Answer, error);
      answer.reject(error);
      return answer;
    }
  }

  serve(): Promise<void> {
    this.#connection.prepare();
    this.#serving ??= Answer.pending();
    this.onChange();
    return this.#serving;
  }

  close(isAsked = true): Promise<void> {
    if (!this.#closing) this.#connection.session?.tell({ op: "close" });
    this.#closing ??= { done: Answer.pending(), isAsked, since: performance.now() };
    this.#closing.isAsked ||= isAsked;
    const { done } = this.#closing;
    this.onChange();
    return done;
  }

  #submit(request: Request): void {
    const { order, asked } = request;
    asked.signal?.throwIfAborted();
    if (order?.owner === this) {
      if (order.state === "running") request.inside = order;
      else if (order.state === "dropped" && !order.mustEnd) return;
      else if (!QUERIES.has(asked.message.op)) throw tooLate(order);
    } else if (order && order.message.op !== "tool" && !QUERIES.has(asked.message.op)) {
      throw new Invalid("One app's workflow cannot call another app. Do that in a tool.");
    }
    if (Buffer.byteLength(JSON.stringify(asked.message)) > LARGEST_REQUEST) {
      throw new Invalid("The call is too large: with its key, it takes about 1 MiB.");
    }
    if (request.inside) {
      request.inside.noteRequest(request);
    } else {
      if (this.#closing?.isAsked) throw new Unavailable("The app is closing. Nothing was sent.");
      this.#connection.prepare();
      request.token = this.#tokens.take(request);
      this.#callers += 1;
    }
    this.#requests.set(request.id, request);
    if (request.inside || !this.#closing) {
      request.outgoing = this.#connection.session?.tell(request.message);
    }
    this.#cancelOnAbort(request);
    this.onChange();
  }

  #cancelOnAbort(request: Request): void {
    const { signal } = request.asked;
    if (!signal) return;
    const cancel = () => {
      if (!this.#requests.has(request.id)) return;
      if (request.outgoing) this.#connection.session?.tell({ op: "cancel", id: request.id });
      request.answer.isSeen = true;
      this.#giveUp(request, signal.reason);
      this.onChange();
    };
    const release = () => signal.removeEventListener("abort", cancel);
    signal.addEventListener("abort", cancel);
    Promise.prototype.then.call(request.answer, release, release);
  }

  #remove(request: Request): void {
    if (this.#requests.delete(request.id) && !request.inside) this.#callers -= 1;
    request.inside?.requests.delete(request);
  }

  #giveUp(request: Request, error: unknown): void {
    this.#remove(request);
    this.#tokens.keep(request);
    request.answer.reject(error);
  }

  opening(): Fields {
    return this.#registry.opening();
  }

  onMessage(message: Incoming, age: Stopwatch): void {
    switch (message.op) {
      case "answer":
        this.#answer(message);
        break;
      case "abort":
        this.#orders.get(message.order)?.abort();
        break;
      case "drop":
        this.#drop(this.#orders.get(message.order), "The site has ended this turn.");
        break;
      case "probe": {
        const order = this.#orders.get(message.order);
        const idle = !!order && !order.timers?.areLive && order.requests.size > 0;
        this.#connection.session?.tell({ op: "probed", probe: message.probe, idle });
        break;
      }
      default:
        // A later site may send more than this package knows.
        if ("order" in message) void this.#carryOut(message, age);
    }
    this.onChange();
  }

  #answer({ id, value = null, error: failure, receipt }: Answered): void {
    const error = failure && this.#registry.reviver.ofFailure(failure);
    const declaration = this.#declaring.get(id);
    if (declaration && failure) {
      declaration.refusal = error;
      this.#warn(failure.message);
    }
    this.#declaring.delete(id);
    const request = this.#requests.get(id);
    if (!request) return;
    this.#remove(request);
    if (request.inside) request.inside.after = id;
    const { session } = this.#connection;
    if (receipt) {
      const heard = { op: "heard", receipt };
      this.#proofs.add(heard, session?.tell(heard));
    }
    const lacked = this.#registry.reviver.lackedFor(failure?.report);
    if (lacked && request.inside?.message.op === "run") {
      this.#halt(request.inside, `An earlier run met a ${lacked}, which errors no longer lists.`);
    } else if (failure) {
      const isOpen = [Held, Unavailable, TimeoutError].some((kind) => error instanceof kind);
      if (isOpen) this.#tokens.keep(request);
      request.inside?.noteFailure(error, id);
      request.answer.reject(this.#registry.neededBy(request.asked.message)?.refusal ?? error);
    } else {
      request.answer.resolve(request.asked.read ? request.asked.read(value) : value);
    }
  }

  async #carryOut(message: OrderMessage, age: Stopwatch): Promise<void> {
    const order = new Order(message, this, this.#registry.reviver);
    const request = this.#requests.get(message.for ?? 0);
    const code: OrderCode = () => this.#registry.run(order, request?.asked.code);
    const carryOut = () => order.carryOut(code, age);
    this.#orders.set(message.order, order);
    if (message.op === "tool") this.#calls.add(order);
    const outcome = await (request ? request.context.runInAsyncScope(carryOut) : carryOut());
    this.#calls.delete(order);
    this.#report(order, outcome);
    if (order.requests.size) {
      // The site may yet order a step for one of them, and need never answer the others.
      setTimeout(
        () => this.#orphan(order, "The code that made this call has ended."),
        MINUTE,
      ).unref();
    }
    this.onChange();
  }

  #report(order: Order, outcome: Outcome): void {
    const { message } = order;
    const { session } = this.#connection;
    let outgoing: Outgoing | undefined;
    if (order.state === "ended") {
      this.#orders.delete(message.order);
      outgoing = session?.tell({ op: "done", order: message.order, ...outcome });
    }
    if (message.op !== "tool" || message.attempt == null) return;
    const late = { op: "late", attempt: message.attempt, ...order.standalone(outcome) };
    this.#proofs.add(late, outgoing ?? session?.tell(late));
  }

  /** Ends a run as a bug, without a word to its code, which would take another path. */
  #halt(order: Order, message: string): void {
    const error = { types: ["Invalid"], message, nature: "bug" };
    this.#connection.session?.tell({ op: "done", order: order.message.order, error });
    this.#drop(order, message);
  }

  #drop(order: Order | undefined, why: string): void {
    if (!order) return;
    this.#orders.delete(order.message.order);
    order.drop();
    this.#orphan(order, why);
  }

  /** A workflow function stops where it stands, since an error would send it down another path. */
  #orphan(order: Order, why: string): void {
    for (const request of order.requests) {
      this.#remove(request);
      if (order.mustEnd) request.answer.reject(request.unanswered(why));
    }
  }

  onEnd(error?: Error): void {
    const why = error?.message ?? "The session with the site has ended.";
    const closing = this.#closing;
    for (const order of [...this.#orders.values()]) this.#drop(order, why);
    this.#declaring.clear();
    for (const request of [...this.#requests.values()]) {
      if (request.inside) this.#orphan(request.inside, why);
      else if (error) this.#giveUp(request, refusal(request, error));
      else if (closing?.isAsked) this.#giveUp(request, request.unanswered("The app has closed."));
      else if (!request.isRepeatable) this.#giveUp(request, request.unanswered(why));
      request.outgoing = undefined;
    }
    if (error && this.#serving && !this.#connection.hasWorked) {
      this.#serving.reject(error);
      this.#serving = undefined;
    } else if (error && this.#serving) {
      this.#warn(why);
    }
    // A session that was not told to close may have died before it recorded them.
    if (closing && this.#proofs.areTaken) this.#proofs.clear();
    // If the site cannot take one of them, it would end every later session too.
    if (error instanceof Invalid) this.#proofs.clear();
    if (error && (closing || !this.#serving)) this.#isStuck = true;
    this.onChange();
  }

  /** Opens or gives up a session as the work requires, and keeps the process alive for it. */
  onChange(): void {
    const connection = this.#connection;
    const closing = this.#closing;
    if (closing && this.#isPointless(closing.since)) {
      this.#isStuck = true;
      connection.abandon();
      return;
    }
    if (!connection.session) {
      const mustReport = !this.#proofs.isEmpty && !this.#isStuck;
      if (closing && !mustReport && !(closing.isAsked && this.#isCalling)) this.#closed(closing);
      const isWanted = !this.#closing && (this.#callers || this.#serving);
      if (mustReport || isWanted) this.#resume(connection.open());
      this.#isStuck &&= !connection.session;
    }
    if (this.#callers || this.#serving || this.#closing) {
      this.#watch ??= detached(() => setInterval(() => this.#checkPatience(), 100));
    } else {
      clearInterval(this.#watch);
      this.#watch = undefined;
    }
  }

  /** A call that has outrun its timeout may never end. */
  get #isCalling(): boolean {
    return [...this.#calls].some((order) => !order.isOverdue);
  }

  /** Whether a session that is closing has nothing to say that is worth waiting for the site. */
  #isPointless(since: number): boolean {
    const { session, outage } = this.#connection;
    if (!session) return false;
    const isAtWork = this.#isCalling || [...this.#orders.values()].some((order) => order.mustEnd);
    const patience = isAtWork || !this.#proofs.areTaken ? this.#patience : LAST_WORD;
    return !!outage && performance.now() - Math.max(since, outage.since) > patience;
  }

  #closed(closing: Closing): void {
    this.#closing = undefined;
    this.#connection.rest();
    if (closing.isAsked) {
      this.#serving?.resolve();
      this.#serving = undefined;
    }
    closing.done.resolve();
  }

  #resume(session: Session): void {
    this.#proofs.tell(session);
    if (this.#closing) session.tell({ op: "close" });
    else {
      for (const request of this.#requests.values())
        request.outgoing = session.tell(request.message);
    }
  }

  #checkPatience(): void {
    const { session, outage } = this.#connection;
    if (!session && this.#closing) this.onChange();
    if (!session || !outage) return;
    const isOver = (since: number) => performance.now() - since > this.#patience;
    let mustAbandon = false;
    if (isOver(outage.since)) {
      if (this.#serving) this.#warn(`${outage.why} This worker keeps trying.`);
      for (const request of [...this.#requests.values()]) {
        if (request.inside || !isOver(request.made)) continue;
        mustAbandon ||= !!request.outgoing && !session.withdraw(request.outgoing);
        this.#giveUp(request, request.unanswered(outage.why));
      }
    }
    // Otherwise the site could later act on a request whose caller has gone on without it.
    if (mustAbandon) this.#connection.abandon();
    else this.onChange();
  }

  onIdle(): void {
    void this.close(false);
  }

  #warn(text: string): void {
    if (text !== this.#warned) process.emitWarning(text, "OncewardWarning");
    this.#warned = text;
  }
}

function tooLate(order: Order): Error {
  return order.state === "dropped"
    ? new Unavailable(
        "The session of this tool or block has ended. Nothing was sent for this call.",
      )
    : new Invalid(
        "This call comes from a workflow, a tool or a block that has ended, so nothing was sent. " +
          "Await it there.",
      );
}

/** The site's refusal has no seal, and says nothing about what it has had before. */
function refusal(request: Request, error: Error): Error {
  if (!request.hasLeft) return error;
  return new Misconfigured(`${error.message} ${request.prospects}`, { cause: error });
}

/** A message or a signal, as if it had been declared. */
function asBuiltIn({ op, key }: Fields): Fields | undefined {
  const isEffect = op === "send" || op === "ask" || op === "signal";
  return isEffect ? { kind: op, name: `app.${op}`, key: key != null } : undefined;
}
