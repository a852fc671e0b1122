"""A first-come, first-served line, in which one can take a place before being ready to go."""

import asyncio
import contextlib
from collections.abc import Iterator
from typing import Generic, TypeVar

from ..._tasks import settle

T = TypeVar("T")


class Line(Generic[T]):
    def __init__(self) -> None:
        self._turns: dict[T, asyncio.Future[None] | None] = {}

    def enter(self, who: T) -> None:
        self._turns[who] = None

    def has_anyone_before(self, who: T) -> bool:
        """All come before one who is not in the line."""
        return next(iter(self._turns), who) is not who

    def is_behind(self, who: T) -> bool:
        return who in self._turns and self.has_anyone_before(who)

    @contextlib.contextmanager
    def aside(self, who: T) -> Iterator[None]:
        """Lets the others pass meanwhile. One who had a place gets a new one, at the end."""
        had_place = who in self._turns
        self.leave(who)
        yield
        if had_place:
            self.enter(who)

    async def turn(self, who: T) -> None:
        """Waits until one who is in the line is at its head."""
        if self.has_anyone_before(who):
            turn = self._turns[who] = asyncio.get_running_loop().create_future()
            await turn

    def leave(self, who: T) -> None:
        self._turns.pop(who, None)
        if turn := next(iter(self._turns.values()), None):
            settle(turn, None)
