"""The stored form of a value: its plain JSON, with notes on whatever that JSON alone would lose.

Most values need no notes. The others carry them in one extra entry, so that every path into the
plain JSON, such as a secret's mark, leads to the same place with them and without them.

Notes are keyed by path. A note keeps names in its keys, and only the value's own data in its
values, because everything among the values of a secret argument is treated as a secret.
"""

from collections.abc import Callable, Mapping
from typing import Any, Final, TypeAlias

from .masking import path as _escaped
from .types import Json

Note: TypeAlias = dict[str, Json]
Notes: TypeAlias = dict[str, Note]

TAG = "$onceward"
_IN_LIST, _AROUND = f"{TAG}:list", f"{TAG}:value"

# The keys of a note.
KIND = "as "  # followed by what to make of the JSON at this path
DATA = "="  # what to make it of instead, where the plain JSON lacks it
UNSET = "unset"  # the fields of a model that nobody set
UNCHECKED = "unchecked"  # at the root: the plain JSON never fitted the annotation

CLASS = "class"  # the kind of an instance of the class whose name follows

# Steps of a path that lead to nothing in the plain JSON. Escaping keeps real keys apart from them.
HIDDEN = "~."  # followed by the name of an excluded field or of an attribute
KEY = "~k"  # followed by the step of the item whose key this is
ROOT = "~r"  # the content of a root model, which has the same JSON as the model

MISSING: Final[Any] = object()


def step(name: str | int) -> str:
    """A key or an index as one step of a path."""
    text = str(name)
    return _escaped(text) if "/" in text or "~" in text else text


def attached(view: Json, notes: Notes) -> Json:
    """The stored form of this plain JSON with these notes."""
    if isinstance(view, list):
        return [*view, {_IN_LIST: notes}]
    if isinstance(view, dict) and not any(name.startswith(TAG) for name in view):
        return {**view, TAG: notes}
    return {"value": view, _AROUND: notes}


def split(stored: Json) -> tuple[Json, Notes]:
    """The plain JSON of one stored value, and its notes if it has any."""
    if isinstance(stored, dict):
        if _are_notes(stored.get(TAG)):
            return {name: item for name, item in stored.items() if name != TAG}, stored[TAG]
        if _are_notes(stored.get(_AROUND)) and stored.keys() == {"value", _AROUND}:
            return stored["value"], stored[_AROUND]
    elif isinstance(stored, list) and stored:
        last = stored[-1]
        if isinstance(last, dict) and len(last) == 1 and _are_notes(last.get(_IN_LIST)):
            return stored[:-1], last[_IN_LIST]
    return stored, {}


def _are_notes(found: Json) -> bool:
    return (
        isinstance(found, dict)
        and "" in found
        and all(isinstance(note, dict) for note in found.values())
    )


def plain(stored: Json) -> Json:
    """The plain JSON view of a stored value, or of a list or a mapping of stored values."""
    view, notes = split(stored)
    if notes:
        return view
    if isinstance(stored, dict):
        return {name: plain(item) for name, item in stored.items()}
    if isinstance(stored, list):
        return [plain(item) for item in stored]
    return stored


def with_data(stored: Json) -> Json:
    """The plain JSON with the data that only the notes hold, such as an excluded field's."""
    view, notes = split(stored)
    edits = {
        path: _constant(note[DATA])
        for path, note in notes.items()
        if DATA in note and f"/{KEY}" not in path
    }
    return edited(view, edits)


def _constant(data: Json) -> Callable[[Json], Json]:
    return lambda _: data


def kind_of(note: Note) -> tuple[str, str]:
    """What a note says to make, and the detail such as a class or a zone; or two empty texts."""
    text = next((name.removeprefix(KIND) for name in note if name.startswith(KIND)), "")
    kind, _, detail = text.partition(" ")
    return kind, detail


def edited(tree: Json, edits: Mapping[str, Callable[[Json], Json]]) -> Json:
    """A copy in which each path has what its function returns. `MISSING` stands for nothing."""
    plan: dict[str | None, Any] = {}
    for path, edit in edits.items():
        node = plan
        for name in _names(path):
            node = node.setdefault(name, {})
        node[None] = edit
    return _apply(tree, plan)


def _names(path: str) -> list[str]:
    steps = (part for part in path.split("/")[1:] if part != ROOT)
    return [part.replace("~1", "/").replace("~0", "~") for part in steps]


def _apply(tree: Json, plan: dict[str | None, Any]) -> Json:
    tree = plan[None](tree) if None in plan else tree
    inner = {name: node for name, node in plan.items() if name is not None}
    if not inner or tree is MISSING:
        return tree
    if isinstance(tree, list):
        tree = [_apply(v, inner.pop(str(n))) if str(n) in inner else v for n, v in enumerate(tree)]
    fields = tree if isinstance(tree, dict) else {}
    changed = {name: _apply(fields.get(name, MISSING), node) for name, node in inner.items()}
    if isinstance(tree, dict):
        return {name: item for name, item in (tree | changed).items() if item is not MISSING}
    added = {name: item for name, item in changed.items() if item is not MISSING}
    return {"": tree, **added} if added else tree


def carried_over(old: Json, new: Json) -> Json:
    """A correction that was typed as plain JSON, with the notes of the value that it corrects.

    Otherwise correcting one field would turn the bytes beside it into text, and reset the fields
    that the person was never shown.
    """
    (before, notes), (after, own) = split(old), split(new)
    if own or not notes:
        return new
    if before == after:
        return old
    kept: Notes = {}
    for path in sorted(notes, key=len):
        if (note := _carried(notes[path], path, before, after)) is not None:
            kept[path] = note
    return attached(after, {"": {}} | kept) if any(kept.values()) else new


def _carried(note: Note, path: str, before: Json, after: Json) -> Note | None:
    for name in _names(path):
        if before == after:
            return note
        if type(before) is not type(after) or not isinstance(before, dict | list):
            return None
        if name.startswith(HIDDEN):
            return None if name.removeprefix(HIDDEN) in after else note
        if name.startswith(KEY):
            return note if name.removeprefix(KEY) in after else None
        before, after = _item(before, name), _item(after, name)
        if after is MISSING:
            return None
    if before == after:
        return note
    if DATA in note or type(before) is not type(after):
        return None
    if UNSET in note and isinstance(before, dict):
        untouched = [n for n in note[UNSET] if before.get(n, MISSING) == after.get(n, MISSING)]
        return note | {UNSET: dict.fromkeys(untouched, True)}
    return note


def _item(tree: Json, name: str) -> Json:
    if isinstance(tree, dict):
        return tree.get(name, MISSING)
    return tree[int(name)] if name.isdigit() and int(name) < len(tree) else MISSING
