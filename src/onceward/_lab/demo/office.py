"""The work that the console's demo shows: bookings, and the other things that a shop does."""

import asyncio
import contextlib
import itertools
from collections.abc import Awaitable, Callable
from typing import Any

import httpx

from ..._app.app import App
from ..._core.errors import Aborted, Held
from . import shop
from .client import TIMEOUT
from .faults import BUSY, LATE_COMMIT, LOST_REPLY, LOST_REQUEST, Fate

PAUSE = 2.0  # between the orders that keep coming in

Start = Callable[[str], Awaitable[object]]

WORK: dict[str, tuple[str, Fate]] = {
    "1041": ("book", Fate({"email": [LOST_REPLY]})),
    "1042": ("deliver", Fate({"ship": [LOST_REQUEST]})),
    "1043": ("settle_claim", Fate()),
    "1044": ("deliver", Fate(declined=True)),
    "1045": ("book", Fate({"charge": [LOST_REPLY], "email": [LOST_REQUEST]})),
    "1046": ("book", Fate({"reserve": [LATE_COMMIT], "charge": [LOST_REQUEST]})),
    "1047": ("book", Fate({"reserve": [LOST_REPLY], "release": [LOST_REPLY]}, declined=True)),
    "1048": ("book", Fate({"email": [BUSY] * 2})),
    "1049": ("deliver", Fate()),
}
PLAN = {order: fate for order, (_, fate) in WORK.items()}


def declare(app: App, http: httpx.AsyncClient) -> dict[str, Start]:
    tools = shop.tools(app, http)

    # With no `settles_in`, a lookup that finds nothing proves nothing.
    @app.tool(key="order", timeout=TIMEOUT, wait=1)
    async def ship_parcel(order: str, address: str) -> Any:
        return await shop.post(http, "ship", order)

    @ship_parcel.lookup
    async def find_parcel() -> Any:
        return await shop.find(http, "ship")

    @app.tool(key="order", timeout=TIMEOUT, approval=lambda cents: cents > 5000)
    async def pay_refund(order: str, cents: int, reason: str) -> Any:
        return await shop.post(http, "refund", order)

    @app.workflow(key="order")
    async def deliver(order: str) -> Any:
        parcel = await ship_parcel(order, "12 Harbour Road")
        await tools.charge(order)
        return parcel

    @app.workflow(key="order")
    async def settle_claim(order: str) -> Any:
        refund = await pay_refund(order, 48_000, "arrived damaged")
        await tools.send_email.on_commit(order)
        return refund

    return {"book": tools.book, "deliver": deliver, "settle_claim": settle_claim}


async def fill(workflows: dict[str, Start]) -> None:
    """Returns once each piece of work has ended, or waits for a person."""

    async def one(order: str, name: str, turn: int) -> None:
        await asyncio.sleep(turn / 10)
        with contextlib.suppress(Aborted, Held):
            await workflows[name](order)

    await asyncio.gather(*(one(o, name, n) for n, (o, (name, _)) in enumerate(WORK.items())))


async def keep_booking(workflows: dict[str, Start]) -> None:
    for order in itertools.count(int(max(WORK)) + 1):
        await asyncio.sleep(PAUSE)
        with contextlib.suppress(Held):
            await workflows["book"](str(order))
