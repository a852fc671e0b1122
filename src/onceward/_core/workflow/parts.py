"""The parts of a workflow that can be discarded by themselves: nested workflows and branches."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from ..records.types import Json

DROPPED = ("discarding", "discarded")
CANCELLED: Json = {"type": "Error", "message": "it was cancelled", "effect_id": None}
UNFINISHED: Json = {"type": "Error", "message": "it had not returned by the end", "effect_id": None}


class Part(NamedTuple):
    parent: str  # "" for the workflow itself
    id: str | None  # of a nested workflow that has a key
    state: str = "open"  # then returned, or discarding and discarded
    result: Json = None
    unstorable: str | None = None
    cause: Json = None
    checked: str | None = None  # a digest of what its checks have passed
    name: str | None = None  # of a nested workflow, if on record
    version: int = 1


class Parts(NamedTuple):
    """By name, each after the one that it is in. A branch has returned only once it has won."""

    all: Mapping[str, Part] = {}

    def after(self, kind: str, body: dict[str, Json]) -> "Parts":
        parts, name = dict(self.all), body["part"]
        if kind == "entered":
            parts[name] = Part(body["parent"], body.get("id"))._replace(
                name=body.get("name"), version=body.get("version", 1)
            )
        elif kind == "returned" and self.dropped(name):
            pass  # its caller had left, and it was discarded meanwhile
        elif kind == "returned":
            outcome: Json = {name: body.get(name) for name in ("result", "unstorable", "checked")}
            parts[name] = parts[name]._replace(state=kind, **outcome)
        elif kind == "discarding":
            for inner in self.within(name):
                if not self.dropped(inner):
                    parts[inner] = parts[inner]._replace(state=kind, cause=body["cause"])
        else:
            parts |= {inner: parts[inner]._replace(state=kind) for inner in self.within(name)}
        return Parts(parts)

    def dropped(self, name: str) -> bool:
        return bool(name) and self.all[name].state in DROPPED

    def path(self, name: str) -> Iterator[str]:
        """The part, and those that it is in."""
        while name:
            yield name
            name = self.all[name].parent

    def version_in(self, name: str) -> int | None:
        """That of the innermost nested workflow, if the part is in one."""
        for part in self.path(name):
            if "/" not in part and f"{part}/0" not in self.all:  # no branch, nor a speculation
                return self.all[part].version
        return None

    def within(self, name: str) -> list[str]:
        return [inner for inner in self.all if name in self.path(inner)]

    def in_state(self, state: str) -> list[str]:
        return [name for name, part in self.all.items() if part.state == state]

    def alternatives(self, name: str, other: str) -> bool:
        """Whether they are in two branches of one speculation, so that only one of them stays."""
        ours, theirs = set(self.path(name)), set(self.path(other))
        forks = {self.all[part].parent for part in ours - theirs if "/" in part}
        return any(self.all[part].parent in forks for part in theirs - ours)

    def rivals(self, name: str, other: str) -> bool:
        """Whether the work of `other` could still be undone while that of `name` stays."""
        apart = set(self.path(other)) - set(self.path(name))
        return any(self.all[part].state in ("open", "discarding") for part in apart)
