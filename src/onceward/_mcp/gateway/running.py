"""Puts the gateway together, and takes it apart in an order that loses no write."""

import asyncio
import signal
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

from mcp.server.lowlevel.server import Server

from ..._core.errors import Invalid
from ..._tasks import settle
from ..config.identity import Identity, recognised
from ..config.loading import Program, ServerConfig
from .catalog import Catalog
from .clients import Audience
from .copies import Copies
from .declared import Declared, Start
from .front import Front
from .gate import Gate
from .ports import Fronted, Rules

Serve = Callable[[Server[Any]], Coroutine[Any, Any, None]]

FIRST_WORD = 2.0  # for the client to say what it can do, which old servers hear only once
LAST_REPLIES = 1.0
_SIGNALS = (signal.SIGINT, signal.SIGTERM)


async def run(
    entries: Sequence[ServerConfig],
    rules: Rules,
    database_url: str | None,
    serve: Serve,
    shared: bool,
) -> None:
    """Until `serve` ends or a signal comes. `shared` says that there can be several clients."""
    audience, signalled = Audience(shared), _signalled()
    start = Start()
    upstreams = [Declared(entry, audience, start.refuse) for entry in entries]
    fronted = list(map(_fronted, upstreams, entries))
    serving = None
    try:
        async with Gate(fronted, rules, database_url) as gate:
            front = Front(Catalog(upstreams, gate, start), gate, audience)
            serving = asyncio.create_task(serve(front.server))
            asyncio.get_running_loop().call_later(FIRST_WORD, audience.awaited.set)
            ends: list[asyncio.Future[Any]] = [serving, signalled, start.refused]
            await asyncio.wait(ends, return_when=asyncio.FIRST_COMPLETED)
            front.stop()
        owed = front.calls or start.refused.done()
        await asyncio.wait([serving], timeout=LAST_REPLIES if owed else LAST_REPLIES / 10)
        if start.refused.done():
            raise Invalid(start.refused.result())
        if serving.done():
            serving.result()
    finally:
        if serving:
            serving.cancel()
            await asyncio.wait([serving], timeout=LAST_REPLIES * 3)
        copies = (one.workspaces for one in fronted if one.workspaces)
        await asyncio.gather(*(u.stop() for u in upstreams), *(one.stop() for one in copies))


def _fronted(upstream: Declared, entry: ServerConfig) -> Fronted:
    place, program, formerly = recognised(entry.source, Identity(entry.name, entry.place))
    fronted = Fronted(
        upstream, entry.name, place, entry.contracts, entry.timeout, program, formerly
    )
    if entry.workspace and isinstance(entry.source, Program):
        return fronted._replace(workspaces=Copies(entry, entry.source, entry.workspace))
    return fronted


def _signalled() -> "asyncio.Future[None]":
    """A second signal stops the process at once."""
    loop = asyncio.get_running_loop()
    signalled: asyncio.Future[None] = loop.create_future()

    def on_signal() -> None:
        if signalled.done():
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.raise_signal(signal.SIGTERM)
        signalled.set_result(None)

    for number in _SIGNALS:
        loop.add_signal_handler(number, on_signal)
    if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:
        # A closing terminal may send it twice, which asks for no hurry.
        loop.add_signal_handler(signal.SIGHUP, settle, signalled, None)
    return signalled
