"""Reads a bounded stretch of the log by time. It checks no seal, so nothing is decided on it."""

import asyncio
import math
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Any, NamedTuple

from .._core.records.on_effect import OBSERVED
from .._core.records.pruned import PRUNED
from .connection import Line
from .payload import Payloads
from .sql import SQL

MOST_RECORDS = 100_000
MOST_BYTES = 32 << 20  # of the payloads that are read
MOST_HOLDS = 200_000
MOST_NAMED = 1000  # held streams whose records are read
SLOTS = 30
PERIODS = (30, 300, 900, 3600, 6 * 3600, 86400, 7 * 86400)

_FORGOTTEN = "forgotten"
_KINDS = [OBSERVED.name, PRUNED, _FORGOTTEN]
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
    whole: bool  # false if even the shortest period has more than is read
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


class Queued(NamedTuple):
    app: str
    tool: str
    number: int


class Place(NamedTuple):
    """In the order of the streams' first records."""

    at: datetime
    stream: str = ""


class Begun(NamedTuple):
    at: datetime
    stream: str
    app: str
    id: str  # of a call. For a workflow, the name of its stream stands for that.
    state: str


class Overview:
    def __init__(self, line: Line, most: int = MOST_RECORDS, most_bytes: int = MOST_BYTES) -> None:
        self._line = line
        self._most = most
        self._most_bytes = most_bytes

    async def _size(
        self, start: datetime, end: datetime, kinds: Sequence[str] = ()
    ) -> tuple[int, int]:
        """Its records, and the bytes of those of these kinds. Stops just past the limit."""
        values = {"start": start, "end": end, "kinds": list(kinds), "most": self._most + 1}
        ((records, size),) = await self._line.once(SQL["size_between"], values)
        return records, size

    async def traffic(self, now: float, longest: int, payloads: Payloads) -> Traffic:
        """Over the longest of the periods, up to `longest`, that is within the limits."""
        period, whole = PERIODS[0], False
        for longer in (one for one in PERIODS if one <= longest):
            records, size = await self._size(*_ending(now, longer), _KINDS)
            if records > self._most or size > self._most_bytes:
                break
            period, whole = longer, True
        start, end = _ending(now, period)
        slack = 2 if whole else 1  # records may have come in since they were counted
        limits = {"most": slack * self._most, "bytes": slack * self._most_bytes}
        values = {"start": start, "end": end, "kinds": _KINDS, **limits}
        rows = await self._line.once(SQL["kinds_between"], values)
        return await asyncio.to_thread(_traffic, rows, payloads, start.timestamp(), period, whole)

    async def holds(self, ages: Sequence[float], named: int = MOST_NAMED) -> list[Holds]:
        values = {"ages": list(ages), "most": MOST_HOLDS, "named": named}
        return [Holds(*row) for row in await self._line.once(SQL["holds_by_tool"], values)]

    async def queued(self) -> list[Queued]:
        rows = await self._line.once(SQL["queued_figures"], {"apps": None})
        return [Queued(*row) for row in rows]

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
            records, _ = await self._size(start, end)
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


def _traffic(
    rows: list[Any], payloads: Payloads, start: float, period: int, whole: bool
) -> Traffic:
    attempts: dict[tuple[str, int], tuple[tuple[str, str, int], bool]] = {}
    pruned, forgotten = [], []
    for kind, effect_id, at, stored, app, code in rows:
        # A damaged record is left out. Its stream is held as soon as anything reads it.
        with suppress(ValueError, KeyError, TypeError):
            if kind == _FORGOTTEN:
                forgotten.append(at)
            elif kind == PRUNED:
                body = payloads.decode(stored)
                if body["changed"] >= start and "holders" not in body:  # a resource has no attempts
                    pruned.append(at)
            elif app is not None:
                body = payloads.decode(stored)
                bar = (app, code, int((at.timestamp() - start) // (period // SLOTS)))
                # A late reply is a second record of the same attempt, and only the first counts.
                attempts.setdefault((effect_id, body["attempt"]), (bar, body["seen"] == "unknown"))
    ended = Counter(bar for bar, _ in attempts.values())
    unknown = Counter(bar for bar, is_unknown in attempts.values() if is_unknown)
    bars = [Attempts(*bar, count, unknown[bar]) for bar, count in ended.items()]
    return Traffic(
        start, period, whole, bars, max(pruned, default=None), max(forgotten, default=None)
    )


def _ending(now: float, period: int) -> tuple[datetime, datetime]:
    """Whole slots, so that a chart's bars stay the same from one look to the next."""
    step = period // SLOTS
    end = (math.floor(now / step) + 1) * step
    return datetime.fromtimestamp(end - period, UTC), datetime.fromtimestamp(end, UTC)
