"""Reads a bounded stretch of the log by time. It checks no seal, so nothing is decided on it."""

import math
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from .connection import Line
from .sql import SQL

MOST_RECORDS = 100_000
MOST_HOLDS = 200_000
MOST_NAMED = 1000  # held streams whose records are read
SLOTS = 30
PERIODS = (30, 300, 900, 3600, 6 * 3600, 86400, 7 * 86400)

_TICK = timedelta(microseconds=1)
_DAWN = datetime(2000, 1, 1, tzinfo=UTC)


class Attempts(NamedTuple):
    app: str
    code: str
    slot: int
    ended: int
    unknown: int


class Traffic(NamedTuple):
    start: float
    period: int
    whole: bool  # false if even the shortest period has more records than are read
    attempts: list[Attempts]
    pruned: datetime | None = None  # when a prune last took records of this period away
    forgotten: datetime | None = None  # when one last forgot streams, whose age nothing tells


class Holds(NamedTuple):
    app: str
    code: str
    band: int  # how many of the given ages they have reached
    number: int
    oldest: float
    stream: str | None = None  # if this stands for one that is to be read


class Place(NamedTuple):
    """In the order of the streams' first records."""

    at: datetime
    stream: str = ""


class Begun(NamedTuple):
    at: datetime
    stream: str
    app: str
    id: str
    state: str


class Overview:
    def __init__(self, line: Line, most: int = MOST_RECORDS) -> None:
        self._line = line
        self._most = most

    async def _records(self, start: datetime, end: datetime) -> int:
        """Stops counting just past the limit."""
        values = {"start": start, "end": end, "most": self._most + 1}
        return int((await self._line.once(SQL["records_between"], values))[0][0])

    async def traffic(self, now: float, longest: int) -> Traffic:
        """Over the longest of the periods, up to `longest`, whose records are within the limit."""
        period, whole = PERIODS[0], False
        for longer in (one for one in PERIODS if one <= longest):
            if await self._records(*_ending(now, longer)) > self._most:
                break
            period, whole = longer, True
        start, end = _ending(now, period)
        # Records may have come in since they were counted.
        most = 2 * self._most if whole else self._most
        values = {"start": start, "end": end, "step": period // SLOTS, "most": most}
        rows = await self._line.once(SQL["attempts_by_tool"], values)
        (prunes,) = await self._line.once(SQL["prunes_between"], values)
        return Traffic(start.timestamp(), period, whole, [Attempts(*row) for row in rows], *prunes)

    async def holds(self, ages: Sequence[float], named: int = MOST_NAMED) -> list[Holds]:
        values = {"ages": list(ages), "most": MOST_HOLDS, "named": named}
        return [Holds(*row) for row in await self._line.once(SQL["holds_by_tool"], values)]

    async def begun(
        self, before: Place, app: str | None, state: str | None, most: int
    ) -> tuple[list[Begun], Place | None]:
        """Workflows and calls outside any, newest first, and the place from which to go on.

        Goes back in ever longer stretches. Where few match, it may stop with less than `most`.
        """
        found: list[Begun] = []
        end, width, read = before.at + _TICK, timedelta(seconds=1), 0
        values = {"before": before.at, "stream": before.stream, "app": app, "state": state}
        while end > _DAWN:
            start = end - min(width, end - _DAWN)
            records = await self._records(start, end)
            if records > self._most and width > 4 * _TICK:
                width /= 4
                continue
            if records:
                stretch = {"start": start, "end": end, "most": most + 1 - len(found)}
                rows = await self._line.once(SQL["begun_between"], values | stretch)
                found += [Begun(*row) for row in rows]
            if len(found) > most:
                return found[:most], Place(*found[most - 1][:2])
            end, width, read = start, width * (4 if records * 4 < self._most else 1), read + records
            if read > self._most:
                return found, Place(end)
        return found, None


def _ending(now: float, period: int) -> tuple[datetime, datetime]:
    """Whole slots, so that a chart's bars stay the same from one look to the next."""
    step = period // SLOTS
    end = (math.floor(now / step) + 1) * step
    return datetime.fromtimestamp(end - period, UTC), datetime.fromtimestamp(end, UTC)
