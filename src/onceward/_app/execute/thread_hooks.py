"""Makes threads and the jobs of thread pools a part of the scope that starts or submits them."""

import functools
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import Context, copy_context
from typing import Any

from ..._core.errors import Invalid
from ..scope import Attempt, InWorkflow, Outcome, Strand, guard, scope
from . import handover, housekeepers, orphan_threads
from .threads import CALL_THREAD

Method = Callable[..., Any]

OUTCOME = "_onceward_outcome"  # the attribute under which a job's future keeps its `Outcome`


def install() -> None:
    handover.wrap(threading.Thread, "start", _start)
    handover.wrap(ThreadPoolExecutor, "submit", _submit)
    handover.wrap(Future, "add_done_callback", _add_done_callback)
    for name in ("result", "exception"):
        handover.wrap(Future, name, functools.partial(look, Future.done))


def bound(function: Callable[..., Any], outcome: Outcome | None = None) -> Callable[..., Any]:
    """The function, to be run anywhere and any number of times as a new branch of this scope."""
    context = copy_context()

    def run(*args: Any, **kwargs: Any) -> Any:
        return context.copy().run(Strand(outcome).run, function, *args, **kwargs)

    return run


def submit_job(submit: Method, pool: object, job: Callable[[], Any]) -> "Future[Any]":
    """Submits to an executor, whose workers serve everyone and so must start in no scope."""
    done = orphan_threads.add("a job of an executor", is_job=True)
    try:
        future: Future[Any] = handover.detached().run(submit, pool, job)
    except BaseException:
        done()
        raise
    Context().run(future.add_done_callback, done)
    return future


def look(
    is_done: Callable[[Any], bool], ask: Method, result: Any, *args: Any, **kwargs: Any
) -> Any:
    """Stands in for a method that tells how a job ended, to note that its outcome was seen."""
    try:
        return ask(result, *args, **kwargs)
    finally:
        if is_done(result):
            _mark_seen(result)
        del result  # or it would be in a cycle with the exception that it raises


def _mark_seen(result: object) -> None:
    if outcome := getattr(result, OUTCOME, None):
        outcome.seen = True


def _submit(submit: Method, pool: object, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    outcome, interpreters = Outcome(), sys.modules.get("concurrent.futures.interpreter")
    # No context can go to another interpreter, and Onceward cannot be imported there.
    if not (interpreters and isinstance(pool, interpreters.InterpreterPoolExecutor)):
        function = bound(function, outcome)
    future = submit_job(submit, pool, functools.partial(function, *args, **kwargs))
    setattr(future, OUTCOME, outcome)
    return future


def _add_done_callback(add: Method, future: "Future[Any]", fn: Callable[..., Any]) -> None:
    if getattr(fn, "__module__", None) == "asyncio.futures":
        _mark_seen(future)  # by whoever awaits the future that asyncio makes of it
        add(future, fn)
    else:
        add(future, bound(fn))


def _start(start: Method, thread: threading.Thread) -> None:
    if thread.ident is not None or housekeepers.has_thread(thread):
        handover.detached().run(start, thread)
        return
    context, run, attributes = copy_context(), thread.run, vars(thread)
    if sys.version_info >= (3, 14) and attributes.get("_context") is not None:
        context = attributes["_context"].copy()  # it was given one on purpose
    context.run(_guard_against_outliving, thread.name)
    done = orphan_threads.add(f"the thread {thread.name}", ends=not thread.daemon or _is_own())
    was_replaced = "run" in attributes

    def restore() -> None:
        if was_replaced:
            attributes["run"] = run
        else:
            attributes.pop("run", None)

    def run_in_scope() -> None:
        restore()
        try:
            context.run(Strand().run, run)
        finally:
            done()

    attributes["run"] = run_in_scope  # on the object, since a subclass may have its own
    try:
        start(thread)
    except Exception:
        restore()
        done()
        raise


def _is_own() -> bool:
    """Whether a new thread may be a daemon only since this one, which Onceward has started, is."""
    return threading.current_thread().name == CALL_THREAD


def _guard_against_outliving(name: str) -> None:
    """A thread that outlives what started it may be serving anyone by then, so it is refused."""
    inside, call = scope.get(), orphan_threads.of_call.get()

    def check(what: str) -> None:
        if isinstance(inside, InWorkflow) and inside.session and inside.session.is_over:
            starter = f"a run of the workflow {inside.session.id}"
        elif isinstance(inside, Attempt) and call and call.ended and scope.get() is inside:
            starter = f"the call of effect {inside.effect_id}"
        else:
            return
        raise Invalid(
            f"{what} was called in the thread {name}, which was started by {starter}. That has "
            "ended, so nothing was sent. Wait for the thread there. If it serves others too, use "
            "a ThreadPoolExecutor, whose jobs belong to whoever submits them."
        )

    if guard.get() is None:
        guard.set(check)
