"""What every check is given, and what it gives back."""

from collections.abc import AsyncIterator
from typing import Any, Literal, NamedTuple

import psycopg

from ..._core.errors import Misconfigured
from ..._ledger.connection import Line, options
from ..._ledger.sql import SQL

TIMEOUT = 10.0


class Finding(NamedTuple):
    """`unseen` is what could not be looked at, which is neither well nor a fault."""

    level: Literal["ok", "unseen", "warning", "fault"]
    text: str
    fix: str | None = None


Findings = AsyncIterator[Finding]


def refusal(error: Exception, fix: str) -> Finding:
    """What stops a worker from starting gives its cause in one sentence, and then its own fix."""
    text = " ".join(str(error).split())
    cause, _, rest = text.partition(". ")
    if isinstance(error, Misconfigured) and rest:
        return Finding("fault", f"{cause}.", rest)
    return Finding("fault", text, fix)


class Visit(Line):
    """Connects as a worker would, but also to a server that a worker would refuse."""

    def __init__(self, url: str) -> None:
        super().__init__(url, TIMEOUT)
        self.url = url

    async def connection(self) -> psycopg.AsyncConnection[Any]:
        if self._connection is None:
            # Under a name of its own, so that it does not take itself for a worker.
            ours = options(self.url)
            ours["application_name"] = "onceward doctor"
            self._connection = await psycopg.AsyncConnection.connect(**ours)
        return self._connection

    async def _connect(self) -> None:
        await self.connection()

    async def ask(self, name: str, **values: object) -> list[Any]:
        return await self.once(SQL[name], values or None)

    async def settings(self) -> dict[str, str]:
        return dict(await self.ask("doctor_settings"))
