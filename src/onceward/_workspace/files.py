"""One workspace on this host's disk."""

import os
import secrets
import threading
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from .._core.errors import Invalid
from .._core.workflow.flow import Change
from .._files import durable
from . import apply, changes, git_files
from .copy import Copy
from .home import STORE, WHOLE, Home, Owner, copy_path, remove
from .merge import merge, unmended
from .objects import Store
from .points import Point, Points
from .scan import Scanner


class Clash(NamedTuple):
    """Where the copy and the real folder conflict, and what others have done there."""

    paths: list[str]
    theirs: list[Change]


class Files:
    """A thread needs its `mutex` and, to change a copy, the `Lock` on its place."""

    def __init__(self, home: Home, place: Path, folder: Path, is_new: bool = False) -> None:
        self.home, self.place, self.folder = home, place, folder
        self.store = Store(place / STORE, is_new)
        self.points = Points(place / "points.db")
        self.real = Scanner(folder)
        self.mutex = threading.RLock()
        self._copies: dict[str, Copy] = {}
        self._made = whole.read_text() if (whole := place / WHOLE).exists() else ""

    @staticmethod
    def at(home: Home, place: Path) -> "Files | None":
        """None unless it is there, and whole."""
        owner = Owner.read(place)
        if not (owner and (place / WHOLE).exists()):
            return None
        try:
            return Files(home, place, Path(owner.folder))
        except Exception:
            if (place / WHOLE).exists():
                raise
            return None  # it has just been freed

    @property
    def is_current(self) -> bool:
        """Or else another process has deleted it, and may have made it anew."""
        with suppress(FileNotFoundError):
            return (self.place / WHOLE).read_text() == self._made
        return False

    @property
    def opened(self) -> Point:
        return self.points.latest_of(1 << 1)

    def id_of(self, point: Point) -> str:
        return f"{self.place.name}:{point.number}"

    @staticmethod
    def create(
        home: Home, place: Path, owner: Owner, start: "tuple[Files, Point] | None"
    ) -> "Files":
        """From the folder as it is now, or else from a point of another workspace."""
        folder = Path(owner.folder)
        git_files.require_contained(folder)
        if home.path.resolve().is_relative_to(folder) or folder.is_relative_to(home.path.resolve()):
            raise Invalid(
                f"{folder} cannot be copied, as the copies are kept in {home.path}. Choose another "
                "folder, or set ONCEWARD_HOME to one outside it."
            )
        for entry in place.iterdir():
            remove(entry)
        owner.write(place)
        files = Files(home, place, folder, is_new=True)
        main = files.copy("")
        if start:
            files.store.borrow(start[0].store)
            if not start[0].is_current:
                raise Invalid(f"The snapshot {start[0].id_of(start[1])} has just been deleted.")
            main.become(start[1].tree)
            tree, main.base = start[1].tree, start[1].base
        else:
            with apply.turn(home, folder):
                tree = main.base = main.fill(files.real)
        main.mark("opened", "opened", tree=tree)
        files.store.flush()
        files._made = secrets.token_hex(8)
        with durable.writing(place / WHOLE) as file:
            file.write(files._made.encode())
        durable.sync(home.path)
        return files

    def copy(self, name: str) -> Copy:
        """The workflow's own has no name. A branch's is named after it."""
        if name not in self._copies:
            path = copy_path(self.place, self.folder, name)
            self._copies[name] = Copy(self.store, self.points, name, path, self.folder)
        return self._copies[name]

    def drop(self, name: str) -> None:
        self.copy(name).delete()
        del self._copies[name]

    def apply(self, effect_id: str, base: str, wanted: str) -> dict[str, str]:
        """Gives the real folder's snapshots from before and after."""
        path, trees = apply.journal_of(self.place, effect_id), map(bytes.fromhex, (base, wanted))
        journal = apply.apply(self.home, self.store, self.real, path, *trees)
        return {"before": journal.before.hex(), "after": journal.after.hex()}

    def theirs(self) -> bytes:
        """The real folder, as it is now."""
        with apply.turn(self.home, self.folder):
            return self.real.snapshot_in(self.store)

    def changes(self, old: bytes, new: bytes) -> list[Change]:
        return changes.between(self.store, old, new)

    def take_in(self, copy: Copy, now: bytes, only_if_needed: bool = False) -> Clash:
        """Merges the real folder's changes into the copy, `only_if_needed` to mend a conflict."""
        base, theirs = copy.base, self.theirs()
        if only_if_needed and not (
            unmended(self.store, base, now) or merge(self.store, base, now, theirs).conflicts
        ):
            return Clash([], [])
        paths = copy.take_in(theirs, now)

        def is_at_stake(path: str) -> bool:
            return any(f"{path}/".startswith(f"{one}/") for one in paths)

        return Clash(paths, changes.between(self.store, base, copy.base, is_at_stake))

    def stragglers(self) -> list[int]:
        """The processes that work in any copy, such as those of a worker that was killed."""
        working = psutil.process_iter(["cwd"])
        inside = (p for p in working if f"{p.info['cwd']}/".startswith(f"{self.place.resolve()}/"))
        return [process.pid for process in inside if process.pid != os.getpid()]
