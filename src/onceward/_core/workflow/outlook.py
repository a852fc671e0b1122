"""How a commit stands to the other workflows on whose work it rests."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..isolation import dependencies
from ..isolation.dependencies import DONE, UNREADY, Fate
from ..isolation.read_set import Dependency
from . import outstanding, release
from .view import View


class Outlook(NamedTuple):
    """The default is that of a commit which depends on nothing."""

    fate: Fate = Fate()
    awaited: Dependency | None = None  # the run that must move before it can
    rouse: bool = False  # that run has something to do, and may be asleep
    partners: Sequence[View] = ()  # the others of its circle
    ready: bool = True  # or else it is to get its approvals, and release nothing yet
    done: bool = False  # its whole circle can commit
    past_return: bool = False  # its circle has released something irreversible


def of(id: str, fates: Mapping[str, Fate], views: Mapping[str, View]) -> Outlook:
    """`fates` and `views` are the workflow's own, and those of the commits that it waits for."""
    outlook = Outlook(fates[id])
    if not (pending := fates[id].pending):
        return outlook

    def behind(dependency: Dependency) -> Outlook:
        is_free = dependency.on in fates and not fates[dependency.on].pending
        return outlook._replace(awaited=dependency, rouse=is_free)

    if not (members := circle(id, fates, views)):
        return behind(pending[0])
    outlook = outlook._replace(
        partners=[views[member] for member in members if member != id],
        past_return=any(outstanding.has_released_for_good(views[member]) for member in members),
    )
    if outer := _outside(id, members, fates):
        return behind(outer)
    places = {member: place(views[member]) for member in members}
    if places[id] == UNREADY:
        return outlook._replace(ready=False)
    turn = dependencies.next_to_go(places, outlook.past_return)
    if turn is None or turn == id:
        return outlook._replace(done=turn is None)
    how = "they share effects by key, and commit together"
    partner = Dependency(turn, views[turn].workflow.number, (), how, pending[0].wait)
    return outlook._replace(awaited=partner, rouse=True)


def circle(id: str, fates: Mapping[str, Fate], views: Mapping[str, View]) -> list[str]:
    return dependencies.circle(id, fates, {other: views[other].workflow for other in fates})


def _outside(id: str, members: list[str], fates: Mapping[str, Fate]) -> Dependency | None:
    """What any member of the circle waits for that is no member."""
    for member in (id, *members):
        if outer := next((d for d in fates[member].pending if d.on not in members), None):
            how = f"it commits together with {member}, which needs that"
            return outer if member == id else outer._replace(how=how)
    return None


def place(view: View) -> int:
    """Where its next step comes in a circle's order of release."""
    workflow, due = view.workflow, outstanding.unreleased(view)
    unapproved = any(
        slot not in workflow.asks or not view.effect(workflow.asks[slot].effect_id).at_rest
        for slot, item in due.items()
        if item.request.approval
    )
    if unapproved or outstanding.in_flight(view) or workflow.parts.in_state("discarding"):
        return UNREADY
    obstacles = (outstanding.uncertainty, outstanding.failed, outstanding.residue)
    if any(obstacle(view) for obstacle in obstacles) or outstanding.conflict(view, due):
        return UNREADY
    for slot, item in due.items():
        return release.rank(item.request.contract) if slot in workflow.staged else release.CONFIRM
    return DONE
