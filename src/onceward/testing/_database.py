"""The private PostgreSQL and key on which trials run, with a clock that can be moved forward."""

import contextlib
import tempfile
import uuid
from collections.abc import Iterator
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

import psycopg
from psycopg import sql
from psycopg.rows import args_row

from .._app.connect import RUNTIME_ROLE
from .._core.effect.limits import QUEUED
from .._core.records.envelope import Keyring
from .._core.records.identity import is_workflow
from .._ledger import keys, schema
from .._ledger.embedded import Cluster
from .._ledger.payload import Payloads
from .._workspace.home import remove

_SETTINGS = {"synchronous_commit": "off", "jit": "off"}

_TABLES = """
    SELECT tablename FROM pg_tables
    WHERE schemaname = 'onceward' AND tablename NOT IN ('migrations', 'keys')
"""
_ENTRIES = """
    SELECT stream, label, code, state, owner, extract(epoch FROM due_at)::float8,
           extract(epoch FROM held_at)::float8, blocked, topic, head
    FROM onceward.streams WHERE app NOT LIKE 'bus:%' AND state <> 'unstarted' ORDER BY opened_at
"""
_BEGINNINGS = """
    SELECT DISTINCT ON (destination) destination, payload FROM onceward.log
    WHERE route_status = 'begun' ORDER BY destination, log_id DESC
"""
_TIMES = """
    SELECT extract(epoch FROM clock_timestamp())::float8,
           extract(epoch FROM min(expires_at))::float8
    FROM onceward.leases WHERE NOT ended AND epoch <> %s
"""
# From when each call counts against a rate, and when a dead worker's call or a Retry-After is over.
_TURNS = """
    SELECT extract(epoch FROM sent_at)::float8, extract(epoch FROM expires_at + timeout)::float8
    FROM onceward.permits p
    LEFT JOIN onceward.leases l ON l.epoch = p.epoch AND running AND ended
    UNION ALL SELECT NULL, extract(epoch FROM until)::float8 FROM onceward.cooldowns
"""
_SKIP = """
    WITH renewed AS (
        UPDATE onceward.leases SET expires_at = expires_at + %(seconds)s * interval '1 second'
        WHERE epoch = %(epoch)s
    )
    UPDATE trial.clock SET skipped = skipped + %(seconds)s * interval '1 second'
"""


class IndexRow(NamedTuple):
    """A stream's row in the ledger's index."""

    stream: str
    id: str | None  # of a workflow, or of a call outside any
    code: str
    state: str
    owner: int | None
    due_at: float | None
    held_at: float | None
    blocked: bool
    topic: str | None
    head: int

    @property
    def is_function(self) -> bool:
        return self.code.startswith("workflow:")

    @property
    def is_waiting(self) -> bool:
        return self.state == "waiting"

    @property
    def is_queued(self) -> bool:
        return (self.topic or "").startswith(QUEUED)

    @property
    def is_open_block(self) -> bool:
        return is_workflow(self.stream) and self.state == "open" and not self.code


class Survey(NamedTuple):
    now: float
    expiry: float | None  # of a dead worker's lease, until a sweep has ended it
    entries: list[IndexRow]
    earlier: frozenset[str]  # the streams that are not the scenario's

    @property
    def subject(self) -> IndexRow | None:
        """The last workflow begun or, with none, the last call outside a workflow."""
        listed = [e for e in self.entries if e.id and e.stream not in self.earlier]
        workflows = [entry for entry in listed if is_workflow(entry.stream)]
        return (workflows or listed)[-1] if listed else None

    @property
    def records(self) -> int:
        return sum(entry.head for entry in self.entries)

    @property
    def has_hold(self) -> bool:
        return any(e.held_at and e.held_at <= self.now for e in self.entries)

    @property
    def due_times(self) -> list[float]:
        """Apart from timers and turns. Nor a block's deadline, which would abort it."""
        ours = (e for e in self.entries if not (e.is_open_block or e.is_waiting or e.is_queued))
        times = [self.expiry, *(e.due_at for e in ours), *(e.held_at for e in self.entries)]
        return [time for time in times if time]


class Database:
    def __init__(self, url: str, key_path: Path, owner: psycopg.Connection[Any]) -> None:
        self.url = url
        self.key_path = key_path
        self.workspaces = key_path.with_name("workspaces")
        self.skipped = 0.0
        self._owner = owner
        self._payloads = Payloads(Keyring(keys.load(key_path)).payload_keys())
        self._earlier: frozenset[str] = frozenset()

    def clear(self) -> None:
        """Leaves an empty ledger with a new id, and so with new effect ids."""
        remove(self.workspaces)
        with self._owner.transaction():
            for (table,) in self._owner.execute(_TABLES).fetchall():
                name = sql.Identifier("onceward", table)
                self._owner.execute(sql.SQL("DELETE FROM {}").format(name))
            self._owner.execute("INSERT INTO onceward.ledger DEFAULT VALUES")
            self._owner.execute("UPDATE trial.clock SET skipped = interval '0'")
        self.skipped = 0.0

    def begin_scenario(self) -> None:
        """What `reset=` has put in the ledger is not what the trial judges."""
        self._earlier = frozenset(stream for stream, *_ in self._owner.execute(_ENTRIES))

    def survey(self, living: int) -> Survey:
        """`living` is the epoch of the one worker that is alive. A nested workflow is left out."""
        entries = self._owner.cursor(row_factory=args_row(IndexRow)).execute(_ENTRIES).fetchall()
        decode = self._payloads.decode
        begun = {stream: decode(body) for stream, body in self._owner.execute(_BEGINNINGS)}
        entries = [
            entry._replace(id=begun[entry.stream]["id"]) if entry.stream in begun else entry
            for entry in entries
            if not begun.get(entry.stream, {}).get("parent")
        ]
        now, expiry = self._owner.execute(_TIMES, [living]).fetchall()[0]
        return Survey(now, expiry, entries, self._earlier)

    def turns(self, periods: set[float]) -> list[float]:
        """Each time at which a limit may have room again, under rates with these periods."""
        rows = self._owner.execute(_TURNS).fetchall()
        sent = (at + period for at, _ in rows if at for period in periods)
        return [*sent, *(over for _, over in rows if over)]

    def skip(self, seconds: float, living: int) -> None:
        """Moves the clock on, and with it the lease that the living worker would have renewed."""
        self._owner.execute(_SKIP, {"seconds": seconds, "epoch": living})
        self.skipped += seconds


class Site(NamedTuple):
    """A new ledger."""

    url: str
    key_path: Path
    owner: psycopg.Connection[Any]


class Server:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster

    @contextlib.contextmanager
    def site(self) -> Iterator[Site]:
        """The ledger is in a database of its own, which is dropped afterwards."""
        name, cluster = f"ledger_{uuid.uuid4().hex}", self._cluster
        (folder := cluster.folder.with_name(name)).mkdir()
        keys.create(key_path := folder / "keys.json")
        owners, path = cluster.url(database=name), "public,trial,pg_catalog"
        self._execute(f"CREATE DATABASE {name}")
        try:
            schema.migrate(_pinned(owners, "pg_catalog"), RUNTIME_ROLE, create_role=True)
            with psycopg.connect(_pinned(owners, path), autocommit=True) as owner:
                owner.execute(files(__package__).joinpath("clock.sql").read_bytes())
                yield Site(_pinned(cluster.url(RUNTIME_ROLE, name), path), key_path, owner)
        finally:
            self._execute(f"DROP DATABASE {name} WITH (FORCE)")

    def _execute(self, statement: str) -> None:
        with psycopg.connect(_pinned(self._cluster.url(), "pg_catalog"), autocommit=True) as server:
            server.execute(statement.encode())


@contextlib.contextmanager
def temporary() -> Iterator[Server]:
    with (
        tempfile.TemporaryDirectory(prefix="onceward-trials-") as folder,
        Cluster(Path(folder, "postgres"), _SETTINGS) as cluster,
    ):
        yield Server(cluster)


def _pinned(url: str, search_path: str) -> str:
    """Without an empty `hostaddr`, a PGHOSTADDR of the user's would lead to their own server."""
    return f"{url}&hostaddr=&options={quote(f'-c search_path={search_path}')}"
