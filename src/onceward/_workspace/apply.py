"""Puts a workspace's changes into the real folder, so that neither a crash nor a person is harmed.

All new files are first written beside their places, under passing names, so a full disk changes
nothing. Then each old one is moved aside, and only then checked, since an edit can come at any
time. The new one takes its name in a way that overwrites nothing. The passing names tell whoever
finds the journal after a crash how far that has got.
"""

import errno
import glob
import json
import os
import shutil
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Literal, NamedTuple

from .._core.errors import NotSent, Refused
from .._core.records.identity import digest, shorten
from .._files import durable
from . import checkout, git_files
from .home import STORE, Home, remove
from .merge import BESIDE, merge
from .objects import Entry, Store
from .scan import Scanner

TRIES = 5  # at a folder that changes while the new files are written

State = Literal["writing", "swapping", "swapped", "clearing", "done", "refused"]
_UNFINISHED = ("writing", "swapping", "swapped", "clearing")


class HalfApplied(Exception):
    """It goes on when it is tried again."""


class Swap(NamedTuple):
    path: Path
    was: Entry | None
    now: Entry | None
    new: Path  # the passing name of what is to come
    old: Path  # and of what has been moved aside
    beside: Path  # for what cannot take its place

    @property
    def is_chmod(self) -> bool:
        return bool(self.was and self.now and self.was.is_folder and self.now.is_folder)


class Journal:
    """Of one attempt to change a folder, from the snapshot `before` to the snapshot `after`."""

    def __init__(self, path: Path, folder: Path) -> None:
        self.path, self.folder = path, folder
        self.state: State | None = None
        self.before = self.after = b""
        self.refusal = ""
        self._listed: list[tuple[str, Entry | None, Entry | None]] = []

    @staticmethod
    def read(path: Path) -> "Journal | None":
        try:
            stored = json.loads(path.read_bytes())
        except FileNotFoundError:
            return None
        journal = Journal(path, Path(stored["folder"]))
        journal.state, journal.refusal = stored["state"], stored["refusal"]
        journal.before, journal.after = map(bytes.fromhex, stored["trees"])
        for name, *sides in stored["swaps"]:
            was, now = (side and Entry(side[0], bytes.fromhex(side[1])) for side in sides)
            journal._listed.append((name, was, now))
        return journal

    def record(self, state: State) -> None:
        listed = [(n, *(e and (e.mode, e.id.hex()) for e in sides)) for n, *sides in self._listed]
        stored = {"folder": str(self.folder), "state": state, "refusal": self.refusal}
        trees = [self.before.hex(), self.after.hex()]
        with durable.writing(self.path, private=True) as file:
            file.write(json.dumps({**stored, "trees": trees, "swaps": listed}).encode())
        self.state = state

    def plan(self, store: Store, before: bytes, after: bytes) -> None:
        """Git's objects come first and removals last, so that no branch points at nothing."""

        def rank(item: tuple[str, Entry | None, Entry | None]) -> tuple[bool, bool]:
            return item[2] is None, not (git_files.inner(item[0]) or "").startswith("objects/")

        self.before, self.after = before, after
        self._listed = sorted(checkout.differing(store, before, after), key=rank)
        listed = {name for name, *_ in self._listed}
        for parent in sorted({name.rpartition("/")[0] for name in listed} - {"", *listed}):
            entry: Entry | None = Entry(stat.S_IFDIR, before)
            for name in parent.split("/"):
                entry = store.inside(entry).get(name)
            if entry and not entry.mode & stat.S_IWUSR:  # it is opened, and then closed again
                self._listed.append((parent, entry, entry))

    @property
    def swaps(self) -> list[Swap]:
        tag, found = digest(self.path.name)[:12], []
        for number, (name, was, now) in enumerate(self._listed):
            path, passing = self.folder / name, f".onceward-{tag}-{number}"
            names = (f"{passing}.new", f"{passing}.old", f"{path.name[:50]}.{tag}-{number}{BESIDE}")
            new, old, beside = map(path.with_name, names)
            found.append(Swap(path, was, now, new, old, beside))
        return found


def journal_of(place: Path, effect_id: str) -> Path:
    return place / f"{effect_id}.journal"


@contextmanager
def turn(home: Home, folder: Path) -> Iterator[None]:
    """Keeps other commits out of the folder, after finishing any that a crash has cut short."""
    with durable.locked(folder):
        for journal in (journal for place in home.places() for journal in _unfinished(place)):
            if journal.folder == folder:
                _go_on(journal)
        yield


def finish_in(place: Path) -> None:
    """The same for the commit of one workspace."""
    for found in _unfinished(place):
        with durable.locked(found.folder):
            if journal := Journal.read(found.path):  # its own worker may have had the lock
                _go_on(journal)


def _unfinished(place: Path) -> list[Journal]:
    """A place can be freed at any time. Unlike `Path.glob`, this takes that for an empty one."""
    found = (Journal.read(place / name) for name in glob.glob("*.journal", root_dir=place))
    return [journal for journal in found if journal and journal.state in _UNFINISHED]


def apply(
    home: Home, store: Store, scanner: Scanner, path: Path, base: bytes, wanted: bytes
) -> Journal:
    """Makes in the scanner's folder the changes that lead from `base` to `wanted`, once."""
    try:
        with turn(home, scanner.root):
            journal = Journal.read(path) or _begin(store, scanner, path, base, wanted)
            _go_on(journal)
            if journal.state == "refused":
                raise Refused(journal.refusal, stored=True)
            if left := [str(swap.beside) for swap in journal.swaps if os.path.lexists(swap.beside)]:
                raise HalfApplied(
                    "All is applied but for files that somebody changed at that very time. Their "
                    "versions stand. Take what is wanted from these, and delete them: "
                    + shorten(", ".join(left), 1000)
                )
            return journal
    except (Refused, HalfApplied):
        raise
    except Exception as error:
        if (journal_now := Journal.read(path)) and journal_now.state != "writing":
            why = f"{scanner.root} is half changed, and cannot be finished yet: {error}"
            raise HalfApplied(why) from error
        raise NotSent(f"{scanner.root} is as it was, and cannot be changed: {error}") from error


def _begin(store: Store, scanner: Scanner, path: Path, base: bytes, wanted: bytes) -> Journal:
    journal = Journal(path, scanner.root)
    for _ in range(TRIES):
        before = scanner.snapshot_in(store)
        after, conflicts = merge(store, base, wanted, before)
        if conflicts:
            named = shorten(", ".join(sorted(conflicts)), 500)
            journal.refusal = f"others have meanwhile made conflicting changes to {named}"
            journal.record("refused")
            return journal
        journal.plan(store, before, after)
        journal.record("writing")
        swaps = [swap for swap in journal.swaps if not swap.is_chmod]
        try:
            _chmod_all(journal.swaps, lambda was, now: was.mode | stat.S_IWUSR)
            _write_all(store, swaps)
            if all(scanner.entry(swap.path) == swap.was for swap in swaps):
                journal.record("swapping")
                return journal
        except OSError:
            _go_on(Journal.read(path) or journal)
            raise
        _go_on(journal)
    raise OSError("its files keep changing")


def _write_all(store: Store, swaps: list[Swap]) -> None:
    for path, was, now, new, *_ in swaps:
        if now:
            checkout.write(store, now, new)
        if was and now and was.is_file and now.is_file:
            with suppress(OSError):  # the owner and the extended attributes, as an edit keeps them
                status = path.stat()
                shutil.copystat(path, new)
                os.chown(new, status.st_uid, status.st_gid)
            os.utime(new)
            new.chmod(stat.S_IMODE(now.mode))
    for swap in swaps:
        inner = (
            Path(at, name) for at, *lists in os.walk(swap.new) for one in lists for name in one
        )
        for path in (swap.new, *inner) if swap.now else ():
            if not path.is_symlink():
                with suppress(PermissionError):  # a file that its owner may not read
                    durable.sync(path)
    _sync_folders(swaps)


def _sync_folders(swaps: list[Swap]) -> None:
    for folder in {swap.path.parent for swap in swaps}:
        with suppress(FileNotFoundError):
            durable.sync(folder)


def _go_on(journal: Journal) -> None:
    """Takes back what has not begun to change the folder, and finishes what has."""
    scanner = Scanner(journal.folder)
    swaps = journal.swaps if journal.state in _UNFINISHED else []
    if journal.state == "writing":
        for swap in swaps:
            remove(swap.new)
        _chmod_all(swaps, lambda was, now: was.mode)
        journal.path.unlink()
    if journal.state == "swapping":
        for swap in swaps:
            if not swap.is_chmod:
                _swap(journal.path.with_name(STORE), scanner, swap)
        _sync_folders(swaps)
        journal.record("swapped")
    if journal.state == "swapped":
        for swap in swaps:
            # Somebody who has it open may have written to it since.
            if scanner.entry(swap.old) not in (None, swap.was):
                _set_beside(swap.old, swap)
        journal.record("clearing")
    if journal.state == "clearing":
        for swap in swaps:
            remove(swap.old)
        _chmod_all(swaps, lambda was, now: now.mode)
        journal.record("done")


def _chmod_all(swaps: list[Swap], wanted: Callable[[Entry, Entry], int]) -> None:
    """Of the folders that stay. One to which somebody else has given a mode keeps that."""
    for path, was, now, *_ in (swap for swap in swaps if swap.is_chmod):
        mode = path.lstat().st_mode if path.exists() else 0
        if was and now and mode in (was.mode, was.mode | stat.S_IWUSR) and mode != wanted(was, now):
            path.chmod(stat.S_IMODE(wanted(was, now)))


def _has_landed(scanner: Scanner, swap: Swap) -> bool:
    """Or else somebody has deleted its passing file, as `git clean` does after a crash."""
    is_replaced = os.path.lexists(swap.old) and os.path.lexists(swap.path)
    return is_replaced or os.path.lexists(swap.beside) or scanner.entry(swap.path) == swap.now


def _write_again(store: Store, swap: Swap) -> None:
    """Under a further name, since a passing file is by now taken to be whole."""
    draft = swap.new.with_name("-0".join(swap.new.name.rsplit("-", 1)))
    swap.path.parent.mkdir(parents=True, exist_ok=True)
    remove(draft)
    _write_all(store, [swap._replace(new=draft)])
    draft.rename(swap.new)


def _swap(store: Path, scanner: Scanner, swap: Swap) -> None:
    if swap.now and not os.path.lexists(swap.new):
        if _has_landed(scanner, swap):
            return
        _write_again(Store(store.resolve(strict=True)), swap)
    if swap.was and not os.path.lexists(swap.old):
        if (found := scanner.entry(swap.path)) is None and swap.now is None:
            return
        if found != swap.was:
            return _give_way(swap)
        swap.path.rename(swap.old)
    if swap.was and scanner.entry(swap.old) != swap.was and _move(swap.old, swap.path):
        return _give_way(swap)
    if swap.now and not _move(swap.new, swap.path):
        if scanner.entry(swap.path) == swap.now:
            return remove(swap.new)
        _give_way(swap)


def _give_way(swap: Swap) -> None:
    """To somebody's edit. An empty file stands for a removal."""
    if swap.now:
        _set_beside(swap.new, swap)
    else:
        swap.beside.touch()


def _set_beside(path: Path, swap: Swap) -> None:
    target = swap.beside
    while not _move(path, target):
        target = target.with_name(target.name + "~")


def _move(source: Path, target: Path) -> bool:
    """False if something is there already."""
    try:
        os.link(source, target, follow_symlinks=False)
    except FileExistsError:
        return False
    except OSError as error:  # a folder, or a file system with no links
        if error.errno not in (errno.EPERM, errno.ENOTSUP, errno.EMLINK):
            raise
        if os.path.lexists(target):
            return False
        source.rename(target)
    else:
        source.unlink()
    return True
