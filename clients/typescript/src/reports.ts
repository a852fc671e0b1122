/** Describes a thrown error to the site, and makes an error of what the site answers. */

import { inspect, types } from "node:util";
import * as ours from "./errors.js";
import { secondsToRetry } from "./link.js";
import type { Failure, Report } from "./protocol.js";
import type { ErrorClass, Json } from "./types.js";
import { camelCased, type Fields, isPlain, toJson, wellFormed } from "./values.js";

const DEEPEST = 4;
const MOST_MEMBERS = 20;
const LARGEST_FIELDS = 16_000;
const LARGEST_REPORT = 256_000;
const CREDENTIAL_NAMES = [
  ...["auth", "authorization", "cookies?", "credentials?", "jwt", "secrets?", "token"],
  ...["pass(word|wd|phrase)", "(api|access|private|secret|signing).?keys?", "connection.?string"],
];
/** In JSON: the end of a field's name, or a header's name in a list of names and values. */
const CREDENTIAL = new RegExp(
  `(${CREDENTIAL_NAMES.join("|")})":|[[,]"([\\w-]*(authorization|cookie|api-key)|x-[\\w-]*token)","`,
  "i",
);

const OURS = new Map<string, new (message: string) => Error>(Object.entries(ours));
const BUILT_IN = [
  ...[Error, AggregateError, EvalError, RangeError, ReferenceError, SyntaxError],
  ...[TypeError, URIError],
];

/** The errors that came in answers. Such a `Refused` tells of another effect than its thrower's. */
const answered = new WeakSet<object>();

export function isError(value: unknown): value is Error {
  return value instanceof Error || types.isNativeError(value);
}

export function reportOf(thrown: unknown, known: Reviver): Report {
  try {
    const whole = describe(thrown, 1, known);
    const fits = Buffer.byteLength(JSON.stringify(whole)) <= LARGEST_REPORT;
    return fits ? whole : { ...describe(thrown, DEEPEST, known), nature: "bug" };
  } catch {
    return { types: ["Error"], message: "It threw something that cannot be read.", nature: "bug" };
  }
}

function describe(thrown: unknown, depth: number, known: Reviver): Report {
  if (!isError(thrown)) {
    const data = { thrown: storable(thrown) ?? null };
    const shown = typeof thrown === "string" ? thrown : inspect(data.thrown ?? typeof thrown);
    return { types: [], message: clipped(shown), nature: "bug", data };
  }
  const error = thrown as Error & Fields;
  const response = error.response as Fields | undefined;
  const statuses = [error.status, error.statusCode, response?.status, response?.statusCode];
  const listed = known.listedAs(error);
  const report: Report = {
    types: [...new Set([listed ?? [], classesOf(error)].flat())],
    message: clipped(error.message),
    stack: clipped(error.stack ?? ""),
    own: listed !== undefined,
    code: typeof error.code === "string" ? clipped(error.code) : undefined,
    status: statuses.find((status) => Number.isSafeInteger(status)) as number | undefined,
    retry_after: retryAfter(error.headers ?? error.responseHeaders ?? response?.headers),
    data: { fields: fieldsOf(error), listed },
    ...verdictOf(error),
  };
  if (depth < DEEPEST && error.cause != null)
    report.cause = describe(error.cause, depth + 1, known);
  if (error instanceof AggregateError) {
    // A group is as grave as its worst member, so one whose members cannot all be told is held.
    if (depth >= DEEPEST || error.errors.length > MOST_MEMBERS) report.nature = "bug";
    else report.errors = error.errors.map((member) => describe(member, depth + 1, known));
  }
  return report;
}

function verdictOf(error: Error): Report {
  if (error instanceof ours.Refused && !answered.has(error)) {
    return { verdict: "refused", stored: error.stored };
  }
  if (error instanceof ours.NotSent && !answered.has(error)) {
    const seconds = secondsToRetry(String(error.retryAfter));
    return { verdict: "not_sent", retry_after: seconds };
  }
  if (error instanceof ours.Invalid || error instanceof ours.Misconfigured) {
    return { nature: "bug" };
  }
  const isPause = error instanceof ours.Held || error instanceof ours.Unavailable;
  return isPause ? { nature: "passing" } : {};
}

function classesOf(error: Error): string[] {
  const names: string[] = [];
  for (let one = Object.getPrototypeOf(error); one; one = Object.getPrototypeOf(one)) {
    names.push(one.constructor?.name);
  }
  // A DOMException, or a library's plain Error, tells what it is only by its name.
  if (!names.includes(error.name)) names.unshift(error.name);
  const kept = names.filter((name) => name && !["Object", "Refused", "NotSent"].includes(name));
  return kept.slice(0, 16).map((name) => clipped(name, 100));
}

function retryAfter(headers: unknown): number | undefined {
  const { get, "retry-after": header } = Object(headers);
  return secondsToRetry(typeof get === "function" ? get.call(headers, "retry-after") : header);
}

/** Its name, and those of its own fields that are small, are JSON, and hold no credential. */
function fieldsOf(error: Error): Record<string, Json> {
  const fields: [string, Json][] = [["name", clipped(error.name, 100)]];
  let room = LARGEST_FIELDS;
  for (const [name, field] of Object.entries(error)) {
    const value = name === "cause" ? undefined : storable({ [name]: field });
    const size = JSON.stringify(value ?? null).length;
    if (value && size <= room) {
      fields.push(...Object.entries(value));
      room -= size;
    }
  }
  return Object.fromEntries(fields);
}

function storable(value: unknown): Json | undefined {
  try {
    const json = toJson(value, "It", true);
    const text = JSON.stringify(json);
    const isShallow = depthOf(json) <= 20;
    return isShallow && text.length <= LARGEST_FIELDS && !CREDENTIAL.test(text) ? json : undefined;
  } catch {
    return undefined;
  }
}

function depthOf(value: Json): number {
  if (typeof value !== "object" || value === null) return 0;
  return Object.values(value).reduce<number>((most, part) => Math.max(most, depthOf(part)), 0) + 1;
}

function clipped(text: unknown, most = 8000): string {
  return wellFormed(String(text).slice(0, most)).replaceAll("\0", " ");
}

/** Makes errors again, with those of their classes that it knows. */
export class Reviver {
  readonly #classes = new Map<string, { prototype: object }>();
  readonly #listed = new Map<string, ErrorClass>();

  constructor() {
    for (const kind of BUILT_IN) this.#classes.set(kind.name, kind);
  }

  /** They go by these names, since a minifier gives a class another one with each build. */
  add(classes: Readonly<Record<string, ErrorClass>> = {}): void {
    const isClass = (kind: ErrorClass) => kind?.prototype instanceof Error;
    if (!isPlain(classes) || !Object.values(classes).every(isClass)) {
      throw new ours.Invalid("errors must name classes that extend Error, as in { SoldOut }.");
    }
    for (const [name, kind] of Object.entries(classes)) {
      if ((this.#listed.get(name) ?? kind) !== kind) {
        throw new ours.Invalid(`Two classes of errors are named ${name}. Rename one.`);
      }
      this.#listed.set(name, kind);
    }
  }

  /** The name of its nearest class that is listed. No stack can tell that, once it is bundled. */
  listedAs(error: Error): string | undefined {
    for (let one = Object.getPrototypeOf(error); one; one = Object.getPrototypeOf(one)) {
      for (const [name, kind] of this.#listed) if (kind.prototype === one) return name;
    }
    return undefined;
  }

  /** The name of a class that earlier code had listed for this error, and this code has not. */
  lackedFor(report: Report | undefined): string | undefined {
    const name = report?.data?.listed;
    if (name && !this.#listed.has(name)) return name;
    const inner = report ? [report.cause, ...(report.errors ?? [])] : [];
    return inner.map((one) => this.lackedFor(one)).find(Boolean);
  }

  ofFailure({ type, message, report, cause, ...fields }: Failure): unknown {
    if (type === "Raised") return this.#ofReport(report ?? { message });
    const error = new (OURS.get(type) ?? ours.OncewardError)(message);
    const known = Object.entries(camelCased<Fields>(fields)).filter(([name]) => name in error);
    Object.assign(error, Object.fromEntries(known));
    if (cause) error.cause = this.ofFailure(cause);
    answered.add(error);
    return error;
  }

  #ofReport(report: Report): unknown {
    if (report.data && "thrown" in report.data) return report.data.thrown ?? report.message;
    const names = report.types ?? [];
    const verdict = report.verdict && (report.verdict === "refused" ? ours.Refused : ours.NotSent);
    const isOurs = names.includes("OncewardError");
    const kind = [
      this.#listed.get(report.data?.listed ?? ""),
      ...names.map((name) => this.#classes.get(name) ?? (isOurs && OURS.get(name))),
    ].find((one) => one && (!verdict || one.prototype instanceof verdict));
    const error = new Error(report.message);
    Object.setPrototypeOf(error, (kind || verdict || Error).prototype);
    // Defined and not assigned, since its class may have a getter of that name.
    const define = (name: string, value: unknown, enumerable = false) =>
      Object.defineProperty(error, name, { value, enumerable, writable: true, configurable: true });
    for (const [name, value] of Object.entries(report.data?.fields ?? {})) {
      define(name, value, name !== "name");
    }
    if (report.stack) define("stack", report.stack);
    if (report.cause) define("cause", this.#ofReport(report.cause));
    const members = report.errors?.map((member) => this.#ofReport(member));
    if (members) define("errors", members);
    answered.add(error);
    return error;
  }
}
