"""Follows the streams that somebody in this process waits on, since others may write to them."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from .._core.records.identity import is_resource
from .._tasks import Tasks, settle
from .stream import Stream
from .wakeups import Wakeups

POLL = 0.05
SLOWEST_POLL = 0.5


@dataclass
class _Watch:
    quiet_since: float
    read_at: float
    alarm: "asyncio.Future[None]"

    def is_due(self, now: float) -> bool:
        """The longer a stream has been quiet, the less often it is read."""
        pause = min(max((now - self.quiet_since) / 4, POLL), SLOWEST_POLL)
        return self.alarm.done() or now - self.read_at >= pause


class Watching:
    def __init__(
        self, read: Callable[[list[Stream[Any]]], Awaitable[None]], wakeups: Wakeups, tasks: Tasks
    ) -> None:
        self._read = read
        self._wakeups = wakeups
        self._tasks = tasks
        self._watches: dict[Stream[Any], _Watch] = {}
        self._polling = False

    async def changed(self, stream: Stream[Any], timeout: float) -> None:
        loop = asyncio.get_running_loop()
        watcher: asyncio.Future[None] = loop.create_future()
        timer, head = loop.call_later(timeout, settle, watcher, None), stream.head
        stream.watchers += (watcher,)
        if stream not in self._watches:
            self._begin(stream, loop.time())
        try:
            await watcher
        finally:
            timer.cancel()
            stream.watchers = tuple(other for other in stream.watchers if other is not watcher)
            if not stream.watchers:
                del self._watches[stream]
                self._wakeups.forget(stream.name)
            elif stream.head != head:
                self._watches[stream].quiet_since = loop.time()

    def _begin(self, stream: Stream[Any], now: float) -> None:
        self._watches[stream] = _Watch(now, now, self._wakeups.alarm(stream.name))
        if is_resource(stream.name):
            self._wakeups.listen()
        if not self._polling:
            self._polling = True
            self._tasks.spawn(self._poll())

    async def _poll(self) -> None:
        """One query serves all who wait."""
        try:
            while self._watches:
                await asyncio.sleep(POLL / 2)
                now, due = asyncio.get_running_loop().time(), []
                for stream, watch in self._watches.items():
                    if watch.is_due(now):
                        watch.read_at = now
                        due.append(stream)
                    if watch.alarm.done():
                        watch.alarm = self._wakeups.alarm(stream.name)
                await self._read(due)
        finally:
            self._polling = False
