"""Background tasks that are kept alive, and logged if they fail; and background threads."""

import asyncio
import functools
import logging
import threading
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextvars import Context
from typing import Any, TypeVar

from ._core.errors import Error

log = logging.getLogger("onceward")

T = TypeVar("T")

# A lease, or leave to send, must run out while the machine sleeps. On Linux the monotonic clock
# misses that.
elapsed = functools.partial(
    time.clock_gettime, getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)
)


class Tasks:
    def __init__(self) -> None:
        self._running: dict[asyncio.Task[Any], None] = {}

    def __len__(self) -> int:
        return len(self._running)

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        task = asyncio.create_task(work)
        self._running[task] = None
        task.add_done_callback(self._ended)
        return task

    async def cancel(self) -> None:
        for task in self._running:
            task.cancel()
        await self.join()

    async def join(self) -> None:
        if self._running:
            await asyncio.wait(self._running)

    def _ended(self, task: asyncio.Task[Any]) -> None:
        del self._running[task]
        if not task.cancelled() and (error := task.exception()):
            if isinstance(error, Error):
                log.debug("%s", error)  # it may quote a key, or what a tool has raised
            else:
                log.error("Background work failed.", exc_info=error)


def settle(future: "asyncio.Future[T]", value: T) -> None:
    if not future.done():
        future.set_result(value)


async def within(seconds: float, future: "asyncio.Future[Any]") -> bool:
    """Whether the future is done within that time. It is never cancelled."""
    if not future.done():
        await asyncio.wait([future], timeout=seconds)
    return future.done()


def start_thread(name: str, target: Callable[..., object], *args: object) -> None:
    """Starts one of Onceward's own, which takes nothing from the code that happens to need it."""
    Context().run(threading.Thread(target=target, args=args, name=name, daemon=True).start)


async def on_thread(name: str, work: Callable[[], T]) -> T:
    """Runs `work` on a new thread, or in place if none can be had, as when Python 3.12 exits."""
    done: Future[T] = Future()
    done.set_running_or_notify_cancel()

    def run() -> None:
        try:
            done.set_result(work())
        except Exception as error:
            done.set_exception(error)

    try:
        start_thread(name, run)
    except RuntimeError:
        run()
    return await asyncio.wrap_future(done)
