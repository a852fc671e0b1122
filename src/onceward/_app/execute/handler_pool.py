"""The connections of an inbox's handlers, each lent inside a transaction that cannot end early."""

import contextlib
from typing import Any

from ..._core.errors import Invalid, Unavailable
from .calling import Do, Script

# A cursor WITH HOLD is read at COMMIT, so until it is closed, nothing can commit. The timeouts
# free the locks of a handler that hangs, or whose process is frozen.
_GUARD = b"""
    SET TRANSACTION ISOLATION LEVEL READ COMMITTED, READ WRITE;
    DECLARE onceward_guard CURSOR WITH HOLD FOR SELECT onceward.refuse_commit();
    SET LOCAL statement_timeout = %d; SET LOCAL idle_in_transaction_session_timeout = %d
"""


class HandlerPool:
    def __init__(self, url: str, is_async: bool, timeout: float) -> None:
        self._url = url
        self._is_async = is_async
        self._guard = _GUARD % ((int(timeout * 1000) + 1000,) * 2)
        self._idle: list[Any] = []

    def begin(self) -> Script[tuple[Any, Any]]:
        """A connection, and its transaction block. Raises `Unavailable`."""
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
                block = tx.transaction()
                yield Do(block.__aenter__ if self._is_async else block.__enter__)
                yield from _execute(tx, self._guard)
                return tx, block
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

    def unguard(self, tx: Any) -> Script[None]:
        if _status(tx) != "INTRANS":
            raise Invalid(
                "The handler returned although its transaction had failed or ended. Let the error "
                "out, or catch it outside a `with tx.transaction():` block."
            )
        yield from _execute(tx, b"CLOSE onceward_guard")

    def commit(self, tx: Any, block: Any) -> Script[None]:
        yield Do(lambda: (block.__aexit__ if self._is_async else block.__exit__)(None, None, None))
        self._idle.append(tx)

    def close(self) -> None:
        for tx in self._idle:
            tx.pgconn.finish()


def _execute(tx: Any, statement: bytes) -> Script[None]:
    yield Do(lambda: tx.execute(statement))


def _status(tx: Any) -> str:
    return str(tx.info.transaction_status.name)
