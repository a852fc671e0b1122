"""Where a census of a registry stands, in an SQLite file, so that it can go on after any stop."""

import contextlib
import json
import sqlite3
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from ..._core.errors import Invalid
from ..._core.records.identity import digest, shorten
from .figures import Server
from .hints import Hints

_MARK = 0x4F574301  # the application id of this layout
_TABLES = f"""
PRAGMA application_id = {_MARK};
CREATE TABLE registry (source TEXT NOT NULL);
CREATE TABLE pages (next TEXT UNIQUE, entries INTEGER NOT NULL, unreadable INTEGER NOT NULL);
CREATE TABLE servers (
  name TEXT PRIMARY KEY, url TEXT, latest INTEGER NOT NULL,
  outcome TEXT NOT NULL DEFAULT 'pending', why TEXT NOT NULL DEFAULT '',
  tools TEXT NOT NULL DEFAULT '[]'
);
"""


class Listing(NamedTuple):
    """One version of a server in a registry."""

    name: str
    url: str | None  # None if it cannot be asked over HTTP
    latest: bool


class Paging(NamedTuple):
    pages: int
    entries: int
    cursor: str | None

    @property
    def done(self) -> bool:
        return self.pages > 0 and self.cursor is None


class State:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._db = database

    def paging(self) -> Paging:
        last = self._db.execute(
            "SELECT rowid, (SELECT sum(entries) FROM pages), next FROM pages ORDER BY rowid DESC"
        ).fetchone()
        return Paging(*last) if last else Paging(0, 0, None)

    def has_seen(self, cursor: str) -> bool:
        return bool(self._db.execute("SELECT 1 FROM pages WHERE next = ?", [cursor]).fetchone())

    def add_page(self, entries: Iterable[Listing | None], cursor: str | None) -> None:
        """Of a server's versions the latest counts, else the last."""
        rows = list(entries)
        with self._db:
            self._db.executemany(
                "INSERT INTO servers (name, url, latest) VALUES (?, ?, ?) ON CONFLICT (name) "
                "DO UPDATE SET url = excluded.url, latest = excluded.latest "
                "WHERE excluded.latest >= latest",
                filter(None, rows),
            )
            self._db.execute(
                "INSERT INTO pages VALUES (?, ?, ?)", [cursor, len(rows), rows.count(None)]
            )

    def retry(self) -> None:
        with self._db:
            self._db.execute(
                "UPDATE servers SET outcome = 'pending', why = '' WHERE outcome <> 'reached'"
            )

    def pending(self) -> list[tuple[str, str]]:
        return self._db.execute(
            "SELECT name, url FROM servers WHERE url IS NOT NULL AND outcome = 'pending' "
            "ORDER BY rowid"
        ).fetchall()

    def record(self, server: Server) -> None:
        tools = json.dumps([(shorten(name, 500), hints) for name, hints in server.tools])
        with self._db:
            self._db.execute(
                "UPDATE servers SET outcome = ?, why = ?, tools = ? WHERE name = ?",
                [server.outcome, shorten(server.why, 500), tools, server.name],
            )

    def servers(self) -> list[Server]:
        rows = self._db.execute(
            "SELECT name, outcome, why, tools FROM servers WHERE url IS NOT NULL ORDER BY name"
        )
        return [
            Server(name, outcome, why, [(tool, Hints(*hints)) for tool, hints in json.loads(tools)])
            for name, outcome, why, tools in rows
        ]

    def counts(self) -> dict[str, int]:
        found = self._db.execute(
            "SELECT sum(entries), sum(unreadable), "
            "(SELECT count(*) FROM servers WHERE url IS NULL) FROM pages"
        ).fetchone()
        return dict(zip(("entries", "unreadable", "no_remote"), found, strict=True))


@contextlib.contextmanager
def opened(path: Path | None, source: str) -> Iterator[State]:
    """`source` says which registry it is. With no path, nothing is kept."""
    mark = digest(ascii(source))  # an address may hold a secret
    try:
        place = path.absolute() if path else ":memory:"
        with contextlib.closing(sqlite3.connect(place, timeout=0)) as db:
            db.executescript("PRAGMA locking_mode = EXCLUSIVE; BEGIN EXCLUSIVE; COMMIT")
            if not db.execute("SELECT 1 FROM sqlite_master").fetchone():
                db.executescript(f"BEGIN; {_TABLES} INSERT INTO registry VALUES ('{mark}'); COMMIT")
            if db.execute("PRAGMA application_id").fetchone() != (_MARK,):
                raise Invalid(f"{path} is not the state of a census. Name a new file.")
            if db.execute("SELECT source FROM registry").fetchone() != (mark,):
                raise Invalid(f"{path} is the state of another registry's census. Name a new file.")
            yield State(db)
    except sqlite3.Error as error:
        is_busy = getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_BUSY
        why = "another census is using it" if is_busy else error
        raise Invalid(f"{path} cannot keep the state of this census: {why}.") from None
