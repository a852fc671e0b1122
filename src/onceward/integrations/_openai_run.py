"""Follows a run of the OpenAI Agents SDK, and pauses it at a hold.

The SDK pauses only before a call. So in place of the model's next response, a call that turned out
to be held is asked for once more, and that one waits for approval.
"""

import contextlib
import copy
import dataclasses
import inspect
import secrets
import time
from collections.abc import AsyncIterator, Iterable, Iterator
from contextvars import ContextVar
from typing import Any

from agents import Agent, FunctionTool, Model, ModelResponse, RunConfig, RunHooks, Usage
from openai.types.responses import Response, ResponseCompletedEvent, ResponseFunctionToolCall

from .._app.execute.calling import play_async
from .._core.dedup.conversation_position import Item, Place, Stamp, place_of, wording
from .._core.errors import Invalid
from ._agents.checks import warn_once
from ._agents.guard import Guard
from ._agents.stamps import new_stamp
from ._agents.tenancy import Context
from ._openai_mcp import MARK

_ASKED = inspect.signature(Model.get_response)

_sub_run: ContextVar[str] = ContextVar("onceward run of an agent that is a tool", default="")


class Run(RunHooks[Any]):
    """Follows a run's history, and passes each event on to the user's own hooks."""

    def __init__(self, guard: Guard, conversation: str, turn: str, by: str, hooks: Any) -> None:
        self.guard = guard
        self.by = by
        self.input: list[Any] = []
        self.responses: list[list[Any]] = []
        self.request: str | None = None  # the provider's id for the run's first model request
        self.answered: set[str] = set()  # the calls at which its saved state had paused
        self.rejected: set[str] = set()  # those of them that were turned down in a sub-agent
        self.unlisted: list[Agent[Any]] = []  # its agents, until the contracts are matched
        self.held: dict[str, ResponseFunctionToolCall] = {}  # that could not pause, by wording
        self.pausing: set[str] = set()  # the ids of their repeats
        self._seen: set[str] = set()  # the calls that any of its models has been shown
        self._running: list[str] = []  # the calls that are under way
        self._tools: set[str] = set()  # the names of those that are known so far
        self._context = Context()
        self._conversation = conversation
        self._turn = str(turn)
        self._hooks = hooks or RunHooks()

    def _history(self) -> list[Item]:
        history = [item for raw in self.input if (item := _item(raw))]
        return history + [Item("model", "", _calls(output)) for output in self.responses]

    def _place_in(self, history: list[Item], call_id: str, said: str) -> Place:
        request = wording(self._turn, None) if self._turn else self.request
        stamp = Stamp(request, len(self.responses)) if request else Stamp()
        place = place_of(self._conversation, history, call_id, said, stamp)
        may_be_old = bool(self._turn or self.answered)
        return place._replace(turn=wording(self._turn, [place.turn]), may_be_old=may_be_old)

    def place(self, call_id: str, said: str) -> Place:
        place = self._place_in(history := self._history(), call_id, said)
        if any(id == call_id and said in ("", own) for id, own in history[-1].calls):
            return place
        # An agent that is a tool shows its responses to no hook, so each call is a turn there.
        turn, call = wording(call_id, [said]), frozenset([""])
        inner = Place(
            self._conversation, turn, 0, said, running=self._running, seen=self._seen or None
        )
        run = _sub_run.get() and wording(_sub_run.get(), [place.step])
        return place._replace(said="", before=place.before | call, run=run).around(inner)

    @contextlib.contextmanager
    def calling(self, call_id: str, said: str) -> Iterator[None]:
        self._running.append(turn := wording(call_id, [said]))
        try:
            yield
        finally:
            self._running.remove(turn)

    async def require_matched(self, context: Any, *called: str) -> None:
        """An MCP server is asked for its tools only if a contract may be for one of those.

        A tool that is `called` may have come since they were listed.
        """
        self._context, unlisted = of_run(context), self.unlisted
        self._tools |= {*called, *names_of(tool for agent in unlisted for tool in agent.tools)}
        for agent in unlisted:
            if agent.mcp_servers and self.guard.unmatched(self._tools):
                self._tools |= names_of(await agent.get_mcp_tools(context))
        self.guard.require_matched(self._tools)
        self.unlisted = []

    async def on_llm_start(self, context: Any, agent: Any, prompt: Any, items: list[Any]) -> None:
        await self.require_matched(context)
        # A call that is rejected reaches no tool, and shows only in what the model is told.
        for call in _function_calls(self.responses[-1] if self.responses else ()):
            if context.is_tool_approved(_qualified(call), call.call_id) is False:
                await self._reject(call.call_id, "", items)
        place = self._place_in(self._history(), "", "")
        if reminder := await play_async(self.guard.reminder(place, self._context)):
            items.append({"role": "user", "content": reminder})
        await self._hooks.on_llm_start(context, agent, prompt, items)

    async def _reject(self, call_id: str, said: str, items: list[Any]) -> None:
        outputs = {i.get("call_id"): i for i in items if i.get("type") == "function_call_output"}
        output, place = outputs.get(call_id, {}), self.place(call_id, said)
        denial = self.guard.reject(place, self._context, self.by, str(output.get("output", "")))
        output["output"] = await play_async(denial) or output.get("output")

    async def on_llm_end(self, context: Any, agent: Any, response: Any) -> None:
        self.input = list(context.turn_input) or self.input
        if not self.responses:  # a saved state keeps this, so it tells the request at a resume
            self.request = response.request_id = response.request_id or new_stamp().request
        if not (self.responses and self.responses[-1] is response.output):
            self.responses.append(response.output)
        await self._hooks.on_llm_end(context, agent, response)

    async def show(self, items: Any) -> None:
        """Notes a model's input, which is all that is seen of an agent that is a tool."""
        for item in filter(None, map(_item, items if isinstance(items, list) else ())):
            for id, said in item.calls:
                self._seen.add(wording(id, [said]))
                if id in self.rejected and _sub_run.get():
                    await self._reject(id, said, items)

    def repeats(self, tools: list[Any]) -> list[Any]:
        """The calls that were held, to be asked for once more."""
        names, calls = {tool.name for tool in tools}, []
        for said, held in list(self.held.items()):
            if held.name in names:
                self.pausing.add(id := f"onceward_{secrets.token_hex(12)}")
                calls.append(self.held.pop(said).model_copy(update={"call_id": id, "id": None}))
        return calls

    async def on_agent_end(self, context: Any, agent: Any, output: Any) -> None:
        await play_async(
            self.guard.finish(self._place_in(self._history(), "", ""), of_run(context))
        )
        await self._hooks.on_agent_end(context, agent, output)

    async def on_agent_start(self, context: Any, agent: Any) -> None:
        require_protected(agent, self.guard)
        await self._hooks.on_agent_start(context, agent)

    async def on_handoff(self, context: Any, from_agent: Any, to_agent: Any) -> None:
        await self._hooks.on_handoff(context=context, from_agent=from_agent, to_agent=to_agent)

    async def on_tool_start(self, context: Any, agent: Any, tool: Any) -> None:
        await self._hooks.on_tool_start(context, agent, tool)

    async def on_tool_end(self, context: Any, agent: Any, tool: Any, result: Any) -> None:
        await self._hooks.on_tool_end(context, agent, tool, result)


current: ContextVar[Run] = ContextVar("onceward run")


def this_run() -> Run:
    if (run := current.get(None)) is None:
        raise Invalid("This agent is protected, so run it with Onceward's run, not Runner's.")
    return run


@contextlib.contextmanager
def sub_run(call_id: str, said: str) -> Iterator[None]:
    token = _sub_run.set(wording(call_id, [said, _sub_run.get()]))
    try:
        yield
    finally:
        _sub_run.reset(token)


def of_run(context: Any) -> Context:
    return Context({"ctx": context})


def pausing(model: Any) -> Any:
    """A twin, since the SDK treats models by their class. A name is left to the provider."""
    if not isinstance(model, Model) or getattr(model, MARK, False) is True:
        return model

    async def repeats(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        asked, run = _ASKED.bind_partial(model, *args).arguments | kwargs, current.get(None)
        if run:
            await run.show(asked["input"])
        # A server that keeps the history would not know the call.
        if run is None or asked.get("previous_response_id") or asked.get("conversation_id"):
            return []
        return run.repeats(asked["tools"])

    async def get_response(*args: Any, **kwargs: Any) -> ModelResponse:
        if calls := await repeats(args, kwargs):
            return ModelResponse(calls, Usage(), None)
        return await model.get_response(*args, **kwargs)

    async def stream_response(*args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        calls = await repeats(args, kwargs)
        events: Any = _streamed(calls) if calls else model.stream_response(*args, **kwargs)
        try:
            async for event in events:
                yield event
        finally:
            if hasattr(events, "aclose"):
                await events.aclose()

    twin = copy.copy(model)
    vars(twin).update({MARK: True}, get_response=get_response, stream_response=stream_response)
    return twin


async def _streamed(calls: list[Any]) -> AsyncIterator[Any]:
    response = Response(
        id=calls[0].call_id,
        created_at=time.time(),
        model="onceward",
        object="response",
        output=calls,
        parallel_tool_calls=True,
        tool_choice="auto",
        tools=[],
        status="completed",
    )
    yield ResponseCompletedEvent(response=response, sequence_number=0, type="response.completed")


def pausing_config(given: Any) -> RunConfig:
    config = given if isinstance(given, RunConfig) else RunConfig(**given or {})
    provider, twin = config.model_provider, copy.copy(config.model_provider)
    vars(twin)["get_model"] = lambda name: pausing(provider.get_model(name))
    return dataclasses.replace(config, model=pausing(config.model), model_provider=twin)


def is_bare(tool: Any) -> bool:
    return isinstance(tool, FunctionTool) and not (hasattr(tool, MARK) or tool._is_agent_tool)


def require_protected(agent: Agent[Any], guard: Guard) -> None:
    if bare := [tool.name for tool in agent.tools if is_bare(tool)]:
        raise Invalid(f"{bare[0]} of {agent.name} is not protected. Call protect() on its agent.")
    for tool in agent.tools:
        if getattr(tool, MARK, guard._app.name) != guard._app.name:
            raise Invalid(f"{tool.name} of {agent.name} is protected for another app.")
    if agent.mcp_servers and not hasattr(agent.get_mcp_tools, MARK):
        raise Invalid(f"The MCP tools of {agent.name} are not protected. Call protect() on it.")
    inner = [t.name for t in agent.tools if isinstance(t, FunctionTool) and t._is_agent_tool]
    guard.require_no_contract(inner, "an agent, and not one of that agent's tools")
    if others := [t.name for t in agent.tools if not isinstance(t, FunctionTool)]:
        guard.require_no_contract(others, "no function tool")
        warn_once(
            f"Onceward protects only function and MCP tools. {agent.name} also has "
            f"{', '.join(others)}."
        )


def names_of(tools: Iterable[Any]) -> set[str]:
    """The full names of the function tools."""
    return {tool.qualified_name for tool in tools if isinstance(tool, FunctionTool)}


def _qualified(call: ResponseFunctionToolCall) -> str:
    return f"{call.namespace}.{call.name}" if call.namespace not in (None, call.name) else call.name


def _function_calls(output: Any) -> list[ResponseFunctionToolCall]:
    return [item for item in output if isinstance(item, ResponseFunctionToolCall)]


def _calls(output: Any) -> tuple[tuple[str, str], ...]:
    return tuple((c.call_id, wording(c.name, c.arguments)) for c in _function_calls(output))


def _item(raw: Any) -> Item | None:
    if raw.get("type") == "function_call":
        return Item("model", "", ((raw["call_id"], wording(raw["name"], raw["arguments"])),))
    if raw.get("type") == "function_call_output":
        return Item("result")
    if raw.get("role") not in ("user", "assistant"):
        return None
    content = raw.get("content") or ""
    text = content if isinstance(content, str) else "".join(c.get("text", "") for c in content)
    return Item("user" if raw["role"] == "user" else "model", text)
