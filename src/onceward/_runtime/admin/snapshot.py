"""A store for those who only look, and so must leave no mark on the ledger."""

from collections.abc import Iterable
from typing import Any

from ..ports import Ledger
from ..store import Store, Untrusted
from ..stream import Stream
from ..worker import Worker

READ_AT_ONCE = 500  # streams: the loop does nothing else while it verifies them


class Snapshot(Store):
    """Reads each stream once. One that does not verify is noted, where a worker would hold it."""

    def __init__(self, worker: Worker, ledger: Ledger) -> None:
        super().__init__(ledger, worker.lease, worker.tasks)
        self.faults: list[str] = []
        self._read: set[Stream[Any]] = set()

    async def read(self, streams: Iterable[Stream[Any]]) -> None:
        new = [stream for stream in streams if stream not in self._read]
        self._read.update(new)
        for start in range(0, len(new), READ_AT_ONCE):
            await super().read(new[start : start + READ_AT_ONCE])

    async def distrust(self, stream: Stream[Any], fault: str) -> Untrusted:
        self.faults.append(fault)
        return Untrusted(stream, fault)
