"""Holds witnesses' marks against the ledger: is anything missing, and can they vouch for the rest?

A witness knows only of the processes that used it. So after the server has changed, it takes the
witness of each process that was at work when the ledger ends, and of the last one to have left.
"""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, NamedTuple

from pydantic_core import to_json

from .sql import SQL
from .witness import Mark

Query = Callable[[bytes, Mapping[str, Any]], Awaitable[list[Any]]]


class Testimony(NamedTuple):
    run: str  # of the server, now
    latest: str | None  # the last run that a worker stamped
    settled: int  # when the last quarantine began, which answers for any loss before it
    lost: bool
    last_at_work: frozenset[str]  # processes, if the run has changed
    vouched: frozenset[str]  # those of them whose witnesses have been heard before
    heard: frozenset[str]  # those whose marks are among these
    sites: frozenset[str]  # of the witnesses of all who worked on the run that has ended

    @property
    def changed(self) -> bool:
        return self.latest not in (None, self.run)

    @property
    def complete(self) -> bool:
        return self.last_at_work <= self.vouched | self.heard


async def hear(query: Query, marks: Sequence[Mark], address: str) -> Testimony:
    """The marks must have been read first, or they could be ahead of what the ledger says."""
    (row,) = await query(SQL["testimony"], {"runs": list({mark.run for mark in marks})})
    run, latest, settled, stamps, last, sites, vouched = row
    news = [mark for mark in marks if mark.stamped > settled]
    ours = [mark for mark in news if mark.run in stamps]
    lost = any(mark.kept > stamps[mark.run] for mark in ours)
    if latest != run:
        # A run that the ledger has never heard of is one that it has lost, or else a copy's. A
        # copy is reached elsewhere, or has run while this ledger went on.
        addresses = {address, *(mark.address for mark in marks if mark.run == latest)}
        for mark in (mark for mark in news if mark.run not in stamps):
            lost |= mark.address in addresses and mark.stamped > stamps.get(latest, 0)
            lost |= any(map(mark.speaks_for, last))
    lost = lost or await lacks(query, [(*r, mark.kept) for mark in ours for r in mark.records])
    heard = (name for name in last if any(mark.speaks_for(name) for mark in marks))
    names = map(frozenset, (last, vouched, heard, sites))
    return Testimony(run, latest, settled, lost, *names)


async def lacks(query: Query, records: Sequence[tuple[str, int, str, int]]) -> bool:
    """Each has a stream, a place, the end of a seal, and a stamp from before it was written."""
    values = {"records": to_json(records).decode()}
    return bool(records and await query(SQL["missing_records"], values))
