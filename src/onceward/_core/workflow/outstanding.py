"""What a commit has yet to release, and what stands in its way."""

from collections.abc import Mapping
from typing import NamedTuple

from ..effect import sharing
from ..effect.state import Effect
from ..errors import Conflict
from ..records.types import Json
from . import release
from .outcome import cause_of
from .state import Staged, WorkflowHold
from .view import View


class Failure(NamedTuple):
    """Why the effect in a slot has not happened, or cannot."""

    slot: str
    cause: Json


def effects(view: View) -> list[Effect]:
    return [view.effect(id) for id in view.workflow.effect_ids]


def in_flight(view: View) -> bool:
    """Whether it awaits an outcome. The wait for an approval is not counted."""
    return any(not effect.at_rest and effect.state != "parked" for effect in effects(view))


def failed(view: View) -> Failure | None:
    """An effect that the workflow needs, and that was refused or given up."""
    workflow = view.workflow
    for slot, ask in workflow.asks.items():
        effect = view.effect(ask.effect_id)
        if slot not in workflow.excused and effect.state not in ("confirmed", "parked"):
            # Only a reservation gives an effect a time by which it must be sent.
            late = "a reservation has expired, or is about to" if effect.send_by else "given up"
            message = f"{sharing.describe(effect)} was {effect.state}: {effect.refusal or late}"
            return Failure(slot, {"type": "Refused", "message": message, "effect_id": effect.id})
    return None


def uncertainty(view: View) -> WorkflowHold | None:
    """An effect whose tool answered with an error, and may have acted before that."""
    for slot, ask in view.workflow.asks.items():
        if (effect := view.effect(ask.effect_id)).state == "uncertain":
            return WorkflowHold("uncertain", effect.id, slot, effect.refusal.removesuffix("."))
    return None


def residue(view: View) -> WorkflowHold | None:
    """An effect of a discarded part that could not be undone, and that nobody has accepted."""
    workflow = view.workflow
    for slot, ask in workflow.asks.items() if workflow.parts.all else ():
        if workflow.parts.dropped(ask.part) and slot not in workflow.waived:
            effect = view.effect(ask.effect_id)
            if left := sharing.residue(effect):
                return WorkflowHold("residue", effect.id, slot, left.reason)
    return None


def reservations(view: View) -> dict[str, Effect]:
    """By the slot of their confirm."""
    kept = (view.effect(ask.effect_id) for ask in view.workflow.kept().values())
    standing = (e for e in kept if e.contract.confirm and e.state == "confirmed")
    return {release.confirm_slot(effect): effect for effect in standing}


def final_confirm(view: View, effect: Effect) -> Effect | None:
    """The confirm, of whichever workflow, after which a reservation cannot be cancelled."""
    if not effect.contract.confirm:
        return None
    confirm = view.key_state(release.confirm_name(effect)).latest
    return confirm if confirm and confirm.state in ("confirmed", "uncertain") else None


def unconfirmed(view: View) -> list[Effect]:
    """The reservations that can still expire under it."""
    due = unreleased(view)
    return [
        e for slot, e in reservations(view).items() if slot in due and not final_confirm(view, e)
    ]


def unreleased(view: View) -> dict[str, Staged]:
    """The staged effects and the confirms that have yet to go out, in their order of release."""
    workflow = view.workflow
    confirms = {
        slot: release.confirm_of(effect, effect.contract.confirm)
        for slot, effect in reservations(view).items()
        if effect.contract.confirm
    }
    items = {**workflow.staged, **confirms}
    return {s: items[s] for s in release.in_order(workflow.staged, confirms) if is_due(view, s)}


def is_due(view: View, slot: str) -> bool:
    """Whether the staged effect or the confirm in that slot has yet to go out."""
    ask = view.workflow.asks.get(slot)
    waits = ask is None or view.effect(ask.effect_id).state == "parked"
    return waits and slot not in view.workflow.excused


def conflict(view: View, due: Mapping[str, Staged]) -> Failure | None:
    """One of them whose key is taken with other arguments."""
    for slot, item in due.items():
        key = view.key_state(item.name)
        if key.latest and not (sharing.is_free(key) or sharing.obstacle(key)):
            try:
                sharing.require_same(key.latest, item.request)
            except Conflict as error:
                return Failure(slot, cause_of(error))
    return None


def has_released_for_good(view: View) -> bool:
    """Whether its commit has, or may have, sent something that cannot be taken back."""
    workflow = view.workflow
    slots = workflow.asks.keys() & {*workflow.staged, *reservations(view)}
    released = (view.effect(workflow.asks[slot].effect_id) for slot in slots)
    unsent = ("parked", "refused", "dropped")
    return any(not effect.contract.undo and effect.state not in unsent for effect in released)
