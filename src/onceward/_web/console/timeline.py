"""Lays events out in time: a lane for each run of the workflow, and for each effect and undo."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ..._core import events as told
from .render import span, utc

FIRST, LAST = 10, 20  # events that a long lane keeps
FINE = 0.01  # seconds: a gap well above this is drawn by its logarithm
TICKS_APART = 22  # per cent

_TONES = {
    **dict.fromkeys(("confirmed", "gone", "committed"), "good"),
    **dict.fromkeys(("unknown", "partial", "uncertain", "pending", "suspended"), "warn"),
    **dict.fromkeys(("refused", "stands", "residue", "disputed"), "bad"),
}


class Event(NamedTuple):
    at: float
    shape: str  # attempt, observation, person or step
    tone: str
    text: str
    note: str = ""
    until: float | None = None  # of an attempt


class Lane(NamedTuple):
    name: str
    anchor: str  # of the entry that tells the same in words
    events: list[Event]
    left_out: int  # after the first few
    waiting: bool  # so it is drawn up to the present
    undo: bool = False


def lane(name: str, anchor: str, found: Iterable[told.Event], waiting: bool, now: float) -> Lane:
    events = [_drawn(event, now) for event in found]
    # A person's word, and what contradicts the ledger, is what a reader has come for.
    middle = events[FIRST : max(FIRST, len(events) - LAST)]
    kept = [e for e in middle if e.shape == "person" or (e.shape, e.tone) == ("observation", "bad")]
    events[FIRST : FIRST + len(middle)] = kept[-LAST:]
    return Lane(name, anchor, events, len(middle) - len(kept[-LAST:]), waiting)


def _drawn(event: told.Event, now: float) -> Event:
    tone, until = _TONES.get(event.seen, "info" if event.kind == "person" else ""), None
    if (attempt := event.attempt) and attempt.seen:
        until = max(attempt.seen_at, event.at)
    elif attempt and not event.seen:
        tone, until = "info", max(now, event.at)
    return Event(event.at, event.kind, tone, event.text, event.note, until)


class Scale:
    """Keeps the order of events, while a call of 5 ms stays visible beside a hold of 5 hours."""

    def __init__(self, lanes: Sequence[Lane], now: float) -> None:
        events = [event for lane in lanes for event in lane.events]
        times = {time for event in events for time in (event.at, event.until) if time is not None}
        if not times or any(lane.waiting for lane in lanes):
            times.add(max([now, *times]))
        ordered = sorted(times)
        gaps = (math.log1p((b - a) / FINE) for a, b in itertools.pairwise(ordered))
        places = list(itertools.accumulate(gaps, initial=0.0))
        whole = places[-1] or 1.0
        self.start = ordered[0]
        self.x = {t: round(100 * p / whole, 2) for t, p in zip(ordered, places, strict=True)}
        self.ticks = [self.start]
        for time, x in self.x.items():
            if x == 100 or self.x[self.ticks[-1]] + TICKS_APART <= x <= 100 - TICKS_APART:
                self.ticks += [time] if self.x[self.ticks[-1]] < 100 else []

    def clock(self, time: float) -> str:
        """With the date only once the first day is over."""
        text = utc(time).isoformat(" ", "milliseconds").removesuffix("+00:00")
        return text.removeprefix(f"{utc(self.start).date()} ")

    def offset(self, time: float) -> str:
        return "+" + duration(time - self.start)


def duration(seconds: float) -> str:
    if seconds < 1:
        return f"{max(0, seconds) * 1000:.0f} ms"
    return f"{seconds:.1f} s" if seconds < 60 else span(seconds)
