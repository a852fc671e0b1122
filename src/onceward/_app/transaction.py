"""Lets the runtime work through a connection that stays in its owner's hands."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from .._core.errors import Invalid
from .._runtime.ports import Caller
from .._runtime.tasks import settle
from .._runtime.worker import Worker
from .execute.calling import Ask, Do, Script

if TYPE_CHECKING:
    from .._ledger.postgres import Execute
    from .host import Host

T = TypeVar("T")
Statement = tuple[bytes, Mapping[str, Any]]


class _Errand:
    """Work on the runtime's loop that pauses at each statement, for its caller to run."""

    def __init__(self, work: "Callable[[Worker, Execute], Awaitable[Any]]") -> None:
        self._work = work
        self._task: asyncio.Task[Any] | None = None
        self.rows: list[Any] = []

    async def _execute(self, statement: bytes, values: Mapping[str, Any]) -> list[Any]:
        self._answered: asyncio.Future[list[Any]] = asyncio.Future()
        settle(self._paused, (statement, values))
        return await self._answered

    async def _run(self, worker: Worker) -> Any:
        try:
            return await self._work(worker, self._execute)
        finally:
            settle(self._paused, None)

    async def advance(self, worker: Worker) -> tuple[Statement | None, Any]:
        """The next statement, or else the result."""
        self._paused: asyncio.Future[Statement | None] = asyncio.Future()
        if self._task is None:
            self._task = asyncio.create_task(self._run(worker))
        else:
            settle(self._answered, self.rows)
        statement = await self._paused
        return statement, None if statement else await self._task

    async def abandon(self, _: Worker) -> None:
        if self._task:
            self._task.cancel()


def through(host: "Host", tx: Any, work: "Callable[[Worker, Execute], Awaitable[T]]") -> Script[T]:
    errand = _Errand(work)
    try:
        while True:
            statement, result = yield Ask(host, errand.advance, Caller())
            if statement is None:
                found: T = result
                return found
            errand.rows = yield from _query(tx, *statement)
    except BaseException:
        host.tell(errand.abandon)
        raise


def _query(tx: Any, statement: bytes, values: Mapping[str, Any]) -> Script[list[Any]]:
    """Whatever kinds of cursor and row the connection's owner has chosen."""
    from psycopg import AsyncConnection, AsyncCursor, Cursor
    from psycopg.rows import tuple_row

    kind: Any = AsyncCursor if isinstance(tx, AsyncConnection) else Cursor
    cursor = kind(tx, row_factory=tuple_row)
    yield Do(lambda: cursor.execute(statement, values))
    rows: list[Any] = yield Do(cursor.fetchall)
    return rows


def require_connection(tx: Any, is_async: bool, what: str) -> None:
    from psycopg import AsyncConnection, Connection

    if not isinstance(tx, AsyncConnection if is_async else Connection):
        kind = "AsyncConnection" if is_async else "Connection"
        raise Invalid(f"tx for {what} must be a psycopg {kind}.")
