/** What encloses the code that is running: an order of the site's, a tenant, and a watcher. */

import { AsyncLocalStorage, AsyncResource } from "node:async_hooks";
import type { Answer } from "./answer.js";
import { Invalid } from "./errors.js";
import type { Order } from "./order.js";
import type { Attempt } from "./types.js";
import type { Fields } from "./values.js";

/** @internal */
export interface Watcher {
  /** Comes before each call of something that is `declared`, and throws to prevent it. */
  onCall(declared: Fields, answer: Answer): void;
}

interface Scope {
  order?: Order;
  tenant?: string | undefined;
  watcher?: Watcher;
}

/** @internal */
export const scope = new AsyncLocalStorage<Scope>();

const root = new AsyncResource("onceward");

/** @internal Keeps one caller's async context, ours or the user's, from reaching others' work. */
export function detached<T>(code: () => T): T {
  return root.runInAsyncScope(code);
}

/** Inside a tool or a hook, gives the attempt that is being made or asked about. */
export function current(): Attempt {
  const attempt = scope.getStore()?.order?.attempt;
  if (!attempt) throw new Invalid("current() works only inside a tool or one of its hooks.");
  return attempt;
}

/** Makes the effects, workflows and messages that `code` asks for that tenant's. */
export function tenant<T>(name: string | number, code: () => T): T {
  const inner = { ...scope.getStore(), tenant: tenantName("A tenant", name) };
  if (typeof code !== "function") throw new Invalid("tenant takes a name and a function.");
  return scope.run(inner, code);
}

/** @internal */
export function tenantName(what: string, name: unknown): string {
  const text = Number.isSafeInteger(name) ? String(name) : name;
  if (typeof text === "string" && text.trim() && /^\P{C}{1,128}$/u.test(text)) return text;
  const shown = typeof name === "string" ? JSON.stringify(name.slice(0, 60)) : typeof name;
  throw new Invalid(
    `${what} must be a whole number or 1 to 128 printable characters, not ${shown}.`,
  );
}
