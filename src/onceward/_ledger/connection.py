"""A connection that is checked whenever it is made, and made again whenever it breaks."""

import asyncio
import contextlib
import logging
import os
import re
import socket
from collections.abc import Callable, Mapping
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict

from .._core.errors import Error, Misconfigured, Unavailable
from .._core.records.identity import digest
from .sql import SQL

log = logging.getLogger("onceward")

OLDEST_SERVER = 15
RETRY_PAUSE = 0.2

_DEFAULTS = {
    "application_name": "onceward",
    "connect_timeout": "5",
    "target_session_attrs": "read-write",
}
_WHERE = (
    ("host", "PGHOST"),
    ("hostaddr", "PGHOSTADDR"),
    ("port", "PGPORT"),
    ("dbname", "PGDATABASE"),
    ("service", "PGSERVICE"),
)
_MALFORMED = (
    "The database URL is malformed. Give it as postgresql://USER:PASSWORD@HOST/DATABASE. "
    "Write @ and / in a password as %40 and %2F."
)
# libpq would take a part of such a password for the host or the database, and print it.
_SPLIT_PASSWORD = re.compile(r"postgres(ql)?://([^@/]*@|[^@/]*:[^@]*/)[^?]*@")
_DRIVER = re.compile(r"\Apostgres(?:ql)?\+\w+://")
_DRIVERS_OWN = re.compile(r"(?:(?:prepared_)?statement_cache_size|async_fallback)=")
_ASYNCPG_SSL = re.compile(r"\Assl=(?!true\Z)")  # libpq itself knows ssl=true


def parameters(url: str) -> dict[str, Any]:
    """What a URL says, which may be libpq's or SQLAlchemy's."""
    url, drivers = _DRIVER.subn("postgresql://", url.strip())
    if drivers:
        base, _, query = url.partition("?")
        kept = [pair for pair in query.split("&") if pair and not _DRIVERS_OWN.match(pair)]
        query = "&".join(_ASYNCPG_SSL.sub("sslmode=", pair) for pair in kept)
        url = f"{base}?{query}" if query else base
    try:
        given = conninfo_to_dict(url)
    except psycopg.ProgrammingError:
        # The parser's own message quotes the URL, and with it perhaps a password.
        raise Misconfigured(_MALFORMED) from None
    if _SPLIT_PASSWORD.match(url):
        raise Misconfigured(_MALFORMED)
    return given


def options(url: str) -> dict[str, Any]:
    """What to connect with. Nothing here outlives a statement, so poolers are welcome."""
    fixed = {"client_encoding": "UTF8", "autocommit": True, "prepare_threshold": None}
    return {**_DEFAULTS, **parameters(url), **fixed}


def address(url: str) -> str:
    """A digest of where a URL leads, which is the same for every role."""
    given = parameters(url)
    parts = (str(given.get(name) or os.environ.get(variable, "")) for name, variable in _WHERE)
    return digest(*map(ascii, parts))[:12]


def check_server(version: int, encoding: str, commits_reach: str) -> None:
    """Takes the row of the statement `server`."""
    if version < OLDEST_SERVER * 10000:
        raise Misconfigured(f"This PostgreSQL is too old. Use version {OLDEST_SERVER} or newer.")
    if encoding != "UTF8":
        raise Misconfigured(
            f"The database's encoding is {encoding}. Use one made with ENCODING 'UTF8'."
        )
    if commits_reach == "memory":
        raise Misconfigured(
            "PostgreSQL runs with fsync=off, so a power cut could erase the record of an effect "
            "that was sent. Set fsync=on in its configuration, and reload or restart it."
        )
    if commits_reach == "drive cache":
        raise Misconfigured(
            "PostgreSQL on macOS leaves commits in the drive's cache, so a power cut could erase "
            "the record of an effect that was sent. Run this once, which needs no restart: "
            'psql postgres -c "ALTER SYSTEM SET wal_sync_method = fsync_writethrough" '
            '-c "SELECT pg_reload_conf()"'
        )


class Outdated(Misconfigured):
    """The ledger has a schema that this version of Onceward cannot use."""


def _is_outdated(error: psycopg.Error) -> bool:
    """Whether it is the refusal of the SQL function `footing`."""
    return error.sqlstate == "55000" and error.diag.table_name == "migrations"


def unreachable(error: Exception) -> Unavailable:
    return Unavailable(f"The database is unreachable: {' '.join(str(error).split())}")


def _is_general(error: psycopg.Error) -> bool:
    """Whether any statement would fail alike: a read-only, full or unsafely set up server."""
    return error.sqlstate in ("25006", "55000") or (error.sqlstate or "").startswith("53")


class Line:
    """Runs one statement at a time, each in a transaction of its own."""

    def __init__(self, url: str, timeout: float) -> None:
        self._options = options(url)
        self._timeout = timeout
        self.failure: Error | None = None  # why the latest statement did not go through
        self._lock = asyncio.Lock()
        self._unreplicated = False
        self._connection: psycopg.AsyncConnection[Any] | None = None
        self._cursor: psycopg.AsyncCursor[Any] | None = None

    async def once(self, statement: bytes, values: Mapping[str, Any] | None = None) -> list[Any]:
        """Raises `Unavailable` if the connection fails, when the statement may have committed."""
        async with self._lock:
            try:
                if self._connection is None:
                    await self._connect()
                rows = await self._execute(statement, values)
            except Misconfigured as error:
                self._fail(error)
                raise
            except psycopg.Error as error:
                if _is_outdated(error):
                    raise self._fail(Outdated(error.diag.message_primary or "")) from None
                if self._connection and not self._connection.closed and not _is_general(error):
                    raise
                await self.close()
                raise self._fail(unreachable(error)) from error
            self.failure = None
            return rows

    def _fail(self, error: Error) -> Error:
        if self.failure is None:
            log.info("%s", error)
        self.failure = error
        return error

    async def patiently(self, statement: bytes, values: Mapping[str, Any]) -> list[Any]:
        """For statements that are safe to repeat: tries until the database answers."""
        while True:
            try:
                return await self.once(statement, values)
            except (Unavailable, Misconfigured, psycopg.OperationalError):
                await asyncio.sleep(RETRY_PAUSE)

    @property
    def backend(self) -> int | None:
        """The process that it was told it is connected to. A pooler makes that number up."""
        return self._connection.info.backend_pid if self._connection else None

    async def hear(self, hear: Callable[[str], None], seconds: float) -> None:
        """Passes on the notices that come within that time."""
        if self._connection:
            async for notice in self._connection.notifies(timeout=seconds):
                hear(notice.payload)

    async def _connect(self) -> None:
        self._connection = await psycopg.AsyncConnection.connect(**self._options)
        self._connection.add_notice_handler(self._notice)
        try:
            check_server(*(await self._execute(SQL["server"], None))[0])
        except BaseException:
            await self.close()
            raise

    async def _execute(self, statement: bytes, values: Mapping[str, Any] | None) -> list[Any]:
        connection = self._connection
        if connection is None:
            raise Unavailable("The connection to the database is closed.")
        if self._cursor is None or self._cursor.connection is not connection:
            self._cursor = connection.cursor()  # which remembers how to run its last statement
        watchdog = asyncio.get_running_loop().call_later(self._timeout, self.sever)
        try:
            cursor = await self._cursor.execute(statement, values)
            if self._unreplicated:
                self._unreplicated = False
                await connection.close()
                raise psycopg.OperationalError("a commit gave up waiting for the standby")
            while values is None and cursor.nextset():
                pass  # of several statements, the last has the rows
            return await cursor.fetchall() if cursor.rownumber is not None else []
        finally:
            watchdog.cancel()

    def _notice(self, notice: psycopg.errors.Diagnostic) -> None:
        """A wait for a standby that is cancelled ends in a warning, and looks like a commit."""
        self._unreplicated |= notice.source_function == "SyncRepWaitForLSN"

    def sever(self) -> None:
        """Makes a statement whose reply never comes fail now. Cancelling it would wait too."""
        if self._connection and not self._connection.closed:
            copy = socket.socket(fileno=os.dup(self._connection.fileno()))
            with copy, contextlib.suppress(OSError):
                copy.shutdown(socket.SHUT_RDWR)

    async def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            await connection.close()
