"""Numbered migrations, which an owner applies and the runtime only checks."""

import random
import re
import time
from importlib.resources import files
from typing import Any

import psycopg
from psycopg import sql

from .._core.errors import Misconfigured, Unavailable
from .connection import Line, Outdated, check_server, options, unreachable
from .sql import MIGRATIONS, SQL
from .sql import VERSION as VERSION

PATIENCE = 60.0  # for the locks that a migration needs

_FILES = files(__package__)
_LOCK = 0x6F6E6365  # "once"
# Workers queue behind a migration that waits for a lock, so it soon gives way and tries again.
_GIVE_WAY = b"SET LOCAL lock_timeout = '200ms'"
_OLDEST = re.compile(rb"-- oldest: (\d+)\s")
# By way of JSON, since the table had no such column at first.
_APPLIED = b"""
    SELECT coalesce(max(version), 0),
           coalesce(max(coalesce((to_jsonb(m)->>'oldest')::integer, version)), 0)
    FROM onceward.migrations m
"""
_HOLDERS = b"""
    SELECT DISTINCT pid, coalesce(nullif(application_name, ''), backend_type, 'unnamed')
    FROM pg_locks JOIN pg_class c ON c.oid = relation JOIN pg_stat_activity USING (pid)
    WHERE granted AND datname = current_database() AND relnamespace = to_regnamespace('onceward')
    ORDER BY pid
"""
_OWN_TABLES = sql.SQL("GRANT CREATE ON SCHEMA public TO {}")
_RUNTIME_ROLES = b"""
    SELECT pg_get_userbyid(grantee) FROM pg_class, aclexplode(relacl)
    WHERE oid = 'onceward.log'::regclass AND privilege_type = 'INSERT'
      AND grantee NOT IN (relowner, 0)
"""


def migrate(url: str, runtime_role: str | None = None, *, create_role: bool = False) -> list[int]:
    """Applies what is missing, all or nothing, and returns the versions applied."""
    try:
        with psycopg.connect(**options(url)) as connection:
            check_server(*_one(connection, SQL["server"]))
            connection.isolation_level = psycopg.IsolationLevel.READ_COMMITTED
            deadline = time.monotonic() + PATIENCE
            while True:
                try:
                    return _try(connection, runtime_role, create_role)
                except (psycopg.errors.LockNotAvailable, psycopg.errors.DeadlockDetected):
                    if time.monotonic() > deadline:
                        raise _blocked(connection) from None
                time.sleep(random.uniform(0.5, 1.5))
    except psycopg.errors.InsufficientPrivilege as error:
        raise Misconfigured(
            f"This role may not change the schema ({error.diag.message_primary}). "
            "Run `onceward migrate` with the URL of the database's owner."
        ) from error
    except psycopg.OperationalError as error:
        raise unreachable(error) from error


def _try(connection: psycopg.Connection[Any], role: str | None, create_role: bool) -> list[int]:
    with connection.transaction():
        connection.execute("SELECT pg_advisory_xact_lock(%s)", [_LOCK])
        connection.execute(_GIVE_WAY)
        applied = _apply(connection)
        if role:
            _require_role(connection, role, create_role)
        if role and create_role:
            # In a private database, nobody else could make the tables for handlers.
            connection.execute(_OWN_TABLES.format(sql.Identifier(role)))
        _grant(connection, role, again=bool(applied))
        return applied


def _blocked(connection: psycopg.Connection[Any]) -> Unavailable:
    holders = ", ".join(f"{pid} ({name})" for pid, name in connection.execute(_HOLDERS))
    return Unavailable(
        f"The migration could not lock its tables within {PATIENCE:.0f} seconds, and changed "
        f"nothing. These processes of the server use them now: {holders or 'none'}. Let a dump, a "
        "vacuum or an open transaction end, and run `onceward migrate` again."
    )


def _apply(connection: psycopg.Connection[Any]) -> list[int]:
    if _one(connection, b"SELECT to_regclass('onceward.migrations')")[0] is None:
        if _one(connection, b"SELECT to_regnamespace('onceward')")[0] is None:
            connection.execute("CREATE SCHEMA onceward")
        connection.execute(
            "CREATE TABLE onceward.migrations "
            "(version integer PRIMARY KEY, applied_at timestamptz NOT NULL DEFAULT now())"
        )
    current, oldest = _one(connection, _APPLIED)
    _require_usable(current, oldest)
    missing = sorted(version for version in MIGRATIONS if version > current)
    for version in missing:
        connection.execute(script := MIGRATIONS[version].read_bytes())
        connection.execute("INSERT INTO onceward.migrations VALUES (%s)", [version])
        if declared := _OLDEST.match(script):
            connection.execute(
                "UPDATE onceward.migrations SET oldest = %s WHERE version = %s",
                [int(declared[1]), version],
            )
    return missing


def _require_role(connection: psycopg.Connection[Any], role: str, create: bool) -> None:
    if connection.execute("SELECT 1 FROM pg_roles WHERE rolname = %s", [role]).fetchone():
        return
    statement = sql.SQL("CREATE ROLE {} LOGIN").format(sql.Identifier(role))
    if not create:
        raise Misconfigured(
            f"The role {role!r} does not exist. Make it first: {statement.as_string()} PASSWORD …"
        )
    connection.execute(statement)


def _grant(connection: psycopg.Connection[Any], role: str | None, again: bool) -> None:
    """Grants to a new runtime role and, after a migration, `again` to the earlier ones."""
    earlier = {name for (name,) in connection.execute(_RUNTIME_ROLES)}
    roles = earlier if again else set()
    if role and role not in earlier:
        if _one(connection, _APPLIED)[0] > VERSION:
            raise Misconfigured(
                "The schema is newer than this Onceward, which does not know all that a runtime "
                "role needs. Run `onceward migrate` from the newer one."
            )
        roles.add(role)
    grants = sql.SQL(_FILES.joinpath("grants.sql").read_text("utf-8"))
    for name in roles:
        connection.execute(grants.format(role=sql.Identifier(name)))


async def check(line: Line) -> int:
    """The schema's version, if it is this code's own or a newer one that allows this code."""
    try:
        ((version, oldest),) = await line.once(_APPLIED)
    except psycopg.errors.UndefinedTable:
        version = oldest = 0
    except psycopg.errors.InsufficientPrivilege as error:
        raise Misconfigured(
            "This role may not use the schema onceward. As its owner, run "
            "`onceward migrate --runtime-role ROLE`."
        ) from error
    _require_usable(version, oldest)
    if version < VERSION:
        found = f"is at schema version {version}" if version else "has no Onceward schema"
        raise Misconfigured(
            f"The database {found}, and this Onceward needs version {VERSION}. "
            "Run `onceward migrate`."
        )
    return int(version)


def _require_usable(version: int, oldest: int) -> None:
    if oldest > VERSION:
        raise Outdated(
            f"The database is at schema version {version}, and this Onceward knows only up to "
            f"{VERSION}, which is too old for it. Upgrade Onceward."
        )


def _one(connection: psycopg.Connection[Any], statement: bytes) -> Any:
    return connection.execute(statement).fetchall()[0]


def installed(url: str) -> int:
    """The version of a schema that has been migrated."""
    with psycopg.connect(**options(url)) as connection:
        return int(_one(connection, _APPLIED)[0])


def is_new(url: str) -> bool:
    """Whether the database has no key yet, so that any will do."""
    try:
        with psycopg.connect(**options(url)) as connection:
            return not any(connection.execute(SQL[n]).fetchall() for n in ("keys", "vault_keys"))
    except psycopg.errors.UndefinedTable:
        return True
    except psycopg.OperationalError as error:
        raise unreachable(error) from error
