"""Keeps a server's writes apart, also the undos and repeats that no client asked for."""

import asyncio
from collections.abc import Awaitable, Callable

from ...._core.dedup.series import SeriesEntry


class Turns:
    def __init__(self, note: Callable[[str, SeriesEntry], Awaitable[None]]) -> None:
        self.note = note  # enters such a write in its server's series
        self.queue = asyncio.Lock()
        self.running: dict[asyncio.Future[None], bool] = {}  # whether each is parallel


class Turn:
    """One write's place among the others. It can be given up, and taken again."""

    def __init__(self, turns: Turns, parallel: bool) -> None:
        self._turns, self._parallel = turns, parallel
        self._held: asyncio.Future[None] | None = None
        self._ended = False

    async def take(self) -> None:
        if self._held:
            return
        running = self._turns.running
        async with self._turns.queue:
            while ahead := [turn for turn, p in running.items() if not (p and self._parallel)]:
                await asyncio.wait(ahead)
            if not self._ended:
                self._held = asyncio.get_running_loop().create_future()
                running[self._held] = self._parallel

    def give_up(self) -> None:
        if self._held:
            del self._turns.running[self._held]
            self._held.set_result(None)
            self._held = None

    def end(self) -> None:
        """From now on it keeps nobody waiting, even if it runs on past its timeout."""
        self._ended = True
        self.give_up()
