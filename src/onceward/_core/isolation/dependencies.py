"""What has become of a workflow's dependencies, and which workflows must commit together.

Workflows that share each other's effects each rest on the other, so none can commit first. Such a
circle commits as one workflow would: one member at a time releases its next effect, in a common
order of release, and then a single write commits them all.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from ..effect.state import Effect
from ..records.types import Json
from ..workflow import release
from ..workflow.state import Workflow
from .read_set import Dependency

Graph = Mapping[str, Iterable[str]]  # for each workflow, those on which it depends

# Places in a circle's order, beside the ranks of release.
UNREADY = release.RESERVATION - 1  # it lacks an outcome or an approval, or has cause to abort
DONE = release.MESSAGE + 1  # it has nothing left to release


class Fate(NamedTuple):
    """How a workflow's dependencies stand."""

    cause: Json = None  # why it must abort, if some did not survive
    pending: tuple[Dependency, ...] = ()  # those on a run that has yet to end
    basis: tuple[str, ...] = ()  # the effects of others that its commit rests on


def has_ended(dependency: Dependency, other: Workflow) -> bool:
    awaits_retry = other.failed and not dependency.effects
    return other.number != dependency.number or (other.finished and not awaits_retry)


def current(dependency: Dependency, other: Workflow) -> Dependency:
    """A declared dependency passes from a run that failed on to its retry."""
    is_retry = 0 < other.number - dependency.number <= other.follows
    passes = is_retry and not dependency.effects
    return dependency._replace(number=other.number) if passes else dependency


def fate(
    workflow: Workflow, others: Callable[[str], Workflow], effect: Callable[[str], Effect]
) -> Fate:
    def matter(ids: Iterable[str]) -> list[str]:
        """All but those that never happened, which nobody can have seen."""
        return [id for id in ids if effect(id).state not in ("refused", "dropped")]

    def is_still(id: str) -> bool:
        return effect(id).at_rest or effect(id).state == "parked"

    own = _kept(workflow)
    pending: list[Dependency] = []
    basis: list[str] = []
    for dependency in workflow.depends:
        if dependency.via and not matter([dependency.via]):
            continue
        other, declared = others(dependency.on), not dependency.effects
        dependency = current(dependency, other)
        ended = has_ended(dependency, other)
        decided = other.number == dependency.number and other.phase in ("committing", "committed")
        ids = matter(id for id in dependency.effects if id not in own)
        theirs = _kept(other) if decided else set()
        lost = [id for id in ids if id not in theirs and (ended or (decided and is_still(id)))]
        if lost or (declared and ended and not decided):
            what = "discarded that work" if decided else "aborted"
            message = f"it rests on {dependency.on}, which {what}: {dependency.how}"
            cause = {"type": "Conflict", "message": message, "effect_id": next(iter(lost), None)}
            return Fate(cause | {"kind": "dependency"})
        if not ended and (ids or declared):
            pending.append(dependency)
        required = [ask.effect_id for s, ask in other.asks.items() if s not in other.excused]
        basis += required if declared else matter(dependency.effects)
    return Fate(None, tuple(pending), tuple(dict.fromkeys(basis)))


def _kept(workflow: Workflow) -> set[str]:
    return {ask.effect_id for ask in workflow.kept().values()}


def only_shares(workflow: Workflow, on: str, number: int) -> bool:
    """Whether it has decided to commit, and could do so in the same write as that run.

    A read of the other's writes, or a `depend_on`, puts the other strictly first.
    """
    own = _kept(workflow)
    on_it = (d for d in workflow.depends if d.on == on and (d.number == number or not d.effects))
    strict = (d for d in on_it if not d.via)
    return workflow.phase == "committing" and all(d.effects and own >= {*d.effects} for d in strict)


def reached(start: str, graph: Graph) -> set[str]:
    """All on which it depends, directly or through others. That can include itself."""
    found: set[str] = set()
    new = [start]
    while new:
        further = set(graph.get(new.pop(), ())) - found
        found |= further
        new += further
    return found


def circle(start: str, fates: Mapping[str, Fate], workflows: Mapping[str, Workflow]) -> list[str]:
    """Those that commit together with it, itself included; empty if it commits alone.

    A cycle with a strict dependency in it is no circle, but a deadlock.
    """
    graph = {id: [d.on for d in found.pending] for id, found in fates.items()}
    members = sorted(id for id in reached(start, graph) if start in reached(id, graph))
    inner = ((id, d) for id in members for d in fates[id].pending if d.on in members)
    return members if all(only_shares(workflows[id], d.on, d.number) for id, d in inner) else []


def next_to_go(places: Mapping[str, int], past_return: bool) -> str | None:
    """The member whose turn it is, the same whoever asks. None once all are done.

    As in one workflow's release, news to outsiders that may be refused goes ahead of the confirms
    while nothing irreversible is out.
    """

    def order(id: str) -> tuple[int, int, str]:
        early = places[id] == release.IRREVERSIBLE_SEEN and not past_return
        return release.IRREVERSIBLE if early else places[id], places[id], id

    return min((id for id, place in places.items() if place != DONE), key=order, default=None)
