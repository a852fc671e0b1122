"""The writes to one provider by callers who have no keys: which is a repeat, and whose turn it is.

Such a caller cannot say whether it asks again or for more. So a write is told by its fingerprint,
and by its place among the others.
"""

from collections.abc import Collection, Mapping
from typing import Literal, NamedTuple

from .dedup import Verdict
from .effect import Effect
from .message import Plain
from .records import Fact, Json, Now, Record

MOST_OPEN = 500  # writes to one provider that are without an outcome
REMEMBERED = 1000  # writes that have left the series, for repeats that were queued by then
CLIENTS = 16  # whose latest write is kept

# A keyed write is a repeat only by its key. One that is asked for `again` is none on purpose.
Identity = Literal["fingerprint", "key", "again"]


class Entry(NamedTuple):
    fingerprint: str  # of the tool and the arguments
    answers: str  # a digest of the input that the tool had asked for, if any
    tool: str
    client: str | None  # None if it goes out at nobody's call, as at a commit
    workflow: str | None
    parallel: bool


class Series(Plain):
    """Its last record has the latest write, and those that were unresolved by then."""

    writes: Mapping[str, Entry] = {}  # by effect id
    latest: Mapping[str, float] = {}  # when each client last began one
    count = 0  # of the records that this process has read. The next is known only to it, too.
    left: tuple[tuple[int, str, Entry], ...] = ()  # each with the count at which it left

    def _on_written(self, body: dict[str, Json], fact: Fact) -> None:
        writes = {id: Entry(*entry) for id, entry in body["writes"].items()}
        self.count += 1
        gone = [(self.count, id, old) for id, old in self.writes.items() if id not in writes]
        self.writes, self.latest = writes, body["latest"]
        self.left = (*self.left, *gone)[-REMEMBERED:]

    def twins(self, new: Entry, since: int) -> dict[str, Entry]:
        """Those like `new` that were still in the series at that count."""
        found = {}
        for at, id, old in reversed(self.left):
            if at <= since:
                break
            if _repeats(new, old):
                found[id] = old
        return found


class Sighting(NamedTuple):
    """How a series stood when a write began to wait. No clock is sharp enough to tell that."""

    records: int  # the count of its series
    over: frozenset[str]  # the writes in it that had their outcome


class Arrival(NamedTuple):
    entry: Entry
    identity: Identity
    at: float
    window: float  # for which a success can be replayed
    moved_on: float = 0.0  # when its client last began a write to another provider, before `at`
    saw: Sighting | None = None  # None until it has to wait


class Callers(NamedTuple):
    """What this process knows of those who asked for its effects."""

    epoch: int
    waiting: Collection[str]  # effects whose caller is still there
    unheard: Mapping[str, Entry]  # those whose caller left, or was sent away, with no outcome


_WEIGHT = ("go", "full", "wait", "tell", "hold", "join")


def concerned(series: Series, new: Arrival, callers: Callers) -> dict[str, Entry]:
    """The earlier writes that bear on a new one, the latest last."""
    unheard = {id: old for id, old in callers.unheard.items() if _resembles(new, old)}
    return {**unheard, **_twins(series, new), **series.writes}


def _twins(series: Series, new: Arrival) -> dict[str, Entry]:
    return series.twins(new.entry, new.saw.records) if new.saw else {}


def admit(series: Series, effects: Mapping[str, Effect], new: Arrival, callers: Callers) -> Verdict:
    earlier = reversed(concerned(series, new, callers).items())
    met = {*series.writes, *_twins(series, new)} - new.saw.over if new.saw else set()
    found = [
        Verdict(_bearing(effects[id], old, new, callers, id in met), id) for id, old in earlier
    ]
    if sum(not effects[id].resolved for id in series.writes) >= MOST_OPEN:
        found.append(Verdict("full"))
    return max([Verdict("go"), *found], key=lambda verdict: _WEIGHT.index(verdict.action))


def _bearing(
    effect: Effect, old: Entry, new: Arrival, callers: Callers, met: bool
) -> Literal["go", "join", "wait", "hold", "tell"]:
    """`met` says that the effect was under way at some time while the new write waited."""
    unheard, sending = effect.id in callers.unheard, effect.state == "sending"
    stands = effect.state == "confirmed" and effect.undo is None
    recent = stands and new.at < effect.confirmed_at + new.window
    if new.identity == "fingerprint" and _repeats(new.entry, old):
        overlaps = not effect.resolved or (met and bool(effect.attempts))
        replays = recent and (unheard or new.moved_on < effect.confirmed_at)
        # A person's word can take any time to reach the caller.
        if overlaps or replays or (stands and effect.decided_by):
            return "join"
    if _resembles(new, old):
        # A person sees what waits for approval, and would see its rewording too.
        if not effect.resolved and (effect.doubts or effect.dispute or not effect.approval):
            # While its caller waits, here or in another process, nobody has a reason to retry.
            elsewhere = sending and effect.attempts[-1].epoch != callers.epoch
            if not (elsewhere or effect.id in callers.waiting or (sending and old.client is None)):
                return "hold"
            if elsewhere or old.client is None or effect.state == "unknown":
                return "wait"
        elif recent and unheard and not (effect.decided_by or effect.approval):
            return "tell"
    return "wait" if sending and not (old.parallel and new.entry.parallel) else "go"


def is_stale(effect: Effect, new: Arrival) -> bool:
    """Whether it no longer matters that its caller has not heard of it."""
    over = effect.state != "confirmed" or effect.confirmed_at + new.window < new.at
    return effect.resolved and over and not effect.decided_by


def _repeats(new: Entry, old: Entry) -> bool:
    same_place = old.workflow == new.workflow or old.client is None
    return old.fingerprint == new.fingerprint and same_place and new.answers in ("", old.answers)


def _resembles(new: Arrival, old: Entry) -> bool:
    """Whether it could be a retry in other words."""
    entry = new.entry
    same_caller = old.tool == entry.tool and old.client in (entry.client, None)
    return new.identity != "key" and (old.fingerprint == entry.fingerprint or same_caller)


def written(series: Series, effects: Mapping[str, Effect], id: str, new: Entry, now: Now) -> Record:
    """A write ends the time in which those before it, if they have an outcome, can be replayed."""
    kept = {other: old for other, old in series.writes.items() if not effects[other].resolved}
    entry, latest = kept.pop(id, new), dict(series.latest)
    if new.client is not None:
        latest.pop(new.client, None)
        latest[new.client] = now.earliest
    body = {"writes": {**kept, id: entry}, "latest": dict(list(latest.items())[-CLIENTS:])}
    return Record("written", id, body)
