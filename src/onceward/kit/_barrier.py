"""The barrier: its database, its limits, and the sweep that expires and prunes."""

import asyncio
import contextlib
import contextvars
import logging
import time
from collections.abc import Callable, Coroutine
from functools import partial
from typing import Any, Protocol, Self, TypeVar

import anyio
import psycopg

from .._app.declare.tool_types import Duration
from .._app.execute.calling import Script
from .._core.backoff import Backoff
from .._core.effect.contract import seconds
from .._core.errors import Invalid, Misconfigured, NotSent, Unavailable
from .._core.records.identity import checked_name, shorten
from .._ledger.connection import options
from . import _answers as answers
from . import _schema
from ._answers import Answer
from ._contract import Terms
from ._operations import Call, Change, Operation
from ._sessions import Contended, Failed, Session, Sessions, Unconfirmed
from ._table import Place
from ._workflows import LOOK_AGAIN, Served

log = logging.getLogger("onceward")

T = TypeVar("T")
Work = Callable[[Session], Script[Answer]]

BACKOFF = Backoff(0.01, 0.25)  # of a repeat that waits for its first call
SWEEP_EVERY = 1.0
SPARE = 2  # connections for status and void, which must not queue behind handlers
_OPEN_BATCH, _PRUNE_BATCH = 50, 1000


class _Front(Protocol):
    """A protocol over which it is served."""

    operations: dict[str, Operation]

    def contracts(self) -> object: ...


class Barrier:
    """Lets each key take effect once, in the PostgreSQL database that your handlers write to.

    `name` scopes its keys. A reply is kept for `dedupes_for`. At most `connections` handlers run at
    once, each for up to `timeout`. A repeat waits for up to `wait` while the first call runs.

    A handler runs to its end even if its caller leaves. At `timeout` an async one is cancelled, and
    a plain one loses its transaction and its key. The settings, role and row factory of `tx` are
    reset after each handler, and after a `ROLLBACK` it is read-only.

    The published contract has a caller wait `timeout` plus ten seconds for a status. After that the
    call shows as a hold, which ends by itself once the server and its database are back.
    """

    def __init__(
        self,
        name: str,
        database_url: str,
        *,
        dedupes_for: Duration = 7 * 86400,
        timeout: Duration = 20,
        wait: Duration = 3,
        connections: int = 10,
    ) -> None:
        self.name = checked_name("a barrier", name)
        if not (isinstance(database_url, str) and database_url):
            raise Invalid("A barrier needs the URL of the database that its handlers write to.")
        options(database_url)
        self._url = database_url
        self._wait = seconds("wait", wait)
        limit, retention = seconds("timeout", timeout), seconds("dedupes_for", dedupes_for)
        if not (0.001 <= limit <= 86400 and retention):
            raise Invalid(
                "timeout must lie between a millisecond and a day, and dedupes_for above 0."
            )
        if type(connections) is not int or not 0 < connections <= 1000:
            raise Invalid("connections must be a whole number from 1 to 1,000.")
        # A caller waits out a handler whose process froze, and then a restart.
        self._terms = Terms(retention, limit + self._wait + 2, limit + 10)
        self._sessions = {
            kind: Sessions(self._url, kind, limit, retention) for kind in (True, False)
        }
        self._connections = connections
        self._fronts: dict[str, _Front] = {}
        self._ending: dict[Place, asyncio.Task[None]] = {}
        self._migrated = False
        self._entries = 0
        self._loop: asyncio.AbstractEventLoop | None = None

    def migrate(self, *, grant_to: str | None = None) -> None:
        """Makes or upgrades the table, which also happens at start-up if the role may do so."""
        _schema.migrate(self._url, grant_to)
        self._migrated = True

    async def sweep(self) -> None:
        """Releases expired reservations and prunes old replies, as a server does every second.

        A cancel that fails is logged, and tried again every ten seconds. The row of a workflow with
        residue stays whole, since a retry can still change its outcome.
        """
        await self._ready()
        served = {
            f"{protocol} {name}": operation
            for protocol, front in self._fronts.items()
            for name, operation in front.operations.items()
        }
        transact = self._sessions[True].transact
        while places := await transact(
            lambda session: session.take_open(self.name, list(served), _OPEN_BATCH, LOOK_AGAIN)
        ):
            for place in places:
                if place not in self._ending:
                    work = self._look_after(served[f"{place.protocol} {place.tool}"], place)
                    self._ending[place] = task = asyncio.create_task(work)
                    task.add_done_callback(partial(self._ending.pop, place))
                    # A plain cancel that hangs cannot be stopped, and must not stop the sweep.
                    await asyncio.wait([task], timeout=self._terms.timeout)
            if len(places) < _OPEN_BATCH:
                break
        while await transact(lambda s: s.prune(self.name, _PRUNE_BATCH)) == _PRUNE_BATCH:
            pass

    async def _look_after(self, operation: Operation, place: Place) -> None:
        try:
            if isinstance(operation, Served):
                await self._sessions[True].transact(partial(operation.status, place=place))
            elif isinstance(operation, Change) and (cancel := operation.sequels.get("cancel")):
                await self._sessions[cancel.is_async].transact(
                    partial(operation.expire, place=place)
                )
        except Exception as error:
            why = error.__cause__ or error
            log.error("Ending %s %r failed, and will be tried again.", *place[3:], exc_info=why)

    async def __aenter__(self) -> Self:
        """Checks the declarations and the database, and sweeps until it is left."""
        for front in self._fronts.values():
            front.contracts()
        with contextlib.suppress(Unavailable):  # the sweep says so, and calls are told to retry
            await self._ready()
        self._wake()
        self._entries += 1
        return self

    async def __aexit__(self, *_: object) -> None:
        self._entries -= 1
        if not self._entries and self._loop is asyncio.get_running_loop():
            self._loop = None
            self._sweeper.cancel()
            with anyio.CancelScope(shield=True):
                tasks = [self._sweeper, *self._calls, *self._ending.values()]
                await asyncio.wait(tasks, timeout=self._terms.timeout)
            for sessions in self._sessions.values():
                sessions.close()

    def _wake(self) -> None:
        """Also at the first call, since a mounted ASGI app is never told of its start."""
        if (loop := asyncio.get_running_loop()) is not self._loop:
            self._loop = loop
            self._slots = asyncio.Semaphore(self._connections)
            self._spare = asyncio.Semaphore(SPARE)
            self._calls: set[asyncio.Task[Any]] = set()
            self._sweeper = loop.create_task(self._keep(), context=contextvars.Context())

    async def _keep(self) -> None:
        failing = False
        while True:
            try:
                await self.sweep()
                failing = False
            except Exception as error:
                if not failing:
                    log.warning("The barrier %s cannot sweep: %r", self.name, error)
                failing = True
            await asyncio.sleep(SWEEP_EVERY)

    async def _ready(self) -> None:
        if not self._migrated:
            await asyncio.to_thread(self.migrate)

    async def _call(self, operation: Operation, call: Call) -> Answer:
        async def call_and_record() -> Answer:
            kind, work = operation.is_async, partial(operation.run, call=call)
            try:
                return await self._patiently(kind, work, self._slots)
            except Failed as error:
                refusal = operation.refusal(error.__cause__)
            if not operation.keyed or refusal.outcome == "retry":
                return refusal
            record = partial(operation.record, call=call, refusal=refusal)
            return await self._patiently(kind, record, self._slots)

        return await self._to_the_end(call_and_record())

    async def _ask(self, work: Work, waits: bool) -> Answer:
        self._wake()
        return await self._to_the_end(self._patiently(True, work, self._spare, waits))

    async def _to_the_end(self, work: Coroutine[Any, Any, T]) -> T:
        """A caller that leaves does not interrupt its call, whose repeat then finds the result."""
        self._wake()
        self._calls.add(task := asyncio.create_task(work))
        task.add_done_callback(self._calls.discard)
        return await asyncio.shield(task)

    async def _patiently(
        self, is_async: bool, work: Work, slots: asyncio.Semaphore, waits: bool = True
    ) -> Answer:
        """Waits with no connection in hand, so that repeats cannot starve other calls."""
        give_up, tries = time.monotonic() + self._wait * waits, 0
        answer = latest = await self._try(is_async, work, slots)
        while latest.passing and time.monotonic() < give_up:
            await asyncio.sleep(BACKOFF.after(tries := tries + 1))
            latest = await self._try(is_async, work, slots)
            # A retry speaks for one try, and an earlier one may have started a workflow.
            if latest.outcome != "retry":
                answer = latest
        return answer

    async def _try(self, is_async: bool, work: Work, slots: asyncio.Semaphore) -> Answer:
        try:
            async with asyncio.timeout(max(self._wait, 1)):
                await slots.acquire()
        except TimeoutError:
            return answers.retry("the server is busy")
        try:
            await self._ready()
            return await self._sessions[is_async].transact(work)
        except Contended:
            return answers.retry("it gave way to another transaction", passing=True)
        except NotSent as error:
            return answers.retry(shorten(str(error)).removesuffix("."))
        except Unconfirmed as error:
            log.warning("A commit was not confirmed: %r", error.__cause__)
            return answers.UNKNOWN
        except (Unavailable, Misconfigured, psycopg.Error) as error:
            log.warning("The barrier %s cannot use its database: %s", self.name, error)
            return answers.retry("the server cannot use its database")
        finally:
            slots.release()
