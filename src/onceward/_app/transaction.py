"""Lets the runtime work through a connection that stays in its owner's hands."""

from collections.abc import Mapping
from typing import Any, TypeVar

from .._bus.session import Errand
from .._core.errors import Invalid
from .execute.calling import Do, Script

T = TypeVar("T")


def through(tx: Any, errand: Errand[T]) -> Script[T]:
    rows: list[Any] = []
    try:
        while True:
            statement, result = yield errand.advance(rows)
            if statement is None:
                found: T = result
                return found
            rows = yield from _query(tx, *statement)
    except BaseException:
        errand.abandon().tell()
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
