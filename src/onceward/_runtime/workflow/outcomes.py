"""Waiting for the outcome of a workflow that others run."""

from ..._core.errors import Invalid
from ..._core.records.identity import workflow_stream
from ..._core.records.types import Json
from ..._core.workflow.outcome import end_of
from ..._core.workflow.state import Workflow
from ..admin.status_queries import StatusQueries
from ..ports import Caller
from ..store import Store
from ..stream import Stream
from . import aside, waiting
from .run import Run

PATIENCE = 60.0  # for a database that is away, or of a workflow whose caller waits
RECHECK = 1.0


async def within(
    store: Store, desk: StatusQueries, app: str, caller: Caller, id: str, seconds: float
) -> Json:
    stream, elapsed = await _begun(store, app, id), store.lease.elapsed
    caller.workflow_id, caller.patience, give_up = id, PATIENCE, elapsed() + seconds
    while not (stream.state.finished or caller.gone):
        if stream.fault:
            await store.refresh([stream])
        if (left := give_up - elapsed()) <= 0:
            status = await desk.status(app, id)
            if not stream.state.finished:
                why = "".join(f" {hold.reason} {hold.action}" for hold in status.holds[:1])
                raise TimeoutError(f"The workflow {id} is still {status.state}.{why}")
        else:
            await store.changed(stream, min(left, RECHECK))
    return end_of(stream.state)


async def for_run(run: Run, caller: Caller, id: str) -> Json:
    """The same for another workflow, which is suspended if that takes long.

    A run that a mishap has ended is no outcome, since that would have this one undo its work.
    """
    frame = run.receive(caller)
    if id == run.id or any(part.id == id for part in run.workflow.parts.all.values()):
        raise Invalid(f"{id} ends only with this workflow, so it cannot be waited for here.")
    with run.needing(frame, f"end:{id}"):
        stream, why = await _begun(run.store, run.effects.app, id), "it needs its outcome"
        give_up = run.store.lease.elapsed() + PATIENCE
        while not (other := stream.state).finished or other.failed:
            try:
                await waiting.for_end(run, caller, stream, other.number, RECHECK, why, retried=True)
            except waiting.Waiting as held:
                if run.is_swept and len(run.steps) == 1 and not run.pending:
                    await aside.step(run, held, [caller])
                if run.store.lease.elapsed() > give_up and not (run.waiter and run.waiter.slots):
                    raise
    return end_of(stream.state)


async def _begun(store: Store, app: str, id: str) -> Stream[Workflow]:
    await store.refresh([stream := store.workflow(workflow_stream(app, id))])
    if stream.state.phase == "new":
        raise Invalid(f"No workflow with the id {id!r} has begun.", workflow_id=id)
    return stream
