"""What a workflow's work rests on: the reads that it made, and the work of others."""

from collections.abc import Mapping
from typing import NamedTuple

from ..records.types import Json
from ..workflow.parts import Parts


class Dependency(NamedTuple):
    """A run of another workflow, which must commit before this one can."""

    on: str
    number: int
    effects: tuple[str, ...]  # those of its effects that matter; none if it was declared
    how: str  # in words
    wait: float
    part: str = ""
    resource: str | None = None  # if it came of a read
    mark: int = 0  # how many requests the workflow had made by that read
    via: str | None = None  # if it came of sharing an effect

    @staticmethod
    def read(stored: dict[str, Json]) -> "Dependency":
        return Dependency(**stored)._replace(effects=tuple(stored["effects"]))

    def is_unused_read(self, resource: str, mark: int, part: str, **_: Json) -> bool:
        """Whether it came of a read that has proved stale before anything was built on it."""
        return (self.resource, self.mark, self.part) == (resource, mark, part)


class Read(NamedTuple):
    resource: str
    part: str
    read: str  # tells it from reads with another tool or other arguments
    version: int
    asks: int  # how many requests the workflow had made by then


class Reads(NamedTuple):
    """The version of a resource at each read of it.

    Code that is told of a stale read and reads again has put its earlier reads behind it. The code
    around it has not, so all of this is kept for each part.
    """

    made: tuple[Read, ...] = ()
    told: frozenset[tuple[str, str]] = frozenset()  # resources, each with a part
    anew: Mapping[tuple[str, str], int] = {}  # the first read that counts for such a pair

    def after(self, body: dict[str, Json], parts: Parts) -> "Reads":
        resource, part = body["resource"], body["part"]
        told = self.told & {(resource, outer) for outer in (*parts.path(part), "")}
        made = (*self.made, Read(resource, part, body["read"], body["version"], body["asks"]))
        return Reads(made, self.told - told, {**self.anew, **dict.fromkeys(told, len(self.made))})

    def spoiled(self, resource: str, part: str) -> "Reads":
        return self._replace(told=self.told | {(resource, part)})

    def counting(self, resource: str, part: str, parts: Parts) -> list[Read]:
        """Those that a write in this part may rest on. A repeat replaces a read."""
        first = max(self.anew.get((resource, outer), 0) for outer in (*parts.path(part), ""))
        about = (read for read in self.made[first:] if read.resource == resource)
        seen = (r for r in about if not (parts.dropped(r.part) or parts.rivals(part, r.part)))
        return list({(read.part, read.read): read for read in seen}.values())
