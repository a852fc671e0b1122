/** Reads what the agent's code has returned. */

import { EventEmitter } from "node:events";
import { IncomingMessage } from "node:http";
import { Invalid } from "./errors.js";
import { ABSENT, PARTIAL, PENDING } from "./markers.js";
import type { Outcome } from "./protocol.js";
import { isError } from "./reports.js";
import { isPlain, tagOf, toJson } from "./values.js";

const SPECIAL = new Map<unknown, string>([
  [ABSENT, "absent"],
  [PENDING, "pending"],
  [PARTIAL, "partial"],
]);

export function isSpecial(value: unknown): boolean {
  return SPECIAL.has(value);
}

export function outcomeOf(value: unknown): Outcome {
  if (isSpecial(value)) return { special: SPECIAL.get(value) };
  try {
    return { value: toJson(value, "Its result") };
  } catch (error) {
    return { unstorable: error instanceof Invalid ? error.message : "Its result cannot be read." };
  }
}

/** Throws if a result shows that its work has not been done yet. */
export function requireFinished(result: unknown): void {
  const parts = partsOf(result);
  // Nobody else has them, so the rejection of any would end the process.
  for (const part of parts) if (part instanceof Promise) part.catch(() => {});
  for (const part of parts) {
    if (typeof Object(part).then === "function") {
      throw new TypeError("Its result has a promise in it, which confirms nothing. Await it.");
    }
    if (/Generator$|^Iterator Helper$/.test(tagOf(part))) {
      throw new TypeError("It returned a generator, which confirms nothing. Return an array.");
    }
  }
}

/** Throws if a result shows that its work has failed. */
export function requireSuccess(result: unknown): void {
  for (const part of partsOf(result)) {
    if (isError(part)) {
      const advice = "which confirms nothing. Throw it.";
      throw new TypeError(`It returned an error (${part.message}), ${advice}`, { cause: part });
    }
    const { status, statusCode, headers } = Object(part);
    if (isResponse(part) && (status ?? statusCode) >= 400) {
      const error = new TypeError(
        `It returned a response with the status ${status ?? statusCode}, which confirms nothing. ` +
          "Throw Refused or NotSent if that proves that nothing happened.",
      );
      throw Object.defineProperties(error, {
        status: { value: status ?? statusCode, enumerable: true },
        headers: { value: headers },
      });
    }
  }
}

/** For what a hook has found. The site makes the same test of the values that JSON has. */
export function requireSomething(hook: string, result: unknown): void {
  if (hook !== "complete" && isResponse(result)) {
    throw new TypeError(
      "It returned a response, whose body could say either. Return the result or ABSENT.",
    );
  }
  const isEmpty =
    result === 0n ||
    Number.isNaN(result) ||
    ["function", "symbol"].includes(typeof result) ||
    ((result instanceof Map || result instanceof Set) && !result.size) ||
    (ArrayBuffer.isView(result) && !result.byteLength);
  if (!isEmpty) return;
  throw new TypeError(
    `It returned a ${tagOf(result)} with nothing in it, which could mean either. ` +
      "Return the result or ABSENT.",
  );
}

function isResponse(value: unknown): boolean {
  return tagOf(value) === "Response" || value instanceof IncomingMessage;
}

/** The value, and the objects in its arrays, maps, sets and fields. */
function partsOf(value: unknown): Set<unknown> {
  const parts = new Set([value]);
  for (const part of parts) {
    let inner: Iterable<unknown> = [];
    if (Array.isArray(part) || part instanceof Map || part instanceof Set) inner = part.values();
    else if (isPlain(part) || standsForItsFields(part)) inner = Object.values(part);
    for (const one of inner) if (typeof one === "object" && one) parts.add(one);
  }
  return parts;
}

/** Not so a socket or a client, whose fields lead to the errors and promises of other calls. */
function standsForItsFields(value: unknown): value is object {
  return tagOf(value) === "Object" && !(value instanceof EventEmitter || "toJSON" in Object(value));
}
