"""Follows the streams that somebody in this process waits on, since others may write to them."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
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
    watchers: dict["asyncio.Future[None]", None] = field(default_factory=dict)

    def is_due(self, now: float) -> bool:
        """The longer a stream has been quiet, the less often it is read."""
        return now - self.read_at >= min(max((now - self.quiet_since) / 4, POLL), SLOWEST_POLL)


class Watching:
    def __init__(
        self, read: Callable[[list[Stream[Any]]], Awaitable[None]], wakeups: Wakeups, tasks: Tasks
    ) -> None:
        self._read = read
        self._wakeups = wakeups
        self._tasks = tasks
        self._watches: dict[Stream[Any], _Watch] = {}
        self._due: dict[Stream[Any], None] = {}
        self._pause: asyncio.Future[None] | None = None
        self._polling = False

    async def changed(self, stream: Stream[Any], timeout: float) -> None:
        loop = asyncio.get_running_loop()
        watcher: asyncio.Future[None] = loop.create_future()
        timer, head = loop.call_later(timeout, settle, watcher, None), stream.head
        watch = self._watches.get(stream) or self._begin(stream, loop.time())
        watch.watchers[watcher] = None
        try:
            await watcher
        finally:
            timer.cancel()
            del watch.watchers[watcher]
            if not watch.watchers:
                del self._watches[stream]
                self._wakeups.forget(stream.name)
                stream.watchers = ()
            elif stream.head != head:
                watch.quiet_since = loop.time()

    def _begin(self, stream: Stream[Any], now: float) -> _Watch:
        watch = self._watches[stream] = _Watch(now, now)
        stream.watchers = watch.watchers
        if is_resource(stream.name):
            self._wakeups.listen()
            self._set_alarm(stream)
        if not self._polling:
            self._polling = True
            self._tasks.spawn(self._poll())
        return watch

    def _set_alarm(self, stream: Stream[Any]) -> None:
        self._wakeups.alarm(stream.name).add_done_callback(lambda _: self._on_alarm(stream))

    def _on_alarm(self, stream: Stream[Any]) -> None:
        if stream in self._watches:
            self._set_alarm(stream)
            self._due[stream] = None
            if self._pause:
                settle(self._pause, None)

    async def _poll(self) -> None:
        """One query serves all who wait."""
        loop = asyncio.get_running_loop()
        try:
            while self._watches:
                if not self._due:
                    self._pause = loop.create_future()
                    timer = loop.call_later(POLL / 2, settle, self._pause, None)
                    await self._pause
                    timer.cancel()
                now, due, self._due = loop.time(), self._due, {}
                for stream, watch in self._watches.items():
                    if stream in due or watch.is_due(now):
                        watch.read_at, due[stream] = now, None
                await self._read(list(due))
        finally:
            self._polling = False
            self._due.clear()
