"""What the ledger's index says of holds and due work, asked at most every few seconds."""

import asyncio
import contextlib
import math
import threading
import time
from concurrent.futures import CancelledError
from typing import NamedTuple

import psycopg

from ..._core.errors import Error
from ..._core.safety.brakes import Brakes
from ..._ledger.connection import Line
from ..._ledger.sql import SQL
from ..._runtime.worker import Worker
from .health import Health

FRESH_FOR = 5.0
TIMEOUT = 5.0


class Figures(NamedTuple):
    holds: list[tuple[str, str, str | None, int, float]]  # app, code, topic, count, oldest's age
    due: list[tuple[str, int, float]]  # app, count, and for how long the first has been due
    queued: list[tuple[str, str, int]]  # app, tool and count
    brakes: Brakes


class Cache:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._figures: Figures | None = None
        self._until = -math.inf

    def get(self, health: Health, worker: Worker) -> Figures | None:
        """None if they cannot be had. Old figures would pass for today's."""
        with self._lock:
            if time.monotonic() > self._until:
                self._figures = None
                asked = asyncio.run_coroutine_threadsafe(_ask(health, worker), health.loop)
                with contextlib.suppress(Error, psycopg.Error, TimeoutError, CancelledError):
                    self._figures = asked.result(TIMEOUT)
                self._until = time.monotonic() + FRESH_FOR
            return self._figures


async def _ask(health: Health, worker: Worker) -> Figures:
    """On a connection of its own, so that counting delays no work."""
    line, values = Line(health.url, TIMEOUT), {"apps": health.apps}
    try:
        holds = await line.once(SQL["hold_figures"], values)
        due = await line.once(SQL["due_figures"], values)
        queued = await line.once(SQL["queued_figures"], values)
        return Figures(holds, due, queued, await worker.watch.brakes())
    finally:
        await line.close()
