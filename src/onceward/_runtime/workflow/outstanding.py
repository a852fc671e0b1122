"""What a commit has yet to release, and what stands in its way, as last read."""

from ..._core.effect import sharing
from ..._core.effect.state import Effect
from ..._core.errors import Conflict
from ..._core.isolation.dependencies import DONE, UNREADY
from ..._core.records.types import Json
from ..._core.workflow import release
from ..._core.workflow.state import Staged, WorkflowHold
from . import ending
from .opening import cause_of
from .run import Run


def in_flight(run: Run) -> bool:
    """Whether it awaits an outcome. The wait for an approval is not counted."""
    effects = map(run.effect, run.workflow.effect_ids)
    return any(not effect.at_rest and effect.state != "parked" for effect in effects)


def failed(run: Run) -> tuple[str, Json]:
    """A required slot that has failed, with the cause."""
    workflow = run.workflow
    for slot, ask in workflow.asks.items():
        effect = run.effect(ask.effect_id)
        if slot not in workflow.excused and effect.state not in ("confirmed", "parked"):
            late = "a reservation has expired, or is about to" if effect.send_by else "given up"
            why = effect.refusal or late
            message = f"{sharing.describe(effect)} was {effect.state}: {why}"
            return slot, {"type": "Refused", "message": message, "effect_id": effect.id}
    return "", None


def uncertainty(run: Run) -> WorkflowHold | None:
    for slot, ask in run.workflow.asks.items():
        if (effect := run.effect(ask.effect_id)).state == "uncertain":
            return WorkflowHold("uncertain", effect.id, slot, effect.refusal.removesuffix("."))
    return None


def residue(run: Run) -> WorkflowHold | None:
    workflow = run.workflow
    for slot, ask in workflow.asks.items() if workflow.parts.all else ():
        if workflow.parts.dropped(ask.part) and slot not in workflow.waived:
            effect = run.effect(ask.effect_id)
            if left := sharing.residue(effect):
                return WorkflowHold("residue", effect.id, slot, left.reason)
    return None


def reservations(run: Run) -> dict[str, Effect]:
    """By the slot of their confirm."""
    effects = (run.effect(ask.effect_id) for ask in run.workflow.kept().values())
    standing = (e for e in effects if e.contract.confirm and e.state == "confirmed")
    return {release.confirm_slot(effect): effect for effect in standing}


def unconfirmed(run: Run) -> list[Effect]:
    """The reservations that can still expire under it."""
    due = unreleased(run)
    return [e for s, e in reservations(run).items() if s in due and not ending.confirm_of(run, e)]


def unreleased(run: Run) -> dict[str, Staged]:
    """In the order in which they are to go out."""
    workflow = run.workflow
    confirms = {
        slot: release.confirm_of(effect, effect.contract.confirm)
        for slot, effect in reservations(run).items()
        if effect.contract.confirm
    }
    items = workflow.staged | confirms

    def is_due(slot: str) -> bool:
        ask = workflow.asks.get(slot)
        waits = ask is None or run.effect(ask.effect_id).state == "parked"
        return waits and slot not in workflow.excused

    return {s: items[s] for s in release.in_order(workflow.staged, confirms) if is_due(s)}


def conflict(run: Run, due: dict[str, Staged]) -> tuple[str, Json]:
    """A key that is taken with other arguments should stop the release before it has begun."""
    for slot, item in due.items():
        key = run.key(item.name).state
        if key.latest and not (sharing.is_free(key) or sharing.obstacle(key)):
            try:
                sharing.require_same(key.latest, item.request)
            except Conflict as error:
                return slot, cause_of(error)
    return "", None


def has_released_for_good(run: Run) -> bool:
    """Whether its commit has, or may have, sent something that cannot be taken back."""
    workflow = run.workflow
    slots = workflow.asks.keys() & {*workflow.staged, *reservations(run)}
    effects = (run.effect(workflow.asks[slot].effect_id) for slot in slots)
    unsent = ("parked", "refused", "dropped")
    return any(not effect.contract.undo and effect.state not in unsent for effect in effects)


def place(run: Run) -> int:
    """Where its next step comes in a circle's order of release."""
    workflow, due = run.workflow, unreleased(run)
    unapproved = any(
        slot not in workflow.asks or not run.effect(workflow.asks[slot].effect_id).at_rest
        for slot, item in due.items()
        if item.request.approval
    )
    unfinished = unapproved or in_flight(run) or workflow.parts.in_state("discarding")
    if unfinished or uncertainty(run) or failed(run)[1] or residue(run) or conflict(run, due)[1]:
        return UNREADY
    for slot, item in due.items():
        return release.rank(item.request.contract) if slot in workflow.staged else release.CONFIRM
    return DONE
