"""What an integration with another engine asks of the runtime."""

import contextlib
import time
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, TypeVar

from ..._core.errors import Error
from ..._core.records.identity import digest
from ..._core.workflow.failures import pause_in
from ..._tasks import within
from ..engines import ending, watch
from ..engines.activity import Activity, Rerun
from ..engines.block import Execution, waiting
from ..engines.ending import Failure
from ..engines.watch import Fate
from ..ports import Caller
from ..worker import Worker
from ..workflow.run import Run
from .commands import Command, Host, Work, command
from .workflows import Session, WorkflowSession

__all__ = ["ActivitySession", "EngineSession", "Execution", "Failure", "Rerun"]

T = TypeVar("T")

RECHECK = 0.25


class EngineSession(Session):
    @command
    def end(self, worker: Worker, execution: Execution, failure: Failure | None) -> Awaitable[str]:
        """Commits its block, or aborts or holds that for the failure, and tells how it ended."""
        return ending.end(worker, execution, failure)

    @command
    def look_for_closed(self, worker: Worker, fate: Fate) -> Awaitable[None]:
        """One round over the blocks whose engine may have closed them without running our code."""
        return watch.look(worker, fate)


class ActivitySession(WorkflowSession):
    """One try at an activity or a step. `host` is called only once there is something to ask.

    `patience` gives the seconds for which a call may wait before it is held instead.
    """

    keeps_failures = False  # the engine's retry is there to try a failed step again

    def __init__(
        self,
        host: Callable[[], Host],
        execution: Execution,
        step: str,
        patience: Callable[[], float],
        rerun: Rerun | None,
    ) -> None:
        self._activity = Activity(execution, step, rerun)
        self._turns = _InTurns(host, self._activity, patience)
        super().__init__(self._turns, None)

    def _around(self) -> Run | None:
        return self._activity.run

    @property
    def id(self) -> str:
        return self._activity.id

    @property
    def replays(self) -> str:
        return digest(self._activity.execution.chain, self._activity.step)

    @property
    def has_called(self) -> bool:
        return self._activity.run is not None

    @property
    def held_by(self) -> Error | None:
        """The first hold or outage that a call has met. Every later call meets it too."""
        return self._turns.pause

    def has_fallen_short(self) -> Command[bool]:
        """Whether an earlier try asked for an effect that this one has not got to."""
        return Command(self._turns.host(), self._activity.has_fallen_short)


class _InTurns:
    """Has each command of an activity served in a turn of its block."""

    def __init__(
        self, host: Callable[[], Host], activity: Activity, patience: Callable[[], float]
    ) -> None:
        self.host = host
        self.pause: Error | None = None
        self._activity = activity
        self._patience = patience

    async def ask(self, work: Work[T], caller: Caller | None = None) -> T:
        with self._noting():
            return await self._in_turn(work, caller or Caller())

    def wait(self, work: Work[T], caller: Caller | None = None) -> T:
        with self._noting():
            return self._in_turn(work, caller or Caller()).wait()

    def tell(self, work: Work[Any]) -> None:
        self._in_turn(work, Caller()).tell()

    def answer(self, caller: Caller, value: Any) -> None:
        self.host().answer(caller, value)

    def post(self, callback: Callable[..., object], *args: Any) -> object:
        return self.host().post(callback, *args)

    @contextlib.contextmanager
    def _noting(self) -> Iterator[None]:
        if self.pause:
            raise self.pause
        try:
            yield
        except Error as error:
            self.pause = self.pause or pause_in(error)
            raise

    def _in_turn(self, work: Work[T], caller: Caller) -> Command[T]:
        activity, give_up = self._activity, time.monotonic() + self._patience()

        async def served(worker: Worker) -> T:
            task = worker.tasks.spawn(activity.serve(worker, work, caller))
            while not await within(RECHECK, task):
                if time.monotonic() > give_up and activity.is_waiting(worker, caller):
                    caller.leave()
                    raise waiting(activity.id, caller.effect_id)
            return task.result()

        return Command(self.host(), served, caller)
