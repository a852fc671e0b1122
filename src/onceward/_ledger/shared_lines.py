"""One set of connections for many workers, each of which runs on a loop of its own."""

import asyncio
import contextlib
from collections.abc import Callable, Coroutine, Mapping
from concurrent.futures import Future
from contextvars import Context
from typing import Any, TypeVar

from .._core.errors import Misconfigured, Unavailable
from .._tasks import Tasks
from .channel import Channel
from .connection import Line
from .lines import Lines

T = TypeVar("T")


class SharedLines:
    """Make it on the loop that is to own the connections, and close it after all borrowers."""

    def __init__(self, url: str, lease: float) -> None:
        self.loop = asyncio.get_running_loop()
        self._url, self._lines = url, Lines.own(url, lease)
        self._tasks = Tasks()
        self._hearers: set[Callable[[str], None]] = set()
        self._is_listening = False

    def lend(self) -> Lines:
        writes, aside, reads, leases = (_Lent(self._url, self, line) for line in self._lines[:4])
        return Lines(writes, aside, reads, leases, _LentChannel(self, aside))

    async def run(self, work: Coroutine[Any, Any, T]) -> T:
        """A borrower that is cancelled must not break off a statement, and the connection too."""
        ended: Future[T] = Future()
        ended.set_running_or_notify_cancel()

        async def whole() -> None:
            try:
                ended.set_result(await work)
            except Exception as error:
                ended.set_exception(error)

        self.loop.call_soon_threadsafe(self._tasks.spawn, whole(), context=Context())
        return await asyncio.wrap_future(ended)

    def add_hearer(self, hear: Callable[[str], None]) -> None:
        self._hearers.add(hear)
        self.loop.call_soon_threadsafe(self._listen)

    def remove_hearer(self, hear: Callable[[str], None]) -> None:
        self._hearers.discard(hear)

    def _listen(self) -> None:
        if not self._is_listening:
            self._is_listening = True
            self._tasks.spawn(self._lines.channel.listen(self._pass_on))

    def _pass_on(self, topic: str) -> None:
        for hear in self._hearers.copy():
            hear(topic)

    async def close(self) -> None:
        self._lines.sever()
        await self._tasks.cancel()
        await self._lines.close()


class _Lent(Line):
    """It has no connection of its own to sever or to close."""

    def __init__(self, url: str, owner: SharedLines, line: Line) -> None:
        super().__init__(url, 0)
        self._owner, self._line = owner, line

    async def once(self, statement: bytes, values: Mapping[str, Any] | None = None) -> list[Any]:
        try:
            rows = await self._owner.run(self._line.once(statement, values))
        except (Unavailable, Misconfigured) as error:
            self.failure = error
            raise
        self.failure = None
        return rows


class _LentChannel(Channel):
    def __init__(self, owner: SharedLines, aside: Line) -> None:
        super().__init__(aside, aside)
        self._owner = owner

    async def listen(self, hear: Callable[[str], None]) -> None:
        loop = asyncio.get_running_loop()

        def pass_on(topic: str) -> None:
            with contextlib.suppress(RuntimeError):  # its loop has just been closed
                loop.call_soon_threadsafe(hear, topic)

        self._owner.add_hearer(pass_on)
        try:
            await loop.create_future()
        finally:
            self._owner.remove_hearer(pass_on)
