"""The keeper: a detached process that runs the server for as long as anybody holds a share.

It is a process of its own because the last user may be killed, and so cannot be relied on to stop
the server. Three locks in the cluster's folder are the whole protocol:

- `shares.lock` is held, shared, by every user.
- `keeper.lock` is held by the keeper, so there is at most one.
- `turn.lock` is held to take a share, to look at the other two, and while the server is stopped.
  So nobody joins a server that is about to go, or mistakes another's look for a share.

If the keeper is killed, the server goes on until a new user brings a new keeper, or the last one
closes its app.
"""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from onceward._core.errors import Error, Misconfigured
from onceward._ledger.embedded import account, locks
from onceward._ledger.embedded.cluster import Cluster

SHARES = "shares.lock"
KEEPER = "keeper.lock"
TURN = "turn.lock"

_WATCH = 0.1
_RETRY = 1.0

# An empty stand-in for the top package keeps the whole runtime from being imported.
_PROGRAM = """\
import sys, types
folder, lock, package, *sys.path = sys.argv[1:]
sys.modules["onceward"] = types.ModuleType("onceward")
sys.modules["onceward"].__path__ = [package]
from onceward._ledger.embedded.keeper import main
main(folder, int(lock))
"""


def launch(cluster: Cluster, lock: int) -> None:
    """Hand the keeper's lock to a new keeper, and wait until it has started the server."""
    package = str(Path(__file__).absolute().parents[2])
    search_path = [os.path.abspath(entry) for entry in sys.path]
    arguments = [str(cluster.folder), str(lock), package, *search_path]
    try:
        with cluster.log.open("ab") as log:
            process = subprocess.Popen(
                [sys.executable, "-I", "-c", _PROGRAM, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=log,
                cwd="/",
                env=account.environment(),
                pass_fds=[lock],
                start_new_session=True,  # Out of reach of a terminal's Ctrl-C and hang-up.
            )
    finally:
        os.close(lock)
    with process:
        report = process.stdout.readline() if process.stdout else b""
    if report != b"\n":
        raise Misconfigured(
            report.decode("unicode_escape").strip()
            or f"The embedded database could not be started. Mend what {cluster.log} reports."
        )


def main(folder: str, lock: int) -> None:
    if os.fork():  # Leave the user's process tree, so that it has no child to wait for.
        os._exit(0)
    # A signal that ends the users too must leave somebody to stop the server.
    for ignored in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
        signal.signal(ignored, lambda *_: None)
    cluster = Cluster(Path(folder))
    try:
        cluster.start()
    except (Error, OSError) as error:
        cluster.stop()
        locks.release(lock)
        _report(str(error))
        return
    _report("")
    with suppress(FileNotFoundError):
        while os.fstat(lock).st_nlink:
            with locks.exclusive(cluster.folder / TURN):
                if not locks.is_held(cluster.folder / SHARES):
                    cluster.stop()
                    locks.release(lock)
                    return
            _revive(cluster)
            time.sleep(_WATCH)
    cluster.stop()  # The folder was removed.


def _report(fault: str) -> None:
    with suppress(BrokenPipeError):  # The user who launched us may be dead.
        os.write(sys.stdout.fileno(), fault.encode("unicode_escape") + b"\n")


def _revive(cluster: Cluster) -> None:
    # Never with a new, empty database: its users would forget what they have already done.
    if cluster.is_running() or not cluster.data.exists():
        return
    try:
        cluster.start()
    except (Error, OSError):  # The server's log has the cause, which may pass: a full disk, say.
        time.sleep(_RETRY)
