"""Copies a folder, and takes the copy's first snapshot from the same reading."""

import os
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager
from os import stat_result
from pathlib import Path
from typing import NamedTuple

from .objects import LARGE, LINK, Entry, Hasher, clone
from .scan import Known, Scanner, is_gone, moved, names_in, open_folder, read_file

_NEW = os.O_WRONLY | os.O_CREAT | os.O_EXCL


def copy(source: Scanner, target: Scanner, writer: Hasher) -> bytes:
    """Both scanners know the files afterwards. Times are kept, so that `make` rebuilds nothing."""
    target.root.mkdir(mode=0o700, parents=True)
    copier = _Copier(source, target, writer)
    source.known, target.known = copier.folder(str(source.root), str(target.root), 0)
    _await_tick(target.root)
    target.root.chmod(stat.S_IMODE(source.root.stat().st_mode) | 0o700)
    return target.known.id


def _await_tick(folder: Path) -> None:
    """Until a change to a file that was just made would show in its inode's time."""
    os.utime(folder)
    made = folder.stat().st_ctime_ns
    while folder.stat().st_ctime_ns == made:
        time.sleep(0.001)
        os.utime(folder)


class _Side(NamedTuple):
    """A folder that is being read, or written."""

    path: str
    descriptor: int
    known: Known


class _Copier:
    def __init__(self, source: Scanner, target: Scanner, writer: Hasher) -> None:
        self._source, self._target, self._writer = source, target, writer

    def folder(self, old_path: str, new_path: str, depth: int) -> tuple[Known, Known]:
        now = time.time_ns()
        with _opened(old_path) as old, _opened(new_path) as new:
            for name in names_in(old.descriptor, old_path, depth):
                try:
                    status = os.lstat(name, dir_fd=old.descriptor)
                    if stat.S_ISDIR(status.st_mode):
                        old.known.entries[name] = self._inner(old, new, name, status, depth)
                    elif entry := self._leaf(old, new, name, status):
                        old.known.entries[name] = entry
                        old.known.note(name, status, now)
                except OSError as error:
                    if not is_gone(error, old_path, name):
                        raise
        new.known.entries = old.known.entries
        old.known.id = new.known.id = self._writer.tree(old.known.entries)
        return old.known, new.known

    def _inner(self, old: _Side, new: _Side, name: str, status: stat_result, depth: int) -> Entry:
        os.mkdir(here := f"{new.path}/{name}", 0o700)
        known = self.folder(f"{old.path}/{name}", here, depth + 1)
        old.known.folders[name], new.known.folders[name] = known
        os.chmod(here, stat.S_IMODE(status.st_mode))
        os.utime(here, ns=(status.st_atime_ns, status.st_mtime_ns))
        return Entry(status.st_mode, known[0].id)

    def _leaf(self, old: _Side, new: _Side, name: str, status: stat_result) -> Entry | None:
        mode = status.st_mode
        if stat.S_ISLNK(mode):
            target = os.readlink(name, dir_fd=old.descriptor)
            target = moved(target, self._source.root, self._source.original)
            os.symlink(
                moved(target, self._target.original, self._target.root), f"{new.path}/{name}"
            )
            return Entry(LINK, self._writer.blob(os.fsencode(target)))
        if not stat.S_ISREG(mode):
            return None
        if status.st_size > LARGE:
            clone(f"{old.path}/{name}", here := f"{new.path}/{name}")
            id, data, descriptor = self._writer.large(here), b"", os.open(here, os.O_WRONLY)
        else:
            id = self._writer.blob(data := read_file(name, old.descriptor, status.st_size))
            descriptor = os.open(name, _NEW, 0o600, dir_fd=new.descriptor)
        try:
            while data:
                data = data[os.write(descriptor, data) :]
            os.fchmod(descriptor, mode & 0o7777)
            os.utime(descriptor, ns=(status.st_atime_ns, status.st_mtime_ns))
            made = os.fstat(descriptor)
        finally:
            os.close(descriptor)
        new.known.inodes[name] = (made.st_ctime_ns, made.st_ino)
        return Entry(mode, id)


@contextmanager
def _opened(path: str) -> Iterator[_Side]:
    descriptor = open_folder(path, None)
    try:
        yield _Side(path, descriptor, Known())
    finally:
        os.close(descriptor)
