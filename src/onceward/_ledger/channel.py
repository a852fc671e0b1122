"""Wake-ups between processes, by PostgreSQL's LISTEN and NOTIFY."""

import asyncio
import contextlib
from collections.abc import Callable

import psycopg

from .._core.backoff import Backoff
from .._core.errors import Error
from .connection import Line
from .sql import SQL

BACKOFF = Backoff(0.5, 10.0)
CHECK_EVERY = 30.0  # a connection that only listens would never find out that its server has gone


class Channel:
    """A notice has a transaction of its own, since commits that notify take turns."""

    def __init__(self, own: Line, aside: Line) -> None:
        self.line = own
        self._aside = aside

    async def notify(self, topics: list[str]) -> None:
        with contextlib.suppress(Error, psycopg.Error):
            await self._aside.once(SQL["notify"], {"topics": topics})

    async def listen(self, hear: Callable[[str], None]) -> None:
        """Returns only if it is behind a pooler, which would hand the notices to anybody."""
        failures = 0
        while True:
            try:
                ((backend,),) = await self.line.once(SQL["backend"])
                if backend != self.line.backend:
                    return await self.line.close()
                await self.line.once(SQL["listen"])
                failures = 0
                await self.line.hear(hear, CHECK_EVERY)
            except (Error, psycopg.Error):
                failures += 1
                await self.line.close()
                await asyncio.sleep(BACKOFF.after(failures))
