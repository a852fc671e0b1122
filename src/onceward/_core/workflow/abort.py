"""What an abort takes back, when it has ended, and what it then has to report."""

from collections.abc import Iterable
from dataclasses import asdict

from ..effect import sharing
from ..effect.state import Effect
from ..errors import Residue
from ..records import on_workflow
from ..records.types import Json, Record
from . import outstanding
from .state import Workflow
from .view import View


def aborting(cause: Json, undecided: bool) -> Record:
    return on_workflow.ABORTING(
        "", {"cause": cause, "undecided": True} if undecided else {"cause": cause}
    )


def is_kept(workflow: Workflow, effect_id: str) -> bool:
    """Whether a part that stays has asked for the effect too."""
    asks = (ask for ask in workflow.asks.values() if ask.effect_id == effect_id)
    return not workflow.cause and any(not workflow.parts.dropped(ask.part) for ask in asks)


def asked_in(workflow: Workflow, part: str) -> list[str]:
    """The effects of a part, and of those inside it."""
    inner = workflow.parts.within(part)
    return list(dict.fromkeys(a.effect_id for a in workflow.asks.values() if a.part in inner))


def have_ended(member: str, effects: Iterable[Effect]) -> bool:
    """Whether a workflow is through with them. Late evidence can reopen one that it has left."""
    return all(
        member not in effect.members
        if sharing.is_others(member, effect)
        else effect.at_rest and (effect.undo is None or effect.undo.resolved)
        for effect in effects
    )


def last_record(view: View, ids: list[str]) -> Record:
    """That of an abort which has undone what it could of these effects."""
    effects = [view.effect(id) for id in reversed(ids)]
    body: on_workflow.Aborted = {}
    if residue := [asdict(r) for effect in effects if (r := _residue(view, effect))]:
        body["residue"] = residue
    if exposed := [asdict(e) for effect in effects if (e := sharing.exposure(effect))]:
        body["exposed"] = exposed
    return (on_workflow.RESIDUE if residue else on_workflow.ABORTED)("", body)


def _residue(view: View, effect: Effect) -> Residue | None:
    if confirm := outstanding.final_confirm(view, effect):
        why = "it may have been confirmed" if confirm.erred else "it has been confirmed"
        return Residue(effect.id, effect.contract.tool, why) if sharing.residue(confirm) else None
    return sharing.residue(effect)
