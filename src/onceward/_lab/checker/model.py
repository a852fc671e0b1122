"""What a history says of one effect or workflow. An event is known by its rank in time."""

import bisect
import itertools
import sys
from collections.abc import Iterable, Mapping
from typing import Any

Event = Mapping[str, Any]

OUTCOMES = ("confirmed", "failed", "unknown")
PROFILES = ("unknown-safe", "compensation-safe", "speculation-safe", "externally-mediated")
# A set of profiles has a bit for each, so that a million workflows cost little.
COMPENSATION_SAFE, SPECULATION_SAFE, EXTERNALLY_MEDIATED = 2, 4, 8

NEVER = sys.maxsize  # the rank of what does not happen


def as_bits(profiles: Iterable[str]) -> int:
    return sum({1 << PROFILES.index(name) for name in profiles})


class Malformed(ValueError):
    """`place` counts the given events from 0."""

    def __init__(self, place: int, cause: str) -> None:
        super().__init__(f"event {place + 1}: {cause}")
        self.place = place
        self.cause = cause


class Workflow:
    profiles = 0
    decide = commit = abort = NEVER

    def __init__(self, name: str) -> None:
        self.name = name

    @property
    def decision(self) -> int:
        return min(self.decide, self.commit)

    @property
    def release(self) -> int:
        """When it stops holding its resources. An abort holds them until its undos have ended."""
        return self.decision if self.abort == NEVER else self.abort


class Askers:
    """All that matters of the workflows that share an effect, in constant space."""

    __slots__ = ("committed", "decision", "first", "keeper", "profiles", "since")

    def __init__(self, workflow: Workflow, rank: int) -> None:
        self.first = workflow
        self.since = rank
        self.keeper = workflow  # the one on which the effect's survival rests
        self.committed = None if workflow.commit == NEVER else workflow
        self.decision = workflow.decision if workflow.abort == NEVER else NEVER  # a lasting one
        self.profiles = workflow.profiles

    def add(self, other: "Askers") -> None:
        if other.since < self.since:
            self.first, self.since = other.first, other.since
        self.keeper = min(self.keeper, other.keeper, key=_claim)
        self.committed = self.committed or other.committed
        self.decision = min(self.decision, other.decision)
        self.profiles |= other.profiles


class Lapses:
    """Decisions that ended in an abort. Each covers only the attempts made before that."""

    def __init__(self, workflows: list[Workflow]) -> None:
        workflows.sort(key=lambda workflow: workflow.decision)
        self._decisions = [workflow.decision for workflow in workflows]
        self._ends = [*itertools.accumulate((w.abort for w in workflows), max, initial=-1)]

    def cover(self, attempt: int) -> bool:
        return self._ends[bisect.bisect(self._decisions, attempt)] > attempt


def _claim(workflow: Workflow) -> tuple[bool, int]:
    """The first to be decided, else one that is open, else the last to abort."""
    aborted = workflow.abort != NEVER
    return aborted, -workflow.abort if aborted else workflow.decision


class Effect:
    # The defaults live on the class, so that a million effects cost little.
    tool: str | None = None
    operations: tuple[str, ...] = ()  # those that it shares, or that a workflow asks for
    resource: str | None = None
    askers: Askers | None = None

    # The runtime's account.
    attempts = 0
    last_attempt = confirmed = failed = last_unknown = compensated = residue = NEVER
    known = NEVER  # since when its outcome has been known
    provisional = False
    is_undo = False
    undo: "Effect | None" = None
    blind_undo: tuple[int, ...] = ()

    # The world's.
    witnessed = False
    externalized = first_whole = neutralized = reaction = NEVER
    standing: dict[str | None, int] | None = None  # the last event of each instance
    unfinished = NEVER  # the partial externalization that still stands
    unfinished_instance: str | None = None
    all_cut = -1  # the last partial undo of every instance so far
    twice: tuple[int, ...] = ()
    times_stood = 0

    # The conclusion: None where neither account settles it.
    stands: bool | None = None
    whole = undone_in_part = False
    proof: tuple[int, ...] = ()

    def __init__(self, id: str) -> None:
        self.id = id
        self.live: dict[str, int] = {}  # the attempts that have not been ruled out

    @property
    def unknown(self) -> bool:
        return self.confirmed == NEVER and bool(self.live)

    @property
    def refuted(self) -> bool:
        return self.confirmed == NEVER and not self.live and self.failed != NEVER

    @property
    def sent(self) -> int:
        """The first attempt that may be the one that took effect."""
        return min(self.live.values(), default=self.last_attempt) if self.attempts else NEVER

    @property
    def went_out(self) -> int:
        """The event that shows that it took effect."""
        return self.externalized if self.witnessed or self.externalized != NEVER else self.confirmed

    def attempt(self, rank: int, number: object) -> None:
        self.attempts += 1
        self.last_attempt = rank
        if self.compensated != NEVER:
            # What was learnt before the undo says nothing of an attempt made after it.
            self.confirmed = self.compensated = NEVER
            self.undo = None
        self.live.setdefault(str(self.attempts if number is None else number), rank)
        if self.confirmed == NEVER:
            self.known = NEVER

    def observe(self, rank: int, number: object, outcome: str) -> None:
        if outcome == "confirmed":
            self.confirmed = min(self.confirmed, rank)
        elif outcome == "unknown":
            self.last_unknown = rank
            if not self.live and (number is None or not self.attempts):
                self.live[str(number)] = rank
        elif number is None:
            self.live, self.confirmed, self.failed = {}, NEVER, rank
        else:
            self.live.pop(str(number), None)
            self.failed = rank
        self.known = NEVER if self.unknown else min(self.known, rank)

    def compensate(self, rank: int, by: "Effect | None") -> None:
        if self.unknown and not self.blind_undo:
            doubt = next(iter(self.live.values()))
            self.blind_undo = (doubt, self.last_unknown, rank)
        self.compensated, self.undo = rank, by
        if by:
            by.is_undo = True

    def externalize(self, rank: int, instance: str | None, partial: bool) -> None:
        self.times_stood += not self.standing
        standing = self.standing = self.standing or {}
        completes = not partial and instance is not None and instance == self.unfinished_instance
        if standing and not completes:
            self.twice = self.twice or (min(self.unfinished, self.first_whole), rank)
        elif not partial and self.first_whole != NEVER:
            self.twice = self.twice or (self.first_whole, rank)
        self.externalized = min(self.externalized, rank)
        standing[instance] = rank
        if partial:
            self.unfinished, self.unfinished_instance = rank, instance
        else:
            self.unfinished, self.unfinished_instance = NEVER, None
            self.first_whole = min(self.first_whole, rank)

    def neutralize(self, rank: int, instance: str | None, partial: bool) -> None:
        standing = self.standing or {}
        if not standing and self.witnessed:
            return  # an undo that lands before its effect takes nothing back
        everything = instance is None or None in standing or not standing
        if partial:
            if everything:
                self.all_cut = rank
            elif instance in standing:
                standing[instance] = rank
            return
        self.neutralized = rank
        if everything:
            self.standing = None
        else:
            standing.pop(instance, None)
        if not self.standing:
            self.unfinished, self.unfinished_instance = NEVER, None

    def conclude(self, events: list[Event]) -> None:
        """With a witness only the world counts. Without one, the runtime is taken at its word."""
        undo = self.undo
        shown = self.went_out
        if not self.twice and self.first_whole < self.unfinished < NEVER:
            # Only now is it known that this part was never removed.
            self.twice = (self.first_whole, self.unfinished)
        last = self.all_cut
        if self.standing:
            ranks = (max(rank, self.all_cut) for rank in self.standing.values())
            last = min(ranks, key=lambda rank: bool(events[rank].get("partial")))
        self.whole = last < 0 or not events[last].get("partial")
        self.undone_in_part = not self.whole and events[last]["event"] == "neutralize"
        if self.standing and not self.undone_in_part:
            shown = last
        if self.witnessed:
            self.stands = bool(self.standing)
            self.proof = (shown,) if self.stands else (shown, self.neutralized)
        elif self.neutralized != NEVER and not self.standing:
            self.stands, self.proof = False, (shown, self.neutralized)
        elif undo and undo.confirmed != NEVER:
            self.stands, self.proof = False, (self.compensated, undo.confirmed)
        elif self.residue != NEVER or (shown != NEVER and self.compensated == NEVER):
            self.stands, self.proof = True, (shown,)
        elif shown != NEVER and undo and undo.refuted:
            self.stands, self.proof = True, (shown, self.compensated, undo.failed)
        elif shown == NEVER and self.refuted:
            self.stands, self.proof = False, (self.failed,)
        if self.stands and self.undone_in_part:
            self.proof += (last,)

    @property
    def lost(self) -> bool:
        """Whether it is shown not to stand, whole, at the end."""
        return self.stands is False or (self.stands is True and not self.whole)

    @property
    def fate(self) -> str:
        """How it was lost, in words."""
        if self.stands:
            return "was undone in part" if self.undone_in_part else "took effect only in part"
        return "never took effect" if self.went_out == NEVER and not self.undo else "was undone"
