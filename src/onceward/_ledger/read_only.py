"""A ledger that can only be read. It has no lease, and no way to reach any other operation."""

import asyncio
from collections.abc import Awaitable, Mapping
from typing import Any, NoReturn, Self

from .._core.errors import Error
from .._core.records.restated import LATEST
from .._core.records.types import Head, Tail
from .._core.workflow.replay import NotInReplay
from . import unfinished
from .connection import Line
from .postgres import Postgres
from .sql import SQL

TIMEOUT = 10.0
NO_LEASE = -1  # as an epoch, which no real one can be taken for


class ReadOnly:
    id: str
    channel = None

    def __init__(self, ledger: Postgres, url: str) -> None:
        self.__ledger, self.__line = ledger, Line(url, TIMEOUT)
        self.__turn = asyncio.Lock()
        self.__asked: dict[str, Head] = {}
        self.__next: asyncio.Task[dict[str, Tail]] | None = None

    def __getattr__(self, name: str) -> NoReturn:
        raise NotInReplay("only reads records, and writes nothing")

    @property
    def bus(self) -> Self:
        return self

    @property
    def failure(self) -> Error | None:
        return self.__line.failure or self.__ledger.failure

    async def open(self) -> None:
        await self.__ledger.open()
        self.id = self.__ledger.id

    def sever(self) -> None:
        self.__ledger.sever()
        self.__line.sever()

    async def close(self) -> None:
        await self.__ledger.close()
        await self.__line.close()

    leave = close

    async def read(self, heads: Mapping[str, Head]) -> dict[str, Tail]:
        """Those who ask for whole streams share a query, which none of them can cancel."""
        if any(head != LATEST for head in heads.values()):
            return await asyncio.shield(self.__ledger.read(heads))
        self.__asked.update(heads)
        self.__next = self.__next or asyncio.create_task(self._read_all())
        tails = await asyncio.shield(self.__next)
        return {name: tails[name] for name in heads}

    async def _read_all(self) -> dict[str, Tail]:
        async with self.__turn:
            heads, self.__asked, self.__next = self.__asked, {}, None
            return await self.__ledger.read(heads)

    def among_next(self, app: str, after: str) -> Awaitable[tuple[str | None, list[str]]]:
        return unfinished.among_next(self.__line, app, after)

    async def renew(self, epoch: int | None, seconds: float) -> tuple[int, float, str]:
        return NO_LEASE, (await self.__line.once(SQL["clock"]))[0][0], ""

    async def _nothing(self, *_: Any) -> None:
        """Ends no lease, finds none ended, and notes nothing in the index."""

    end_lease = expiry = postpone = _nothing
