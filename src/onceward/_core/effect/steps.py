"""What may happen next to an effect. Everything that sends, looks or waits is decided here."""

import math
from typing import NamedTuple

from ..backoff import Backoff
from ..records.identity import tag
from ..records.types import Now, Row
from ..workflow.mishap import TOPIC
from .contract import Contract
from .key import Key
from .limits import QUEUED
from .state import BARE, Effect
from .traces import Attempt, Look

BACKOFF = Backoff(0.1, 300.0)
REPEATS_BEFORE_VOID = 3
PICKUP = 2.0  # for a worker to notice what a person has decided


class Step(NamedTuple):
    """`send`, `lookup`, `void`, `verify` or `survey` no sooner than `at`; else `wait` or `hold`."""

    action: str
    at: float = math.inf
    by: float = math.inf  # a send is safe only if its call is over by then


WAIT = Step("wait")
HOLD = Step("hold")


def next_step(key: Key, effect: Effect, now: Now, new_code: bool = False) -> Step | None:
    """None once nothing more is to be done. `new_code` is code that it has not taken down."""
    step = _next_step(key, effect, now)
    if not step or step.action != "send":
        return step
    return HOLD if (effect.crashed and not new_code) or lacks_result(key, effect) else step


def is_settled_for_workflow(key: Key, effect: Effect, now: Now) -> bool:
    """Whether a workflow has nothing to wait for: it has an outcome, or needs only releasing."""
    step = None if effect.resolved else next_step(key, effect, now)
    return step is None or (step is WAIT and effect.at_rest)


def lacks_result(key: Key, effect: Effect) -> bool:
    """Whether it is an undo that needs a result which only a person can give."""
    original = key.undone_by(effect)
    return bool(original and original.vouched and original.unstorable)


def _next_step(key: Key, effect: Effect, now: Now) -> Step | None:
    state = effect.state
    if state == "disputed":
        return HOLD
    if state == "sending":
        return WAIT
    if state == "quarantined":
        return _survey(effect)
    if state == "verifying":
        look = effect.look if effect.look and effect.look.hook == "verify" else None
        due = look and look.at >= effect.prompted and _after_pause(look.at, effect.confirmed_at)
        return Step("verify", due or 0.0)
    if state not in ("ready", "unknown", "parked"):
        return None
    if any(other.dispute for other in key):
        return HOLD
    if state == "unknown":
        return _seek_proof(effect, now)
    if awaits_approval(effect, now):
        return HOLD
    if state == "parked":
        return WAIT if queued_calls(effect) else None
    clear = [settled_at(other) for other in in_the_way(key, effect)]
    if math.inf in clear:
        return HOLD
    return WAIT if None in clear else Step("send", max(0, _retry_at(effect), *filter(None, clear)))


def awaits_approval(effect: Effect, now: Now) -> bool:
    """An approval that lapses stops no repeat of an attempt that it covered."""
    approval = effect.approval
    if approval is None or effect.state not in ("ready", "parked"):
        return False
    return approval.by is None or approval.until <= now.latest


def queued_calls(effect: Effect) -> list[str]:
    """The calls outside any workflow that want the effect once its resource is theirs."""
    return [m for m, wants in effect.members.items() if wants is None and m.startswith(BARE)]


def in_the_way(key: Key, effect: Effect) -> tuple[Effect, ...]:
    """What could reverse the effect by landing after it: what it undoes, or an earlier undo."""
    original = key.undone_by(effect)
    return (original,) if original else key.unsettled


def _seek_proof(effect: Effect, now: Now) -> Step:
    contract, look, doubts = effect.contract, effect.look, effect.doubts
    if look and (look.after < len(effect.attempts) or look.at < effect.prompted):
        look = None  # it says nothing of the latest attempt, or a person wants a newer one
    if contract.lookup and not look:
        return Step("lookup", effect.attempts[-1].seen_at)

    if effect.partial and (completion := _completion(effect, look)):
        return completion

    again = _after_pause(look.at, since=doubts[0].seen_at) if look else effect.attempts[-1].seen_at
    accepted = any(attempt.seen == "pending" for attempt in doubts)
    # What was accepted and is wanted is left to land, unless a void may have cancelled it already.
    may_land = accepted and effect.wanted and not effect.barred
    may_void = contract.void and not effect.partial and not may_land
    if not (may_void and (len(doubts) >= REPEATS_BEFORE_VOID or not effect.wanted)):
        repeat = _repeat(effect, now)
        if repeat:
            return repeat
    if may_void and not (contract.lookup and look and look.hook == "void"):
        return Step("void", again)
    if look and contract.lookup:
        settled = max(settles(effect, attempt) for attempt in doubts)
        return Step("lookup", min(again, settled) if look.began < settled else again)
    return WAIT if any(attempt.ended is None for attempt in doubts) else HOLD


def is_left_half_done(effect: Effect) -> bool:
    """Whether only a part of it happened, and no worker will ever carry out the rest."""
    contract, seen = effect.contract, {attempt.seen for attempt in effect.doubts}
    never_settles = "pending" in seen or ("unknown" in seen and contract.settles_in is None)
    can = contract.complete and not (effect.erred or never_settles)
    return effect.partial and not (can and (effect.wanted or effect.revocable))


def _completion(effect: Effect, look: Look | None) -> Step | None:
    """Has the rest of a partial effect carried out, once no earlier attempt can still do that.

    An answered attempt must settle too, since only then is the hook sure to see what it did.
    """
    contract = effect.contract
    if is_left_half_done(effect):
        return None
    awaited = (a for a in effect.doubts if a.seen != "partial" or contract.settles_in is not None)
    settled = max((settles(effect, attempt) for attempt in awaited), default=0.0)
    if contract.lookup and not (look and look.seen == "partial" and look.began >= settled):
        return None
    return Step("send", max(settled, _retry_at(effect))) if settled < math.inf else None


def _survey(effect: Effect) -> Step:
    suspicion = effect.suspicion
    if any(attempt.ended is None for attempt in effect.attempts):
        return WAIT
    if suspicion is None or not can_survey(effect):
        return HOLD
    if not suspicion.seen or suspicion.at < effect.prompted:
        return Step("survey", 0.0)
    if suspicion.seen in ("found", "unproved"):
        return HOLD
    if suspicion.seen == "absent":
        return Step("survey", survey_settles(effect))
    return Step("survey", _after_pause(suspicion.at, since=max(suspicion.began, effect.created)))


def surveyed_contract(effect: Effect) -> Contract:
    """Of what is in question: the effect or, once that is known to have happened, its undo."""
    return (effect.contract.undo if effect.outcome else None) or effect.contract


def can_survey(effect: Effect) -> bool:
    blind = (effect.suspicion and effect.suspicion.blind) or effect.unstorable
    return surveyed_contract(effect).lookup and not blind


def survey_settles(effect: Effect) -> float:
    """The time after which no attempt that the ledger has lost can land."""
    contract = surveyed_contract(effect)
    if effect.suspicion is None or contract.settles_in is None:
        return math.inf
    return effect.suspicion.until + contract.timeout + contract.settles_in


def _repeat(effect: Effect, now: Now) -> Step | None:
    """Sends the same id again, where that cannot take effect twice."""
    contract = effect.contract
    if effect.barred or effect.partial or effect.erred:
        return None
    # Once nobody wants it, a repeat only serves to learn the outcome: never at the price of
    # something that would stay, nor where a lookup will tell.
    if not effect.wanted and (not effect.revocable or _absence_can_be_proved(effect, now)):
        return None
    at = _retry_at(effect)
    closes = effect.window_closes
    if closes is not None and max(at, now.latest) + contract.timeout < closes:
        return Step("send", at, by=closes)
    if contract.idempotent and not contract.void:
        return Step("send", at)
    return None


def _absence_can_be_proved(effect: Effect, now: Now) -> bool:
    settled = max(settles(effect, attempt) for attempt in effect.doubts)
    return effect.contract.lookup and max(settled, now.latest) < forgotten_at(effect)


def settles(effect: Effect, attempt: Attempt) -> float:
    """The time after which an attempt can no longer land."""
    if attempt.ended is None or attempt.seen == "pending" or effect.contract.settles_in is None:
        return math.inf
    return attempt.ended + effect.contract.settles_in


def forgotten_at(effect: Effect) -> float:
    """The time from which the provider may have forgotten an attempt that is in doubt."""
    retained = effect.contract.retained_for
    if retained is None:
        return math.inf
    return next(a.started for a in effect.attempts if a.open or a.erred) + retained


def settled_at(effect: Effect) -> float | None:
    """When no stray attempt can redo a confirmed effect. None until their calls have ended."""
    strays = effect.doubts
    if not strays or effect.deduplicated(effect.attempts[-1]):
        return 0.0
    if any(attempt.ended is None for attempt in strays):
        return None
    return max(settles(effect, attempt) for attempt in strays)


def stray_before(key: Key, effect: Effect, now: Now) -> Effect | None:
    """What is in the effect's way, and has an attempt that may still land."""
    for other in in_the_way(key, effect):
        if (at := settled_at(other)) is None or at > now.earliest:
            return other
    return None


def frees_resource_at(effect: Effect) -> float | None:
    """When neither the effect nor its undo can change the world any more. None until known."""
    if not (effect.resolved or effect.state == "parked"):
        return None
    own, undo = settled_at(effect), frees_resource_at(effect.undo) if effect.undo else 0.0
    return None if own is None or undo is None else max(own, undo)


def _retry_at(effect: Effect) -> float:
    if not effect.attempts:
        return effect.created
    last = effect.attempts[-1]
    if last.proof == "denied":
        return last.seen_at
    paused = _after_pause(last.seen_at, since=effect.troubled or last.seen_at)
    return max(paused, last.seen_at + last.retry_after)


def _after_pause(last: float, since: float) -> float:
    return last + BACKOFF.lasting(last - since)


def held_at(effect: Effect, step: Step) -> float:
    """When the effect counts as a hold, unless it has an outcome by then."""
    if step is HOLD or is_left_half_done(effect):
        return effect.troubled or effect.created
    if effect.in_queue:
        return math.inf
    if effect.suspicion and effect.quarantined:
        return max(effect.suspicion.began, effect.created) + effect.contract.wait
    if effect.verifying:
        return effect.confirmed_at + effect.contract.timeout + effect.contract.wait
    if step.action == "send" and (decided := _let_go_at(effect)):
        return decided + max(0 if effect.contract.needs_run else effect.contract.wait, PICKUP)
    if effect.troubled:
        return effect.troubled + effect.contract.wait
    if effect.attempts:
        return effect.attempts[-1].until + effect.contract.wait
    # The time that a person took to approve it is no delay in sending it.
    return max(effect.created, effect.approval.at if effect.approval else 0) + effect.contract.wait


def _let_go_at(effect: Effect) -> float:
    """When a person cleared it to be sent, if no attempt has followed. Otherwise 0."""
    approved = effect.approval.at if effect.approval else 0.0
    if not effect.attempts:
        return approved
    last = effect.attempts[-1]
    denied = (effect.troubled or 0.0) if last.proof == "denied" else 0.0
    return max(denied, approved if approved > last.started else 0.0)


def plan(key: Key, now: Now) -> list[tuple[Effect, Step]]:
    """Every effect of the key that is not done, with its next step."""
    return [(effect, step) for effect in key if (step := next_step(key, effect, now))]


def bare_state(effect: Effect) -> str:
    """The state of a call outside a workflow, as that of a workflow of one effect."""
    if not effect.resolved:
        return "open"
    if effect.state == "undone":
        return "aborted"
    return {"confirmed": "committed", "uncertain": "residue"}.get(effect.outcome or "", "aborted")


def row(key: Key, now: Now) -> Row:
    latest = key.latest
    if latest is None:
        raise ValueError("an empty stream has no row")
    owner = due = held = label = topic = queued = None
    for effect in key if key.busy else ():
        for attempt in effect.attempts:
            if attempt.ended is None:
                owner = attempt.epoch
        if step := next_step(key, effect, now):
            if (at := held_at(effect, step)) == math.inf:
                queued = effect
                continue
            held = at if held is None or at < held else held
            due = step.at if step.at < (math.inf if due is None else due) else due
            topic = topic or _topic(effect, now)
    if held is None and key.residue:
        held, topic = min(key.residue.values()), "residue"
    if queued and topic:
        due = queued.created  # its row has no room to say so, and the sweep takes it instead
    elif queued:
        topic = QUEUED + tag(queued.tenant)
    for member in latest.members:
        if member.startswith(BARE):
            label = latest.id
            break
    state = bare_state(latest) if label else ""
    return Row(key.app, label, "tool:" + latest.contract.tool, state, owner, due, held, topic=topic)


def _topic(effect: Effect, now: Now) -> str | None:
    if effect.approval and awaits_approval(effect, now):
        return "approval"
    if effect.suspicion and effect.state == "quarantined":
        return "quarantine"
    if effect.crashed:
        return TOPIC
    return "pause" if effect.deferred else None
