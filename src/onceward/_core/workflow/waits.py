"""What a workflow waits for, a time, a signal or a reply, and the signals that it was sent."""

import math
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from ..growing import plus
from ..records.identity import canonical, digest
from ..records.types import Fact, Impossible, Json

START = "start"  # the slot of a delayed start


class Signal(NamedTuple):
    number: int  # its place among all that the workflow was sent
    name: str
    key: str
    payload: Json
    at: float
    by: str  # an app, a workflow or a person
    to: str = ""  # the nested workflow that it was sent to, if any


class Wait(NamedTuple):
    """A sleep, which has no `name`, or a receive. A sleep for a `reply` ends early with that."""

    name: str | None
    until: float | None
    since: float
    span: float | None = None  # the duration or the time that its code asked for
    part: str = ""
    in_branch: bool = False
    within: tuple[str, ...] = ()  # the nested workflows around it, whose signals it takes too
    reply: str | None = None  # the id of the ask
    left: bool = False  # its caller was cancelled
    slept: bool = False  # the workflow was suspended in it, so every re-run gets this far
    after: int | None = None  # once it has ended: how much the workflow had done by then
    signal: Signal | None = None  # that ended it

    @property
    def ended(self) -> bool:
        return self.after is not None


class Waits(NamedTuple):
    all: Mapping[str, Wait] = {}  # by slot
    ended: int = 0
    untaken: tuple[Signal, ...] = ()
    overlap: bool = False  # some were in branches, so their order can matter
    sent: int = 0
    payloads: Mapping[str, str] = {}  # a digest for each signal's `identity`, empty once pruned

    def offer(self, slot: str) -> Signal | None:
        """The oldest signal for this wait. One that came after its timeout is kept for the next."""
        wait = self.all[slot]
        ours = (s for s in self.untaken if s.name == wait.name and s.to in ("", *wait.within))
        first = next(ours, None) if wait.name else None
        return first if first and (wait.until is None or first.at <= wait.until) else None

    def ready_at(self, slot: str) -> float:
        """When the wait can end."""
        if signal := self.offer(slot):
            return signal.at
        until = self.all[slot].until
        return math.inf if until is None else until

    def anew(self) -> "Waits":
        """For a retry. It gets the signals that no run has taken, and none a second time."""
        return self._replace(all={}, ended=0, overlap=False)

    def sleeping_in(self, slots: Iterable[str]) -> "Waits":
        waits = self.all
        for slot in (slot for slot in slots if waits[slot].in_branch and not waits[slot].slept):
            waits = plus(waits, slot, waits[slot]._replace(slept=True))
        return self._replace(all=waits)

    def handed_back(self, ids: Collection[str | None]) -> "Waits":
        """Without the signals for these nested workflows, which have aborted."""
        return self._replace(untaken=tuple(s for s in self.untaken if s.to not in ids))

    def handed_on(self) -> "Waits":
        """For a nested workflow, whose signals go to the one that runs it."""
        return self._replace(untaken=())

    def after(self, fact: Fact, done: int) -> "Waits":
        """`done` is how much the workflow has done so far."""
        kind, _, body = fact.record
        if kind == "signalled":
            return self.with_signal(body, fact.at)
        slot = body["slot"]
        if kind == "waits":
            where = body.get("part", ""), body.get("in_branch", False), (*body.get("within", ()),)
            wait = Wait(body.get("name"), body.get("until"), fact.at, body.get("span"), *where)
            wait = wait._replace(reply=body.get("reply"))
            overlap = self.overlap or wait.in_branch
            return self._replace(all=plus(self.all, slot, wait), overlap=overlap)
        wait, ended, untaken = self.all[slot], self.ended, self.untaken
        if kind == "woke":
            taken = next((s for s in untaken if s.number == body.get("signal")), None)
            if wait.ended or (taken is None and "signal" in body):
                raise Impossible("the end of a wait that has ended, or by a signal that is taken")
            untaken = tuple(signal for signal in untaken if signal is not taken)
            wait, ended = wait._replace(left=False, after=done, signal=taken), ended + 1
        else:
            back = (*untaken, wait.signal) if wait.signal else untaken
            untaken, ended = tuple(sorted(back, key=lambda s: s.number)), ended - wait.ended
            wait = wait._replace(left=True, after=None, signal=None)
        return self._replace(all=plus(self.all, slot, wait), ended=ended, untaken=untaken)

    def with_signal(self, body: dict[str, Json], at: float) -> "Waits":
        said = body["name"], body["key"], body["payload"], body.get("at", at), body["by"]
        signal = Signal(self.sent + 1, *said, body.get("to", ""))
        payloads = self.payloads
        if not signal.to:  # or else the nested workflow knows its key
            payloads = plus(payloads, identity(signal.name, signal.key), mark(signal.payload))
        return self._replace(untaken=(*self.untaken, signal), sent=signal.number, payloads=payloads)


def identity(name: str, key: str) -> str:
    return digest(name, key)


def mark(payload: Json) -> str:
    return digest(canonical(payload))
