"""Tells what a prune has taken out of the ledger from what the ledger has lost."""

import contextlib
import sqlite3
from collections.abc import Iterable, Iterator, Mapping

from ..._core.records.pruned import FORGOTTEN, PRUNED, marks_in, passed, trace
from ..._core.records.types import Fact, Head
from ..._runtime.admin.scan import PAGE, Scan, require_vault
from . import reading
from .reading import Host


def since(host: Host, pages: Iterable[Mapping[str, Head]]) -> Iterator[tuple[str, str]]:
    """The streams of a checkpoint whose chain never went through its head, each with its fault."""
    with contextlib.closing(_Traces(host)) as traces:
        for heads in pages:
            missing = host.wait(lambda worker: Scan(worker, host.ledger).losses(heads))  # noqa: B023
            for start in range(0, len(missing), PAGE):
                faults = dict(missing[start : start + PAGE])
                for name, first in _firsts(host, faults).items():
                    kept = first and first.record.kind == PRUNED and marks_in(first.record.body)
                    if not (passed(kept or "", heads[name]) or traces.cover(name, heads[name])):
                        yield name, faults[name]


def _firsts(host: Host, names: Iterable[str]) -> dict[str, Fact | None]:
    """The earliest record that each stream has, if it verifies."""
    tails = host.wait(lambda _: host.ledger.stepwise(1).read(dict.fromkeys(names, Head())))
    require_vault(tail.fault for tail in tails.values())
    return {name: next(iter(tail.facts), None) for name, tail in tails.items()}


class _Traces:
    """What the ledger has on record of forgotten streams. It is read when it is first needed."""

    def __init__(self, host: Host) -> None:
        self._host = host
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
        for names in reading.names(self._host, FORGOTTEN):
            for fact in filter(None, _firsts(self._host, names).values()):
                listed = fact.record.body["streams"].items()
                self._db.executemany("INSERT INTO traces VALUES (?, ?)", listed)
        self._loaded = True
