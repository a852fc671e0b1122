"""A witness in a folder: for each ledger, as many small files as processes have run at once."""

import asyncio
import fcntl
import itertools
import os
import secrets
import socket
import stat
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from io import FileIO
from pathlib import Path
from typing import TypeVar

from ..._core.errors import Misconfigured
from ..._core.records.identity import digest
from ..._files import durable
from ..._tasks import on_thread, start_thread
from ..connection import Line
from .mark import Mark

T = TypeVar("T")

SIZE = 512  # one sector, which a disk writes whole, and which takes no more room when rewritten
FLUSH_AFTER = 1.0
READS = 3  # since a read that meets a write can show a part of each mark

_THREAD = "onceward-witness"
_SLOT = ".mark"


class FolderWitness:
    """It may have been put back along with the ledger, so a copy of it vouches for nothing."""

    def __init__(self, folder: Path, named: bool) -> None:
        self.site = digest(socket.gethostname(), ascii(folder))[:12]
        self.named = named
        self._root = self._folder = folder
        self._file: FileIO | None = None
        self._flush: asyncio.TimerHandle | None = None

    def __str__(self) -> str:
        return f"the folder {self._root}"

    async def open(self, ledger_id: str) -> None:
        self._folder = self._root / ledger_id

    async def check(self, ledger: Line) -> None:
        with self._failing():
            nearest = next(p for p in (self._folder, *self._folder.parents) if p.exists())
            if not nearest.is_dir():
                raise NotADirectoryError(0, f"{nearest} is no folder")
            if not os.access(nearest, os.W_OK | os.X_OK):
                raise PermissionError(0, f"this user cannot write in {nearest}")

    async def read(self) -> list[Mark]:
        return await self._aside(self._read)

    def _read(self) -> list[Mark]:
        marks = []
        for path in self._folder.glob("*" + _SLOT):
            with suppress(OSError), _opened(path, "r") as file:
                if mark := _mark_in(file):
                    marks.append(mark if self._is_original(mark) else mark._replace(slot=""))
        return marks

    async def take(self, address: str) -> Mark:
        return await self._aside(lambda: self._take(address))

    def _take(self, address: str) -> Mark:
        for folder in (self._root.parent, self._root, self._folder):
            if not folder.is_dir():
                folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                durable.sync(folder.parent)
        file = self._free_slot(address)
        try:
            last = _mark_in(file) or Mark("")
            slot = last.slot if self._is_original(last) else ""
            slot = slot or f"{self.site}:{secrets.token_hex(6)}"
            mark = last._replace(slot=slot, visit=last.visit + 1, anchor=self._new_anchor())
            _put(file, mark)
            durable.flush(file)
            durable.sync(self._folder)
            if last.anchor:
                self._anchor_path(last.anchor).unlink(missing_ok=True)
        except BaseException:
            file.close()
            raise
        self._file = file
        return mark

    def _free_slot(self, address: str) -> FileIO:
        """Each address has slots of its own, since it may lead to another copy of the ledger."""
        paths = (self._folder / f"{address}-{number}{_SLOT}" for number in itertools.count())
        while True:
            try:
                file = _opened(path := next(paths), "r+", os.O_CREAT)
            except OSError:
                if os.access(self._folder, os.W_OK) and _is_foreign(path):
                    continue
                raise
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError as error:
                file.close()
                if not isinstance(error, BlockingIOError):
                    raise
            else:
                return file

    def _new_anchor(self) -> str:
        """An empty file, and the time of its inode, which no tool for copying can set."""
        (path := self._anchor_path(name := secrets.token_hex(6))).touch(0o600)
        return f"{name} {path.stat().st_ctime_ns}"

    def _anchor_path(self, anchor: str) -> Path:
        return self._folder / f"{Path(anchor.partition(' ')[0]).name}.anchor"

    def _is_original(self, mark: Mark) -> bool:
        with suppress(OSError):
            return mark.anchor.endswith(f" {self._anchor_path(mark.anchor).stat().st_ctime_ns}")
        return False

    async def write(self, mark: Mark) -> None:
        if self._file is None:
            raise RuntimeError("A mark was written before its slot was taken.")
        try:
            _put(self._file, mark)
        except OSError as error:
            raise self._failure(error) from error
        if self._flush is None:
            self._flush = asyncio.get_running_loop().call_later(FLUSH_AFTER, self._flush_now)

    def _flush_now(self) -> None:
        self._flush = None
        with suppress(RuntimeError):  # with no thread to be had, it is left to `close`
            start_thread(_THREAD, _flush, self._file)

    async def drop(self, marks: Sequence[Mark]) -> None:
        """The next process to come takes their slots."""

    def sever(self) -> None:
        """Nothing here waits for a reply."""

    async def close(self) -> None:
        if self._flush:
            self._flush.cancel()
        file, self._file = self._file, None
        if file:
            await on_thread(_THREAD, lambda: _flush(file))
            with suppress(OSError), file:
                fcntl.flock(file, fcntl.LOCK_UN)  # a forked child may have a copy of the descriptor

    async def _aside(self, work: Callable[[], T]) -> T:
        with self._failing():
            return await on_thread(_THREAD, work)

    @contextmanager
    def _failing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise self._failure(error) from error

    def _failure(self, error: OSError) -> Misconfigured:
        return Misconfigured(
            f"The witness cannot be kept in {self._root}: {error.strerror}. Set ONCEWARD_WITNESS "
            "to a lasting folder that this user can write, or to the URL of another PostgreSQL."
        )


def _opened(path: Path, mode: str, more: int = 0) -> FileIO:
    def opener(name: str, flags: int) -> int:
        descriptor = os.open(name, flags | more | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)
        if not stat.S_ISREG(os.fstat(descriptor).st_mode):
            os.close(descriptor)
            raise OSError(0, "it is no regular file")
        return descriptor

    return FileIO(path, mode, opener=opener)


def _is_foreign(path: Path) -> bool:
    usable = path.is_file() and os.access(path, os.R_OK | os.W_OK)
    return path.is_symlink() or (path.exists() and not usable)


def _mark_in(file: FileIO) -> Mark | None:
    marks = (Mark.decoded(os.pread(file.fileno(), SIZE, 0)) for _ in range(READS))
    return next(filter(None, marks), None)


def _put(file: FileIO, mark: Mark) -> None:
    if os.pwrite(file.fileno(), mark.encoded().ljust(SIZE - 1) + b"\n", 0) != SIZE:
        raise OSError(0, "only a part of a mark was written")


def _flush(file: FileIO | None) -> None:
    with suppress(OSError, ValueError):  # it may have been closed meanwhile
        if file:
            durable.flush(file)
