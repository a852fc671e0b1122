/** Turns the options of a tool into its declaration. */

import { Calls } from "./calls.js";
import { Invalid } from "./errors.js";
import { PARTIAL, PENDING } from "./markers.js";
import { checked, functionOf, plainValues } from "./options.js";
import { isSpecial, requireFinished, requireSomething, requireSuccess } from "./outcomes.js";
import type { Declaration, UserCode } from "./registry.js";
import type { Fields } from "./values.js";

const GUARANTEES = [
  ...["dedupesFor", "idempotent", "settlesIn", "retainedFor", "timeout", "wait", "pauseAfter"],
  ...["concurrency", "rate", "tenantConcurrency", "tenantRate"],
];
const VALUES = [...GUARANTEES, "readOnly", "expiresIn", "commutes", "visible"];
const HOOKS = ["lookup", "void", "complete"];
const SEQUELS = ["undo", "cancel", "confirm"];

export const TOOL_OPTIONS = [
  ...["key", "tenant", "secret", "resource", "approval", "returns", "quote", "classify"],
  ...[...VALUES, ...HOOKS, ...SEQUELS],
];

/** The declaration of each function that an app has given out. */
export const declarationOf = new WeakMap<object, Fields>();

/** A framework's tool has no `code`, since only a run of its agent can call it. */
export function declareTool(name: string, options: Fields, code?: UserCode): [Declaration, Calls] {
  const functions = new Map<string, UserCode>(code ? [["tool.send", code]] : []);
  const calls = new Calls(name, options);
  const { approval = false, returns = true } = options;
  if (typeof approval !== "boolean" && typeof approval !== "function") {
    throw new Invalid(`The approval of ${name} must be true, false or a function.`);
  }
  if (typeof returns !== "boolean") throw new Invalid(`returns of ${name} must be true or false.`);

  function hooksOf(role: string, given: Fields, known: string[]): string[] {
    const hooks = known.filter((hook) => hook in given);
    for (const hook of hooks) {
      functions.set(`${role}.${hook}`, functionOf(`The ${hook} of ${name}`, given[hook]));
    }
    return hooks;
  }

  function sequelOf(role: string): Fields {
    const what = `The ${role} of ${name}`;
    const hooks = role === "confirm" ? HOOKS : [...HOOKS, "verify"];
    const values = [...GUARANTEES, "name"];
    const given = typeof options[role] === "function" ? { call: options[role] } : options[role];
    const own = checked(what, given, ["call", ...values, ...hooks]);
    functions.set(`${role}.send`, functionOf(`${what}, or its call,`, own.call));
    return { options: plainValues(name, own, values), hooks: hooksOf(role, own, hooks) };
  }

  const fields = {
    kind: "tool",
    name,
    ...calls.declared,
    fixed: calls.fixed,
    returns,
    options: {
      ...plainValues(name, options, VALUES),
      ...(options.resource != null && { resource: true }),
      ...(approval && { approval: approval === true || "rule" }),
    },
    hooks: hooksOf("tool", options, [...HOOKS, "quote"]),
    ...Object.fromEntries(SEQUELS.filter((r) => r in options).map((r) => [r, sequelOf(r)])),
  };
  return [{ fields, functions, around: reader(name, options) }, calls];
}

/** Applies `classify` and `returns` to what a tool's functions return. */
function reader(name: string, options: Fields): Declaration["around"] {
  const what = `The classify of ${name}`;
  const classify = "classify" in options ? functionOf(what, options.classify) : undefined;
  return async (called, call) => {
    const result = await call();
    if (isSpecial(result)) return result;
    const hook = HOOKS.find((one) => called.endsWith(`.${one}`));
    if (hook) requireSomething(hook, result);
    if (classify && called.startsWith("tool.") && called !== "tool.quote") {
      const verdict = await classify(result);
      if (verdict === PENDING || verdict === PARTIAL) return verdict;
      if (verdict != null) throw new Invalid(`${what} must return PENDING, PARTIAL or nothing.`);
    }
    if (called !== "tool.send" || options.returns !== false) return result;
    requireFinished(result);
    requireSuccess(result);
    return null;
  };
}
