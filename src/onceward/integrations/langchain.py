"""Middleware for LangChain's agents, and for LangGraph's `ToolNode`."""

import dataclasses
import functools
import inspect
from collections.abc import Awaitable, Callable, Iterator, Mapping
from typing import Annotated, Any, NotRequired

from .._extras import install_command

try:
    from langchain.agents.middleware import (
        AgentMiddleware,
        AgentState,
        ExtendedModelResponse,
        ToolCallRequest,
    )
    from langchain.agents.middleware.types import PrivateStateAttr
    from langchain_core.messages import (
        AIMessage,
        BaseMessage,
        HumanMessage,
        ToolMessage,
        message_to_dict,
        messages_from_dict,
    )
    from langchain_core.tools import BaseTool, StructuredTool
    from langgraph.config import get_config
    from langgraph.errors import GraphInterrupt, ParentCommand
    from langgraph.types import Command, Send, interrupt
except ModuleNotFoundError as missing:
    raise ImportError(f"This needs LangChain: {install_command('langchain')}") from missing

from .._app.app import App
from .._app.declare.tool_types import Duration
from .._app.execute.calling import Script, play, play_async
from .._contracts.hints import Hints
from .._core.dedup.conversation_position import Item, Place, Stamp, place_of, wording
from .._core.errors import Held, Invalid, Misconfigured, Refused
from .._core.records.identity import digest
from .._core.safety.authorship import require_name
from .._runtime.session.agents import Decision
from ._agents import words
from ._agents.checks import require_internals
from ._agents.guard import Contracts, Guard, Outcome, Use
from ._agents.sender import Dialect, ToolError
from ._agents.stamps import new_stamp
from ._agents.tenancy import Context
from ._langchain_pauses import Pauses

__all__ = ["Onceward"]

_TYPE = "onceward/type"
_HOW = 'Resume with {"type": "approve", "edit" or "reject", "effect_id": ..., "by": a name}.'
_NO_CONTEXT = ("run_manager", "callbacks")


class _State(AgentState[Any]):
    onceward_stamp: NotRequired[Annotated[list[Any], PrivateStateAttr]]


class Onceward(AgentMiddleware[Any, Any]):
    """Protects an agent's tools. A thread is a conversation, and a hold is an interrupt.

    `contracts` go by the tools' names. With `workflow`, True or a deadline, a thread is one too.
    """

    state_schema = _State

    def __init__(
        self, app: App, contracts: Contracts | None = None, *, workflow: bool | Duration = False
    ) -> None:
        self._guard = Guard(app, contracts, workflow, Dialect(_pack, (GraphInterrupt,)))
        self.tools = [
            StructuredTool(
                name=words.REPEAT,
                description=words.REPEAT_DESCRIPTION,
                args_schema=words.REPEAT_SCHEMA,
                func=lambda effect_id: words.of_repeat(None),
            )
        ]

    def before_agent(self, state: Any, runtime: Any = None) -> dict[str, Any]:
        """A run begins here, and a resume does not. A parent graph may run its node again."""
        # The namespace has each enclosing task, and a number after its first run of a graph.
        parents = get_config()["configurable"].get("checkpoint_ns", "").split("|")[:-1]
        if not (tasks := [part for part in parents if not part.isdigit()]):
            return {"onceward_stamp": list(new_stamp())}
        turn = place_of("", list(_history(state["messages"])), "", "", Stamp()).turn
        return {"onceward_stamp": list(Stamp.of_task(digest(turn, *tasks), digest(*parents)))}

    async def abefore_agent(self, state: Any, runtime: Any = None) -> dict[str, Any]:
        return self.before_agent(state)

    def wrap_model_call(self, request: Any, handler: Callable[[Any], Any]) -> Any:
        count = self._count(request)
        return ExtendedModelResponse(handler(play(self._informed(request))), count)

    async def awrap_model_call(self, request: Any, handler: Callable[[Any], Awaitable[Any]]) -> Any:
        count = self._count(request)
        informed = await play_async(self._informed(request))
        return ExtendedModelResponse(await handler(informed), count)

    def _informed(self, request: Any) -> Script[Any]:
        """Tells the model of calls that the thread has moved on from. The state stays as it is."""
        messages, place = list(_all_answered(request.messages)), _place_in(request.state, "", "")
        if reminder := (yield from self._guard.reminder(place, _of_run(request.runtime))):
            messages.append(HumanMessage(reminder))
        return request.override(messages=messages)

    def _count(self, request: Any) -> Command[Any] | None:
        hosted = [tool for tool in request.tools if isinstance(tool, dict)]
        names = [str(tool.get("name", tool.get("type"))) for tool in hosted]
        self._guard.require_no_contract(names, "run by the model's provider")
        stamp = request.state.get("onceward_stamp")
        return Command(update={"onceward_stamp": list(Stamp(*stamp).next())}) if stamp else None

    def wrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Any]
    ) -> Any:
        if request.tool_call["name"] == words.REPEAT:
            return play(self._allow_repeat(request))
        protected, seen = self._protected(request)
        return _unless_bypassed(request, handler(protected), seen)

    async def awrap_tool_call(
        self, request: ToolCallRequest, handler: Callable[[ToolCallRequest], Awaitable[Any]]
    ) -> Any:
        if request.tool_call["name"] == words.REPEAT:
            return await play_async(self._allow_repeat(request))
        protected, seen = self._protected(request)
        return _unless_bypassed(request, await handler(protected), seen)

    def _allow_repeat(self, request: ToolCallRequest) -> Script[ToolMessage]:
        call, context = request.tool_call, _of_run(request.runtime)
        text = yield from self._guard.allow_repeat(
            _place(request), context, call["args"].get("effect_id")
        )
        return ToolMessage(text, name=words.REPEAT, tool_call_id=call["id"] or "")

    def after_agent(self, state: Any, runtime: Any = None) -> None:
        play(self._finish(state, runtime))

    async def aafter_agent(self, state: Any, runtime: Any = None) -> None:
        await play_async(self._finish(state, runtime))

    def _finish(self, state: Any, runtime: Any) -> Script[None]:
        try:
            yield from self._guard.finish(_place_in(state, "", ""), _of_run(runtime))
        except Held as held:
            while True:  # each earlier resume answers one
                interrupt({"onceward": words.of_hold(held, None, None)})

    def _protected(self, request: ToolCallRequest) -> tuple[ToolCallRequest, list[bool]]:
        """Steps in behind the tool's validation, and before its errors are made into messages."""
        seen: list[bool] = []
        if (tool := request.tool) is None:
            return request, seen
        require_internals("langchain-core", tool, "_run", "_arun", "_injected_args_keys")
        self._guard.require_matched({one.name for one in (*request.runtime.tools, tool)})

        @functools.wraps(tool._run)
        def run(*args: Any, **kwargs: Any) -> Any:
            seen.append(True)
            return play(self._call(request, tool, False, args, kwargs))

        @functools.wraps(tool._arun)
        async def arun(*args: Any, **kwargs: Any) -> Any:
            seen.append(True)
            return await play_async(self._call(request, tool, True, args, kwargs))

        twin = tool.model_copy()
        twin.__dict__.update(_run=run, _arun=arun)
        return request.override(tool=twin), seen

    def _call(
        self,
        request: ToolCallRequest,
        tool: BaseTool,
        is_async: bool,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Script[Any]:
        call, names = request.tool_call, list(tool.args)
        call_id, schema = call["id"] or "", tool.tool_call_schema
        function = _function(tool, is_async)
        if not is_async and not function and _function(tool, True):
            raise Invalid(f"{tool.name} is async, so its agent must be run with ainvoke.")
        given = dict(zip(names, args, strict=False)) | _from_model(tool, call["args"], kwargs)

        pauses = Pauses()

        def run(changes: dict[str, Any]) -> Any:
            pauses.skip_ours()
            values = given | _typed(schema, given, changes)
            positional = [values.pop(name) for name in names[: len(args)]]
            method = tool._arun if is_async else tool._run
            invoke = functools.partial(method, *positional, **kwargs | values)
            return (_read_async if is_async else _read)(invoke) if wrapped else invoke()

        hints = Hints.of(tool.metadata)  # where LangChain's MCP adapters put them
        wrapped = self._guard.wraps(tool.name, function, hints)
        in_thread = type(tool)._arun is BaseTool._arun
        use = Use(tool.name, given, tool.args, _place(request), run, is_async, function, in_thread)
        context = _context(request, function or tool._run, given, kwargs)
        use = use._replace(passed=call["args"], context=context, hints=hints)
        outcome: Outcome = yield from self._guard.call(use)
        while hold := outcome.hold:
            answer = pauses.ask({"onceward": {"tool": tool.name, **hold}})
            if hold["kind"] != "approval":
                continue  # it was looked at anew before this answer was read
            try:
                decision = _decision(answer, hold["effect_id"])
            except Invalid as error:
                hold["problem"] = str(error)
                continue
            decided = yield from self._guard.call(use._replace(decision=decision))
            if decided.problem:
                hold["problem"] = decided.problem
            else:
                outcome = decided

        if outcome.text is None:
            value = (
                _readdressed(_unpack(outcome.value), call_id) if outcome.stored else outcome.value
            )
            if isinstance(value, _Handoff):
                raise ParentCommand(value.command)
            if tool.response_format != "content_and_artifact" or isinstance(value, tuple):
                return value
            is_pair = isinstance(value, list) and len(value) == 2
            return tuple(value) if is_pair else (value, None)
        status = "error" if outcome.failed else "success"
        told = ToolMessage(outcome.text, name=tool.name, tool_call_id=call_id, status=status)
        return (told, None) if tool.response_format == "content_and_artifact" else told


@dataclasses.dataclass
class _Handoff:
    """A tool has ended by sending a command to its parent graph."""

    command: Command[Any]


def _unless_bypassed(request: ToolCallRequest, result: Any, seen: list[bool]) -> Any:
    """Only a call that LangChain turns down has an answer without coming through the guard."""
    if seen or (isinstance(result, ToolMessage) and result.status == "error"):
        return result
    raise Misconfigured(
        f"{request.tool_call['name']} was answered without Onceward's protection, and may have "
        "acted. Put Onceward last among the middleware, and a tool's work in its _run or _arun."
    )


def _read(invoke: Callable[[], Any]) -> Any:
    try:
        return _unless_error(invoke())
    except ParentCommand as raised:
        return _Handoff(raised.args[0])


async def _read_async(invoke: Callable[[], Awaitable[Any]]) -> Any:
    try:
        return _unless_error(await invoke())
    except ParentCommand as raised:
        return _Handoff(raised.args[0])


def _unless_error(value: Any) -> Any:
    if isinstance(value, ToolMessage) and value.status == "error":
        raise ToolError(value.text)
    return value


def _function(tool: BaseTool, is_async: bool) -> Any:
    plain, coroutine = (getattr(tool, name, None) for name in ("func", "coroutine"))
    return coroutine or plain if is_async else plain


def _of_run(runtime: Any) -> Context:
    return Context({"runtime": runtime, "config": get_config()})


def _context(
    request: ToolCallRequest, function: Any, given: dict[str, Any], kwargs: dict[str, Any]
) -> Context:
    """What is injected, but for the call's id and its callbacks, which are nobody's."""
    own, call_id = inspect.signature(function).parameters, request.tool_call["id"]
    injected = {
        name: value
        for name, value in kwargs.items()
        if name not in (*given, *_NO_CONTEXT) and not (isinstance(value, str) and value == call_id)
    }
    configs = [
        n for n, p in own.items() if n not in given and "RunnableConfig" in str(p.annotation)
    ]
    values = {"runtime": request.runtime, **dict.fromkeys(("config", *configs), get_config())}
    values = {name: value for name, value in (values | injected).items() if name not in given}
    return Context(values, [name for name in own if name in injected or name in configs])


def _from_model(tool: BaseTool, raw: dict[str, Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Leaves out what is injected. A schema need not list all else that its tool takes."""
    shown = {*tool.args, *getattr(tool.tool_call_schema, "model_fields", ())}
    injected = {*getattr(tool.args_schema, "model_fields", ()), *tool._injected_args_keys} - shown
    return {
        name: value
        for name, value in kwargs.items()
        if name in shown or (name not in injected and name in raw and raw[name] is value)
    }


def _typed(schema: Any, given: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    if not (changes and hasattr(schema, "model_validate")):
        return changes
    try:
        valid = schema.model_validate(given | changes, by_name=True)
    except ValueError as error:
        raise Refused(f"its correction does not fit. {error}") from None
    return {name: getattr(valid, name) for name in changes}


def _decision(answer: Any, effect_id: str) -> Decision:
    """It names its effect, since LangGraph gives a call all of its earlier answers again."""
    answer = answer if isinstance(answer, Mapping) else {}
    kind, changes = answer.get("type"), answer.get("args")
    if kind not in ("approve", "edit", "reject") or answer.get("effect_id") != effect_id:
        raise Invalid(_HOW)
    if (kind == "edit") != isinstance(changes, Mapping):
        raise Invalid('An edit, and only an edit, has the corrected arguments in "args".')
    require_name(by := answer.get("by", ""))
    return Decision(by, kind != "reject", changes, answer.get("message", ""), effect_id)


def _place(request: ToolCallRequest) -> Place:
    call = request.tool_call
    return _place_in(request.state, call["id"] or "", wording(call["name"], call["args"]))


def _place_in(state: Any, call_id: str, said: str) -> Place:
    if isinstance(state, list):
        state = {"messages": state}
    state = state if isinstance(state, Mapping) else vars(state)
    if not (messages := state.get("messages") or []) and said:
        raise Invalid('Onceward needs the conversation in the state, under "messages".')
    # A graph of the user's own has no stamp, but its messages have ids.
    asked = [message.id or "" for message in messages if isinstance(message, HumanMessage)]
    stamp = Stamp(*state.get("onceward_stamp") or asked[-1:])
    return place_of(_conversation(), list(_history(messages)), call_id, said, stamp)


def _conversation() -> str:
    """A message's id would not do: runs that begin with one shared message have the same."""
    thread = get_config().get("configurable", {}).get("thread_id")
    if thread in (None, ""):
        raise Invalid('Onceward needs a thread: run with {"configurable": {"thread_id": ...}}.')
    return str(thread)


def _history(messages: list[Any]) -> Any:
    for message in messages:
        if isinstance(message, HumanMessage):
            yield Item("user", message.text)
        elif isinstance(message, AIMessage):
            calls = [(c["id"] or "", wording(c["name"], c["args"])) for c in message.tool_calls]
            yield Item("model", message.text, tuple(calls))
        elif isinstance(message, ToolMessage):
            yield Item("result")


def _all_answered(messages: list[Any]) -> Iterator[Any]:
    """Providers refuse a history in which a call has no result."""
    waiting: dict[str, str] = {}
    for message in messages:
        if isinstance(message, ToolMessage):
            waiting.pop(message.tool_call_id, None)
        else:
            for id, name in waiting.items():
                yield ToolMessage(words.NO_RESULT, name=name, tool_call_id=id)
            calls = message.tool_calls if isinstance(message, AIMessage) else ()
            waiting = {call["id"] or "": call["name"] for call in calls}
        yield message


def _pack(value: Any, depth: int = 0) -> Any:
    if depth > 8:
        return value
    if isinstance(value, BaseMessage):
        return {_TYPE: "message", **message_to_dict(value)}
    if isinstance(value, Command | Send | _Handoff):
        own = ("node", "arg") if isinstance(value, Send) else None
        names = own or [field.name for field in dataclasses.fields(value)]  # type: ignore[arg-type]
        fields = {name: _pack(getattr(value, name), depth + 1) for name in names}
        return {_TYPE: type(value).__name__, **fields}
    if isinstance(value, dict):
        return {name: _pack(item, depth + 1) for name, item in value.items()}
    return [_pack(item, depth + 1) for item in value] if isinstance(value, list | tuple) else value


def _unpack(value: Any) -> Any:
    if isinstance(value, list):
        return [_unpack(item) for item in value]
    if not isinstance(value, dict):
        return value
    if value.get(_TYPE) == "message":
        return messages_from_dict([value])[0]
    fields = {name: _unpack(item) for name, item in value.items() if name != _TYPE}
    kinds = {kind.__name__: kind for kind in (Command, Send, _Handoff)}
    return kinds[value[_TYPE]](**fields) if value.get(_TYPE) in kinds else fields


def _readdressed(value: Any, call_id: str) -> Any:
    """A stored message answers the call that asks now."""
    update = value.update if isinstance(value, Command) else None
    inner = update.get("messages") if isinstance(update, dict) else update
    last = inner[-1] if isinstance(inner, list) and inner else value
    if isinstance(last, ToolMessage):
        last.tool_call_id = call_id
    return value
