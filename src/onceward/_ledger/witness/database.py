"""A witness in a table of another PostgreSQL, for hosts that have no lasting disk."""

import secrets
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import psycopg

from ..._core.errors import Error, Misconfigured
from ..connection import Line, address
from ..sql import SQL
from .mark import Mark

TIMEOUT = 5.0


class DatabaseWitness:
    named = True

    def __init__(self, url: str) -> None:
        with _failing():
            self._line = Line(url, TIMEOUT)
        self.site = address(url)
        self._ledger_id = ""

    def __str__(self) -> str:
        return "the database that ONCEWARD_WITNESS names"

    async def _ask(self, name: str, **values: Any) -> list[Any]:
        with _failing():
            return await self._line.once(SQL[name], values or None)

    async def open(self, ledger_id: str) -> None:
        self._ledger_id = ledger_id

    async def check(self, ledger: Line) -> None:
        if await self._ask("server_start") == await ledger.once(SQL["server_start"]):
            raise Misconfigured(
                "ONCEWARD_WITNESS names a database on the ledger's own server, so a restore would "
                "take both back. Name one on another server, or a folder."
            )

    async def _exists(self) -> bool:
        return bool((await self._ask("witness_exists"))[0][0])

    async def read(self) -> list[Mark]:
        if not await self._exists():
            return []
        rows = await self._ask("witness_read", ledger=self._ledger_id)
        return [mark for (text,) in rows if (mark := Mark.decoded(text.encode()))]

    async def take(self, address: str) -> Mark:
        if not await self._exists():
            await self._ask("witness_create")
        await self._put(mark := Mark(f"{self.site}:{secrets.token_hex(6)}", address=address), True)
        return mark

    async def write(self, mark: Mark) -> None:
        await self._put(mark, False)

    async def _put(self, mark: Mark, durably: bool) -> None:
        values = {"slot": mark.slot, "mark": mark.encoded().decode(), "durably": durably}
        await self._ask("witness_write", ledger=self._ledger_id, **values)

    async def drop(self, marks: Sequence[Mark]) -> None:
        texts = [mark.encoded().decode() for mark in marks]
        await self._ask("witness_drop", ledger=self._ledger_id, marks=texts)

    def sever(self) -> None:
        self._line.sever()

    async def close(self) -> None:
        await self._line.close()


@contextmanager
def _failing() -> Iterator[None]:
    """Says which of the two databases has failed."""
    try:
        yield
    except Error as error:
        raise type(error)(f"ONCEWARD_WITNESS: {error}") from None
    except psycopg.Error as error:
        raise Misconfigured(
            f"ONCEWARD_WITNESS: The database refused a statement: {error.diag.message_primary}. "
            "Its role must be able to create, read and write the table onceward_witness."
        ) from error
