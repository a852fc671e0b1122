"""Asks a running server for its tools, and for nothing else."""

import contextlib
import json
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Literal

from mcp import Client, MCPError
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client
from mcp_types import CONNECTION_CLOSED, METHOD_NOT_FOUND, Implementation

from ..._contracts.files import parse_json
from ..._core.records.types import Json
from .addresses import Network
from .bounds import Bounds, Unreached, cause, innermost
from .child import Child
from .listing import MOST_PAGES, Listing, checked
from .web import Wire, checked_url, own_version

_NO_TOOLS = {"tools": [], "resultType": "complete", "ttlMs": 0, "cacheScope": "private"}
_MAYBE_SSE = (400, 404, 405)  # what a server of the oldest HTTP transport says to a POST


async def from_command(command: Sequence[str], timeout: float) -> Listing:
    """Raises `Unreached`."""
    bounds, reader = Bounds(timeout), _Reader()
    child = Child(command, bounds)
    try:
        with bounds.kept():
            try:
                await reader.read(child.transport())
            except Exception as error:
                inner = innermost(error)
                if not (isinstance(inner, MCPError) and inner.code == CONNECTION_CLOSED):
                    raise
                # Some old servers exit on the request that asks for their revision.
                await reader.read(child.transport(), "legacy")
    except Unreached as fault:
        if reader.listing is None:
            said = child.last_words and f". Its stderr ends: {child.last_words.removesuffix('.')}"
            raise type(fault)(f"{fault}{said}") from None
    return reader.result()


async def from_url(
    url: str,
    timeout: float,
    *,
    headers: Sequence[tuple[str, str]] = (),
    allowed: Sequence[Network] | None = None,
) -> Listing:
    """Raises `Unreached`. The SDK follows a redirect only within the URL's origin."""
    checked_url(url)
    bounds, reader = Bounds(timeout), _Reader()
    wire = Wire(bounds, allowed)
    try:
        with bounds.kept():
            try:
                async with wire.client(headers) as http:
                    await reader.read(
                        streamable_http_client(url, http_client=http, max_sse_event_size=None)
                    )
            except Exception as error:
                if (status := wire.status) < 400:
                    raise
                if status in _MAYBE_SSE:
                    with contextlib.suppress(Exception):  # the first answer says more
                        await reader.read(_sse(url, wire, headers), "legacy")
                if reader.listing is None:
                    raise Unreached(f"it answered HTTP {status}: {cause(error)}") from None
    except Unreached:
        if reader.listing is None:
            raise
    return reader.result()


def _sse(url: str, wire: Wire, sent: Sequence[tuple[str, str]]) -> Any:
    def client(*_: Any, **__: Any) -> Any:
        return wire.client(sent)

    return sse_client(url, httpx_client_factory=client, max_sse_event_size=None)


class _Reader:
    """Keeps a whole list, even if the server then fails to say goodbye."""

    listing: Listing | None = None
    _page: Json = None

    def result(self) -> Listing:
        if self.listing is None:
            raise Unreached("it closed the connection")
        return self.listing

    async def read(self, transport: Any, mode: Literal["auto", "legacy"] = "auto") -> None:
        me = Implementation(name="onceward", version=own_version())
        async with Client(transport, mode=mode, client_info=me, middleware=[self._keep]) as client:
            try:
                tools = await self._pages(client)
            except MCPError as error:
                if error.code != METHOD_NOT_FOUND or client.server_capabilities.tools is not None:
                    raise
                tools = []
            # So that what a file may not hold, a server may not send.
            self.listing = Listing(parse_json(json.dumps(tools).encode(), "its list"))

    async def _pages(self, client: Client) -> list[Json]:
        tools: list[Json] = []
        cursor, seen = None, set()
        for _ in range(MOST_PAGES):
            await client.list_tools(cursor=cursor)
            tools = checked(tools + checked(self._page.get("tools"), "its list"), "its list")
            if (cursor := self._page.get("nextCursor")) in (None, ""):
                return tools
            if not isinstance(cursor, str) or cursor in seen:
                raise Unreached("its nextCursor repeats, or is no text")
            seen.add(cursor)
        raise Unreached(f"its list has more than the limit of {MOST_PAGES:,} pages")

    async def _keep(self, message: Any, send: Callable[[Any], Awaitable[Json]]) -> Json:
        """Takes each page before the SDK's models can mend it or reject it."""
        result = await send(message)
        if message.method != "tools/list":
            return result
        self._page = result
        return dict(_NO_TOOLS)
