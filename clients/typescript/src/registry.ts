/** What an app has declared, and the function that each order is for. */

import { readFileSync } from "node:fs";
import { Invalid, NotSent } from "./errors.js";
import type { Order, OrderCode } from "./order.js";
import { Reviver } from "./reports.js";
import { camelCased, digest, type Fields } from "./values.js";

// biome-ignore lint/suspicious/noExplicitAny: the user's function, whose types App has checked
export type UserCode = (...args: any[]) => unknown;

export interface Declaration {
  /** As the site is told. */
  fields: Fields & { kind: string; name: string };
  /** By names such as `undo.lookup`, `check.within` and `run`. */
  functions: Map<string, UserCode>;
  /** Wraps each call of a tool's function or hook. */
  around?: (name: string, call: () => unknown) => unknown;
  /** Why the site has turned it down. */
  refusal?: unknown;
}

const KINDS: Record<string, string> = {
  call: "tool",
  stage: "tool",
  model_call: "tool",
  step: "step",
  workflow: "workflow",
  start: "workflow",
};

export class Registry {
  readonly reviver = new Reviver();
  readonly #app: string;
  readonly #declarations = new Map<string, Declaration>();

  constructor(app: string) {
    this.#app = app;
  }

  has(kind: string, name: string): boolean {
    return this.#declarations.has(`${kind} ${name}`);
  }

  add(declaration: Declaration): void {
    const { kind, name } = declaration.fields;
    if (this.has(kind, name)) {
      throw new Invalid(`The app ${this.#app} has declared the ${kind} ${name} already.`);
    }
    this.#declarations.set(`${kind} ${name}`, declaration);
  }

  /** The declaration that a request needs, if any. */
  neededBy({ op, name }: Fields): Declaration | undefined {
    return this.#declarations.get(`${KINDS[String(op)]} ${name}`);
  }

  opening(): Fields {
    const all = [...this.#declarations.values()].filter((one) => !one.refusal);
    const declarations = all.map((one) => one.fields);
    const sources = all.flatMap((one) => [...one.functions.values()].map(String));
    return { app: this.#app, version: digest([declarations, sources, program()]), declarations };
  }

  /** `own` is the code of the request that the order belongs to. */
  run(order: Order, own?: OrderCode): unknown {
    const { message } = order;
    switch (message.op) {
      case "tool": {
        const name = `${message.role}.${message.hook}`;
        const tool = this.#declarations.get(`tool ${message.name}`);
        const args = message.role === "tool" ? [message.args] : [message.result, message.args];
        const code = tool?.functions.get(name);
        const call = code ? () => code(...args) : name === "tool.send" && own && (() => own(order));
        if (!call) throw new NotSent(`this process cannot call ${message.name} now`);
        return tool?.around ? tool.around(name, call) : call();
      }
      case "run":
        return this.#function(`workflow ${message.name}`, "run")(message.args);
      case "check": {
        const check = this.#function(`workflow ${message.name}`, `check.${message.check}`);
        return check(camelCased(message.staged), message.args);
      }
      case "handle":
        return this.#function(`inbox ${message.name}`, "run")(camelCased(message.message));
      default:
        if (!own) throw new Invalid(`Nobody waits for this ${message.op} any more.`);
        return own(order);
    }
  }

  #function(declared: string, name: string): UserCode {
    const code = this.#declarations.get(declared)?.functions.get(name);
    if (!code) throw new Invalid(`This process lacks ${name} of the ${declared}.`);
    return code;
  }
}

let entry: string | undefined;

/** Stands for the file that Node was started with, as it was when first asked for. */
function program(): string {
  try {
    entry ??= digest(readFileSync(process.argv[1] ?? "", "utf8"));
  } catch {
    entry = "";
  }
  return entry;
}
