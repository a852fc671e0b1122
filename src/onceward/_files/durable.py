"""Writes a file so that a crash or a second writer leaves it whole."""

import errno
import fcntl
import os
import secrets
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any


@contextmanager
def writing(
    path: Path, *, private: bool = False, replace: bool = True, prefix: str = ".onceward-draft-"
) -> Iterator[IO[bytes]]:
    """Gives a draft beside `path`, which takes that name, durably, only if the block ends well.

    It takes the mode of a file that it replaces, and a private one also the owner.
    """
    draft, mode = path.with_name(prefix + secrets.token_hex(8)), 0o600 if private else 0o666
    with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
        try:
            with suppress(FileNotFoundError):
                old = path.stat()
                if private and (old.st_uid != os.geteuid() or old.st_uid == 0):
                    os.fchown(file.fileno(), old.st_uid, old.st_gid)
                os.fchmod(file.fileno(), stat.S_IMODE(old.st_mode))
            yield file
            flush(file)
            (os.replace if replace else os.link)(draft, path)  # a link never overwrites
        finally:
            draft.unlink(missing_ok=True)
    sync(path.parent)


def flush(file: IO[Any]) -> None:
    file.flush()
    fsync(file.fileno())


def fsync(descriptor: int) -> None:
    """On macOS, `os.fsync` alone leaves the data in the drive's cache."""
    if (full := getattr(fcntl, "F_FULLFSYNC", None)) is not None:
        try:
            fcntl.fcntl(descriptor, full)
            return
        except OSError as error:
            # Some file systems, such as those of a network, have nothing better than `os.fsync`.
            if error.errno not in (errno.ENOTSUP, errno.EINVAL, errno.ENOTTY):
                raise
    os.fsync(descriptor)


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
    """Makes the names in a folder durable."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fsync(descriptor)
    finally:
        os.close(descriptor)
