"""Keeps claiming a destination's messages, and has a bounded number of them worked on."""

import asyncio
import contextlib
import logging
from collections import deque
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from .._core.backoff import Backoff
from .._core.errors import Error
from .._core.messaging.message import SUSPECT
from .._core.records.plain import BUS
from .._tasks import within
from .bus import Bus, Claim

log = logging.getLogger("onceward")

POLL = Backoff(0.02, 0.25)  # while it finds nothing, and nothing wakes it
MOST_AHEAD = 200  # claims beyond the free places, where messages are being finished that quickly
LONGEST_AHEAD = 0.5  # after which others may have them, and they are verified anew


class Failure(Exception):
    """The message was not dealt with, and that counts as one of its tries."""


# Deals with a message, and returns the write that is left to wait for, if any. It raises `Failure`.
Deliver = Callable[[Bus, Claim], Awaitable[Awaitable[object] | None]]


class Recipient(NamedTuple):
    deliver: Deliver
    concurrency: int
    tries: int
    timeout: float  # how long to wait for deliveries when stopping
    wary: bool = True  # whether a message can be what kills its worker


class Consumer:
    def __init__(self, bus: Bus, destination: str, recipient: Recipient) -> None:
        self._bus = bus
        self._destination = destination
        self._recipient = recipient
        self._stopping = False
        self._ahead: deque[Claim] = deque()
        self._claims: dict[tuple[str, int, int], Claim] = {}  # until their end is recorded
        self._claimed_at = 0.0
        self._running = 0
        self._finished = 0  # since the last claim
        self._loop = bus.tasks.spawn(self._keep_claiming())

    async def _keep_claiming(self) -> None:
        wakeups, idle = self._bus.store.wakeups, 0
        wakeups.listen()
        while not self._stopping:
            woken = wakeups.alarm(BUS + self._destination)
            try:
                found = await self._claim()
            except Exception as error:
                log.log(logging.INFO if isinstance(error, Error) else logging.ERROR, "%s", error)
                found = False
            if found:
                idle = 0
            elif not await within(POLL.after(idle + 1), woken):
                idle, self._finished = idle + 1, 0

    async def _claim(self) -> bool:
        bus, recipient = self._bus, self._recipient
        if self._ahead and bus.lease.elapsed() > self._claimed_at + LONGEST_AHEAD:
            await self._give_back()
        most = recipient.concurrency - self._running + min(self._finished, MOST_AHEAD)
        if most <= 0 or self._ahead or any(map(self._is_suspect, self._claims.values())):
            return False
        await bus.lease.held()
        if bus.lease.is_away():
            return False
        self._finished, epoch = 0, bus.lease.epoch
        claims = await bus.claim(self._destination, epoch, bus.lease.seconds, most, recipient.wary)
        new = [claim for claim in claims if _name(claim) not in self._claims]
        self._claims.update({_name(claim): claim for claim in new})
        self._ahead += new
        self._claimed_at = bus.lease.elapsed()
        self._start()
        return len(claims) == most

    def _is_suspect(self, claim: Claim) -> bool:
        return self._recipient.wary and claim.lost >= SUSPECT

    def _start(self) -> None:
        while self._ahead and self._running < self._recipient.concurrency and not self._stopping:
            if self._running and self._is_suspect(self._ahead[0]):
                return
            self._running += 1
            self._bus.tasks.spawn(self._work(self._ahead.popleft()))

    async def _work(self, claim: Claim) -> None:
        bus, rest = self._bus, None
        try:
            try:
                if bus.lease.holds(claim.epoch):
                    rest = await self._recipient.deliver(bus, claim)
            except Failure as failure:
                rest = bus.fail(claim, str(failure), self._recipient.tries)
            finally:
                self._running -= 1
                self._finished += 1
                self._start()
            if rest:
                await rest
        finally:
            del self._claims[_name(claim)]
            bus.announce(self._destination)

    async def drain(self) -> None:
        """Starts nothing more, gives back what it had claimed ahead, and waits for the rest."""
        bus, self._stopping = self._bus, True
        give_up = bus.lease.elapsed() + self._recipient.timeout + 1
        bus.announce(self._destination)
        await within(2 * POLL.longest, self._loop)
        while len(self._claims) > len(self._ahead) and bus.lease.elapsed() < give_up:
            if bus.ledger.failure:
                return
            await asyncio.sleep(0.01)
        with contextlib.suppress(Error):
            await self._give_back()

    async def _give_back(self) -> None:
        claims, self._ahead, self._finished = self._ahead, deque(), 0
        for claim in claims:
            del self._claims[_name(claim)]
        if claims:
            await self._bus.index.give_back([claim.stream for claim in claims], claims[0].epoch)


def _name(claim: Claim) -> tuple[str, int, int]:
    return claim.stream, claim.epoch, claim.head.log_id
