"""The four hints of a tool, exactly as it states them."""

from typing import Literal, NamedTuple

from ..._contracts.hints import NAMES
from ..._core.records.types import Json

State = Literal["true", "false", "omitted", "malformed"]


class Hints(NamedTuple):
    read_only: State
    destructive: State
    idempotent: State
    open_world: State

    @classmethod
    def of(cls, definition: Json) -> "Hints":
        annotations = definition.get("annotations")
        if annotations is None:
            annotations = {}
        elif not isinstance(annotations, dict):
            return cls("malformed", "malformed", "malformed", "malformed")
        return cls._make(_state(annotations.get(name)) for name in NAMES)

    @property
    def named(self) -> dict[str, State]:
        return dict(zip(NAMES, self, strict=True))

    @property
    def signature(self) -> "Hints":
        """One of 81: a malformed hint says as little as an omitted one."""
        return Hints._make("omitted" if state == "malformed" else state for state in self)

    @property
    def stated(self) -> int:
        return self.count("true") + self.count("false")

    @property
    def clash(self) -> bool:
        return self.read_only == self.destructive == "true"


def _state(value: Json) -> State:
    if isinstance(value, bool):
        return "true" if value else "false"
    # A typed model that is saved with its defaults has null for each hint that was omitted.
    return "omitted" if value is None else "malformed"
