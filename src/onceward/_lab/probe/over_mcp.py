"""An MCP server as a sandbox."""

import asyncio
import contextlib
import os
import ssl
import tempfile
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from typing import Any

import httpx2
import mcp_types as types
from mcp import Client, MCPError, StdioServerParameters, stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import ConnectionClosedError
from pydantic import TypeAdapter, ValidationError

from ..._contracts.files import LARGEST
from ..._contracts.format import KEY, TIMEOUT
from ..._core.errors import Invalid, NotSent
from ..._core.records.identity import shorten
from ..._core.records.types import Json
from .sandbox import Sandbox
from .verdicts import Stopped

MOST_PAGES = 100

_RAW: TypeAdapter[Any] = TypeAdapter(dict)
_NO_ANSWERS = (401, 403, 429, 502, 503, 504)  # the SDK would pass them off as the server's errors


class _Unanswered(httpx2.RequestError):
    pass


@contextlib.asynccontextmanager
async def start(command: Sequence[str]) -> AsyncIterator[Sandbox]:
    # What it logs is another's text, so it does not go straight to the terminal.
    with tempfile.TemporaryFile("w+") as log:

        def last_words() -> str:
            start = max(0, os.fstat(log.fileno()).st_size - 300)
            words = os.pread(log.fileno(), 300, start).decode(errors="replace").strip()
            return f" It wrote: {words}" if words else ""

        # As in the gateway, it is not told where the ledger and its key are.
        env = {name: text for name, text in os.environ.items() if not name.startswith("ONCEWARD_")}
        server = StdioServerParameters(command=command[0], args=[*command[1:]], env=env)
        async with _session(stdio_client(server, log), last_words) as sandbox:
            yield sandbox


@contextlib.asynccontextmanager
async def connect(url: str, headers: Mapping[str, str]) -> AsyncIterator[Sandbox]:
    async def screen(reply: httpx2.Response) -> None:
        # The SDK follows a redirect within the origin, whatever its client says.
        if 300 <= reply.status_code < 400:
            raise _Unanswered(f"{reply.status_code} is a redirect, which is not followed")
        if reply.status_code in _NO_ANSWERS:
            raise _Unanswered(f"the status was {reply.status_code}")

    async with httpx2.AsyncClient(
        headers=headers,
        timeout=None,
        trust_env=False,
        verify=ssl.create_default_context(),
        event_hooks={"response": [screen]},
    ) as http:
        transport = streamable_http_client(
            url, http_client=http, max_sse_event_size=LARGEST, keep_open_on_network_error=True
        )
        async with _session(transport, str) as sandbox:
            yield sandbox


@contextlib.asynccontextmanager
async def _session(transport: Any, last_words: Callable[[], str]) -> AsyncIterator[Sandbox]:
    listed: dict[str, Json] = {}

    async def keep_listing(message: Any, call_next: Any) -> Any:
        """As it is on the wire, which is what pins are made of."""
        result = await call_next(message)
        if message.method == "tools/list":
            listed.update((tool["name"], tool) for tool in result["tools"])
        return result

    client = Client(transport, middleware=[keep_listing], validate_tool_results=False)
    # Leaving the stack with no exception keeps the SDK's task groups from wrapping one.
    stack = contextlib.AsyncExitStack()
    try:
        try:
            async with asyncio.timeout(TIMEOUT):
                await stack.enter_async_context(client)
                await _list(client)
        except Exception as error:
            why = _cause(error)
            raise Invalid(f"The sandbox did not list its tools: {why}.{last_words()}") from None
        yield Sandbox(listed, lambda *call: _call(client, *call))
    finally:
        await stack.aclose()


async def _list(client: Client) -> None:
    params = None
    for _ in range(MOST_PAGES):
        if not (cursor := (await client.session.list_tools(params=params)).next_cursor):
            return
        params = types.PaginatedRequestParams(cursor=cursor)
    raise Invalid(f"it has more than {MOST_PAGES} pages of them")


async def _call(client: Client, tool: str, arguments: dict[str, Json], id: str | None) -> Json:
    """Through the session, as the client may send a call again by itself."""
    params = {"name": tool, "arguments": arguments, "_meta": {KEY: id} if id else None}
    request = types.CallToolRequest(params=types.CallToolRequestParams.model_validate(params))
    try:
        request.model_dump_json()
    except ValueError as error:
        raise NotSent(f"the arguments of {tool} make no request: {shorten(str(error))}") from None
    try:
        reply = await client.session.send_request(request, _RAW)
    except (ConnectionClosedError, ValidationError) as error:
        raise Stopped(_cause(error)) from None
    except MCPError as error:
        return {"error": error.error.model_dump(mode="json", exclude_none=True)}
    if (kind := reply.get("resultType", "complete")) != "complete":
        raise Stopped(f"its reply is of the kind {shorten(repr(kind))}")
    return {name: value for name, value in reply.items() if name not in ("error", "status")}


def _cause(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, ConnectionClosedError) and error.__cause__:
        error = error.__cause__
    if isinstance(error, ValidationError):
        return "its reply is not valid MCP"
    if isinstance(error, TimeoutError):
        return f"it took over {TIMEOUT:g} seconds"
    return shorten(str(error).removesuffix(".") or type(error).__name__)
