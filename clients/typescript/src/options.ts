/** Checks the shape of options. What their values may be is for the site to say. */

import { types } from "node:util";
import { Invalid } from "./errors.js";
import type { UserCode } from "./registry.js";
import { type Fields, isPlain, toJson } from "./values.js";

/** Gives the options that are set. One that is not `known` is refused. */
export function checked(what: string, options: unknown, known: readonly string[]): Fields {
  if (options === undefined) return {};
  if (!isPlain(options)) throw new Invalid(`The options of ${what} must be a plain object.`);
  for (const name of Object.keys(options)) {
    if (known.includes(name)) continue;
    const near = known.find((one) => one.toLowerCase() === name.replaceAll("_", "").toLowerCase());
    const advice = near ? `Write ${near}.` : `It has: ${known.join(", ")}.`;
    throw new Invalid(`${what} has no option ${name}. ${advice}`);
  }
  return Object.fromEntries(Object.entries(options).filter(([, value]) => value !== undefined));
}

/** Those of `names` that are set, as the site spells them. */
export function plainValues(what: string, options: Fields, names: readonly string[]): Fields {
  const given = names.filter((name) => name in options);
  return Object.fromEntries(
    given.map((name) => [
      name.replace(/[A-Z]/g, (letter) => `_${letter.toLowerCase()}`),
      toJson(options[name], `The option ${name} of ${what}`, true),
    ]),
  );
}

export function functionOf(what: string, code: unknown): UserCode {
  if (typeof code !== "function") throw new Invalid(`${what} must be a function.`);
  return code as UserCode;
}

export function textOf(what: string, text: unknown): string {
  if (typeof text !== "string" || !text) throw new Invalid(`${what} must be text.`);
  return toJson(text, what) as string;
}

export function namesOf(what: string, names: unknown): string[] {
  const list = Array.isArray(names) ? names : names == null ? [] : [names];
  return list.map((name) => textOf(`Each name in ${what}`, name));
}

export function secondsOf(what: string, seconds: unknown): number {
  if (typeof seconds === "number" && seconds >= 0 && seconds <= Number.MAX_SAFE_INTEGER) {
    return seconds;
  }
  throw new Invalid(`${what} must be a number of seconds, not ${String(seconds)}.`);
}

/** The fields of a request for a duration or a time. */
export function momentOf(what: string, when: unknown): Fields {
  if (!types.isDate(when)) return { seconds: secondsOf(what, when) };
  if (Number.isNaN(when.getTime())) throw new Invalid(`${what} is an invalid Date.`);
  return { time: when.getTime() / 1000 };
}
