"""The inbox's statements, which say where to look. What is found there is verified before use."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import NamedTuple

from .._core.records.plain import BUS
from .connection import Line
from .sql import SQL

MOST_COUNTED = 1000


class Pile(NamedTuple):
    """The held streams that are alike in the index."""

    app: str
    code: str
    topic: str
    height: int  # counted no further than just past MOST_COUNTED

    @property
    def what(self) -> str:
        if self.app.startswith(BUS):
            return "message"
        return self.topic if self.topic in ("approval", "residue") else "hold"

    @property
    def tool(self) -> str:
        """A message's destination stands for its tool, as in its hold."""
        if self.app.startswith(BUS):
            return self.app.removeprefix(BUS)
        return self.code.removeprefix("tool:") if self.code.startswith("tool:") else ""


class Place(NamedTuple):
    """Where a stream, or an arrival, stands in the order of age."""

    since: datetime = datetime.min.replace(tzinfo=UTC)
    stream: str = ""


class Piles:
    """Each of these raises `Unavailable` when the database is away."""

    def __init__(self, line: Line) -> None:
        self._line = line

    async def all(self) -> list[Pile]:
        rows = await self._line.once(SQL["piles"], {"most": MOST_COUNTED + 1})
        return [Pile(*row) for row in rows]

    async def oldest(self, piles: Sequence[Pile], after: Place, most: int) -> list[Place]:
        values = {f"{n}s": [getattr(pile, n) for pile in piles] for n in ("app", "code", "topic")}
        rows = await self._line.once(
            SQL["oldest_in_piles"], {**values, **after._asdict(), "most": most}
        )
        return [Place(since, stream) for stream, since in rows]
