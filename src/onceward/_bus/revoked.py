"""What a revoked producer has left behind: messages under its revoked keys, and arrivals."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from typing import NamedTuple

from .._core.errors import Conflict
from .._core.messaging import message as rules
from .._core.messaging import producer as producers
from .._core.messaging.message import Message
from .._core.messaging.producer import REMOTE, Producer
from .._core.records.identity import is_name
from .._ledger.bus import Arrival
from .._runtime.admin.status_queries import PAGE
from .._runtime.stream import Draft, Stream
from .bus import Bus


class Leftovers(NamedTuple):
    messages: Counter[str]  # by destination
    arrivals: int
    unverified: int  # messages that may be its own, and have a bad seal


class Revoked:
    def __init__(self, bus: Bus, stream: Stream[Producer]) -> None:
        self._bus, self._stream = bus, stream
        self._name = REMOTE + stream.state.name
        self._unverified = 0

    @classmethod
    async def named(cls, bus: Bus, claimed: str) -> "Revoked | None":
        """Takes a name such as remote:partner. None unless a key of that producer is revoked."""
        if not ((name := producers.behind(claimed)) and is_name(name)):
            return None
        await bus.store.read([stream := bus.producer(name)])
        return cls(bus, stream) if stream.state.revoked and not stream.fault else None

    async def messages(self, after: str = "") -> AsyncIterator[list[Stream[Message]]]:
        """In pages, by the names of their streams. Only their records say whose they are."""
        names = await self._bus.index.unfinished(after)
        for start in range(0, len(names), PAGE):
            streams = [self._bus.store.named(name) for name in names[start : start + PAGE]]
            await self._bus.store.read(streams)
            streams = [s for s in streams if isinstance(s.state, Message)]
            self._unverified += sum(
                bool(s.fault) and (self._has_sent(s.state) or not s.state.letter.producer)
                for s in streams
            )
            yield [s for s in streams if not s.fault and self._has_left(s.state)]

    def _has_left(self, message: Message) -> bool:
        is_revoked = self._stream.state.version_of(message) <= self._stream.state.revoked
        return self._has_sent(message) and is_revoked and not message.finished

    def _has_sent(self, message: Message) -> bool:
        return producers.behind(message.letter.producer) == self._stream.state.name

    async def arrivals(self) -> list[Arrival]:
        """If it is back under a new key, what may be sealed with that one is spared."""
        producer = self._stream.state
        dead = {producer.objection(version) for version in range(1, producer.revoked + 1)}
        return [
            arrival
            for arrival in await self._bus.index.arrivals()
            if arrival.producer == self._name
            and (producer.revoked == producer.newest or arrival.reason in dead)
        ]

    async def survey(self) -> Leftovers:
        found: Counter[str] = Counter()
        async for page in self.messages():
            found.update(stream.state.letter.destination for stream in page)
        return Leftovers(found, len(await self.arrivals()), self._unverified)

    async def discard(self, by: str) -> Leftovers:
        """Each message apart, so that running it again goes on where it was cut short."""
        found: Counter[str] = Counter()

        async def one(stream: Stream[Message]) -> None:
            def decide(draft: Draft) -> None:
                draft.add(stream, rules.decided(draft.state(stream), "discarded", by))

            try:
                await self._bus.store.change([stream], decide, fenced=False)
            except Conflict:
                return  # a handler that had it, or another person, was first
            found[stream.state.letter.destination] += 1

        async for page in self.messages():
            await asyncio.gather(*map(one, page))
        for destination in found:
            self._bus.announce(destination)
        dropped = await self.drop([arrival.id for arrival in await self.arrivals()], by)
        return Leftovers(found, dropped, self._unverified)

    async def drop(self, ids: Sequence[str], by: str) -> int:
        """An arrival has no stream, so that of the producer has the record."""
        if ids:
            record = producers.dropped(ids, by)
            await self._bus.store.change(
                [self._stream], lambda draft: draft.add(self._stream, record), fenced=False
            )
        return await self._bus.index.drop_arrivals(ids)
