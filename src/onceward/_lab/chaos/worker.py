"""A worker process. The fork server imports this, so each fork starts with all declared."""

import asyncio
import contextlib
import gc
import logging
import os
import signal
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

from pydantic import TypeAdapter

import onceward as ow

from ..._app import host  # noqa: F401  (the app would import it, and the driver, after the fork)
from . import plain, terms
from .agent import Agent
from .bus.journal import Journal
from .bus.office import Office
from .bus.plan import Errand
from .client import Client, NoReply
from .deals import Deal
from .market import Market
from .mishaps.depot import Depot
from .mishaps.marks import Marks
from .mishaps.plan import Job, Release
from .provider import Answer, Request
from .saga import Shop
from .script import Order
from .supplier import Supplier

_supplier = Supplier()


def _declare(guarded: bool) -> tuple[ow.App, Shop, Market, Office]:
    app = ow.App(terms.APP, lease=terms.LEASE)
    return app, Shop(app, _supplier), Market(app, _supplier, guarded), Office(app, guarded)


_guarded = _declare(guarded=True)
TypeAdapter(Deal)  # the first schema costs the most, and each fork would pay for it
gc.freeze()


class Brief(NamedTuple):
    url: str
    port: int
    log: Path
    orders: list[Order]
    successor: bool  # it only makes sure that they are begun: taking over is left to the runtime
    freezes: Order | None
    plain: bool
    guarded: bool
    deals: list[Deal]
    errands: list[Errand]
    jobs: list[Job]
    release: Release = Release.OLD


def main(brief: Brief, rig: Connection) -> None:
    """Tells the rig pairs of a subject and a word. Freezes whenever the rig says anything."""
    set_up(brief.url, brief.log)
    asyncio.run(_Worker(brief, rig).run())


def set_up(url: str, log: Path) -> None:
    os.environ["ONCEWARD_DATABASE_URL"] = url
    logging.basicConfig(filename=log, format="%(created).3f %(process)d %(message)s")


async def enter(app: ow.App, stack: contextlib.AsyncExitStack) -> None:
    """Starts the app as soon as its database is there."""
    while True:
        with contextlib.suppress(ow.Unavailable):
            await stack.enter_async_context(app)
            return
        await asyncio.sleep(0.1)


def obey(rig: Connection) -> None:
    try:
        rig.recv()
    except (EOFError, OSError):
        os._exit(1)
    # From the loop that runs the tools, so never between a lease check and its tool's first
    # line. That freeze breaks a contract, and is made on purpose below.
    os.kill(os.getpid(), signal.SIGSTOP)


def send_after_freeze(request: Request, provider: Client, rig: Connection) -> Answer:
    rig.send(("freezing", request.tool))
    os.kill(os.getpid(), signal.SIGSTOP)
    # It blocks, or the timeout that has long passed would cancel it before it went out.
    try:
        answer = provider.send(request, terms.TIMEOUT)
    except NoReply:
        answer = Answer("no reply")
    rig.send(("late reply", answer.status))
    return answer


class _Worker:
    def __init__(self, brief: Brief, rig: Connection) -> None:
        self._brief, self._rig = brief, rig
        self._freezes = brief.freezes
        declared = _guarded if brief.guarded else _declare(False)
        self._app, self._shop, self._market, self._office = declared
        self._office.url, self._office.journal = brief.url, Journal(brief.log.parent)
        _supplier.provider, _supplier.detour = Client(brief.port), self._send_after_freeze
        marks = Marks(brief.log.parent)
        self._depot = Depot(self._app, _supplier, brief.jobs, brief.release, marks, self._die)

    async def run(self) -> None:
        asyncio.get_running_loop().add_reader(self._rig, obey, self._rig)
        async with contextlib.AsyncExitStack() as stack:
            if not self._brief.plain:
                await enter(self._app, stack)
            successor, errands = self._brief.successor, self._brief.errands
            errands = errands if successor else await self._office.lead(errands)
            self._rig.send(("ready", ""))
            orders, deals = self._brief.orders, self._brief.deals
            sends = (self._office.run(errand, successor) for errand in errands)
            jobs = map(self._depot.begin, self._brief.jobs)
            await asyncio.gather(*sends, *map(self._take, orders), *map(self._attend, deals), *jobs)
            await asyncio.Future()

    def _die(self) -> None:
        self._rig.send(("dying", ""))
        os.kill(os.getpid(), signal.SIGKILL)

    async def _take(self, order: Order) -> None:
        if not self._brief.successor:
            await asyncio.sleep(order.at)
        if self._brief.plain:
            self._rig.send((order.id, await plain.book(_supplier.provider, order)))
            return
        workflow = self._shop.workflows[order.workflow]
        call = workflow.start if self._brief.successor else workflow
        while True:
            with contextlib.suppress(ow.Unavailable):
                with contextlib.suppress(ow.Held, ow.Aborted):
                    await call(order.id, order.declined)
                return
            await asyncio.sleep(0.1)

    async def _attend(self, deal: Deal) -> None:
        if not self._brief.successor:
            await asyncio.sleep(deal.at)
        workflow = self._market.workflows[deal.workflow]
        await Agent(self._app, _supplier.provider, workflow, deal).see_through(
            self._brief.successor
        )

    def _send_after_freeze(self, request: Request) -> Answer | None:
        if not self._freezes or request.order != self._freezes.id:
            return None
        self._freezes = None
        return send_after_freeze(request, _supplier.provider, self._rig)
