"""Runs work that may be killing its workers one piece at a time.

All that was on a dead worker is taken up together, and would die together again. Apart, only the
guilty work comes to be held.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Collection

from .tasks import settle


class _Turn:
    def __init__(self, workflows: Collection[str], longest: float) -> None:
        loop = asyncio.get_running_loop()
        self.workflows = set(workflows)
        self.users = 0
        self.over: asyncio.Future[None] = loop.create_future()
        self.timer = loop.call_later(longest, settle, self.over, None)


class Suspects:
    def __init__(self, longest: float) -> None:
        self._longest = longest
        self._turn: _Turn | None = None

    @contextlib.asynccontextmanager
    async def alone(self, workflows: Collection[str]) -> AsyncIterator[None]:
        """Waits for the work of other workflows. A turn ends after `longest` at the latest.

        A run and its effects share a turn. Otherwise the run would sit out its own while it waited
        for an effect, and then die with whatever came next.
        """
        while (turn := self._turn) and not turn.over.done():
            if not turn.workflows.isdisjoint(workflows):
                break
            await asyncio.shield(turn.over)
        else:
            turn = self._turn = _Turn(workflows, self._longest)
        turn.users += 1
        try:
            yield
        finally:
            turn.users -= 1
            if not turn.users:
                turn.timer.cancel()
                settle(turn.over, None)
