"""Group commit: whatever is written while one commit is under way shares the next."""

import asyncio
import logging
from collections import deque
from collections.abc import Sequence
from typing import Any

import psycopg
from pydantic_core import to_json

from .._core.errors import Misconfigured, Unavailable
from .._core.records.envelope import Envelope
from .._core.records.types import Head, Write
from .connection import RETRY_PAUSE, Line
from .lineage import Lineage
from .seals import Sealer
from .sql import SQL

log = logging.getLogger("onceward")

MOST_WRITES = 512
FEWEST_SPLIT = 16
MOST_BYTES = 8 << 20

_SEAL = 1 + Envelope._fields.index("payload_digest")


class Sealed:
    """A write as `onceward.append` takes it: its share of each of the batch's arrays."""

    __slots__ = ("effect", "envelopes", "heads", "last", "number", "parts", "rows", "size", "wakes")

    def __init__(self, sealer: Sealer, write: Write, number: int) -> None:
        self.number, self.size = str(number), 0
        self.heads: list[Head] = []
        self.last: tuple[str, Head] | None = None  # the stream and the place of its last record
        self.effect: tuple[str, Head] | None = None  # the same, of the last about an effect
        self.parts: list[tuple[Any, ...]] = []
        self.envelopes: list[tuple[Any, ...]] = []
        self.rows: list[tuple[Any, ...]] = []
        self.wakes = [(number, stream) for stream in write.wakes] if write.wakes else ()
        fence = write.epoch if write.fenced else None
        for stream, head, records, row in write.parts:
            if records:
                new = sealer(write, stream, head, records, number)
                self.parts.append((number, stream, *head, new[0][_SEAL], fence, write.footing))
                self.envelopes += new
                for envelope in new:
                    self.size += len(envelope[-1])
                head = Head(head[0] + len(new), new[-1][_SEAL])
                self.last = (stream, head)
                if stream.startswith("effect:"):
                    self.effect = self.last
            self.rows.append((number, stream, head[0], write.at, *row))
            self.heads.append(head)


def encode(
    writes: Sequence[Sealed], renewal: tuple[int, float, bool] | None = None
) -> dict[str, str]:
    """The values for the `append` statement."""
    batch: dict[str, list[Any]] = {"parts": [], "envelopes": [], "rows": [], "wakes": []}
    parts, envelopes, rows, wakes = batch.values()
    for write in writes:
        parts += write.parts
        envelopes += write.envelopes
        rows += write.rows
        wakes += write.wakes
    return {"batch": to_json({**batch, "renewal": renewal}).decode()}


def verdict(write: Sealed, left_out: dict[str, str]) -> list[Head] | str:
    reason = left_out.get(write.number, "done")
    return write.heads if reason == "done" else reason


_Waiting = tuple[Sealed, "asyncio.Future[list[Head] | str]"]


class Batcher:
    """A write is repeated, byte for byte, until the database has said what became of it."""

    def __init__(self, line: Line, aside: Line, lineage: Lineage) -> None:
        self._lineage = lineage
        self._line = line
        self._aside = aside
        self._queue: deque[_Waiting] = deque()
        self._flushing = False
        self._tasks: set[asyncio.Task[None]] = set()

    def submit(self, write: Sealed) -> "asyncio.Future[list[Head] | str]":
        future: asyncio.Future[list[Head] | str] = asyncio.Future()
        self._queue.append((write, future))
        if not self._flushing:
            self._flushing = True
            self._keep(asyncio.create_task(self._flush()))
        return future

    def _keep(self, task: asyncio.Task[None]) -> None:
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _flush(self) -> None:
        try:
            # With all writers in one batch, this process and the server would take turns to idle.
            most = max(FEWEST_SPLIT, (len(self._queue) + 1) // 2)
            while self._queue:
                batch: list[_Waiting] = []
                size = 0
                while self._queue and len(batch) < min(most, MOST_WRITES) and size < MOST_BYTES:
                    batch.append(self._queue.popleft())
                    size += batch[-1][0].size
                most = MOST_WRITES
                try:
                    await self._commit(self._line, batch)
                except psycopg.Error:
                    for waiting in batch:
                        self._keep(asyncio.create_task(self._alone(waiting)))
        finally:
            self._flushing = False

    async def _alone(self, waiting: _Waiting) -> None:
        """Keeps a write that the server rejects from failing or delaying its neighbours."""
        while True:
            try:
                return await self._commit(self._aside, [waiting])
            except psycopg.Error as error:
                passing = isinstance(error, psycopg.OperationalError)
                if not passing or isinstance(error, psycopg.errors.ProgramLimitExceeded):
                    reason = f"The database rejected a write: {error.diag.message_primary}."
                    if not waiting[1].done():
                        waiting[1].set_exception(Unavailable(reason))
                    return
                log.debug("A write will be tried again: %s", error)
                await asyncio.sleep(RETRY_PAUSE)

    async def _commit(self, line: Line, batch: list[_Waiting]) -> None:
        pause = 0.0
        while True:
            values = encode([write for write, _ in batch], self._lineage.renewal)
            try:
                left_out = (await line.once(SQL["append"], values))[0][0]
                break
            except (Unavailable, Misconfigured):
                await asyncio.sleep(pause)
                pause = RETRY_PAUSE
        for write, _ in batch:
            if write.last and verdict(write, left_out) is write.heads:
                self._lineage.wrote(left_out["footing"], *write.last)
                break
        # Nothing is sent on the strength of this commit before the witness has it.
        for write, _ in batch:
            if write.effect and verdict(write, left_out) is write.heads:
                await self._lineage.witness(left_out["footing"], *write.effect)
                break
        for write, future in batch:
            if not future.done():
                future.set_result(verdict(write, left_out))
