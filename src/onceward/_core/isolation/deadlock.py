"""Finds workflows that wait for each other, and picks the one that gives up."""

from collections import deque
from collections.abc import Mapping
from typing import NamedTuple

from ..records.identity import shorten
from ..records.types import Json
from ..workflow.state import Workflow
from .dependencies import only_shares, reached
from .resource import Resource, workflow_of


class Wait(NamedTuple):
    waiter: str
    on: str
    number: int  # of the other's run
    resource: str | None = None  # None if it waits for the other to end
    shares: bool = False  # the wait can also end with both committing together


def wanted(workflow: Workflow) -> tuple[str, ...]:
    """The resources that it may be waiting for. Once it has decided, it has all that it needs."""
    return workflow.resources if workflow.phase == "open" else ()


def waits(workflow: Workflow, resources: Mapping[str, Resource]) -> list[Wait]:
    if workflow.phase not in ("open", "committing"):
        return []
    found = [Wait(workflow.id, *run, None, only_shares(workflow, *run)) for run in workflow.behind]
    if workflow.parent:
        found.append(Wait(workflow.id, workflow.parent, workflow.parent_run))
    for name in wanted(workflow):
        resource = resources[name]
        for party in resource.ahead_of(workflow.party):
            if (run := workflow_of(party)) and not resource.holders[party].lingers:
                found.append(Wait(workflow.id, *run, name))
    return found


def find(
    start: str, graph: Mapping[str, list[Wait]], workflows: Mapping[str, Workflow]
) -> list[Wait]:
    """A deadlock that a wait of `start` can have closed; empty if there is none.

    A cycle in which all only share effects is none, since they commit together.
    """
    others = graph if any(wait.shares for wait in graph[start]) else ()
    return next(filter(None, (cycle(id, graph, workflows) for id in (start, *others))), [])


def cycle(
    start: str, graph: Mapping[str, list[Wait]], workflows: Mapping[str, Workflow]
) -> list[Wait]:
    """A shortest one that leaves `start` by more than sharing; empty if there is none."""
    paths, seen = deque([wait] for wait in graph[start] if not wait.shares), {start}
    while paths:
        path = paths.popleft()
        if path[-1].on not in graph or workflows[path[-1].on].number != path[-1].number:
            continue  # that run has ended
        if (last := path[-1].on) == start:
            return path
        if last not in seen:
            seen.add(last)
            paths.extend([*path, wait] for wait in graph[last])
    return []


def victim(waits: list[Wait], workflows: Mapping[str, Workflow]) -> str:
    """The same whoever finds the cycle.

    It takes the fewest others with it, and leaves no residue if that can be helped. Then it is the
    youngest, and a retry keeps its age, so that no workflow loses for ever.
    """
    members = {wait.waiter: workflows[wait.waiter] for wait in waits}
    # A member that is still running does not wait for its dependencies yet, but falls with them.
    rests_on = {
        id: [d.on for d in member.depends if d.on in members and members[d.on].number == d.number]
        for id, member in members.items()
    }
    leaned_on = {wait.on for wait in waits if wait.resource is None}

    def cost(id: str) -> tuple[int, bool, bool, float, str]:
        falling = sum(id in reached(other, rests_on) for other in members if other != id)
        workflow = workflows[id]
        lasting = not all(ask.undoable for ask in workflow.asks.values())
        return falling, id in leaned_on, lasting, -workflow.born, id

    return min((w.waiter for w in waits if not workflows[w.waiter].parent), key=cost)


def cause(waits: list[Wait]) -> Json:
    told = (
        f"{wait.waiter} waited for "
        + (f"{shorten(wait.resource)!r}, held by {wait.on}" if wait.resource else wait.on)
        for wait in waits
    )
    message = f"it was chosen to end a deadlock ({'; '.join(told)}), and can be retried"
    return {
        "type": "Conflict",
        "message": shorten(message, 2000),
        "effect_id": None,
        "kind": "deadlock",
    }
