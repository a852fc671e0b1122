"""`reap`: frees the claims of expired leases. It holds no code and no key."""

import asyncio
import contextlib
import signal
from typing import Annotated

import typer

from .._core.errors import Unavailable
from . import ledger, terminal
from .options import AsJson, DatabaseUrl

commands = typer.Typer()

PAUSE = 0.25


@commands.command()
def reap(
    once: Annotated[bool, typer.Option("--once", help="Make one pass, and exit.")] = False,
    database_url: DatabaseUrl = None,
    as_json: AsJson = False,
) -> None:
    """Free what expired leases have claimed, until SIGINT or SIGTERM.

    It looks four times a second, for every app. Workers, servers and relays do the same, so it is
    optional. It needs the runtime role, and no key. JSON: freed.
    """
    from .._app import connect

    with connect.database(ledger.chosen(database_url), True) as url, ledger.plain_errors():
        freed = asyncio.run(_reap(url, once))
    if as_json:
        terminal.emit({"freed": freed})
    else:
        terminal.say(f"Freed {terminal.count(freed, 'claim')}.")


async def _reap(url: str, once: bool) -> int:
    from .._ledger import bus, schema
    from .._ledger.connection import Line

    line, stop, freed = Line(url, ledger.LEASE), asyncio.Event(), 0
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    try:
        await schema.check(line)
        if once:
            return await bus.reap(line)
        terminal.note("Reaping.")
        while not stop.is_set():
            was_away = line.failure
            try:
                freed += await bus.reap(line)
            except Unavailable as error:
                if not was_away:
                    terminal.note(str(error))
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(stop.wait(), PAUSE)
        return freed
    finally:
        await line.close()
