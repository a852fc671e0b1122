/** Keeps a session open for as long as one is needed, and lets a finished script exit. */

import { Misconfigured } from "./errors.js";
import { Link } from "./link.js";
import type { Incoming } from "./protocol.js";
import { detached } from "./scope.js";
import { type Outage, Session, type Stopwatch } from "./session.js";
import type { AppOptions } from "./types.js";
import type { Fields } from "./values.js";

/** So many sessions running that were gone within so many seconds tell of a load balancer. */
const [MOST_SHORT_LIVES, SHORT_LIFE] = [4, 2];

export interface Owner {
  /** The fields of an `open` that say what the app is. */
  opening(): Fields;
  onMessage(message: Incoming, age: Stopwatch): void;
  /** The session is over. With an `error`, a new one would probably meet the same. */
  onEnd(error?: Error): void;
  onChange(): void;
  /** The process has nothing else to do. */
  onIdle(): void;
}

const connected = new Set<Owner>();

function beforeExit(): void {
  for (const owner of connected) owner.onIdle();
}

export class Connection {
  session: Session | undefined;
  /** Whether any session has been open. */
  hasWorked = false;
  readonly #options: AppOptions;
  readonly #owner: Owner;
  #link: Link | undefined;
  #outage: Outage | undefined;
  #shortLives = 0;
  #errors = 0;

  constructor(options: AppOptions, owner: Owner) {
    this.#options = options;
    this.#owner = owner;
  }

  /** Since when the site has been away, with a sentence that says so. */
  get outage(): Outage | undefined {
    const outage = this.session?.outage;
    const why = `No sealed answer came from ${this.#link?.site}: ${outage?.why}.`;
    return outage && { since: outage.since, why };
  }

  /** Throws if the URL or the credential cannot be used. */
  prepare(): Link {
    this.#link ??= new Link(this.#options);
    return this.#link;
  }

  open(): Session {
    const owner = this.#owner;
    const opening = { ...owner.opening(), lease: this.#options.lease ?? 10, doubles: true };
    const troubles = Math.max(this.#errors, this.#shortLives - 1);
    const delay = troubles > 0 ? Math.min(0.05 * 2 ** troubles, 2) : 0;
    const session: Session = new Session(
      this.prepare(),
      opening,
      {
        onMessage: (message, age) => {
          this.#errors = 0;
          owner.onMessage(message, age);
        },
        onChange: () => {
          this.hasWorked ||= session.isOpen;
          owner.onChange();
        },
        onEnd: (error) => this.#ended(session, error),
      },
      { delay, outage: this.#outage },
    );
    if (!connected.size) process.on("beforeExit", beforeExit);
    connected.add(owner);
    this.#outage = undefined;
    this.session = session;
    return session;
  }

  /** Gives the session up without a word. A new one that opens at once continues its outage. */
  abandon(): void {
    this.#outage = this.session?.outage;
    this.session?.stop();
    this.#forget();
    this.#owner.onEnd();
    this.#outage = undefined;
  }

  /** For an orderly end, which is no sign of trouble however soon it comes. */
  rest(): void {
    this.#shortLives = 0;
    this.#link?.close();
  }

  #ended(session: Session, error?: Error): void {
    const isShort = !error && !session.hadOutage && session.age() < SHORT_LIFE;
    this.#shortLives = isShort ? this.#shortLives + 1 : 0;
    this.#errors = error ? this.#errors + 1 : 0;
    if (this.#shortLives >= MOST_SHORT_LIVES) {
      error = new Misconfigured(
        `${this.#link?.site} keeps losing sessions as soon as they are open. A load balancer ` +
          "must keep each session on one server, by the header Onceward-Session.",
      );
    }
    this.#forget();
    detached(() => this.#owner.onEnd(error));
  }

  #forget(): void {
    this.session = undefined;
    connected.delete(this.#owner);
    if (!connected.size) process.off("beforeExit", beforeExit);
  }
}
