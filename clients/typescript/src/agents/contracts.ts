/** The contracts of a framework's tools, by the names that the model sees. */

import { isDeepStrictEqual } from "node:util";
import { App } from "../app.js";
import type { Calls } from "../calls.js";
import { Invalid } from "../errors.js";
import { checked } from "../options.js";
import { declarationOf, declareTool, TOOL_OPTIONS } from "../tools.js";
import type { ErrorClass, ToolOptions } from "../types.js";
import { isPlain } from "../values.js";
import { isSafeToRetry } from "./delegation.js";

// biome-ignore lint/suspicious/noExplicitAny: a contract is written apart from its tool's types
type Untyped = any;
type Options = ToolOptions<Untyped, Untyped>;

export interface Contract
  extends Omit<Options, "tenant" | "quote" | "expiresIn" | "confirm" | "cancel"> {
  /** As for a tool. A function also gets the context that the framework gives that tool. */
  tenant?: Options["tenant"] | ((args: Untyped, context: Untyped) => string | number);
  /** Its name in the ledger, if that is not the model's. */
  name?: string;
  /** Classes of errors that the tool throws only when nothing has happened. */
  refusals?: readonly ErrorClass[];
  /** A second call is harmless, and is simply sent. */
  repeatable?: boolean;
  /** Its only effects are those of `app.tool` calls with keys or of a sub-agent, so it passes through. */
  delegates?: boolean;
}

/** A tool whose calls are effects. */
export interface Write {
  calls: Calls;
  contract: Contract;
}

const STAGING = ["quote", "expiresIn", "confirm", "cancel"];
const OPTIONS = [
  ...TOOL_OPTIONS.filter((name) => !STAGING.includes(name)),
  ...["name", "refusals", "repeatable", "delegates"],
];

/** Agents of one app can share a tool, if they agree on its contract. */
const writesOf = new WeakMap<App, Map<string, Write>>();
const warned = new Set<string>();

export class Contracts {
  readonly app: App;
  readonly #contracts = new Map<string, Contract>();

  constructor(app: App, contracts: unknown = {}) {
    if (!(app instanceof App) || !isPlain(contracts)) {
      throw new Invalid("Onceward takes an App, and an object of contracts by the tools' names.");
    }
    this.app = app;
    for (const [tool, given] of Object.entries(contracts)) {
      const contract = checkedContract(tool, given);
      this.#contracts.set(tool, contract);
      // Now, so that any worker with these contracts can run their lookups and undos.
      if (Object.keys(contract).length && !passes(contract)) this.#declare(tool, contract);
    }
  }

  /** Gives nothing for a tool that passes through. `code` is its function. */
  writeOf(tool: string, code?: object): Write | undefined {
    const contract = this.#contracts.get(tool) ?? {};
    if (passes(contract)) return undefined;
    const declared = code && declarationOf.get(code);
    if (!declared) return this.#declare(tool, contract);
    if (Object.keys(contract).length) {
      throw new Invalid(`${tool} is declared by the app, so it cannot have another contract.`);
    }
    if (isSafeToRetry(declared)) return;
    throw new Invalid(
      `${tool} is declared by the app with no key, so a model's retry would be a second effect. ` +
        "Give it a key, or give the model a plain function with a contract.",
    );
  }

  passes(tool: string): boolean {
    return passes(this.#contracts.get(tool) ?? {});
  }

  delegates(tool: string): boolean {
    return this.#contracts.get(tool)?.delegates === true;
  }

  /** For a tool whose calls never come here. `kind` says what it is. */
  requireNone(tool: string, kind: string): void {
    if (this.passes(tool)) return;
    const words = `${tool} is ${kind}, which Onceward cannot guard`;
    if (Object.keys(this.#contracts.get(tool) ?? {}).length) {
      throw new Invalid(`${words}, so it cannot have a contract. Remove that.`);
    }
    if (!warned.has(words)) {
      process.emitWarning(`${words}. If it only reads, mark it readOnly.`, "OncewardWarning");
    }
    warned.add(words);
  }

  /** `tools` are all that an agent has. A contract that matches none may be meant for any. */
  requireMatched(tools: Iterable<string>): void {
    const names = new Set(tools);
    const unmatched = [...this.#contracts.keys()].find((name) => !names.has(name));
    const bare = [...names].filter((n) => !this.#contracts.has(n) && !n.startsWith("onceward_"));
    if (unmatched === undefined || !bare.length) return;
    throw new Invalid(
      `The contract of ${unmatched} matches no tool of this agent, and these have none: ` +
        `${bare.sort().join(", ")}. If it is meant for one of them, rename it. Otherwise give ` +
        "each of them a contract too, if only {}. Nothing was sent.",
    );
  }

  #declare(tool: string, contract: Contract): Write {
    const { name = tool, refusals: _refusals, repeatable, delegates: _not, ...options } = contract;
    const writes = writesOf.get(this.app) ?? new Map<string, Write>();
    writesOf.set(this.app, writes);
    const known = writes.get(name);
    if (known && isDeepStrictEqual(known.contract, contract)) return known;
    if (this.app.worker.hasDeclared("tool", name)) {
      throw new Invalid(
        `This app has a tool named ${name} already, with another contract. Make one Onceward for ` +
          "all agents, or give this contract a name. If the model's tool only calls that one, " +
          "its contract is { delegates: true }.",
      );
    }
    const [declaration, calls] = declareTool(name, options);
    declaration.fields.model = { repeatable };
    this.app.worker.declare(declaration);
    const write = { calls, contract };
    writes.set(name, write);
    return write;
  }
}

function passes(contract: Contract): boolean {
  return contract.readOnly === true || contract.delegates === true;
}

function checkedContract(tool: string, given: unknown): Contract {
  const what = `The contract of ${tool}`;
  const contract: Contract = checked(what, given, OPTIONS);
  const { refusals = [], readOnly, delegates, repeatable } = contract;
  if (![readOnly, delegates, repeatable].every((flag) => typeof (flag ?? true) === "boolean")) {
    throw new Invalid(`${what} must have true or false for readOnly, delegates and repeatable.`);
  }
  if (passes(contract) && Object.keys(contract).length > 1) {
    throw new Invalid(`${what} lets its calls pass through, so it can have no other option.`);
  }
  if (!Array.isArray(refusals) || !refusals.every((kind) => kind?.prototype instanceof Error)) {
    throw new Invalid(`${what} must have classes that extend Error as its refusals.`);
  }
  return contract;
}
