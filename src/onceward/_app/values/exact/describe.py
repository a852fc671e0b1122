"""Writes the notes for a value: how it differs from what its annotation makes of its JSON.

That reading, the base, supplies all that it gets right. So a note names no class that the
annotation gives, holds no secret, and needs no knowledge of the types that pydantic has.
"""

import enum
import math
from contextlib import suppress
from typing import Any

from ...._core.records import notes
from ...._core.records.notes import MISSING, Note, Notes
from ...._core.records.types import Json
from . import leaves, records, sdk, shapes
from .classes import Classes, is_data, is_record, name_of
from .errors import Unfit
from .rebuild import JSON, read_leaf


def describe(value: Any, view: Json, base: Any, classes: Classes) -> Notes:
    """`base` is `MISSING` if the JSON does not fit the annotation."""
    writer = _Writer(classes)
    writer.write("", value, view, base)
    return {"": {}} | {path: note for path, note in writer.notes.items() if note}


class _Writer:
    def __init__(self, classes: Classes) -> None:
        self.notes: Notes = {}
        self._classes = classes

    def write(self, path: str, value: Any, view: Json, base: Any) -> None:
        if shapes.is_given_by(value, view if base is MISSING else base):
            return
        note = self.notes[path] = {}
        if leaf := _as_leaf(value):
            note |= self._of_leaf(value, view, *leaf)
            return
        kind = type(value)
        container = f"{notes.CLASS} {name_of(kind)}" if is_data(kind) else None
        if not (container := container or shapes.container_kind(value)):
            raise shapes.unknown(value)
        if (parts := shapes.parts(value, view)) is None:
            view = note[notes.DATA] = shapes.view_of(value)
            parts, base = shapes.parts(value, view) or {}, MISSING
        bases = shapes.bases(base, view)
        is_same_class = is_data(kind) and kind is type(base) and bases is not None
        if not is_same_class:
            note[notes.KIND + container] = True
        if is_record(kind):
            note[notes.UNSET] = dict.fromkeys(records.unset_keys(value), True)
        for step, part in parts.items():
            known = (bases or {}).get(step, MISSING)
            if part.view is MISSING and _is_field(kind, step) and self._wrote(path, step, part):
                continue
            self.write(f"{path}/{step}", part.value, part.view, known)

    def _wrote(self, path: str, step: str, part: shapes.Part) -> bool:
        """Keeps an excluded field even if it has its default, which a deploy may change."""
        attempt = _Writer(self._classes)
        with suppress(Unfit):
            attempt.write(f"{path}/{step}", part.value, MISSING, MISSING)
            self.notes |= attempt.notes
            return True
        return False

    def _of_leaf(self, value: Any, view: Json, kinds: list[str], data: Json) -> Note:
        for kind in kinds if view is not MISSING else ():
            note: Note = {notes.KIND + kind: True}
            with suppress(Exception):  # this JSON is not of that kind
                if shapes.alike(value, read_leaf(*notes.kind_of(note), view, self._classes)):
                    return note
        return {notes.KIND + kinds[-1]: True, notes.DATA: data}


def _is_field(kind: type, step: str) -> bool:
    return is_record(kind) and step.removeprefix(notes.HIDDEN) in records.fields(kind)


def _as_leaf(value: Any) -> tuple[list[str], Json] | None:
    if type(value) is float and not math.isfinite(value):
        raise Unfit(f"JSON has no {value}")
    if type(value) in shapes.SCALARS:
        return [JSON], value
    if isinstance(value, enum.Enum):
        return [f"{notes.CLASS} {name_of(type(value))}"], shapes.view_of(value)
    if apart := sdk.taken_apart(value):
        return [apart[0]], shapes.view_of(apart[1])
    return leaves.written(value)
