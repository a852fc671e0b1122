"""This worker's lease, and the database's clock as read while renewing it."""

import asyncio
import contextlib
import logging
import math
from collections.abc import Callable

from .._core.errors import Error
from .._core.records.types import Now
from .._tasks import settle, within
from .ports import Ledger

log = logging.getLogger("onceward")

RETRY_PAUSE = 0.2
DRIFT = 1e-3  # the most that two clocks' rates are taken to differ by
ALIVE_FOR = 0.2  # how long another worker is believed alive without asking again


class Lease:
    """`holds` and `now` can be called from any thread. The worker's wall clock is never read."""

    def __init__(self, ledger: Ledger, seconds: float, elapsed: Callable[[], float]) -> None:
        self.seconds = seconds
        self.elapsed = elapsed
        self.epoch = 0
        self.footing = ""  # as the latest renewal found it
        self.on_renewal: Callable[[], None] = lambda: None
        self.is_away: Callable[[], bool] = lambda: False  # its code, which is in another process
        self._ledger = ledger
        self._grant = (0, -math.inf)  # the epoch, and until when it is surely alive
        self._reading = (0.0, math.inf, 0.0)  # the offset at least, its slack, and when read
        self._forfeited = 0
        self._renewed = asyncio.Event()
        self._hurry: asyncio.Future[None] | None = None
        self._alive: dict[int, float] = {}

    def holds(self, epoch: int) -> bool:
        mine, until = self._grant
        return epoch == mine and self.elapsed() < until

    def now(self) -> Now:
        offset, slack, _ = self._reading
        earliest = self.elapsed() + offset
        return Now(earliest, earliest + slack)

    def passed(self, time: float) -> None:
        """Takes note of the time of a record, so that what follows from it is not dated earlier."""
        offset, slack, read = self._reading
        if 0 < (behind := time - self.elapsed() - offset) <= slack:
            self._reading = (offset + behind, slack - behind, read)

    async def held(self) -> None:
        while not self.holds(self.epoch):
            self._renewed.clear()
            await self._renewed.wait()

    def forfeit(self, epoch: int) -> None:
        """Gives up a lease that the database found expired: a write under it may yet land."""
        if epoch == self.epoch:
            self._forfeited, self._grant = epoch, (epoch, -math.inf)
            self.hurry()

    def hurry(self) -> None:
        if self._hurry:
            settle(self._hurry, None)

    async def renew(self) -> None:
        epoch = self.epoch
        if epoch and epoch == self._forfeited:
            await self._ledger.end_lease(epoch)
        asked = self.elapsed()
        granted = await self._ledger.renew(epoch or None, self.seconds)
        if granted is None:
            log.warning("This worker's lease expired. It goes on under a new one.")
            self._grant, asked = (epoch, -math.inf), self.elapsed()
            granted = await self._ledger.renew(None, self.seconds)
        if granted and granted[0] != self._forfeited:
            self._read_clock(granted[1], asked, self.elapsed())
            self._grant = (granted[0], asked + self.seconds)
            self.epoch, self.footing = granted[0], granted[2]
            self._renewed.set()
            self.on_renewal()

    def _read_clock(self, time: float, asked: float, answered: float) -> None:
        """Keeps the earlier reading while it is both the sharper and still consistent."""
        offset, slack = time - answered, answered - asked
        old_offset, old_slack, read = self._reading
        overlap = offset <= old_offset + old_slack and old_offset <= offset + slack
        if not (overlap and old_slack + (answered - read) * DRIFT < slack):
            self._reading = (offset, slack, answered)

    async def keep(self) -> None:
        failed = False
        while True:
            self._hurry = asyncio.get_running_loop().create_future()
            troubled = failed or not self.holds(self.epoch)
            await within(min(self.seconds / 4, RETRY_PAUSE if troubled else 1.0), self._hurry)
            try:
                await self.renew()
            except Exception as error:
                if not failed and not isinstance(error, Error):
                    log.exception("The lease could not be renewed.")
                failed = True
            else:
                failed = False

    async def end(self) -> None:
        """Frees this worker's claims at once. If that fails, they expire by themselves."""
        epoch = self.epoch
        self.forfeit(epoch)
        with contextlib.suppress(Error):
            await self._ledger.end_lease(epoch)

    async def expiry(self, epoch: int) -> float | None:
        """When some worker's lease ended; None while it lives."""
        now = self.elapsed()
        if self.holds(epoch) or now < self._alive.get(epoch, -math.inf):
            return None
        self._alive = {other: until for other, until in self._alive.items() if now < until}
        expired = await self._ledger.expiry(epoch)
        if expired is None:
            self._alive[epoch] = self.elapsed() + ALIVE_FOR
        return expired
