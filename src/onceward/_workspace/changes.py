"""What differs between two snapshots, for a check or a person to read."""

import os
from collections.abc import Callable, Iterator
from typing import NamedTuple

import pygit2

from .._core.workflow.flow import Change
from . import git_files
from .checkout import differing
from .objects import Entry, Store


class Pair(NamedTuple):
    path: str
    was: Entry | None
    now: Entry | None


def files_in(store: Store, old: bytes, new: bytes) -> Iterator[Pair]:
    """Each file, link and empty folder that differs, and each folder whose mode does."""
    for path, was, now in differing(store, old, new):
        if was and now and was.is_folder == now.is_folder:
            yield Pair(path, was, now)
        else:
            yield from (Pair(inner, entry, None) for inner, entry in _leaves(store, path, was))
            yield from (Pair(inner, None, entry) for inner, entry in _leaves(store, path, now))


def _leaves(store: Store, path: str, entry: Entry | None) -> Iterator[tuple[str, Entry]]:
    for name, inner in (tree := store.inside(entry)).items():
        yield from _leaves(store, f"{path}/{name}", inner)
    if entry and not tree:
        yield path, entry


def between(
    store: Store, old: bytes, new: bytes, wanted: Callable[[str], bool] = bool
) -> list[Change]:
    pairs = [pair for pair in files_in(store, old, new) if wanted(pair.path)]
    # Of git's bookkeeping, only the loss of history is worth a line.
    lost = {p.path.rpartition("objects/")[0] for p in pairs if _is_lost_object(p)}
    found = [Change(_shown(f"{git}objects"), "changed", "Objects were removed.\n") for git in lost]
    pairs = [pair for pair in pairs if not git_files.is_bookkeeping(pair.path)]
    gone = {p.was: p.path for p in pairs if p.was and not p.now and store.text(p.was) != b""}
    gone = {entry: path for entry, path in gone.items() if not entry.is_folder}
    renamed = {p.path: gone.pop(p.now) for p in pairs if p.now and not p.was and p.now in gone}
    sources = {*renamed.values()}
    for path, was, now in pairs:
        if path in renamed and now:
            found.append(Change(_shown(path), "renamed", f"from {_shown(renamed[path])}\n"))
        elif now or path not in sources:
            kind = "changed" if was and now else "added" if now else "deleted"
            found.append(Change(_shown(path), kind, _patch(store, was, now)))
    return sorted(found, key=lambda change: change.path)


def _is_lost_object(pair: Pair) -> bool:
    is_object = (git_files.inner(pair.path) or "").startswith("objects/")
    return is_object and pair.now is None and bool(pair.was and pair.was.is_file)


def _shown(path: str) -> str:
    return os.fsencode(path).decode(errors="backslashreplace")


def _patch(store: Store, was: Entry | None, now: Entry | None) -> str:
    modes = list(dict.fromkeys(entry.mode for entry in (was, now) if entry))
    head = ""
    if len(modes) > 1 or (now and not was and now.mode != 0o100644):
        head = "mode " + " to ".join(f"{mode:06o}" for mode in modes) + "\n"
    if any(entry and entry.is_folder for entry in (was, now)) or (was and now and was.id == now.id):
        return head
    old, new = store.text(was), store.text(now)
    if old is None or new is None:
        return f"{head}Binary or large, so not shown.\n"
    _, start, hunks = pygit2.Patch.create_from(old, new).data.partition(b"\n@@ ")
    return head + (start[1:] + hunks).decode(errors="backslashreplace")
