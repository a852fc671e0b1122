"""Takes a snapshot of a registry, and asks each of its remote servers for its tools."""

import asyncio
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import anyio

from ..._contracts.files import parse_json, read_json
from ..._contracts.objects import object_at
from ..._core.errors import Error, Invalid
from ..._core.records.identity import shorten
from ..._core.records.types import Json
from .addresses import Network
from .asking import from_url
from .bounds import Bounds, Unreached, innermost
from .figures import Server
from .listing import is_url, shown
from .state import Listing, State
from .web import Wire, checked_url

MOST_PAGES = 5000
MOST_ENTRIES = 500_000
LARGEST_SNAPSHOT = 256 << 20

_LONGEST = 2000  # a name, a URL or a cursor
_PATH = "/v0.1/servers"
_OFFICIAL = "io.modelcontextprotocol.registry/official"
_TRANSPORTS = ("streamable-http", "sse")


class Plan(NamedTuple):
    source: str  # a URL, or a file
    allowed: Sequence[Network]
    timeout: float
    concurrency: int
    limit: int | None

    @property
    def identity(self) -> str:
        return self.source.rstrip("/") if is_url(self.source) else os.path.realpath(self.source)


async def survey(plan: Plan, state: State, progress: Callable[[str], None]) -> None:
    """Goes on from where `state` stands."""
    # A lookup outlives its timeout on a thread, and must not use up another server's time.
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(4 * plan.concurrency))
    while not (paging := state.paging()).done:
        progress(f"Reading page {paging.pages + 1:,} of the registry")
        await _add_page(plan, state)
    due = state.pending()[: plan.limit]
    waiting = enumerate(due, 1)

    async def work() -> None:
        for place, (name, url) in waiting:
            progress(f"Asking server {place:,} of {len(due):,}")
            server = await _ask(name, url, plan)
            # The SDK can turn an interrupt into an error, which is no failure of the server's.
            await anyio.lowlevel.checkpoint_if_cancelled()
            state.record(server)

    try:
        async with anyio.create_task_group() as tasks:
            for _ in range(plan.concurrency):
                tasks.start_soon(work)
    except ExceptionGroup as errors:
        raise innermost(errors) from None


async def _ask(name: str, url: str, plan: Plan) -> Server:
    if "{" in url:
        return Server(name, "failed", "its address is a template")
    try:
        return Server.reached(name, await from_url(url, plan.timeout, allowed=plan.allowed))
    except Unreached as fault:
        return Server(name, fault.outcome, str(fault))


async def _add_page(plan: Plan, state: State) -> None:
    where, paging = shown(plan.source), state.paging()
    if is_url(plan.source):
        where = f"Page {paging.pages + 1} of {where}"
        try:
            page = parse_json(await _fetch(plan, paging.cursor), where)
        except Unreached as fault:
            raise Error(f"{where} cannot be read: {fault}.") from None
    else:
        page = read_json(Path(plan.source), LARGEST_SNAPSHOT)
    rows = page.get("servers") if isinstance(page, dict) else page
    if not isinstance(rows, list):
        raise Invalid(f'{where} has no list under "servers".')
    if cursor := object_at(page, "metadata").get("nextCursor") or None:
        if not is_url(plan.source):
            raise Invalid(f"{where} has a nextCursor, so it is only one page of a snapshot.")
        if not _is_text(cursor) or state.has_seen(cursor):
            raise Invalid(f"{where} has a nextCursor that repeats, or is malformed.")
        if paging.pages + 1 >= MOST_PAGES:
            raise Invalid(f"The registry has more than the limit of {MOST_PAGES:,} pages.")
    if paging.entries + len(rows) > MOST_ENTRIES:
        raise Invalid(f"The registry has more than the limit of {MOST_ENTRIES:,} entries.")
    state.add_page(map(_entry, rows), cursor)


async def _fetch(plan: Plan, cursor: str | None) -> bytes:
    """The user has named this address, so it may be private, but not what it redirects to."""
    url, bounds = checked_url(plan.source), Bounds(plan.timeout)
    query = {"limit": "100", "version": "latest", **url.params}
    url = url.copy_with(
        path=url.path.rstrip("/").removesuffix(_PATH) + _PATH,
        params=query | ({"cursor": cursor} if cursor else {}),
    )
    with bounds.kept():
        async with Wire(bounds, None).client() as http:
            response = await http.get(url)
        if target := response.next_request:
            raise Unreached(f"it redirects to {shown(str(target.url))}, which is not followed")
        response.raise_for_status()
    return response.content


def _entry(row: Json) -> Listing | None:
    server = object_at(row, "server") or row
    if not isinstance(server, dict) or not _is_text(server.get("name")):
        return None
    official, remotes = object_at(row, "_meta", _OFFICIAL), server.get("remotes")
    if official.get("status") == "deleted" or not isinstance(remotes, list):
        remotes = []
    urls = (
        remote["url"]
        for transport in _TRANSPORTS
        for remote in remotes
        if isinstance(remote, dict) and remote.get("type") == transport
        if _is_text(remote.get("url"))
    )
    url = min(urls, key=lambda url: "{" in url, default=None)
    return Listing(server["name"], url, official.get("isLatest") is True)


def _is_text(value: Json) -> bool:
    return isinstance(value, str) and value != "" and shorten(value, _LONGEST) == value
