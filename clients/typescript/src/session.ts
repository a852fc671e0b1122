/** Carries one session's messages to the site and back, each once and in order. */

import { randomBytes } from "node:crypto";
import { setImmediate, setTimeout } from "node:timers/promises";
import { type Link, Unanswered } from "./link.js";
import type { Incoming } from "./protocol.js";
import { detached } from "./scope.js";
import type { Fields } from "./values.js";

const LARGEST_BATCH = (1 << 20) - 1024;
const SLOWEST_UPLOAD = 50_000; // bytes a second

/** Gives the seconds since it was made. The monotonic clock stops while a machine sleeps. */
export type Stopwatch = () => number;

export function stopwatch(): Stopwatch {
  const [monotonic, wall] = [performance.now(), Date.now()];
  return () => Math.max(performance.now() - monotonic, Date.now() - wall) / 1000;
}

export interface Outgoing {
  readonly text: string;
  /** The site may have it. */
  left: boolean;
  /** The site has it. */
  taken: boolean;
}

/** Since when, by `performance.now`, no sealed reply has come, and why. */
export interface Outage {
  since: number;
  why: string;
}

export interface Listener {
  /** `age` runs from when the `listen` that brought it left. */
  onMessage(message: Incoming, age: Stopwatch): void;
  /** With no `error`, the site has said that the session is gone. */
  onEnd(error?: Error): void;
  onChange(): void;
}

export class Session {
  isOpen = false;
  /** Whether any exchange has failed. */
  hadOutage = false;
  readonly age = stopwatch();
  readonly #id = randomBytes(16).toString("hex");
  readonly #link: Link;
  readonly #lease: number;
  readonly #listener: Listener;
  readonly #stopped = new AbortController();
  readonly #outages = new Map<string, Outage>();
  readonly #outbox: Outgoing[] = [];
  #taken = 0;
  #heard = 0;
  #isTelling = false;

  /** It opens after `delay` seconds. Until then, the `outage` of the one before it goes on. */
  constructor(
    link: Link,
    opening: Fields & { lease: number },
    listener: Listener,
    { delay, outage }: { delay: number; outage: Outage | undefined },
  ) {
    this.#link = link;
    this.#lease = opening.lease;
    this.#listener = listener;
    if (outage) this.#outages.set("open", outage);
    this.#spawn(async () => {
      await this.#pause(delay);
      const payload = JSON.stringify({ ...opening, session: this.#id });
      await this.#persist("open", () => this.#post("open", payload, Math.max(10, this.#lease)));
      this.isOpen = true;
      this.#listener.onChange();
      this.#flush();
      await this.#listen();
    });
  }

  get outage(): Outage | undefined {
    return [...this.#outages.values()].sort((a, b) => a.since - b.since)[0];
  }

  tell(message: Fields): Outgoing {
    const outgoing = { text: JSON.stringify(message), left: false, taken: false };
    this.#outbox.push(outgoing);
    this.#flush();
    return outgoing;
  }

  /** Takes a message back, unless the site may have it. */
  withdraw(outgoing: Outgoing): boolean {
    const index = outgoing.left ? -1 : this.#outbox.indexOf(outgoing);
    if (index >= 0) this.#outbox.splice(index, 1);
    return index >= 0;
  }

  /** Makes no more requests, so that the site ends it after its lease. */
  stop(): void {
    this.#stopped.abort();
  }

  #spawn(loop: () => Promise<void>): void {
    detached(loop).catch((error) => this.#end(error));
  }

  #end(error?: Error): void {
    if (this.#stopped.signal.aborted) return;
    this.stop();
    this.#listener.onEnd(error);
  }

  async #listen(): Promise<void> {
    const seconds = this.#lease / 3 + Math.max(1, this.#lease / 3);
    for (;;) {
      let age = stopwatch();
      const reply = await this.#persist("listen", () => {
        age = stopwatch();
        const payload = JSON.stringify({ session: this.#id, heard: this.#heard });
        return this.#post("listen", payload, seconds);
      });
      if ("gone" in reply) return this.#end();
      const { messages, first } = reply as { messages: Incoming[]; first: number };
      for (const message of messages.slice(this.#heard + 1 - first)) {
        this.#stopped.signal.throwIfAborted();
        this.#heard += 1;
        this.#listener.onMessage(message, age);
        await setImmediate(); // the code that it has woken runs until it waits again
      }
    }
  }

  #flush(): void {
    if (this.#isTelling || !this.isOpen) return;
    this.#isTelling = true;
    this.#spawn(async () => {
      await setImmediate(); // what is asked for together leaves together
      while (this.#outbox.length) {
        const reply = await this.#persist("tell", () => this.#tellBatch());
        // The `listen` hears that too, after any answers that are on their way.
        if ("gone" in reply) return this.#pause(1).then(() => this.#end());
        for (const outgoing of this.#outbox.splice(0, Number(reply.taken) - this.#taken)) {
          outgoing.taken = true;
        }
        this.#taken = Number(reply.taken);
        this.#listener.onChange();
      }
      this.#isTelling = false;
    });
  }

  async #tellBatch(): Promise<Fields> {
    const batch: Outgoing[] = [];
    let size = 0;
    for (const outgoing of this.#outbox) {
      const more = Buffer.byteLength(outgoing.text) + 1;
      if (batch.length && size + more > LARGEST_BATCH) break;
      batch.push(outgoing);
      size += more;
    }
    const fresh = batch.filter((outgoing) => !outgoing.left);
    const head = `"session":"${this.#id}","heard":${this.#heard},"first":${this.#taken + 1}`;
    const payload = `{${head},"messages":[${batch.map((outgoing) => outgoing.text)}]}`;
    for (const outgoing of fresh) outgoing.left = true;
    try {
      const seconds = Math.max(3, this.#lease / 2) + size / SLOWEST_UPLOAD;
      return await this.#post("tell", payload, seconds);
    } catch (error) {
      if (error instanceof Unanswered && !error.left) {
        for (const outgoing of fresh) outgoing.left = false;
      }
      throw error;
    }
  }

  #post(route: string, payload: string, seconds: number): Promise<Fields> {
    const { signal } = this.#stopped;
    return this.#link.post(route, payload, { session: this.#id, seconds, signal });
  }

  async #persist(route: string, attempt: () => Promise<Fields>): Promise<Fields> {
    for (let failures = 0; ; failures++) {
      const started = performance.now();
      try {
        this.#stopped.signal.throwIfAborted();
        const reply = await attempt();
        this.#stopped.signal.throwIfAborted();
        this.#outages.delete(route);
        return reply;
      } catch (error) {
        if (!(error instanceof Unanswered) || this.#stopped.signal.aborted) throw error;
        const due = Math.min(performance.now(), started + (this.#lease / 3) * 1000);
        const since = this.#outages.get(route)?.since ?? due;
        this.#outages.set(route, { since, why: error.message.replace(/[. ]+$/, "") });
        this.hadOutage = true;
        this.#listener.onChange();
        const pause = Math.min(0.05 * 2 ** failures, this.#lease / 4, 2);
        await this.#pause(error.retryAfter + pause * (0.5 + Math.random() / 2));
      }
    }
  }

  #pause(seconds: number): Promise<void> {
    return setTimeout(seconds * 1000, undefined, { ref: false, signal: this.#stopped.signal });
  }
}
