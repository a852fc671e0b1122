"""Answers a search. The index says where to look, and the sealed records say what is there."""

from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterable, Sequence
from dataclasses import replace

from ..._bus.session import BusCommands
from ..._core.errors import Invalid
from ..._core.records.identity import LONGEST_ID, effect_stream, shorten, workflow_stream
from ..._ledger.search import MOST_COUNTED
from ..._runtime.session.commands import command
from ..._runtime.worker import Worker
from . import terms
from .found import Found, Match
from .indexer import Indexer
from .reader import Reader, Reading

PATIENCE = 2.0  # for catching up with the index
MOST_MATCHES = 10_000
MOST_READ = 100  # of the streams that the index lacks, and as many of those that did not verify
MOST_LARGE = 5  # streams that it has only a part of, which take long to read
MOST_PLACES = 5


class Finder(BusCommands):
    @command
    def newest(
        self, worker: Worker, app: str | None, state: str | None, most: int
    ) -> Awaitable[list[tuple[str, str, str, float, str]]]:
        return self._ledger.listing(app, state, most)

    @command
    def summaries(
        self, worker: Worker, listed: Sequence[tuple[str, str]]
    ) -> Awaitable[list[Match | None]]:
        return Reader(worker, self._ledger).summaries(listed)

    @command
    async def index(self, worker: Worker, anew: bool, progress: Callable[[int], None]) -> None:
        if anew:
            await self._ledger.search.begin_rebuild()
        await Indexer(worker, self._ledger).catch_up(progress=progress)

    @command
    async def find(
        self,
        worker: Worker,
        value: str | int,
        app: str | None,
        limit: int,
        admits: Callable[[Match], bool] = lambda _: True,
    ) -> Found:
        """Catches up for a while, reads what the index still lacks, and counts any rest."""
        if isinstance(value, bool) or not isinstance(value, str | int):
            raise Invalid(f"Give the value to find as text, not as {shorten(repr(value), 60)}.")
        if not (isinstance(limit, int) and 0 < limit <= MOST_MATCHES):
            raise Invalid(f"The limit must be a whole number from 1 to {MOST_MATCHES:,}.")
        sought, ids = terms.sought(str(value)), terms.effect_ids(str(value))
        indexer, reader = Indexer(worker, self._ledger), Reader(worker, self._ledger)
        await indexer.catch_up(PATIENCE)

        id = shorten(str(value).strip(), LONGEST_ID)
        named = [workflow_stream(owner, id) for owner in await self._ledger.apps_with(id)]
        named += map(effect_stream, ids)

        matches: list[Match] = []
        faulty: dict[str, bool] = {}  # each stream that has been read
        most = limit + 1
        while True:
            look = await self._ledger.search.look(sought, app, most)
            lacking = (*look.backlog[:MOST_READ], *look.unverified[:MOST_READ])
            names = (*named, *look.hits, *lacking, *look.partial[:MOST_LARGE])
            new = [name for name in dict.fromkeys(names) if name not in faulty]
            readings = await reader.read(new)
            faulty |= dict.fromkeys(new, False) | {r.stream: True for r in readings if r.fault}
            found = _matches(readings, sought, ids)
            matches += [m async for m in found if app in (None, m.app) and admits(m)]
            if len(matches) > limit or len(look.hits) < most:
                break
            most *= 2  # some hits were out of date

        if mended := [name for name in look.unverified if faulty.get(name) is False]:
            await indexer.step(mended)
        matches.sort(key=lambda match: ("id" in match.matched, match.started), reverse=True)
        return Found(
            tuple(matches[:limit]),
            len(matches) > limit,
            _unread(look.backlog, faulty),
            min(_unread(look.unverified, faulty) + sum(faulty.values()), MOST_COUNTED),
            _unread(look.partial, faulty),
        )


def _unread(names: list[str], read: Collection[str]) -> int:
    return len(names) if len(names) == MOST_COUNTED else len(set(names).difference(read))


async def _matches(
    readings: Iterable[Reading], sought: Collection[str], ids: Collection[str]
) -> AsyncIterator[Match]:
    for subject in (subject for reading in readings for subject in reading.subjects):
        places = ["id"] if subject.summary.id in ids else []
        places += [place async for place, term in subject.terms() if term in sought]
        if places:
            yield replace(subject.summary, matched=tuple(dict.fromkeys(places))[:MOST_PLACES])


def caveats(found: Found) -> list[str]:
    """In words, what was not searched."""
    told = {
        "not indexed yet. Workers catch up, and so does `onceward find --wait`": (found.unsearched),
        "with a record that does not verify. `onceward verify` names it": found.unverified,
        "beyond the values that the index takes of each": found.partial,
    }
    return [
        f"Not searched: {number:,}{' or more' if number == MOST_COUNTED else ''} "
        f"{'workflow or key' if number == 1 else 'workflows or keys'} {why}."
        for why, number in told.items()
        if number
    ]
