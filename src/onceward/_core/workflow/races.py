"""Notices when two tasks or threads of one run each read a resource, and then write on that.

They share the workflow's claim on it, so its version tells nothing. A re-run replays its reads and
asks for its writes again before anything new, so none of this has to be stored.
"""

import itertools
from collections.abc import Iterable, Iterator


class Races:
    def __init__(self) -> None:
        self._reads: dict[tuple[str, object], int] = {}  # how many requests each has seen
        self._writes: dict[str, dict[str, object]] = {}  # by resource and slot: who made them

    def read(self, resource: str, strand: object, seen: int) -> None:
        self._reads[resource, strand] = seen

    def write(self, resource: str, strand: object, slot: str) -> None:
        if (resource, strand) in self._reads:
            self._writes.setdefault(resource, {})[slot] = strand

    def withdraw(self, resource: str, slot: str) -> None:
        self._writes.get(resource, {}).pop(slot, None)

    def unseen(self, resource: str, strand: object, slots: Iterable[str]) -> Iterator[str]:
        """The writes of other readers that its own read missed. `slots` are all requests so far."""
        if (seen := self._reads.get((resource, strand))) is not None:
            earlier, writes = set(itertools.islice(slots, seen)), self._writes.get(resource, {})
            yield from (s for s, who in writes.items() if who is not strand and s not in earlier)
