"""A private copy of the streams that one replay touches. What is appended stays in memory."""

from collections.abc import Mapping
from typing import Any

from ..._core.records.restated import LATEST
from ..._core.records.types import Fact, Head, Tail, Write
from ..store import Store


class ScratchLedger:
    """Each stream stays as it was first read, whatever live workers add to it.

    Any other operation is that of the ledger under `store`, which must be read-only.
    """

    def __init__(self, store: Store) -> None:
        self.reading = 0
        self._ledger, self._lease = store.ledger, store.lease
        self._tails: dict[str, Tail] = {}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ledger, name)

    async def read(self, heads: Mapping[str, Head]) -> dict[str, Tail]:
        """Gives whole streams, of which a store takes only what is new to it."""
        if unread := {name: LATEST for name in heads if name not in self._tails}:
            self.reading += 1
            try:
                for name, tail in (await self._ledger.read(unread)).items():
                    self._tails.setdefault(name, tail)
            finally:
                self.reading -= 1
        return {name: self._tails[name] for name in heads}

    async def append(self, write: Write) -> list[Head] | str:
        tails = await self.read({part.stream: part.after for part in write.parts})
        if any(tails[part.stream].head != part.after for part in write.parts):
            return "conflict"
        for name, after, records, _ in write.parts:
            facts = [*tails[name].facts, *(Fact(r, write.at, write.epoch) for r in records)]
            self._tails[name] = Tail(facts, Head(after.log_id + len(records)))
        return [self._tails[part.stream].head for part in write.parts]

    async def renew(self, epoch: int | None, seconds: float) -> tuple[int, float, str]:
        return self._lease.epoch, self._lease.now().earliest, ""
