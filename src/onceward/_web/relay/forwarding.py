"""Hands a message to another site, and calls it delivered only with that site's receipt."""

import asyncio
import contextlib
import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Awaitable

from ..._bus.bus import Bus, Claim
from ..._bus.consumer import Failure, Recipient
from ..._core.errors import Conflict, Error, Held, Invalid, Refused
from ..._core.messaging.message import Fenced, Letter
from ...client import Client, Receipt
from .collecting import Collector
from .pace import BACKOFF, Pace, Setback, pause_after, trying
from .running import Outlet

CONCURRENCY = 16
MOST_TROUBLED = 4
MOST_COLLECTED = 200
TRIES = 10


class _Void(Exception):
    """The message is no longer this relay's to send."""


def far_key(letter: Letter) -> str:
    """The far site sees one producer. No producer's name has a bar, so no two keys meet there."""
    return f"{letter.producer}|{letter.key}"


async def is_still_due(bus: Bus, claim: Claim) -> bool:
    """A partition can last long enough for a person to drop it, or to revoke its producer."""
    stream = bus.message(claim.message.id)
    obstacles = await bus.obstacles([stream])
    return not obstacles and stream.head == claim.head and bus.lease.holds(claim.epoch)


def outlet(client: Client, tries: int | None, timeout: float) -> Outlet:
    """`client` must have no patience of its own."""
    pace = Pace()
    deliver = _Forwarder(client, pace, timeout).deliver
    recipient = Recipient(deliver, CONCURRENCY, tries or TRIES, timeout, wary=False)
    collect = Collector(client, pace, timeout, far_key).collect
    replies = recipient._replace(deliver=collect, concurrency=MOST_COLLECTED)
    return Outlet(recipient, client.close, pace.interrupted.set, replies)


class _Forwarder:
    """A lane's next message is claimed only once the far site has the one before.

    So whatever a relay sends late is a repeat, and order never rests on whose session is newest.
    """

    def __init__(self, client: Client, pace: Pace, timeout: float) -> None:
        self._client, self._pace, self._timeout = client, pace, timeout
        self._in_session: set[str] = set()
        self._troubled: set[str] = set()  # messages that keep their place after a setback
        # The lanes of a destination share its session, and take turns at it.
        self._sessions: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def deliver(self, bus: Bus, claim: Claim) -> Awaitable[object]:
        try:
            return await self._deliver(bus, claim)
        finally:
            self._troubled.discard(claim.stream)

    async def _deliver(self, bus: Bus, claim: Claim) -> Awaitable[object]:
        letter, setbacks, fences = claim.message.letter, 0, itertools.count()
        session = self._sessions[letter.destination] if letter.ordered else None
        while True:
            try:
                async with session or contextlib.nullcontext():
                    answer = await self._offer(bus, claim)
            except _Void:
                return bus.index.give_back([claim.stream], claim.epoch)
            if isinstance(answer, Receipt):
                return bus.complete(claim, dataclasses.asdict(answer))
            if isinstance(answer, Fenced):
                if not next(fences):
                    continue  # as happens whenever another relay had the one before
                self._pace.warn("The far site has a later session than this database's time.")
            elif answer:
                raise Failure(f"a refusal by the far site: {answer}")
            self._troubled.add(claim.stream)
            if len(self._troubled) > MOST_TROUBLED:
                # The far side may object to these alone, so others must get their turn.
                return bus.index.put_off([claim.stream], claim.epoch, BACKOFF.longest)
            setbacks += 1
            await self._pace.sleep(pause_after(setbacks))

    async def _offer(self, bus: Bus, claim: Claim) -> Receipt | Error | None:
        """None after a setback.

        One that the far site holds keeps its turn. If another lane came between, the next repeat
        would have other bytes, and be held as well.
        """
        while True:
            try:
                async with self._pace.turn():
                    if self._pace.interrupted.is_set() or not await is_still_due(bus, claim):
                        raise _Void
                    return await self._send(bus, claim.message.letter)
            except Setback as setback:
                if not (claim.message.letter.ordered and isinstance(setback.__cause__, Held)):
                    return None

    async def _send(self, bus: Bus, letter: Letter) -> Receipt | Error:
        """An error that it returns is about this message alone."""
        destination, client = letter.destination, self._client
        if letter.ordered and destination not in self._in_session:
            client.begin_session(destination, int(bus.lease.now().earliest * 1e6))
            self._in_session.add(destination)
        async with trying(self._timeout):
            try:
                if letter.asks:
                    return await client._put(destination, letter.payload, far_key(letter))
                return await client.send(
                    destination, letter.payload, key=far_key(letter), ordered=letter.ordered
                )
            except (Conflict, Invalid, Refused) as refusal:
                if isinstance(refusal, Fenced):
                    self._in_session.discard(destination)
                return refusal
