"""Threads for plain functions: as many as are needed at once, each kept for a moment afterwards.

An executor of the standard library will not do, since it keeps the process from ending for as long
as one of its calls hangs.
"""

import asyncio
import socket
from collections.abc import Callable
from queue import Empty, SimpleQueue
from typing import Any

from ..._tasks import on_thread, start_thread

KEPT_FOR = 1.0
CALL_THREAD = "onceward-call"

_Work = Callable[[], object]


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
