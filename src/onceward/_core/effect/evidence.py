"""What a reply, a lookup, a void, a message or a person proves. Each becomes one record."""

from typing import NamedTuple

from ..errors import Conflict
from ..messaging.message import Message
from ..records import on_effect
from ..records.identity import canonical, same
from ..records.types import Json, Now, Record
from ..safety import secrets
from .state import Effect
from .steps import WAIT, awaits_approval, can_survey, forgotten_at, held_at, settles
from .traces import Attempt


class Reply(NamedTuple):
    """How a call of a tool or of one of its hooks ended."""

    # confirmed, refused, not_sent, pending, absent, partial, gone, stands, uncertain or unknown
    seen: str
    note: str = ""
    result: Json = None
    unstorable: str | None = None
    stored: bool = False
    retry_after: float = 0.0
    error: Json = None  # a refusal or an uncertain error in full, to be shown again
    misfit: str = ""  # what a person gave that kept it from being sent: correction or result
    masked: bool = False  # what was raised quotes an omitted value, which the note leaves out
    is_own_pause: bool = False  # `retry_after` says nothing of other effects


def observed(effect: Effect, number: int, reply: Reply, ended: float | None) -> Record:
    """The reply to an attempt, however late. `ended` is None if its call still runs."""
    attempt = effect.attempts[number - 1]
    if ended is not None and ended > attempt.until:
        attempt = attempt._replace(until=ended)  # its request may have left as late as that
    if effect.partial and attempt.open and reply.seen in ("refused", "not_sent", "uncertain"):
        # It failed only after a part had happened.
        reply = Reply("partial", reply.note, retry_after=reply.retry_after)
    body: on_effect.Observed = {"attempt": number, "ended": ended, "seen": reply.seen}
    _add_details(body, effect, reply)
    if reply.retry_after:
        body["retry_after"] = reply.retry_after
    if reply.misfit == "correction" and _is_only_corrected(effect, number):
        body["misfit"] = True
    if reply.seen == "refused" and reply.stored and _speaks_for_all(effect, attempt):
        body |= {"closes": [a.number for a in effect.doubts], "proof": "stored"}
    elif reply.seen in ("unknown", "pending") and ended is not None and _was_found(effect, attempt):
        body |= {"closes": [number], "proof": "found"}
    if dispute := _contradiction(effect, attempt, reply):
        body["dispute"] = dispute
    return on_effect.OBSERVED(effect.id, body)


def lost(effect: Effect, attempt: Attempt, lease_expired: float) -> Record:
    """An attempt whose worker is gone. Its call may have run on until its timeout."""
    reply = Reply("unknown", attempt.note or "its worker was lost")
    record = observed(effect, attempt.number, reply, max(attempt.until, lease_expired))
    return record._replace(body=record.body | {"lost": True})


def _is_only_corrected(effect: Effect, number: int) -> bool:
    """Whether a correction can still be taken back, since nothing was sent with it."""
    corrected = effect.approval is not None and effect.approval.replaced is not None
    untouched = not any(a.may_have_acted for a in effect.attempts if a.number != number)
    return corrected and untouched and number == len(effect.attempts) and not effect.outcome


def misfit(effect: Effect, result: Json, why: str) -> Record | None:
    """That a person's `result` is of no use. None if they, or a reply, have given another since."""
    if not effect.vouched or effect.unstorable or canonical(effect.result) != canonical(result):
        return None
    return on_effect.MISFIT(effect.id, {"why": secrets.of(effect).text(why)})


def continued(effect: Effect, by: str) -> Record:
    """A person's word that an effect may be tried again, although it took workers down."""
    if not effect.crashed or effect.resolved:
        message = f"The effect {effect.id} is not held for a crash. Nothing was recorded."
        raise Conflict(message, effect_id=effect.id)
    return on_effect.CONTINUED(effect.id, {"by": by})


def _speaks_for_all(effect: Effect, attempt: Attempt) -> bool:
    return (
        not (effect.outcome or effect.barred or effect.partial or attempt.ruled_out)
        and effect.deduplicated(attempt)
        and effect.deduplicated(effect.attempts[-1])
    )


def _was_found(effect: Effect, attempt: Attempt) -> bool:
    """Whether the effect was found while this attempt, which alone explains it, still ran."""
    reports = () if effect.dispute else effect.reports
    seen = [finding.seen for finding in (effect.look, *reports) if finding]
    found = effect.outcome == "confirmed" and "confirmed" in seen
    return found and attempt.open and _has_one_cause(effect)


def _has_one_cause(effect: Effect) -> bool:
    causes = [attempt for attempt in effect.attempts if attempt.may_have_acted]
    return len(causes) == 1 and not effect.contract.idempotent


def _contradiction(effect: Effect, attempt: Attempt, reply: Reply) -> str | None:
    if attempt.seen is None and len(effect.attempts) == 1 and not effect.outcome:
        return None
    late = f"a late reply shows that attempt {attempt.number}"
    # What was sent under an earlier id was ruled out or removed before this one was used.
    others = (a for a in effect.attempts if a.number != attempt.number and a.round >= attempt.round)
    explained = any(attempt.may_have_acted for attempt in others)
    if reply.seen in ("refused", "not_sent"):
        if effect.outcome == "confirmed" and not explained:
            return f"{late} did not take effect, but the effect was recorded as having happened"
        return None
    if reply.seen not in ("confirmed", "pending", "partial"):
        return None
    if reply.seen == "pending" and attempt.proof in ("void", "stored"):
        return None  # it was accepted, and then barred or refused
    deduplicated = effect.deduplicated(attempt) and effect.deduplicated(effect.attempts[-1])
    overran = attempt.until > effect.attempts[attempt.number - 1].until
    if attempt.ruled_out:
        harmless = deduplicated or (effect.contract.idempotent and not effect.undo)
        going_on = effect.state not in ("refused", "dropped")
        if not (harmless and going_on and attempt.proof == "absent"):
            again = ", and it was sent again" if attempt.number < len(effect.attempts) else ""
            return f"{late} reached the provider, but it had been ruled out{again}"
    elif effect.reports and _may_be_double(effect, attempt.round, reply):
        return f"{late} took effect, perhaps beside an attempt that had been ruled out"
    elif attempt.number in effect.completions and overran and not attempt.open:
        # It asked what was missing long before, and no provider takes it for a repeat.
        return f"{late} completed it, perhaps after something else had"
    elif deduplicated or not explained:
        pass
    elif effect.undo and effect.undo.attempts and overran:
        return f"{late} took effect, perhaps after the effect was undone"
    elif _was_completed(effect, attempt) and (
        attempt.number == len(effect.attempts) or not overran
    ):
        pass
    elif not effect.contract.idempotent:
        return f"{late} took effect, perhaps a second time: the provider may have forgotten its id"
    return None


def _was_completed(effect: Effect, attempt: Attempt) -> bool:
    """Whether the attempts under its id add up to one effect, each after the last had settled."""
    return any(effect.attempts[n - 1].round == attempt.round for n in effect.completions)


def looked(before: Effect, effect: Effect, hook: str, reply: Reply, span: Now) -> Record | None:
    """The answer of a lookup or void that ran during `span`, and was asked about `before`.

    None if the question has been overtaken, so that the answer may speak of something else.
    """
    body: on_effect.Looked = {"hook": hook, "began": span.earliest, "seen": reply.seen}
    _add_details(body, effect, reply)
    if before.state == "uncertain":
        return _looked_after_error(effect, body, span)
    if _finds_a_later_attempt(before, effect, reply, span):
        return None
    asked = [effect.attempts[attempt.number - 1] for attempt in before.doubts]
    if reply.seen in ("confirmed", "partial") and (denial := _denial(effect, asked)):
        body["dispute"] = f"the {hook} found it, but {denial} that it did not happen"
        return on_effect.LOOKED(effect.id, body)
    doubts = effect.doubts
    if effect.outcome or not doubts or len(effect.attempts) > len(before.attempts):
        return None

    proof = None
    if reply.seen == "confirmed":
        # Finding the effect accounts for an attempt only if nothing else explains it.
        if hook == "void" or (_has_one_cause(effect) and doubts[0].ended is not None):
            proof = "found"
    elif effect.partial:
        pass  # part of it happened, whatever is answered later
    elif reply.seen == "refused" and reply.stored:
        if hook == "void" or len(doubts) == 1 or effect.deduplicated(effect.attempts[-1]):
            proof = "stored"
    elif reply.seen == "absent" and hook == "void":
        proof = "void"
    elif reply.seen == "absent" and _proves_absence(effect, span):
        proof = "absent"
    if proof:
        body |= {"closes": [attempt.number for attempt in doubts], "proof": proof}
    return on_effect.LOOKED(effect.id, body)


def _looked_after_error(effect: Effect, body: on_effect.Looked, span: Now) -> Record | None:
    """Nobody seeks proof after a tool's own error, until its caller asks for the same again."""
    if effect.state != "uncertain" or not (erred := effect.erred):
        return None
    is_absent = settles(effect, erred) <= span.earliest and span.latest < forgotten_at(effect)
    if body["seen"] == "confirmed":
        body |= {"closes": [erred.number], "proof": "found"}
    elif body["seen"] == "absent" and is_absent:
        body |= {"closes": [erred.number], "proof": "absent"}
    return on_effect.LOOKED(effect.id, body)


def _finds_a_later_attempt(before: Effect, effect: Effect, reply: Reply, span: Now) -> bool:
    """Whether it was asked only after a newer attempt had gone out, as by a worker that froze.

    Then that attempt explains what it finds, unless their results differ.
    """
    later = effect.attempts[len(before.attempts) :]
    explained = any(a.may_have_acted and a.started <= span.earliest for a in later)
    known = effect.outcome == "confirmed" and reply.seen == "confirmed"
    return explained and not (known and canonical(reply.result) != canonical(effect.result))


def _denial(effect: Effect, asked: list[Attempt]) -> str | None:
    """Who has ruled the effect out since a lookup or a void was asked about these attempts."""
    if any(attempt.proof == "denied" and attempt.seen != "not_sent" for attempt in asked):
        return "a person had said"
    if effect.outcome != "confirmed" and not any(a.may_have_acted for a in effect.attempts):
        return "another answer had said"
    return None


def _proves_absence(effect: Effect, span: Now) -> bool:
    settled = all(settles(effect, attempt) <= span.earliest for attempt in effect.doubts)
    return settled and span.latest < forgotten_at(effect)


def reported(effect: Effect, round: int, reply: Reply, message: Message) -> Record | None:
    """What a message from outside says of the id that was sent in `round`. None if it is no news.

    It counts as a lookup's answer would, but nobody asked: it may speak of any attempt under that
    id, and may have been on its way for days.

    A success confirms an effect in doubt, though other attempts that may still land stay unsettled.
    It is a dispute if the effect was refused, ruled out, or sent again under a new id. After a
    second send under the same id, it is one if the message arrived before that send or the results
    differ, unless the tool is idempotent or its provider deduplicates.

    A refusal counts if it is of the only attempt that arrived, or the provider deduplicates. It
    then ends the doubt, or disputes a confirmation.
    """
    said = (round, reply.seen, canonical(reply.result), len(effect.attempts))
    for old in effect.reports:
        after = old.after if round == effect.round else len(effect.attempts)
        if (old.round, old.seen, canonical(old.result), after) == said:
            return None
    sent = [attempt for attempt in effect.attempts if attempt.round == round]
    weigh = _reported_refusal if reply.seen == "refused" else _reported_act
    if not sent or (verdict := weigh(effect, sent, reply, message)) is None:
        return None
    body: on_effect.Reported = {
        "message": message.id,
        "producer": message.letter.producer,
        "round": round,
        "seen": reply.seen,
    }
    _add_details(body, effect, reply)
    proof: on_effect.Proof = body
    proof |= verdict
    return on_effect.REPORTED(effect.id, body)


def _reported_act(
    effect: Effect, sent: list[Attempt], reply: Reply, message: Message
) -> on_effect.Proof | None:
    round, doubts = sent[0].round, effect.doubts
    causes = [attempt for attempt in sent if attempt.may_have_acted]
    says = f"the message {message.id} says that it happened"
    if round < effect.round or not (causes and (effect.outcome == "confirmed" or doubts)):
        return {"dispute": f"{says}, but {_conclusion(effect, sent)}"}
    too_early = _predates(message, sent, causes) and not _is_repeatable(effect)
    if too_early or _may_be_double(effect, round, reply):
        return {"dispute": f"{says}, perhaps by an attempt that was ruled out and sent again"}
    if effect.outcome:
        return None
    if reply.seen == "confirmed" and _has_one_cause(effect) and doubts[0].ended is not None:
        return {"closes": [doubts[0].number], "proof": "found"}
    return {}


def _reported_refusal(
    effect: Effect, sent: list[Attempt], reply: Reply, message: Message
) -> on_effect.Proof | None:
    if sent[0].round < effect.round:
        return None
    arrived = [attempt for attempt in sent if attempt.seen != "not_sent"]
    of_the_only = len(arrived) == 1 and not _predates(message, sent, arrived)
    for_all = of_the_only or effect.deduplicated(sent[-1])
    if effect.outcome == "confirmed" and for_all:
        says = f"the message {message.id} says that it was refused"
        return {"dispute": f"{says}, but it was recorded as having happened"}
    if effect.outcome or not effect.doubts:
        return None
    if for_all and not effect.partial:
        return {"closes": [attempt.number for attempt in effect.doubts], "proof": "stored"}
    return {}


def _predates(message: Message, sent: list[Attempt], some: list[Attempt]) -> bool:
    """Whether it arrived before these attempts began, so that it speaks of an earlier one."""
    return sent[0] not in some and all(message.created < attempt.started for attempt in some)


def _is_repeatable(effect: Effect) -> bool:
    return effect.contract.idempotent or effect.deduplicated(effect.attempts[-1])


def _conclusion(effect: Effect, sent: list[Attempt]) -> str:
    """Why none of these attempts was taken to stand."""
    again = ", and it was sent again" if sent[-1].number < len(effect.attempts) else ""
    if any(attempt.proof == "denied" or attempt.may_have_acted for attempt in sent):
        return f"a person had said that it did not{again}"
    if sent[-1].seen == "refused" or sent[-1].proof == "stored":
        return f"it had been refused{again}"
    return f"it had been ruled out{again}"


def _was_repeated(effect: Effect, round: int) -> bool:
    """Whether it was sent again under one id, which was safe only if a ruling was right."""
    if _is_repeatable(effect):
        return False
    return any(a.ruled_out and a.round == round for a in effect.attempts[:-1])


def _may_be_double(effect: Effect, round: int, reply: Reply) -> bool:
    """Attempts under one id can be told apart only by their results."""
    if not (effect.outcome == reply.seen == "confirmed" and _was_repeated(effect, round)):
        return False
    return not same(effect.result, reply.result)


def verified(undo: Effect, reply: Reply, span: Now) -> Record | None:
    """What a verify saw. That the effect still stands is final only once the undo has settled."""
    if undo.state != "verifying":
        return None
    body: on_effect.Verified = {"seen": reply.seen}
    _add_details(body, undo, reply)
    settled = undo.confirmed_at + (undo.contract.settles_in or 0) <= span.earliest
    if reply.seen == "gone" or (reply.seen == "stands" and settled):
        body["gone"] = reply.seen == "gone"
    return on_effect.VERIFIED(undo.id, body)


def decided(
    effect: Effect, happened: bool, result: list[Json], by: str, now: Now, asked: bool = False
) -> Record:
    """A person's word. `result` holds the effect's result if they gave one, or were `asked` to."""
    state = effect.state
    name = f"{effect.contract.tool} (effect {effect.id})"
    if any(attempt.seen is None for attempt in effect.doubts):
        raise Conflict(f"{name} is in flight. Wait for its timeout.", effect_id=effect.id)
    if awaits_approval(effect, now):
        raise Conflict(
            f"{name} has not been sent: it waits for `onceward approve` or `onceward deny`.",
            effect_id=effect.id,
        )
    if state == "quarantined" and effect.outcome and not result:
        # It is known to have happened, so the question is whether it still stands.
        return on_effect.SURVEYED(effect.id, {"seen": "clear" if happened else "undone", "by": by})
    if state == "verifying":
        if now.latest < held_at(effect, WAIT):
            # Until it is a hold, the question that a person was asked is whether it was sent.
            message = f"{name} is confirmed, and is being verified. Nothing was recorded."
            raise Conflict(message, effect_id=effect.id)
        seen = "gone" if happened else "stands"
        return on_effect.VERIFIED(effect.id, {"seen": seen, "gone": happened, "by": by})
    if state == "confirmed":
        # A person can still supply a lost result, or vouch for stray attempts that hold work up.
        supplies = bool(result and (asked or effect.unstorable or effect.vouched == "missing"))
        can_block = effect.undo or effect.resource or effect.id.endswith("u")
        allowed = happened and (supplies or bool(effect.doubts and can_block))
        strays = supplies and bool(effect.doubts)
    else:
        in_doubt = state in ("unknown", "disputed", "uncertain", "quarantined")
        allowed = in_doubt or (state == "ready" and happened)
        # Workers went on sending it while the person looked, so the latest may yet land.
        strays = state == "unknown" and effect.contract.idempotent and len(effect.doubts) > 1
    if not allowed:
        who = f", as {effect.decided_by} decided" if effect.decided_by else ""
        unsent = state in ("ready", "parked")
        standing = "known not to have happened yet" if unsent else f"already {state}"
        raise Conflict(f"{name} is {standing}{who}. Nothing was recorded.", effect_id=effect.id)
    body: on_effect.Decided = {"happened": happened, "by": by}
    if result:
        body["result"] = result[0]
    if happened and leaves_undo_in_doubt(effect):
        body["undo_in_doubt"] = True
    if happened and strays:
        body["strays"] = True
    return on_effect.DECIDED(effect.id, body)


def leaves_undo_in_doubt(effect: Effect) -> bool:
    """That it happened does not say that no lost record undid it.

    Unless a lookup can tell, a person who is shown the quarantine answers for both.
    """
    undo, suspicion = effect.contract.undo, effect.suspicion
    if not (undo and suspicion and effect.quarantined):
        return False
    return bool(effect.dispute) or (undo.lookup and not (effect.outcome or suspicion.blind))


def can_look(effect: Effect) -> bool:
    """Whether there is an open question that the provider can be asked."""
    if effect.state == "quarantined":
        return can_survey(effect)
    return effect.state == "verifying" or (effect.state == "unknown" and effect.contract.lookup)


def prompted(effect: Effect, by: str, now: Now) -> Record:
    """A person's request to ask the provider now, instead of after the workers' pause."""
    if not can_look(effect):
        in_doubt = effect.state in ("unknown", "quarantined")
        why = "its tool has no lookup that could tell" if in_doubt else f"it is {effect.state}"
        message = f"There is nothing to look up for the effect {effect.id}: {why}."
        raise Conflict(message, effect_id=effect.id)
    return on_effect.PROMPTED(effect.id, {"by": by})


def accepted(effect: Effect, by: str, note: str) -> Record:
    """A person's word that residue may stay. It is still residue, but waits for nobody."""
    name = f"{effect.contract.tool} (effect {effect.id})"
    if effect.accepted_by or not effect.is_residue:
        why = f"{effect.accepted_by} has accepted it" if effect.accepted_by else "it is no residue"
        raise Conflict(f"Nothing was recorded for {name}: {why}.", effect_id=effect.id)
    return on_effect.ACCEPTED(effect.id, {"by": by, "note": secrets.of(effect).text(note)})


def _add_details(body: on_effect.Seen, effect: Effect, reply: Reply) -> None:
    if reply.note:
        body["note"] = secrets.of(effect).text(reply.note)
    if reply.error is not None:
        body["error"] = reply.error
    if reply.unstorable:
        body["unstorable"] = secrets.of(effect).text(reply.unstorable)
    elif reply.seen == "confirmed":
        body["result"] = reply.result
