"""Enters with a call what it sends to other threads' event loops, and to anyio's threads.

Both hand the context over by themselves. They only do not say when the work has ended.
"""

import asyncio
import functools
import importlib
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Any

from ..scope import Outcome, Strand
from . import handover, orphan_threads


def install() -> None:
    handover.wrap(asyncio.BaseEventLoop, "call_soon_threadsafe", _call_soon_threadsafe)


@functools.cache
def install_for_anyio() -> None:
    """It is left until a worker starts, since anyio's backend is slow to import."""
    try:
        backend = importlib.import_module("anyio._backends._asyncio").AsyncIOBackend
    except (ImportError, AttributeError):
        return
    run = vars(backend)["run_sync_in_worker_thread"].__func__

    @functools.wraps(run)
    def run_sync(*args: Any, **kwargs: Any) -> Any:
        return _run_sync(run, *args, **kwargs) if handover.is_due() else run(*args, **kwargs)

    backend.run_sync_in_worker_thread = classmethod(run_sync)


def _call_soon_threadsafe(
    send: Callable[..., Any], loop: asyncio.AbstractEventLoop, *args: Any, **kwargs: Any
) -> Any:
    handle = send(loop, *args, **kwargs)
    context = kwargs.get("context")
    call = orphan_threads.of_call.get() if context is None else context.get(orphan_threads.of_call)
    if call:
        call.visit(loop)
    return handle


async def _run_sync(
    run: Callable[..., Awaitable[Any]],
    backend: type,
    func: Callable[..., Any],
    *args: Any,
    **kwargs: Any,
) -> Any:
    done = orphan_threads.add("a job of anyio's", is_job=True)
    start: Future[None] = Future()  # decides between a thread that starts and a caller that leaves
    strand = Strand(Outcome(seen=True))  # by whoever awaits this

    def job(*given: Any) -> Any:
        if not start.set_running_or_notify_cancel():
            return None
        try:
            return strand.run(func, *given)
        finally:
            done()

    try:
        return await run(backend, job, *args, **kwargs)
    finally:
        if start.cancel():
            done()
