"""Tells what a prune has taken out of the ledger from what the ledger has lost."""

import contextlib
import sqlite3
from collections.abc import Iterable, Iterator, Mapping

from ..._bus.session import BusHost
from ..._core.records.identity import stream_called
from ..._core.records.pruned import FORGOTTEN, PRUNED, marks_in, passed, trace
from ..._core.records.types import Head
from ..._runtime.admin.scan import PAGE
from .session import PruneSession


def since(host: BusHost, pages: Iterable[Mapping[str, Head]]) -> Iterator[tuple[str, str]]:
    """The streams of a checkpoint whose chain never went through its head, each with its fault."""
    session = PruneSession(host)
    with contextlib.closing(_Traces(session)) as traces:
        for page in pages:
            noted_as = {stream_called(name): name for name in page}
            heads = {name: page[noted] for name, noted in noted_as.items()}
            missing = session.losses(heads).wait()
            for start in range(0, len(missing), PAGE):
                faults = dict(missing[start : start + PAGE])
                for name, first in session.firsts(faults).wait().items():
                    kept = first and first.record.kind == PRUNED and marks_in(first.record.body)
                    covers = (traces.cover(one, heads[name]) for one in {name, noted_as[name]})
                    if not (passed(kept or "", heads[name]) or any(covers)):
                        yield name, faults[name]


class _Traces:
    """What the ledger has on record of forgotten streams. It is read when it is first needed."""

    def __init__(self, session: PruneSession) -> None:
        self._session = session
        self._db = sqlite3.connect("")
        self._loaded = False

    def close(self) -> None:
        self._db.close()

    def cover(self, stream: str, head: Head) -> bool:
        if not self._loaded:
            self._load()
        rows = self._db.execute("SELECT marks FROM traces WHERE trace = ?", (trace(stream),))
        return any(passed(marks, head) for (marks,) in rows)

    def _load(self) -> None:
        self._db.executescript(
            "CREATE TABLE traces (trace, marks); CREATE INDEX i ON traces (trace)"
        )
        for names in self._session.names(FORGOTTEN):
            for fact in filter(None, self._session.firsts(names).wait().values()):
                listed = fact.record.body["streams"].items()
                self._db.executemany("INSERT INTO traces VALUES (?, ?)", listed)
        self._loaded = True
