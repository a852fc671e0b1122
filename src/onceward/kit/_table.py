"""The barrier's rows, as one transaction sees them."""

import json
from typing import Any, NamedTuple

from psycopg import AsyncConnection, AsyncCursor, Cursor
from psycopg.rows import tuple_row

from .._app.execute.calling import Do, Script
from .._core.records.identity import digest
from .._core.records.types import Json


class Place(NamedTuple):
    """Where a key has its row."""

    barrier: str
    protocol: str
    caller: str
    tool: str
    key: str

    @property
    def lock(self) -> int:
        return int(digest(*self)[:16], 16) >> 1


class Row(NamedTuple):
    outcome: str
    fate: str | None = None
    fingerprint: str | None = None
    reply: Json = None
    kept: Json = None
    lapsed: bool = False  # a reservation whose time is up, whether or not it has been released


_HERE = "(barrier, protocol, caller, tool, key) = (%s, %s, %s, %s, %s)"
_IN = "clock_timestamp() + make_interval(secs => %s)"
_OPEN = "(outcome = 'started' OR fate = 'prepared')"

_READ = f"""
    SELECT outcome, fate, fingerprint, reply, kept,
           coalesce(fate = 'prepared' AND expires_at <= clock_timestamp(), false)
    FROM onceward_kit.calls WHERE {_HERE}
"""
_INSERT = f"""
    INSERT INTO onceward_kit.calls (
        barrier, protocol, caller, tool, key,
        outcome, fate, fingerprint, reply, kept, expires_at, due_at
    ) VALUES (%s, %s, %s, %s, %s, %s, %s, %s, %s, %s, {_IN}, {_IN})
"""
_UPDATE = f"""
    UPDATE onceward_kit.calls SET outcome = %s, fate = %s, reply = %s, due_at = {_IN} WHERE {_HERE}
"""
_KEEP = f"UPDATE onceward_kit.calls SET kept = %s WHERE {_HERE}"
_IS_LOCKED = """
    SELECT EXISTS (
        SELECT FROM pg_locks
        WHERE locktype = 'advisory' AND objsubid = 1 AND (classid::int8 << 32 | objid::int8) = %s
          AND database = (SELECT oid FROM pg_database WHERE datname = current_database())
    )
"""
# Put off as they are taken, so that neither a failing one nor another process's is taken again.
_TAKE_OPEN = f"""
    UPDATE onceward_kit.calls SET due_at = {_IN} WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM onceward_kit.calls
        WHERE barrier = %s AND {_OPEN} AND due_at <= statement_timestamp()
          AND protocol || ' ' || tool = ANY (%s)
        ORDER BY due_at LIMIT %s FOR UPDATE SKIP LOCKED
    )) RETURNING barrier, protocol, caller, tool, key
"""
_PRUNE = f"""
    UPDATE onceward_kit.calls SET reply = NULL, kept = NULL, due_at = NULL WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM onceward_kit.calls
        WHERE barrier = %s AND {_OPEN} IS NOT TRUE AND due_at <= statement_timestamp()
        ORDER BY due_at LIMIT %s FOR UPDATE SKIP LOCKED
    )) RETURNING 1
"""


class Table:
    """The advisory lock only spares waiting. It is the primary key that lets one call win."""

    def __init__(self, tx: Any, retention: float) -> None:
        self.tx = tx
        self._retention = retention

    def run(self, statement: str, *values: Any) -> Script[list[Any]]:
        # A handler may have given the connection other kinds of cursor and row.
        kind: Any = AsyncCursor if isinstance(self.tx, AsyncConnection) else Cursor
        cursor = kind(self.tx, row_factory=tuple_row)
        yield Do(lambda: cursor.execute(statement, values or None))
        rows: list[Any] = (yield Do(cursor.fetchall)) if cursor.description else []
        return rows

    def lock(self, place: Place) -> Script[bool]:
        rows = yield from self.run("SELECT pg_try_advisory_xact_lock(%s::int8)", place.lock)
        return bool(rows[0][0])

    def is_locked(self, place: Place) -> Script[bool]:
        return bool((yield from self.run(_IS_LOCKED, place.lock))[0][0])

    def read(self, place: Place, to_change: bool = False) -> Script[Row | None]:
        rows = yield from self.run(_READ + " FOR UPDATE" * to_change, *place)
        if not rows:
            return None
        row = Row(*rows[0])
        return row._replace(
            reply=json.loads(row.reply or "null"), kept=json.loads(row.kept or "null")
        )

    def insert(self, place: Place, row: Row, due_in: float | None = None) -> Script[None]:
        """`due_in` is for a row that is open: a reservation's life, or a workflow's next look."""
        life = due_in if row.fate == "prepared" else None
        due = None if row.outcome == "voided" else due_in or self._retention
        stored = (*row[:3], _text(row.reply), _text(row.kept))
        yield from self.run(_INSERT, *place, *stored, life, due)

    def end(self, place: Place, row: Row) -> Script[None]:
        """Its retention starts anew."""
        yield from self.run(_UPDATE, *row[:2], _text(row.reply), self._retention, *place)

    def keep(self, place: Place, kept: Json) -> Script[None]:
        yield from self.run(_KEEP, _text(kept), *place)

    def take_open(self, barrier: str, tools: list[str], most: int, pause: float) -> Script[Any]:
        return [
            Place(*row) for row in (yield from self.run(_TAKE_OPEN, pause, barrier, tools, most))
        ]

    def prune(self, barrier: str, most: int) -> Script[int]:
        return len((yield from self.run(_PRUNE, barrier, most)))


def _text(value: Json) -> str | None:
    return None if value is None else json.dumps(value, separators=(",", ":"), allow_nan=False)
