"""What an engine's integration does with a block: try an activity in it, and end it."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, NoReturn, TypeVar, cast

from .._app.app import App
from .._app.execute.calling import Ask, Script
from .._app.host import Host, Work
from .._app.scope import InWorkflow, scope, strand
from .._core.errors import Aborted, Conflict, Error, Invalid, Refused, Stale, Unsafe
from .._core.records.identity import shorten
from .._core.workflow import failures
from .._core.workflow.failures import pause_in
from .._core.workflow.held import MishapHold
from .._core.workflow.mishap import KINDS, Mishap
from .._core.workflow.outcome import Ending
from .._runtime.ports import Caller
from .._runtime.tasks import within
from .._runtime.worker import Worker
from .._runtime.workflow.mishaps import has_effects
from .._runtime.workflow.run import Run
from ._engine_block import Execution, enter, open_block, step_out, waiting
from ._engine_run import AttemptRun, Rerun, has_skipped

T = TypeVar("T")

# A retry would only be given the same answer again.
FINAL = (Refused, Conflict, Stale, Unsafe, Aborted, Invalid)

RECHECK = 0.25


class Failure(NamedTuple):
    """Why an engine's workflow has closed with no result. Only a decision undoes its effects."""

    reason: str
    mishap: str | None = None  # the kind of hold, if it was no decision
    run: Rerun | None = None  # the one whose own code has raised


def mishap_in(error: BaseException) -> str | None:
    """The kind of hold for an exception that has left an activity, unless it was on purpose."""
    return {"bug": "bug", "passing": "failing"}.get(failures.nature_in_step(error))


class Attempt:
    """One try at an activity or a step. To the calls in it, it stands in for the app's host.

    `patience` gives the seconds for which a call may wait before it is held instead.
    """

    def __init__(
        self,
        app: App,
        execution: Execution,
        step: str,
        patience: Callable[[], float] = lambda: math.inf,
        rerun: Rerun | None = None,
    ) -> None:
        self._app = app
        self._run = AttemptRun(execution, step, rerun)
        self._patience = patience
        self._pause: Error | None = None

    @property
    def has_called(self) -> bool:
        return self._run._begun

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """Code that went on past a `Held` lacks an outcome, so it ends in that `Held`."""
        token = scope.set(InWorkflow(self._app, cast(Host, self), self._run, strand()))
        try:
            yield
        except Exception:
            if self._pause is None:
                raise
        finally:
            scope.reset(token)
        if self._pause:
            raise self._pause

    def shortfall(self) -> Script[str | None]:
        """For a try that has raised on purpose: that is no decision if earlier ones got further."""
        return "bug" if (yield Ask(self._app._host(), self._run.has_fallen_short)) else None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._app._host(), name)

    async def ask(self, work: Work[T], caller: Caller) -> T:
        with self._noting():
            return await self._app._host().ask(self._in_turn(work, caller), caller)

    def wait(self, work: Work[T], caller: Caller) -> T:
        with self._noting():
            return self._app._host().wait(self._in_turn(work, caller), caller)

    @contextlib.contextmanager
    def _noting(self) -> Iterator[None]:
        if self._pause:
            raise self._pause
        try:
            yield
        except Error as error:
            self._pause = self._pause or pause_in(error)
            raise

    def _in_turn(self, work: Work[T], caller: Caller) -> Work[T]:
        give_up = time.monotonic() + self._patience()

        async def served(worker: Worker) -> T:
            task = worker.tasks.spawn(self._run.serve(worker, work, caller))
            while not await within(RECHECK, task):
                if time.monotonic() > give_up and self._run.is_waiting(worker, caller):
                    caller.leave()
                    raise waiting(self._run.id, caller.effect_id)
            return task.result()

        return served


def end(app: App, execution: Execution, failure: Failure | None) -> Script[str]:
    """Commits, or aborts or holds for that failure, and tells how it ended. It can be repeated.

    A block is begun even if no tool was called, so that a straggler cannot begin one later.
    """

    async def work(worker: Worker) -> str:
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

    told: str = yield Ask(app._host(), work)
    return told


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


def stands(app: App, workflow_id: str | None, effect_id: str | None) -> Script[bool]:
    """Whether the ledger still lists a hold on that effect or, with none, a mishap."""
    if not workflow_id:
        return False
    status = yield Ask(app._host(), lambda worker: worker.desk.status(app.name, workflow_id))
    return any(h.effect_id == effect_id if effect_id else h.kind in KINDS for h in status.holds)


@contextlib.contextmanager
def barred(where: str) -> Iterator[None]:
    """Refuses calls that would otherwise go out as if they were in no workflow."""

    def refuse(_: object) -> NoReturn:
        raise Invalid(f"Nothing was sent: Onceward cannot be called {where}.")

    kind: Any = type("Barred", (InWorkflow,), {"app": property(refuse)})
    outer = scope.get()
    scope.set(kind(None, None, None, None))
    try:
        yield
    finally:
        scope.set(outer)  # an evicted workflow is closed in another context, where no token fits
