"""Waiting for other workflows, and ending the deadlocks that come of it."""

from collections.abc import Awaitable, Callable
from typing import Any

from ..._core.errors import Held
from ..._core.isolation import deadlock
from ..._core.records import on_workflow
from ..._core.records.types import Json
from ..._core.safety import holds
from ..._core.workflow.state import Workflow
from ..ports import Caller
from ..stream import Stream
from .run import Run
from .undo import abort_from_outside

FIRST_CHECK = 0.2
CHECK_EVERY = 1.0


class Waiting(Held):
    """A workflow has waited its time for a stream to change. That change will wake it."""

    def __init__(
        self, run: Run, stream: Stream[Any], over: Callable[[Any], bool], told: tuple[str, str, str]
    ) -> None:
        kind, reason, action = told
        if run.is_block and run.stream.state.phase == "open":
            action = "It is not sent unless you make the same call again, in this or a later turn."
        message = f"{reason} It is held, not failed: do not repeat it in another form. {action}"
        super().__init__(message, reason=reason, kind=kind, workflow_id=run.id)
        self.stream = stream
        self.over = over
        self.told = told  # the hold's kind, reason and action


async def until(
    run: Run,
    caller: Caller | None,
    stream: Stream[Any],
    over: Callable[[Any], bool],
    seconds: float,
    told: Callable[[], tuple[str, str, str]],
    nudge: Callable[[], Awaitable[object]] | None = None,
) -> None:
    """Waits until `over` is true of the stream. The wait itself must be on record by now.

    Whoever closes a cycle looks for one afterwards, and at the latest before being suspended.
    """
    elapsed = run.store.lease.elapsed
    # Nearly every cycle is closed by a workflow that holds one resource and asks for another.
    first = 0.0 if len(run.stream.state.resources) > 1 else FIRST_CHECK
    give_up, check = elapsed() + seconds, elapsed() + first
    while not over(stream.state):
        if stream.fault or (now := elapsed()) >= min(check, give_up):
            late = elapsed() >= give_up
            await run.store.refresh([stream])
            if nudge:
                await nudge()
            while await _break_deadlock(run):
                pass
            workflow = run.stream.state
            run.require_open(workflow, caller) if caller else run.require_claim(workflow)
            if late and not over(stream.state):
                raise Waiting(run, stream, over, told())
            check = elapsed() + CHECK_EVERY
        else:
            await run.store.changed(stream, min(check, give_up) - now + 0.001)


async def for_end(
    run: Run, caller: Caller | None, other: Stream[Workflow], number: int, seconds: float, why: str
) -> None:
    """Waits until that run of another workflow has committed or aborted."""

    def over(workflow: Workflow) -> bool:
        return workflow.number != number or workflow.finished

    if not over(other.state):
        await run.record(caller, on_workflow.BEHIND("", {"on": other.state.id, "number": number}))
        await until(run, caller, other, over, seconds, lambda: told_of(run, other.state, why))


def told_of(run: Run, other: Workflow, why: str) -> tuple[str, str, str]:
    """The kind, reason and action of a hold behind another workflow."""
    id = other.parent or other.id
    if other.failed:
        failure = f"{other.cause['type']}: {other.cause['message']}".removesuffix(".")
        reason = (
            f"The workflow {run.id} waits for {other.id}, since {why}. That failed ({failure})."
        )
        action = (
            f"It goes on by itself once a retry of {other.id} has committed or aborted. Or an "
            f"operator undoes all with {holds.abort_command(run.workflow)}."
        )
        return "dependency", reason, action
    reason = f"The workflow {run.id} waits for {id} to end, since {why}."
    return "dependency", reason, f"It goes on by itself once {id} has committed or aborted."


async def _break_deadlock(run: Run) -> bool:
    """Aborts one workflow of a deadlock that this one is in. True if it is worth looking again."""
    store, resource = run.store, run.effects.resources.stream
    streams: dict[str, Stream[Workflow]] = {}

    def states() -> dict[str, Workflow]:
        return {id: stream.state for id, stream in streams.items()}

    def waits(ids: list[str]) -> dict[str, list[deadlock.Wait]]:
        names = (name for id in ids for name in deadlock.wanted(streams[id].state))
        named = {name: resource(name).state for name in names}
        return {id: deadlock.waits(streams[id].state, named) for id in ids}

    def resources(ids: list[str]) -> list[Stream[Any]]:
        return [resource(name) for id in ids for name in deadlock.wanted(streams[id].state)]

    graph: dict[str, list[deadlock.Wait]] = {}
    new = [run.id]
    while new:
        streams |= {id: run.other(id) for id in new}
        await store.read(streams[id] for id in new)
        await store.read(resources(new))
        graph |= waits(new)
        new = list(dict.fromkeys(w.on for id in new for w in graph[id] if w.on not in graph))
    if not (members := [wait.waiter for wait in deadlock.find(run.id, graph, states())]):
        return False

    # Those were several reads. A cycle is real only if a single one shows all of it.
    await store.read([*(streams[id] for id in members), *resources(members)])
    if not (cycle := deadlock.cycle(members[0], waits(members), states())):
        return True
    victim = streams[deadlock.victim(cycle, states())]
    head = victim.head

    def cause(_: Workflow) -> Json:
        return deadlock.cause(cycle) if victim.head == head else None

    await abort_from_outside(store, victim, run.id, cause)
    return True
