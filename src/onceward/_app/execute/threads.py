"""Threads for plain functions: as many as are needed at once, each kept for a moment afterwards.

An executor of the standard library will not do, since it keeps the process from ending for as long
as one of its calls hangs.
"""

import asyncio
import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import Context
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

KEPT_FOR = 1.0
CALL_THREAD = "onceward-call"

T = TypeVar("T")
_Work = Callable[[], object]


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


class RuntimeLoop(asyncio.SelectorEventLoop):
    """Can connect to a host by its name while the interpreter exits, when executors refuse work."""

    async def getaddrinfo(self, *args: Any, **options: Any) -> Any:
        return await on_thread("onceward-resolver", lambda: socket.getaddrinfo(*args, **options))


class Threads:
    def __init__(self) -> None:
        # Whoever takes a queue out of here decides for its thread: to give it work, or to end.
        self._idle: dict[SimpleQueue[_Work], bool] = {}

    def start(self, work: _Work) -> None:
        """Raises `RuntimeError` if the system gives no more threads."""
        try:
            queue = self._idle.popitem()[0]
        except KeyError:
            queue = SimpleQueue()
            queue.put(work)
            start_thread(CALL_THREAD, self._serve, queue)
        else:
            queue.put(work)

    def _serve(self, queue: SimpleQueue[_Work]) -> None:
        while work := self._next(queue):
            work()
            del work
            self._idle[queue] = True

    def _next(self, queue: SimpleQueue[_Work]) -> _Work | None:
        try:
            return queue.get(timeout=KEPT_FOR)
        except Empty:
            return None if self._idle.pop(queue, False) else queue.get()
