"""Counts and lists from the index, on a connection of their own so that no decision waits."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Sequence

from .._bus.session import BusCommands, BusHost
from .._core.safety.holds import moment
from .._ledger.connection import Line
from .._ledger.overview import Begun, Holds, Overview, Place, Queued, Traffic
from .._runtime.session.commands import command
from .._runtime.worker import Worker

TIMEOUT = 20.0


class Surveys(BusCommands):
    def __init__(self, host: BusHost) -> None:
        super().__init__(host)
        self._turns = asyncio.Semaphore(2)

    @command
    async def begun(
        self, worker: Worker, before: Place | None, app: str | None, state: str | None, most: int
    ) -> tuple[list[Begun], Place | None]:
        async with self._overview() as overview:
            before = before or Place(moment(worker.lease.now().latest))
            return await overview.begun(before, app, state, most)

    @command
    async def figures(
        self, worker: Worker, period: int, ages: Sequence[float]
    ) -> tuple[Traffic, list[Holds], list[Queued]]:
        async with self._overview() as overview:
            now, payloads = worker.lease.now().latest, self._ledger.payloads
            traffic = await overview.traffic(now, period, payloads)
            return traffic, await overview.holds(ages), await overview.queued()

    @contextlib.asynccontextmanager
    async def _overview(self) -> AsyncIterator[Overview]:
        line = Line(self._host.url, TIMEOUT)
        async with self._turns:
            try:
                yield Overview(line)
            finally:
                await line.close()
