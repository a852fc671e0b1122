"""Merges two snapshots that have both moved on from a third. No side's change is ever dropped.

Lines that conflict stand between markers. In any other conflict the folder's version stays, and
the workspace's is put beside it. So the files themselves say whether a conflict is mended.
"""

import re
from typing import NamedTuple

import pygit2
from pygit2.enums import FileMode

from . import git_files
from .changes import files_in
from .objects import Entry, Store, Tree, Writer

BESIDE = ".onceward-conflict"

_OURS, _THEIRS = "onceward workspace", "onceward folder"
_MARKER = re.compile(rf"^(<{{7}} {_OURS}|>{{7}} {_THEIRS})\r?$".encode(), re.MULTILINE)
_EMPTY_FILE = 0o100644


class Merged(NamedTuple):
    tree: bytes
    conflicts: list[str]


def merge(store: Store, base: bytes, ours: bytes, theirs: bytes, forced: bool = False) -> Merged:
    """One that is `forced` takes our whole file wherever there is a conflict."""
    if base in (ours, theirs) or ours == theirs:
        return Merged(theirs if base == ours else ours, [])
    with store.writing() as writer:
        merger = _Merger(store, writer, forced)
        tree = writer.tree(merger.trees("", *map(store.tree, (base, ours, theirs))))
    return Merged(tree, merger.conflicts)


def unmended(store: Store, base: bytes, tree: bytes) -> list[str]:
    """The paths at which an earlier merge has left a conflict that is still there."""
    found = []
    for path, was, now in files_in(store, base, tree):
        if now and not was and (mark := re.search(rf"{re.escape(BESIDE)}(/|$)", path)):
            found.append(path[: mark.start()])
        elif now and now.is_file and git_files.inner(path) is None:
            before, after = (len(_MARKER.findall(store.text(e) or b"")) for e in (was, now))
            found += [path] if after > before else []
    return list(dict.fromkeys(found))


class _Merger:
    def __init__(self, store: Store, writer: Writer, forced: bool) -> None:
        self._store, self._writer, self._forced = store, writer, forced
        self.conflicts: list[str] = []

    def trees(self, within: str, base: Tree, ours: Tree, theirs: Tree) -> Tree:
        merged: dict[str, Entry] = {}
        is_git = f"/{within}".endswith(f"/{git_files.NAME}/") and not self._forced
        hidden = "packed-refs" if is_git and git_files.hides_a_branch(base, ours, theirs) else None
        for name in sorted(ours.keys() | theirs.keys(), reverse=True):
            path, mine, other = within + name, ours.get(name), theirs.get(name)
            entry = False if name == hidden else self._entries(path, base.get(name), mine, other)
            if entry is False:
                self.conflicts.append(path)
            if entry is False and self._forced:
                entry = mine
            elif entry is False:
                beside = name + BESIDE
                while beside in merged:
                    beside += BESIDE
                merged[beside] = mine or Entry(_EMPTY_FILE, self._writer.blob(b""))
                entry = other
            if isinstance(entry, Entry):
                merged[name] = entry
        return merged

    def _entries(
        self, path: str, base: Entry | None, ours: Entry | None, theirs: Entry | None
    ) -> Entry | bool | None:
        """False if they cannot be made one."""
        if ours == theirs or base in (ours, theirs):
            return theirs if base == ours else ours
        there = [entry for entry in (ours, theirs) if entry]
        if all(e.is_folder for e in there) and (there[1:] or (base and base.is_folder)):
            inner = self.trees(f"{path}/", *map(self._store.inside, (base, ours, theirs)))
            mode = there[0].mode if base and there[-1].mode == base.mode else there[-1].mode
            return Entry(mode, self._writer.tree(inner)) if inner or there[1:] else None
        if not (ours and theirs and ours.is_file and theirs.is_file):
            return False
        base = base if base and base.is_file else None
        if own_way := git_files.merged(self._store, self._writer, path, base, ours, theirs):
            return own_way
        modes = {ours.mode, theirs.mode} - {base.mode if base else 0} or {ours.mode}
        if len(modes) > 1:
            return False
        ids = {ours.id, theirs.id} - {base.id if base else b""} or {ours.id}
        id = ids.pop() if len(ids) == 1 else self._lines(path, base, ours, theirs)
        return Entry(modes.pop(), id) if id else False

    def _lines(self, path: str, base: Entry | None, ours: Entry, theirs: Entry) -> bytes | None:
        git, sides = self._store.git, []
        for label, entry in (("base", base), (_OURS, ours), (_THEIRS, theirs)):
            if (text := self._store.text(entry)) is None:
                return None
            # pygit2 takes the result for UTF-8. This way, any bytes come back as they were.
            id = git.create_blob(text.decode("latin-1").encode())
            sides.append(pygit2.IndexEntry(label, id, FileMode.BLOB))
        result = git.merge_file_from_index(sides[0], sides[1], sides[2])
        if isinstance(result, str):
            raise TypeError("This pygit2 is too old.")
        if not result.automergeable:
            if self._forced or git_files.inner(path) is not None:
                return None
            self.conflicts.append(path)
        return self._writer.blob((result.contents or "").encode("latin-1"))
