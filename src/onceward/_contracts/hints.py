"""What a tool's MCP hints count for, behind the gateway and in an agent alike."""

from collections.abc import Mapping
from typing import NamedTuple, Self

from .._core.dedup.dedup import is_named_like_a_read
from .._core.records.types import Json

NAMES = ("readOnlyHint", "destructiveHint", "idempotentHint", "openWorldHint")


class Hints(NamedTuple):
    """None stands for a hint that is omitted or malformed."""

    read_only: bool | None = None
    destructive: bool | None = None
    idempotent: bool | None = None
    open_world: bool | None = None

    @classmethod
    def of(cls, annotations: Json) -> Self:
        said = annotations if isinstance(annotations, Mapping) else {}
        return cls._make(hint if isinstance(hint, bool) else None for hint in map(said.get, NAMES))

    @property
    def is_read(self) -> bool:
        return bool(self.read_only and not self.destructive)

    @property
    def closed_world(self) -> bool:
        return self.open_world is False

    def is_harmless(self, tool: str) -> bool:
        """To repeat. A hint outweighs a guess from the name."""
        if self.idempotent is not None:
            return self.idempotent
        return not self.destructive and is_named_like_a_read(tool)
