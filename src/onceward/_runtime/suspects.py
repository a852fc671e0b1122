"""Runs work that may be killing its workers one piece at a time.

All that was on a dead worker is taken up together, and would die together again. Apart, only the
guilty work comes to be held.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Collection
from typing import Literal

from .._tasks import settle

Work = Literal["run", "effect"]


class _Turn:
    def __init__(self, workflows: Collection[str], timer: asyncio.TimerHandle) -> None:
        self.workflows = set(workflows)
        self.timer = timer
        self.inside: set[Work] = set()
        self.joined: set[Work] = set()  # at any time

    def admits(self, work: Work, workflows: Collection[str]) -> bool:
        return work not in self.inside and not self.workflows.isdisjoint(workflows)


class Suspects:
    def __init__(self, longest: float) -> None:
        self._longest = longest
        self._turn: _Turn | None = None
        self._waiting: list[asyncio.Future[None]] = []

    @contextlib.asynccontextmanager
    async def alone(self, work: Work, workflows: Collection[str]) -> AsyncIterator[None]:
        """Waits for the others. A run, and its first effect, each have `longest` at the most.

        A run shares its turn with one of its effects at a time. Otherwise it would sit the turn
        out while it waited for that effect, and then die with whatever came next.
        """
        loop = asyncio.get_running_loop()
        while self._turn and not self._turn.admits(work, workflows):
            self._waiting.append(loop.create_future())
            await self._waiting[-1]
        if not self._turn:
            self._turn = _Turn(workflows, loop.call_later(self._longest, self._end_turn))
        turn = self._turn
        if turn.joined and work not in turn.joined:  # it may have come at the turn's very end
            turn.timer.cancel()
            turn.timer = loop.call_later(self._longest, self._end_turn)
        turn.joined.add(work)
        turn.inside.add(work)
        try:
            yield
        finally:
            turn.inside.remove(work)
            if turn is self._turn and not turn.inside:
                turn.timer.cancel()
                self._turn = None
            self._wake()

    def _end_turn(self) -> None:
        self._turn = None
        self._wake()

    def _wake(self) -> None:
        waiting, self._waiting = self._waiting, []
        for future in waiting:
            settle(future, None)
