/** Turns values into JSON, and refuses those that it would change. */

import { createHash } from "node:crypto";
import { types } from "node:util";
import { Invalid } from "./errors.js";
import type { Json } from "./types.js";

export type Fields = Record<string, unknown>;

const LARGEST = 512 * 1024;
const DEEPEST = 50;
const LONE_SURROGATE = /\p{Surrogate}/u;

/**
 * A copy of `value` as JSON. It throws `Invalid`, in which `what` names the value.
 *
 * Unless it is to be `exact`, an object may stand for its `toJSON` or for its own fields.
 */
export function toJson(value: unknown, what: string, exact = false): Json {
  const path: (string | number)[] = [];
  let room = LARGEST;

  function refuse(why: string): never {
    const place = path.length ? path.slice(0, 8).join(".").slice(0, 200) : "it";
    throw new Invalid(wellFormed(`${what} cannot be stored as JSON: ${place} ${why}.`));
  }

  function tooLarge(): never {
    throw new Invalid(`${what} cannot be stored: that takes over 512 KiB. Pass a reference.`);
  }

  function text(value: string): string {
    room -= value.length;
    return LONE_SURROGATE.test(value) ? refuse("has a lone surrogate") : value;
  }

  function member(name: string | number, value: unknown): Json {
    path.push(name);
    const copied = copy(value);
    path.pop();
    return copied;
  }

  function copy(value: unknown, converted = false): Json {
    if (--room < 0) tooLarge();
    if (value === null || typeof value === "boolean") return value;
    if (typeof value === "string") return text(value);
    if (typeof value === "number") {
      if (!Number.isFinite(value)) refuse(`is ${value}`);
      if (Math.abs(value) > Number.MAX_SAFE_INTEGER) refuse("is past 2^53. Use a string");
      return value;
    }
    if (typeof value !== "object") {
      refuse(value === undefined ? "is undefined" : `is a ${typeof value}`);
    }
    if (path.length >= DEEPEST) refuse(`contains itself, or has over ${DEEPEST} levels`);
    if (Array.isArray(value)) return Array.from(value, (item, index) => member(index, item));
    if (!exact && !converted && "toJSON" in value && typeof value.toJSON === "function") {
      if (types.isDate(value) && Number.isNaN(value.getTime())) refuse("is an invalid Date");
      return copy(value.toJSON(), true);
    }
    const fields = Object.entries(value);
    if (!isPlain(value) && (exact || tagOf(value) !== "Object" || !fields.length)) {
      const advice = types.isDate(value) ? "Use its toISOString()" : "Use plain objects and arrays";
      refuse(`is of the class ${value.constructor?.name}. ${advice}`);
    }
    const given = fields.filter(([, field]) => field !== undefined);
    return Object.fromEntries(given.map(([name, field]) => [text(name), member(name, field)]));
  }

  const json = JSON.stringify(copy(value ?? null));
  if (Buffer.byteLength(json) > LARGEST) tooLarge();
  return JSON.parse(json);
}

export function isPlain(value: unknown): value is Fields {
  if (typeof value !== "object" || value === null) return false;
  const prototype = Object.getPrototypeOf(value);
  // Not compared with Object.prototype, of which a test runner's sandbox has its own.
  const isBare = prototype === null || Object.getPrototypeOf(prototype) === null;
  return isBare && tagOf(value) === "Object";
}

export function tagOf(value: unknown): string {
  return Object.prototype.toString.call(value).slice(8, -1);
}

export function wellFormed(text: string): string {
  return Buffer.from(text).toString();
}

/** Equal for equal JSON, whatever the order of its names. */
export function digest(value: unknown): string {
  const sorted = (_: string, part: unknown) =>
    isPlain(part)
      ? Object.fromEntries(Object.entries(part).sort(([a], [b]) => (a < b ? -1 : 1)))
      : part;
  const text = JSON.stringify(value ?? null, sorted);
  return createHash("sha256").update(text).digest("hex").slice(0, 32);
}

const USERS_OWN = new Set(["args", "result", "payload", "quote"]);

/** Renames the site's fields, such as `effect_id`, and leaves the user's own values alone. */
export function camelCased<T>(value: unknown): T {
  if (Array.isArray(value)) return value.map(camelCased) as T;
  if (!isPlain(value)) return value as T;
  const fields = Object.entries(value).map(([name, field]) => [
    name.replace(/_(.)/g, (_, letter) => letter.toUpperCase()),
    USERS_OWN.has(name) ? field : camelCased(field),
  ]);
  return Object.fromEntries(fields);
}
