"""One working copy of a workspace, which moves between the workspace's points."""

import os
from contextlib import suppress
from pathlib import Path

import psutil

from . import checkout, copying
from .changes import files_in
from .home import remove
from .merge import merge, unmended
from .objects import Store
from .points import Point, Points
from .scan import Scanner, moved

_SAME_BOOT = 10.0  # a setting of the clock moves the time of the boot


class Copy:
    """`includes` has a bit for each point whose changes its files have."""

    def __init__(self, store: Store, points: Points, name: str, path: Path, folder: Path) -> None:
        self._store, self._points = store, points
        self.name, self.path = name, path
        self.scanner = Scanner(path, folder)
        self.base, self.includes = b"", 0

    def fill(self, source: Scanner) -> bytes:
        """Begins anew, as a copy of those files."""
        remove(self.path.parent)
        try:
            with self._store.writing() as writer:
                return copying.copy(source, self.scanner, writer)
        except BaseException:
            source.forget()
            self.scanner.forget()
            raise

    def delete(self) -> None:
        with self._points.together():
            self._note_progress(0)
        with suppress(OSError):  # a branch that has lost may still be writing
            remove(self.path.parent)

    def snapshot(self) -> bytes:
        return self.scanner.snapshot_in(self._store)

    def mark(
        self,
        name: str,
        label: str = "",
        *,
        is_open: bool = False,
        note: str = "",
        ends: str = "",
        tree: bytes | None = None,
    ) -> Point:
        """Takes a snapshot under that name. It `ends` the open point of another."""
        tree = tree or self.snapshot()
        point = Point(0, self.name, name, label, tree, self.base, self.includes, note, 0, is_open)
        with self._points.together():
            self._points.end(ends)
            point = self._points.add(point)
            self._note_progress(point.includes)
        self.includes = point.includes
        return point

    def _note_progress(self, includes: int) -> None:
        self._points.note(f"at {self.name}", f"{includes:x} {psutil.boot_time()}")

    def keep_progress(self) -> None:
        """From here on, the files may change in a way that no point has."""
        with self._points.together():
            self._note_progress(self.includes)

    def resume(self) -> bool:
        """Goes on from the files as they were left. False if that was in the midst of a replay."""
        includes, _, boot = self._points.fact(f"at {self.name}").partition(" ")
        if not int(includes or "0", 16):
            return False
        self.includes = int(includes, 16)
        last = self._points.latest_of(self.includes)
        self.base = last.base
        if not self.path.is_dir():
            self.become(last.tree)
        elif abs(float(boot) - psutil.boot_time()) > _SAME_BOOT:
            self._repair(last)
            self.keep_progress()
        return True

    def _repair(self, last: Point) -> None:
        """A copy is never flushed, so a power cut can empty or lose files that nobody touched."""
        for name, was, _ in list(files_in(self._store, last.tree, self.snapshot())):
            path = self.path / name
            is_newer = os.path.lexists(path) and path.lstat().st_mtime > last.at
            around = (self.path / parent for parent in Path(name).parents)
            has_no_place = any(folder.is_file() or folder.is_symlink() for folder in around)
            if was and not (is_newer or has_no_place or path.is_dir()):
                remove(path)
                path.parent.mkdir(parents=True, exist_ok=True)
                checkout.write(self._store, was, path, self._retarget)

    def rewind(self, point: Point) -> None:
        """For a replay from there. What only the files have is kept first: see `catch_up`."""
        if self.resume() and self._points.any_open(self.includes):
            self.mark(f"left {self.name}")
        with self._points.together():
            self._note_progress(0)
        self.become(point.tree)
        self.base, self.includes = point.base, point.includes

    def go_to(self, point: Point, exactly: bool) -> None:
        """Takes on the point's changes. Unless `exactly`, other changes of the files stay too."""
        if self.includes >> point.number & 1:
            return
        if exactly and not self.includes & ~point.includes:
            self.become(point.tree)
            self.base = point.base
        else:
            shared, now = self._points.latest_of(self.includes & point.includes), self.snapshot()
            self.become(merge(self._store, shared.tree, point.tree, now, forced=True).tree, now)
            self.base = self.base if point.base == shared.base else point.base
        self.includes |= point.includes

    def catch_up(self, point: Point, exactly: bool) -> None:
        """The same for an open point, and then for what the files were left as after it."""
        self.go_to(point, exactly)
        if left := self._points.named(f"left {self.name}", after=point):
            self.go_to(left, exactly)

    def become(self, tree: bytes, now: bytes | None = None) -> None:
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        checkout.turn_into(self._store, self.path, now or self.snapshot(), tree, self._retarget)

    def _retarget(self, target: str) -> str:
        return moved(target, self.scanner.original, self.path)

    def take_in(self, theirs: bytes, now: bytes) -> list[str]:
        """Merges the real folder's changes into the files. Gives the paths that need mending."""
        if left := unmended(self._store, self.base, now):
            return left
        tree, conflicts = merge(self._store, self.base, now, theirs)
        self.become(tree, now)
        self.base = theirs
        return sorted(conflicts)
