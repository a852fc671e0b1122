"""A provider that keeps its own records, and fails as it is told to. Its caller gives it the time.

It knows nothing of any runtime: its `events` are the ground truth of a history.
"""

import enum
import heapq
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

ITEMS = (0, 1, 2, 3)  # of which a batch consists


class Terms(NamedTuple):
    """How a provider really treats one tool's requests. The default is a black box."""

    dedupes_for: float = 0.0  # for how long it repeats its first answer to an id
    lag: float = 0.0  # how far its lookup's index is behind
    retained_for: float = math.inf  # for how long that index remembers
    idempotent: bool = False  # a request for what already stands changes nothing


class Fault(enum.StrEnum):
    REQUEST_LOST = "request lost"
    REPLY_LOST = "reply lost"
    LATE_COMMIT = "late commit"
    ERROR_BEFORE = "500 before the effect"
    ERROR_AFTER = "500 after the effect"
    RATE_LIMIT = "429"
    HALF_APPLIED = "batch half applied"


class Request(NamedTuple):
    tool: str
    id: str  # the caller's idempotency key or marker
    order: str
    undoes: int | None = None  # the receipt of what it takes back
    declined: bool = False  # the provider will not carry it out, like a charge to a bad card
    # These mean something only to a `world.World`.
    on: str = ""  # the account that it changes
    cites: tuple[int, ...] = ()  # the receipts that it was built on
    cents: int = 0
    halved: bool = False  # the provider gets only halfway through it, whatever else goes wrong
    # Adds these items to the batch with that receipt. Nothing deduplicates or bars this.
    adds: tuple[int, ...] = ()
    to: int = 0
    began: float = 0.0  # when its tool was called, if the tool tells

    @property
    def subject(self) -> str:
        return self.order if self.undoes is None else f"#{self.undoes}"


class Answer(NamedTuple):
    """`done` has a receipt. The others: declined, barred, busy, error, partial and absent."""

    status: str
    receipt: int | None = None


class Rest(NamedTuple):
    receipt: int  # of the batch
    items: tuple[int, ...]


@dataclass
class Entry:
    """Something that happened in the world. Its receipt is its place, counted from 1."""

    request: Request
    receipt: int
    at: float
    partial: bool
    standing: bool = True
    items: dict[int, float] = field(default_factory=dict)  # of a partial one: when each was applied

    @property
    def answer(self) -> Answer:
        return Answer("partial" if self.partial else "done", self.receipt)


def operation(tool: str, order: str) -> str:
    return f"{tool}:{order}"


def _half(items: tuple[int, ...]) -> tuple[int, ...]:
    return items[: len(items) // 2]


class Provider:
    def __init__(self, terms: Mapping[str, Terms]) -> None:
        self.terms = terms
        self.entries: list[Entry] = []
        self.events: list[dict[str, Any]] = [{"event": "witness", "tools": list(terms)}]
        self._by_id: dict[str, list[Entry]] = {}
        self._latest: dict[tuple[str, str], Entry] = {}
        self._remembered: dict[str, tuple[float, Answer]] = {}
        self._barred: set[str] = set()
        self._late: list[tuple[float, Request]] = []

    def send(
        self, now: float, request: Request, fault: Fault | None = None, late_by: float = 0.0
    ) -> Answer | None:
        """None if no reply comes."""
        self.land(now)
        if fault is Fault.REQUEST_LOST:
            return None
        if fault is Fault.RATE_LIMIT:
            return Answer("busy")
        if fault is Fault.LATE_COMMIT:
            heapq.heappush(self._late, (now + late_by, request))
        if fault in (Fault.ERROR_BEFORE, Fault.LATE_COMMIT):
            return Answer("error")
        answer = self._act(now, request, partial=fault is Fault.HALF_APPLIED)
        if fault is Fault.REPLY_LOST:
            return None
        return Answer("error") if fault else answer

    def lookup(self, now: float, tool: str, id: str) -> Answer:
        self.land(now)
        found = (entry for entry in self._by_id.get(id, ()) if self._is_indexed(now, tool, entry))
        return next((entry.answer for entry in found), Answer("absent"))

    def listing(self, now: float, tool: str, since: float) -> list[tuple[str, Answer]]:
        """The id and the state of each of a tool's entries, from the index of its lookup."""
        self.land(now)
        own = (e for e in self.entries if e.request.tool == tool and e.at >= since)
        return [(e.request.id, e.answer) for e in own if self._is_indexed(now, tool, e)]

    def missing(self, now: float, tool: str, id: str, lags: bool = True) -> Rest | None:
        """What a batch lacks. The answer `lags` as a lookup's does."""
        self.land(now)
        as_of = now - self.terms[tool].lag * lags
        for entry in self._by_id.get(id, ()):
            if entry.at <= as_of:
                lacking = (item for item in ITEMS if entry.items.get(item, math.inf) > as_of)
                return Rest(entry.receipt, tuple(lacking) if entry.items else ())
        return None

    def _is_indexed(self, now: float, tool: str, entry: Entry) -> bool:
        return self.terms[tool].lag <= now - entry.at < self.terms[tool].retained_for

    def void(self, now: float, id: str) -> Answer:
        self.land(now)
        if entries := self._by_id.get(id):
            return entries[0].answer
        self._barred.add(id)
        return Answer("absent")

    def complete(self, now: float, entry: Entry) -> None:
        """Applies the rest of a half-applied batch."""
        entry.partial, entry.items = False, dict.fromkeys(ITEMS, now) | entry.items
        self._record(now, entry)

    def remove(self, now: float, entry: Entry) -> None:
        """A person takes a half-applied batch out again."""
        entry.standing = False
        self._by_id[entry.request.id].remove(entry)
        self._note("neutralize", now, entry)

    def land(self, now: float) -> None:
        """Runs before anything is read, so a busy machine cannot make a late commit later."""
        while self._late and self._late[0][0] <= now:
            self._act(*heapq.heappop(self._late))

    def _act(self, now: float, request: Request, partial: bool = False) -> Answer:
        partial = partial or request.halved
        if request.adds:
            return self._add(now, request, _half(request.adds) if partial else request.adds)
        if request.id in self._barred:
            return Answer("barred")
        terms = self.terms[request.tool]
        since, answer = self._remembered.get(request.id, (-math.inf, None))
        if answer is None or now - since >= terms.dedupes_for:
            answer = Answer("declined") if request.declined else self._do(now, request, partial)
            self._remembered[request.id] = (now, answer)
        return answer

    def _do(self, now: float, request: Request, partial: bool) -> Answer:
        latest = self._latest.get((request.tool, request.subject))
        if self.terms[request.tool].idempotent and latest and latest.standing:
            return latest.answer
        return self._enter(now, request, _half(ITEMS) if partial else ()).answer

    def _add(self, now: float, request: Request, items: tuple[int, ...]) -> Answer:
        """Items that their batch has already, or has had, make a second entry."""
        batch = self.entries[request.to - 1]
        if again := tuple(item for item in items if item in batch.items or not batch.standing):
            self._enter(now, request, again)
        batch.items = dict.fromkeys(items, now) | batch.items
        if batch.partial and batch.standing and len(batch.items) == len(ITEMS):
            self.complete(now, batch)
        return batch.answer

    def _enter(self, now: float, request: Request, only: tuple[int, ...]) -> Entry:
        entry = Entry(request, len(self.entries) + 1, now, bool(only))
        entry.items = dict.fromkeys(only, now)
        self._latest[request.tool, request.subject] = entry
        self.entries.append(entry)
        self._by_id.setdefault(request.id, []).append(entry)
        self._record(now, entry)
        return entry

    def _record(self, now: float, entry: Entry) -> None:
        tool, undoes = entry.request.tool, entry.request.undoes
        name = operation(tool, entry.request.subject)
        self._note("externalize", now, entry, tool=tool, operation=name, partial=entry.partial)
        if undoes is not None and (undone := self.entries[undoes - 1]).standing:
            undone.standing = entry.partial
            self._note("neutralize", now, undone, partial=entry.partial)

    def _note(self, event: str, now: float, entry: Entry, **more: Any) -> None:
        about = {"effect": entry.request.id, "instance": entry.receipt}
        self.events.append({"event": event, "at": now, **about, **more})
