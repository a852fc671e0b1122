"""What a record changes about its effect. Those that concern the whole key are in `key`."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from ..records import on_effect
from ..records.kind import By, Empty
from ..records.types import Fact, Impossible, Json
from .contract import Contract
from .state import Effect
from .traces import Approval, Attempt, Look, Report, Suspicion


def _revise(effect: Effect, number: int, **changes: Json) -> None:
    attempts = list(effect.attempts)
    attempts[number - 1] = attempts[number - 1]._replace(**changes)
    effect.attempts = tuple(attempts)


def _close(effect: Effect, numbers: list[int], proof: str) -> None:
    for number in numbers:
        _revise(effect, number, proof=proof)


def _confirm(effect: Effect, body: on_effect.Result, fact: Fact) -> None:
    if effect.outcome != "confirmed" or (effect.result is None and "result" in body):
        effect.result, effect.unstorable = body.get("result"), body.get("unstorable")
        if effect.vouched:
            effect.vouched = ""
    effect.outcome, effect.partial, effect.confirmed_at = "confirmed", False, fact.at


def _conclude(effect: Effect) -> None:
    """A refusal is the effect's outcome only once no other attempt is in doubt."""
    if effect.outcome or not effect.attempts or effect.doubts:
        return
    if erred := effect.erred:
        effect.outcome, effect.refusal = "uncertain", erred.note
    elif effect.attempts[-1].seen == "refused" and not effect.barred:
        effect.outcome, effect.refusal = "refused", effect.attempts[-1].note


def begin(effect: Effect, body: on_effect.Intent, fact: Fact) -> None:
    if "resource" in body:
        effect.resource = body["resource"]
    if "tenant" in body:
        effect.tenant = body["tenant"]
    if "defaulted" in body:
        effect.defaulted = body["defaulted"]
    if "until" in body:
        _enrol(effect, body, fact)
        _on_attempt(effect, {"until": body["until"]}, fact)
    else:
        effect.members.clear()
        _on_joined(effect, body, fact)


def _enrol(effect: Effect, body: on_effect.Joined, fact: Fact) -> None:
    if "waits" in body:
        # A call from another worker may be the retry of one whose death nobody has seen yet.
        others = (member for member, epoch in effect.waiting.items() if epoch != fact.epoch)
        replaced = body.get("retries") or next(others, None)
        rest = {member: epoch for member, epoch in effect.waiting.items() if member != replaced}
        effect.waiting = {**rest, body["by"]: fact.epoch}
    if "send_by" in body or effect.send_by:
        effect.send_by = {**effect.send_by, body["by"]: body.get("send_by", math.inf)}


def _on_attempt(effect: Effect, body: on_effect.Attempt, fact: Fact) -> None:
    stopped = effect.outcome or effect.dispute or (effect.suspicion and effect.quarantined)
    if stopped or effect.pruned or not (effect.wanted or effect.doubts):
        raise Impossible(f"an attempt at {effect.id}, which is {effect.state}")
    if effect.deferred:
        effect.deferred = False
    if effect.attempts:
        effect.code, effect.reprieved, effect.listed = body.get("code", ""), False, None
    number = len(effect.attempts) + 1
    if "completes" in body:
        _close(effect, [attempt.number for attempt in effect.doubts], "found")
        effect.completions += (number,)
    elif effect.barred:
        effect.round, effect.barred = effect.round + 1, False
    effect.attempts += (Attempt(number, effect.round, fact.epoch, fact.at, body["until"]),)


def _on_extended(effect: Effect, body: on_effect.Extended, fact: Fact) -> None:
    until = max(body["until"], effect.attempts[body["attempt"] - 1].until)
    _revise(effect, body["attempt"], until=until, idle=body["idle"])


def _on_observed(effect: Effect, body: on_effect.Observed, fact: Fact) -> None:
    earlier, later = effect.attempts[: body["attempt"] - 1], effect.attempts[body["attempt"] :]
    old = effect.attempts[len(earlier)]
    seen = (body["seen"], fact.at, body.get("ended"), body.get("note", ""))
    new = Attempt(*old[:5], *seen, body.get("retry_after", 0.0), old.proof)
    effect.attempts = (*earlier, new, *later)
    if effect.queued:
        effect.queued = False
    if "lost" in body:
        effect.losses = (*effect.losses, effect.code) if old.seen is None else ()
    elif effect.losses and not later and new.seen != "not_sent":
        effect.losses = ()
    if "misfit" in body and effect.approval:
        _take_correction_back(effect, effect.approval, new.note)
    _weigh(effect, body, fact)


def tell_callers(effect: Effect, fact: Fact) -> None:
    """A caller in another worker may have died. One that gets the outcome says so."""
    _miss(effect, *(member for member, epoch in effect.waiting.items() if epoch != fact.epoch))
    effect.waiting = {}


def _miss(effect: Effect, *members: str) -> None:
    effect.missed = [
        m for m in dict.fromkeys((*effect.missed, *members)) if m not in effect.retried
    ]


def _take_correction_back(effect: Effect, approval: Approval, why: str) -> None:
    reason = f"the correction by {approval.corrected_by} was not sent. {why.removesuffix('.')}"
    effect.args = approval.replaced
    effect.approval = Approval(reason, approval.fixed, checked_in=approval.checked_in)


def _on_looked(effect: Effect, body: on_effect.Looked, fact: Fact) -> None:
    note = body.get("note", "")
    effect.look = Look(
        body["hook"], body["seen"], body["began"], fact.at, len(effect.attempts), note
    )
    _weigh(effect, body, fact)
    if effect.outcome == "uncertain" and not effect.erred:
        effect.outcome = "refused"


def _on_reported(effect: Effect, body: on_effect.Reported, fact: Fact) -> None:
    said = (body["round"], body["seen"], body.get("result"), body.get("note", ""))
    report = Report(body["message"], body["producer"], *said, fact.at, len(effect.attempts))
    effect.reports += (report,)
    _weigh(effect, body, fact)


def _weigh(effect: Effect, body: on_effect.Evidence, fact: Fact) -> None:
    if "closes" in body:
        _close(effect, body["closes"], body["proof"])
    if "dispute" in body:
        effect.dispute = body["dispute"]
    if "error" in body:
        effect.error = body["error"]
    if body["seen"] == "confirmed":
        _confirm(effect, body, fact)
    elif body.get("proof") == "stored":
        effect.outcome, effect.refusal = "refused", body.get("note", "")
    else:
        effect.partial = effect.partial or (body["seen"] == "partial" and not effect.outcome)
        effect.troubled = effect.troubled or fact.at
        _conclude(effect)


def _on_listed(effect: Effect, body: on_effect.Listed, fact: Fact) -> None:
    effect.listed, effect.dispute, effect.troubled = body["rows"], body["dispute"], fact.at


def _on_voiding(effect: Effect, body: Empty, fact: Fact) -> None:
    effect.barred = True


def _on_decided(effect: Effect, body: on_effect.Decided, fact: Fact) -> None:
    if not body["happened"] and (effect.partial or effect.outcome == "confirmed"):
        effect.barred = True  # the provider may remember this id, and replay its answer
    effect.dispute, effect.decided_by, effect.partial, effect.losses = None, body["by"], False, ()
    seen = "" if "undo_in_doubt" in body else "clear"
    effect.suspicion = effect.suspicion and effect.suspicion._replace(seen=seen, note="")
    if "strays" not in body:
        _close(effect, [a.number for a in effect.doubts], "found" if body["happened"] else "denied")
    if body["happened"]:
        if "result" in body:
            effect.result, effect.unstorable, effect.vouched = body["result"], None, "given"
        elif effect.outcome != "confirmed":
            effect.vouched = "missing"
        effect.outcome, effect.confirmed_at = "confirmed", fact.at
        return
    effect.troubled, effect.vouched = fact.at, ""
    if erred := effect.erred:
        _close(effect, [erred.number], "denied")
        effect.outcome, effect.refusal = "refused", erred.note
        effect.result = effect.unstorable = None
    elif effect.outcome == "confirmed":
        effect.outcome = effect.result = effect.unstorable = effect.verified = None
        if effect.undo:
            effect.undo.members.clear()
    if effect.pruned and not effect.outcome:
        effect.outcome, effect.refusal = "refused", f"{body['by']} said that it did not happen"
    _conclude(effect)


def _on_misfit(effect: Effect, body: on_effect.Misfit, fact: Fact) -> None:
    """A worker with the tool's code cannot use what a person said of the result."""
    effect.result, effect.unstorable = None, body["why"]


def _on_continued(effect: Effect, body: on_effect.Continued, fact: Fact) -> None:
    effect.reprieved, effect.troubled = True, fact.at


def _on_missed(effect: Effect, body: By, fact: Fact) -> None:
    _miss(effect, body["by"])


def _on_heard(effect: Effect, body: By, fact: Fact) -> None:
    effect.missed = [member for member in effect.missed if member != body["by"]]


def _on_amended(effect: Effect, body: on_effect.Amended, fact: Fact) -> None:
    effect.contract = Contract.read(body["contract"])


def _on_joined(effect: Effect, body: on_effect.Joined, fact: Fact) -> None:
    by, effect.accepted_by = body["by"], None
    _enrol(effect, body, fact)
    if "retries" in body:
        effect.retried = (*effect.retried, body["retries"])
        effect.missed = [member for member in effect.missed if member != body["retries"]]
    if "secret" in body:
        effect.contract = effect.contract.hiding(body["secret"])
    effect.members[by] = (effect.members.get(by) or None) if body.get("parked") else True
    if "approval" in body and not (effect.approval or effect.outcome):
        effect.approval = Approval(body["approval"], tuple(body["fixed"]))
    if body.get("checked") and effect.approval:
        effect.approval = effect.approval._replace(checked_in=by)


def _on_approved(effect: Effect, body: on_effect.Approved, fact: Fact) -> None:
    if effect.approval is None or effect.outcome or effect.doubts:
        raise Impossible(f"an approval of {effect.id}, which is {effect.state}")
    until = body.get("until", math.inf)
    effect.approval = effect.approval._replace(by=body["by"], at=fact.at, until=until)
    if "args" in body:
        effect.approval = effect.approval._replace(corrected_by=body["by"])
        if effect.approval.replaced is None:
            askers = tuple(effect.members)
            effect.approval = effect.approval._replace(replaced=effect.args, askers=askers)
        # A provider that has seen this id with other arguments would turn it down.
        effect.args, effect.barred = body["args"], effect.barred or bool(effect.attempts)


def _on_denied(effect: Effect, body: on_effect.Denied, fact: Fact) -> None:
    if effect.approval is None or effect.outcome or effect.doubts:
        raise Impossible(f"a denial of {effect.id}, which is {effect.state}")
    why = f": {body['reason']}" if body.get("reason") else ""
    effect.outcome, effect.refusal = "refused", f"{body['by']} denied it{why}"
    effect.decided_by = body["by"]


def _on_verified(effect: Effect, body: on_effect.Verified, fact: Fact) -> None:
    note = body.get("note", "")
    effect.look = Look("verify", body["seen"], fact.at, fact.at, len(effect.attempts), note)
    effect.verified, effect.decided_by = body.get("gone"), body.get("by", effect.decided_by)
    effect.troubled = effect.troubled or fact.at


def _on_reacted(effect: Effect, body: on_effect.Remark, fact: Fact) -> None:
    effect.reactions += (f"{body['by']} ({body['note']})" if body.get("note") else body["by"],)


def _on_deferred(effect: Effect, body: Empty, fact: Fact) -> None:
    effect.deferred, effect.queued = True, False


def _on_queued(effect: Effect, body: Empty, fact: Fact) -> None:
    effect.deferred, effect.queued = False, True


def _on_unqueued(effect: Effect, body: Empty, fact: Fact) -> None:
    effect.queued = False


def _on_suspected(effect: Effect, body: on_effect.Suspected, fact: Fact) -> None:
    since = min(body["since"], effect.suspicion.since) if effect.suspicion else body["since"]
    effect.suspicion = Suspicion(body["began"], since, body["until"], body["blind"])
    effect.queued = False


def _on_surveyed(effect: Effect, body: on_effect.Surveyed, fact: Fact) -> None:
    if not (effect.suspicion and effect.quarantined):
        raise Impossible(f"a survey of {effect.id}, which is {effect.state}")
    seen, note = body["seen"], body.get("note", "")
    effect.decided_by = body.get("by", effect.decided_by)
    if seen == "confirmed":
        _confirm(effect, body, fact)
        effect.suspicion = Suspicion(*effect.suspicion[:4])  # now its undo is in question
        return
    if seen == "refused" and not effect.doubts:
        effect.outcome, effect.refusal = "refused", note
    elif seen == "undone" and effect.contract.undo:
        _confirm(_open_undo(effect, effect.contract.undo, fact), body, fact)
        effect.refusal = "it happened and was undone, in records that the ledger has lost"
    seen = "clear" if seen in ("refused", "undone") else seen
    asked_at = body.get("began", fact.at)
    effect.suspicion = Suspicion(*effect.suspicion[:4], seen, note, asked_at, fact.at)


def _on_noted(effect: Effect, body: on_effect.Noted, fact: Fact) -> None:
    """Changes nothing. It names a workflow or a conversation whose hold rests on it."""


def _on_prompted(effect: Effect, body: By, fact: Fact) -> None:
    effect.prompted = fact.at


def _on_accepted(effect: Effect, body: on_effect.Remark, fact: Fact) -> None:
    effect.accepted_by = body["by"]


def _on_lapsed(effect: Effect, body: on_effect.Lapsed, fact: Fact) -> None:
    effect.lapsed = body["at"]


def _on_withdrawn(effect: Effect, body: on_effect.Withdrawn, fact: Fact) -> None:
    effect.members[body["by"]] = False


def _on_left(effect: Effect, body: By, fact: Fact) -> None:
    del effect.members[body["by"]]


def _on_undoing(effect: Effect, body: Empty, fact: Fact) -> None:
    spared = effect.members or effect.undo or effect.pruned
    if effect.state != "confirmed" or spared or not effect.contract.undo:
        raise Impossible(f"an undo of {effect.id}, which is {effect.state} or still shared")
    _open_undo(effect, effect.contract.undo, fact)


def _open_undo(effect: Effect, contract: Contract, fact: Fact) -> Effect:
    effect.undo = Effect(effect.id + "u", contract, effect.key, effect.args, "undo", fact.at)
    effect.undo.tenant = effect.tenant
    return effect.undo


CHANGES: Mapping[str, Callable[[Effect, Any, Fact], None]] = dict(
    [
        on_effect.ATTEMPT.read_by(_on_attempt),
        on_effect.EXTENDED.read_by(_on_extended),
        on_effect.OBSERVED.read_by(_on_observed),
        on_effect.LOOKED.read_by(_on_looked),
        on_effect.REPORTED.read_by(_on_reported),
        on_effect.LISTED.read_by(_on_listed),
        on_effect.VOIDING.read_by(_on_voiding),
        on_effect.DECIDED.read_by(_on_decided),
        on_effect.MISFIT.read_by(_on_misfit),
        on_effect.CONTINUED.read_by(_on_continued),
        on_effect.MISSED.read_by(_on_missed),
        on_effect.HEARD.read_by(_on_heard),
        on_effect.AMENDED.read_by(_on_amended),
        on_effect.JOINED.read_by(_on_joined),
        on_effect.APPROVED.read_by(_on_approved),
        on_effect.DENIED.read_by(_on_denied),
        on_effect.VERIFIED.read_by(_on_verified),
        on_effect.REACTED.read_by(_on_reacted),
        on_effect.DEFERRED.read_by(_on_deferred),
        on_effect.QUEUED.read_by(_on_queued),
        on_effect.UNQUEUED.read_by(_on_unqueued),
        on_effect.SUSPECTED.read_by(_on_suspected),
        on_effect.SURVEYED.read_by(_on_surveyed),
        on_effect.NOTED.read_by(_on_noted),
        on_effect.PROMPTED.read_by(_on_prompted),
        on_effect.ACCEPTED.read_by(_on_accepted),
        on_effect.LAPSED.read_by(_on_lapsed),
        on_effect.WITHDRAWN.read_by(_on_withdrawn),
        on_effect.LEFT.read_by(_on_left),
        on_effect.UNDOING.read_by(_on_undoing),
    ]
)
