"""A short visit to a server on no client's behalf, as `audit` and `probe` make."""

import contextlib
from collections.abc import AsyncIterator

import anyio
from mcp.shared.exceptions import MCPError
from mcp_types import METHOD_NOT_FOUND

from ..._core.records.types import Json
from ..gateway.clients import Audience
from .link import Link
from .transports import Lost, Route


@contextlib.asynccontextmanager
async def visit(route: Route) -> AsyncIterator[Link]:
    """It declares no capability. Once it is over, so is a server that it has started."""
    async with contextlib.AsyncExitStack() as stack:
        try:
            link = await stack.enter_async_context(_greeted(route, route.kind == "sse"))
        except Lost:
            if route.kind != "stdio":
                raise
            # Some old servers die of the request that asks for their revision.
            link = await stack.enter_async_context(_greeted(route, old_first=True))
        yield link


@contextlib.asynccontextmanager
async def _greeted(route: Route, old_first: bool) -> AsyncIterator[Link]:
    link = Link(route, Audience(shared=False), lambda _: None)
    try:
        await link.greet(old_first)
        yield link
    finally:
        link.close()
        with anyio.CancelScope(shield=True):
            await link.running


async def tools(link: Link, strict: bool = False) -> list[Json]:
    """As they are on the wire, which is what pins are made of."""
    found = []
    try:
        async for page in link.pages("tools/list", "tools"):
            if strict:
                link.require_valid("tools/list", page)
            found += page["tools"]
    except MCPError as error:
        if error.code != METHOD_NOT_FOUND or link.offers("tools"):
            raise
    return found
