"""Transactions of either kind, and what it proves when one fails."""

import asyncio
import contextlib
import math
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import anyio.to_thread
import psycopg
from psycopg.conninfo import make_conninfo

from .._app.execute.calling import Do, Script, play, play_async
from .._app.execute.handler_pool import HandlerPool
from .._core.errors import Invalid, NotSent, Unavailable
from .._ledger.connection import parameters
from ._table import Table

T = TypeVar("T")

# The timeouts free the locks of a handler that hangs, or whose process is frozen.
_LIMITS = """
    SET LOCAL statement_timeout = %d; SET LOCAL idle_in_transaction_session_timeout = %d;
    SELECT set_config('synchronous_commit', 'on', true)
    WHERE current_setting('synchronous_commit') = 'off'
"""
# A cursor WITH HOLD is read at COMMIT, so until it is closed, nothing can commit.
_GUARD = "DECLARE onceward_guard CURSOR WITH HOLD FOR SELECT onceward_kit.refuse_commit()"
# Deferred constraints are checked while a failure is still the handler's. What it has set would
# otherwise outlast the commit, and reach the next caller.
_HAND_BACK = "SET CONSTRAINTS ALL IMMEDIATE; RESET SESSION AUTHORIZATION; RESET ROLE; RESET ALL;"

# A database that vanishes without a word would otherwise keep a call's place for hours.
_LIVENESS: dict[str, Any] = {
    "keepalives_idle": 10,
    "keepalives_interval": 5,
    "keepalives_count": 4,
    "tcp_user_timeout": 30_000,
}

_CONTENTION = ("40001", "40P01")
# A connection, a lack of resources, a lock that is taken, an operator, and the operating system.
_PASSING = ("08", "53", "55P03", "57", "58")


def is_passing(error: BaseException | None) -> bool:
    """Whether it comes of the database's state at the moment, and says nothing of the call."""
    return _comes_of(error, _PASSING)


def _comes_of(error: BaseException | None, states: tuple[str, ...]) -> bool:
    """Looks through the wrappers of a data layer or a task group."""
    errors = [error]
    for each in errors:
        if isinstance(each, psycopg.Error) and (each.sqlstate or "").startswith(states):
            return True
        inner = each.exceptions if isinstance(each, BaseExceptionGroup) else ()
        errors += [e for e in (each and each.__cause__, *inner) if e and e not in errors]
    return False


class Failed(Exception):
    """The handler raised the cause of this, and all that it did is rolled back."""


class Contended(Exception):
    """It gave way to another transaction, and is rolled back."""


class Unconfirmed(Exception):
    """COMMIT was sent, and nothing says what became of it."""


class Session(Table):
    def __init__(self, tx: Any, retention: float, lender: "Sessions") -> None:
        super().__init__(tx, retention)
        self._lender = lender

    def handle(self, handler: Callable[[Any], Any], finish: Callable[[Any], T]) -> Script[T]:
        """Runs the author's code. `finish` makes what is stored from what that returns."""
        yield from self.run(_GUARD)
        timeout, began = self._lender.timeout, time.monotonic()
        factories = self.tx.row_factory, self.tx.cursor_factory
        try:
            if self._lender.is_async:
                value = yield Do(lambda: asyncio.wait_for(handler(self.tx), timeout))
            else:
                with _cut_off_after(timeout, self.tx):
                    value = handler(self.tx)
            if asyncio.iscoroutine(value):
                value.close()
                raise Invalid("The handler returned a coroutine. Declare it with async def.")
            finished = finish(value)
            yield from self._lender.unguard(self.tx)
            yield from self.run(_HAND_BACK + self._lender.limits)
        except (Exception, asyncio.CancelledError) as error:
            if isinstance(error, NotSent) or self._is_cancelled():
                raise
            if time.monotonic() - began >= timeout:  # it would only outstay its time again
                late = TimeoutError(f"The handler took more than {timeout:g} seconds.")
                late.__context__ = error
                raise Failed from late
            if _comes_of(error, _CONTENTION):
                raise Contended from error
            if self.tx.broken:
                raise Unavailable(f"A handler lost its connection: {error}") from error
            raise Failed from error
        finally:
            self.tx.row_factory, self.tx.cursor_factory = factories
        return finished

    def _is_cancelled(self) -> bool:
        """A handler also gets `CancelledError` from awaiting something else that was cancelled."""
        return bool(
            self._lender.is_async and (task := asyncio.current_task()) and task.cancelling()
        )


@contextlib.contextmanager
def _cut_off_after(seconds: float, tx: Any) -> Iterator[None]:
    """A thread cannot be cancelled, but it can lose its transaction, and with that its key."""

    def cut() -> None:
        with contextlib.suppress(OSError):
            line.shutdown(socket.SHUT_RDWR)

    with socket.socket(fileno=os.dup(tx.fileno())) as line:
        (timer := threading.Timer(seconds, cut)).start()
        try:
            yield
        finally:
            timer.cancel()
            timer.join()


class Sessions(HandlerPool):
    def __init__(self, url: str, is_async: bool, timeout: float, retention: float) -> None:
        super().__init__(make_conninfo("", **_LIVENESS | parameters(url)), is_async, timeout)
        self.limits = _LIMITS % ((int(timeout * 1000) + 500,) * 2)
        self._guard = f"SET TRANSACTION READ WRITE; {self.limits}".encode()
        self._retention = retention
        self.is_async = is_async
        self.timeout = timeout

    async def transact(self, work: Callable[[Session], Script[T]]) -> T:
        """Whatever it raises but `Unconfirmed` proves that nothing was committed."""
        if self.is_async:
            return await play_async(self._script(work))
        # The barrier has counted it. The default limit is 40, and shared with the rest of the app.
        unlimited = anyio.CapacityLimiter(math.inf)
        return await anyio.to_thread.run_sync(play, self._script(work), limiter=unlimited)

    def _script(self, work: Callable[[Session], Script[T]]) -> Script[T]:
        tx, block = yield from self.begin()
        try:
            result = yield from work(Session(tx, self._retention, self))
        except Exception as error:
            yield from self._roll_back(tx, block)
            # The kit's own INSERT meets a key only if an older snapshot hid its row.
            if getattr(error, "sqlstate", None) in (*_CONTENTION, "23505"):
                raise Contended from error
            raise
        except BaseException:
            tx.pgconn.finish()
            raise
        try:
            yield from self.commit(tx, block)
        except BaseException as error:
            tx.pgconn.finish()
            if getattr(error, "sqlstate", None) in _CONTENTION:
                raise Contended from error
            if isinstance(error, Exception):
                raise Unconfirmed from error
            raise
        return result

    def _roll_back(self, tx: Any, block: Any) -> Script[None]:
        leave = block.__aexit__ if self.is_async else block.__exit__
        with contextlib.suppress(psycopg.Error):
            if tx.info.transaction_status.name in ("INTRANS", "INERROR"):
                yield Do(lambda: leave(psycopg.Rollback, psycopg.Rollback(), None))
                if tx.info.transaction_status.name == "IDLE":
                    self._idle.append(tx)
                    return
        yield Do(tx.close)
