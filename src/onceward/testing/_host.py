"""A real worker that can be killed inside this process, on a clock that can be moved forward.

Its user code cannot be killed, so it is frozen where it waits for the worker. It is unwound once
the trial has been judged, which frees its threads and whatever else it holds.
"""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Collection, Iterator
from concurrent.futures import Future
from contextvars import Context
from typing import Any, TypeVar, cast

from .._app.app import App
from .._app.execute.executors import Executors, Job, Origin
from .._app.execute.mailbox import Mailbox
from .._ledger.postgres import Postgres
from .._runtime.ports import Caller, Code, Ledger
from .._runtime.session import Work
from .._runtime.worker import Worker
from ._database import Database
from ._faults import Plot
from ._guard import guards, owner
from ._stand_in import StandIn

T = TypeVar("T")

POLL = 0.002
UNWINDING = 2.0  # how long a dead worker's code gets to end
QUIET_TURNS = 20  # of the loop: more than any chain of callbacks between two statements takes


class _Loop(asyncio.SelectorEventLoop):
    def __init__(self, database: Database) -> None:
        self._database = database
        super().__init__()

    def time(self) -> float:
        return super().time() + self._database.skipped


class _CountingLedger:
    """The ledger port. It counts the operations under way, and lets none of the dead through."""

    def __init__(self, host: "TrialHost") -> None:
        self.under_way = 0
        self._host = host

    @property
    def id(self) -> str:
        return self._host.ledger.id

    async def end_lease(self, epoch: int) -> None:
        if not self._host.dead:
            await self.__getattr__("end_lease")(epoch)

    def __getattr__(self, name: str) -> Callable[..., Awaitable[Any]]:
        async def operation(*args: Any, **kwargs: Any) -> Any:
            if self._host.dead:
                await asyncio.Future()
            self.under_way += 1
            try:
                return await getattr(self._host.ledger, name)(*args, **kwargs)
            finally:
                self.under_way -= 1

        return operation


class _Worker(Worker):
    async def drain(self) -> None:
        """It only ever stops by being killed."""


class TrialPlaces(Executors):
    """Knows which of the user's code is running, and marks it as this worker's."""

    def __init__(self, host: "TrialHost", home: Mailbox, before: "TrialPlaces | None") -> None:
        super().__init__()
        self.home, self.plain = home, True
        self.running: set[Job] = set()
        self._host = host
        if before:
            self._blocked = before._blocked  # frozen code may be holding up a loop

    @property
    def calling(self) -> bool:
        """Whether a tool or one of its hooks is running."""
        return any(not job.repeatable for job in self.running.copy())

    def start(self, job: Job, is_async: bool, origin: Origin | None) -> None:
        context = origin.context.copy() if origin else Context()
        context.run(owner.set, self._host)
        done = job._done.pop()

        def ended(value: Any, error: BaseException | None) -> None:
            try:
                done(value, error)
            finally:
                self.running.discard(job)

        job._done.append(ended)
        self.running.add(job)
        super().start(job, is_async, Origin(origin.loop if origin else None, context))

    def finish(self, value: object) -> object:
        """What the test's own function returned, awaited if need be. It is no worker's code."""
        if not isinstance(value, Awaitable):
            return value
        ended: Future[tuple[object, BaseException | None]] = Future()
        job = Job(lambda: value, lambda *outcome: ended.set_result(outcome))
        super().start(job, True, Origin(None, Origin.here().context))
        result, error = ended.result()
        if error:
            raise error
        return result

    def close(self) -> None:
        """Closing its spare loop would unwind the code that is frozen there."""

    def release(self) -> None:
        super().close()


class TrialHost(StandIn):
    places: TrialPlaces

    def __init__(
        self, app: App, database: Database, plot: Plot, home: Mailbox, before: "TrialHost | None"
    ) -> None:
        self.app = app
        self.dead = False
        self._database = database
        self._counting = _CountingLedger(self)
        self._frozen: set[object] = set()
        self._thawed: Future[None] = Future()
        self._thawed.set_running_or_notify_cancel()  # so that no waiter can cancel it
        own = Code(app._tools, app._workflows, steps_with_secrets=app._steps_with_secrets)
        code = plot.around(own, self)
        places = TrialPlaces(self, home, before.places if before else None)
        url, loop = database.url, _Loop(database)
        super().__init__(
            app.name,
            url,
            False,
            app._lease,
            code,
            places=places,
            loop=loop,
            workspaces=database.workspaces,
        )
        guards[app].host = self

    def _assemble(self, app: str, url: str, lease: float, code: Code) -> Worker:
        self.ledger = Postgres(url, self._database.key_path, app, lease)
        return _Worker(app, cast(Ledger, self._counting), code, lease, self.mailbox.loop.time)

    def keep_indexing(self, worker: Worker) -> None:
        """A trial's ledger does not last, and `find` catches up by itself."""

    async def _free_workspaces(self, worker: Worker) -> None:
        """It only ever stops by being killed. The next trial begins with none."""

    def conduct(self, work: Work[T]) -> T:
        """For the trial itself, which outlives the worker: it gets an error if that dies."""
        return super().wait(work)

    async def ask(self, work: Work[T], caller: Caller | None = None) -> T:
        try:
            return await super().ask(work, caller)
        finally:
            if self.dead:
                with self._freezing():
                    while not self._thawed.done():
                        with contextlib.suppress(asyncio.CancelledError):
                            await asyncio.wrap_future(self._thawed)

    def wait(self, work: Work[T], caller: Caller | None = None) -> T:
        with self.places.blocking():
            try:
                return super().wait(work, caller)
            finally:
                if self.dead:
                    with self._freezing():
                        self._thawed.result()

    @contextlib.contextmanager
    def _freezing(self) -> Iterator[None]:
        token = object()
        self._frozen.add(token)
        try:
            yield
        finally:
            self._frozen.discard(token)
        raise asyncio.CancelledError("Its worker ended with a trial of onceward.testing.")

    async def is_quiet(self) -> bool:
        """Whether only time can move anything on. To be asked from within `conduct`."""
        for _ in range(QUIET_TURNS):
            thinking = len(self.places.running) > self.callers
            if thinking or self._is_at_work:
                return False
            await asyncio.sleep(0)
        return not self._is_at_work

    @property
    def _is_at_work(self) -> bool:
        worker = self._worker
        elsewhere = worker and (worker.effects.keeper.busy or worker.workflows.is_probing)
        return bool(self.dead or self._counting.under_way or self.places.calling or elsewhere)

    @property
    def callers(self) -> int:
        """How many wait for the worker, apart from the trial itself."""
        return len(self._waiting) - 1

    def is_busy(self, idle: Collection[str | None]) -> bool:
        """Whether any code is under way, other than to wait for the end of these workflows."""
        parked = sum(caller.workflow_id in idle for caller in list(self._waiting))
        return max(len(self.places.running), self.callers) > parked

    def kill(self) -> None:
        self.dead = True
        self.stop()

    def await_calls(self) -> None:
        """Requests that were in flight at the crash land before any time is skipped."""
        self.ended.result()
        _await(lambda: not self.places.calling)

    def unwind(self) -> None:
        self.kill()
        self.ended.result()
        for job in self.places.running.copy():
            job.cancel()
        self._thawed.set_result(None)
        _await(lambda: not (self.places.running or self._frozen))
        self.places.release()


def _await(condition: Callable[[], bool]) -> None:
    give_up = time.monotonic() + UNWINDING
    while not condition() and time.monotonic() < give_up:
        time.sleep(POLL)
