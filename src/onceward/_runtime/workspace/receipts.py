"""The writes of a gateway's clients in one workspace, by which their next calls are judged.

A write's receipt is a part of the snapshot after it, so neither is there without the other. Its
caller has missed the outcome unless a gateway has since noted that it was heard.
"""

from __future__ import annotations

import json
import time
from collections.abc import Collection
from typing import TYPE_CHECKING, NamedTuple

from ..._core.dedup import dedup
from ..._core.dedup.dedup import Action, Earlier, Nature
from ..._core.dedup.series import SeriesEntry
from ..._core.effect.contract import Contract
from ..._core.effect.state import Effect
from ..._core.records.types import Json

if TYPE_CHECKING:
    from ..._workspace.files import Files

CALLING = "calling"
LONGEST_TASK = 3600.0

_CALLED, _HEARD = "called", "heard "


class Asked(NamedTuple):
    entry: SeriesEntry
    nature: Nature
    window: float
    gateway: str
    ticket: str  # of this one request
    at: float


class Receipt(NamedTuple):
    ticket: str
    gateway: str
    client: str | None
    tool: str
    fingerprint: str
    token: str
    outcome: str  # `refused` if it has changed no file
    at: float


class Heard(NamedTuple):
    """The tickets of the writes of which one reply tells."""

    answered: Collection[str] = ()
    told: Collection[str] = ()  # as the reason why another call is turned back


class Judged(NamedTuple):
    action: Action
    earlier: list[tuple[Receipt, Json]]  # what stops the call, each with its reply
    heard: Heard


def judge(files: Files, call: Asked, waiting: Collection[str]) -> Judged:
    """`waiting` has the tickets whose callers are still there, and have no reply yet."""
    points, entry, now = files.points, call.entry, time.time()
    receipts = [Receipt(*json.loads(point.note)) for point in points.all_named(_CALLED)]
    heard = [Heard(*json.loads(value)) for value in points.facts(_HEARD)]
    answered = {*waiting, *(ticket for one in heard for ticket in one.answered)}
    told = {ticket for one in heard for ticket in one.told}
    missed = {r.ticket for r in receipts if r.client == entry.client} - answered
    untold = missed - told
    doubts = [r.at for r in receipts if r.ticket in untold and r.outcome != "refused"]

    def standing(old: Receipt) -> Earlier:
        is_same, is_own = old.fingerprint == entry.fingerprint, old.client == entry.client
        is_beside = old.at > call.at or old.ticket in waiting
        is_this_one = is_beside or bool(old.token and old.token == entry.token)
        is_in_task = any(abs(at - old.at) < LONGEST_TASK for at in doubts)
        effect = Effect(old.ticket, Contract(old.tool), None, None, "", old.at)
        effect.outcome = old.outcome
        return Earlier(
            effect,
            same=is_same,
            alike=is_own and old.tool == entry.tool,
            overlapped=is_beside,
            missed=old.ticket in missed or (is_same and is_own and is_this_one),
            # Another gateway may have died between its note and its reply.
            recent=now - old.at < call.window or old.gateway != call.gateway,
            overtaken=old is not receipts[-1],
            rerun=is_in_task if is_own else old.ticket not in answered,
            told=old.ticket in told,
        )

    same = [r for r in receipts if r.fingerprint == entry.fingerprint]
    same = [r for r in same if r.token and r.token == entry.token] or same
    others = [r for r in receipts if r.tool == entry.tool and r.fingerprint != entry.fingerprint]
    earlier = [*map(standing, (*others, *same[-1:]))]
    action, ticket = dedup.judge(earlier, call.nature)
    tickets, news = [ticket], Heard([ticket])
    if action == "go":
        tickets, news = [], Heard([call.ticket])
    elif action in ("tell", "warn"):
        tickets = [effect.id for effect in dedup.objections(earlier, call.nature)]
        news = Heard(told=tickets)
    elif action != "join":
        news = Heard()
    named = (r for r in receipts if r.ticket in tickets)
    return Judged(action, [(r, json.loads(points.fact(f"reply {r.ticket}"))) for r in named], news)


def keep(files: Files, call: Asked, reply: Json, is_error: bool) -> None:
    """Makes the write that is under way stand."""
    points, copy, entry = files.points, files.copy(""), call.entry
    before, tree = points.named(CALLING), copy.snapshot()
    outcome = "uncertain" if is_error else "confirmed"
    outcome = outcome if before and before.tree != tree else "refused"
    what = entry.client, entry.tool, entry.fingerprint, entry.token
    receipt = Receipt(call.ticket, call.gateway, *what, outcome, time.time())
    with points.together():
        points.note(f"reply {call.ticket}", json.dumps(reply))
    copy.mark(_CALLED, entry.tool, note=json.dumps(receipt), ends=CALLING, tree=tree)


def note(files: Files, call: Asked, heard: Heard) -> None:
    with files.mutex, files.points.together():
        files.points.note(_HEARD + call.ticket, json.dumps(heard))
