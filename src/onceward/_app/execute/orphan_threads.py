"""Tracks the work that a tool's call has started, so that a failed call ends only when that has.

`asyncio.to_thread(sdk.charge)` goes on after its caller has timed out, and may still send. Threads,
jobs and processes are entered here as they start. Tasks are looked for only once the call has
failed, by their context, so that they cost a successful call nothing.
"""

import asyncio
import gc
import sys
from collections.abc import Callable
from contextvars import Context, ContextVar
from typing import Any, NamedTuple

from ..scope import InWorkflow, scope
from . import housekeepers


class _Work(NamedTuple):
    name: str
    is_job: bool  # it was given to a pool, so it is bound to end
    is_over: Callable[[], bool] | None  # for an end that nobody reports


class OrphanThreads:
    """Those of one call. Any thread may use it: each change is one operation on a container."""

    __slots__ = ("_loops", "_only_jobs", "_running", "_then", "ended")

    def __init__(self) -> None:
        self.ended = False
        self._running: dict[object, _Work] = {}
        self._loops: set[asyncio.AbstractEventLoop] = set()
        self._only_jobs = False
        self._then: list[Callable[[], None]] | None = None

    def add(
        self, name: str, *, is_job: bool = False, is_over: Callable[[], bool] | None = None
    ) -> Callable[..., None]:
        """Enters work before it starts. Returns what to call when it has ended."""
        key = object()
        if not self.ended:
            self._running[key] = _Work(name, is_job, is_over)
        return lambda *_: self._remove(key)

    def visit(self, loop: asyncio.AbstractEventLoop) -> None:
        """Covers the callbacks that a loop has been sent so far, and the tasks that they start."""
        if self.ended:
            return
        self._loops.add(loop)
        done = self.add("a callback of an event loop", is_over=loop.is_closed)

        def arrive() -> None:
            if self._then:
                self._find_tasks(loop)
            done()

        try:
            loop.call_soon_threadsafe(arrive, context=Context())
        except RuntimeError:  # it is closed
            done()

    def wait(self, then: Callable[[], None], only_jobs: bool) -> None:
        """Calls `then` once nothing is left: at once, or on the thread that sees the last end."""
        done = self.add("the call itself", is_job=True)
        self._only_jobs, self._then = only_jobs, [then]
        self.poll()
        if not only_jobs:
            for loop in self._loops.copy():
                self.visit(loop)
            if here := asyncio._get_running_loop():
                self._find_tasks(here)
        done()

    def poll(self) -> None:
        """Notices the ends that nobody reports."""
        for key, work in self._running.copy().items():
            if work.is_over and work.is_over():
                self._remove(key)

    def awaited(self) -> list[str]:
        """The names of what the call waits for."""
        running = self._running.copy().values()
        return [work.name for work in running if work.is_job or not self._only_jobs]

    def _remove(self, key: object) -> None:
        self._running.pop(key, None)
        if self._then and not self.awaited():
            try:
                then = self._then.pop()
            except IndexError:  # another thread was first
                return
            self.ended = True
            then()

    def _find_tasks(self, loop: asyncio.AbstractEventLoop) -> None:
        """It runs on that loop, so that no task can start another and end unseen meanwhile."""

        def ended(task: "asyncio.Task[Any]") -> None:
            if self._then and not any(map(_is_task_of(loop), self._running.copy().keys() - {task})):
                self._find_tasks(loop)
            self._remove(task)

        for task in asyncio.all_tasks(loop) - {asyncio.current_task(loop)}:
            is_ours = context_of(task).get(of_call) is self
            if is_ours and task not in self._running and not housekeepers.has_task(task):
                self._running[task] = _Work(f"the task {task.get_name()}", False, loop.is_closed)
                task.add_done_callback(ended, context=Context())


of_call: ContextVar[OrphanThreads | None] = ContextVar("onceward call", default=None)


def add(
    name: str,
    *,
    is_job: bool = False,
    is_over: Callable[[], bool] | None = None,
    ends: bool = False,
) -> Callable[..., None]:
    """Enters work with the call that is starting it, or with the run if it is meant to end."""
    if call := of_call.get():
        return call.add(name, is_job=is_job, is_over=is_over)
    inside = scope.get()
    if not ((is_job or ends) and isinstance(inside, InWorkflow) and inside.session):
        return lambda *_: None
    jobs, key = inside.session.jobs, object()  # a run is not suspended while it has any
    jobs.add(key)
    return lambda *_: jobs.discard(key)


def _is_task_of(loop: asyncio.AbstractEventLoop) -> Callable[[object], bool]:
    return lambda key: asyncio.isfuture(key) and key.get_loop() is loop


def context_of(task: "asyncio.Task[Any]") -> Context:
    if sys.version_info >= (3, 12):
        return task.get_context()
    # Python 3.11 has no accessor. A task refers to its own context before those of its callbacks.
    own = getattr(task, "_context", None)  # a task that is written in Python
    return next(c for c in (own, *gc.get_referents(task), Context()) if isinstance(c, Context))
