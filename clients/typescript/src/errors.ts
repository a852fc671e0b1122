/** What callers get instead of a result, and what tools throw to say what they know. */

import type { Exposure, Residue } from "./types.js";

/** The base of every error of Onceward's. */
export class OncewardError extends Error {
  override name = "OncewardError";
  effectId: string | null = null;
  workflowId: string | null = null;
}

/** The provider will not carry this request out. Tools throw it, and callers get it. */
export class Refused extends OncewardError {
  override name = "Refused";
  /** The tool's own words. */
  reason: string;
  /** This is a deduplicating provider's recorded outcome, so it speaks for earlier attempts too. */
  stored: boolean;

  constructor(message = "refused", options: { stored?: boolean; cause?: unknown } = {}) {
    super(message, options);
    this.reason = this.message;
    this.stored = options.stored === true;
  }
}

/** Thrown by a tool whose request never reached execution, so that it is tried again. */
export class NotSent extends OncewardError {
  override name = "NotSent";
  /** In seconds. */
  retryAfter: number | null;

  constructor(message = "not sent", options: { retryAfter?: number; cause?: unknown } = {}) {
    super(message, options);
    this.retryAfter = options.retryAfter ?? null;
  }
}

/** Work waits for proof or for a person. It has not failed: do not repeat it in another form. */
export class Held extends OncewardError {
  override name = "Held";
  kind = "unknown";
  reason = "";
}

/** The request contradicts the ledger. Nothing was sent for it. */
export class Conflict extends OncewardError {
  override name = "Conflict";
}

/** The write rests on a read that is out of date. Nothing was sent: read again, then write. */
export class Stale extends OncewardError {
  override name = "Stale";
}

/** The call would break what its workflow requires. Nothing was sent for it. */
export class Unsafe extends OncewardError {
  override name = "Unsafe";
}

/** A workflow gave up because of `cause`, and undoing has ended. */
export class Aborted extends OncewardError {
  override name = "Aborted";
  /** Set if other workflows were the cause, so that a retry may succeed. */
  kind: "deadlock" | "dependency" | null = null;
  /** What could not be undone. */
  residue: Residue[] = [];
  /** What was undone, but may have been seen. */
  exposed: Exposure[] = [];
}

/** A declaration or an argument cannot be accepted. Nothing was sent for it. */
export class Invalid extends OncewardError {
  override name = "Invalid";
}

/** The site or its database is away, or the app has stopped. */
export class Unavailable extends OncewardError {
  override name = "Unavailable";
}

/** The URL, the credential or the site's set-up is wrong. The message names the fix. */
export class Misconfigured extends OncewardError {
  override name = "Misconfigured";
}

/** A `receive`, a `result` or an `ask` was not answered in time. */
export class TimeoutError extends OncewardError {
  override name = "TimeoutError";
}
