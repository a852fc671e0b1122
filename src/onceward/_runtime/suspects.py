"""Runs work that may be killing its workers one piece at a time.

All that was on a dead worker is taken up together, and would die together again. Apart, only the
guilty work comes to be held.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable


class Suspects:
    def __init__(self, longest: float) -> None:
        self._longest = longest
        self._turn = asyncio.Lock()

    @contextlib.asynccontextmanager
    async def alone(self) -> AsyncIterator[None]:
        """Waits for the others. One that takes longer than `longest` gives up its turn."""
        await self._turn.acquire()
        releases: list[Callable[[], None]] = [self._turn.release]

        def release() -> None:
            if releases:
                releases.pop()()

        timer = asyncio.get_running_loop().call_later(self._longest, release)
        try:
            yield
        finally:
            timer.cancel()
            release()
