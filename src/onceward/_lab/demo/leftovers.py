"""Finishes what earlier runs left open, so that only the latest run's hold is ever listed.

Their provider went with them. Their work goes to a new one that has seen none of it, so it is true
to say of a held mail that it has not happened.
"""

import asyncio
import contextlib
import re
from collections.abc import Callable

from ..._app.app import App
from ..._app.host import Host
from ..._core.errors import Conflict
from . import client, shop
from .provider import Provider, serving

PREFIX = "onceward-demo-"

_OURS = re.compile(PREFIX + "[0-9a-f]{6}")
_UNFINISHED = ("open", "held", "committing", "aborting")
_MOST = 100_000
_POLL = 0.1


async def finish(operator: Host, database_url: str, tell: Callable[[str], None]) -> None:
    for name in await _apps(operator, None):
        tell(f"Finishing what {name}, an earlier run, left open.")
        with serving(Provider({})) as url:
            app = App(name, database_url=database_url, lease=shop.LEASE)
            async with client.connect(url) as http:
                shop.declare(app, http)
                async with app:
                    await _see_through(app, operator)


async def _see_through(app: App, operator: Host) -> None:
    while await _apps(operator, app.name):
        for hold in await app.holds():
            if hold.kind == "bad_seal":
                return
            with contextlib.suppress(Conflict):  # It is already being sent again.
                await app.resolve(hold.effect_id, happened=False, by="a later demo")
        await asyncio.sleep(_POLL)


async def _apps(operator: Host, only: str | None) -> list[str]:
    """The demo's apps that have unfinished workflows."""

    async def find(_: object) -> list[str]:
        # While an app runs, one statement reads it all, or a workflow could slip between states.
        states = [None] if only else _UNFINISHED
        rows = [row for s in states for row in await operator.ledger.listing(only, s, _MOST)]
        return sorted({app for app, _, state, *_ in rows if state in _UNFINISHED})

    return [app for app in await operator.ask(find) if _OURS.fullmatch(app)]
