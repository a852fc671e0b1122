/** The adapter for the Vercel AI SDK. */

import {
  gateway,
  isStepCount,
  jsonSchema,
  type LanguageModel,
  type LanguageModelMiddleware,
  type ModelMessage,
  type PrepareStepFunction,
  type StopCondition,
  type Tool,
  type ToolExecutionOptions,
  type ToolSet,
  wrapLanguageModel,
} from "ai";
import { type Contract, Contracts } from "./agents/contracts.js";
import { type Item, item } from "./agents/history.js";
import { Run, type RunOptions, type Told, type Use } from "./agents/run.js";
import { MARK, REPEAT, REPEAT_DESCRIPTION, REPEAT_SCHEMA } from "./agents/words.js";
import type { App } from "./app.js";
import { Invalid } from "./errors.js";
import { checked } from "./options.js";

export type { Contract };

/** The part of the SDK's options that is read or replaced. */
interface Settings {
  tools?: ToolSet;
  prompt?: string | ModelMessage[];
  messages?: ModelMessage[];
  activeTools?: readonly string[];
  prepareStep?: PrepareStepFunction<ToolSet>;
  stopWhen?: StopCondition<ToolSet> | StopCondition<ToolSet>[];
  toolApproval?: unknown;
}

/** After a response that has ended so, the SDK runs none of its calls and asks nothing more. */
const CUT_OFF = new Set(["length", "content-filter", "other"]);

interface Part {
  type: string;
  toolCallId?: string;
  toolName?: string;
  input?: unknown;
  providerExecuted?: boolean;
}

/** Protects the tools that an agent already has. A tool with no contract is a black-box write. */
export class Onceward {
  readonly #contracts: Contracts;

  constructor(app: App, contracts?: Record<string, Contract>) {
    this.#contracts = new Contracts(app, contracts);
  }

  /**
   * Gives the options of one call of `generateText` or `streamText`, with their tools protected.
   * A hold ends that call with `Held`.
   */
  protect<S extends object>(settings: S, options: RunOptions): S {
    const given = checked("protect", options, ["conversation", "turn"]);
    return { ...settings, ...new ProtectedCall(this.#contracts, settings, given).settings() };
  }
}

class ProtectedCall {
  readonly #contracts: Contracts;
  readonly #given: Settings;
  readonly #run: Run;
  readonly #tools: ToolSet;
  #isUsed = false;
  /** The latest response has a call that may be left to the caller, which would end the run. */
  #mayEndHere = false;

  constructor(contracts: Contracts, given: Settings, options: Partial<RunOptions>) {
    const prompt = given.messages ?? given.prompt;
    if (prompt === undefined) {
      throw new Invalid("protect takes the options of one call, with its prompt or messages.");
    }
    const messages: ModelMessage[] = Array.isArray(prompt)
      ? prompt
      : [{ role: "user", content: prompt }];
    this.#contracts = contracts;
    this.#given = given;
    this.#run = new Run(contracts, options, messages.at(-1)?.role === "tool");
    this.#run.history.begin(messages.flatMap(itemsOf));
    const tools = Object.entries(given.tools ?? {});
    if (tools.some(([name]) => name === REPEAT)) {
      throw new Invalid("These options are protected already.");
    }
    contracts.requireMatched(tools.map(([name]) => name));
    const guarded = tools.map(([name, tool]) => [name, this.#guard(name, tool)]);
    this.#tools = { ...Object.fromEntries(guarded), [REPEAT]: this.#repeatTool() };
  }

  settings(): Settings {
    const { activeTools, prepareStep, stopWhen = isStepCount(1) } = this.#given;
    return {
      tools: this.#tools,
      ...withRepeat(activeTools),
      prepareStep: async (step) => {
        if (step.stepNumber === 0 && this.#isUsed && !step.experimental_steeringMessages) {
          throw new Invalid("Protected options serve one call. Call protect() for each.");
        }
        this.#isUsed = true;
        const own = await prepareStep?.(step);
        const model = resolved(own?.model ?? step.model);
        const middleware = this.#middleware();
        return {
          ...own,
          ...withRepeat(own?.activeTools),
          model: wrapLanguageModel({ model, middleware }),
        };
      },
      stopWhen: async (steps) => {
        const conditions = [stopWhen].flat().map((condition) => condition(steps));
        const stops = (await Promise.all(conditions)).some(Boolean);
        if (stops) await this.#run.finish();
        return stops;
      },
    };
  }

  #guard(name: string, tool: Tool): Tool {
    const { execute } = tool;
    if (!execute) {
      const kind = tool.type === "provider" ? "run by its provider" : "a tool with no execute";
      this.#contracts.requireNone(name, kind);
      return tool;
    }
    const isWrite = this.#contracts.writeOf(name, execute) !== undefined;
    // What a read yields on its way still reaches the user.
    const yields = !isWrite && execute.constructor.name === "AsyncGeneratorFunction";
    return {
      ...tool,
      execute: (input: unknown, options: ToolExecutionOptions<unknown>) => {
        const { toolCallId: id, context, abortSignal: signal } = options;
        const run = (input: unknown, abortSignal: AbortSignal | undefined) => {
          const output = execute.call(tool, input, { ...options, abortSignal });
          return yields ? output : lastOf(output);
        };
        const use = { id, tool: name, input, code: execute, context, signal, run };
        return yields ? this.#outputs(use) : this.#run.call(use).then((told) => this.#output(told));
      },
      toModelOutput: (options) => {
        if (this.#mayEndHere) this.#run.requireGoing();
        const { output } = options;
        const isWords = typeof output === "string" && output.startsWith(MARK);
        if (tool.toModelOutput && !isWords) return tool.toModelOutput(options);
        return typeof output === "string"
          ? { type: "text", value: output }
          : { type: "json", value: JSON.parse(JSON.stringify(output) ?? "null") };
      },
    } as Tool;
  }

  #repeatTool(): Tool {
    return {
      description: REPEAT_DESCRIPTION,
      inputSchema: jsonSchema(REPEAT_SCHEMA),
      execute: async (input, { toolCallId: id }) =>
        this.#output(await this.#run.allowRepeat({ id, tool: REPEAT, input })),
    };
  }

  async *#outputs(use: Use): AsyncGenerator<unknown> {
    for await (const told of this.#run.stream(use)) yield this.#output(told);
  }

  #output(told: Told): unknown {
    if ("value" in told) return told.value;
    // Only a result comes to `toModelOutput`, which is then the last place to stop the run.
    if (told.failed && !(told.stopped && this.#mayEndHere)) throw new Error(told.text);
    return told.text;
  }

  /** Sees each of the model's responses whole, before any of its calls is run. */
  #middleware(): LanguageModelMiddleware {
    return {
      transformParams: async ({ params }) => {
        const text = await this.#run.beforeModel();
        if (!text) return params;
        const reminder = { role: "user" as const, content: [{ type: "text" as const, text }] };
        return { ...params, prompt: [...params.prompt, reminder] };
      },
      wrapGenerate: async ({ doGenerate }) => {
        const response = await doGenerate();
        await this.#responded(response.content, response.finishReason.unified);
        return response;
      },
      wrapStream: async ({ doStream }) => {
        const response = await doStream();
        const parts: Part[] = [];
        const stream = response.stream.pipeThrough(
          new TransformStream({
            transform: async (part, controller) => {
              if (part.type === "tool-call") parts.push(part);
              if (part.type === "finish") await this.#responded(parts, part.finishReason.unified);
              controller.enqueue(part);
            },
          }),
        );
        return { ...response, stream };
      },
    };
  }

  async #responded(parts: Part[], reason: string): Promise<void> {
    const calls = callsIn(parts);
    for (const call of calls) this.#run.history.add(call);
    const isLeftToCaller = (name: string) => name in this.#tools && !this.#tools[name]?.execute;
    const left = calls.filter((call) => isLeftToCaller(call.tool));
    const mayAsk = (name: string) => this.#given.toolApproval || this.#tools[name]?.needsApproval;
    this.#mayEndHere = left.length > 0 || calls.some((call) => mayAsk(call.tool));
    if (left.length === calls.length || CUT_OFF.has(reason)) await this.#run.finish();
  }
}

function withRepeat(activeTools: readonly string[] | undefined) {
  return activeTools?.length ? { activeTools: [...activeTools, REPEAT] } : {};
}

function resolved(model: LanguageModel) {
  if (typeof model !== "string") return model;
  return (globalThis.AI_SDK_DEFAULT_PROVIDER ?? gateway).languageModel(model);
}

/** A tool that streams has its result in the last value. */
async function lastOf(output: unknown): Promise<unknown> {
  if (!(Symbol.asyncIterator in Object(output))) return output;
  let last: unknown;
  for await (const value of output as AsyncIterable<unknown>) last = value;
  return last;
}

function callsIn(parts: Part[]) {
  return parts
    .filter((part) => part.type === "tool-call" && !part.providerExecuted)
    .map(({ toolCallId = "", toolName = "", input }) => ({
      id: toolCallId,
      tool: toolName,
      input,
    }));
}

function itemsOf({ role, content }: ModelMessage): Item[] {
  const parts = typeof content === "string" ? [{ type: "text", text: content }] : content;
  const text = parts.map((part) => (part.type === "text" ? part.text : "")).join("");
  if (role === "user") return [item("user", text)];
  if (role === "assistant") return [item("model", text, callsIn(parts))];
  return parts.some((part) => part.type === "tool-result") ? [item("result")] : [];
}
