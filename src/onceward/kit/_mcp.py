"""The barrier as an MCP server of the official SDK."""

import contextlib
import json
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, ParamSpec, TypeVar, Unpack

from mcp.server.auth.middleware.auth_context import get_access_token
from mcp.server.mcpserver import Context, MCPServer
from mcp.server.mcpserver.exceptions import ToolError, UnexpectedToolError
from mcp.server.mcpserver.tools import Tool
from mcp.server.mcpserver.utilities.context_injection import find_context_parameter
from mcp_types import CallToolResult, InputRequiredResult, ToolAnnotations
from mcp_types import Tool as Listed
from pydantic import ValidationError

from .._app.declare.tool_types import Duration
from .._app.values.codec import Codec, annotation_of
from .._contracts.format import CONTRACT, KEY
from .._core.errors import Invalid, Refused
from .._core.records.identity import shorten
from .._core.records.types import Json
from ._answers import Answer, retry
from ._barrier import Barrier
from ._contract import STATUS, VOID, Dialect
from ._front import Declaration, Front, resolved
from ._operations import Call, Declined, Operation, Read, Sequel, Write
from ._workflows import Served

P = ParamSpec("P")
R = TypeVar("R")
F = TypeVar("F", bound=Callable[..., Any])

OUTCOME = "onceward/barrier"  # in an error's _meta

_FINDERS = {
    STATUS: "Tells what became of the call of a tool with this key.",
    VOID: "Gives the outcome of the call of a tool with this key, or else bars that key for good.",
}


class Server(MCPServer[Any]):
    """An `MCPServer` whose writes go through a barrier. It takes the SDK's options too.

    `caller` names whose keys a call has. By default that is the principal of its access token.
    """

    def __init__(
        self,
        barrier: Barrier,
        name: str | None = None,
        *,
        caller: Callable[[Context[Any, Any]], str | Awaitable[str | None] | None] | None = None,
        **options: Any,
    ) -> None:
        self._front = _Front(barrier, self)
        self._caller = caller or _principal
        own: Any = options.pop("lifespan", None) or (lambda _: contextlib.nullcontext({}))

        @contextlib.asynccontextmanager
        async def lifespan(server: MCPServer[Any]) -> AsyncIterator[Any]:
            async with own(server) as state, barrier:
                yield state

        super().__init__(name or barrier.name, lifespan=lifespan, **options)
        for hook, description in _FINDERS.items():
            reads = ToolAnnotations(read_only_hint=hook == STATUS)
            self.add_tool(_finder, hook, description=description, annotations=reads)

    def write(
        self,
        *,
        expires_in: Duration | None = None,
        title: str | None = None,
        annotations: ToolAnnotations | None = None,
        **declared: Unpack[Declaration],
    ) -> Callable[[Callable[P, R]], Write[P, R]]:
        """Declares a tool that takes `tx`. With `expires_in` it is a reservation."""

        def declare(function: Callable[P, R]) -> Write[P, R]:
            change = self._front.change(function, expires_in, _contexts(function), declared)
            self._front.add(change, {"title": title, "annotations": annotations}, declared)
            return Write(change)

        return declare

    def read(self, *, name: str | None = None) -> Callable[[F], F]:
        """Declares a tool whose `tx` is read-only."""

        def declare(function: F) -> F:
            read = Read(self._front, name or function.__name__, function)
            self._front.add(read, {"annotations": ToolAnnotations(read_only_hint=True)})
            return function

        return declare

    def workflow(self, workflow: F, /, **declared: Unpack[Declaration]) -> F:
        """Serves an Onceward workflow as a tool."""
        self._front.add(Served(self._front, declared.get("name"), workflow), None, declared)
        return workflow

    async def list_tools(self) -> list[Listed]:
        tools, contracts = await super().list_tools(), self._front.contracts()
        for tool in tools:
            if tool.name in contracts:
                tool.meta = {**(tool.meta or {}), CONTRACT: contracts[tool.name]}
        return tools

    async def call_tool(
        self, name: str, arguments: dict[str, Any], context: Context[Any, Any] | None = None
    ) -> CallToolResult | InputRequiredResult:
        """Above the SDK's validation, so that a refusal of the arguments is stored too."""
        front = self._front
        if name not in front.contracts() or not self._tool_manager.get_tool(name):
            return await super().call_tool(name, arguments, context)
        context = context or Context(mcp_server=self)
        caller, made = await resolved(self._caller(context)), None
        found: Answer | dict[str, Json]
        if not isinstance(caller, str) or not (caller or self._caller is _principal):
            found = Answer("rejected", "Nothing was done: the caller is not known.")
            if isinstance(front.operations.get(name), Sequel):  # that can pass, and ends no undo
                found = retry("the caller is not known")
        elif name in _FINDERS:
            found = await front.find(name, caller, arguments.get("tool"), arguments.get("key"))
        else:
            operation, key = front.operations[name], _key(context)
            if key is None and operation.keyed:
                key = made = uuid.uuid4().hex
            found = await front.call(operation, caller, key, arguments, context)
        reply = (found.reply or front.problem(found)) if isinstance(found, Answer) else _data(found)
        if made:
            reply = {**reply, "_meta": {**reply.get("_meta", {}), KEY: made}}
        return CallToolResult.model_validate(reply)


def _finder(tool: str, key: str) -> CallToolResult:
    raise ToolError("It is served by Server.call_tool only.")


def _principal(_: Context[Any, Any]) -> str:
    """Not left to the SDK: it scopes stored keys, so a change would let each take effect anew."""
    if (token := get_access_token()) is None:
        return ""
    issuer = (token.claims or {}).get("iss")
    return json.dumps([token.client_id, issuer and str(issuer), token.subject])


def _key(context: Context[Any, Any]) -> Json:
    try:
        return (context.request_context.meta or {}).get(KEY)
    except ValueError:  # the server calls its own tool, outside any request
        return None


def _contexts(function: Callable[..., Any]) -> list[str]:
    def probe() -> None: ...

    names = getattr(function, "__annotations__", {}).keys() - {"tx", "return"}
    probe.__annotations__ = {name: annotation_of(function, name) for name in names}
    return [name] if (name := find_context_parameter(probe)) else []


def _stored(result: CallToolResult) -> Json:
    reply = json.loads(result.model_dump_json(by_alias=True, exclude_none=True))
    if result.is_error:
        raise Declined({**reply, "_meta": {**reply.get("_meta", {}), OUTCOME: "refused"}})
    return reply


def _data(value: Json) -> Json:
    text = json.dumps(value, ensure_ascii=False, allow_nan=False)
    return {"content": [{"type": "text", "text": text}], "structuredContent": value}


class _Front(Front):
    protocol = "mcp"
    dialect = Dialect(f'reply._meta."{OUTCOME}"', "reply.json.reply")

    def __init__(self, barrier: Barrier, server: Server) -> None:
        super().__init__(barrier)
        self._server = server

    def serve(self, operation: Operation, how: Any) -> None:
        name, face, manager = operation.name, operation.face(), self._server._tool_manager

        def listed(**_: Any) -> CallToolResult:
            return _finder(name, "")

        listed.__name__, listed.__doc__ = name, operation.function.__doc__
        listed.__signature__ = face  # type: ignore[attr-defined]
        listed.__annotations__ = {p.name: p.annotation for p in face.parameters.values()}
        if isinstance(operation, Sequel):
            listed.__doc__ = (
                f"The {operation.role} of the {operation.write.name} that had this key."
            )
        if manager.get_tool(name):
            raise Invalid(f"There is already a tool named {name}. Give one another with name=.")
        tool = Tool.from_function(listed)
        if tool.resolved_params:
            raise Invalid(f"{name} cannot take a Resolve(...): a transaction waits for no input.")
        self._server.add_tool(listed, name, **how or {})

        def check(call: Call) -> dict[str, Any]:
            try:
                values = tool.fn_metadata.validate_arguments(call.arguments)
            except ValidationError as error:
                raise Refused(f"The arguments of {name} are not valid: {error}") from None
            return tool._to_keywords(values) | (
                {tool.context_kwarg: call.context} if tool.context_kwarg else {}
            )

        def render(value: Any) -> Json:
            result = tool.fn_metadata.convert_result(value)
            if not isinstance(result, CallToolResult):
                raise Invalid(f"{name} asked for input, which a transaction cannot wait for.")
            return _stored(result)

        operation.check = check
        operation.render = _data if isinstance(operation, Sequel) else render

    def result_of(self, value: Any, codec: Codec) -> Json:
        return _stored(value) if isinstance(value, CallToolResult) else codec.store(value)

    def problem(self, answer: Answer) -> Json:
        reply = {"content": [{"type": "text", "text": answer.message}]}
        error = {"isError": True, "_meta": {OUTCOME: answer.outcome}}
        return reply if answer.outcome == "done" else reply | error

    def refusal(self, error: BaseException | None) -> Answer | None:
        if isinstance(error, ToolError) and not isinstance(error, UnexpectedToolError):
            return Answer("refused", shorten(str(error), 2000))
        return None
