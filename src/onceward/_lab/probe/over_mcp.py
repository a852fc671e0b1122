"""An MCP server as a sandbox."""

import asyncio
import contextlib
import os
import ssl
import tempfile
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from typing import Any

import httpx2
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import MCPError
from pydantic_core import to_json

from ..._contracts.files import LARGEST
from ..._contracts.format import KEY, TIMEOUT
from ..._core.errors import Invalid, NotSent
from ..._core.records.identity import shorten
from ..._core.records.types import Json
from ..._mcp.client import child, visiting
from ..._mcp.client.link import Link
from ..._mcp.client.transports import Lost, NoReply, Route, reason
from ..._mcp.config.identity import Program
from .sandbox import Sandbox
from .verdicts import Stopped

_NAME = "in the sandbox"
_NO_ANSWERS = (401, 403, 429, 502, 503, 504)  # the SDK would pass them off as the server's errors


@contextlib.asynccontextmanager
async def start(command: Sequence[str]) -> AsyncIterator[Sandbox]:
    # What it logs is another's text, so it does not go straight to the terminal.
    with tempfile.TemporaryFile("w+") as log:

        def last_words() -> str:
            start = max(0, os.fstat(log.fileno()).st_size - 300)
            words = os.pread(log.fileno(), 300, start).decode(errors="replace").strip()
            return f" It wrote: {words}" if words else ""

        def started(_: object) -> Any:
            log.seek(0)
            log.truncate()
            return child.started(Program.inheriting(command), log.fileno())

        async with _sandbox(Route(_NAME, "stdio", started), last_words) as sandbox:
            yield sandbox


@contextlib.asynccontextmanager
async def connect(url: str, headers: Mapping[str, str]) -> AsyncIterator[Sandbox]:
    async def screen(reply: httpx2.Response) -> None:
        # The SDK follows a redirect within the origin, whatever its client says.
        if 300 <= reply.status_code < 400:
            raise NoReply(f"{reply.status_code} is a redirect, which is not followed")
        if reply.status_code in _NO_ANSWERS:
            raise NoReply(f"the status was {reply.status_code}")

    async with httpx2.AsyncClient(
        headers=headers,
        timeout=None,
        trust_env=False,
        verify=ssl.create_default_context(),
        event_hooks={"response": [screen]},
    ) as http:

        def transport(_: object) -> Any:
            return streamable_http_client(
                url, http_client=http, max_sse_event_size=LARGEST, keep_open_on_network_error=True
            )

        async with _sandbox(Route(_NAME, "http", transport), str) as sandbox:
            yield sandbox


@contextlib.asynccontextmanager
async def _sandbox(route: Route, last_words: Callable[[], str]) -> AsyncIterator[Sandbox]:
    async with contextlib.AsyncExitStack() as stack:
        try:
            async with asyncio.timeout(TIMEOUT):
                link = await stack.enter_async_context(visiting.visit(route))
                listed = {tool["name"]: tool for tool in await visiting.tools(link, strict=True)}
        except Exception as error:
            why = _cause(error)
            raise Invalid(f"The sandbox did not list its tools: {why}.{last_words()}") from None
        yield Sandbox(listed, lambda tool, *rest: _call(link, tool, listed.get(tool, {}), *rest))


async def _call(
    link: Link, tool: str, definition: Json, arguments: dict[str, Json], id: str | None
) -> Json:
    params = {"name": tool, "arguments": arguments, "_meta": {KEY: id} if id else None}
    try:
        to_json(params)
    except ValueError as error:
        raise NotSent(f"the arguments of {tool} make no request: {shorten(str(error))}") from None
    try:
        reply = await link.request("tools/call", params, schema=definition.get("inputSchema"))
        link.require_valid("tools/call", reply)
    except (Lost, NotSent) as error:
        raise Stopped(_cause(error)) from None
    except MCPError as error:
        return {"error": error.error.model_dump(mode="json", exclude_none=True)}
    if (kind := reply.get("resultType", "complete")) != "complete":
        raise Stopped(f"its reply is of the kind {shorten(repr(kind))}")
    return {name: value for name, value in reply.items() if name not in ("error", "status")}


def _cause(error: BaseException) -> str:
    if isinstance(error, TimeoutError):
        return f"it took over {TIMEOUT:g} seconds"
    return shorten(reason(error).replace(f"The server {_NAME} ", "it "))
