"""A first-come, first-served line, in which one can take a place before being ready to go."""

import asyncio

from ..tasks import settle


class Line:
    def __init__(self) -> None:
        self._turns: dict[object, asyncio.Future[None] | None] = {}

    def enter(self, who: object) -> None:
        self._turns[who] = None

    def has_anyone_before(self, who: object) -> bool:
        """All come before one who is not in the line."""
        return next(iter(self._turns), who) is not who

    async def turn(self, who: object) -> None:
        """Waits until one who is in the line is at its head."""
        if self.has_anyone_before(who):
            turn = self._turns[who] = asyncio.get_running_loop().create_future()
            await turn

    def leave(self, who: object) -> None:
        self._turns.pop(who, None)
        if turn := next(iter(self._turns.values()), None):
            settle(turn, None)
