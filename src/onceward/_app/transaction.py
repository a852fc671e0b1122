"""Lets the runtime work in a transaction that stays in its owner's hands.

Each statement goes through the owner's own library, which so begins its transaction and its
savepoints as it always does, and raises its own errors. No library is imported that the program
has not loaded.
"""

import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

from .._bus.session import Errand
from .._core.errors import Invalid
from .execute.calling import Do, Script

T = TypeVar("T")
Rows = Iterable[Iterable[Any]]

_ELSEWHERE = "tx is connected to another database than the app's ledger."
_FAULTS = {  # by SQLSTATE: no such schema, no such table, no right
    "3F000": _ELSEWHERE,
    "42P01": _ELSEWHERE,
    "42501": "The role of tx may not write to the ledger. Grant it the runtime role.",
}


class _Kind(NamedTuple):
    module: str
    name: str
    is_async: bool
    # Takes the tx, a statement with %(name)s placeholders, and their values. An async one is
    # awaited. Only text, whole numbers and bytea come back, since ORMs change how the rest loads.
    query: Callable[[Any, str, Mapping[str, Any]], Any]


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


def require_connection(tx: Any, is_async: bool, what: str) -> None:
    if (kind := _kind_of(tx)) is None:
        raise Invalid(
            f"tx for {what} must be a psycopg connection, a SQLAlchemy session or connection, or "
            f"Django's connection. {type(tx).__name__} is none of these, so nothing was done."
        )
    if kind.is_async and not is_async:
        raise Invalid(
            f"{what} is plain, so its tx cannot be async. With SQLAlchemy, call it in run_sync()."
        )
    if is_async and not kind.is_async:
        raise Invalid(f"{what} is async, so its tx must be an async connection or session.")


def _query(tx: Any, statement: bytes, values: Mapping[str, Any]) -> Script[list[Any]]:
    kind: Any = _kind_of(tx)
    try:
        rows: Rows = yield Do(lambda: kind.query(tx, statement.decode(), values))
    except Exception as error:
        if fault := _FAULTS.get(_sqlstate(error) or _sqlstate(error.__cause__)):
            raise Invalid(fault) from error
        raise
    return [tuple(bytes(v) if isinstance(v, memoryview) else v for v in row) for row in rows]


def _sqlstate(error: BaseException | None) -> str:
    return getattr(error, "sqlstate", None) or getattr(error, "pgcode", None) or ""


def _autocommits(remedy: str) -> Invalid:
    return Invalid(
        f"tx is in autocommit mode, so no rollback could take this back. Nothing was done. {remedy}"
        ", or leave tx out."
    )


def _not_postgres(vendor: str) -> Invalid:
    return Invalid(f"tx is connected to {vendor}, and not to the app's ledger in PostgreSQL.")


def _require_begun(connection: Any) -> None:
    if connection.autocommit and connection.info.transaction_status == 0:  # libpq's "idle"
        raise _autocommits("Begin a transaction first")


def _psycopg(connection: Any, statement: str, values: Mapping[str, Any]) -> Rows:
    """Whatever kinds of cursor and row the connection's owner has chosen."""
    from psycopg import Cursor
    from psycopg.rows import tuple_row

    _require_begun(connection)
    return Cursor(connection, row_factory=tuple_row).execute(statement, values).fetchall()


async def _psycopg_async(connection: Any, statement: str, values: Mapping[str, Any]) -> Rows:
    from psycopg import AsyncCursor
    from psycopg.rows import tuple_row

    _require_begun(connection)
    cursor = await AsyncCursor(connection, row_factory=tuple_row).execute(statement, values)
    return await cursor.fetchall()


def _psycopg2(connection: Any, statement: str, values: Mapping[str, Any]) -> Rows:
    _require_begun(connection)
    return _fetch(sys.modules["psycopg2.extensions"].cursor(connection), statement, values)


def _django(connection: Any, statement: str, values: Mapping[str, Any]) -> Rows:
    if connection.vendor != "postgresql":
        raise _not_postgres(connection.vendor)
    if connection.get_autocommit():
        raise _autocommits("Call it inside transaction.atomic()")
    return _fetch(connection.cursor(), statement, values)


def _fetch(cursor: Any, statement: str, values: Mapping[str, Any]) -> Rows:
    with cursor:
        cursor.execute(statement, values)
        return list(cursor.fetchall())


def _sqlalchemy(connection: Any, statement: str, values: Mapping[str, Any]) -> Rows:
    sqlalchemy = sys.modules["sqlalchemy"]
    if connection.dialect.name != "postgresql":
        raise _not_postgres(connection.dialect.name)
    if connection.connection.dbapi_connection.autocommit:
        raise _autocommits("Use another isolation_level")
    # The parentheses keep a parameter's name apart from the cast that follows it.
    text = sqlalchemy.text(statement % {name: f"(:{name})" for name in values})
    try:
        return list(connection.execute(text, dict(values)))
    except sqlalchemy.exc.StatementError as error:
        error.hide_parameters = True
        raise


def _session(session: Any, statement: str, values: Mapping[str, Any]) -> Rows:
    try:
        connection = session.connection()
    except sys.modules["sqlalchemy.exc"].UnboundExecutionError:
        raise Invalid(
            "tx is a session with no default bind. Pass the connection that it has to the "
            'ledger\'s database: session.connection(bind_arguments={"mapper": Model}).'
        ) from None
    return _sqlalchemy(connection, statement, values)


_ASYNCIO = "sqlalchemy.ext.asyncio"
_KINDS = (
    _Kind("psycopg", "Connection", False, _psycopg),
    _Kind("psycopg", "AsyncConnection", True, _psycopg_async),
    _Kind("psycopg2.extensions", "connection", False, _psycopg2),
    _Kind("django.utils.connection", "ConnectionProxy", False, _django),
    _Kind("django.db.backends.base.base", "BaseDatabaseWrapper", False, _django),
    _Kind("sqlalchemy.engine", "Connection", False, _sqlalchemy),
    _Kind("sqlalchemy.orm", "Session", False, _session),
    _Kind("sqlalchemy.orm", "scoped_session", False, _session),
    _Kind(_ASYNCIO, "AsyncConnection", True, lambda tx, *q: tx.run_sync(_sqlalchemy, *q)),
    _Kind(_ASYNCIO, "AsyncSession", True, lambda tx, *q: tx.run_sync(_session, *q)),
    _Kind(_ASYNCIO, "async_scoped_session", True, lambda tx, *q: tx().run_sync(_session, *q)),
)


def _kind_of(tx: Any) -> _Kind | None:
    loaded = ((kind, getattr(sys.modules.get(kind.module), kind.name, ())) for kind in _KINDS)
    return next((kind for kind, base in loaded if isinstance(tx, base)), None)
