"""Watches a resource for all the workflows that wait for it in this process.

So a waiter costs no reads and no wake-ups, however long the queue. The lookout decides nothing: it
wakes a waiter that has left the queue, or that has a reason to check for itself.
"""

from __future__ import annotations

import asyncio
import itertools
import math
from collections.abc import Iterable

from ..._core.errors import Error
from ..._core.isolation.resource import Resource, workflow_of
from ..._tasks import settle
from ..ports import Caller
from ..stream import Stream
from .deadlocks import Search
from .run import Run

CHECK_EVERY = 1.0
MOST_READ = 50  # waiters' own streams at each check, in turns, to see who has been aborted


class Lookout:
    def __init__(self, run: Run, stream: Stream[Resource]) -> None:
        self._store, self._resources, self._stream = run.store, run.effects.resources, stream
        self._waiters: dict[str, dict[asyncio.Future[None], tuple[Run, Caller]]] = {}  # by party
        self._seen = stream.state.queue
        self._following = self._resources.tasks.spawn(self._follow())
        self._timer: asyncio.TimerHandle | None = None
        self._check_at = math.inf
        self._is_checking = self._is_overdue = False

    @staticmethod
    def of(run: Run, stream: Stream[Resource]) -> Lookout:
        """It lasts for as long as anybody waits."""
        lookout: Lookout = stream.local or Lookout(run, stream)
        stream.local = lookout
        return lookout

    async def wait(
        self, run: Run, caller: Caller, party: str, seconds: float, check_in: float
    ) -> None:
        """Waits at most so many seconds, for a party that is in the queue."""
        loop = asyncio.get_running_loop()
        woken: asyncio.Future[None] = loop.create_future()
        timer = loop.call_later(seconds, settle, woken, None)
        self._look()
        self._waiters.setdefault(party, {})[woken] = run, caller
        self._check_in(check_in)
        try:
            with self._store.wakeups.waiting_here(run.stream.name):
                await woken
        finally:
            timer.cancel()
            del self._waiters[party][woken]
            if not self._waiters[party]:
                del self._waiters[party]
            if not self._waiters:
                self._close()

    def _close(self) -> None:
        self._stream.local = None
        self._following.cancel()
        if self._timer:
            self._timer.cancel()

    def _wake(self, parties: Iterable[str]) -> None:
        for party in parties:
            for woken in self._waiters.get(party, ()):
                settle(woken, None)

    async def _follow(self) -> None:
        while True:
            self._look()
            await self._store.changed(self._stream, 3600.0)

    def _look(self) -> None:
        queue = self._stream.state.queue
        self._wake(self._waiters if self._stream.fault else queue.gone_since(self._seen))
        self._seen = queue

    def _check_in(self, seconds: float) -> None:
        """Has a check begin by then, or else as soon as the one under way is over."""
        loop = asyncio.get_running_loop()
        if (at := loop.time() + seconds) < self._check_at:
            if self._timer:
                self._timer.cancel()
            self._check_at, self._timer = at, loop.call_at(at, self._come_due)

    def _come_due(self) -> None:
        self._check_at, self._is_overdue = math.inf, True
        if not self._is_checking:
            self._is_checking = True
            self._resources.tasks.spawn(self._keep_checking())

    async def _keep_checking(self) -> None:
        try:
            while self._is_overdue and self._waiters:
                self._is_overdue = False
                await self._check()
        except Exception:
            self._wake(self._waiters)  # each meets the error for itself
            raise
        finally:
            self._is_checking = False
        if self._waiters:
            self._check_in(CHECK_EVERY)

    async def _check(self) -> None:
        """A wait for the resource is a wait for its holders, so any cycle leads from them to it."""
        turn = list(itertools.islice(self._waiters, MOST_READ))
        runs = [run for party in turn for run, _ in self._waiters[party].values()]
        for party in turn:
            self._waiters[party] = self._waiters.pop(party)
        await self._store.read([self._stream, *(run.stream for run in runs)])
        await self._resources.tidy(self._stream)
        claims, search = self._stream.state.holders.items(), Search(runs[0])
        holders = (workflow_of(party) for party, claim in claims if not claim.lingers)
        await search.explore(id for id, _ in filter(None, holders))
        for waiters in self._waiters.values():
            for woken, (run, caller) in waiters.items():
                if run.id in search.graph or not _may_wait(run, caller):
                    settle(woken, None)


def _may_wait(run: Run, caller: Caller) -> bool:
    try:
        run.require_open(run.stream.state, caller)
    except Error:
        return False
    return True
