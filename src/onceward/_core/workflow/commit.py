"""When a workflow commits. `next_move` is the rule, and the rest are its clauses.

It applies once the code has returned with every outcome that it asked for. The workflow then
releases what it has kept back, one effect at a time and each only while all before it still stands.
It commits when nothing is left. A refusal that the code has caught is `excused`, and stops nothing.
"""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from ..effect import sharing, steps
from ..effect.state import Effect
from ..records.types import Now
from . import moves, outstanding, release
from .moves import Move
from .outlook import Outlook
from .outstanding import Failure
from .state import Staged, Workflow, WorkflowHold
from .view import View


class Known(NamedTuple):
    """What the driver knows beside the workflow's own records."""

    now: Now
    outlook: Outlook | None = None  # if the workflows that it depends on have just been read
    keys_read: Collection[str] = ()  # the same for the keys of effects that are yet to go out
    release_started: bool = False  # this run has got as far as an approval or a release


def next_move(view: View, known: Known) -> Move:
    """What a workflow whose code has returned does next."""
    if outstanding.in_flight(view):
        return moves.AwaitOutcomes()
    if _rests_on_others(view.workflow) and known.outlook is None:
        return moves.ReadOthers()
    outlook = known.outlook or Outlook()

    # Its own effects must stand, and those of its discarded parts must be gone.
    if hold := outstanding.uncertainty(view):
        return moves.Hold(hold)
    if failure := outstanding.failed(view):
        return after_failure(view, outlook, failure)
    if hold := outstanding.residue(view):
        return moves.Hold(hold)

    # So must the work of others that it rests on.
    if outlook.fate.cause:
        return moves.Abort(outlook.fate.cause)
    if outlook.awaited:
        return moves.AwaitOther(outlook.awaited)
    if _rests_on_others(view.workflow) and not outlook.partners:
        return moves.Uphold()

    # Nothing that it has kept back goes out until all that could stop the rest is past.
    if due := outstanding.unreleased(view):
        return (
            _check_keys(view, known, outlook, due)
            or _get_approvals(view, known, due)
            or (None if outlook.ready else moves.ReadAnew())
            or _check_reservations(view, known, outlook, due)
            or _release_first(view, known, outlook, due)
        )
    if outlook.partners and not outlook.done:
        return moves.ReadAnew()
    return moves.Commit()


def after_failure(view: View, outlook: Outlook, failure: Failure) -> Move:
    """It aborts, unless what has failed was kept back and something irreversible is out already.

    A person then decides, but for a workflow whose dependency is lost, which can never commit.
    """
    slot, cause = failure
    was_kept_back = slot in view.workflow.staged or slot in outstanding.reservations(view)
    if was_kept_back and _is_past_return(view, outlook) and not outlook.fate.cause:
        why = cause["message"].removesuffix(".")
        return moves.Hold(WorkflowHold("refused", cause["effect_id"], slot, why))
    return moves.BackOut(cause) if outlook.partners else moves.Abort(cause)


def _rests_on_others(workflow: Workflow) -> bool:
    return bool(workflow.depends) and not workflow.upheld


def _is_past_return(view: View, outlook: Outlook) -> bool:
    """Its own effects are at rest by now. A partner's may be in flight, so those count sooner."""
    effects = outstanding.effects(view)
    return outlook.past_return or any(
        e.state == "confirmed" and not e.contract.undo for e in effects
    )


def _check_keys(
    view: View, known: Known, outlook: Outlook, due: Mapping[str, Staged]
) -> Move | None:
    """A key that is taken with other arguments should stop the release before it has begun.

    The first effect finds that out as it goes. A circle's keys were read for its outlook.
    """
    if not outlook.partners:
        if known.release_started or len(due) == 1:
            return None
        if unread := [item.name for item in due.values() if item.name not in known.keys_read]:
            return moves.ReadKeys(unread)
    failure = outstanding.conflict(view, due)
    return after_failure(view, outlook, failure) if failure else None


def _get_approvals(view: View, known: Known, due: Mapping[str, Staged]) -> Move | None:
    """All are asked for together, and given before anything goes out."""
    asks = view.workflow.asks
    needed = {slot: item for slot, item in due.items() if item.request.approval}
    if unasked := {slot: item for slot, item in needed.items() if slot not in asks}:
        return moves.AskApproval(unasked)
    for effect in (view.effect(asks[slot].effect_id) for slot in needed):
        if not steps.is_settled_for_workflow(view.key_state(effect.id), effect, known.now):
            return moves.AwaitApproval(effect.id)
    return None


def _check_reservations(
    view: View, known: Known, outlook: Outlook, due: Mapping[str, Staged]
) -> Move | None:
    """An expiry aborts while it still can. Afterwards it holds all that is left."""
    for slot, reservation in outstanding.reservations(view).items():
        if slot not in due or slot in view.workflow.waived:
            continue
        if why := reservation.unstorable:
            return moves.Hold(WorkflowHold("result_lost", reservation.id, slot, why))
        past_return = _is_past_return(view, outlook)
        if known.now.latest < release.expires(reservation, 0 if past_return else release.LAST_PART):
            continue
        if due[slot].name not in known.keys_read:
            return moves.ReadKeys([due[slot].name])
        confirm = view.key_state(due[slot].name).latest
        if confirm and confirm.state == "confirmed":
            continue  # a workflow that shares it has confirmed it in time
        if past_return:
            return moves.Hold(WorkflowHold("expired", reservation.id, slot, ""))
        stopped = next(iter(due))  # the effect that would have gone out next
        return after_failure(view, outlook, _expired(stopped, reservation))
    return None


def _release_first(view: View, known: Known, outlook: Outlook, due: Mapping[str, Staged]) -> Move:
    """The first irreversible effect stakes all on the reservations, so they must outlast it."""
    slot, item = next(iter(due.items()))
    if item.request.contract.undo or _is_past_return(view, outlook):
        return moves.Release(slot, item)
    theirs = [effect for partner in outlook.partners for effect in outstanding.unconfirmed(partner)]
    for reservation in theirs:
        if release.expires(reservation, release.LAST_PART) <= known.now.latest:
            return after_failure(view, outlook, _expired(slot, reservation))
    at_stake = (*outstanding.unconfirmed(view), *theirs)
    ends = (release.expires(reservation, release.LAST_PART) for reservation in at_stake)
    return moves.Release(slot, item, min(ends, default=None))


def _expired(slot: str, reservation: Effect) -> Failure:
    message = f"the reservation {sharing.describe(reservation)} has expired, or is about to"
    return Failure(slot, {"type": "Refused", "message": message, "effect_id": reservation.id})
