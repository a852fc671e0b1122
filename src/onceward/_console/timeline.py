"""Lays sealed records out in time: a lane for the workflow, and one for each effect and undo.

Of a record's body it takes only our own words and people's names. What a tool wrote may hold a
secret, so that comes from the effect as it may be shown.
"""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from .._core.effect import Effect
from .._core.identity import sent_id
from .._core.records import Fact
from .render import span, utc

FIRST, LAST = 10, 20  # events that a long lane keeps
FINE = 0.01  # seconds: a gap well above this is drawn by its logarithm
TICKS_APART = 22  # per cent

_TONES = {
    **dict.fromkeys(("confirmed", "gone", "committed"), "good"),
    **dict.fromkeys(("unknown", "partial", "uncertain", "pending", "suspended"), "warn"),
    **dict.fromkeys(("refused", "stands", "residue"), "bad"),
}
_PROOFS = {
    "absent": "proved absent",
    "void": "voided",
    "stored": "the provider has a refusal on record",
    "found": "it had happened",
}
_OF_WORKFLOWS = {
    "begun": "Begun",
    "claimed": "Taken up by a worker",
    "suspended": "Suspended",
    "cleared": "Cleared by a person",
    "committing": "Began to commit",
    "committed": "Committed",
    "aborting": "Began to abort",
    "aborted": "Aborted",
    "residue": "Ended with residue",
}
_STEPS = {
    "lapsed": "The reservation ran out",
    "deferred": "Put off, since its tool is paused",
    "suspected": "Quarantined, since the ledger may have lost records",
}
_SURVEYS = {
    "clear": "cleared it from quarantine",
    "confirmed": "found that it had happened",
    "refused": "found that it had been refused",
    "undone": "found that it had been undone",
}
_OF_PEOPLE = {
    "approved": "Approved by {}",
    "denied": "Denied by {}",
    "prompted": "{} asked for another look",
    "accepted": "Accepted as residue by {}",
    "reacted": "{} reacted to it",
}


class Event(NamedTuple):
    at: float
    shape: str  # attempt, observation, person or step
    tone: str
    text: str
    note: str = ""
    until: float | None = None  # of an attempt


class Lane(NamedTuple):
    effect: Effect | None  # None for the workflow's own
    events: list[Event]
    left_out: int  # after the first few
    waiting: bool  # so it is drawn up to the present


def of_workflow(facts: Iterable[Fact], finished: bool) -> Lane:
    events = []
    for (kind, _, body), at, _ in facts:
        if text := _OF_WORKFLOWS.get(kind):
            by = body.get("by")
            note = f"by {by}" if by else ""
            events.append(Event(at, "person" if by else "step", _TONES.get(kind, ""), text, note))
    return _lane(None, events, not finished)


def of_effect(effect: Effect, facts: Iterable[Fact], now: float) -> Lane:
    events = []
    for attempt in effect.attempts:
        seen = attempt.seen or "no reply yet"
        text = f"Attempt {attempt.number}: {seen.replace('_', ' ')}"
        if attempt.round:
            text += f", sent as {sent_id(effect.id, attempt.round)}"
        until = attempt.seen_at if attempt.seen else now
        tone = _TONES.get(seen, "" if attempt.seen else "info")
        events.append(Event(attempt.started, "attempt", tone, text, attempt.note, until))
    notes = {one.at: one.note for one in (effect.look, *effect.reports) if one}
    for fact in facts:
        if fact.record.effect_id == effect.id and (event := _event(fact)):
            events.append(event._replace(note=notes.get(fact.at, "")))
    return _lane(effect, events, not effect.resolved)


def _event(fact: Fact) -> Event | None:
    (kind, _, body), at, _ = fact
    if kind == "decided":
        said = "it happened" if body["happened"] else "it did not happen"
        return Event(at, "person", "info", f"{body['by']} said that {said}")
    if kind in _OF_PEOPLE:
        text = _OF_PEOPLE[kind].format(body["by"])
        return Event(at, "person", "info", text + (", with a correction" if "args" in body else ""))
    if kind == "verified" and "by" in body:
        said = "is gone" if body["gone"] else "still stands"
        return Event(at, "person", "info", f"{body['by']} said that what it undoes {said}")
    if kind in ("looked", "verified", "reported"):
        source = (
            f"Report by {body['producer']}" if kind == "reported" else body.get("hook", "verify")
        )
        text = f"{source[0].upper()}{source[1:]}: {body['seen'].replace('_', ' ')}"
        proof = f" ({_PROOFS.get(body['proof'], body['proof'])})" if "proof" in body else ""
        return Event(at, "observation", _TONES.get(body["seen"], ""), text + proof)
    if kind == "surveyed":
        who, shape = (body["by"], "person") if "by" in body else ("A lookup", "observation")
        said = _SURVEYS.get(body["seen"], "could not clear it")
        return Event(at, shape, _TONES.get(body["seen"], "info"), f"{who} {said}")
    if kind in _STEPS:
        return Event(at, "step", "", _STEPS[kind])
    if kind in ("intent", "joined") and "approval" in body:
        return Event(at, "step", "", "Asked for approval")
    if kind == "intent" and "until" not in body:
        return Event(at, "step", "", "Asked for")
    return None


def _lane(effect: Effect | None, events: list[Event], waiting: bool) -> Lane:
    events.sort(key=lambda event: event.at)
    left_out = max(0, len(events) - FIRST - LAST)
    del events[FIRST : FIRST + left_out]
    return Lane(effect, events, left_out, waiting)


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
