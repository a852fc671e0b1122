"""Suspends a run that only waits for its turn or for another workflow, unseen by its code."""

from collections.abc import Iterable
from typing import NoReturn

from ..._core.errors import Held
from ..._core.workflow.outcome import Ending
from ..ports import Caller, Dismissed
from .run import Run

REPLAY = 0.05  # for each request so far, a run stays in memory that long before it leaves a queue


async def from_queue(run: Run, waited: float, held: Held) -> None:
    """Returns if the run is to stay, as when one of its calls is under way."""
    if run.is_dismissed:
        await _unwind(run)
    if not run.is_swept or run.steps or waited < len(run.stream.state.asks) * REPLAY:
        return
    effects = (id and run.key(id).state.find(id) for id in (c.effect_id for c in run.pending))
    if not all(effect and (effect.in_queue or effect.deferred) for effect in effects):
        return
    if run.stop is None:
        raise held  # it is committing or aborting, so none of its code runs
    await step(run, held, run.pending)


async def step(run: Run, held: Held, callers: Iterable[Caller]) -> None:
    """Returns if its code can do anything while these callers wait, or has a timer to keep."""
    if run.probe is None or (run.waiter and run.waiter.slots):
        return
    before = len(run.asked), len(run.pending), len(run.steps)
    idle = await run.is_idle([caller.strand for caller in callers])
    if not (idle and before == (len(run.asked), len(run.pending), len(run.steps))):
        return
    if run.stop and not run.over:
        run.dismiss(Ending("waiting", error=held))
        await _unwind(run)


async def _unwind(run: Run) -> NoReturn:
    """Not before the run is suspended."""
    while not run.is_closed:
        await run.store.changed(run.stream, 1.0)
    raise Dismissed
