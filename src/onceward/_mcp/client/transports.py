"""Reaches a server through the SDK, and tells its own errors from those that the SDK makes up."""

import contextlib
import contextvars
import functools
import json
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager
from typing import Any, Literal, NamedTuple

import httpx2
from mcp.client.sse import sse_client
from mcp.client.streamable_http import MCP_SESSION_ID, streamable_http_client
from mcp.shared.exceptions import ConnectionClosedError, MCPError, RequestTimeoutError
from mcp_types import CONNECTION_CLOSED, PARSE_ERROR, JSONRPCError
from pydantic import ValidationError

from ..._core.errors import NotSent
from .. import wire
from ..config.loading import Endpoint, Program
from . import child, rejections
from .child import LARGEST_MESSAGE

CONNECT_TIMEOUT = 10.0
KEEP_ALIVE = 1.5  # below that of common servers: a connection that closes under a call loses it

_JSON, _EVENTS = "application/json", "text/event-stream"
# An error that comes with these ends no write: the tool may run on, or a key is being rolled.
_NO_OUTCOME = (401, 408)
_GREETINGS = ("initialize", "server/discover")
_NEVER_LEFT = (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.PoolTimeout)
# The SDK marks these in no other way. The first is also how a server on it says that it is dying.
_MADE_UP = {
    CONNECTION_CLOSED: ("Connection closed", "SSE stream failed"),
    PARSE_ERROR: (
        "Failed to parse SSE message",
        "Failed to parse JSON response",
        child.UNREADABLE,
    ),
}

# The SDK sends a request in the context of whoever made it, and loses the cause of some failures.
turned_away: contextvars.ContextVar[list["TurnedAway"]] = contextvars.ContextVar("turned_away")


class Route(NamedTuple):
    """The way to a server. `open` gives the streams, and takes what to call if that has gone."""

    server: str  # its name, for messages
    kind: Literal["stdio", "http", "sse"]
    open: Callable[[Callable[[], None]], AbstractAsyncContextManager[Any]]


class Lost(Exception):
    """A request may have reached its server, and no reply will come."""


class TurnedAway(NotSent):
    """The HTTP response proves that the request was not carried out."""


class NoReply(httpx2.RequestError):
    """An HTTP response that holds no reply. Raised, it is neither followed nor dressed as one."""


def failure(error: MCPError, server: str) -> Exception:
    """`error` itself only if the server gave it."""
    cause = error.__cause__
    # A refused GET is an attempt to resume the stream of a request that did leave.
    if isinstance(cause, _NEVER_LEFT) and cause.request.method == "POST":
        return NotSent(f"The server {server} cannot be reached: {reason(cause)}.")
    closed = isinstance(error, ConnectionClosedError | RequestTimeoutError)
    if closed or error.message.startswith(_MADE_UP.get(error.code, ())):
        return Lost(f"The server {server} gave no reply: {reason(cause or error)}.")
    return error


def reason(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, OSError) and error.strerror:
        return f"{error.strerror}{f': {error.filename}' if error.filename else ''}"
    if isinstance(error, httpx2.HTTPStatusError):
        return f"it answered HTTP {error.response.status_code}"
    if isinstance(error, httpx2.HTTPError) and not isinstance(error, (NoReply, *_NEVER_LEFT)):
        return type(error).__name__  # its text may quote a header or a URL with a secret
    return str(error).partition("\n")[0].removesuffix(".") or type(error).__name__


class _Client(httpx2.AsyncClient):
    def __init__(self, endpoint: Endpoint, broken: Callable[[], None]) -> None:
        super().__init__(
            headers=endpoint.headers,
            timeout=httpx2.Timeout(None, connect=CONNECT_TIMEOUT),
            limits=httpx2.Limits(max_connections=None, keepalive_expiry=KEEP_ALIVE),
        )
        self._sse, self._broken = endpoint.sse, broken
        self._streamed = False
        self._moved: httpx2.URL | None = None

    async def send(self, request: httpx2.Request, **options: Any) -> httpx2.Response:
        try:
            response = await self._exchange(request, options)
        except httpx2.RequestError as error:
            if self._sse or isinstance(error, _NEVER_LEFT):
                self._broken()
            raise
        # Some servers have no stream to GET, and say so as if they had lost the session.
        telling = request.method == "POST" or self._streamed
        self._streamed |= request.method == "GET" and response.is_success
        if telling and response.status_code in (400, 404) and MCP_SESSION_ID in request.headers:
            self._broken()
        if response.status_code == 200 and _kind(response).startswith(_EVENTS):
            response = _with_body(response, stream=_Events(response))
        if request.method != "POST":
            return response
        try:
            return await self._checked(request, response)
        except httpx2.RequestError:
            await response.aclose()
            if self._sse:
                self._broken()
            raise

    async def _exchange(self, request: httpx2.Request, options: dict[str, Any]) -> httpx2.Response:
        """Many servers redirect /mcp to /mcp/. Only a greeting is safe to send twice."""
        request.url = self._moved or request.url
        response = await super().send(request, **options)
        if self._moved or self._sse or response.status_code not in (307, 308):
            return response
        if request.method != "POST" or json.loads(request.content).get("method") not in _GREETINGS:
            return response
        path = response.next_request.url.path if response.next_request else "?"
        if path.rstrip("/") != request.url.path.rstrip("/"):
            return response
        await response.aclose()
        self._moved = request.url.copy_with(path=path)
        return await self._exchange(request, options)

    async def _checked(self, request: httpx2.Request, response: httpx2.Response) -> httpx2.Response:
        """Raises `NoReply` for all that the SDK would turn into an error of its own making."""
        status, kind = response.status_code, _kind(response)
        if self._sse and response.is_success:
            return response
        error, text = None, ""
        if kind.startswith(_JSON) and (status == 200 or response.is_client_error):
            response = _with_body(response, content=wire.from_server(await _whole(response)))
        if status == 200 and kind.startswith((_JSON, _EVENTS)):
            return response
        sent = json.loads(request.content)
        if not {"id", "method"} <= sent.keys():
            if response.is_success:
                return response
        elif response.is_client_error:
            if kind.startswith(_JSON):
                with contextlib.suppress(ValidationError):
                    error = JSONRPCError.model_validate_json(response.content)
            elif status in (404, 413):
                text = (await _whole(response)).decode(errors="replace")
            if why := rejections.of_response(response, text, error, sent["id"]):
                turned_away.get([]).append(TurnedAway(f"it answered HTTP {status}, as {why}"))
            elif error and not self._sse and status not in _NO_OUTCOME:
                return response
        raise NoReply(f"it answered HTTP {status}", request=request)


def _kind(response: httpx2.Response) -> str:
    return str(response.headers.get("content-type", "")).lower()


def _with_body(response: httpx2.Response, **body: Any) -> httpx2.Response:
    headers = {
        k: v for k, v in response.headers.items() if k in (MCP_SESSION_ID, "www-authenticate")
    }
    headers["content-type"] = _kind(response).partition(";")[0]  # MCP is always UTF-8
    return httpx2.Response(response.status_code, headers=headers, request=response.request, **body)


async def _whole(response: httpx2.Response) -> bytes:
    """The SDK would read a body of any length."""
    body = bytearray()
    async for chunk in response.aiter_bytes():
        body += chunk
        if len(body) > LARGEST_MESSAGE:
            why = f"its reply is over the limit of {LARGEST_MESSAGE:,} bytes"
            raise NoReply(why, request=response.request)
    return bytes(body)


class _Events(httpx2.AsyncByteStream):
    """A response's stream of events, with each message as `wire` gives it."""

    def __init__(self, response: httpx2.Response) -> None:
        self._response = response
        response.encoding = "latin-1"  # which keeps every byte, and at most doubles the size

    async def __aiter__(self) -> AsyncIterator[bytes]:
        async for event in httpx2.EventSource(self._response, 2 * LARGEST_MESSAGE):
            fields = {"event": event.event, "id": event.id or None, "retry": event.retry}
            head = "".join(f"{name}: {v}\n" for name, v in fields.items() if v is not None)
            data = wire.from_server(event.data.encode("latin-1")).replace(b"\n", b"\ndata: ")
            yield b"%bdata: %b\n\n" % (head.encode("latin-1"), data)

    async def aclose(self) -> None:
        await self._response.aclose()


def route(server: str, source: Program | Endpoint) -> Route:
    """As the gateway takes it."""
    if isinstance(source, Program):
        return Route(server, "stdio", lambda _: child.started(source))
    return Route(server, "sse" if source.sse else "http", functools.partial(_opened, source))


@contextlib.asynccontextmanager
async def _opened(source: Endpoint, broken: Callable[[], None]) -> AsyncIterator[tuple[Any, Any]]:
    if source.sse:
        async with sse_client(
            source.url,
            httpx_client_factory=lambda headers=None, timeout=None, auth=None: _Client(
                source, broken
            ),
            max_sse_event_size=LARGEST_MESSAGE,
        ) as streams:
            yield streams
    else:
        async with (
            _Client(source, broken) as client,
            streamable_http_client(
                source.url,
                http_client=client,
                max_sse_event_size=LARGEST_MESSAGE,
                keep_open_on_network_error=True,
            ) as streams,
        ):
            yield streams
