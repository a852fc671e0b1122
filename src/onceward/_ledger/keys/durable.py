"""Writes a private file so that a crash or a second writer leaves it whole."""

import fcntl
import os
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def draft(path: Path, text: str, like: os.stat_result | None = None) -> Iterator[Path]:
    """A complete, durable, private copy beside `path`, with the owner and mode of `like`."""
    descriptor, name = tempfile.mkstemp(dir=path.parent, prefix=".onceward-key-")
    try:
        with open(descriptor, "w", encoding="ascii") as file:
            if like and like.st_uid != os.geteuid():
                os.fchown(descriptor, like.st_uid, like.st_gid)
            os.fchmod(descriptor, stat.S_IMODE(like.st_mode) if like else 0o600)
            file.write(text)
            file.flush()
            os.fsync(descriptor)
        yield Path(name)
    finally:
        Path(name).unlink(missing_ok=True)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Writers lock the folder, because the file itself is replaced under them."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # A forked child may have a copy of the descriptor.
        os.close(descriptor)


def sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
