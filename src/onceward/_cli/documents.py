"""What `show --json` prints. The text is drawn from the same document, so the two agree."""

import math
from collections import Counter
from dataclasses import asdict
from typing import Any

from .._core import release
from .._core.contract import Contract
from .._core.effect import BARE, Effect
from .._core.holds import moment
from .._core.identity import canonical, sent_id
from .._core.parts import DROPPED, Parts
from .._core.pruned import Pruned
from .._core.records import Now
from .._core.steps import awaits_approval
from .._core.workflow import Workflow
from .._runtime.accounts import Account

Document = dict[str, Any]

# The properties that an undo cannot have, and the one that only an undo can.
_OF_TOOLS = ("quote", "expires_in", "resource", "commutes", "visible")
_OF_UNDOS = ("verify",)


def account(found: Account) -> Document:
    status, workflow = found.status, found.workflow or Workflow()
    work = _Work(found.outermost or Workflow(), found.part)
    return {
        "kind": found.kind,
        "id": status.id,
        "app": found.app or None,
        "state": status.state,
        "args": found.args,
        "result": status.result,
        "cause": status.cause,
        "require": list(workflow.policy.require),
        "part_of": workflow.parent,
        "pruned": pruned(workflow.pruned),
        "residue": [asdict(item) for item in status.residue],
        "exposed": [asdict(item) for item in status.exposed],
        "depends_on": work.dependencies(),
        "resources": [line._asdict() for line in found.resources],
        "parts": work.parts(),
        "effects": [_effect(e, work.parts_with(e.id), found.now) for e in found.effects],
        "staged": work.staged(),
        "holds": [asdict(hold) for hold in status.holds],
        "faults": found.faults,
    }


class _Work:
    """What a workflow's stream says of all of it, or of one part. Parts are numbered: 1, 1.1, 2."""

    def __init__(self, workflow: Workflow, top: str) -> None:
        self._workflow = workflow
        self._numbers = {top: ""}
        counts: Counter[str] = Counter()
        for name, part in workflow.parts.all.items():
            if part.parent in self._numbers:
                counts[part.parent] += 1
                number = f"{self._numbers[part.parent]}.{counts[part.parent]}"
                self._numbers[name] = number.removeprefix(".")
        self._askers: dict[str, dict[str, None]] = {}
        for ask in workflow.asks.values():
            if number := self._numbers.get(ask.part, ""):
                self._askers.setdefault(ask.effect_id, {})[number] = None

    def parts_with(self, effect_id: str) -> list[str]:
        return list(self._askers.get(effect_id, ()))

    def parts(self) -> list[Document]:
        parts = self._workflow.parts
        return [_part(parts, name, number) for name, number in self._numbers.items() if number]

    def staged(self) -> list[Document]:
        """Those that have not been asked for yet."""
        return [
            {
                "tool": request.contract.tool,
                "key": request.key,
                "args": request.args,
                "resource": request.resource,
                "approval": request.approval,
                "part": self._numbers[part] or None,
            }
            for slot, (_, request, part) in self._workflow.staged.items()
            if slot not in self._workflow.asks and part in self._numbers
        ]

    def dependencies(self) -> list[Document]:
        own = (d for d in self._workflow.depends if d.part in self._numbers)
        return [
            {"workflow_id": on, "how": how, "effect_ids": list(effects)}
            for on, how, effects in dict.fromkeys((d.on, d.how, d.effects) for d in own)
        ]


def pruned(found: Pruned | None) -> Document | None:
    return {"at": moment(found.at), "archive": found.archive} if found else None


def _part(parts: Parts, name: str, number: str) -> Document:
    part = parts.all[name]
    kind, state = "nested workflow", part.state
    if f"{name}/0" in parts.all:
        kind = "speculation"
    elif part.parent and name.startswith(f"{part.parent}/"):
        kind, state = "branch", "won" if state == "returned" else state
    cause = part.cause["message"] if part.state in DROPPED else None
    return {"part": number, "kind": kind, "workflow_id": part.id, "state": state, "cause": cause}


def _effect(effect: Effect, parts: list[str], now: Now) -> Document:
    look, is_undo = effect.look, effect.id.endswith("u")
    members = () if is_undo else effect.members
    reserved = effect.contract.expires_in is not None and effect.state == "confirmed"
    return {
        "id": effect.id,
        "tool": effect.contract.tool,
        "key": effect.key,
        "tenant": effect.tenant,
        "state": effect.state,
        "workflow_ids": [member for member in members if not member.startswith(BARE)],
        "parts": parts,
        "args": effect.args,
        "result": effect.result,
        "unstorable": effect.unstorable,
        "refusal": effect.refusal or None,
        "dispute": effect.dispute,
        "decided_by": effect.decided_by,
        "resource": effect.resource,
        "approval": _approval(effect, now),
        "expires": moment(release.expires(effect)) if reserved else None,
        "verified": effect.verified,
        "reactions": list(effect.reactions),
        "pruned": pruned(effect.pruned),
        "contract": _contract(effect.contract, _OF_TOOLS if is_undo else _OF_UNDOS),
        "attempts": [
            {
                "number": attempt.number,
                "sent_id": sent_id(effect.id, attempt.round),
                "started": moment(attempt.started),
                "seen": attempt.seen,
                "note": attempt.note or None,
                "proof": attempt.proof,
            }
            for attempt in effect.attempts
        ],
        "last_look": look
        and {
            "hook": look.hook,
            "at": moment(look.at),
            "seen": look.seen,
            "note": look.note or None,
        },
        "reports": [
            {
                "message": report.message,
                "producer": report.producer,
                "sent_id": sent_id(effect.id, report.round),
                "at": moment(report.at),
                "seen": report.seen,
                "result": report.result,
                "note": report.note or None,
            }
            for report in effect.reports
        ],
        "undo": effect.undo and _effect(effect.undo, [], now),
    }


def _approval(effect: Effect, now: Now) -> Document | None:
    if (approval := effect.approval) is None:
        return None
    first = (approval.replaced or {}).items()
    return {
        "waiting": awaits_approval(effect, now),
        "reason": approval.reason,
        "by": approval.by,
        "expires": None if approval.until == math.inf else moment(approval.until),
        "corrected_by": approval.corrected_by,
        "corrected_from": {
            n: old for n, old in first if canonical(old) != canonical(effect.args[n])
        },
        "fixed": [name for name in effect.args if name in approval.fixed or approval.checked_in],
    }


def _contract(contract: Contract, left_out: tuple[str, ...]) -> Document:
    values = {**vars(contract), "undo": contract.undo and contract.undo.tool}
    return {
        name: {"value": values[name], "basis": basis}
        for name, basis in contract.basis().items()
        if name not in left_out
    }
