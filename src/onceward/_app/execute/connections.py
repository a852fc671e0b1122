"""The connections of handlers, each lent inside a transaction that cannot end early."""

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

from ..._core.errors import Invalid, Unavailable
from .calling import Do, Script

T = TypeVar("T")

UNGUARD = b"CLOSE onceward_guard"


class Connections:
    """Its users say how a transaction begins and ends, and put the connection back in `_idle`."""

    def __init__(self, url: str, is_async: bool) -> None:
        self._url = url
        self._is_async = is_async
        self._idle: list[Any] = []

    def _lend(self, begin: Callable[[Any], Script[T]]) -> Script[T]:
        """Begins on a connection that works. Raises `Unavailable`."""
        import psycopg

        while True:
            tx = None
            with contextlib.suppress(IndexError):
                tx = self._idle.pop()
            kept = tx is not None
            try:
                if kept and _status(tx) != "IDLE":
                    raise psycopg.OperationalError("it was used after its handler had ended")
                tx = tx or (yield from self._connect())
                return (yield from begin(tx))
            except BaseException as error:
                if tx:
                    yield Do(tx.close)
                if not isinstance(error, psycopg.OperationalError):
                    raise
                if not kept:
                    raise Unavailable(f"A handler got no connection: {error}") from error

    def _connect(self) -> Script[Any]:
        import psycopg

        from ..._ledger.connection import options

        kind: Any = psycopg.AsyncConnection if self._is_async else psycopg.Connection
        tx = yield Do(lambda: kind.connect(**options(self._url) | {"autocommit": False}))
        # So any transaction but the guarded one, such as after a ROLLBACK, can write nothing.
        yield Do(lambda: tx.set_read_only(True))
        return tx

    def close(self) -> None:
        for tx in self._idle:
            tx.pgconn.finish()


def require_transaction(tx: Any) -> None:
    if _status(tx) != "INTRANS":
        raise Invalid(
            "The handler returned although its transaction had failed or ended. Let the error "
            "out, or catch it outside a `with tx.transaction():` block."
        )


def _status(tx: Any) -> str:
    return str(tx.info.transaction_status.name)
