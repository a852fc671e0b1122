"""How the files of a repository's own `.git` are merged and shown, where not like any other."""

import tempfile
from pathlib import Path

import pygit2

from .._core.errors import Invalid
from .objects import Entry, Store, Tree, Writer

NAME = ".git"
_NOTES = frozenset(("COMMIT_EDITMSG", "ORIG_HEAD", "FETCH_HEAD", "AUTO_MERGE", "gc.log"))


def inner(path: str) -> str | None:
    """What follows the last `.git/` of a path."""
    _, found, rest = f"/{path}".rpartition(f"/{NAME}/")
    return rest if found else None


def is_bookkeeping(path: str) -> bool:
    """Whether it tells a person nothing that the branches and the files do not."""
    rest = inner(path) or ""
    return rest == "index" or rest in _NOTES or rest.startswith(("objects/", "logs/"))


def require_contained(folder: Path) -> None:
    """In a copy of a linked worktree or a submodule, git would change the real repository."""
    if (pointer := folder / NAME).is_file() or pointer.is_symlink():
        raise Invalid(
            f"{folder} keeps its git repository elsewhere, as a linked worktree or a submodule "
            "does, so an abort could not take a commit back. Use a clone, or the folder that has "
            "the repository."
        )


def merged(
    store: Store, writer: Writer, path: str, base: Entry | None, ours: Entry, theirs: Entry
) -> Entry | None:
    """For bookkeeping that both sides have changed. None leaves it to the usual rule."""
    rest = inner(path) or ""
    if not is_bookkeeping(path):
        return None
    if rest == "index":
        return _index(store, writer, base, ours, theirs)
    before, mine, other = map(store.text, (base, ours, theirs))
    if rest.startswith("logs/") and mine and other and mine.startswith(before or b""):
        return Entry(theirs.mode, writer.blob(other + mine[len(before or b"") :]))
    return ours if rest in _NOTES else theirs


def hides_a_branch(base: Tree, ours: Tree, theirs: Tree) -> bool:
    """Whether one side has packed its branches, so that the other's files could mask them."""

    def changed(side: Tree, name: str) -> bool:
        return side.get(name) != base.get(name)

    sides = ((ours, theirs), (theirs, ours))
    differ = ours.get("packed-refs") != theirs.get("packed-refs")
    return differ and any(changed(a, "packed-refs") and changed(b, "refs") for a, b in sides)


def _index(
    store: Store, writer: Writer, base: Entry | None, ours: Entry, theirs: Entry
) -> Entry | None:
    """Even `git status` rewrites it, so only what it has staged counts."""
    with tempfile.TemporaryDirectory(dir=store.path) as scratch:
        paths = [Path(scratch, name) for name in ("base", "ours", "theirs")]
        for path, entry in zip(paths, (base, ours, theirs), strict=True):
            if entry:
                large = store.large(entry.id)
                path.write_bytes(large.read_bytes() if large else store.read(entry.id))
        try:
            indexes = [pygit2.Index(path) for path in paths]
            before, mine, other = ({e.path: (e.id, e.mode) for e in one} for one in indexes)
            if mine == before or other == before:
                return theirs if mine == before else ours
            if any(index.conflicts for index in indexes):
                return None
            for name in before.keys() | mine.keys():
                if other.get(name) == before.get(name) != mine.get(name):
                    if name in mine:
                        indexes[2].add(pygit2.IndexEntry(name, *mine[name]))
                    else:
                        indexes[2].remove(name)
            indexes[2].write()
        except (pygit2.GitError, OSError, ValueError):
            return None  # such as a split or a sparse one
        return Entry(theirs.mode, writer.blob(paths[2].read_bytes()))
