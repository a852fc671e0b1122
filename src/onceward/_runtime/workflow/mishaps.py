"""Decides whether the way in which a run has ended is a decision, or a mishap that holds it."""

import traceback
from pathlib import Path

from ..._core.errors import Refused
from ..._core.records.identity import shorten
from ..._core.workflow import failures
from ..._core.workflow.frame import Frame
from ..._core.workflow.held import MishapHold
from ..._core.workflow.mishap import CRASHES, Mishap, is_deadly
from . import divergence
from .run import Run, StepError

LONGEST_TRACEBACK = 4000

_OURS = f"{Path(__file__).parents[2]}/"


async def require_decision(run: Run, frame: Frame, error: BaseException) -> bool:
    """Raises a hold, unless the exception that has left the frame's code may undo its work.

    Gives False for a mishap that may end the run only because there is nothing to undo.
    """
    if run.pending:
        await run.store.change([run.stream], lambda _: None)  # an intent may be on its way
    leaves = list(failures.leaves(error))
    of_steps, natures = _of_steps(run, error), _natures(run, error)
    keeps_trying = not run.is_block and any(e.nature == "passing" for e in of_steps.values())
    keeps_trying = keeps_trying or not (run.has_caller or natures == {"deliberate"})
    # What a part does is no guide to the effects of its siblings, which its abort could undo.
    has_work = has_effects(run) or run.workflow.waits.all or run.workflow.workspaces
    if frame is run.root and not (keeps_trying or has_work):
        return natures == {"deliberate"}
    cause = run.cause(error)
    told = f"{cause['type']}: {shorten(cause['message'], 500)}".removesuffix(": ")
    if natures == {"deliberate"}:
        replayed = all(id(leaf) in of_steps or isinstance(leaf, Refused) for leaf in leaves)
        mishap = await divergence.before_abort(run, frame, told, replayed)
    else:
        kind, what = ("bug", "has a bug") if "bug" in natures else ("failing", "met a failure")
        reason = f"The workflow {run.id} {what} ({told.removesuffix('.')}). Nothing was undone."
        advice = error.advice if isinstance(error, failures.Thrown) else ""
        mishap = Mishap(kind, f"{reason} {advice}".strip())
        if handled := _handled(run, error):
            then = "the step whose recorded exception it was handling is run again"
            mishap = mishap._replace(then=then, slots=handled)
    if mishap:
        failed = [] if mishap.kind == "diverged" else list(of_steps.values())
        clean_ups = [s for e in failed for who, s in run.aftermath[e.since :] if who is e.strand]
        mishap = mishap._replace(traceback=_traceback(run, error))
        held = MishapHold(run.workflow, mishap, [e.slot for e in failed], clean_ups)
        # Its cause is for the caller's own log, unless that would show what is masked.
        text = "".join(traceback.format_exception(error))
        raise held from (error if run.masked(text) == text else None)
    return True


def is_mishap(run: Run, error: BaseException) -> bool:
    return _natures(run, error) != {"deliberate"}


def _of_steps(run: Run, error: BaseException) -> dict[int, StepError]:
    raised = (error, *failures.leaves(error))
    return {id(e.error): e for e in run.step_errors if any(e.error is x for x in raised)}


def _natures(run: Run, error: BaseException) -> set[failures.Nature]:
    of_steps = _of_steps(run, error)
    natures = {e.nature for e in of_steps.values()}
    if id(error) not in of_steps:
        others = (leaf for leaf in failures.leaves(error) if id(leaf) not in of_steps)
        natures |= set(map(failures.nature, others))
    return natures


def _handled(run: Run, error: BaseException) -> tuple[str, ...]:
    """The steps in whose replayed exception's handler it arose. That may lack an attribute."""
    contexts = [leaf.__context__ for leaf in failures.leaves(error)]
    return tuple(
        e.slot for e in run.step_errors if e.replayed and any(e.error is c for c in contexts)
    )


def note_dropped_call(run: Run, frame: Frame, what: str) -> None:
    """Holds the workflow, whatever its code does next, since a call in it was never made."""
    if not run.over:
        reason = f"The workflow {run.id} has a bug ({what}). Nothing more was sent, or undone."
        run.miss(frame, "unawaited", MishapHold(run.workflow, Mishap("bug", reason)))


def require_no_crash_loop(run: Run, code: str) -> None:
    """Raises a hold if this code has taken its worker down too often, and no effect is to blame."""
    lost = run.workflow.lost
    if not (code and is_deadly(code, [version for _, version in lost])):
        return
    attempts = (a for id in run.workflow.effect_ids for a in run.effect(id).attempts)
    in_a_call = {attempt.epoch for attempt in attempts if attempt.seen in (None, "unknown")}
    if in_a_call.issuperset(epoch for epoch, _ in lost[-CRASHES:]):
        return
    reason = (
        f"The last {len(lost)} runs of the workflow {run.id} each ended with the death of their "
        "worker, at the same place. Nothing was undone."
    )
    raise MishapHold(run.workflow, Mishap("crashed", reason))


def has_effects(run: Run) -> bool:
    """Whether any stands, or may yet."""
    effects = (run.effect(ask.effect_id) for ask in run.workflow.kept().values())
    return any(effect.state not in ("refused", "dropped", "undone") for effect in effects)


def _traceback(run: Run, error: BaseException) -> str:
    """Its end, where the cause is, without the runtime's own frames."""
    whole = traceback.TracebackException.from_exception(error)
    whole.stack[:] = [frame for frame in whole.stack if not frame.filename.startswith(_OURS)]
    stack = error.report.get("stack") if isinstance(error, failures.Thrown) else None
    text = run.masked(stack or "".join(whole.format()))
    return shorten(text[-LONGEST_TRACEBACK:], LONGEST_TRACEBACK)
