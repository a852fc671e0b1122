"""Scripted models for the TypeScript frameworks, behind one function `play`.

`play(tools, script, options)` runs an agent whose model gives each response of `script` in turn:
a list of `[tool, args]`, a function that makes one of the last result, or the final text. It gives
that text. `seen` has what the model was told. With `bare`, Onceward takes no part.
"""

_COMMON = """
import { z } from "zod";
const app = new App(NAME);
const seen = { results: [], prompt: "" };
const callId = () => `call_${crypto.randomUUID()}`;
const parameters = z.object({ order: z.string() });
const nextOf = (script) => {
  const next = script.shift();
  return typeof next === "function" ? next(seen.results.at(-1)) : next;
};
"""

AI = (
    _COMMON
    + """
import { generateText, isStepCount, streamText, tool, ToolLoopAgent } from "ai";
import { convertArrayToReadableStream, MockLanguageModelV4 } from "ai/test";
import { Onceward } from "onceward/ai";

const usage = { inputTokens: { total: 1 }, outputTokens: { total: 1 } };
function modelOf(script) {
  function respond({ prompt }) {
    const parts = prompt.filter((m) => m.role === "tool").flatMap((m) => m.content);
    seen.results = parts.map((part) => part.output.value);
    seen.prompt = JSON.stringify(prompt);
    const next = nextOf(script);
    const isText = typeof next === "string";
    const content = isText ? [{ type: "text", text: next }] : next.map(([toolName, args]) => (
      { type: "tool-call", toolCallId: callId(), toolName, input: JSON.stringify(args) }));
    const finishReason = { unified: isText ? "stop" : "tool-calls" };
    return { content, usage, warnings: [], finishReason };
  }
  async function doStream(options) {
    const { content, finishReason } = respond(options);
    const parts = content.flatMap((part) => part.type !== "text" ? [part] : [
      { type: "text-start", id: "1" },
      { type: "text-delta", id: "1", delta: part.text },
      { type: "text-end", id: "1" },
    ]);
    parts.push({ type: "finish", finishReason, usage });
    return { stream: convertArrayToReadableStream(parts) };
  }
  return new MockLanguageModelV4({ doGenerate: async (options) => respond(options), doStream });
}

async function play(functions, script, options = {}) {
  const { guard, bare, stream, context, conversation = "chat", turn } = options;
  const named = (value) =>
    Object.fromEntries(Object.entries(functions).map(([n, f]) => [n, value(f)]));
  const given = {
    model: modelOf(script),
    tools: named((execute) => tool({ inputSchema: parameters, execute })),
    toolsContext: context && named(() => context),
    prompt: "Charge my order",
    stopWhen: isStepCount(10),
  };
  const settings = bare ? given : guard.protect(given, { conversation, turn });
  if (!stream) return (await generateText(settings)).text;
  const result = streamText({ ...settings, onError() {} });
  for await (const part of result.fullStream) if (part.type === "error") throw part.error;
  return result.text;
}
"""
)

OPENAI_AGENTS = (
    _COMMON
    + """
import { Agent, MemorySession, run, RunState, setTracingDisabled, tool } from "@openai/agents";
import {
  assistantMessage, functionCall, modelResponder, ScriptedModel,
} from "@openai/agents/testing";
import { Onceward } from "onceward/openai-agents";

setTracingDisabled(true);
function modelOf(script) {
  function respond({ request }) {
    const results = request.input.filter((item) => item.type === "function_call_result");
    seen.results = results.map(({ output }) => output.text ?? output[0]?.text);
    seen.prompt = JSON.stringify([request.systemInstructions, request.input]);
    const next = nextOf(script);
    if (typeof next === "string") return [assistantMessage(next)];
    return next.map(([name, args]) => functionCall(name, args, { callId: callId() }));
  }
  return new ScriptedModel(script.map(() => modelResponder(respond)));
}

async function play(functions, script, options = {}) {
  const { guard, bare, stream, context, conversation = "chat", turn } = options;
  const tools = Object.entries(functions).map(([name, execute]) =>
    (bare ? tool : guard.tool)({ name, description: name, parameters, execute }));
  const agent = new Agent({ name: "clerk", model: modelOf(script), tools });
  const input = "Charge my order";
  const result = await (bare
    ? run(agent, input, { stream })
    : guard.run(agent, input, { stream, context, conversation, turn }));
  if (stream) for await (const _ of result);
  await result.completed;
  return result.finalOutput;
}
"""
)
