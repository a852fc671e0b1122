"""A wrapper for the agents and the runner of the OpenAI Agents SDK."""

import copy
import functools
import inspect
import json
import traceback
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from .._extras import install_command

try:
    from agents import Agent, FunctionTool, ItemHelpers, Runner, RunState
    from agents.exceptions import ModelBehaviorError
    from agents.result import RunResult, RunResultStreaming
    from agents.tool_context import ToolContext
except ModuleNotFoundError as missing:
    raise ImportError(
        f"This needs the OpenAI Agents SDK: {install_command('openai-agents')}"
    ) from missing

from .._app.app import App
from .._app.declare.tool_types import Duration
from .._app.execute.calling import play_async
from .._core.dedup.conversation_position import wording
from .._core.errors import Invalid
from .._runtime.session.agents import Decision
from . import _openai_mcp
from ._agents import words
from ._agents.checks import require_internals
from ._agents.guard import Contracts, Guard, Use, declared_in
from ._agents.sender import Dialect
from ._agents.tenancy import Context
from ._openai_mcp import MARK
from ._openai_run import (
    Run,
    current,
    is_bare,
    names_of,
    of_run,
    pausing,
    pausing_config,
    require_protected,
    sub_run,
    this_run,
)

__all__ = ["Onceward"]

_A = TypeVar("_A", bound=Agent[Any])

_FOLLOWED = "_onceward_followed"  # on an agent that is a tool


class Onceward:
    """Protects agents' function and MCP tools, and runs them. A hold is an interruption.

    `contracts` go by the tools' names. With `workflow`, True or a deadline, a conversation is one.
    """

    def __init__(
        self, app: App, contracts: Contracts | None = None, *, workflow: bool | Duration = False
    ) -> None:
        dialect = Dialect(lambda value: value, is_invalid=_is_invalid)
        self._guard = Guard(app, contracts, workflow, dialect)
        self._agents: weakref.WeakValueDictionary[int, Agent[Any]] = weakref.WeakValueDictionary()

    def protect(self, agent: _A) -> _A:
        """Changes the agent, and those that it hands off to or has as tools, and returns it."""
        reached = _reached(agent, {})
        names = names_of(tool for one in reached for tool in one.tools)
        for name in names:
            if (short := name.rpartition(".")[2]) not in names:
                self._guard.alias(name, short)
        for one in reached:
            tools: list[Any] = one.tools
            one.tools = [_protected(self._guard, t) if is_bare(t) else _followed(t) for t in tools]
            own = names_of(one.tools)
            if (own or one.mcp_servers) and words.REPEAT not in own:
                one.tools.append(_repeat_tool(self._guard))
            _openai_mcp.protect_servers(one, functools.partial(_protected, self._guard))
            one.model = pausing(one.model)
            self._agents[id(one)] = one
        return agent

    async def run(self, agent: Agent[Any], input: Any, **options: Any) -> RunResult:
        """`Runner.run`, which also takes `conversation`, and optionally `turn` and `by`."""
        with self._running(agent, input, options):
            return await Runner.run(agent, input, **options)

    def run_sync(self, agent: Agent[Any], input: Any, **options: Any) -> RunResult:
        with self._running(agent, input, options):
            return Runner.run_sync(agent, input, **options)

    def run_streamed(self, agent: Agent[Any], input: Any, **options: Any) -> RunResultStreaming:
        with self._running(agent, input, options):
            return Runner.run_streamed(agent, input, **options)

    @contextmanager
    def _running(self, agent: Agent[Any], input: Any, options: dict[str, Any]) -> Iterator[None]:
        conversation = options.pop("conversation", None)
        conversation = conversation or getattr(options.get("session"), "session_id", None)
        if not (isinstance(conversation, str) and conversation):
            raise Invalid("Give the run a conversation=, as text, or a session.")
        turn, by = options.pop("turn", ""), options.pop("by", "a person in the OpenAI Agents SDK")
        run = options["hooks"] = Run(self._guard, conversation, turn, by, options.get("hooks"))
        options["run_config"] = pausing_config(options.get("run_config"))
        for one in (reached := _reached(agent, {})):
            require_protected(one, self._guard)
        run.unlisted = reached + [
            a for key, a in self._agents.items() if key not in map(id, reached)
        ]
        if isinstance(input, RunState):
            require_internals("openai-agents", input, "_original_input", "_model_responses")
            run.input = ItemHelpers.input_to_new_input_list(input._original_input)
            run.responses = [response.output for response in input._model_responses]
            run.request = next((response.request_id for response in input._model_responses), None)
            run.answered = {item.call_id or "" for item in input.get_interruptions()}
            run.rejected = set(_rejected_in_sub_agents(input))
        token = current.set(run)
        try:
            yield
        finally:
            current.reset(token)


def _rejected_in_sub_agents(state: RunState[Any, Any]) -> Iterator[str]:
    require_internals("openai-agents", state, "_find_nested_approval_state", "_context")
    for item in state.get_interruptions():
        nested, id = state._find_nested_approval_state(item), item.call_id or ""
        context = nested[0]._context if nested else None
        if context and context.is_tool_approved(item.qualified_name or "", id) is False:
            yield id


def _followed(tool: Any) -> Any:
    """An agent that is a tool tells nobody where its runs begin, so its copy does."""
    if not (isinstance(tool, FunctionTool) and tool._is_agent_tool) or hasattr(tool, _FOLLOWED):
        return tool

    async def invoke(context: ToolContext[Any], arguments: str) -> Any:
        with sub_run(context.tool_call_id, wording(tool.name, arguments)):
            return await tool.on_invoke_tool(context, arguments)

    outer = copy.copy(tool)
    vars(outer).update({_FOLLOWED: True}, on_invoke_tool=invoke)
    return outer


def _repeat_tool(guard: Guard) -> FunctionTool:
    async def invoke(context: ToolContext[Any], arguments: str) -> str:
        place = this_run().place(context.tool_call_id, wording(words.REPEAT, arguments))
        args = _parsed(arguments) or {}
        return await play_async(guard.allow_repeat(place, of_run(context), args.get("effect_id")))

    tool = FunctionTool(words.REPEAT, words.REPEAT_DESCRIPTION, dict(words.REPEAT_SCHEMA), invoke)
    setattr(tool, MARK, guard._app.name)
    return tool


def _parsed(arguments: str) -> dict[str, Any] | None:
    try:
        args = json.loads(arguments or "{}")
    except (ValueError, RecursionError):
        return None
    return args if isinstance(args, dict) else None


def _protected(guard: Guard, tool: FunctionTool) -> FunctionTool:
    internals = (
        "_failure_error_function",
        "_use_default_failure_error_function",
        "_mcp_tool_binding",
    )
    require_internals("openai-agents", tool, *internals)
    function, name = getattr(tool, "__wrapped__", None), tool.qualified_name
    hints, is_mcp = _openai_mcp.hints_of(tool), tool._mcp_tool_binding is not None
    wrapped = guard.wraps(name, function, hints)
    inner, outer = copy.copy(tool), copy.copy(tool)
    # Or its exceptions would come back as results.
    inner._failure_error_function, inner._use_default_failure_error_function = None, False
    if wrapped or declared_in(function):
        outer.timeout_seconds = None  # it would leave the model without the outcome
    properties = tool.params_json_schema.get("properties", {})
    defaults = {n: p["default"] for n, p in properties.items() if "default" in p}
    in_thread = function is not None and not inspect.iscoroutinefunction(function)

    first = [*inspect.signature(function).parameters.values()][:1] if function else []
    taken = [p.name for p in first if p.name not in properties and p.kind is not p.VAR_KEYWORD]

    def use_of(context: Any, args: dict[str, Any], call_id: str, said: str, send: Any) -> Use:
        place, given = this_run().place(call_id, said), defaults | args
        use = Use(name, given, properties, place, send, True, function, in_thread)
        offered = {n: context for n in ("ctx", *taken) if n not in properties}
        return use._replace(
            timeout=tool.timeout_seconds, passed=args, context=Context(offered, taken), hints=hints
        )

    async def needs_approval(context: Any, args: dict[str, Any], call_id: str) -> bool:
        run, own = this_run(), tool.needs_approval
        await run.require_matched(context, name)
        use = use_of(context, args, call_id, wording(tool.name, args), None)
        waits = await play_async(guard.would_wait(use)) or call_id in run.pausing
        run.pausing.discard(call_id)
        answer = waits or (own(context, args, call_id) if callable(own) else own)
        return bool(await answer if inspect.isawaitable(answer) else answer)

    async def invoke(context: ToolContext[Any], arguments: str) -> Any:
        async def send(changes: dict[str, Any]) -> Any:
            call = inner.on_invoke_tool(
                context, json.dumps(args | changes) if changes else arguments
            )
            return await (_openai_mcp.read(call) if is_mcp and wrapped else call)

        run, said, call_id = this_run(), wording(tool.name, arguments), context.tool_call_id
        if (parsed := _parsed(arguments)) is None:
            text = f"{name} was not sent: its arguments must be a JSON object."
            return _instead(context, words.said(text))
        await run.require_matched(context, name)
        use = use_of(context, args := parsed, call_id, said, send)
        if context.is_tool_approved(name, call_id):
            unasked, standing = tool.needs_approval is not False, call_id not in run.answered
            use = use._replace(decision=Decision(run.by, unasked=unasked, standing=standing))
        try:
            with run.calling(call_id, said):
                outcome = await play_async(guard.call(use))
        except Exception as error:
            if wrapped:
                raise
            return await _as_the_tool_would(tool, context, error)
        if outcome.hold is None:
            return _instead(context, outcome.text) if outcome.text else outcome.value
        # A repeat gets here unasked if all of its tool's calls are approved. Then none can pause.
        if context.tool_call and call_id not in run.pausing:
            run.held[said] = context.tool_call
        return _instead(context, outcome.hold["message"])

    outer.on_invoke_tool, outer.needs_approval = invoke, needs_approval
    setattr(outer, MARK, guard._app.name)
    return outer


def _instead(context: ToolContext[Any], text: str) -> str:
    """Words in place of a result, which the SDK is not to hold to the tool's output schema."""
    vars(context)["_function_tool_default_failure_handled"] = True
    return text


async def _as_the_tool_would(tool: FunctionTool, context: Any, error: Exception) -> Any:
    from agents.tool import maybe_invoke_function_tool_failure_error_function as handle

    if (text := await handle(function_tool=tool, context=context, error=error)) is None:
        raise error
    return text


def _is_invalid(error: BaseException) -> bool:
    """Whether the SDK has turned the arguments down, with no code of the tool's on the way."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    packages = {frame.f_globals.get("__name__", "").partition(".")[0] for frame in frames}
    is_about_input = isinstance(error, ModelBehaviorError) and "Invalid JSON input" in str(error)
    return is_about_input and packages <= {"agents", "onceward"}


def _reached(agent: Any, found: dict[int, Agent[Any]]) -> list[Agent[Any]]:
    if isinstance(agent, Agent) and id(agent) not in found:
        found[id(agent)] = agent
        for handoff in agent.handoffs:
            reference = getattr(handoff, "_agent_ref", None)
            _reached(reference() if reference else handoff, found)
        for tool in agent.tools:
            if isinstance(tool, FunctionTool):
                require_internals("openai-agents", tool, "_agent_instance", "_is_agent_tool")
                _reached(tool._agent_instance, found)
    return list(found.values())
