"""Where this host keeps its workspaces, and whose each of them is."""

import fcntl
import json
import os
import secrets
import shutil
import stat
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from .._core.records.identity import digest
from .._files import durable

WHOLE = "whole"  # in a workspace's place, once all else is
STORE = "store"  # there too, beside its journals

_SITE, _OWNER, _TURNS = "site", "owner.json", "turns"
_PAUSE = 0.02


class Owner(NamedTuple):
    ledger: str
    stream: str  # of the workflow, whose id may hold a business key
    number: int  # of its run
    folder: str
    keep: float  # for how long its snapshots outlast that run
    ended: float | None = None  # when a worker first found the run over

    def write(self, place: Path) -> None:
        with durable.writing(place / _OWNER, private=True) as file:
            file.write(json.dumps(self._asdict()).encode())

    @staticmethod
    def read(place: Path) -> "Owner | None":
        try:
            return Owner(**json.loads((place / _OWNER).read_bytes()))
        except FileNotFoundError:
            return None

    @staticmethod
    def prolong(place: Path, keep: float) -> None:
        if (owner := Owner.read(place)) and owner.keep < keep:
            owner._replace(keep=keep).write(place)


class Lock:
    """On a folder. It ends with its process."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._descriptor: int | None = None

    def take(self, patience: float) -> bool:
        descriptor, give_up = os.open(self._folder, os.O_RDONLY), time.monotonic() + patience
        try:
            while self._descriptor is None:
                with suppress(BlockingIOError):
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    self._descriptor = descriptor
                    break
                if time.monotonic() >= give_up:
                    break
                time.sleep(_PAUSE)
        finally:
            if self._descriptor != descriptor:
                os.close(descriptor)
        return self._descriptor is not None

    def release(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # a forked child may have a copy of it
            os.close(descriptor)


class Home:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._site: str | None = None

    @property
    def site(self) -> str | None:
        """Stands for this disk, since a container's host name does not last. None while unused."""
        with suppress(OSError):
            self._site = self._site or (self.path / _SITE).read_text()
        return self._site

    def prepare(self) -> str:
        """Gives the site."""
        while not (site := self.site):
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self.path.mkdir(mode=0o700, exist_ok=True)
            # Or else git, in the copy of a plain folder, would work on a repository around it.
            (self.path / ".git").touch()
            with suppress(FileExistsError), durable.writing(self.path / _SITE, replace=False) as to:
                to.write(secrets.token_hex(6).encode())
            durable.sync(self.path.parent)
        return site

    def places(self) -> list[Path]:
        """One for each workspace."""
        try:
            return [path for path in self.path.iterdir() if path.is_dir() and path.name != _TURNS]
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            return []

    def turn_at(self, folder: str) -> Path:
        """What the commits to a real folder lock, to take turns."""
        (path := self.path / _TURNS / digest(folder)[:3]).mkdir(parents=True, exist_ok=True)
        return path

    def delete(self, place: Path) -> None:
        """Its owner goes last, so that another worker can finish this."""
        for path in sorted(place.iterdir(), key=lambda p: (p.name != WHOLE, p.name == _OWNER)):
            remove(path)
        remove(place)


def copy_path(place: Path, folder: Path, branch: str) -> Path:
    """A copy has the folder's name, since some programs go by that."""
    return place / "copies" / (digest(branch)[:8] if branch else "main") / folder.name


def remove(path: Path) -> None:
    """Whatever is there, if anything, with all that is in it."""
    try:
        is_folder = stat.S_ISDIR(os.lstat(path).st_mode)
    except (FileNotFoundError, NotADirectoryError):
        return
    if not is_folder:
        return path.unlink(missing_ok=True)
    try:
        shutil.rmtree(path)
    except PermissionError:  # as in Go's cache of modules, whose folders are read-only
        path.chmod(0o700)
        for parent, folders, _ in os.walk(path):
            for inner in (Path(parent, name) for name in folders):
                if not inner.is_symlink():
                    inner.chmod(0o700)
        shutil.rmtree(path)
