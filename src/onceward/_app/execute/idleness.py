"""Tells whether a workflow function can do nothing until one of its durable waits ends.

Only then may it be suspended. Whatever is not recognised counts as work, which costs only memory.
"""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

from ..scope import InWorkflow, scope
from . import handover, housekeepers
from .orphan_threads import context_of

TURNS = 8  # of the loop, in which code that was just given an answer gets to its next wait

Task = asyncio.Task[Any]


class Question(NamedTuple):
    session: object
    root: Task | None
    waiting: Collection[object]  # the tasks that are in a durable wait
    answer: Callable[[bool], object]


class Probe:
    """For one event loop. One look at its tasks answers all who have asked meanwhile."""

    def __init__(self) -> None:
        self._questions: list[Question] = []

    def ask(self, question: Question) -> None:
        """To be called on that loop."""
        self._after(TURNS, question)

    def _after(self, turns: int, question: Question) -> None:
        loop = asyncio.get_running_loop()
        if turns:
            loop.call_soon(self._after, turns - 1, question)
            return
        if not self._questions:
            loop.call_soon(self._look)
        self._questions.append(question)

    def _look(self) -> None:
        questions, self._questions = self._questions, []
        tasks: defaultdict[object, set[Task]] = defaultdict(set)
        for task in asyncio.all_tasks():
            inside = context_of(task).get(scope)
            if isinstance(inside, InWorkflow) and not housekeepers.has_task(task):
                tasks[inside.session].add(task)
        for session, root, waiting, answer in questions:
            ours = tasks[session]
            answer(root in ours and all(_is_parked(task, ours, waiting) for task in ours))


def _is_parked(task: Task, ours: Collection[Task], waiting: Collection[object]) -> bool:
    coroutines = list(_chain(task.get_coro()))
    if task.cancelling():
        return False
    if task in waiting:
        return True
    future = getattr(task, "_fut_waiter", None)
    if future is None or future.done() or not coroutines:
        return False
    frame = coroutines[-1].cr_frame
    module, function = frame.f_globals.get("__name__"), frame.f_code.co_name
    if module == "asyncio.taskgroups":
        return all(_is_ours(one, ours) for one in frame.f_locals["self"]._tasks)
    if (module, function) == ("asyncio.tasks", "_wait"):
        joined = frame.f_locals["fs"]
        return frame.f_locals["timeout"] is None and all(_is_ours(one, ours) for one in joined)
    return _is_ours(future, ours)


def _is_ours(future: "asyncio.Future[Any]", ours: Collection[Task]) -> bool:
    """Whether only those tasks can complete it. What `gather` gives has children."""
    if children := getattr(future, "_children", None):
        return all(_is_ours(child, ours) for child in children)
    return future.done() or future in ours


def _chain(coroutine: Any) -> Iterator[Any]:
    while getattr(coroutine, "cr_frame", None):
        yield coroutine
        coroutine = coroutine.cr_await


def install() -> None:
    """A suspension would keep an `asyncio.timeout` from ever firing."""
    handover.wrap(asyncio.Timeout, "__aenter__", _enter_timeout)
    handover.wrap(asyncio.Timeout, "__aexit__", _leave_timeout)


def _enter_timeout(enter: Callable[..., Any], timeout: asyncio.Timeout) -> Any:
    if isinstance(inside := scope.get(), InWorkflow) and inside.session and timeout.when():
        inside.session.jobs.add(timeout)
    return enter(timeout)


def _leave_timeout(leave: Callable[..., Any], timeout: asyncio.Timeout, *error: Any) -> Any:
    if isinstance(inside := scope.get(), InWorkflow) and inside.session:
        inside.session.jobs.discard(timeout)
    return leave(timeout, *error)
