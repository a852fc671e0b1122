"""Takes the streams that have changed into the search index.

Any number of these can run, and die: a batch is written whole, and only if no other came between.
"""

import asyncio
import contextlib
import itertools
import logging
import math
import time
from collections.abc import Callable, Sequence

from ..._core.errors import Error
from ..._ledger.postgres import Postgres
from ..._ledger.search import HashKey, IndexEntry
from ..._runtime.worker import Worker
from .reader import Reader, Reading

log = logging.getLogger("onceward")

BATCH = 100
PAUSE = 2.0
REST = 4  # after a batch, the process must be idle for so many times as long as that has taken
LONGEST_REST = 50  # times as long, for a process that is never idle
MOST_VALUES = 1000  # of one effect or workflow
MOST_TERMS = 20_000  # of all the generations of one key


class Indexer:
    def __init__(self, worker: Worker, ledger: Postgres) -> None:
        self._worker = worker
        self._index = ledger.search
        self._reader = Reader(worker, ledger)
        self.done = 0  # streams

    async def keep(self) -> None:
        """With nothing to do, it makes one statement in each pause, and that writes nothing."""
        clock = asyncio.get_running_loop().time
        await asyncio.sleep(PAUSE)
        while not self._worker.dispatcher.stopping:
            began, more = clock(), False
            try:
                more = await self.step()
            except Error as error:
                log.info("%s", error)
            except Exception:
                log.exception("Indexing for search failed, and will be tried again.")
            await _rest(min(clock() - began, PAUSE))  # the rest was an outage
            if not more:
                await asyncio.sleep(PAUSE)

    async def catch_up(
        self, seconds: float = math.inf, progress: Callable[[int], None] = lambda _: None
    ) -> None:
        """Goes on until less than a batch was left, or the time is up."""
        clock = asyncio.get_running_loop().time
        give_up = clock() + seconds
        while clock() < give_up and await self.step():
            progress(self.done)

    async def step(self, also: Sequence[str] = ()) -> bool:
        """Takes in one batch, and `also` these streams. Gives whether more may be left."""
        backlog = await self._index.backlog(BATCH)
        if not (backlog.heads or backlog.rebuilding or also):
            return False
        entries: dict[str, IndexEntry] = {}
        names, tried = list(dict.fromkeys((*backlog.heads, *also))), set[str]()
        while names:
            tried.update(names)
            readings = await self._reader.read(names)
            entries |= {reading.stream: await _entry(reading, backlog.key) for reading in readings}
            names = [name for name in await self._outdated(readings, entries) if name not in tried]
        if not await self._index.write(backlog, list(entries.values())):
            return True
        self.done += len(backlog.heads)
        return backlog.more

    async def _outdated(self, readings: list[Reading], entries: dict[str, IndexEntry]) -> list[str]:
        """The neighbours of streams with a new secret, which their entries may hold."""
        hiding = [r for r in readings if r.neighbours and entries[r.stream].secrets]
        before = await self._index.secrets([r.stream for r in hiding]) if hiding else {}
        grown = (r for r in hiding if entries[r.stream].secrets > before[r.stream])
        return list(dict.fromkeys(name for reading in grown for name in reading.neighbours))


async def _rest(worked: float) -> None:
    """Keeps indexing to a share of the time that the process can spare."""
    owed = REST * worked
    for _ in range(LONGEST_REST // REST):
        began, used = time.monotonic(), time.process_time()
        await asyncio.sleep(REST * worked)
        owed -= max(time.monotonic() - began - (time.process_time() - used), 0)
        if owed < worked:
            return


async def _entry(reading: Reading, key: HashKey) -> IndexEntry:
    if reading.fault:
        return IndexEntry(reading.stream, reading.head, 0, 0, "", "unverified", key.hashes(()))
    terms: dict[str, None] = {}
    cut = False
    for subject in reading.subjects:
        own: dict[str, None] = {}
        async with contextlib.aclosing(subject.terms()) as found:
            async for _, term in found:
                if term not in own and len(own) == MOST_VALUES:
                    cut = True
                    break
                own[term] = None
        terms |= own
    newest = reading.subjects[0].summary
    return IndexEntry(
        reading.stream,
        reading.head,
        newest.started.timestamp(),
        len({value for subject in reading.subjects for value in subject.hidden.values}),
        newest.app,
        "partial" if cut or len(terms) > MOST_TERMS else None,
        key.hashes(itertools.islice(terms, MOST_TERMS)),
    )
