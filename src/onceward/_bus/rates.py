"""How much each sender may ask. Only what proves to be a producer's own counts against it.

Requests that arrive together can overdraw a rate, and later ones then wait for that.
"""

import asyncio
import contextlib
import math
import time
from collections import OrderedDict
from collections.abc import AsyncIterator, Callable

from .._core.errors import Error

MOST_NAMES = 10_000
STRANGERS_RATE = 20.0  # of requests from one address that lead to nothing
SUSPECTS_AT_ONCE = 2
SUSPECTS_WAITING = 64


class RateLimited(Error):
    def __init__(self, message: str, retry_after: float) -> None:
        super().__init__(message)
        self.retry_after = max(1, math.ceil(retry_after))


class Buckets:
    """Each name earns `rate` a second, and saves up a second's worth. The idlest are forgotten."""

    def __init__(self, rate: float, clock: Callable[[], float] = time.monotonic) -> None:
        self.rate = rate
        self._clock = clock
        self._paid_until: OrderedDict[str, float] = OrderedDict()

    def __len__(self) -> int:
        return len(self._paid_until)

    def wait(self, name: str) -> float:
        """The seconds until it may ask again."""
        ahead = self._paid_until.get(name, -math.inf) - self._clock()
        return max(0.0, ahead - max(0.0, 1 - 1 / self.rate) - 1e-9)

    def spend(self, name: str) -> None:
        until = max(self._paid_until.pop(name, -math.inf), self._clock())
        self._paid_until[name] = until + 1 / self.rate
        if len(self._paid_until) > MOST_NAMES:
            self._paid_until.popitem(last=False)


class Turn:
    """One request's standing. This one has no limits, as befits a second look at an arrival."""

    address = ""
    sender = ""  # once it has been served

    def verified(self, name: str) -> None:
        """Raises `RateLimited` if this sender has used up its rate."""

    def served(self) -> None:
        """It was new, so no stranger can have replayed it: it counts against its sender."""

    def unverified(self) -> None:
        """Raises `RateLimited` if no more is held for its address."""


UNLIMITED = Turn()


class Rates:
    def __init__(self, rate: float) -> None:
        self.senders = Buckets(rate)
        self.addresses = Buckets(STRANGERS_RATE)
        self._narrow = asyncio.Semaphore(SUSPECTS_AT_ONCE)
        self._suspects = 0

    @contextlib.asynccontextmanager
    async def turn(self, origin: str, is_signed: bool = False) -> AsyncIterator[Turn]:
        """An address that floods is slowed and not barred, since a real producer may share it.

        A request that `is_signed` is no forgery, and does not wait behind those of its address.
        """
        address = f"{origin} signed" if is_signed else origin
        turn = _Metered(self, address)
        turn.address = origin
        try:
            if not self.addresses.wait(address):
                yield turn
            elif self._suspects >= SUSPECTS_WAITING:
                raise _flooding()
            else:
                self._suspects += 1
                try:
                    async with self._narrow:
                        yield turn
                finally:
                    self._suspects -= 1
        finally:
            if not turn.settled and not self.addresses.wait(address):
                self.addresses.spend(address)


class _Metered(Turn):
    def __init__(self, rates: Rates, address: str) -> None:
        self._rates, self._address, self._name = rates, address, ""
        self.settled = False

    def verified(self, name: str) -> None:
        self._name, senders = name, self._rates.senders
        if wait := senders.wait(name):
            raise RateLimited(f"{name} is past its limit of {senders.rate:g} a second.", wait)

    def served(self) -> None:
        self.settled, self.sender = True, self._name
        self._rates.senders.spend(self._name)

    def unverified(self) -> None:
        if self._rates.addresses.wait(self._address):
            raise _flooding()
        self.settled = True
        self._rates.addresses.spend(self._address)


def _flooding() -> RateLimited:
    return RateLimited("Too many requests from this address have been held or refused.", 1)
