"""Waiting for a resource, or for another workflow."""

from collections.abc import Awaitable, Callable
from typing import Any

from ..._core.errors import Held
from ..._core.isolation.resource import Resource
from ..._core.records import on_workflow
from ..._core.safety import holds
from ..._core.workflow.state import Workflow
from ..ports import Caller
from ..stream import Stream
from .deadlocks import break_deadlock
from .lookout import CHECK_EVERY, Lookout
from .run import Run

FIRST_CHECK = 0.2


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
    give_up, check = elapsed() + seconds, elapsed() + _first_check(run)
    while not over(stream.state):
        if stream.fault or (now := elapsed()) >= min(check, give_up):
            late = elapsed() >= give_up
            await _check(run, caller, stream, nudge)
            if late and not over(stream.state):
                raise Waiting(run, stream, over, told())
            check = elapsed() + CHECK_EVERY
        else:
            await run.store.changed(stream, min(check, give_up) - now + 0.001)


async def for_turn(
    run: Run,
    caller: Caller,
    stream: Stream[Resource],
    seconds: float,
    told: Callable[[], tuple[str, str, str]],
) -> None:
    """Like `until`, for leaving a resource's queue. It checks only if the lookout sees a reason."""
    party, elapsed = run.workflow.party, run.store.lease.elapsed

    def over(resource: Resource) -> bool:
        return party not in resource.queue

    give_up, first = elapsed() + seconds, 0.0 if stream.state.lingering else _first_check(run)
    while not over(stream.state):
        if not stream.fault and (left := give_up - elapsed()) > 0:
            await Lookout.of(run, stream).wait(run, caller, party, left + 0.001, first)
        if not over(stream.state):
            late, first = elapsed() >= give_up, CHECK_EVERY
            await _check(run, caller, stream, lambda: run.effects.resources.tidy(stream))
            if late and not over(stream.state):
                raise Waiting(run, stream, over, told())


def _first_check(run: Run) -> float:
    """Nearly every cycle is closed by a workflow that holds one resource and asks for another."""
    return 0.0 if len(run.stream.state.resources) > 1 else FIRST_CHECK


async def _check(
    run: Run,
    caller: Caller | None,
    stream: Stream[Any],
    nudge: Callable[[], Awaitable[object]] | None,
) -> None:
    """Ends any deadlock that the run is in, and raises if it is to wait no longer."""
    await run.store.refresh([stream])
    if nudge:
        await nudge()
    while await break_deadlock(run):
        pass
    workflow = run.stream.state
    run.require_open(workflow, caller) if caller else run.require_claim(workflow)


async def for_end(
    run: Run,
    caller: Caller | None,
    other: Stream[Workflow],
    number: int,
    seconds: float,
    why: str,
    retried: bool = False,
) -> None:
    """Waits until that run of another workflow has ended, and if it has failed is `retried`."""

    def over(workflow: Workflow) -> bool:
        return workflow.number != number or (
            workflow.finished and not (retried and workflow.failed)
        )

    if not over(other.state):
        if not (retried and (other.state.id, number) in run.workflow.behind):
            body: on_workflow.Behind = {"on": other.state.id, "number": number}
            await run.record(caller, on_workflow.BEHIND("", body))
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
