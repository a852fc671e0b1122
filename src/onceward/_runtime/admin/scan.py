"""Goes through every stream, a page at a time: to verify it, or to tell its history."""

import asyncio
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from ..._core import history
from ..._core.errors import Unavailable
from ..._core.records.envelope import VAULT_AWAY
from ..._core.records.pruned import FORGOTTEN, PRUNED, archived
from ..._core.records.types import Head, Impossible, Write
from ..._core.safety.erasure import ERASURE
from ..._core.workflow.schedule import SCHEDULE
from ..._core.workflow.state import Workflow
from ..ports import Ledger
from ..store import Store
from ..stream import Stream
from ..worker import Worker

PAGE = 100
STEP = 500  # records of one stream at a time: a lane grows for as long as it is used

# These tell of no effect.
_NO_HISTORY = ("message:", "lane:", "producer:", "series:", f"{SCHEDULE}:", FORGOTTEN, ERASURE)


class Catalogue(Protocol):
    """The ledger's queries that a worker has no need of."""

    def stepwise(self, most: int) -> Ledger: ...

    async def apps_with(self, workflow_id: str) -> list[str]: ...

    async def stream_names(self, after: str, most: int) -> list[str]: ...

    async def indexed(self, streams: Sequence[str]) -> set[str]: ...

    async def faults(self, stream: str, step: int) -> list[str]: ...

    async def places(self, heads: Mapping[str, Head]) -> dict[str, tuple[int, str | None]]: ...


class Page(NamedTuple):
    """What was found in some streams."""

    last: str
    streams: int
    records: int
    faults: list[tuple[str, str]]  # each with its stream
    unindexed: list[str]
    reindexed: int
    heads: dict[str, Head]  # as far as each stream is verified


class Chapter(NamedTuple):
    """Our side of the history of some streams."""

    last: str
    streams: int
    events: list[history.Event]
    faults: list[tuple[str, str]]  # each with its stream, which is left out whole
    pruned: int  # streams whose earlier events are only in an archive


class _Whole(Store):
    """Skips no record, whatever a later one restates."""

    def _start(self, stream: Stream[Any]) -> Head:
        return stream.head


class Scan:
    def __init__(self, worker: Worker, catalogue: Catalogue) -> None:
        self._store = worker.store
        self._tasks = worker.tasks
        self._catalogue = catalogue

    async def verify(self, after: str, reindex: bool) -> Page | None:
        """Checks the next streams by name that the log or the index knows; None past the last."""
        names = await self._catalogue.stream_names(after, PAGE)
        if not names:
            return None
        streams = await self._read_in_steps(names)
        faults = await faults_in(self._catalogue, streams)
        require_vault([*(stream.fault for stream in streams), *(fault for _, fault in faults)])
        indexed = await self._catalogue.indexed(names)
        sound = [s for s in streams if reindex and s.head.log_id and not s.fault]
        await self._reindex(sound)
        return Page(
            names[-1],
            len(streams),
            sum(stream.head.log_id - archived(stream.state) for stream in streams),
            faults + _strays(names, streams),
            [name for name in names if name not in indexed],
            len(sound),
            {stream.name: stream.head for stream in streams},
        )

    async def _read_in_steps(self, names: list[str]) -> list[Stream[Any]]:
        """Into a store of its own, where nothing is taken as verified yet."""
        store = _Whole(self._catalogue.stepwise(STEP), self._store.lease, self._tasks)
        unfinished = streams = [store.named(name) for name in names]
        while before := {stream: stream.head.log_id for stream in unfinished}:
            await store.read(before)
            unfinished = [s for s, at in before.items() if not s.fault and s.head[0] - at >= STEP]
        return streams

    async def losses(self, heads: Mapping[str, Head]) -> list[tuple[str, str]]:
        """The streams that no longer hold these heads of a checkpoint, each with its fault.

        A seal covers all before it, so in a chain that verifies, one equal seal vouches for all.
        """
        places = await self._catalogue.places(heads)
        found = ((name, _loss(name, head, *places[name])) for name, head in heads.items())
        return [(name, fault) for name, fault in found if fault]

    async def now(self) -> float:
        """A time that no record written so far is later than."""
        await self._store.lease.held()
        return self._store.lease.now().latest

    async def history(
        self, after: str, app: str | None = None, until: float = math.inf
    ) -> Chapter | None:
        """The events of the next streams by name; None past the last.

        While work goes on, pass one `until` for all pages. Otherwise a workflow that is read late
        may have ended on outcomes that its effects, read earlier, did not have yet.
        """
        names = await self._catalogue.stream_names(after, PAGE)
        if not names:
            return None
        last, names = names[-1], [name for name in names if not name.startswith(_NO_HISTORY)]
        tails = await self._store.ledger.read(dict.fromkeys(names, Head()))
        require_vault(tail.fault for tail in tails.values())
        events: list[history.Event] = []
        streams, pruned, faults = 0, 0, []
        for name in names:
            facts, _, fault = tails[name]
            if app and facts and facts[0].record.body.get("app", app) != app:
                continue
            if fault:
                # The part that verifies could show an anomaly that the rest would clear.
                faults.append((name, fault))
                continue
            try:
                events += list(history.events(name, facts, until))
                streams += 1
                pruned += bool(facts) and facts[0].record.kind == PRUNED
            except Impossible as error:
                faults.append((name, f"{name} holds {error}"))
        return Chapter(last, streams, events, faults, pruned)

    async def _reindex(self, streams: list[Stream[Any]]) -> None:
        await asyncio.gather(*map(self._store.reindex, streams))
        # That a suspended workflow has been woken is written in the index alone. Its effect is
        # read after the row is in place, so an outcome is either seen here or wakes it itself.
        waiting = [
            (stream, id, self._store.key(id))
            for stream in streams
            if isinstance(stream.state, Workflow) and (id := stream.state.waits_for)
        ]
        await self._store.read(key for _, _, key in waiting)
        found = ((s, effect) for s, id, key in waiting if (effect := key.state.find(id)))
        wakes = [s.name for s, e in found if e.at_rest or (s.state.queued and not e.queued)]
        wakes += [s.name for s in streams if isinstance(s.state, Workflow) and s.state.waiting]
        if wakes:
            lease = self._store.lease
            write = Write([], wakes, lease.now().earliest, lease.epoch, fenced=False)
            await self._store.ledger.append(write)


async def faults_in(catalogue: Catalogue, streams: Iterable[Stream[Any]]) -> list[tuple[str, str]]:
    found = []
    for stream in streams:
        if first := stream.fault:
            # Records can all be well sealed, and still not add up.
            faults = await catalogue.faults(stream.name, STEP) or [first]
            found += [(stream.name, fault) for fault in faults]
    return found


def require_vault(faults: Iterable[str | None]) -> None:
    """Going on without it would only list every stream there is."""
    for fault in faults:
        if fault and fault.startswith(VAULT_AWAY):
            raise Unavailable(
                f"Stopped, as {fault}. That says nothing against the records. Run this again once "
                "the vault is back."
            )


def _loss(name: str, head: Head, last: int, seal: str | None) -> str | None:
    if seal == head.seal:
        return None
    if not last:
        return f"{name} is gone, and at the checkpoint it reached record {head.log_id}"
    if last < head.log_id:
        return f"{name} ends at record {last}, and at the checkpoint it reached {head.log_id}"
    return f"record {head.log_id} of {name} is not the one that the checkpoint saw"


def _strays(names: list[str], streams: list[Stream[Any]]) -> list[tuple[str, str]]:
    """Names that no worker would ever read, and rows that stand for no record at all."""
    return [
        (name, f"{name} is no stream of this ledger")
        for name, stream in zip(names, streams, strict=True)
        if stream.name != name or not (stream.head.log_id or stream.fault)
    ]
