"""A kind of record: its stored name, and the type of its body."""

from collections.abc import Callable, Mapping
from typing import Any, Generic, TypedDict, TypeVar, cast

from .types import Fact, Json, Record

B = TypeVar("B", bound=Mapping[str, object])
S = TypeVar("S")


class Kind(Generic[B]):
    """The name and the fields are sealed in ledgers. A field can be added, and none renamed."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __call__(self, effect_id: str, body: B) -> Record:
        return Record(self.name, effect_id, cast(dict[str, Json], body))

    def read_by(
        self, change: Callable[[S, B, Fact], None]
    ) -> tuple[str, Callable[[S, Any, Fact], None]]:
        """An entry for a table of changes, whose function must take this kind's body."""
        return self.name, change


class Empty(TypedDict):
    pass


class By(TypedDict):
    by: str  # a person's name, a workflow, a call outside any, or a stream
