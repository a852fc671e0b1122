"""One working copy of a workspace, which moves between the workspace's points."""

import os
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path

import psutil

from .._core.errors import Invalid
from .._core.records.identity import digest
from . import checkout, copying
from .changes import files_in
from .home import remove
from .merge import merge, unmended
from .objects import Store
from .points import Point, Points
from .scan import Scanner, moved

_SAME_BOOT = 10.0  # a setting of the clock moves the time of the boot


class WouldOverwrite(Exception):
    """A replay would undo what other work has done to these paths. `slot` names the occasion."""

    def __init__(self, point: Point, paths: list[str], slot: str) -> None:
        super().__init__(point.name)
        self.point, self.paths, self.slot = point, paths, slot


class Copy:
    """`includes` has a bit for each point whose changes its files have."""

    def __init__(self, store: Store, points: Points, name: str, path: Path, folder: Path) -> None:
        self._store, self._points = store, points
        self.name, self.path = name, path
        self.scanner = Scanner(path, folder)
        self.base, self.includes = b"", 0
        self._torn = b""  # the files before a `move` that has been cut short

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

    @property
    def last(self) -> Point:
        return self._points.latest_of(self.includes)

    def snapshot(self) -> bytes:
        now = self.scanner.snapshot_in(self._store)
        if not self._torn:
            return now
        self._arrive(merge(self._store, self._torn, self.last.tree, now, forced=True).tree, now)
        return self.snapshot()

    def mark(
        self,
        name: str,
        label: str = "",
        *,
        is_open: bool = False,
        note: str = "",
        ends: str = "",
        tree: bytes | None = None,
        since: bytes = b"",
    ) -> Point:
        """Takes a snapshot under that name. It `ends` the open point of another."""
        tree = tree or self.snapshot()
        point = Point(0, self.name, name, label, tree, self.base, self.includes, note, 0, is_open)
        with self._points.together():
            self._points.end(ends)
            point = self._points.add(point._replace(since=since))
            self._note_progress(point.includes)
        self.includes = point.includes
        return point

    def _note_progress(self, includes: int, torn: bytes = b"") -> None:
        self._points.note(f"at {self.name}", f"{includes:x} {psutil.boot_time()} {torn.hex()}")

    def keep_progress(self) -> None:
        """From here on, the files may change in a way that no point has."""
        with self._points.together():
            self._note_progress(self.includes)

    def resume(self) -> bool:
        """Goes on from the files as they were left. False if that was in the midst of a replay."""
        includes, boot, torn = (self._points.fact(f"at {self.name}") or "0  ").split(" ")
        self._torn = bytes.fromhex(torn)
        if not int(includes, 16):
            return False
        self.includes = int(includes, 16)
        last = self.last
        self.base = last.base
        if not self.path.is_dir():
            self._torn = b""
            self.become(last.tree)
        elif abs(float(boot) - psutil.boot_time()) > _SAME_BOOT:
            self._repair(last)
            self.keep_progress()
        elif self._torn:
            self.snapshot()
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
        """For a replay from there. What only the files have is kept first, as `left`."""
        if self.resume() and self._points.any_open(self.includes):
            self.mark(f"left {self.name}", since=self.last.tree)
        with self._points.together():
            self._note_progress(0)
        self.become(point.tree)
        self.base, self.includes = point.base, point.includes

    def move(self, point: Point, now: bytes, facts: Mapping[str, str] = {}) -> None:
        """To a point, where no replay would mend a crash. The next to look at it finishes this."""
        with self._points.together():
            self._note_progress(point.includes, now)
            for name, value in facts.items():
                self._points.note(name, value)
        self.base, self.includes, self._torn = point.base, point.includes, now
        self._arrive(point.tree, now)

    def _arrive(self, tree: bytes, now: bytes) -> None:
        self.become(tree, now)
        self.keep_progress()
        self._torn = b""

    def go_to(
        self, point: Point, exactly: bool, under_way: Collection[bytes], let_go: Collection[str]
    ) -> Point:
        """Takes on the point's changes. Unless `exactly`, other changes of the files stay too.

        In a conflict the point wins over plain code, whose edits it has as they first were. It does
        not over a step, effect or merge that it lacks, unless a person has `let_go` of that.
        `under_way` has the files from before those that have no point yet.

        Gives the point, or one that joins it with those that it lacks.
        """
        if self.includes >> point.number & 1:
            return point
        lacked = self.includes & ~point.includes
        if exactly and not lacked:
            self.become(point.tree)
            self.base, self.includes = point.base, point.includes
            return point
        shared, now = self._points.latest_of(self.includes & point.includes), self.snapshot()
        tree, conflicts = merge(self._store, shared.tree, point.tree, now, forced=True)
        if conflicts:
            work = [(one.since, one.tree) for one in self._points.of_work(lacked)]
            lost = self._touched(conflicts, [*work, *((since, now) for since in under_way)])
            slot = "files:" + digest(ascii([str(self.path), point.name, lost]))
            if lost and slot not in let_go:
                raise WouldOverwrite(point, lost, slot)
        self.become(tree, now)
        self.base = self.base if point.base == shared.base else point.base
        self.includes |= point.includes
        return self._join(tree) if lacked else point

    def _touched(self, paths: list[str], work: list[tuple[bytes, bytes]]) -> list[str]:
        changed = {f"{path}/" for pair in work for path, *_ in files_in(self._store, *pair)}
        return sorted(p for p in paths if any(one.startswith(f"{p}/") for one in changed))

    def _join(self, tree: bytes) -> Point:
        """So that the latest point which two have in common has all that they have in common."""
        name = f"join {self.includes:x}"
        point = self._points.named(name) or self._add(name, tree, self.base)
        self.includes = point.includes
        return point

    def _add(self, name: str, tree: bytes, base: bytes) -> Point:
        """A point that is no mark of how far the files have got."""
        point = Point(0, self.name, name, "", tree, base, self.includes, "", 0, False)
        with self._points.together():
            return self._points.add(point)

    def become(self, tree: bytes, now: bytes | None = None) -> None:
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
        checkout.turn_into(self._store, self.path, now or self.snapshot(), tree, self._retarget)

    def restore(self, tree: bytes) -> None:
        """The same for files of which no snapshot may be possible, as when one is unreadable."""
        try:
            self.become(tree)
        except (PermissionError, Invalid):
            for path in self.path.iterdir():  # the folder itself may be mounted somewhere
                remove(path)
            self.become(tree)

    def _retarget(self, target: str) -> str:
        return moved(target, self.scanner.original, self.path)

    def take_in(self, theirs: bytes, now: bytes) -> list[str]:
        """Merges the real folder's changes into the files. Gives the paths that need mending."""
        if left := unmended(self._store, self.base, now):
            return left
        tree, conflicts = merge(self._store, self.base, now, theirs)
        self.move(self._add("taken in", tree, theirs), now)
        return sorted(conflicts)
