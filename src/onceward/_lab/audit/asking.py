"""Asks a running server for its tools, and for nothing else."""

import contextlib
import json
from collections.abc import AsyncIterator, Sequence
from typing import Any

from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client

from ..._contracts.files import parse_json
from ..._mcp.client import visiting
from ..._mcp.client.transports import Route
from .addresses import Network
from .bounds import SERVER, Bounds, Unreached, cause
from .child import Child
from .listing import Listing, checked
from .web import Wire, checked_url

_MAYBE_SSE = (400, 404, 405)  # what a server of the oldest HTTP transport says to a POST


async def from_command(command: Sequence[str], timeout: float) -> Listing:
    """Raises `Unreached`."""
    bounds, reader = Bounds(timeout), _Reader()
    child = Child(command, bounds)
    try:
        with bounds.kept():
            await reader.read(Route(SERVER, "stdio", lambda _: child.transport()))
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
                await reader.read(Route(SERVER, "http", lambda _: _http(url, wire, headers)))
            except Exception as error:
                if (status := wire.status) < 400:
                    raise
                if status in _MAYBE_SSE:
                    with contextlib.suppress(Exception):  # the first answer says more
                        await reader.read(Route(SERVER, "sse", lambda _: _sse(url, wire, headers)))
                if reader.listing is None:
                    raise Unreached(f"it answered HTTP {status}: {cause(error)}") from None
    except Unreached:
        if reader.listing is None:
            raise
    return reader.result()


@contextlib.asynccontextmanager
async def _http(url: str, wire: Wire, sent: Sequence[tuple[str, str]]) -> AsyncIterator[Any]:
    async with (
        wire.client(sent) as http,
        streamable_http_client(
            url, http_client=http, max_sse_event_size=None, keep_open_on_network_error=True
        ) as streams,
    ):
        yield streams


def _sse(url: str, wire: Wire, sent: Sequence[tuple[str, str]]) -> Any:
    def client(*_: Any, **__: Any) -> Any:
        return wire.client(sent)

    return sse_client(url, httpx_client_factory=client, max_sse_event_size=None)


class _Reader:
    """Keeps a whole list, even if the server then fails to say goodbye."""

    listing: Listing | None = None

    def result(self) -> Listing:
        if self.listing is None:
            raise Unreached("it closed the connection")
        return self.listing

    async def read(self, route: Route) -> None:
        async with visiting.visit(route) as link:
            tools = checked(await visiting.tools(link), "its list")
            # So that what a file may not hold, a server may not send.
            self.listing = Listing(parse_json(json.dumps(tools).encode(), "its list"))
