"""Snapshots, as objects in a git store.

A tree has git's format, but also holds what git leaves out: whole modes, empty folders and `.git`.
"""

import fcntl
import functools
import hashlib
import os
import re
import secrets
import shutil
import stat
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import pygit2
from pygit2.enums import ObjectType

from .._files import durable
from . import pack
from .pack import Pack

LARGE = 4 << 20  # a file above this is kept whole, where it can be a reflink
MOST_LOOSE = 16  # objects of one snapshot, beyond which they go into a pack

_BLOB, _TREE = int(ObjectType.BLOB), int(ObjectType.TREE)
_FICLONE = 0x40049409
_IN_TREE = re.compile(rb"([0-7]+) ([^\0]+)\0(.{20})", re.DOTALL)


class Entry(NamedTuple):
    mode: int  # as `stat` has it
    id: bytes

    @property
    def is_folder(self) -> bool:
        return stat.S_ISDIR(self.mode)

    @property
    def is_file(self) -> bool:
        return stat.S_ISREG(self.mode)


LINK = stat.S_IFLNK | 0o777
Tree = Mapping[str, Entry]


def clone(source: Path | str, target: Path | str) -> None:
    """Copies a file's contents to a new private file: as a reflink, where there are any."""
    with open(source, "rb") as old, open(target, "xb", opener=private) as new:
        if sys.platform == "linux":
            with suppress(OSError):
                fcntl.ioctl(new, _FICLONE, old.fileno())
                return
    shutil.copyfile(source, target)


def private(name: str, flags: int) -> int:
    return os.open(name, flags, 0o600)


class Hasher:
    """Gives the ids that a store would, and keeps nothing."""

    def blob(self, data: bytes) -> bytes:
        id = hashlib.sha1(b"blob %d\0%b" % (len(data), data)).digest()
        self._keep(id, _BLOB, data)
        return id

    def tree(self, entries: Tree) -> bytes:
        listed = sorted(entries.items())
        data = b"".join([b"%o %b\0%b" % (e[0], os.fsencode(name), e[1]) for name, e in listed])
        id = hashlib.sha1(b"tree %d\0%b" % (len(data), data)).digest()
        self._keep(id, _TREE, data)
        return id

    def large(self, path: Path | str) -> bytes:
        with open(path, "rb") as file:
            head = b"blob %d\0" % os.fstat(file.fileno()).st_size
            return hashlib.file_digest(file, lambda: hashlib.sha1(head)).digest()

    def _keep(self, id: bytes, kind: int, data: bytes) -> None:
        pass


class Store:
    def __init__(self, path: Path, is_new: bool = False) -> None:
        self.path, self.is_new = path, is_new
        if is_new:
            for folder in ("large", "objects/pack", "refs"):
                (path / folder).mkdir(parents=True)
            (path / "HEAD").write_text("ref: refs/heads/none\n")
            (path / "config").write_text("[core]\nbare = true\nfsyncObjectFiles = true\n")
        self.git = pygit2.Repository(path, pygit2.enums.RepositoryOpenFlag.NO_SEARCH)
        self.tree = functools.lru_cache(maxsize=4096)(self._tree)

    def flush(self) -> None:
        """Makes a new one durable."""
        for path in (*self.path.glob("objects/*"), *self.path.iterdir(), self.path):
            durable.sync(path)

    def borrow(self, other: "Store") -> None:
        """Takes all the objects of another, which can then be deleted."""
        for name in ("objects", "large"):
            for path in (other.path / name).rglob("*"):
                target = self.path / path.relative_to(other.path)
                with suppress(FileNotFoundError):  # a draft, if the other is still in use
                    target.mkdir(exist_ok=True) if path.is_dir() else os.link(path, target)
        self.is_new = False

    def large(self, id: bytes) -> Path | None:
        return path if (path := self.path / "large" / id.hex()).exists() else None

    def read(self, id: bytes) -> bytes:
        """Any object but a large file."""
        data: bytes = self.git.odb.read(pygit2.Oid(raw=id))[1]
        return data

    def text(self, entry: Entry | None) -> bytes | None:
        """What a file or a link holds, unless that is large or binary."""
        if entry is None:
            return b""
        if entry.is_folder or self.large(entry.id):
            return None
        return None if b"\0" in (data := self.read(entry.id)) else data

    def _tree(self, id: bytes) -> Tree:
        found = _IN_TREE.findall(self.read(id))
        return {os.fsdecode(name): Entry(int(mode, 8), inner) for mode, name, inner in found}

    def inside(self, entry: Entry | None) -> Tree:
        return self.tree(entry.id) if entry and entry.is_folder else {}

    @contextmanager
    def writing(self) -> Iterator["Writer"]:
        """What it is given can be read, and is durable, once the block has ended."""
        writer = Writer(self)
        try:
            yield writer
            writer.flush()
        finally:
            writer.abandon()
        self.is_new = False


class Writer(Hasher):
    def __init__(self, store: Store) -> None:
        self._store, self._objects = store, store.git.odb
        self._seen: set[bytes] = set()
        self._loose: list[tuple[bytes, int, bytes]] = []
        self._pack: Pack | None = None

    def _keep(self, id: bytes, kind: int, data: bytes) -> None:
        if id in self._seen:
            return
        self._seen.add(id)
        if not self._store.is_new and self._objects.exists(pygit2.Oid(raw=id)):
            return
        if self._pack:
            self._pack.add(id, kind, data)
            if self._pack.size > pack.LARGEST:
                self.flush()
            return
        self._loose.append((id, kind, data))
        if len(self._loose) > MOST_LOOSE:
            self._pack = Pack(self._store.path / "objects" / "pack")
            while self._loose:
                self._pack.add(*self._loose.pop())

    def large(self, path: Path | str) -> bytes:
        if not self._store.is_new and self._store.large(id := super().large(path)):
            return id
        draft = self._store.path / "large" / f"draft-{secrets.token_hex(8)}"
        try:
            clone(path, draft)
            id = super().large(draft)  # since the file itself may be changing
            durable.sync(draft)
            draft.replace(draft.with_name(id.hex()))
        finally:
            draft.unlink(missing_ok=True)
        durable.sync(draft.parent)
        return id

    def flush(self) -> None:
        while self._loose:
            _, kind, data = self._loose.pop()
            self._objects.write(kind, data)
        if self._pack:
            self._pack.finish()
            self._pack = None

    def abandon(self) -> None:
        if self._pack:
            self._pack.abandon()
