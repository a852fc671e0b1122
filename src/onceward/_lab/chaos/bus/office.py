"""A program under test: it sends a cycle's messages and handles them, on the public API alone."""

import asyncio
import contextlib
import time
import uuid
from collections.abc import Coroutine
from typing import Any

import psycopg

import onceward as ow

from .journal import ACKNOWLEDGED, BEGUN, ENDED, Journal
from .plan import DESTINATION, FAILS, FORWARDS, LINGERS, STARTS, WORKFLOW, Errand, Item, Kind

# It has no unique key, so what is applied twice shows twice.
TABLE = "CREATE TABLE entries (n serial, what text, name text, attempt text)"
SENT, APPLIED = "sent", "applied"

TIMEOUT = 2.5
LONGEST_LINGER = 2.0
HEAD_START = 0.4
PAUSE = 0.05

_ENTER = "INSERT INTO entries (what, name, attempt) VALUES (%s, %s, %s)"


async def in_time(work: Coroutine[Any, Any, None], abandoned: list[asyncio.Task[None]]) -> None:
    """Not `wait_for`: on a silent link, cancelling a statement waits as long as it would."""
    task = asyncio.create_task(work)
    await asyncio.wait([task], timeout=TIMEOUT)
    if task.cancel():
        abandoned.append(task)
        raise TimeoutError
    task.result()


class Office:
    """One that is not `guarded` asks for no order, and keeps its SQL and its messages apart."""

    url: str
    journal: Journal

    def __init__(self, app: ow.App, guarded: bool) -> None:
        self._app, self._guarded = app, guarded
        self._failed: set[str] = set()
        self._tasks: list[asyncio.Task[None]] = []  # that nothing waits for
        self._lingering = asyncio.Event()
        app.inbox(DESTINATION, concurrency=3, tries=100, timeout=TIMEOUT)(self._handle)

        async def announce(id: str, payloads: list[dict[str, Any]]) -> None:
            for payload in payloads:
                await app.send(DESTINATION, payload, ordered=guarded and bool(payload["line"]))
            if payloads[0]["kind"] == Kind.ABORTED:
                raise RuntimeError("This workflow is meant to abort.")

        self._announce = app.workflow(key="id", name=WORKFLOW)(announce)

    async def _handle(self, message: ow.Message, tx: Any) -> None:
        """What it sends and starts has a new key each time, so a try that leaks shows."""
        payload, attempt = dict(message.payload), uuid.uuid4().hex
        entry = [APPLIED, payload["name"], payload.pop("attempt", "")]
        item = Item(**payload)
        self.journal.note(BEGUN, item.name, attempt)
        try:
            fails = FAILS in item.does and item.name not in self._failed
            if self._guarded:
                await tx.execute(_ENTER, entry)
            elif not (fails and item.line):
                async with await psycopg.AsyncConnection.connect(self.url) as other:
                    await other.execute(_ENTER, entry)
            if FORWARDS in item.does:
                await self._app.send(DESTINATION, item.sequel(FORWARDS)._asdict())
            if STARTS in item.does:
                await self._announce.start(attempt, [item.sequel(STARTS)._asdict()])
            until = time.monotonic() + (LONGEST_LINGER if LINGERS in item.does else 0)
            while time.monotonic() < until and not self.journal.struck.exists():
                self._lingering.set()
                await asyncio.sleep(PAUSE)
            if fails:
                self._failed.add(item.name)
                raise RuntimeError("This handler is meant to fail once in each process.")
        finally:
            self.journal.note(ENDED, item.name, attempt)

    async def lead(self, errands: list[Errand]) -> list[Errand]:
        """Gets a handler in flight before the first fault can come. Gives the other errands."""
        slow = [errand for errand in errands if LINGERS in errand.items[0].does]
        self._tasks += (asyncio.create_task(self.run(errand, True)) for errand in slow)
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._lingering.wait(), HEAD_START if slow else 0)
        return [errand for errand in errands if errand not in slow]

    async def run(self, errand: Errand, successor: bool) -> None:
        """A successor does not repeat what was acknowledged, as that would make up for a loss."""
        done = self.journal.acknowledged() if successor else set()
        await asyncio.sleep(0 if successor else errand.at)
        for item in errand.items:
            while item.name not in done:
                with contextlib.suppress(ow.Unavailable, psycopg.Error, TimeoutError):
                    await self._send(item, errand)
                    break
                await asyncio.sleep(2 * PAUSE)

    async def _send(self, item: Item, errand: Errand) -> None:
        attempt = ""
        if item.kind in (Kind.IN_TRANSACTION, Kind.ROLLED_BACK):
            await in_time(self._transact(item, attempt := uuid.uuid4().hex), self._tasks)
        elif item.kind in (Kind.STAGED, Kind.ABORTED):
            payloads = [each._asdict() for each in errand.items]
            await self._announce.start(errand.items[0].name, payloads)
        else:
            ordered = self._guarded and bool(item.line)
            await self._app.send(DESTINATION, item._asdict(), key=item.name, ordered=ordered)
        self.journal.note(ACKNOWLEDGED, item.name, attempt)

    async def _transact(self, item: Item, attempt: str) -> None:
        """Each try is a message of its own, which must be applied just if its row is there."""
        payload = item._asdict() | {"attempt": attempt}
        async with await psycopg.AsyncConnection.connect(self.url) as tx:
            await tx.execute(_ENTER, [SENT, item.name, attempt])
            await self._app.send(DESTINATION, payload, tx=tx if self._guarded else None)
            await asyncio.sleep(2 * PAUSE)
            await (tx.rollback() if item.kind == Kind.ROLLED_BACK else tx.commit())
