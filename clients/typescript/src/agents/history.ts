/** Says where in its conversation a model stands. The site gets digests, and no text. */

import { randomBytes } from "node:crypto";
import { digest, type Fields } from "../values.js";

export interface Call {
  id: string;
  tool: string;
  /** As JSON text, or its value. */
  input: unknown;
}

export interface Item {
  role: "user" | "model" | "result";
  text: string;
  calls: [id: string, wording: string][];
}

export function item(role: Item["role"], text = "", calls: Call[] = []): Item {
  return { role, text: text && digest(text), calls: calls.map((c) => [idOf(c), wordingOf(c)]) };
}

function idOf({ id }: Call): string {
  return /^[ -~]{0,200}$/.test(id) ? id : digest(id);
}

function wordingOf({ tool, input }: Call): string {
  try {
    return digest([tool, typeof input === "string" ? JSON.parse(input || "{}") : input]);
  } catch {
    return digest([tool, String(input)]);
  }
}

/** Room for a sub-agent's responses, between those of the agent around it. */
const MOST_RESPONSES = 1000;

export class History {
  readonly #conversation: string;
  #request: string;
  /** What its responses are counted from. */
  #offset = 0;
  readonly #items: Item[] = [];
  #response: Item | undefined;
  /** Those of the sub-agents that its latest response has called. */
  #inner: History[] = [];
  /** Those of the sub-agents that were called together with this one. */
  #peers: History[] = [];

  /** A resume has no `turn` of its own, so its history tells which request it belongs to. */
  constructor(conversation: string, turn: string | undefined, isResume: boolean) {
    this.#conversation = conversation;
    this.#request = turn ? digest(turn) : isResume ? "" : randomBytes(16).toString("hex");
  }

  /** Makes it a part of the turn of `outer`, whose latest response has called this sub-agent. */
  nestIn(outer: History): boolean {
    if (outer.#conversation !== this.#conversation) return false;
    const offset = (outer.#offset + outer.#responses()) * MOST_RESPONSES;
    this.#request = outer.#request || digest(outer.#items);
    this.#offset = Math.min(offset, Number.MAX_SAFE_INTEGER - MOST_RESPONSES);
    this.#peers = outer.#inner;
    this.#peers.push(this);
    return true;
  }

  /** Takes what came before this run. Frameworks split one response into several items. */
  begin(items: Item[]): void {
    for (const one of items) {
      const last = this.#items.at(-1);
      if (last?.role !== one.role || one.role === "user") this.#items.push(one);
      else last.calls.push(...one.calls);
    }
    this.#response = this.#items.findLast((one) => one.role !== "result");
    if (!this.#response?.calls.length) this.#response = undefined;
  }

  /** The model is asked again, so it has had the results of its last response. */
  next(): void {
    if (this.#response) this.#items.push(item("result"));
    this.#response = undefined;
    this.#inner = [];
  }

  /** Notes a call of the model's latest response. */
  add(call: Call): void {
    if (!this.#response) {
      this.#response = item("model");
      this.#items.push(this.#response);
    }
    const { calls } = this.#response;
    if (!calls.some(([id]) => id === idOf(call))) calls.push([idOf(call), wordingOf(call)]);
  }

  place(call?: Call): Fields {
    const history = structuredClone(this.#items);
    // Calls that are made side by side are no rewordings of each other.
    const others = this.#peers.flatMap((peer) => (peer === this ? [] : peer.#items));
    if (call && this.#response) history.at(-1)?.calls.push(...others.flatMap((one) => one.calls));
    return {
      conversation: this.#conversation,
      history,
      call_id: call ? idOf(call) : "",
      wording: call ? wordingOf(call) : "",
      request: this.#request,
      response: this.#request ? this.#offset + this.#responses() : 0,
    };
  }

  /** How many the model has given since the user spoke. */
  #responses(): number {
    const turn = this.#items.slice(this.#items.findLastIndex((one) => one.role === "user") + 1);
    return turn.filter((one) => one.role === "model").length;
  }
}
