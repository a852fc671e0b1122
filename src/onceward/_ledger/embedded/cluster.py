"""One PostgreSQL server in one folder.

Every process of the server inherits a lock on `server.lock`. So whoever gets that lock knows that
none is left, which a pid file cannot tell after a kill or a reboot.
"""

import os
import shutil
import signal
import socket
import struct
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Self
from urllib.parse import quote

import psutil

from onceward._core.errors import Misconfigured, Unavailable
from onceward._ledger.embedded import account, binaries, folders, locks

from ..._files import durable

SUPERUSER = "onceward_owner"
PATIENCE = 120.0
POLL = 0.01

_LOG_LIMIT = 8 << 20
_DEFAULTS = {
    "listen_addresses": "",
    "port": "5432",
    # Relative to the data folder, so that the server's side of the path is always short.
    "unix_socket_directories": "../socket",
    "unix_socket_permissions": "0700",
    "fsync": "on",
    "synchronous_commit": "on",
    "full_page_writes": "on",
    # Segments in /dev/shm would outlive a kill, and be open to other processes of `nobody`.
    "dynamic_shared_memory_type": "mmap",
    "min_dynamic_shared_memory": "16MB",
}
# Any other method leaves a commit in the drive's cache.
_MACOS = {"wal_sync_method": "fsync_writethrough"}


class Cluster:
    """A private, durable server. `settings` are PostgreSQL's own, and apply at each start."""

    def __init__(self, folder: Path, settings: Mapping[str, str] = {}) -> None:
        self.folder = Path(os.path.realpath(folder))
        self.data = self.folder / "data"
        self.log = self.folder / "server.log"
        self._settings = {**_DEFAULTS, **(_MACOS if sys.platform == "darwin" else {}), **settings}
        self._short = folders.short_name(self.folder)
        self._lock = self.folder / "server.lock"
        self._child: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()

    @cached_property
    def bindir(self) -> Path:
        return binaries.find(self.data)

    @property
    def socket_path(self) -> Path:
        return self._short / "socket" / f".s.PGSQL.{self._settings['port']}"

    def url(self, user: str = SUPERUSER, database: str = "postgres") -> str:
        return (
            f"postgresql://{quote(user, safe='')}@/{quote(database, safe='')}"
            f"?host={quote(str(self.socket_path.parent))}&port={self._settings['port']}"
        )

    def start(self) -> None:
        """Return once the server accepts connections. One that already runs is left as it is."""
        folders.make_private(self.folder)
        folders.link(self.folder)
        deadline = time.monotonic() + PATIENCE
        launched = None
        while not self.is_ready():
            if launched is None:
                launched = self._launch()
            elif launched.poll() is not None:
                raise self._failure("stopped while starting")
            if time.monotonic() > deadline:
                raise self.not_ready()
            time.sleep(POLL)

    def stop(self) -> None:
        """Shut down in order, ending open connections. Returns when every process is gone."""
        if postmaster := self._postmaster():
            with suppress(psutil.NoSuchProcess):
                postmaster.send_signal(signal.SIGINT)
        if not _wait(lambda: not self.is_running(), PATIENCE / 4):
            self.kill()
        self._reap()
        folders.unlink(self.folder)

    def kill(self) -> None:
        """SIGKILL every process of the server. Returns when all are gone."""
        if postmaster := self._postmaster():
            with suppress(psutil.NoSuchProcess):
                # Its children are in sessions of their own. Frozen, it cannot add to them.
                postmaster.suspend()
                _wait(lambda: postmaster.status() in ("stopped", "zombie"), 5)
                for process in [*postmaster.children(recursive=True), postmaster]:
                    with suppress(psutil.NoSuchProcess):
                        process.kill()
        if not _wait(lambda: not self.is_running(), PATIENCE):
            raise Unavailable(
                f"Processes of the PostgreSQL in {self.folder} are still running. "
                f"End those that have {self._lock} open."
            )
        self._reap()

    def is_running(self) -> bool:
        """Whether any process of the server is alive."""
        return (self._child is not None and self._child.poll() is None) or locks.is_held(self._lock)

    def is_ready(self) -> bool:
        # The file comes first because the server logs every connection that it turns away.
        return self._pid_file()[7:8] in (["ready"], ["standby"]) and _answers(self.socket_path)

    def not_ready(self) -> Unavailable:
        return Unavailable(
            f"The PostgreSQL in {self.folder} did not accept connections within {PATIENCE:.0f} "
            f"seconds. Try again, or mend what {self.log} reports:\n{self._log_tail()}"
        )

    @cached_property
    def _account(self) -> account.Account:
        return account.choose(self.folder)

    def _launch(self) -> subprocess.Popen[bytes] | None:
        """None while processes of an earlier server, or of an earlier initdb, are left."""
        lock = locks.claim(self._lock)
        if lock is None:
            return None
        try:
            self._reap()
            if self.log.exists() and self.log.stat().st_size > _LOG_LIMIT:
                self.log.replace(self.log.with_suffix(".log.old"))
            if not self.data.exists():
                self._initialise(lock)
            self._account.make_folder(self.folder / "socket")
            # PostgreSQL would believe these if their pid were now a zombie's or a stranger's.
            (self.data / "postmaster.pid").unlink(missing_ok=True)
            Path(f"{self.socket_path}.lock").unlink(missing_ok=True)
            options = [f"--{name}={value}" for name, value in self._settings.items()]
            self._child = self._spawn(lock, "postgres", "-D", str(self._short / "data"), *options)
            return self._child
        finally:
            os.close(lock)

    def _initialise(self, lock: int) -> None:
        """The data folder gets its name only once it is complete and on disk."""
        draft = self.folder / "data.new"
        if draft.exists():
            shutil.rmtree(draft)
        self._account.make_folder(draft)
        initdb = self._spawn(
            lock,
            "initdb",
            f"--pgdata={self._short / draft.name}",
            f"--username={SUPERUSER}",
            "--encoding=UTF8",
            "--locale=C",
            "--auth-local=trust",
            # Every local user can reach a TCP port, should the settings open one.
            "--auth-host=scram-sha-256",
            "--no-instructions",
        )
        if initdb.wait() != 0:
            raise self._failure("could not be created")
        draft.rename(self.data)
        durable.sync(self.folder)
        durable.sync(self.folder.parent)

    def _spawn(self, lock: int, program: str, *arguments: str) -> subprocess.Popen[bytes]:
        command = [*self._account.prefix, str(self.bindir / program), *arguments]
        # PG* variables describe the user's other servers.
        inherited = {k: v for k, v in account.environment().items() if not k.startswith("PG")}
        with self.log.open("ab") as log:
            return subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd="/",
                env={**inherited, "LC_ALL": "C", "TZ": "UTC"},
                pass_fds=[lock],
            )

    def _postmaster(self) -> psutil.Process | None:
        with suppress(IndexError, ValueError, psutil.Error):
            if self._child is not None and self._child.poll() is None:
                return psutil.Process(self._child.pid)
            process = psutil.Process(int(self._pid_file()[0]))
            # The pid of a server that is gone may have passed to a stranger.
            if self.is_running() and str(self._short / "data") in process.cmdline():
                return process
        return None

    def _reap(self) -> None:
        if self._child is not None:
            self._child.wait()
            self._child = None

    def _pid_file(self) -> list[str]:
        try:
            text = (self.data / "postmaster.pid").read_text(errors="replace")
        except FileNotFoundError:
            return []
        return [line.strip() for line in text.splitlines()]

    def _failure(self, what: str) -> Misconfigured:
        return Misconfigured(
            f"The PostgreSQL in {self.folder} {what}. Mend what {self.log} reports, or set "
            f"ONCEWARD_DATABASE_URL to a server of your own:\n{self._log_tail()}"
        )

    def _log_tail(self) -> str:
        with suppress(OSError):
            return "\n".join(self.log.read_text(errors="replace").splitlines()[-8:])
        return ""


def _answers(socket_path: Path) -> bool:
    """What pg_isready asks: any reply to a greeting counts, but "cannot connect now"."""
    greeting = f"user\0{SUPERUSER}\0database\0postgres\0\0".encode()
    with suppress(OSError), socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(5)
        connection.connect(str(socket_path))
        connection.sendall(struct.pack("!ihh", 8 + len(greeting), 3, 0) + greeting)
        connection.shutdown(socket.SHUT_WR)
        reply = b"".join(iter(lambda: connection.recv(4096), b""))
        return bool(reply) and b"\0C57P03\0" not in reply
    return False


def _wait(condition: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(POLL)
    return True
