/** One run of an agent: asks the site about each of its calls, and stops it at a hold. */

import { setImmediate } from "node:timers/promises";
import { Held, Misconfigured, Refused } from "../errors.js";
import { textOf } from "../options.js";
import type { Order } from "../order.js";
import { outcomeOf } from "../outcomes.js";
import type { ToolOrder } from "../protocol.js";
import { isError } from "../reports.js";
import type { Asked } from "../request.js";
import { scope } from "../scope.js";
import type { Json } from "../types.js";
import { digest, type Fields, isPlain, toJson } from "../values.js";
import type { Contracts, Write } from "./contracts.js";
import { Delegation, stopsRun } from "./delegation.js";
import { type Call, History } from "./history.js";
import { MARK, NOT_SENT } from "./words.js";

export interface RunOptions {
  /** The id of the conversation. Give the same in each of its runs. */
  conversation: string;
  /** Names the user's request, so that a run which delivers it again is no new one. */
  turn?: string;
}

/** One call of a framework's tool. */
export interface Use extends Call {
  /** The tool's own function. */
  code?: object;
  /** What the framework gives the tool, besides the model's input. */
  context: unknown;
  signal?: AbortSignal | undefined;
  run(input: unknown, signal: AbortSignal | undefined): unknown;
}

/** The tool's result, or else words for the model. */
export type Told = { value: unknown } | { text: string; failed: boolean; stopped?: true };

interface Reply {
  value?: Json;
  text?: string;
  failed?: boolean;
  hold?: { kind: string; effect_id: string | null; message: string };
}

export class Run {
  readonly history: History;
  readonly #contracts: Contracts;
  readonly #scope = scope.getStore();
  /** The call of a tool that runs this agent, if any does. */
  readonly #caller: Delegation | undefined;
  readonly #sharesTurn: boolean;
  #stop: { error: unknown } | undefined;

  constructor(contracts: Contracts, options: Partial<RunOptions>, isResume: boolean) {
    const conversation = textOf("The option conversation", options.conversation);
    const turn = options.turn === undefined ? undefined : textOf("The option turn", options.turn);
    this.#contracts = contracts;
    this.history = new History(conversation, turn, isResume);
    const watcher = this.#scope?.watcher;
    this.#caller = watcher instanceof Delegation && !watcher.isOver ? watcher : undefined;
    const outer = this.#caller?.run;
    const isOfSameApp = outer !== undefined && outer.#contracts.app === contracts.app;
    this.#sharesTurn = isOfSameApp && !turn && this.history.nestIn(outer.history);
  }

  /** Throws what has stopped the run, if anything has. */
  requireGoing(): void {
    if (this.#stop) throw this.#stop.error;
  }

  stop(error: Error): void {
    this.#stop ??= { error };
    this.#caller?.stop(error);
  }

  /** Comes before each request to the model, and gives any text to add to that. */
  async beforeModel(): Promise<string | null> {
    this.requireGoing();
    this.history.next();
    return this.#ask({ message: { op: "reminder", place: this.history.place() } });
  }

  /** Throws unless the run may end as a success. */
  async finish(): Promise<void> {
    this.requireGoing();
    // The run around it has the last word, unless that is another tenant's or has gone on.
    if (this.#sharesTurn && this.#isWithinCaller()) return;
    await this.#ask({ message: { op: "finish", place: this.history.place() } });
  }

  #isWithinCaller(): boolean {
    const caller = this.#caller;
    return !!caller && !caller.isOver && caller.run.#scope?.tenant === this.#scope?.tenant;
  }

  allowRepeat(call: Call): Promise<Told> {
    return this.#guarded(call, async () => {
      const message = { op: "allow_repeat", place: this.history.place(call) };
      const id = toJson(String(Object(call.input).effect_id).slice(0, 200), "The effect_id");
      return { value: await this.#ask({ message: { ...message, effect_id: id } }) };
    });
  }

  call(use: Use): Promise<Told> {
    return this.#guarded(use, async () => {
      const write = this.#contracts.writeOf(use.tool, use.code);
      if (write) return this.#write(write, use);
      const delegation = new Delegation(this, use.tool, this.#contracts.delegates(use.tool));
      try {
        return { value: await this.#watched(delegation, () => use.run(use.input, use.signal)) };
      } finally {
        delegation.isOver = true;
      }
    });
  }

  /** For a tool that passes through and yields its values. */
  async *stream(use: Use): AsyncGenerator<Told> {
    if (this.#stop) return yield { text: NOT_SENT, failed: true, stopped: true };
    const delegation = new Delegation(this, use.tool, this.#contracts.delegates(use.tool));
    const values = use.run(use.input, use.signal) as AsyncGenerator;
    try {
      for (;;) {
        const { done, value } = await this.#watched(delegation, () => values.next());
        if (done) return;
        yield { value };
      }
    } catch (error) {
      yield this.#failed(error);
    } finally {
      await this.#watched(delegation, () => values.return(undefined));
      delegation.isOver = true;
    }
  }

  #watched<T>(watcher: Delegation, code: () => T): T {
    return this.#inScope(() => scope.run({ ...scope.getStore(), watcher }, code));
  }

  /** A framework would hand any error to the model, which then tries another way. */
  async #guarded(call: Call, work: () => Promise<Told>): Promise<Told> {
    if (this.#stop) return { text: NOT_SENT, failed: true, stopped: true };
    this.history.add(call);
    try {
      return await work();
    } catch (error) {
      return this.#failed(error);
    }
  }

  /** Throws the error on, unless the run has to stop. */
  #failed(error: unknown): Told {
    if (stopsRun(error)) return this.#stopAt(error);
    if (!this.#stop) throw error;
    return { text: MARK + String(error), failed: true, stopped: true };
  }

  #stopAt(error: Error): Told {
    this.stop(error);
    return { text: MARK + error.message, failed: true, stopped: true };
  }

  async #write({ calls, contract }: Write, use: Use): Promise<Told> {
    await setImmediate(); // so that the history has the other calls of its response
    const given = isPlain(use.input) ? use.input : { input: use.input };
    const args = toJson(given, `The arguments of ${use.tool}`) as Fields;
    const fields = this.#inScope(() => {
      if (contract.key != null && contract.tenant == null) requireNoHiddenOwner(use);
      return calls.of(args, use.context);
    });
    let sent: { result: unknown } | undefined;
    const code = async (order: Order) => {
      const input = corrected(use.input, args, (order.message as ToolOrder).args);
      const signals = [order.attempt?.signal, use.signal].filter((signal) => signal !== undefined);
      try {
        sent = { result: requireNoError(await use.run(input, AbortSignal.any(signals))) };
        return sent.result;
      } catch (error) {
        if (!contract.refusals?.some((kind) => error instanceof kind)) throw error;
        throw new Refused((error as Error).message);
      }
    };
    let reply: Reply;
    try {
      const message = { op: "model_call", ...fields, place: this.history.place(use) };
      reply = await this.#ask<Reply>({ message, code, signal: use.signal });
    } catch (error) {
      // The site words for the model whatever that could mend.
      if (use.signal?.aborted || !isError(error)) throw error;
      return this.#stopAt(error);
    }
    if (reply.hold) {
      const { kind, effect_id: effectId, message } = reply.hold;
      const reason = message.replace(MARK, "");
      return this.#stopAt(Object.assign(new Held(reason), { kind, effectId, reason }));
    }
    // The framework gets the tool's own object, such as an image, if that is what was confirmed.
    const own = sent && outcomeOf(sent.result);
    const isSame = "value" in reply && digest(own?.value) === digest(reply.value);
    if (sent && !reply.failed && (own?.unstorable || isSame)) {
      return { value: sent.result };
    }
    return reply.text == null
      ? { value: reply.value }
      : { text: reply.text, failed: !!reply.failed };
  }

  #ask<T>(asked: Asked): Promise<T> {
    return this.#inScope(() => this.#contracts.app.worker.request<T>(() => asked));
  }

  /** A stream may be read outside the tenant or the block in which its run began. */
  #inScope<T>(code: () => T): T {
    return this.#scope ? scope.run(this.#scope, code) : code();
  }
}

function requireNoHiddenOwner({ tool, context }: Use): void {
  const hasNone = context == null || (isPlain(context) && !Object.keys(context).length);
  if (hasNone || scope.getStore()?.tenant !== undefined) return;
  throw new Misconfigured(
    `${tool} has a key and gets a context, which is no part of that key, so two customers with ` +
      "the same key would share one effect. Say in its contract whose it is, with tenant: " +
      "(args, context) => ..., or that all share it, with tenant: SHARED. Nothing was sent.",
  );
}

/** The framework's own input, with any arguments that an approver has changed. */
function corrected(input: unknown, asked: Fields, ordered: Fields): unknown {
  const changes = Object.entries(ordered).filter(
    ([n, value]) => digest(value) !== digest(asked[n]),
  );
  if (!changes.length) return input;
  return isPlain(input) ? { ...input, ...Object.fromEntries(changes) } : ordered.input;
}

/** An MCP server returns its errors. */
export function requireNoError(result: unknown): unknown {
  const { isError, content = result } = Object(result);
  if (isError !== true || !Array.isArray(content)) return result;
  const text = content.map((part) => part?.text ?? "").join(" ");
  throw new ToolError(text.trim() || "The tool has answered with an error.");
}

class ToolError extends Error {
  override name = "ToolError";
}
