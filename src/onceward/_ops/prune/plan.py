"""What one prune has found out so far. It lies in a temporary file, as it grows with the ledger."""

import json
import sqlite3
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from ..._core.records.types import Head
from ..._core.safety.secrets import Secrets
from .archive import Chain

PAGE = 100

_TABLES = """
    PRAGMA journal_mode = off;
    CREATE TABLE stay (stream TEXT PRIMARY KEY, why TEXT, followed INT) WITHOUT ROWID;
    CREATE INDEX unfollowed ON stay (followed) WHERE NOT followed;
    CREATE TABLE remembered (stream TEXT PRIMARY KEY) WITHOUT ROWID;
    CREATE TABLE nearby (stream TEXT PRIMARY KEY, secrets TEXT) WITHOUT ROWID;
    CREATE TABLE archived (stream TEXT PRIMARY KEY, log_id INT, seal TEXT, marks TEXT) WITHOUT ROWID
"""


class Archived(NamedTuple):
    head: Head
    marks: str


class Plan:
    def __init__(self) -> None:
        self._db = sqlite3.connect("")
        self._db.executescript(_TABLES)

    def close(self) -> None:
        self._db.close()

    def leave(self, stream: str, why: str) -> None:
        """For a reason of its own. The caller sees to what it needs."""
        self._db.execute("REPLACE INTO stay VALUES (?, ?, true)", (stream, why))

    def need(self, streams: Iterable[str], why: str) -> None:
        rows = ((stream, why, stream.startswith("effect:")) for stream in streams)
        self._db.executemany("INSERT OR IGNORE INTO stay VALUES (?, ?, ?)", rows)

    def unfollowed(self) -> list[str]:
        """Some streams that are needed, and may need others in turn."""
        query = "SELECT stream FROM stay WHERE NOT followed LIMIT ?"
        return [stream for (stream,) in self._db.execute(query, (PAGE,))]

    def why_left(self, stream: str) -> str | None:
        row = self._db.execute("SELECT why FROM stay WHERE stream = ?", (stream,)).fetchone()
        return str(row[0]) if row else None

    def remember(self, streams: Iterable[str]) -> None:
        self._db.executemany("INSERT OR IGNORE INTO remembered VALUES (?)", zip(streams))

    def is_remembered(self, stream: str) -> bool:
        query = "SELECT 1 FROM remembered WHERE stream = ?"
        return self._db.execute(query, (stream,)).fetchone() is not None

    def hide(self, nearby: Mapping[str, Secrets]) -> None:
        """Keeps the secrets that each stream may repeat, as their own streams may go before it."""
        rows = ((stream, json.dumps(list(found.values))) for stream, found in nearby.items())
        self._db.executemany("REPLACE INTO nearby VALUES (?, ?)", rows)

    def nearby(self, stream: str) -> Secrets:
        row = self._db.execute("SELECT secrets FROM nearby WHERE stream = ?", (stream,)).fetchone()
        return Secrets(json.loads(row[0]) if row else ())

    def note(self, chain: Chain) -> None:
        """Where a stream stands whose records up to there are all in an archive, or a remainder."""
        values = (chain.stream, *chain.head, chain.marks)
        self._db.execute("REPLACE INTO archived VALUES (?, ?, ?, ?)", values)

    def archived(self, start: str) -> Iterator[dict[str, Archived]]:
        """Pages of the noted streams whose names start so."""
        query = "SELECT * FROM archived WHERE stream > ? AND stream < ? ORDER BY stream LIMIT ?"
        after, end = start, start[:-1] + chr(ord(start[-1]) + 1)
        while rows := self._db.execute(query, (after, end, PAGE)).fetchall():
            yield {name: Archived(Head(log_id, seal), marks) for name, log_id, seal, marks in rows}
            after = rows[-1][0]
