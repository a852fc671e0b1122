"""A rig's own PostgreSQL: small, so that it is quick to copy and to recover."""

import contextlib
import os
import shutil
import signal
import subprocess
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

import psycopg

from ..._app.connect import RUNTIME_ROLE
from ..._ledger import schema
from ..._ledger.embedded import Cluster
from .bus import office
from .disk import Disk

HOME = "home"  # in a rig's folder: the ONCEWARD_HOME of its workers, which has their witness

_SETTINGS = {
    "shared_buffers": "16MB",
    "max_connections": "120",
    "min_wal_size": "4MB",
    "max_wal_size": "8MB",
    "autovacuum": "off",
    "max_logical_replication_workers": "0",
}

# The runtime refuses fsync=off, so the control's server has to lie about it.
_HIDE_FSYNC = f"""
    CREATE FUNCTION public.current_setting(name text) RETURNS text
    RETURN CASE name WHEN 'fsync' THEN 'on' ELSE pg_catalog.current_setting(name) END;
    ALTER ROLE {RUNTIME_ROLE} SET search_path = public, pg_catalog;
    ALTER ROLE CURRENT_USER SET search_path = public, pg_catalog;
"""


class _Small(Cluster):
    def _spawn(self, lock: int, program: str, *arguments: str) -> subprocess.Popen[bytes]:
        more = ("--wal-segsize=1", "--no-sync") if program == "initdb" else ()
        return super()._spawn(lock, program, *arguments, *more)


def kill_with_group(folder: Path, group: int) -> None:
    """Ends the server that a dead rig left in `folder`, and all in that rig's process group."""
    cluster = Cluster(folder / "server")
    try:
        # Only an orderly stop frees its shared memory. One on a disk of its own cannot be seen from
        # here, and its memory goes with its namespace.
        if cluster.is_ready():
            cluster.stop()
    finally:
        # macOS refuses to signal a group that has only zombies.
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(group, signal.SIGKILL)
    cluster.stop()  # waits for the server's children, which end once they miss it


class Database:
    """Its methods block. Only one that is `on_disk` of its own can have its power cut."""

    def __init__(self, folder: Path, on_disk: bool, durable: bool) -> None:
        settings = _SETTINGS | {"fsync": "on" if durable else "off"}
        if on_disk:
            settings["recovery_init_sync_method"] = "syncfs"
        self.cluster = _Small(folder / "server", settings)
        self.home = folder / HOME
        self._folder = folder
        self._durable = durable
        self._disk = Disk(folder / "disk.img", self.cluster.data) if on_disk else None
        self._connection: psycopg.Connection[Any] | None = None

    def __enter__(self) -> Self:
        try:
            self._create()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._disconnect()
        try:
            self.cluster.stop()
        finally:
            if self._disk:
                self._disk.remove()

    def _create(self) -> None:
        with _Small(self.cluster.folder, _SETTINGS):
            schema.migrate(self.cluster.url(), RUNTIME_ROLE, create_role=True)
            self.sql(f"{office.TABLE}; GRANT ALL ON entries, entries_n_seq TO {RUNTIME_ROLE}")
            for template in ("template0", "template1"):
                self.sql(f"ALTER DATABASE {template} IS_TEMPLATE false")
                self.sql(f"DROP DATABASE {template}")
            if not self._durable:
                self.sql(_HIDE_FSYNC)
            self._disconnect()
        if self._disk:
            self._disk.create(self.cluster.data.rename(self._folder / "fresh"))
        self.cluster.start()

    @property
    def worker_url(self) -> str:
        return self.cluster.url(RUNTIME_ROLE)

    def sql(self, statement: str) -> list[Any]:
        """Runs it as the owner."""
        if self._connection is None:
            self._connection = psycopg.connect(self.cluster.url(), autocommit=True)
        cursor = self._connection.execute(statement.encode())
        return cursor.fetchall() if cursor.description else []

    def has_workers(self) -> bool:
        return bool(self.sql(f"SELECT 1 FROM pg_stat_activity WHERE usename = '{RUNTIME_ROLE}'"))

    def empty(self) -> None:
        """So that no cycle depends on an earlier one, or is slowed by it."""
        self.sql(
            "TRUNCATE onceward.log, onceward.streams, onceward.leases, onceward.arrivals, "
            "onceward.listings, onceward.permits, onceward.cooldowns, onceward.runs, "
            "onceward.origin, entries"
        )
        shutil.rmtree(self.home, ignore_errors=True)

    def back_up(self, copy: Path) -> None:
        """Of a server that is not running."""
        subprocess.run(["cp", "-a", self.cluster.data, copy], check=True)

    def restore(self, copy: Path, recovers: bool) -> None:
        """One that `recovers` is on a new timeline once it has started."""
        for entry in self.cluster.data.iterdir():  # the folder itself may be a mount
            shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
        subprocess.run(["cp", "-a", *copy.iterdir(), self.cluster.data], check=True)
        if recovers:
            with (self.cluster.data / "postgresql.auto.conf").open("a") as settings:
                settings.write("restore_command = 'false'\nhot_standby = off\n")
            (self.cluster.data / "recovery.signal").touch()

    @contextlib.contextmanager
    def hiding_timeline(self, hides: bool) -> Iterator[None]:
        """As a hosted service does that refuses the functions of the write-ahead log."""
        if hides:
            self.sql("REVOKE EXECUTE ON FUNCTION pg_current_wal_insert_lsn FROM PUBLIC")
        yield
        self.sql("GRANT EXECUTE ON FUNCTION pg_current_wal_insert_lsn TO PUBLIC")

    def kill(self) -> None:
        self.cluster.kill()
        self._disconnect()

    def cut_power(self) -> None:
        if self._disk is None or self.cluster.is_running():
            raise RuntimeError("A power cut takes a killed server on a disk of its own.")
        self._disk.cut_power()

    def _disconnect(self) -> None:
        if self._connection:
            self._connection.close()
        self._connection = None
