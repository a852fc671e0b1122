/** Finds the timers that a workflow function has set, which suspending it would start anew. */

import { createHook } from "node:async_hooks";
import { scope } from "./scope.js";

interface Timer {
  _destroyed?: boolean;
}

const hook = createHook({
  init(_id, type, _trigger, timer) {
    if (type === "Timeout") scope.getStore()?.order?.timers?.add(timer);
  },
});
let watchers = 0;

/** The hook slows every promise a little, so it is on only while some function runs. */
export class Timers {
  readonly #timers = new Set<Timer>();
  #isWatching = true;

  constructor() {
    if (watchers++ === 0) hook.enable();
  }

  add(timer: Timer): void {
    if (this.#isWatching) this.#timers.add(timer);
  }

  get areLive(): boolean {
    for (const timer of this.#timers) if (timer._destroyed) this.#timers.delete(timer);
    return this.#timers.size > 0;
  }

  stop(): void {
    if (this.#isWatching && --watchers === 0) hook.disable();
    this.#isWatching = false;
    this.#timers.clear();
  }
}
