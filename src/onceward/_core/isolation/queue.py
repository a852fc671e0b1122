"""The parties that wait for a resource, in a queue that is replaced for each change."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

BUCKETS = 64


class Place(NamedTuple):
    """The least is served first."""

    rank: float
    serial: int  # of those with one rank, whoever asked first
    party: str
    group: str | None
    began: float


class Queue(Mapping[str, str | None]):
    """Each party with its group, in order.

    The parties are spread over buckets that never change, so the next queue shares all but one of
    them, and a change costs little however many wait.
    """

    __slots__ = ("_buckets", "_firsts", "_length")

    def __init__(self) -> None:
        self._buckets: dict[int, dict[str, Place]] = {}  # none is empty
        self._firsts: dict[int, Place] = {}
        self._length = 0

    def __getitem__(self, party: str) -> str | None:
        if place := self.place(party):
            return place.group
        raise KeyError(party)

    def __contains__(self, party: object) -> bool:
        return party in self._buckets.get(hash(party) % BUCKETS, ())

    def __iter__(self) -> Iterator[str]:
        return (place.party for place in self.places())

    def __len__(self) -> int:
        return self._length

    def place(self, party: str) -> Place | None:
        return self._buckets.get(hash(party) % BUCKETS, {}).get(party)

    def places(self) -> list[Place]:
        return sorted(place for bucket in self._buckets.values() for place in bucket.values())

    def first(self) -> Place | None:
        return min(self._firsts.values(), default=None)

    def gone_since(self, before: "Queue") -> list[str]:
        """The parties of an earlier queue that are not in this one, in their order."""
        gone: list[Place] = []
        for number, bucket in before._buckets.items() if before is not self else ():
            if (ours := self._buckets.get(number, {})) is not bucket:
                gone += (bucket[party] for party in bucket.keys() - ours.keys())
        return [place.party for place in sorted(gone)]

    def plus(self, place: Place) -> "Queue":
        return self._replacing(place.party, place)

    def without(self, party: str) -> "Queue":
        return self._replacing(party, None) if party in self else self

    def _replacing(self, party: str, place: Place | None) -> "Queue":
        queue, number = Queue(), hash(party) % BUCKETS
        queue._buckets, queue._firsts = self._buckets.copy(), self._firsts.copy()
        bucket = self._buckets.get(number, {}).copy()
        queue._length = self._length + bool(place) - bool(bucket.pop(party, None))
        if place:
            bucket[party] = place
        if bucket:
            queue._buckets[number], queue._firsts[number] = bucket, min(bucket.values())
        else:
            del queue._buckets[number], queue._firsts[number]
        return queue
