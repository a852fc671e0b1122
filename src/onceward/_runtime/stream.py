"""A stream as this process knows it, and a write to some of them in the making."""

import asyncio
from collections import deque
from collections.abc import Collection
from typing import Any, Generic, TypeVar

from .._core.effect import steps
from .._core.effect.key import Key
from .._core.isolation.resource import Resource
from .._core.records.identity import stream_called
from .._core.records.plain import Plain
from .._core.records.types import Fact, Head, Now, Part, Record, Row, Write
from .._core.workflow.state import Workflow
from .._tasks import settle

S = TypeVar("S", bound=Key | Workflow | Resource | Plain)

_START = Head()


class Stream(Generic[S]):
    """`state` is durable and verified, though perhaps behind. It is replaced, never changed."""

    __slots__ = ("__weakref__", "fault", "head", "local", "name", "queue", "state", "watchers")

    def __init__(self, name: str, state: S) -> None:
        self.name = name
        self.state: S = state
        self.head = _START
        self.fault: str | None = None
        self.local: Any = None  # objects of this process that belong to its latest effect
        # None unless a change is under way; then those who wait for their turn.
        self.queue: deque[asyncio.Future[None]] | tuple[()] | None = None
        self.watchers: Collection[asyncio.Future[None]] = ()

    def notify(self) -> None:
        for watcher in self.watchers:
            settle(watcher, None)


class Draft:
    """A write in the making. It shows each stream as it would be afterwards."""

    __slots__ = ("at", "epoch", "now", "records", "states")

    def __init__(self, now: Now, epoch: int) -> None:
        self.now = now
        # In whole microseconds, as it is sealed, so that its writer has the state that others read.
        micros = round(now[0] * 1e6)
        self.at = (micros - (micros / 1e6 > now[0])) / 1e6
        self.epoch = epoch
        self.states: dict[Stream[Any], Any] = {}
        self.records: dict[Stream[Any], list[Record]] = {}

    def state(self, stream: Stream[S]) -> S:
        state: S = self.states.get(stream) or stream.state
        return state

    def add(self, stream: Stream[Any], record: Record | None) -> None:
        if record is None:
            return
        if state := self.states.get(stream):
            self.records[stream].append(record)
        else:
            state = self.states[stream] = stream.state.copy()
            self.records[stream] = [record]
        state.apply(Fact(record, self.at, self.epoch))

    def write(self, fenced: bool, footing: str | None = None) -> Write:
        parts, wakes = [], list[str]()
        for stream, state in self.states.items():
            records = self.records.pop(stream)
            if type(state) is Resource or stream.state.waiters:
                wakes += map(stream_called, state.woken(stream.state))
            if type(state) is Workflow and stream.state.asleep and state.asleep:
                wakes.append(stream.name)  # its new row would forget that it had been woken
            parts.append(Part(stream.name, stream.head, records, row_of(state, self.now)))
        return Write(parts, wakes, self.at, self.epoch, fenced, footing)


def row_of(state: Key | Workflow | Resource | Plain, now: Now) -> Row:
    if isinstance(state, Key):
        return steps.row(state, now)
    return state.row(now.earliest) if isinstance(state, Workflow) else state.row()
