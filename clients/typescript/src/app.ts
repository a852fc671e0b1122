/** The public face: each method states a declaration or a request, and the site decides. */

import { Calls } from "./calls.js";
import { Invalid } from "./errors.js";
import { checked, functionOf, momentOf, plainValues, secondsOf, textOf } from "./options.js";
import type { Order } from "./order.js";
import { Registry, type UserCode } from "./registry.js";
import { declarationOf, declareTool, TOOL_OPTIONS } from "./tools.js";
import type {
  AppOptions,
  Arguments,
  Block,
  BlockOptions,
  Code,
  Hold,
  InboxOptions,
  Json,
  Message,
  NoArguments,
  Result,
  Status,
  StepOptions,
  Tool,
  ToolOptions,
  Workflow,
  WorkflowOptions,
} from "./types.js";
import { camelCased, type Fields, isPlain, toJson } from "./values.js";
import { Worker } from "./worker.js";

const APP_OPTIONS = ["url", "credential", "lease", "patience", "plaintext", "tls", "errors"];
const POLICY = ["require", "onUnsafe"];
const WORKFLOW_VALUES = ["version", "schedule", "timezone", ...POLICY];
const INBOX_VALUES = ["concurrency", "tries", "timeout"];

type Key = string | number;

/** An agent's tools and workflows, whose ledger is at a site. Durations are in seconds. */
export class App {
  /** Scopes the app's keys and workflow ids. */
  readonly name: string;
  /** @internal */
  readonly worker: Worker;
  readonly #registry: Registry;

  constructor(name: string, options?: AppOptions) {
    this.name = textOf("An app's name", name);
    const given: AppOptions = checked("App", options, APP_OPTIONS);
    const lease = secondsOf("lease", given.lease ?? 10);
    if (lease < 1 || lease > 300) throw new Invalid("lease must be 1 to 300 seconds.");
    if (given.patience !== Infinity) secondsOf("patience", given.patience ?? 0);
    this.#registry = new Registry(name);
    this.#registry.reviver.add(given.errors);
    this.worker = new Worker(this.#registry, given);
  }

  /** Declares a function with a side effect. Its options say what its provider guarantees. */
  tool<A extends object = NoArguments, R = unknown>(
    name: string,
    code: Code<A, R>,
  ): Tool<A, Result<R>>;
  tool<A extends object = NoArguments, R = unknown>(
    name: string,
    options: NoInfer<ToolOptions<A, R>> & { returns: false },
    code: Code<A, R>,
  ): Tool<A, null>;
  tool<A extends object = NoArguments, R = unknown>(
    name: string,
    options: NoInfer<ToolOptions<A, R>>,
    code: Code<A, R>,
  ): Tool<A, Result<R>>;
  tool(name: string, ...rest: unknown[]): unknown {
    const [options, code] = declared("tool", name, rest, TOOL_OPTIONS);
    const [declaration, calls] = declareTool(name, options, code);
    this.worker.declare(declaration);
    const ask = (op: string) => (args: unknown) => this.#ask(op, () => calls.of(args));
    return callable(declaration.fields, ask("call"), { onCommit: ask("stage") });
  }

  /** Declares a function with no side effect, whose value a workflow records for its re-runs. */
  step<A extends object = NoArguments, R = unknown>(
    name: string,
    code: Code<A, R>,
  ): (...args: Arguments<A>) => Promise<Result<R>>;
  step<A extends object = NoArguments, R = unknown>(
    name: string,
    options: NoInfer<StepOptions<A>>,
    code: Code<A, R>,
  ): (...args: Arguments<A>) => Promise<Result<R>>;
  step(name: string, ...rest: unknown[]): unknown {
    const [options, code] = declared("step", name, rest, ["secret", "errors"]);
    const calls = new Calls(name, options);
    this.#registry.reviver.add(options.errors as AppOptions["errors"]);
    const fields = { kind: "step", name, secret: calls.declared.secret };
    this.worker.declare({ fields, functions: new Map([["run", code]]) });
    return callable(fields, (args) =>
      this.worker.request(() => {
        const call = calls.of(args);
        return { message: { op: "step", ...call }, code: () => code(structuredClone(call.args)) };
      }),
    );
  }

  /** Declares a saga: if it gives up, its effects are undone. After a crash it is run again. */
  workflow<A extends object = NoArguments, R = unknown>(
    name: string,
    code: Code<A, R>,
  ): Workflow<A, Result<R>>;
  workflow<A extends object = NoArguments, R = unknown>(
    name: string,
    options: NoInfer<WorkflowOptions<A>>,
    code: Code<A, R>,
  ): Workflow<A, Result<R>>;
  workflow(name: string, ...rest: unknown[]): unknown {
    const known = ["key", "tenant", "secret", "checks", "errors", ...WORKFLOW_VALUES];
    const [options, code] = declared("workflow", name, rest, known);
    const { checks = {} } = options;
    this.#registry.reviver.add(options.errors as AppOptions["errors"]);
    if (!isPlain(checks)) throw new Invalid(`The checks of ${name} must be functions by name.`);
    const functions = new Map([["run", code]]);
    for (const [check, one] of Object.entries(checks)) {
      functions.set(`check.${check}`, functionOf(`The check ${check} of ${name}`, one));
    }
    const calls = new Calls(name, options);
    const values = { ...calls.declared, ...plainValues(name, options, WORKFLOW_VALUES) };
    const fields = { kind: "workflow", name, ...values, checks: Object.keys(checks) };
    this.worker.declare({ fields, functions });
    return callable(fields, (args) => this.#ask("workflow", () => calls.of(args)), {
      retry: (args: unknown) => this.#ask("workflow", () => ({ ...calls.of(args), retry: true })),
      start: (args: unknown) => this.#ask("start", () => calls.of(args)),
      startAfter: (when: unknown, args: unknown) =>
        this.#ask("start", () => ({ ...calls.of(args), ...momentOf("The start", when) })),
    });
  }

  /** Declares the handler of a destination's messages. What it returns answers an `ask`. */
  inbox<Payload = Json>(destination: string, handler: (message: Message<Payload>) => unknown): void;
  inbox<Payload = Json>(
    destination: string,
    options: InboxOptions,
    handler: (message: Message<Payload>) => unknown,
  ): void;
  inbox(name: string, ...rest: unknown[]): void {
    const [options, code] = declared("inbox", name, rest, INBOX_VALUES);
    const fields = { kind: "inbox", name, ...plainValues(name, options, INBOX_VALUES) };
    this.worker.declare({ fields, functions: new Map([["run", code]]) });
  }

  /** Enters a block, which is a workflow that cannot be run again. Leaving it commits it. */
  begin<T>(workflowId: string, code: (block: Block) => T): Promise<Awaited<T>>;
  begin<T>(
    workflowId: string,
    options: BlockOptions,
    code: (block: Block) => T,
  ): Promise<Awaited<T>>;
  async begin(id: string, ...rest: unknown[]): Promise<unknown> {
    const known = ["deadline", ...POLICY];
    const [options, code] = declared("block", id, rest, known);
    let turn: Promise<unknown> | undefined;
    const enter = async (order: Order) => {
      const suspend = () => {
        order.suspend = true;
      };
      turn = (async () => code({ id, suspend }))();
      await turn;
    };
    const message = { op: "begin", workflow_id: id, ...plainValues(id, options, known) };
    try {
      await this.worker.request(() => ({ message, code: enter }));
    } catch (error) {
      await turn; // its own error reaches the caller as it is
      throw error;
    }
    return turn;
  }

  /** Waits in a workflow function, through crashes and deploys. */
  sleep(when: number | Date, options?: { signal?: AbortSignal }): Promise<void> {
    return this.worker.request(() => ({
      message: { op: "sleep", ...momentOf("A sleep", when) },
      signal: checked("sleep", options, ["signal"]).signal as AbortSignal | undefined,
      read: () => undefined,
    }));
  }

  /** Waits in a workflow function for a signal, and gives its payload, or throws `TimeoutError`. */
  receive<Payload = Json>(
    name: string,
    options?: { timeout?: number | Date; signal?: AbortSignal },
  ): Promise<Payload> {
    return this.worker.request(() => {
      const { timeout, signal } = checked("receive", options, ["timeout", "signal"]);
      const until = timeout == null ? {} : momentOf("A timeout", timeout);
      const message = { op: "receive", name: textOf("A signal's name", name), ...until };
      return { message, signal: signal as AbortSignal | undefined };
    });
  }

  /** Sends a signal to a workflow, once for each key. */
  signal(
    workflowId: string,
    name: string,
    payload?: unknown,
    options?: { key?: Key },
  ): Promise<null> {
    return this.#ask("signal", () => ({
      ...idOf(workflowId),
      name: textOf("A signal's name", name),
      payload: toJson(payload, "A signal's payload"),
      ...plainValues("signal", checked("signal", options, ["key"]), ["key"]),
    }));
  }

  /** Waits for a workflow's end, also through holds. */
  result<T = Json>(workflowId: string, options?: { timeout?: number }): Promise<T> {
    return this.#ask("result", () => ({
      ...idOf(workflowId),
      ...timeoutOf(checked("result", options, ["timeout"]).timeout),
    }));
  }

  /** Has the calling workflow commit only if that one does. */
  dependOn(workflowId: string, options?: { wait?: number }): Promise<null> {
    return this.#ask("depend_on", () => ({
      ...idOf(workflowId),
      ...timeoutOf(checked("dependOn", options, ["wait"]).wait),
    }));
  }

  /** Gives the version under which the calling workflow began. */
  version(): Promise<number> {
    return this.#ask("version", () => ({}));
  }

  /** Sends a message, and gives its id. In a workflow, it goes out with the commit. */
  send(
    destination: string,
    payload: unknown,
    options?: { key?: Key; ordered?: boolean },
  ): Promise<string> {
    const known = ["key", "ordered"];
    return this.#ask("send", () => ({
      ...messageOf(destination, payload),
      ...plainValues("send", checked("send", options, known), known),
    }));
  }

  /** Sends a message, and gives its handler's reply. A repeat under its key gets the same. */
  ask<Reply = Json>(
    destination: string,
    payload: unknown,
    options?: { key?: Key; timeout?: number },
  ): Promise<Reply> {
    return this.#ask("ask", () => {
      const given = checked("ask", options, ["key", "timeout"]);
      const key = plainValues("ask", given, ["key"]);
      return { ...messageOf(destination, payload), ...key, ...timeoutOf(given.timeout) };
    });
  }

  /** It also takes the id of a message, or of a call outside any workflow. */
  status(workflowId: string): Promise<Status> {
    return this.worker.request(() => ({
      message: { op: "status", ...idOf(workflowId) },
      read: camelCased,
    }));
  }

  /** Gives the app's holds, oldest first. Only an operator can decide them. */
  holds(): Promise<Hold[]> {
    return this.worker.request(() => ({ message: { op: "holds" }, read: camelCased }));
  }

  /** Works on the app's workflows and inboxes until `close`, SIGTERM or SIGINT. */
  async serve(): Promise<void> {
    const release = () => process.off("SIGTERM", stop).off("SIGINT", stop);
    const stop = () => {
      release(); // so a second signal ends the process at once
      void this.close();
    };
    process.on("SIGTERM", stop).on("SIGINT", stop);
    try {
      await this.worker.serve();
    } finally {
      release();
    }
  }

  /** Waits for the calls in flight, and hands the rest of its work back to the site. */
  async close(): Promise<void> {
    await this.worker.close();
  }

  #ask<T>(op: string, fields: () => Fields): Promise<T> {
    return this.worker.request(() => ({ message: { op, ...fields() } }));
  }
}

/** Reads `(name, code)` or `(name, options, code)`. */
function declared(kind: string, name: string, rest: unknown[], known: string[]) {
  textOf(`The first argument, which names the ${kind},`, name);
  if (rest.length > 2) throw new Invalid(`The ${kind} ${name} takes options, and one function.`);
  const code = functionOf(`The last argument of the ${kind} ${name}`, rest.at(-1));
  const options = checked(`The ${kind} ${name}`, rest.length > 1 ? rest[0] : undefined, known);
  return [options, code] satisfies [Fields, UserCode];
}

function callable(fields: Fields, call: (args: unknown) => unknown, methods: Fields = {}): unknown {
  declarationOf.set(call, fields);
  return Object.assign(Object.defineProperty(call, "name", { value: fields.name }), methods);
}

function idOf(workflowId: unknown): Fields {
  return { workflow_id: textOf("A workflow's id", workflowId) };
}

function messageOf(destination: unknown, payload: unknown): Fields {
  return {
    destination: textOf("A destination", destination),
    payload: toJson(payload, "A message's payload"),
  };
}

function timeoutOf(seconds: unknown): Fields {
  return seconds == null ? {} : { seconds: secondsOf("A timeout", seconds) };
}
