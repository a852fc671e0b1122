/** What the package looks like to a type checker. Every duration is a number of seconds. */

import type { ConnectionOptions } from "node:tls";
import type { ABSENT, PARTIAL, PENDING, SHARED } from "./markers.js";
import type { tenant } from "./scope.js";

export type Json = null | boolean | number | string | Json[] | { [name: string]: Json };

type Callable = (...args: never[]) => unknown;
type Unstorable = bigint | symbol | Callable | ReadonlyMap<unknown, unknown> | ReadonlySet<unknown>;

/** What is left of a `T` once it has been stored as JSON. A `Date` is a string, for example. */
export type Stored<T> = unknown extends T
  ? T
  : T extends Json | undefined
    ? T
    : T extends { toJSON(): infer J }
      ? Stored<J>
      : T extends Unstorable
        ? never
        : T extends readonly unknown[]
          ? { [I in keyof T]: Stored<T[I]> }
          : { [K in keyof T as T[K] extends Callable ? Method<T, K> : K]: Stored<T[K]> };
type Method<T, K extends keyof T> = unknown extends T[K] ? K : never;

type Unfinished = typeof PENDING | typeof PARTIAL;
type Returned<R> = Exclude<Awaited<R>, Unfinished>;
type OrNull<T> = unknown extends T ? T : T extends void ? null : Stored<T>;
/** What a caller gets of a function that returns `R`. */
export type Result<R> = OrNull<Returned<R>>;

export type NoArguments = Record<never, never>;
export type Arguments<A> = NoArguments extends A ? [args?: A] : [args: A];
/** A function gets its arguments back from the ledger, so it cannot ask for a `Date` or a `Map`. */
export type Code<A, R> = ((args: A) => R) &
  NoInfer<[A] extends [Stored<A>] ? unknown : "its arguments must be plain JSON">;

type Eventually<T> = T | Promise<T>;
type Name<A> = keyof A & string;
export type ErrorClass = abstract new (...args: never[]) => Error;

export interface AppOptions {
  /** The site. By default `$ONCEWARD_URL`. */
  url?: string;
  /** The path of the credential's file. By default `$ONCEWARD_CREDENTIAL`. */
  credential?: string;
  /** How long after this process's death others take over its work: 1 to 300, by default 10. */
  lease?: number;
  /** How long a caller waits for a site that is away. By default 60. */
  patience?: number;
  /** Allows plain HTTP to an address other than loopback. */
  plaintext?: boolean;
  tls?: ConnectionOptions;
  /** Your own classes by name, as in `{ SoldOut }`. They abort a workflow, and `instanceof` works on a recorded one. */
  errors?: Readonly<Record<string, ErrorClass>>;
}

interface Identity<A> {
  /** An argument's name, several names, or a function of the arguments. */
  key?: Name<A> | readonly Name<A>[] | ((args: A) => Json | readonly Json[]);
  /** Whose it is. By default that of the enclosing `tenant` or workflow. */
  tenant?: Name<A> | ((args: A) => string | number) | typeof SHARED | typeof tenant;
  /** Arguments that are stored, but never shown or logged. */
  secret?: Name<A> | readonly Name<A>[];
}

type Rate = number | readonly [calls: number, period: number];
type Found<R> = Returned<R> | Result<R> | (null extends Result<R> ? boolean : never);

/** What a provider guarantees, and how to ask it. `P` are the parameters of the hooks. */
interface Guarantees<P extends unknown[], Outcome> {
  /** For this long, the provider carries out one `current().effectId` only once. */
  dedupesFor?: number | null;
  /** A repeat is harmless by nature. */
  idempotent?: boolean;
  /** No request can land later than this after its call has ended. */
  settlesIn?: number | null;
  /** When `current().signal` is aborted. By default 30. */
  timeout?: number;
  /** How long a caller waits for proof before it gets `Held`. By default 60. */
  wait?: number;
  pauseAfter?: number | null;
  concurrency?: number | null;
  rate?: Rate | null;
  tenantConcurrency?: number | null;
  tenantRate?: Rate | null;
  /** Asks the provider what became of `current().effectId`. */
  lookup?: (...args: P) => Eventually<Outcome | typeof ABSENT | Unfinished>;
  /** How long the provider keeps the records that `lookup` searches. */
  retainedFor?: number | null;
  /** Gives the result if the effect happened. Otherwise it bars the id and gives `ABSENT`. */
  void?: (...args: P) => Eventually<Outcome | typeof ABSENT | typeof PARTIAL>;
  /** Carries out what is missing of a partial effect, and gives the whole result. */
  complete?: (...args: P) => Eventually<Outcome | typeof PARTIAL>;
}

/** An effect that follows another. It is a function, or a `call` with a contract of its own. */
type Sequel<P extends unknown[], More = unknown> =
  | { (...args: P): unknown; call(...args: P): unknown } // or its own `call` would hide the types
  | (Guarantees<P, unknown> & More & { call: (...args: P) => unknown; name?: string });
type Compensation<P extends unknown[]> = Sequel<
  P,
  { verify?: (...args: P) => Eventually<boolean> }
>;

export interface ToolOptions<A, R> extends Identity<A>, Guarantees<[args: A], Found<R>> {
  /** It changes nothing, and is recorded like a step. */
  readOnly?: boolean;
  /** False if it has no result. Its lookup then returns `true` for "found". */
  returns?: boolean;
  approval?: boolean | ((args: A) => boolean);
  /** Names what it competes for with other effects. */
  resource?: (args: A) => string;
  commutes?: string;
  visible?: boolean;
  /** Reads each result: throws `Refused` or `NotSent`, or gives `PENDING`, `PARTIAL` or nothing. */
  // biome-ignore lint/suspicious/noConfusingVoidType: one that only throws returns void
  classify?: (result: Returned<R>) => Eventually<Unfinished | null | void>;
  undo?: Compensation<[result: Result<R>, args: A]>;
  /** A dry run. `onCommit` gives its answer, and checks see it. */
  quote?: (args: A) => unknown;
  /** Makes it a reservation, which needs `confirm` and `cancel`. */
  expiresIn?: number;
  confirm?: Sequel<[result: Result<R>, args: A]>;
  cancel?: Compensation<[result: Result<R>, args: A]>;
}

export interface StepOptions<A> extends Pick<Identity<A>, "secret">, Pick<AppOptions, "errors"> {}

interface Policy {
  /** Profiles, such as `compensation-safe`. A call that would break one is not sent. */
  require?: readonly string[];
  onUnsafe?: "raise" | "hold";
}

export interface WorkflowOptions<A> extends Identity<A>, Policy, Pick<AppOptions, "errors"> {
  version?: number;
  /** A cron expression. */
  schedule?: string;
  /** That of the schedule. By default UTC. */
  timezone?: string;
  /** Each sees all staged effects, and vetoes the commit unless it gives nothing or `true`. */
  checks?: Record<string, (staged: Staged[], args: A) => unknown>;
}

export interface BlockOptions extends Policy {
  /** It aborts if nobody is inside that long from now. By default a day. */
  deadline?: number;
}

export interface InboxOptions {
  concurrency?: number;
  tries?: number;
  timeout?: number;
}

/** A function whose effect happens once. */
export interface Tool<A, R> {
  /** Sends the effect, or gives the outcome that it already has. */
  (...args: Arguments<A>): Promise<R>;
  /** Stages the effect until its workflow commits, and gives its quote. */
  onCommit(...args: Arguments<A>): Promise<Json>;
}

export interface Workflow<A, R> {
  /** Runs it, waits for whoever is running it, or gives the outcome that it had. */
  (...args: Arguments<A>): Promise<R>;
  /** Gives its id without waiting. This process or any other runs it. */
  start(...args: Arguments<A>): Promise<string>;
  startAfter(when: number | Date, ...args: Arguments<A>): Promise<string>;
  /** Runs an aborted workflow anew. */
  retry(...args: Arguments<A>): Promise<R>;
}

export interface Block {
  readonly id: string;
  /** Leaves it open for a later turn, instead of committing it. */
  suspend(): void;
}

/** The call of a tool that is being made, or asked about. */
export interface Attempt {
  /** Give it to the provider as the idempotency key or the reference. */
  readonly effectId: string;
  /** From 1. */
  readonly number: number;
  readonly key: string | null;
  readonly tenant: string | null;
  /** Aborted after the tool's `timeout`. Pass it to `fetch`. */
  readonly signal: AbortSignal;
}

export interface Staged {
  tool: string;
  key: string | null;
  args: Record<string, Json>;
  quote: Json;
  /** That of a reservation. */
  result: Json;
}

export interface Message<Payload = Json> {
  id: string;
  producer: string;
  destination: string;
  key: string;
  payload: Payload;
  /** In ISO 8601, like every time here. */
  sentAt: string;
}

export interface Residue {
  effectId: string;
  tool: string;
  reason: string;
}

export interface Exposure {
  effectId: string;
  tool: string;
  seconds: number;
  reactions: string[];
}

/** Something that waits for proof or for a person. */
export interface Hold {
  effectId: string;
  kind: string;
  tool: string;
  reason: string;
  action: string;
  workflowIds: string[];
  since: string;
  key: string | null;
  tenant: string | null;
  args: Json;
  traceback: string;
  conversation: string | null;
}

export interface Status {
  id: string;
  state: string;
  result: Json;
  cause: string | null;
  residue: Residue[];
  exposed: Exposure[];
  holds: Hold[];
  effectIds: string[];
  waits: { kind: string; name: string; since: string; until: string | null; effectId: string }[];
  signals: { name: string; key: string | null; payload: Json; sent: string }[];
}
