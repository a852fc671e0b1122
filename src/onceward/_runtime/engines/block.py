"""An engine's workflow as one block, which its activities or steps enter call by call.

A turn for a whole activity would let one that hangs shut out its siblings and its own retry. So
the block is claimed only while a call is being served, and it has no deadline: the engine ends it.
"""

from typing import NamedTuple

from ..._core.effect.contract import LONGEST
from ..._core.errors import Aborted, Conflict, Held
from ..._core.records import on_workflow
from ..._core.records.identity import shorten
from ..._core.records.types import Json
from ..._core.workflow.opening import Opening, begun
from ..._core.workflow.outcome import Ending
from ..._core.workflow.state import Workflow
from ..ports import Caller
from ..stream import Draft
from ..worker import Worker
from ..workflow.run import Run

OWNER = "engine"  # the slot that says which execution a block belongs to
LONGEST_ID = 400


class Execution(NamedTuple):
    """One start of an engine's workflow."""

    id: str
    chain: str  # tells it from other starts under the same id
    round: int = 1  # counts the engine's retries of the whole workflow
    home: dict[str, Json] | None = None  # the `engine`, its `id`, and what else finds it there


def _require_latest(workflow: Workflow, execution: Execution) -> None:
    if workflow.steps[OWNER]["round"] > execution.round:
        message = f"The workflow {workflow.id} has been retried since, so this run has no say."
        raise Aborted(message, workflow_id=workflow.id)


def _ids(execution: Execution) -> tuple[str, str]:
    id = shorten(execution.id, LONGEST_ID)
    return id, f"{id}~{execution.chain}"


async def find_block(worker: Worker, execution: Execution) -> Workflow | None:
    streams = [worker.workflows._stream(id) for id in _ids(execution)]
    await worker.store.refresh(streams)
    blocks = (stream.state for stream in streams)
    return next((b for b in blocks if b.steps.get(OWNER, {}).get("chain") == execution.chain), None)


async def open_block(worker: Worker, execution: Execution) -> str:
    """Begins the execution's block if need be, and gives its id."""
    for candidate in _ids(execution):
        if await _take(worker, execution, candidate):
            return candidate
    raise Conflict(f"The id {candidate} is taken by other work.", workflow_id=candidate)


async def _take(worker: Worker, execution: Execution, id: str) -> bool:
    stream = worker.workflows._stream(id)
    ours = {"chain": execution.chain, "round": execution.round, "home": execution.home}

    def decide(draft: Draft) -> bool:
        workflow = draft.state(stream)
        owner = workflow.steps.get(OWNER, {})
        if workflow.phase != "new" and owner.get("chain") != execution.chain:
            return False
        if owner.get("round", 0) < execution.round:
            opening, never = Opening(id, None, retry=True), draft.now.latest + LONGEST
            draft.add(stream, begun(worker.app, workflow, opening, run=None, deadline=never))
            if draft.state(stream).phase == "open":
                draft.add(stream, on_workflow.STEP("", {"slot": OWNER, "value": ours}))
        return True

    return await worker.store.change([stream], decide)


async def enter(worker: Worker, execution: Execution, id: str) -> Run:
    try:
        turn = await worker.workflows.enter(Caller(), Opening(id, None))
    except Conflict as busy:
        raise waiting(id) from busy
    try:
        _require_latest(turn.workflow, execution)
    except Aborted:
        await worker.workflows.leave(Caller(), turn, Ending("suspended"))
        raise
    return turn


async def step_out(worker: Worker, turn: Run, hold: Held | None) -> None:
    """Ends a turn, and leaves the block open, under that hold if there is one."""
    try:
        ending = Ending("raised", error=hold) if hold else Ending("suspended")
        await worker.workflows.leave(Caller(), turn, ending)
    except Held as told:
        if told is not hold:
            raise


def waiting(id: str, effect_id: str | None = None) -> Held:
    reason = f"A call in the workflow {id} still waits for its turn or its outcome."
    return Held(reason, reason=reason, kind="dependency", effect_id=effect_id, workflow_id=id)
