"""A capability for Pydantic AI's agents."""

import copy
import dataclasses
import inspect
from collections.abc import Iterator, Sequence
from typing import Any

from .._extras import install_command

try:
    from pydantic_ai import DeferredToolRequests, RunContext, Tool
    from pydantic_ai import messages as m
    from pydantic_ai.capabilities import AbstractCapability
    from pydantic_ai.exceptions import ApprovalRequired, CallDeferred, ModelRetry, ToolFailed
    from pydantic_ai.toolsets import AbstractToolset, FunctionToolset, ToolsetTool, WrapperToolset
except ModuleNotFoundError as missing:
    raise ImportError(f"This needs Pydantic AI: {install_command('pydantic-ai')}") from missing

from .._app.app import App
from .._app.declare.tool_types import Duration
from .._app.execute.calling import play_async
from .._contracts.hints import Hints
from .._core.dedup.conversation_position import Item, Place, Stamp, place_of, wording
from .._core.effect.contract import LONGEST
from .._core.errors import Invalid, Refused
from .._runtime.session.agents import Decision
from ._agents import words
from ._agents.checks import require_internals
from ._agents.guard import Contracts, Guard, Use, declared_in
from ._agents.sender import Dialect
from ._agents.stamps import new_stamp
from ._agents.tenancy import Context

__all__ = ["Onceward"]

_TYPE = "onceward/type"
_NOTES = "onceward"  # in a response's metadata: its stamp, and what each paused call has asked
_SOMEBODY = "a person in Pydantic AI"


class Onceward(AbstractCapability[Any]):
    """Protects an agent's tools. A hold is a deferred call that waits for approval.

    `contracts` go by the tools' names. With `workflow`, True or a deadline, a conversation is one.
    """

    def __init__(
        self, app: App, contracts: Contracts | None = None, *, workflow: bool | Duration = False
    ) -> None:
        self._guard = Guard(app, contracts, workflow, Dialect(_pack, (ApprovalRequired,)))
        self._stamp = Stamp()  # of a run's latest response

    async def for_run(self, ctx: RunContext[Any]) -> "Onceward":
        twin, history = copy.copy(self), list(_history(ctx.messages, set()))
        is_request = ctx.prompt is not None or not history or history[-1].role == "user"
        twin._stamp = new_stamp() if is_request else _stamp(ctx.messages)
        return twin

    def get_toolset(self) -> AbstractToolset[Any]:
        async def allow_repeat(ctx: RunContext[Any], effect_id: Any = None, **_: Any) -> str:
            place = _place(ctx, ctx.messages, ctx.tool_call_id or "", "")
            return await play_async(self._guard.allow_repeat(place, _of_run(ctx), effect_id))

        about = words.REPEAT, words.REPEAT_DESCRIPTION, words.REPEAT_SCHEMA
        return FunctionToolset([Tool.from_schema(allow_repeat, *about, takes_ctx=True)], id=_NOTES)

    async def after_model_request(
        self, ctx: RunContext[Any], *, request_context: Any, response: m.ModelResponse
    ) -> m.ModelResponse:
        if not self._stamp.request:
            return response
        self._stamp = self._stamp.next()
        return _noted(response, stamp=list(self._stamp)) if response.tool_calls else response

    @classmethod
    def get_serialization_name(cls) -> None:
        return None

    def get_wrapper_toolset(self, toolset: AbstractToolset[Any]) -> AbstractToolset[Any]:
        return _Protected(toolset, self._guard)

    async def before_model_request(self, ctx: RunContext[Any], request_context: Any) -> Any:
        """A call that is denied reaches no toolset, and shows only in what the model is told."""
        history, offered = request_context.messages, request_context.model_request_parameters
        outputs = [tool.name for tool in offered.output_tools]
        self._guard.require_no_contract(outputs, "an output tool")
        functions = {tool.name for tool in offered.function_tools}
        hosted = {tool.kind for tool in offered.native_tools} - functions
        self._guard.require_no_contract(hosted, "run by the model's provider")
        external = [tool.name for tool in offered.function_tools if tool.kind == "external"]
        self._guard.require_no_contract(external, "run outside the agent")
        responses = [n for n, one in enumerate(history) if isinstance(one, m.ModelResponse)]
        for message in history[responses[-1] + 1 :] if responses else ():
            for part in message.parts:
                if isinstance(part, m.ToolReturnPart) and part.outcome == "denied":
                    past, id = history[: responses[-1] + 1], part.tool_call_id
                    place, by = _place(ctx, past, id, ""), part.answered_by or _SOMEBODY
                    reason, question = str(part.content), _question(past, id)
                    denial = self._guard.reject(place, _of_run(ctx), by, reason, question)
                    part.content = await play_async(denial) or part.content
        return request_context

    async def prepare_model_request(self, ctx: RunContext[Any], request_context: Any) -> Any:
        """What is added here is not kept in the history, where it would outlast its truth."""
        place = _place(ctx, ctx.messages, "", "")._replace(stamp=self._stamp)
        if not (reminder := await play_async(self._guard.reminder(place, _of_run(ctx)))):
            return request_context
        *past, last = request_context.messages
        last = dataclasses.replace(last, parts=[*last.parts, m.UserPromptPart(reminder)])
        return dataclasses.replace(request_context, messages=[*past, last])

    async def after_run(self, ctx: RunContext[Any], *, result: Any) -> Any:
        if not isinstance(result.output, DeferredToolRequests):
            place = _place(ctx, result.all_messages(), "", "")._replace(stamp=self._stamp)
            await play_async(self._guard.finish(place, _of_run(ctx)))
        return result


@dataclasses.dataclass
class _Protected(WrapperToolset[Any]):
    guard: Guard

    async def get_tools(self, ctx: RunContext[Any]) -> dict[str, ToolsetTool[Any]]:
        tools = await super().get_tools(ctx)
        self.guard.require_matched(tools)
        return tools

    async def call_tool(
        self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: ToolsetTool[Any]
    ) -> Any:
        if name == words.REPEAT:
            return await self.wrapped.call_tool(name, tool_args, ctx, tool)
        (source, schema, function), definition, inner = _source(tool), tool.tool_def, tool
        timeout = definition.timeout or getattr(source.toolset, "timeout", None)
        hints = Hints.of((definition.metadata or {}).get("annotations"))
        wrapped, id = self.guard.wraps(name, function, hints), ctx.tool_call_id or ""
        if timeout and (wrapped or declared_in(function)):
            # Its own timeout would abandon a thread that goes on to act.
            inner = dataclasses.replace(
                tool, tool_def=dataclasses.replace(definition, timeout=LONGEST)
            )

        async def run(changes: dict[str, Any]) -> Any:
            try:
                args = tool.args_validator.validate_python(given | changes) if changes else None
            except ValueError as error:
                raise Refused(f"its correction does not fit. {error}") from None
            try:
                return await self.wrapped.call_tool(name, args or tool_args, ctx, inner)
            except CallDeferred as deferred:
                if not wrapped:
                    raise
                return deferred  # the tool has handed its work to somebody else, once
            except ModelRetry as retry:
                if wrapped and timeout and isinstance(retry.__context__, TimeoutError):
                    raise retry.__context__ from None
                raise

        given, parameters = tool_args, definition.parameters_json_schema.get("properties", {})
        if single := getattr(schema, "single_arg_name", None):
            given = _fields(tool_args[single])
        decision = None
        if ctx.tool_call_approved:
            require_internals("pydantic-ai", ctx, "_answered_by")
            by = ctx._answered_by or _SOMEBODY
            unasked, question = definition.kind == "unapproved", _question(ctx.messages, id)
            decision = Decision(by, unasked=unasked, question=question)
        place = _place(ctx, ctx.messages, id, wording(name, None))
        in_thread = not getattr(source, "is_async", True)
        timeout = timeout if isinstance(timeout, int | float) else None
        use = Use(name, given, parameters, place, run, True, function, in_thread, timeout, decision)
        own = [*inspect.signature(function).parameters][:1] if schema and schema.takes_ctx else []
        offered = {n: ctx for n in ("ctx", *own) if n in own or n not in parameters}
        passed = _passed(ctx.messages, id)
        use = use._replace(passed=passed, context=Context(offered, own), hints=hints)
        outcome = await play_async(self.guard.call(use))
        if hold := outcome.hold:
            _note_question(
                ctx.messages, id, hold["effect_id"] if hold["kind"] == "approval" else ""
            )
            raise ApprovalRequired({"onceward": hold})
        if outcome.problem:
            raise ApprovalRequired({"onceward": {"kind": "approval", "problem": outcome.problem}})
        if outcome.failed:
            raise ToolFailed(outcome.text or "")
        value = _unpack(outcome.value) if outcome.stored else outcome.value
        if isinstance(value, CallDeferred):
            raise value
        return outcome.text or value


def _source(tool: ToolsetTool[Any]) -> tuple[Any, Any, Any]:
    """The tool behind any wrappers, and for a function tool its schema and its function."""
    source: Any = tool
    while hasattr(source, "source_tool"):
        source = source.source_tool
    schema = getattr(getattr(source, "call_func", None), "__self__", None)
    if isinstance(source.toolset, FunctionToolset):
        require_internals("pydantic-ai", source, "call_func", "is_async")
    if schema is not None:
        require_internals("pydantic-ai", schema, "function", "single_arg_name", "takes_ctx")
    return source, schema, getattr(schema, "function", None)


def _last_response(history: Sequence[m.ModelMessage]) -> m.ModelResponse:
    responses = (one for one in reversed(history) if isinstance(one, m.ModelResponse))
    return next(responses, m.ModelResponse([]))


def _notes(response: m.ModelResponse) -> dict[str, Any]:
    return dict((response.metadata or {}).get(_NOTES, {}))


def _noted(response: m.ModelResponse, **notes: Any) -> m.ModelResponse:
    """A copy, since an earlier state that its caller keeps may share the response."""
    metadata = {**(response.metadata or {}), _NOTES: _notes(response) | notes}
    return dataclasses.replace(response, metadata=metadata)


def _stamp(history: Sequence[m.ModelMessage]) -> Stamp:
    return Stamp(*_notes(_last_response(history)).get("stamp", ()))


def _note_question(history: list[m.ModelMessage], id: str, effect_id: str) -> None:
    """An answer names only its call, so the state that it is given with says what was asked."""
    response = _last_response(history)
    noted = _noted(response, asked=_notes(response).get("asked", {}) | {id: effect_id})
    history[:] = [noted if one is response else one for one in history]


def _question(history: Sequence[m.ModelMessage], id: str) -> str | None:
    """None if the history has lost its metadata, as on its way through a front end."""
    notes = _notes(_last_response(history))
    return notes.get("asked", {}).get(id, "") if notes else None


def _passed(history: Sequence[m.ModelMessage], id: str) -> list[str]:
    calls = _last_response(history).tool_calls
    return [name for call in calls if call.tool_call_id == id for name in call.args_as_dict()]


def _fields(value: Any) -> dict[str, Any]:
    """A tool whose one parameter is a model shows that model's fields as its arguments."""
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return dict(value)


def _of_run(ctx: RunContext[Any]) -> Context:
    return Context({"ctx": ctx})


def _conversation(ctx: RunContext[Any]) -> str:
    if ctx.conversation_id is None:
        raise Invalid("Onceward needs the run to have a conversation_id.")
    return ctx.conversation_id


def _place(ctx: RunContext[Any], history: Sequence[m.ModelMessage], id: str, said: str) -> Place:
    tools = (ctx.tool_manager and ctx.tool_manager.tools) or {}
    outputs = {name for name, tool in tools.items() if tool.tool_def.kind == "output"}
    return place_of(_conversation(ctx), list(_history(history, outputs)), id, said, _stamp(history))


def _history(history: Sequence[m.ModelMessage], outputs: set[str]) -> Iterator[Item]:
    for message in history:
        if isinstance(message, m.ModelResponse):
            calls = [(c.tool_call_id, wording(c.tool_name, c.args)) for c in message.tool_calls]
            yield Item("model", message.text or "", tuple(calls))
            continue
        from_tool = False  # a tool can add content, which comes as if from the user
        for part in message.parts:
            if isinstance(part, m.ToolReturnPart | m.RetryPromptPart):
                from_tool = from_tool or part.tool_name not in outputs
                yield Item("result")
            elif isinstance(part, m.UserPromptPart) and not from_tool:
                content = [part.content] if isinstance(part.content, str) else part.content
                yield Item("user", "".join(c for c in content if isinstance(c, str)))


def _pack(value: Any) -> Any:
    if isinstance(value, CallDeferred):
        return {_TYPE: "deferred", "metadata": value.metadata, "kind": value.kind}
    return value.return_value if isinstance(value, m.ToolReturn) else value


def _unpack(value: Any) -> Any:
    if isinstance(value, dict) and value.get(_TYPE) == "deferred":
        return CallDeferred(value["metadata"], kind=value["kind"])
    return value
