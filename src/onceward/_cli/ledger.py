"""How a command reaches the ledger."""

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

from .. import _settings
from .._core.errors import Error
from . import logs, terminal

if TYPE_CHECKING:
    from .._app.host import Host

LEASE = 10


def chosen(url: str | None) -> str | None:
    """The URL to use. None, with a word on stderr, stands for the embedded database."""
    if url := url or _settings.database_url():
        return url
    terminal.note(f"Using the embedded database in {_settings.home()}.")
    return None


@contextlib.contextmanager
def plain_errors() -> Iterator[None]:
    import psycopg

    try:
        yield
    except psycopg.Error as error:
        reason = error.diag.message_primary or str(error)
        raise Error(f"The database refused a statement: {reason}.") from error


@contextlib.contextmanager
def operator(url: str | None) -> Iterator["Host"]:
    """A worker that holds no tool code, and so can send nothing."""
    from .._app.host import Host

    logs.nowhere("onceward")
    host = Host("operator", chosen(url), embedded=True, lease=LEASE, code=None, sends=False)
    try:
        with plain_errors():
            yield host
    finally:
        host.stop().result()


def owner(stack: contextlib.ExitStack, url: str | None) -> str:
    """Whoever can reach the embedded database owns it."""
    from .._app import connect
    from .._ledger.embedded import acquire

    if url := chosen(url):
        return url
    stack.enter_context(connect.database(None, embedded=True))
    return stack.enter_context(acquire(_settings.home())).url()
