"""The snapshots of a workspace that a re-run can come back to, and how far each copy has got."""

import sqlite3
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

_SCHEMA = """
PRAGMA journal_mode = WAL;
PRAGMA synchronous = FULL;
PRAGMA fullfsync = ON;
CREATE TABLE IF NOT EXISTS points (
    number INTEGER PRIMARY KEY, copy TEXT, name TEXT, label TEXT, tree BLOB, base BLOB,
    earlier TEXT, note TEXT, at REAL, is_open INTEGER, since BLOB
);
CREATE INDEX IF NOT EXISTS points_named ON points (name);
CREATE TABLE IF NOT EXISTS facts (name TEXT PRIMARY KEY, value TEXT);
"""


class Point(NamedTuple):
    number: int
    copy: str  # that it was taken of
    name: str  # by which a re-run finds it
    label: str  # for a person. One with none is not listed.
    tree: bytes
    base: bytes  # the real folder, as it was when the copy last took in its changes
    earlier: int  # a bit for each point whose changes it has
    note: str
    at: float
    is_open: bool  # the files may have changed after it in a way that no re-run would repeat
    since: bytes = b""  # the files before the step, effect or merge that it ends, if any

    @property
    def includes(self) -> int:
        return self.earlier | 1 << self.number


class Points:
    """For one thread at a time."""

    def __init__(self, path: Path) -> None:
        self._db = sqlite3.connect(path, timeout=30, check_same_thread=False)
        weakref.finalize(self, self._db.close)
        self._db.executescript(_SCHEMA)

    def _where(self, condition: str, *values: Any) -> Iterator[Point]:
        """The latest first."""
        query = f"SELECT * FROM points WHERE {condition} ORDER BY number DESC"
        for row in self._db.execute(query, values).fetchall():
            yield Point(*row)._replace(earlier=int(row[6], 16))

    def named(self, name: str, after: Point | None = None) -> Point | None:
        found = self._where("name = ?", name)
        return next((p for p in found if not after or p.earlier >> after.number & 1), None)

    def all_named(self, name: str) -> list[Point]:
        return [*self._where("name = ?", name)][::-1]

    def numbered(self, number: int) -> Point | None:
        return next(self._where("number = ?", number), None)

    def latest_of(self, includes: int) -> Point:
        if point := self.numbered(includes.bit_length() - 1):
            return point
        raise LookupError("A snapshot of the workspace is missing.")

    def outside(self, includes: int) -> bool:
        """Whether there are any others."""
        count: int = self._db.execute("SELECT max(number) FROM points").fetchone()[0]
        return count > includes.bit_count()

    def of_work(self, includes: int) -> list[Point]:
        return [point for point in self._where("length(since)") if includes >> point.number & 1]

    def listed(self) -> list[Point]:
        return [*self._where("label <> ''")][::-1]

    def any_open(self, includes: int) -> bool:
        return any(includes >> point.number & 1 for point in self._where("is_open"))

    @contextmanager
    def together(self) -> Iterator[None]:
        """Every change is made inside this."""
        with self._db:
            yield

    def add(self, point: Point) -> Point:
        """It ends any earlier one of its name."""
        self.end(point.name)
        row = point._replace(at=time.time())
        values = (*row[1:6], f"{row.earlier:x}", *row[7:])
        added = self._db.execute(f"INSERT INTO points VALUES (NULL{', ?' * len(values)})", values)
        return row._replace(number=added.lastrowid or 0)

    def end(self, name: str) -> None:
        self._db.execute("UPDATE points SET is_open = 0 WHERE name = ? AND is_open", (name,))

    def fact(self, name: str) -> str:
        row = self._db.execute("SELECT value FROM facts WHERE name = ?", (name,)).fetchone()
        return str(row[0]) if row else ""

    def facts(self, start: str) -> list[str]:
        """The values of those whose names start so."""
        rows = self._db.execute("SELECT value FROM facts WHERE name GLOB ?", (f"{start}*",))
        return [value for (value,) in rows]

    def note(self, name: str, value: str) -> None:
        self._db.execute("REPLACE INTO facts VALUES (?, ?)", (name, value))
