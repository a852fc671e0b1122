/** The adapter for the OpenAI Agents SDK. */

import { AsyncLocalStorage } from "node:async_hooks";
import {
  Agent,
  type AgentInputItem,
  type CallModelInputFilter,
  type FunctionTool,
  type MCPServer,
  type NonStreamRunOptions,
  type RunContext,
  type Runner,
  type RunResult,
  RunState,
  run as runAgent,
  StreamedRunResult,
  type StreamRunOptions,
  tool,
} from "@openai/agents";
import { type Contract, Contracts } from "./agents/contracts.js";
import { type Item, item } from "./agents/history.js";
import { Run, type RunOptions, requireNoError, type Told } from "./agents/run.js";
import { REPEAT, REPEAT_DESCRIPTION, REPEAT_SCHEMA } from "./agents/words.js";
import type { App } from "./app.js";
import { Invalid, Misconfigured } from "./errors.js";

export type { Contract };

// biome-ignore lint/suspicious/noExplicitAny: the SDK's own bound for any agent
type AnyAgent = Agent<any, any>;
type Input<C, A extends AnyAgent> = string | AgentInputItem[] | RunState<C, A>;
type Details = Parameters<FunctionTool["invoke"]>[2];
type Execute = (input: unknown, context?: RunContext, details?: Details) => unknown;

interface Options extends Partial<RunOptions> {
  /** Your own `Runner`, if it is not to be the default one. */
  runner?: Runner;
}

interface Running {
  run: Run;
  contracts: Contracts;
  /** The names of the tools that its agents are known to have. */
  tools: Set<string>;
}

interface McpCall {
  error?: unknown;
  isAnswered?: true;
}

const running = new AsyncLocalStorage<Running>();
/** The SDK turns an MCP server's error into text, so the server's wrapper notes it here. */
const mcpCall = new AsyncLocalStorage<McpCall>();
/** The functions that are ours: each tool's `invoke`, `getMcpTools` and `callTool`. */
const ours = new WeakSet<object>();

/** Protects an agent's tools. A tool with no contract is a black-box write. */
export class Onceward {
  readonly #contracts: Contracts;

  constructor(app: App, contracts?: Record<string, Contract>) {
    this.#contracts = new Contracts(app, contracts);
  }

  /** Takes the place of the SDK's `tool`, which would hide a failure behind a text result. */
  readonly tool = ((options: Parameters<typeof tool>[0]) => {
    const code = options.execute as Execute;
    const execute: Execute = async (input, context, details) => {
      const told = await this.#current().call({
        ...useOf(made.name, input, context, details),
        code,
        run: (input, signal) => code(input, context, { ...details, signal }),
      });
      return outputOf(told, options);
    };
    const made = tool({ ...options, name: options.name || code.name, execute } as typeof options);
    this.#contracts.writeOf(made.name, code);
    ours.add(made.invoke);
    return made;
  }) as typeof tool;

  /**
   * Changes the agent, and those that it hands off to. `run` calls it, and so must you before you
   * restore a `RunState` or make the agent a tool.
   */
  protect<A extends AnyAgent>(agent: A): A {
    for (const one of reachable(agent)) {
      this.#requireGuarded(one);
      if (!one.tools.some(({ name }) => name === REPEAT)) one.tools = [...one.tools, repeatTool];
      if (one.mcpServers.length) guardMcp(one);
    }
    return agent;
  }

  /** Is the SDK's `run`. `conversation` defaults to the session's id. A hold ends it with `Held`. */
  run<A extends AnyAgent, C = undefined>(
    agent: A,
    input: Input<C, A>,
    options: NonStreamRunOptions<C, A> & Options,
  ): Promise<RunResult<C, A>>;
  run<A extends AnyAgent, C = undefined>(
    agent: A,
    input: Input<C, A>,
    options: StreamRunOptions<C, A> & Options,
  ): Promise<StreamedRunResult<C, A>>;
  async run(
    agent: AnyAgent,
    input: Input<unknown, AnyAgent>,
    given: (NonStreamRunOptions<unknown> | StreamRunOptions<unknown>) & Options = {},
  ): Promise<unknown> {
    const { conversation: named, turn, runner, ...rest } = given;
    const conversation = named ?? rest.conversationId ?? (await rest.session?.getSessionId());
    const contracts = this.#contracts;
    const isResume = input instanceof RunState;
    const run = new Run(contracts, { conversation, turn }, isResume);
    if (isResume) run.history.begin(input.history.flatMap(itemsOf));
    const tools = new Set<string>();
    for (const one of reachable(this.protect(agent))) for (const t of one.tools) tools.add(t.name);

    let hasBegun = isResume;
    const own = rest.callModelInputFilter ?? runner?.config.callModelInputFilter;
    const callModelInputFilter: CallModelInputFilter = async (call) => {
      this.#requireGuarded(call.agent);
      if (call.agent.mcpServers.length && !ours.has(call.agent.getMcpTools)) {
        throw new Invalid(`${call.agent.name} has MCP servers. Call protect() on it.`);
      }
      contracts.requireMatched(tools);
      if (!hasBegun) run.history.begin(call.modelData.input.flatMap(itemsOf));
      hasBegun = true;
      const reminder = await run.beforeModel();
      const data = (await own?.(call)) ?? call.modelData;
      // Not among the input, which a session would keep.
      const instructions = [data.instructions, reminder].filter(Boolean).join("\n\n");
      return reminder ? { ...data, instructions } : data;
    };
    Object.assign(callModelInputFilter, own);

    const options = { ...rest, callModelInputFilter } as NonStreamRunOptions<unknown>;
    const start = () =>
      runner ? runner.run(agent, input, options) : runAgent(agent, input, options);
    const result = await running.run({ run, contracts, tools }, start).catch((error) => {
      run.requireGoing(); // the SDK wraps what a tool throws
      throw error;
    });
    const end = async () => (result.interruptions.length ? run.requireGoing() : run.finish());
    if (result instanceof StreamedRunResult) endWith(result, end);
    else await end();
    return result;
  }

  #current(): Run {
    const now = running.getStore();
    if (now?.contracts === this.#contracts) return now.run;
    throw new Invalid("This tool is protected, so run its agent with the run of its Onceward.");
  }

  /** The SDK would turn a hold into text. Only the tool of `asTool` has `on`. */
  #mayBePlain(one: { name: string }): boolean {
    return this.#contracts.delegates(one.name) ? "on" in one : this.#contracts.passes(one.name);
  }

  #requireGuarded(agent: AnyAgent): void {
    const names = new Set<string>();
    for (const one of agent.tools) {
      if (one.type !== "function") {
        this.#contracts.requireNone(one.name, "no function tool");
      } else if (!ours.has(one.invoke) && !this.#mayBePlain(one)) {
        throw new Invalid(
          `${one.name} of ${agent.name} is not protected. Make it with the tool() of your ` +
            "Onceward, or give it the contract { readOnly: true } or, if it is an agent with " +
            "protected tools, { delegates: true }.",
        );
      } else if (names.has(one.name)) {
        throw new Invalid(`${agent.name} has two tools named ${one.name}. Rename one.`);
      }
      names.add(one.name);
    }
  }
}

const repeatTool = tool({
  name: REPEAT,
  description: REPEAT_DESCRIPTION,
  parameters: REPEAT_SCHEMA,
  execute: async (input, context, details) =>
    outputOf(await currentRun().run.allowRepeat(useOf(REPEAT, input, context, details))),
});
ours.add(repeatTool.invoke);

function currentRun(): Running {
  const now = running.getStore();
  if (!now) throw new Invalid("This agent is protected, so run it with the run of its Onceward.");
  return now;
}

function useOf(tool: string, input: unknown, context?: RunContext, details?: Details) {
  const id = details?.toolCall?.callId ?? "";
  return { id, tool, input, context: context?.context, signal: details?.signal };
}

/** `options` are the tool's own, which may say what is to become of an error. */
function outputOf(told: Told, options: { errorFunction?: unknown; outputSchema?: unknown } = {}) {
  if ("value" in told) return told.value;
  const isHandled = told.failed && !told.stopped && options.errorFunction !== undefined;
  if (isHandled || options.outputSchema) throw new Error(told.text);
  return told.text;
}

function reachable(agent: AnyAgent): Set<AnyAgent> {
  const agents = new Set([agent]);
  for (const one of agents) {
    for (const next of one.handoffs) agents.add(next instanceof Agent ? next : next.agent);
  }
  return agents;
}

/** The SDK has no hook at the end of a stream that could make it fail. */
function endWith(result: object, end: () => Promise<void>): void {
  const { _done: done, _raiseError: fail } = Object(result);
  if (typeof done !== "function" || typeof fail !== "function") {
    throw new Misconfigured(
      "Onceward cannot guard the end of a stream in this version of @openai/agents. Upgrade " +
        "onceward, or install an earlier @openai/agents.",
    );
  }
  Object.assign(result, { _done: () => void end().then(done.bind(result), fail.bind(result)) });
}

function guardMcp(agent: AnyAgent): void {
  const list = agent.getMcpTools;
  if (ours.has(list)) return;
  agent.getMcpTools = async (...args) => {
    agent.mcpServers.forEach(noteErrors);
    const tools = await list.apply(agent, args);
    for (const one of tools) {
      running.getStore()?.tools.add(one.name);
      if (one.type === "function" && !ours.has(one.invoke)) guardMcpTool(one as FunctionTool);
    }
    return tools;
  };
  ours.add(agent.getMcpTools);
}

function guardMcpTool(mcpTool: FunctionTool): void {
  const { invoke, name } = mcpTool;
  mcpTool.invoke = async (context, text, details) => {
    const run = async (input: unknown, signal: AbortSignal | undefined) => {
      const call: McpCall = {};
      const send = () => invoke(context, JSON.stringify(input), { ...details, signal });
      const output = await mcpCall.run(call, send);
      if ("error" in call) throw call.error;
      if (!call.isAnswered) throw new Error(`The SDK failed before ${name} was answered.`);
      return output;
    };
    const use = { ...useOf(name, JSON.parse(text || "{}"), context, details), run };
    const told = currentRun().run.call(use);
    return outputOf(await told.catch((error) => ({ text: String(error), failed: true })));
  };
  ours.add(mcpTool.invoke);
}

function noteErrors(server: MCPServer): void {
  for (const method of ["callTool", "callToolResult"] as const) {
    const call = server[method] as ((...args: unknown[]) => Promise<unknown>) | undefined;
    if (!call || ours.has(call)) continue;
    const noting = async (...args: unknown[]) => {
      const noted = mcpCall.getStore();
      if (!noted) return call.apply(server, args);
      try {
        const result = requireNoError(await call.apply(server, args));
        noted.isAnswered = true;
        return result;
      } catch (error) {
        noted.error = error;
        throw error;
      }
    };
    ours.add(noting);
    Object.assign(server, { [method]: noting });
  }
}

function itemsOf(one: AgentInputItem): Item[] {
  if (one.type === "function_call") {
    return [item("model", "", [{ id: one.callId, tool: one.name, input: one.arguments }])];
  }
  if (one.type === "function_call_result") return [item("result")];
  if (!("role" in one) || one.role === "system" || !("content" in one)) return [];
  const parts = typeof one.content === "string" ? [{ text: one.content }] : one.content;
  const text = parts.map((part) => ("text" in part ? part.text : "")).join("");
  return [item(one.role === "user" ? "user" : "model", text)];
}
