"""Takes snapshots of a folder. It reads only the files whose inodes have changed since the last."""

import os
import re
import stat
import time
from pathlib import Path

from .._core.errors import Invalid
from .objects import LARGE, LINK, Entry, Hasher, Store

DEEPEST = 150

# Those of a commit that is under way, and the lock of a git that is.
_PASSING = re.compile(r"\.onceward-[0-9a-f]{12}-\d+\.(new|old)|index\.lock")
_ITSELF = "."
_FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_FILE = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
_TICK, _COARSE_TICK = 20_000_000, 2_100_000_000  # within which two changes can get one time


class Known:
    """What a folder held when it was last read."""

    __slots__ = ("entries", "folders", "id", "inodes")

    def __init__(self) -> None:
        self.id = b""
        self.entries: dict[str, Entry] = {}
        self.inodes: dict[str, tuple[int, int]] = {}  # with the last change of each, and its own
        self.folders: dict[str, Known] = {}

    def note(self, name: str, status: os.stat_result, now: int) -> None:
        """A file that was changed just now may change again, with nothing to show for it."""
        changed = status.st_ctime_ns
        if changed < now - (_TICK if changed % 10_000_000 else _COARSE_TICK):
            self.inodes[name] = (changed, status.st_ino)


def moved(target: str, old: Path, new: Path) -> str:
    """A link's target, if all that is in `old` is in `new` instead."""
    return f"{new}{target[len(str(old)) :]}" if f"{target}/".startswith(f"{old}/") else target


def read_file(name: str, parent: int | None, size: int) -> bytes:
    descriptor = os.open(name, _FILE, dir_fd=parent)
    try:
        data = os.read(descriptor, size + 1)
        while len(data) != size and (more := os.read(descriptor, LARGE)):
            data += more
        return data
    finally:
        os.close(descriptor)


def names_in(folder: int, path: str, depth: int) -> list[str]:
    if depth > DEEPEST:
        raise Invalid(f"A workspace takes folders down to {DEEPEST} levels, and not {path}.")
    names = os.listdir(folder)
    return [n for n in names if n[0] not in ".i" or not _PASSING.fullmatch(n)]


def open_folder(name: str, parent: int | None) -> int:
    return os.open(name, _FOLDER, dir_fd=parent)


class Scanner:
    """Sockets, pipes and devices are passed over. `original` is the folder that this one copies."""

    def __init__(self, root: Path, original: Path | None = None) -> None:
        self.root, self.original = root, original or root
        self.known = Known()

    def snapshot_in(self, store: Store) -> bytes:
        with store.writing() as writer:
            known = self._folder(writer, str(self.root), None, str(self.root), self.known, 0)
        self.known = known  # only now that the store has it all
        return known.id

    def forget(self) -> None:
        self.known = Known()

    def entry(self, path: Path) -> Entry | None:
        """What is at one path now."""
        try:
            status = os.lstat(path)
        except (FileNotFoundError, NotADirectoryError):
            return None
        if stat.S_ISDIR(status.st_mode):
            inner = self._folder(Hasher(), str(path), None, str(path), Known(), 0)
            return Entry(status.st_mode, inner.id)
        special = Entry(status.st_mode, b"")
        return self._leaf(Hasher(), str(path), None, str(path), status) or special

    def _folder(
        self, writer: Hasher, name: str, parent: int | None, path: str, old: Known, depth: int
    ) -> Known:
        new, now, folder = Known(), time.time_ns(), open_folder(name, parent)
        entries, inodes, was, had = new.entries, new.inodes, old.inodes.get, old.entries
        try:
            new.note(_ITSELF, os.fstat(folder), now)
            has_same_names = _ITSELF in inodes and inodes[_ITSELF] == was(_ITSELF)
            for name in had if has_same_names else names_in(folder, path, depth):
                try:
                    status = os.lstat(name, dir_fd=folder)
                    if (inode := was(name)) == (status.st_ctime_ns, status.st_ino):
                        entries[name], inodes[name] = had[name], inode
                    elif stat.S_ISDIR(status.st_mode):
                        known = old.folders.get(name) or Known()
                        inner = self._folder(
                            writer, name, folder, f"{path}/{name}", known, depth + 1
                        )
                        entries[name], new.folders[name] = Entry(status.st_mode, inner.id), inner
                    elif entry := self._leaf(writer, name, folder, f"{path}/{name}", status):
                        entries[name] = entry
                        new.note(name, status, now)
                except OSError as error:
                    if not is_gone(error, path, name):
                        raise
        finally:
            os.close(folder)
        new.id = old.id if old.id and entries == had else writer.tree(entries)
        return new

    def _leaf(
        self, writer: Hasher, name: str, parent: int | None, path: str, status: os.stat_result
    ) -> Entry | None:
        if stat.S_ISLNK(status.st_mode):
            target = moved(os.readlink(name, dir_fd=parent), self.root, self.original)
            return Entry(LINK, writer.blob(os.fsencode(target)))
        if not stat.S_ISREG(status.st_mode):
            return None
        if status.st_size > LARGE:
            return Entry(status.st_mode, writer.large(path))
        return Entry(status.st_mode, writer.blob(read_file(name, parent, status.st_size)))


def is_gone(error: OSError, path: str, name: str) -> bool:
    """Whether that very file has gone since it was listed. It gives the error its whole path."""
    if error.filename == name:
        error.filename = f"{path}/{name}"
    return isinstance(error, FileNotFoundError) and error.filename == f"{path}/{name}"
