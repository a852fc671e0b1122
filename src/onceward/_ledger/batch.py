"""Group commit: whatever is written while one commit is under way shares the next."""

import asyncio
import logging
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import psycopg
from pydantic_core import to_json

from .._core.envelope import Envelope
from .._core.errors import Misconfigured, Unavailable
from .._core.records import Head, Write
from .connection import RETRY_PAUSE, Line
from .lineage import Lineage
from .seals import Sealer
from .sql import SQL

log = logging.getLogger("onceward")

MOST_WRITES = 512
FEWEST_SPLIT = 16
MOST_BYTES = 8 << 20

_SEAL = 1 + Envelope._fields.index("payload_digest")
_BATCH = b'{"parts":[%s],"envelopes":[%s],"rows":[%s],"wakes":[%s]}'


class Sealed(NamedTuple):
    """A write as `onceward.append` takes it: its share of each of the batch's JSON arrays."""

    parts: bytes
    envelopes: bytes
    rows: bytes
    wakes: bytes
    heads: list[Head]
    number: int
    last: tuple[str, Head] | None  # the stream and the place of its last record


def seal(sealer: Sealer, write: Write, number: int) -> Sealed:
    parts, rows, heads = [], [], []
    envelopes: list[tuple[Any, ...]] = []
    fence, last = write.epoch if write.fenced else None, None
    for stream, head, records, row in write.parts:
        if records:
            new = sealer(write, stream, head, records, number)
            parts.append((number, stream, *head, new[0][_SEAL], fence, write.footing))
            envelopes += new
            head = Head(head[0] + len(new), new[-1][_SEAL])
            last = (stream, head)
        rows.append((number, stream, head[0], write.at, *row))
        heads.append(head)
    wakes = to_json([(number, stream) for stream in write.wakes])[1:-1] if write.wakes else b""
    arrays = to_json(parts)[1:-1], to_json(envelopes)[1:-1], to_json(rows)[1:-1], wakes
    return Sealed(*arrays, heads, number, last)


def encode(writes: Sequence[Sealed]) -> dict[str, str]:
    """The values for the `append` statement."""
    columns = list(zip(*writes, strict=True))[:4]
    arrays = (b",".join(filter(None, column)) for column in columns)
    return {"batch": (_BATCH % tuple(arrays)).decode()}


def verdict(write: Sealed, left_out: dict[str, str]) -> list[Head] | str:
    reason = left_out.get(str(write.number), "done")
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
                    size += len(batch[-1][0].envelopes)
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
        values = encode([write for write, _ in batch])
        pause = 0.0
        while True:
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
        for write, future in batch:
            if not future.done():
                future.set_result(verdict(write, left_out))
