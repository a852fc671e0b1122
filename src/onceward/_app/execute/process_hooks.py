"""Tells child processes and the jobs of process pools where they come from, and tracks them.

`multiprocessing.pool.ThreadPool` is here too, since it shares its methods with `Pool`.
"""

import functools
import os
import subprocess
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextvars import copy_context
from multiprocessing.pool import TERMINATE, ApplyResult, Pool, ThreadPool
from multiprocessing.process import BaseProcess
from typing import Any

from ..scope import Outcome
from . import handover, orphan_threads
from .children import Heritage, OnArrival
from .thread_hooks import OUTCOME, Method, bound, look, submit_job

# The parameters of each method of a pool that takes work. The others call one of these.
_POOL_METHODS = {
    "apply_async": ("func", "args", "kwds", "callback", "error_callback"),
    "_map_async": ("func", "iterable", "mapper", "chunksize", "callback", "error_callback"),
    "imap": ("func", "iterable", "chunksize"),
    "imap_unordered": ("func", "iterable", "chunksize"),
}


def install() -> None:
    os.register_at_fork(after_in_child=_after_fork)
    handover.wrap(BaseProcess, "start", _start)
    handover.wrap(subprocess.Popen, "__init__", _popen)
    handover.wrap(ProcessPoolExecutor, "submit", _submit)
    handover.wrap(Pool, "__init__", _make_pool)
    for name in _POOL_METHODS:
        handover.wrap(Pool, name, functools.partial(_give, name))
    for name in ("get", "successful"):
        handover.wrap(ApplyResult, name, functools.partial(look, ApplyResult.ready))


def _after_fork() -> None:
    if handover.is_due():
        Heritage.here().enter()


def _start(start: Method, process: BaseProcess) -> None:
    """A child that is spawned unpickles its process object, and with it this attribute."""
    vars(process)["_onceward_heritage"] = OnArrival(Heritage.here())
    try:
        start(process)
    finally:
        del vars(process)["_onceward_heritage"]
    _track(process.pid)


def _popen(make: Method, process: "subprocess.Popen[Any]", /, *args: Any, **kwargs: Any) -> None:
    make(process, *args, **kwargs)
    _track(process.pid, lambda: process.returncode is not None)


def _track(pid: int | None, was_reaped: Callable[[], bool] = lambda: False) -> None:
    def is_over() -> bool:
        """It does not reap the process, since its owner is to learn the exit status."""
        import psutil

        try:
            return was_reaped() or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
        except psutil.Error as error:
            return isinstance(error, psutil.NoSuchProcess)

    orphan_threads.add(f"the process {pid}", is_over=is_over)


def _submit(submit: Method, pool: object, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    job = functools.partial(Heritage.here().run, function, *args, **kwargs)
    return submit_job(submit, pool, job)


def _make_pool(make: Method, /, *args: Any, **kwargs: Any) -> None:
    """Its workers serve everyone, so they must start in no scope."""
    handover.detached().run(make, *args, **kwargs)


def _give(name: str, give: Method, pool: Any, /, *args: Any, **kwargs: Any) -> Any:
    given = dict(zip(_POOL_METHODS[name], args, strict=False)) | kwargs
    is_lazy = name.startswith("imap")
    outcome = Outcome(seen=is_lazy or bool(given.get("error_callback")))
    if isinstance(pool, ThreadPool):
        given["func"] = bound(given["func"], outcome)
    else:
        given["func"] = functools.partial(Heritage.here().run, given["func"])
    for callback in ("callback", "error_callback"):
        if given.get(callback):
            given[callback] = bound(given[callback])
    if is_lazy:
        given["iterable"] = _drawn_here(given["iterable"])
    result = give(pool, **given)
    if not is_lazy:
        setattr(result, OUTCOME, outcome)
    # With chunks, imap returns a generator. Then all of the pool's jobs stand in for its own.
    jobs = {result._job} if hasattr(result, "_job") else set(pool._cache.copy())

    def is_over() -> bool:
        if pool._state == TERMINATE:  # its results are never delivered, and threads run on
            return not any(worker.is_alive() for worker in pool._pool)
        return not any(job in pool._cache for job in jobs)

    orphan_threads.add("a job of a pool", is_job=True, is_over=is_over)
    return result


def _drawn_here(items: Iterable[Any]) -> Iterator[Any]:
    """A thread of the pool draws the items, and a generator of them may call tools."""
    context, source, end = copy_context(), iter(items), object()

    def draw() -> Iterator[Any]:
        while (item := context.run(next, source, end)) is not end:
            yield item

    return draw()
