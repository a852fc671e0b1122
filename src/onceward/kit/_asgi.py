"""The barrier as an ASGI service, with the `Idempotency-Key` header."""

import inspect
from collections.abc import Awaitable, Callable
from typing import (
    Annotated,
    Any,
    Literal,
    NamedTuple,
    ParamSpec,
    TypeVar,
    Unpack,
    get_args,
    get_origin,
)

from pydantic import ConfigDict, Field, ValidationError, create_model
from starlette.convertors import PathConvertor, StringConvertor
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Match, Route, Router
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .._app.declare.tool_types import Duration
from .._app.values.codec import Codec, annotation_of
from .._core.errors import Error, Invalid, Refused
from .._core.records.identity import shorten
from .._core.records.types import Json
from . import _http as http
from ._answers import ERRORS, Answer
from ._barrier import Barrier
from ._contract import STATUS, VOID, Dialect
from ._front import Declaration, Front, resolved
from ._operations import Call, Declined, Operation, Read, Sequel, Write
from ._workflows import Served

P = ParamSpec("P")
R = TypeVar("R")
F = TypeVar("F", bound=Callable[..., Any])
Body = Literal["json", "form"]

WELL_KNOWN = "/.well-known/onceward"

_WRITES = ("POST", "PUT", "PATCH", "DELETE")
_UNCACHED = ("cache-control", "no-store")


class _Address(NamedTuple):
    method: str
    path: str
    body: str = "json"


class Service:
    """An ASGI app whose writes go through a barrier. Other requests go on to `app`.

    `caller` names whose keys a request has, or gives None to turn it away. It is all the
    authentication that a replay, a status or an undo gets.

    `caller` may be async. The routes are not in the OpenAPI document of `app`, and `{name:path}` in
    one may hold slashes. A parameter annotated `Request` gets the request, whose body has been read
    and whose headers are no part of a call's identity. If a write returns a `Response`, its hooks
    get that response's JSON.

    The key may be quoted or bare. `Set-Cookie`, `Authentication-Info`, `Date`, `Connection` and
    `Keep-Alive` are not stored, so only the first response has them.
    """

    def __init__(
        self,
        barrier: Barrier,
        app: ASGIApp | None = None,
        *,
        caller: Callable[[Request], str | Awaitable[str | None] | None],
    ) -> None:
        self._front = _Front(barrier)
        self._app = app or Router()
        self._caller = caller

    def write(
        self,
        method: str,
        path: str,
        *,
        body: Body = "json",
        expires_in: Duration | None = None,
        **declared: Unpack[Declaration],
    ) -> Callable[[Callable[P, R]], Write[P, R]]:
        """Declares an operation that takes `tx`. With `expires_in` it is a reservation."""

        def declare(function: Callable[P, R]) -> Write[P, R]:
            change = self._front.change(function, expires_in, _requests(function), declared)
            self._front.add(change, _Address(method, path, body), declared)
            return Write(change)

        return declare

    def read(self, path: str, *, name: str | None = None) -> Callable[[F], F]:
        """Declares a GET whose `tx` is read-only."""

        def declare(function: F) -> F:
            read = Read(self._front, name or function.__name__, function)
            self._front.add(read, _Address("GET", path))
            return function

        return declare

    def workflow(
        self,
        method: str,
        path: str,
        workflow: F,
        /,
        *,
        body: Body = "json",
        **declared: Unpack[Declaration],
    ) -> F:
        """Serves an Onceward workflow as an operation."""
        served = Served(self._front, declared.get("name"), workflow)
        self._front.add(served, _Address(method, path, body), declared)
        return workflow

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._lifespan(scope, receive, send)
        for name, route in self._front.routes.items():
            match, found = route.matches(scope)
            if match is Match.FULL:
                path = {part: found["path_params"][part] for part in route.param_convertors}
                try:
                    response = await self._respond(name, Request({**scope, **found}, receive), path)
                except ClientDisconnect:
                    return
                return await response(scope, receive, send)
        await self._app(scope, receive, send)

    async def _lifespan(self, scope: Scope, receive: Receive, send: Send) -> None:
        """The barrier runs inside the app's own lifespan, on which its handlers may rely."""
        barrier, first, started = self._front.barrier, [await receive()], False

        async def relay() -> Message:
            if first:
                return first.pop()
            message = await receive()
            await barrier.__aexit__()
            return message

        async def report(message: Message) -> None:
            nonlocal started
            if message["type"].startswith("lifespan.startup."):
                started = True
            if message["type"] == "lifespan.startup.complete":
                try:
                    await barrier.__aenter__()
                except Error as error:
                    message = {"type": "lifespan.startup.failed", "message": str(error)}
            await send(message)

        try:
            await self._app(scope, relay, report)
        except Exception:
            if started:
                raise
        if not started:  # that is how an app says that it has no lifespan
            first[:] = [{"type": "lifespan.startup"}]
            await Router()(scope, relay, report)

    async def _respond(self, name: str, request: Request, path: dict[str, str]) -> Response:
        front = self._front
        if name == WELL_KNOWN:
            listed = {name: address._asdict() for name, address in front.addresses.items()}
            document = {"format": 1, "operations": listed, "tools": front.contracts()}
            return http.response_of(http.stored(document))
        operation = front.operations.get(name)
        try:
            caller = await resolved(self._caller(request))
            if not (isinstance(caller, str) and caller):
                raise http.Rejected("The caller is not known.", 401)
            key = http.key_of(request) if operation and operation.keyed else None
            given = await http.arguments_of(request, path, front.addresses[name].body == "form")
        except http.Rejected as error:
            return http.response_of(http.problem("rejected", error.status, str(error)))
        except HTTPException as error:
            return http.response_of(_of_exception("rejected", error))
        if operation:
            answer = await front.call(operation, caller, key, given, request)
        else:
            found = await front.find(name, caller, given.get("tool"), given.get("key"))
            if not isinstance(found, Answer):
                return http.response_of(http.stored(found), _UNCACHED)
            answer = found
        replayed = [("idempotent-replayed", "true")] * bool(answer.replayed and answer.reply)
        return http.response_of(answer.reply or front.problem(answer), *replayed)


def _requests(function: Callable[..., Any]) -> list[str]:
    kinds = {name: annotation_of(function, name) for name in inspect.signature(function).parameters}
    return [name for name, kind in kinds.items() if (get_origin(kind) or kind) is Request]


def _of_exception(outcome: str, error: HTTPException) -> Json:
    # Below 400 it would be read as a success, though nothing was done.
    reply = http.problem(
        outcome, error.status_code if error.status_code >= 400 else 500, error.detail
    )
    reply["headers"] += http.headers_of(Headers(error.headers or {}).raw)
    return reply


def _render(value: Any) -> Json:
    if (reply := http.stored(value))["status"] >= 400:
        raise Declined(reply)
    return reply


def _takes_many(kind: Any) -> bool:
    many = (get_origin(kind) or kind) in (list, set, frozenset, tuple)
    return many or any(map(_takes_many, get_args(kind)))


class _Front(Front):
    protocol = "http"
    dialect = Dialect(
        "reply.json.onceward",
        "reply.json.reply.{status: status, isError: isError, structuredContent: json, "
        "content: [{type: 'text', text: text}]}",
    )

    def __init__(self, barrier: Barrier) -> None:
        super().__init__(barrier)
        self.addresses: dict[str, _Address] = {}
        self.routes = {WELL_KNOWN: Route(WELL_KNOWN, Response(), methods=["GET"])}
        self._route(STATUS, _Address("GET", f"{WELL_KNOWN}/status"), [])
        self._route(VOID, _Address("POST", f"{WELL_KNOWN}/void"), [])

    def _route(self, name: str, address: _Address, takes: list[str]) -> None:
        if not address.path.startswith("/") or address.body not in get_args(Body):
            raise Invalid(f"The path of {name} must start with /, and its body be json or form.")
        route = Route(address.path, Response(), methods=[address.method])
        for part, convertor in route.param_convertors.items():
            if part not in takes or not isinstance(convertor, StringConvertor | PathConvertor):
                raise Invalid(f"Each {{part}} of the path of {name} must just name a parameter.")
        address = address._replace(path=route.path_format)
        if any(address[:2] == other[:2] for other in self.addresses.values()):
            raise Invalid(f"{address.method} {address.path} is already served.")
        self.routes[name], self.addresses[name] = route, address
        if address.path.startswith(WELL_KNOWN):  # ahead of any route that is wide enough to match
            self.routes = {name: route} | self.routes

    def serve(self, operation: Operation, how: Any) -> None:
        name, parameters = operation.name, operation.face().parameters
        if isinstance(operation, Sequel):
            how = _Address("POST", f"{WELL_KNOWN}/{operation.role}/{operation.write.name}")
        elif operation.keyed and how.method not in _WRITES:
            raise Invalid(f"The method of {name} must be one of {', '.join(_WRITES)}.")
        requests = _requests(operation.function)
        takes = [p for p in parameters.values() if p.name not in requests]
        # By place, so that an argument may have any name, such as `json` or `schema`.
        fields: dict[str, Any] = {
            f"at{place}": (
                Annotated[p.annotation, Field(validation_alias=p.name)],
                ... if p.default is p.empty else p.default,
            )
            for place, p in enumerate(takes)
        }
        model = create_model(name, __config__=ConfigDict(extra="forbid"), **fields)
        in_fields = how.body == "form" or how.method in ("GET", "DELETE")
        lists = {p.name for p in takes if in_fields and _takes_many(p.annotation)}
        self._route(name, how, [p.name for p in takes])

        def check(call: Call) -> dict[str, Any]:
            given = call.arguments
            ones = {n: [given[n]] for n in lists if isinstance(given.get(n), str)}
            try:
                checked = model.model_validate(given | ones)
            except ValidationError as error:
                faults = (
                    f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors()[:10]
                )
                raise Refused(f"The arguments are not valid: {'; '.join(faults)}.") from None
            values = {
                p.name: getattr(checked, field) for p, field in zip(takes, fields, strict=True)
            }
            return values | dict.fromkeys(requests, call.context)

        operation.check, operation.render = check, _render

    def problem(self, answer: Answer) -> Json:
        if answer.outcome == "done":
            return http.stored({"detail": answer.message})
        return http.problem(
            answer.outcome, ERRORS[answer.outcome][0], shorten(answer.message, 2000)
        )

    def refusal(self, error: BaseException | None) -> Answer | None:
        if isinstance(error, HTTPException):
            return Answer("refused", reply=_of_exception("refused", error))
        return None

    def result_of(self, value: Any, codec: Codec) -> Json:
        if isinstance(value, Response):
            return http.shown(_render(value))["json"]
        return codec.store(value)

    def lasting(self, reply: Json) -> Json:
        return http.lasting(reply)

    def shown(self, reply: Json) -> Json:
        return http.shown(reply)
