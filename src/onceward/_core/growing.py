"""A mapping that is replaced for each new item, at a cost that hardly grows with its size."""

import itertools
from collections.abc import Iterator, Mapping
from typing import TypeVar

V = TypeVar("V")

MOST_COPIED = 128


class _Layers(Mapping[str, V]):
    """Its two dicts have no key in common, and neither ever changes."""

    def __init__(self, older: Mapping[str, V], newer: dict[str, V]) -> None:
        self.older, self.newer = older, newer

    def __getitem__(self, key: str) -> V:
        return self.newer[key] if key in self.newer else self.older[key]

    def __iter__(self) -> Iterator[str]:
        return itertools.chain(self.older, self.newer)

    def __len__(self) -> int:
        return len(self.older) + len(self.newer)

    def __contains__(self, key: object) -> bool:
        return key in self.newer or key in self.older


def plus(mapping: Mapping[str, V], key: str, value: V) -> Mapping[str, V]:
    """Equal to `{**mapping, key: value}`, and in the same order."""
    if len(mapping) < MOST_COPIED:
        return {**mapping, key: value}
    older, newer = (mapping.older, mapping.newer) if type(mapping) is _Layers else (mapping, {})
    if key in older or len(newer) >= MOST_COPIED:
        return {**older, **newer, key: value}
    return _Layers(older, {**newer, key: value})
