"""Holds every request back while the far side is in trouble, but for one probe at a time."""

import asyncio
import contextlib
import logging
import random
import time
from collections.abc import AsyncIterator, Iterator

from ..._core.backoff import Backoff
from ..._core.errors import Error

log = logging.getLogger("onceward.relay")

BACKOFF = Backoff(0.1, 5.0)
QUIET_FOR = 30.0  # between two warnings with one reason
MOST_REASONS = 5  # in that time


class Setback(Exception):
    """It is to be tried again, for as long as that takes."""

    def __init__(self, why: str, retry_after: float = 0.0) -> None:
        super().__init__(why)
        self.retry_after = retry_after


def pause_after(setbacks: int) -> float:
    return BACKOFF.after(setbacks) * random.uniform(0.5, 1)


@contextlib.asynccontextmanager
async def trying(seconds: float) -> AsyncIterator[None]:
    """Around a request to the far site. A timeout, or an error that gets out, is a `Setback`."""
    try:
        async with asyncio.timeout(seconds):
            yield
    except TimeoutError:
        raise Setback(f"No answer came within {seconds:g} seconds.") from None
    except Error as error:
        raise Setback(str(error), getattr(error, "retry_after", 0.0)) from error


class Pace:
    def __init__(self) -> None:
        self.interrupted = asyncio.Event()
        self._setbacks = 0  # in a row
        self._not_before = 0.0
        self._probe = asyncio.Lock()
        self._reasons: set[str] = set()
        self._quiet_until = 0.0
        self._warned = False

    async def sleep(self, seconds: float) -> None:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self.interrupted.wait(), seconds)

    @contextlib.asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        """For one request, which may raise a `Setback`. Once interrupted, it waits no more."""
        async with self._probe if self._setbacks else contextlib.nullcontext():
            if self._setbacks:
                while (left := self._not_before - time.monotonic()) > 0:
                    if self.interrupted.is_set():
                        break
                    await self.sleep(left)
                with self._noting(probing=True):
                    yield
                return
        with self._noting(probing=False):
            yield

    @contextlib.contextmanager
    def _noting(self, probing: bool) -> Iterator[None]:
        """Requests that were under way together count as one setback, and end none."""
        try:
            yield
        except Setback as setback:
            self._setbacks += probing or not self._setbacks
            wait = setback.retry_after + pause_after(self._setbacks)
            self._not_before = max(self._not_before, time.monotonic() + wait)
            self.warn(str(setback))
            raise
        if probing and time.monotonic() >= self._not_before:
            self._setbacks = 0
            if self._warned:
                log.info("Messages go through again.")
            self._warned = False

    def warn(self, why: str) -> None:
        if (now := time.monotonic()) >= self._quiet_until:
            self._quiet_until = now + QUIET_FOR
            self._reasons.clear()
        if why not in self._reasons and len(self._reasons) < MOST_REASONS:
            self._reasons.add(why)
            self._warned = True
            log.warning("Messages wait, and will be tried again. %s", why)
