"""Writes a snapshot's files to disk."""

import os
import stat
from collections.abc import Callable, Iterator
from pathlib import Path

from .home import remove
from .objects import Entry, Store, clone, private

Retarget = Callable[[str], str]


def write(store: Store, entry: Entry, path: Path, retarget: Retarget = str) -> None:
    """At a path where nothing is yet."""
    if stat.S_ISLNK(entry.mode):
        return path.symlink_to(retarget(os.fsdecode(store.read(entry.id))))
    if entry.is_folder:
        path.mkdir(mode=0o700)
        for name, inner in store.tree(entry.id).items():
            write(store, inner, path / name, retarget)
    elif large := store.large(entry.id):
        clone(large, path)
    else:
        with open(path, "xb", opener=private) as file:
            file.write(store.read(entry.id))
    path.chmod(stat.S_IMODE(entry.mode))


def turn_into(store: Store, root: Path, old: bytes, new: bytes, retarget: Retarget) -> None:
    """Makes a private copy that is as one snapshot has it into another."""
    before, after = store.tree(old), store.tree(new)
    for name in before.keys() | after.keys():
        if (was := before.get(name)) == (wanted := after.get(name)):
            continue
        if was and wanted and was.is_folder and wanted.is_folder:
            (root / name).chmod(0o700)
            turn_into(store, root / name, was.id, wanted.id, retarget)
            (root / name).chmod(stat.S_IMODE(wanted.mode))
        else:
            remove(root / name)
            if wanted:
                write(store, wanted, root / name, retarget)


def differing(
    store: Store, old: bytes, new: bytes, within: str = ""
) -> Iterator[tuple[str, Entry | None, Entry | None]]:
    """The topmost paths that differ, and after its contents each folder whose mode does."""
    before, after = store.tree(old), store.tree(new)
    for name in sorted(before.keys() | after.keys()):
        was, now = before.get(name), after.get(name)
        if was != now and was and now and was.is_folder and now.is_folder:
            yield from differing(store, was.id, now.id, f"{within}{name}/")
            if was.mode != now.mode:
                yield within + name, was, now
        elif was != now:
            yield within + name, was, now
