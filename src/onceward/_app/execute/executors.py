"""Where the user's code runs: coroutines on the user's own loop, plain functions in threads."""

import asyncio
import contextlib
import functools
import inspect
import itertools
import logging
from collections import Counter
from collections.abc import Callable, Iterator
from contextvars import Context, copy_context
from types import CoroutineType
from typing import Any, NamedTuple

from ..._core.errors import NotSent, Refused
from ..._tasks import start_thread
from ..scope import Attempt, guard, scope
from . import django_hooks
from .mailbox import Mailbox
from .orphan_threads import OrphanThreads, of_call
from .threads import Threads

log = logging.getLogger("onceward")

STRANDED_AFTER = 4
REPORTED_AFTER = 8  # checks that find a failed call still waiting for what it started


class Origin(NamedTuple):
    """Where a call came from. Its code runs there too, with the caller's context variables."""

    loop: asyncio.AbstractEventLoop | None
    context: Context

    @classmethod
    def here(cls) -> "Origin":
        return cls(asyncio._get_running_loop(), copy_context())


Done = Callable[[Any, BaseException | None], object]


class Job:
    """`done` is called once, with the value or the error, on whichever thread sees the end.

    A `repeatable` job can be given up while it runs, and done again elsewhere.
    """

    def __init__(self, work: Callable[[], Any], done: Done, repeatable: bool = False) -> None:
        self.work = work
        self.repeatable = repeatable
        self.stranded = 0  # for how many checks in a row its loop has not been running
        self.mailbox: Mailbox | None = None
        self.task: asyncio.Task[None] | None = None
        self.context: Context | None = None  # that of its task
        self.started = False
        self.stragglers = None if repeatable else OrphanThreads()
        self._done: list[Done] = [done]

    def end(self, value: Any, error: BaseException | None) -> None:
        try:
            done = self._done.pop()
        except IndexError:
            return
        # The work refers to this job, and such cycles would keep the garbage collector busy.
        self.work, self.task, self.context = _nothing, None, None
        if self.stragglers:
            self.stragglers.ended = True
        done(value, error)

    def cancel(self) -> None:
        """A thread cannot be stopped, so it runs on."""
        if self.mailbox:
            self.mailbox.post(lambda: self.task and self.task.cancel())


class Executors:
    def __init__(self) -> None:
        self.home: Mailbox | None = None  # the loop that entered the app
        self.plain = False  # a plain `with` entered it, so any loop that calls is a passing one
        self._latest: Mailbox | None = None
        self._mailboxes: dict[asyncio.AbstractEventLoop, Mailbox] = {}
        self._blocked: Counter[asyncio.AbstractEventLoop] = Counter()
        self._spare: Mailbox | None = None
        self._jobs: set[Job] = set()
        self._failed: dict[
            OrphanThreads, tuple[str, Iterator[int]]
        ] = {}  # effect id, checks so far
        self._threads = Threads()

    def mailbox(self) -> Mailbox:
        """That of the running loop."""
        loop = asyncio.get_running_loop()
        mailbox = self._mailboxes.get(loop)
        if mailbox is None:
            mailbox = self._mailboxes[loop] = Mailbox(loop)
        self._latest = mailbox
        return mailbox

    @contextlib.contextmanager
    def blocking(self) -> Iterator[None]:
        """Keeps work away from a loop whose thread is about to wait for that very work."""
        loop = asyncio._get_running_loop()
        if loop is None:
            yield
            return
        self._blocked[loop] += 1
        try:
            yield
        finally:
            self._blocked[loop] -= 1

    def start(self, job: Job, is_async: bool, origin: Origin | None) -> None:
        context = origin.context.copy() if origin else Context()
        if not is_async:
            try:
                self._threads.start(functools.partial(context.run, self._run, job))
            except RuntimeError as error:
                job.end(None, error)
            return
        job.mailbox, job.context = self._choose(origin), context
        self._jobs.add(job)
        job.mailbox.post(self._create_task, job)

    def _choose(self, origin: Origin | None) -> Mailbox:
        own = self._mailboxes.get(origin.loop) if origin and origin.loop else None
        for mailbox in (own, self.home, None if self.plain else self._latest):
            if mailbox and mailbox.loop.is_running() and not self._blocked.get(mailbox.loop):
                return mailbox
        if self._spare is None:
            self._spare = Mailbox(asyncio.new_event_loop())
            start_thread("onceward-code", _serve, self._spare.loop)
        return self._spare

    def _create_task(self, job: Job) -> None:
        job.task = asyncio.get_running_loop().create_task(self._await(job), context=job.context)

    def _run(self, job: Job) -> None:
        try:
            with django_hooks.connections_for_job():
                value = _begin(job)
                if inspect.iscoroutine(value):
                    value = asyncio.run(value)  # a plain function that only hands on a coroutine
        except BaseException as error:
            self._fail(job, error)
        else:
            job.end(value, None)

    async def _await(self, job: Job) -> None:
        try:
            value = _begin(job)
            if type(value) is CoroutineType or inspect.isawaitable(value):
                value = await value
        except BaseException as error:
            self._jobs.discard(job)
            self._fail(job, error)
            if isinstance(error, KeyboardInterrupt | SystemExit):
                raise
        else:
            self._jobs.discard(job)
            job.end(value, None)

    def _fail(self, job: Job, error: BaseException) -> None:
        """A call that may have sent has really ended only when all that it started has.

        `Refused` and `NotSent` are the tool's own word on its request, so they wait only for jobs,
        and not for a thread or task that may be a helper which never ends.
        """
        attempt, stragglers = scope.get(), job.stragglers
        if not (stragglers and job.started and isinstance(attempt, Attempt) and attempt._sends):
            return job.end(None, error)

        def end() -> None:
            self._failed.pop(stragglers, None)
            job.end(None, error)

        self._failed[stragglers] = (attempt.effect_id, itertools.count(1))
        stragglers.wait(end, only_jobs=isinstance(error, Refused | NotSent))

    def _drop(self, job: Job) -> None:
        self._jobs.discard(job)
        (job.context or Context()).copy().run(self._fail, job, asyncio.CancelledError())

    def tidy(self) -> None:
        """Ends the jobs of loops that were closed, or left stopped, under them."""
        self._check_failed()
        for loop in [loop for loop in list(self._mailboxes) if loop.is_closed()]:
            del self._mailboxes[loop]
            self._blocked.pop(loop, None)
        for job in list(self._jobs):
            if (task := job.task) and task.cancelled():
                self._drop(job)  # before its first step, so it could not say so itself
            if not job.mailbox or job.mailbox.loop.is_running():
                job.stranded = 0
                continue
            job.stranded += 1
            if job.mailbox.loop.is_closed() or (job.repeatable and job.stranded > STRANDED_AFTER):
                job.cancel()
                self._drop(job)

    def _check_failed(self) -> None:
        for stragglers, (effect_id, checks) in self._failed.copy().items():
            stragglers.poll()
            if next(checks) == REPORTED_AFTER and (names := stragglers.awaited()):
                log.warning(
                    "The call of effect %s has failed, and cannot be proved absent while what it "
                    "started is running: %s.",
                    effect_id,
                    ", ".join(sorted(set(names))),
                )

    def close(self) -> None:
        if self._spare:
            self._spare.post(self._spare.loop.stop)


def _nothing() -> None:
    pass


def _serve(loop: asyncio.AbstractEventLoop) -> None:
    with asyncio.Runner(loop_factory=lambda: loop):
        while True:
            with contextlib.suppress(SystemExit, KeyboardInterrupt):  # raised by a job
                return loop.run_forever()


def _begin(job: Job) -> Any:
    """A job is its own scope, whichever thread or call its context was copied from."""
    of_call.set(job.stragglers)
    if guard.get():
        guard.set(None)
    return job.work()
