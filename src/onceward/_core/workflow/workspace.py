"""A workspace as its workflow's records have it, and the effect that commits it."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..effect.contract import applying, is_apply
from ..errors import Invalid
from ..records.identity import Request, digest, shorten
from ..records.types import Json
from .flow import Change, diff_of
from .state import Opened as Opened
from .state import Staged

LONGEST_DIFF = 200_000  # characters that the ledger keeps
MOST_NAMED = 1000  # of the changed files

_SNAPSHOT = re.compile(r"([0-9a-f]{16}):([0-9]{1,9})")


class Wanted(NamedTuple):
    folder: str
    keep: float = 0.0
    approval: bool = False
    start: str | None = None  # a snapshot


def split_snapshot(id: str) -> tuple[str, int]:
    """Its workspace, and its number."""
    if not (isinstance(id, str) and (found := _SNAPSHOT.fullmatch(id))):
        raise Invalid(f"{shorten(repr(id))} is no id of a snapshot. Take one from app.snapshots().")
    return found[1], int(found[2])


def within_limit(changes: Sequence[Change], most: int = LONGEST_DIFF) -> str:
    """A diff in which no large change crowds out the others, and which says what it lacks."""
    shown, room = list(changes[:MOST_NAMED]), most
    for left, n in enumerate(sorted(range(len(shown)), key=lambda n: len(shown[n].patch))):
        change, share = shown[n], room // (len(shown) - left)
        room -= min(len(change.patch), share)
        if (over := len(change.patch) - share) > 0:
            patch = f"{change.patch[:share]}\n[{over:,} more characters are not shown]\n"
            shown[n] = Change(change.path, change.kind, patch)
    more = len(changes) - len(shown)
    return diff_of(shown) + (f"[{more:,} more files are not shown]\n" if more else "")


def has_diff(args: Json) -> bool:
    """Whether a commit's arguments are whole, and neither pruned nor erased."""
    return isinstance(args, dict) and isinstance(args.get("diff"), str) and "folder" in args


def without_diff(tool: str, args: Json) -> Json:
    """A commit's arguments, for a page that shows its diff apart."""
    return {"folder": args["folder"]} if is_apply(tool) and has_diff(args) else args


def staged_commit(
    opened: Opened,
    tenant: str | None,
    base: str,
    tree: str,
    changes: Sequence[Change],
    masked: Callable[[str], str],
) -> Staged:
    hidden = [Change(one.path, one.kind, masked(one.patch)) for one in changes]
    args = {"folder": opened.folder, "workspace": opened.id, "base": base, "tree": tree}
    args["diff"] = within_limit(hidden)
    why = f"it changes the files in {opened.folder}" if opened.approval else None
    request = Request(applying(opened.site), opened.id, args, approval=why, fixed=tuple(args))
    request = request._replace(tenant=tenant)
    return Staged(digest("workspace", opened.id), request)
