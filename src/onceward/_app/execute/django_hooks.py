"""Keeps work out of Django's `atomic()`, and looks after Django's connections on our threads.

Django gives each thread a connection of its own. A tool that is called in a transaction would miss
its rows, wait for its locks, and outlast its rollback. Lending it that connection would not do: the
ledger would record writes that a rollback then takes back.

The transaction of a `TestCase` only stands in for autocommit, so there the connection is lent.
"""

import contextlib
import functools
import logging
import sys
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

from ..._core.errors import Invalid

log = logging.getLogger("onceward")

_STAMP = "_onceward_transaction"  # on a connection: an object that is new for each transaction

CALL_LATER = "Call it from transaction.on_commit(), or start a workflow with .start(tx=connection)"
CALL_AFTER = "Call it after that block"
PASS_TX = "Pass tx=connection, or call it from transaction.on_commit()"


class _Entered(NamedTuple):
    connection: Any
    stamp: object


# By alias. Django hides a connection from the event loops and threads that its block goes on to.
_entered: ContextVar[dict[str, _Entered] | None] = ContextVar("onceward atomic", default=None)


def install() -> None:
    """Does nothing until the program has loaded Django."""
    if atomic := _atomic():
        _watch(atomic)


def require_no_atomic(what: str, remedy: str = CALL_LATER) -> None:
    install()
    for own in _own_connections():
        if own.in_atomic_block:  # perhaps since before `install`
            _note(own)
    for connection, stamp in (_entered.get() or {}).values():
        if _is_in_transaction(connection) and getattr(connection, _STAMP, None) is stamp:
            raise Invalid(
                f"{what} was called inside Django's atomic() on {connection.alias!r}. Work on "
                "another connection would miss that transaction's rows, and outlast its rollback, "
                f"so nothing was done. {remedy}. Under ATOMIC_REQUESTS, a view can also be "
                "marked with transaction.non_atomic_requests."
            )


@contextlib.contextmanager
def connections_for_job() -> Iterator[None]:
    """Closes what a job opens, as the end of a request would."""
    entered = (_entered.get() or {}).values()
    lent = [c for c, _ in entered if any(block._from_testcase for block in c.atomic_blocks)]
    for connection in lent:
        connection.inc_thread_sharing()
        sys.modules["django.db"].connections[connection.alias] = connection
    try:
        yield
    finally:
        for connection in lent:
            del sys.modules["django.db"].connections[connection.alias]
            connection.dec_thread_sharing()
        try:
            for own in _own_connections():
                own.close()
        except Exception as error:  # which says nothing of the job's outcome
            log.warning("A connection of Django's could not be closed: %s", type(error).__name__)


def _atomic() -> Any:
    return getattr(sys.modules.get("django.db.transaction"), "Atomic", None)


def _own_connections() -> list[Any]:
    if not (_atomic() and sys.modules["django.conf"].settings.configured):
        return []
    return list(sys.modules["django.db"].connections.all(initialized_only=True))


@functools.cache
def _watch(atomic: Any) -> None:
    enter = atomic.__enter__

    @functools.wraps(enter)
    def enter_and_note(block: Any) -> None:
        connection = sys.modules["django.db.transaction"].get_connection(block.using)
        if not _is_in_transaction(connection):
            setattr(connection, _STAMP, object())
        enter(block)
        _note(connection)

    atomic.__enter__ = enter_and_note


def _note(connection: Any) -> None:
    entered = _Entered(connection, getattr(connection, _STAMP, None))
    _entered.set({**(_entered.get() or {}), connection.alias: entered})


def _is_in_transaction(connection: Any) -> bool:
    return not all(block._from_testcase for block in connection.atomic_blocks)
