"""A process's share in the embedded database. The keeper's module describes the locks."""

import os
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import Self

from onceward._ledger.embedded import folders, keeper, locks
from onceward._ledger.embedded.cluster import PATIENCE, POLL, SUPERUSER, Cluster


class Share:
    """Keeps the server running until it is released or its process ends.

    A forked child inherits the share, and has to release it or end as well.
    """

    def __init__(self, cluster: Cluster, descriptor: int) -> None:
        self._cluster = cluster
        self._descriptor = descriptor
        self._released = threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()

    def url(self, user: str = SUPERUSER, database: str = "postgres") -> str:
        return self._cluster.url(user, database)

    def release(self) -> None:
        """If this was the last share, the server has stopped on return. Safe to repeat."""
        if not self._released.acquire(blocking=False):
            return
        os.close(self._descriptor)
        with suppress(FileNotFoundError):  # The keeper notices a removed folder by itself.
            while not self._settled():
                time.sleep(POLL)

    def _settled(self) -> bool:
        folder = self._cluster.folder
        with locks.exclusive(folder / keeper.TURN):
            if locks.is_held(folder / keeper.SHARES):
                return True
            if locks.is_held(folder / keeper.KEEPER):
                return False
            self._cluster.stop()  # Nothing to do, unless the keeper was killed.
            return True


def _cluster(home: Path) -> Cluster:
    return Cluster(home / "postgres")


def exists(home: Path) -> bool:
    return _cluster(home).data.exists()


def acquire(home: Path) -> Share:
    """Join the embedded database under `home`, and return once it accepts connections."""
    cluster = _cluster(home)
    folders.make_private(cluster.folder)
    with locks.exclusive(cluster.folder / keeper.TURN):
        descriptor = locks.share(cluster.folder / keeper.SHARES)
    try:
        _await_server(cluster)
    except BaseException:
        os.close(descriptor)
        raise
    return Share(cluster, descriptor)


def _await_server(cluster: Cluster) -> None:
    deadline = time.monotonic() + PATIENCE
    while time.monotonic() < deadline:
        folders.link(cluster.folder)  # This process may have a /tmp of its own.
        with locks.exclusive(cluster.folder / keeper.TURN):
            vacancy = locks.claim(cluster.folder / keeper.KEEPER)
        if vacancy is not None:
            keeper.launch(cluster, vacancy)
        if cluster.is_ready():
            return
        time.sleep(POLL)
    raise cluster.not_ready()
