"""Judges a cycle's messages by the rows that their handlers and senders wrote.

- twice: a message has more than one row.
- lost: it was acknowledged, or its sender's or handler's row is there, and it neither has a row nor
  waits.
- unwanted: a handler got a message that must never be applied.
- out_of_order: the rows of ordered messages are in another order.
- wrong_answer: a forged, early or replaced envelope got a receipt, a sound one was refused, a
  receipt does not verify, or the tampered record is not held.
- stuck: a minute after the last fault a message still waits, or its sender has no answer.
"""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from ...._core.effect.contract import POST
from ...._core.history import workflow_name
from .. import terms
from ..blows import Dealt
from ..judge import Event, Result
from . import partner
from .journal import Note
from .office import APPLIED, SENT
from .plan import UNWANTED, WORKFLOW, Item, Kind

VIOLATIONS = ("twice", "lost", "unwanted", "out_of_order", "wrong_answer", "stuck")
TAMPERED, REPLY_LOST = "record tampered with", "reply to a transaction's COMMIT lost"
FAULTS = (TAMPERED, REPLY_LOST, *partner.FAULTS)

Copy = tuple[str, str]  # a name, and the try of the transaction that sent it, if one did


@dataclass
class Facts:
    items: list[Item]
    acknowledged: set[Copy]  # for an unwanted one, that its sender has done its part
    entries: list[tuple[str, str, str]]  # oldest first
    unfinished: set[str] = field(default_factory=set)  # in the ledger, and not done
    workflows_open: bool = False
    begun: list[Note] = field(default_factory=list)
    ended: list[Note] = field(default_factory=list)
    injected: Counter[str] = field(default_factory=Counter)
    wrong: list[str] = field(default_factory=list)

    def copies(self, what: str) -> list[Copy]:
        return [(name, attempt) for kind, name, attempt in self.entries if kind == what]


def without_messages(events: list[Event]) -> list[Event]:
    """The checker knows only the provider's effects, and would miss those that send messages."""
    prefix = workflow_name(terms.APP, f"{WORKFLOW}:")
    sends = {event["effect"] for event in events if event.get("tool") == POST.tool}
    return [
        event
        for event in events
        if event.get("effect") not in sends and not event.get("workflow", "").startswith(prefix)
    ]


def judge(result: Result, facts: Facts, dealt: list[Dealt]) -> None:
    applied = facts.copies(APPLIED)
    items = {item.name: item for first in facts.items for item in (first, *first.sequels)}
    owed = _owed(facts, items)
    for violation, problem in _violations(facts, items, owed):
        result.fail(problem, "bus", "violations", violation)
    for name, item in items.items():
        sent = 1 if item.kind in UNWANTED else sum(copy[0] == name for copy in owed)
        result.add("bus", "messages", item.kind, "sent", by=sent)
    for name, _ in applied:
        result.add("bus", "messages", items[name].kind, "applied")
    result.add("bus", "tries", by=len(facts.begun))
    for fault, times in facts.injected.items():
        result.add("bus", "faults", fault, by=times)
    ends = {note.attempt: note.at for note in facts.ended}
    for blow in dealt:
        theirs = (note for note in facts.begun if note.pid in blow.pids)
        hit = any(note.at <= blow.at <= ends.get(note.attempt, math.inf) for note in theirs)
        result.add("bus", "handlers_struck", blow.blow, by=hit)


def _owed(facts: Facts, items: dict[str, Item]) -> set[Copy]:
    promised = {*facts.acknowledged, *facts.copies(SENT)}
    promised |= {(s.name, "") for name, _ in facts.copies(APPLIED) for s in items[name].sequels}
    return {copy for copy in promised if items[copy[0]].kind not in UNWANTED}


def _violations(facts: Facts, items: dict[str, Item], owed: set[Copy]) -> Iterator[tuple[str, str]]:
    applied = Counter(facts.copies(APPLIED))
    for (name, _), times in applied.items():
        if times > 1:
            yield "twice", f"The message {name} was applied {times} times."
    for name, _ in sorted(owed - applied.keys()):
        pending = facts.workflows_open and items[name].kind in (Kind.STAGED, Kind.STARTED)
        if pending or name in facts.unfinished:
            yield "stuck", f"The message {name} has still not been applied."
        else:
            yield "lost", f"The message {name} was acknowledged, and nothing came of it."
    unsent = {item.name for item in facts.items if item.kind != Kind.TAMPERED}
    unsent -= {name for name, _ in facts.acknowledged}
    for name in sorted(unsent):
        yield "stuck", f"The sender of the message {name} never got an answer."
    seen = {note.name for note in facts.begun if items[note.name].kind in UNWANTED}
    # One whose sender is still waiting may well have arrived.
    for name in sorted(seen | {name for name, _ in applied.keys() - owed} - unsent):
        yield "unwanted", f"A handler got the message {name} ({items[name].kind}), which was void."
    for line in sorted({item.line for item in items.values()} - {""}):
        order = [name for name, _ in applied if items[name].line == line]
        if order != sorted(order):
            yield "out_of_order", f"Ordered messages were applied as {', '.join(order)}."
    for problem in facts.wrong:
        yield "wrong_answer", problem
