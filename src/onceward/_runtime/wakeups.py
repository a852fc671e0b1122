"""Ends the pause of a loop that polls, as soon as there may be something for it.

A wake-up only saves time. Each loop also looks by itself, so one that is lost delays work at most.
"""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from typing import Protocol

from .._core.records.identity import is_resource
from .._core.records.on_workflow import SIGNALLED
from .._core.records.plain import BUS
from .._core.records.types import Write
from .._tasks import Tasks, settle, within

# Between two notices to other processes, so that many go out as one. A grant or a signal ends it.
REST = 0.025


class Channel(Protocol):
    """Reaches the other processes on the ledger, as far as it can. It raises nothing."""

    def notify(self, topics: list[str]) -> Awaitable[None]: ...

    def listen(self, hear: Callable[[str], None]) -> Awaitable[None]: ...


class Wakeups:
    """A topic is an app, a destination as the index has it, or the stream of a resource."""

    channel: Channel | None = None

    def __init__(self, tasks: Tasks) -> None:
        self._tasks = tasks
        self._alarms: dict[str, asyncio.Future[None]] = {}
        self._unsent: dict[str, None] = {}
        self._sending = self._listening = False
        self._rested: asyncio.Future[None] | None = None
        self._here: Counter[str] = Counter()

    def alarm(self, topic: str) -> "asyncio.Future[None]":
        """Is done at the topic's next wake-up. Take it before looking, so that none is missed."""
        alarm = self._alarms[topic] = asyncio.get_running_loop().create_future()
        return alarm

    def forget(self, topic: str) -> None:
        self._alarms.pop(topic, None)

    def wake(self, topic: str) -> None:
        if alarm := self._alarms.get(topic):
            settle(alarm, None)

    def listen(self) -> None:
        """From now on, other processes wake this one too. That takes a connection."""
        if self.channel and not self._listening:
            self._listening = True
            self._tasks.spawn(self._listen(self.channel))

    async def _listen(self, channel: Channel) -> None:
        await channel.listen(self.wake)

    @contextlib.contextmanager
    def waiting_here(self, workflow: str) -> Iterator[None]:
        """Meanwhile no other process is told of a grant to the workflow with this stream."""
        self._here[workflow] += 1
        try:
            yield
        finally:
            self._here[workflow] -= 1
            if not self._here[workflow]:
                del self._here[workflow]

    def pass_on(self, write: Write) -> None:
        """Tells other processes of a message or a signal that is due, or a resource's grant."""
        for stream, _, records, row in write.parts:
            if row.app.startswith(BUS) and row.due_at is not None and row.due_at <= write.at:
                self._unsent[row.app] = None
            elif write.wakes and is_resource(stream) and not self._here.keys() >= {*write.wakes}:
                self._tell_now(stream, row.app)  # the sweep resumes one that is suspended by now
            elif row.due_at is not None and records and records[-1].kind == SIGNALLED.name:
                self._tell_now(row.app, row.app)
        if self._unsent and self.channel and not self._sending:
            self._sending = True
            self._tasks.spawn(self._send(self.channel))

    def _tell_now(self, topic: str, app: str) -> None:
        self._unsent[topic] = None
        self.wake(app)
        if self._rested:
            settle(self._rested, None)

    async def _send(self, channel: Channel) -> None:
        try:
            while self._unsent:
                topics, self._unsent = list(self._unsent), {}
                self._rested = asyncio.get_running_loop().create_future()
                await channel.notify(topics)
                await within(REST, self._rested)
        finally:
            self._sending = False
