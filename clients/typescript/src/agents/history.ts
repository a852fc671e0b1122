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

export class History {
  readonly #conversation: string;
  readonly #request: string;
  readonly #items: Item[] = [];
  #response: Item | undefined;

  /** A resume has no `turn` of its own, so its history tells which request it belongs to. */
  constructor(conversation: string, turn: string | undefined, isResume: boolean) {
    this.#conversation = conversation;
    this.#request = turn ? digest(turn) : isResume ? "" : randomBytes(16).toString("hex");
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
    const items = this.#items;
    const turn = items.slice(items.findLastIndex((one) => one.role === "user") + 1);
    return {
      conversation: this.#conversation,
      history: structuredClone(items),
      call_id: call ? idOf(call) : "",
      wording: call ? wordingOf(call) : "",
      request: this.#request,
      response: this.#request ? turn.filter((one) => one.role === "model").length : 0,
    };
  }
}
