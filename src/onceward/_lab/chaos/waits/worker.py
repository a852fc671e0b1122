"""A worker process, which also begins workflows and sends them their signals.

It tries each of those until it has an answer, a signal always under the same key. A successor goes
on from the last acknowledgement, since to repeat what came before would make up for a loss.
"""

import asyncio
import contextlib
import functools
from collections.abc import Awaitable, Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

import psycopg

import onceward as ow

from .. import worker
from ..bus.journal import ACKNOWLEDGED, Journal
from ..bus.office import in_time
from ..client import Client
from ..provider import Answer, Request
from ..supplier import Supplier
from . import plan
from .plan import SIGNALS, VOID, Case, Kind
from .program import ASKED, REFUSED, SIGNAL, Program

LOG = "workers.log"
PAUSE = 0.1


class Brief(NamedTuple):
    port: int
    folder: Path
    cases: list[Case]
    origin: float
    url: str = ""
    place: int = 0
    successor: bool = False


def main(brief: Brief, rig: Connection) -> None:
    worker.set_up(brief.url, brief.folder / LOG)
    asyncio.run(_Worker(brief, rig).run())


class _Worker:
    def __init__(self, brief: Brief, rig: Connection) -> None:
        self._brief, self._rig = brief, rig
        self._journal, self._provider = Journal(brief.folder), Client(brief.port)
        self._done = self._journal.acknowledged() if brief.successor else set()
        self._freezers = {case.id for case in brief.cases if case.freezes}
        self._abandoned: list[asyncio.Task[None]] = []
        supplier = Supplier()
        supplier.provider, supplier.detour = self._provider, self._send_after_freeze
        self._program = Program(supplier, brief.cases, brief.origin, self._journal)
        self._app = self._program.app

    async def run(self) -> None:
        asyncio.get_running_loop().add_reader(self._rig, worker.obey, self._rig)
        async with contextlib.AsyncExitStack() as stack:
            await worker.enter(self._app, stack)
            self._rig.send(("ready", ""))
            ours = (case for case in self._brief.cases if self._brief.place in case.callers)
            await asyncio.gather(*map(self._see_to, ours))
            await asyncio.Future()

    async def _see_to(self, case: Case) -> None:
        await asyncio.sleep(0 if self._brief.successor else case.at)
        early = SIGNALS[:-1] if case.kind is Kind.EARLY else ()
        for number in early:
            await self._signal(case, number)
        await self._insist(case.id, functools.partial(self._begin, case))
        if case.kind is Kind.RELAYED or case.kind not in plan.LISTENING:
            return
        if case.kind is Kind.IN_TRANSACTION:
            await self._signal(case, VOID)
        for number in SIGNALS[len(early) :]:
            await asyncio.sleep(0 if case.item(number) in self._done else case.pause)
            await self._signal(case, number)
            for taken in SIGNALS[:number] if case.kind is Kind.REPEATED else ():
                await self._signal(case, taken)

    async def _begin(self, case: Case) -> None:
        workflow = self._program.workflows[case.kind]
        if case.kind in (Kind.LATER, Kind.ABORTED_UNSTARTED):
            await workflow.start_after(case.seconds, case.id)
        elif case.kind is Kind.PLAIN:
            await asyncio.to_thread(workflow.start, case.id)
        elif case.called and not self._brief.successor:
            with contextlib.suppress(ow.Held, ow.Aborted):
                await workflow(case.id)
        else:
            await workflow.start(case.id)
        if case.kind is Kind.RELAYED:
            await self._program.relay.start(case.id)

    async def _signal(self, case: Case, number: int) -> None:
        send = functools.partial(self._app.signal, case.workflow_id, SIGNAL, number, key=number)

        async def transact() -> None:
            async with await psycopg.AsyncConnection.connect(self._brief.url) as tx:
                await send(tx=tx)
                await asyncio.sleep(PAUSE)
                await (tx.rollback() if number == VOID else tx.commit())

        if case.kind is Kind.IN_TRANSACTION:
            await self._insist(case.item(number), lambda: in_time(transact(), self._abandoned))
        else:
            await self._insist(case.item(number), send)

    async def _insist(self, name: str, ask: Callable[[], Awaitable[None]]) -> None:
        while name not in self._done:
            self._journal.note(ASKED, name)
            try:
                await ask()
            except (ow.Unavailable, psycopg.Error, TimeoutError):
                await asyncio.sleep(PAUSE)
            except ow.Conflict as refusal:
                return self._journal.note(REFUSED, name, str(refusal))
            else:
                return self._journal.note(ACKNOWLEDGED, name)

    def _send_after_freeze(self, request: Request) -> Answer | None:
        if plan.owner(request.order) not in self._freezers:
            return None
        try:
            (self._brief.folder / "frozen").touch(exist_ok=False)
        except FileExistsError:
            return None
        return worker.send_after_freeze(request, self._provider, self._rig)
