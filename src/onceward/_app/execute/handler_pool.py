"""The transactions of an inbox's handlers: one round trip to begin, and one to commit."""

from collections.abc import Mapping
from typing import Any

from ..._core.errors import Invalid
from .calling import Do, Script
from .connections import UNGUARD, Connections, require_transaction

# A cursor WITH HOLD is read at COMMIT, so until it is closed, nothing can commit. The timeouts
# free the locks of a handler that hangs, or whose process is frozen.
_BEGIN = b"""
    BEGIN ISOLATION LEVEL READ COMMITTED, READ WRITE;
    DECLARE onceward_guard CURSOR WITH HOLD FOR SELECT onceward.refuse_commit();
    SET LOCAL statement_timeout = %d; SET LOCAL idle_in_transaction_session_timeout = %d
"""


class HandlerPool(Connections):
    def __init__(self, url: str, is_async: bool, timeout: float) -> None:
        super().__init__(url, is_async)
        self._begin = _BEGIN % ((int(timeout * 1000) + 1000,) * 2)

    def begin(self) -> Script[Any]:
        """A connection in a transaction. Raises `Unavailable`."""
        return self._lend(self._guarded)

    def _connect(self) -> Script[Any]:
        import psycopg

        tx = yield from super()._connect()
        try:
            # In a block, psycopg refuses commit(), rollback() and autocommit. This one never ends.
            if self._is_async:
                yield Do(psycopg.AsyncTransaction(tx).__aenter__)
            else:
                yield Do(psycopg.Transaction(tx).__enter__)
            yield from self._send(tx, b"ROLLBACK")
        except BaseException:
            tx.pgconn.finish()
            raise
        return tx

    def _guarded(self, tx: Any) -> Script[Any]:
        yield from self._send(tx, self._begin)
        return tx

    def _send(self, tx: Any, statements: bytes) -> Script[None]:
        """Unlike `execute`, it spends no round trip on a BEGIN of psycopg's own."""
        from psycopg import errors, generators, pq

        def exchange() -> Any:
            tx.pgconn.send_query(statements)
            return (yield from generators.execute(tx.pgconn))

        yield Do(tx.lock.acquire)
        try:
            results = yield Do(lambda: tx.wait(exchange()))
        finally:
            tx.lock.release()
        if results[-1].status != pq.ExecStatus.COMMAND_OK:
            raise errors.error_from_result(results[-1], tx.info.encoding)

    def require_whole(self, tx: Any) -> None:
        """Raises unless the handler has left its transaction fit to commit."""
        require_transaction(tx)
        if getattr(tx, "_num_transactions", 1) != 1:
            raise Invalid("The handler returned while a `tx.transaction()` block was open.")

    def commit(self, tx: Any, last: bytes, values: Mapping[str, Any]) -> Script[None]:
        """Commits unless the `last` statement raises."""
        from psycopg import AsyncClientCursor, ClientCursor

        self.require_whole(tx)
        kind: Any = AsyncClientCursor if self._is_async else ClientCursor
        yield Do(lambda: kind(tx).execute(b"%b; %b; COMMIT" % (UNGUARD, last), values))
        self._idle.append(tx)
