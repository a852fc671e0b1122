"""Hands callbacks to an event loop from other threads, waking it once for many."""

import asyncio
import logging
from collections import deque
from collections.abc import Callable
from contextvars import Context
from typing import Any

from .idleness import Probe

log = logging.getLogger("onceward")


class Mailbox:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self._letters: deque[tuple[Callable[..., object], tuple[Any, ...]]] = deque()
        self._woken = False
        self.probe = Probe()

    def post(self, callback: Callable[..., object], *args: Any) -> bool:
        """False if the loop is closed."""
        self._letters.append((callback, args))
        if not self._woken:
            self._woken = True
            try:
                # In the poster's context, any task or timer would keep its workflow in memory.
                self.loop.call_soon_threadsafe(self._deliver, context=Context())
            except RuntimeError:
                self._letters.clear()
        return not self.loop.is_closed()

    def _deliver(self) -> None:
        self._woken = False  # before draining, so that no letter is left behind unannounced
        for _ in range(len(self._letters)):
            callback, args = self._letters.popleft()
            try:
                callback(*args)
            except Exception:
                log.exception("A callback between threads failed.")
