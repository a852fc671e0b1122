"""File locks, which tell who is alive: the kernel frees one however its holders end.

A lock belongs to an open file, so it is inherited by child processes that are given the
descriptor, and lasts until the last of them has closed it.
"""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def share(path: Path) -> int:
    return _lock(path, fcntl.LOCK_SH)


def claim(path: Path) -> int | None:
    """A descriptor that holds the lock alone, or None if somebody has it."""
    try:
        return _lock(path, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return None


def is_held(path: Path) -> bool:
    try:
        descriptor = claim(path)
    except FileNotFoundError:
        return False
    if descriptor is not None:
        release(descriptor)
    return descriptor is None


@contextmanager
def exclusive(path: Path) -> Iterator[None]:
    descriptor = _lock(path, fcntl.LOCK_EX)
    try:
        yield
    finally:
        release(descriptor)


def release(descriptor: int) -> None:
    """Free the lock for every holder: another thread may have forked while it was open."""
    fcntl.flock(descriptor, fcntl.LOCK_UN)
    os.close(descriptor)


def _lock(path: Path, operation: int) -> int:
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(descriptor, operation)
    except BaseException:
        os.close(descriptor)
        raise
    return descriptor
