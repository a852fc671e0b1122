"""What `show --json` prints. The text is drawn from the same document, so the two agree."""

import math
from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

from .._core.effect.contract import Contract
from .._core.effect.state import BARE, Effect
from .._core.effect.steps import awaits_approval
from .._core.events import Event, signalling
from .._core.records.identity import canonical, sent_id
from .._core.records.pruned import Pruned
from .._core.records.types import Now
from .._core.safety.holds import moment
from .._core.workflow import awaited, release
from .._core.workflow.outline import Outline
from .._core.workflow.state import Workflow
from .._ops.ledger import Account, Queue, Run

Document = dict[str, Any]

# The properties that an undo cannot have, and the one that only an undo can.
_OF_TOOLS = ("quote", "expires_in", "resource", "commutes", "visible")
_OF_UNDOS = ("verify",)


def account(found: Account) -> Document:
    status, workflow, outline = found.status, found.workflow or Workflow(), found.outline
    runs = found.runs_by_effect()
    return {
        "kind": found.kind,
        "id": status.id,
        "app": found.app or None,
        "state": status.state,
        "args": found.args,
        "result": status.result,
        "cause": status.cause,
        "version": awaited.version(workflow),
        "schedule": found.schedule and found.schedule.text,
        "waits": waits(status.waits),
        "signals": [asdict(signal) for signal in status.signals],
        "require": list(workflow.policy.require),
        "part_of": workflow.parent,
        "pruned": pruned(workflow.pruned),
        "residue": [asdict(item) for item in status.residue],
        "exposed": [asdict(item) for item in status.exposed],
        "depends_on": [
            {"workflow_id": on.on, "how": on.how, "effect_ids": list(on.effects)}
            for on in outline.dependencies()
        ],
        "resources": [_resource(line) for line in found.resources],
        "runs": [_run(run) for run in found.runs],
        "parts": _parts(outline),
        "effects": [_effect(found, effect, runs.get(effect.id, [])) for effect in found.effects],
        "unread": found.unread,
        "staged": [
            {
                "tool": request.contract.tool,
                "key": request.key,
                "state": state,
                "args": request.args,
                "resource": request.resource,
                "approval": request.approval,
                "part": part,
            }
            for request, part, state in outline.staged()
        ],
        "holds": [asdict(hold) for hold in status.holds],
        "faults": found.faults,
    } | _flow(found)


def _flow(found: Account) -> Document:
    """Only where there is something to tell."""
    flow = found.flow
    diffs = [{"folder": folder, "diff": diff} for folder, diff in flow.diffs]
    carried = [{"tool": one.tool, "from": one.sources} for one in flow.unsent if one.sources]
    return {"flow": {"diffs": diffs, "carried": carried}} if diffs or carried else {}


def waits(found: Iterable[awaited.Wait]) -> list[Document]:
    return [asdict(wait) | {"text": str(wait)} for wait in found]


def pruned(found: Pruned | None) -> Document | None:
    if found is None:
        return None
    told = {"at": moment(found.at), "archive": found.archive or None}
    return told | ({"erasure": found.erasure} if found.erasure else {})


def events(found: list[Event]) -> list[Document]:
    return [
        {"at": moment(e.at), "record": e.record, "text": e.text, "by": e.by, "note": e.note or None}
        for e in found
        if not e.attempt
    ]


def _resource(line: Queue) -> Document:
    parties = {"held_by": line.held_by, "waiting": line.waiting}
    return {"name": line.name, **(parties if line.trusted else dict.fromkeys(parties))}


def _run(run: Run) -> Document:
    workflow = run.workflow
    return {
        "run": workflow.number,
        "state": run.state,
        "begun": moment(workflow.begun) if workflow.begun else None,
        "args": workflow.args,
        "cause": run.cause,
        "part_of": workflow.parent,
        "residue": [asdict(item) for item in run.residue],
        "parts": _parts(run.outline),
        "effect_ids": run.outline.effect_ids,
        "taken": [asdict(signal) for signal in run.taken],
        "events": events(run.events),
    }


def _parts(outline: Outline) -> list[Document]:
    return [
        {"part": number, "kind": kind, "workflow_id": id, "state": state, "cause": cause}
        for number, kind, id, state, cause, _ in outline.parts()
    ]


def _effect(found: Account, effect: Effect, runs: list[Run]) -> Document:
    look, is_undo = effect.look, effect.id.endswith("u")
    members = () if is_undo else effect.members
    reserved = effect.contract.expires_in is not None and effect.state == "confirmed"
    return {
        "id": effect.id,
        "tool": effect.contract.tool,
        "key": effect.key,
        "tenant": effect.tenant,
        "state": found.state_of(effect),
        "trusted": found.trusts(effect),
        "runs": [run.workflow.number for run in runs],
        "workflow_ids": [member for member in members if not member.startswith(BARE)],
        "unlisted": effect.unlisted,
        "parts": runs[-1].outline.parts_with(effect.id) if runs else [],
        "args": effect.args,
        "signal": (sent := signalling(effect)) and sent._asdict(),
        "result": effect.result,
        "unstorable": effect.unstorable,
        "refusal": effect.refusal or None,
        "dispute": effect.dispute,
        "decided_by": effect.decided_by,
        "resource": effect.resource,
        "approval": _approval(effect, found.now),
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
                "completes": attempt.number in effect.completions,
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
        "events": events(found.events[effect.id]),
        "undo": effect.undo and _effect(found, effect.undo, []),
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
