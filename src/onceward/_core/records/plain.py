"""The state of a stream that no workflow waits for, such as a message's or a conversation's."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, TypeAlias

from .types import Fact, Impossible, Json, Row

BUS = "bus:"  # starts what the index has in place of an app, as no app's name can

Changes: TypeAlias = Mapping[str, Callable[[Any, dict[str, Json], Fact], None]]


class Plain:
    """Its fields are replaced, never changed."""

    CHANGES: ClassVar[Changes]  # by the kind of record, which is sealed and so cannot be renamed
    created = 0.0

    @property
    def waiters(self) -> tuple[str, ...]:
        return ()

    def copy(self) -> Json:
        twin = object.__new__(type(self))
        twin.__dict__ = self.__dict__.copy()
        return twin

    def apply(self, fact: Fact) -> None:
        if (change := self.CHANGES.get(fact.record.kind)) is None:
            raise Impossible(f"a record of the unknown kind {fact.record.kind!r}")
        self.created = self.created or fact.at
        change(self, fact.record.body, fact)

    def row(self) -> Row:
        return Row(BUS, None, "", "")
