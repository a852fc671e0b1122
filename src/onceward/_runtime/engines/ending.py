"""Ends the block of an engine's workflow that has closed: it commits, aborts or is held."""

from typing import NamedTuple

from ..._core.errors import Aborted, Error
from ..._core.records.identity import shorten
from ..._core.workflow.held import MishapHold
from ..._core.workflow.mishap import Mishap
from ..._core.workflow.outcome import Ending
from ..ports import Caller
from ..worker import Worker
from ..workflow.mishaps import has_effects
from ..workflow.run import Run
from .activity import Rerun, has_skipped
from .block import Execution, enter, open_block, step_out


class Failure(NamedTuple):
    """Why an engine's workflow has closed with no result. Only a decision undoes its effects."""

    reason: str
    mishap: str | None = None  # the kind of hold, if it was no decision
    run: Rerun | None = None  # the one whose own code has raised


async def end(worker: Worker, execution: Execution, failure: Failure | None) -> str:
    """Tells how it ended. It can be repeated.

    A block is begun even if no tool was called, so that a straggler cannot begin one later.
    """
    id = await open_block(worker, execution)
    ending = Ending("raised", error=Error(failure.reason)) if failure else Ending("returned")
    try:
        turn = await enter(worker, execution, id)
        if failure and _has_work(turn):
            if failure.mishap:
                return await _hold(worker, turn, failure)
            if failure.run and has_skipped(turn.workflow, failure.run):
                why = f"{failure.reason}, before it came to the calls of an earlier run"
                return await _hold(worker, turn, Failure(why, "bug"))
        await worker.workflows.leave(Caller(), turn, ending)
    except Aborted as aborted:
        if failure is None:
            raise
        return str(aborted)
    return f"The workflow {id} has committed."


async def hold(worker: Worker, execution: Execution, id: str, failure: Failure) -> None:
    """Lists an open block as held, since its engine will not come back to it unasked."""
    if (turn := await enter(worker, execution, id)).token:
        await _hold(worker, turn, failure)


def _has_work(turn: Run) -> bool:
    return bool(turn.token and (has_effects(turn) or turn.workflow.staged))


async def _hold(worker: Worker, turn: Run, failure: Failure) -> str:
    why = shorten(turn.masked(failure.reason), 500).removesuffix(".")
    reason = (
        f"The workflow {turn.id} has closed in its engine ({why}). Nothing was undone. To finish "
        "it, reset it in Temporal, or resume or rewind it in DBOS: its calls are replayed."
    )
    held = MishapHold(turn.workflow, Mishap(failure.mishap or "failing", reason))
    await step_out(worker, turn, held)
    return str(held)
