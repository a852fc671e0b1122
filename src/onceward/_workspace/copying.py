"""Copies a folder, and takes the copy's first snapshot from the same reading."""

import os
import stat
import time
from pathlib import Path

from .objects import LARGE, LINK, Entry, Hasher, clone
from .scan import Known, Scanner, moved, names_in, open_folder, read_file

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


class _Copier:
    def __init__(self, source: Scanner, target: Scanner, writer: Hasher) -> None:
        self._source, self._target, self._writer = source, target, writer

    def folder(self, old_path: str, new_path: str, depth: int) -> tuple[Known, Known]:
        old, new, now = Known(), Known(), time.time_ns()
        source = open_folder(old_path, None)
        try:
            for name in names_in(source, old_path, depth):
                there, here = f"{old_path}/{name}", f"{new_path}/{name}"
                try:
                    status = os.lstat(name, dir_fd=source)
                    if stat.S_ISDIR(status.st_mode):
                        os.mkdir(here, 0o700)
                        old.folders[name], new.folders[name] = self.folder(there, here, depth + 1)
                        old.entries[name] = Entry(status.st_mode, new.folders[name].id)
                        os.chmod(here, stat.S_IMODE(status.st_mode))
                        os.utime(here, ns=(status.st_atime_ns, status.st_mtime_ns))
                    elif entry := self._leaf(there, here, status, new, name):
                        old.entries[name] = entry
                        old.note(name, status, now)
                except FileNotFoundError as error:
                    if error.filename not in (name, there):
                        raise
        finally:
            os.close(source)
        new.entries = old.entries
        old.id = new.id = self._writer.tree(old.entries)
        return old, new

    def _leaf(
        self, there: str, here: str, status: os.stat_result, new: Known, name: str
    ) -> Entry | None:
        mode, times = status.st_mode, (status.st_atime_ns, status.st_mtime_ns)
        if stat.S_ISLNK(mode):
            target = moved(os.readlink(there), self._source.root, self._source.original)
            os.symlink(moved(target, self._target.original, self._target.root), here)
            return Entry(LINK, self._writer.blob(os.fsencode(target)))
        if not stat.S_ISREG(mode):
            return None
        if status.st_size > LARGE:
            clone(there, here)
            id, descriptor = self._writer.large(here), os.open(here, os.O_WRONLY)
            data = b""
        else:
            id = self._writer.blob(data := read_file(there, None, status.st_size))
            descriptor = os.open(here, _NEW, 0o600)
        try:
            while data:
                data = data[os.write(descriptor, data) :]
            os.fchmod(descriptor, mode & 0o7777)
            os.utime(descriptor, ns=times)
            made = os.fstat(descriptor)
        finally:
            os.close(descriptor)
        new.inodes[name] = (made.st_ctime_ns, made.st_ino)
        return Entry(mode, id)
