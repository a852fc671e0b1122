"""Makes a value from its plain JSON, its notes, and what its annotation makes of that JSON."""

import copy
import enum
from typing import Any

from ...._core.records import notes
from ...._core.records.notes import MISSING, Notes
from ...._core.records.types import Json
from . import leaves, records, sdk, shapes
from .classes import Classes, is_named_tuple, is_record
from .errors import Unfit

JSON = "json"  # the kind of a value that is its own JSON


def rebuild(view: Json, found: Notes, base: Any, classes: Classes) -> Any:
    """`base` is `MISSING` if the JSON never fitted the annotation."""
    return _Reader(found, classes).read("", view, base)


def read_leaf(kind: str, detail: str, data: Json, classes: Classes) -> Any:
    """A value that has no parts with notes of their own."""
    if kind == JSON:
        return data
    if kind in sdk.KINDS:
        return sdk.read(kind, detail, data, classes)
    if kind in leaves.KINDS:
        return leaves.read(kind, detail, data)
    if kind != notes.CLASS:
        raise Unfit(f"it is of the kind {kind!r}, which needs a later version of Onceward")
    return _member(classes.find(detail), data)


def _member(kind: Any, data: Json) -> Any:
    if issubclass(kind, enum.Flag):
        return kind(data)
    for member in kind:
        if shapes.alike(shapes.view_of(member), data):
            return member
    raise Unfit(f"{kind.__name__} no longer has its member. Put that back")


class _Reader:
    def __init__(self, found: Notes, classes: Classes) -> None:
        self._notes = found
        self._classes = classes
        self._found: dict[str, type] = {}
        self._steps: dict[str, dict[str, None]] = {}  # from each path, towards further notes
        for path in found:
            while path:
                path, _, step = path.rpartition("/")
                self._steps.setdefault(path, {})[step] = None

    def read(self, path: str, view: Json, base: Any) -> Any:
        note = self._notes.get(path, {})
        if notes.DATA in note:
            view, base = copy.deepcopy(note[notes.DATA]), MISSING
        kind, detail = notes.kind_of(note)
        if not (kind or notes.UNSET in note or path in self._steps):
            return view if base is MISSING else base
        if kind == notes.CLASS:
            if detail not in self._found:
                self._found[detail] = self._classes.find(detail)
            return self._instance(self._found[detail], path, view, base)
        if not kind:
            return self._like_base(path, view, base)
        if kind in shapes.SEQUENCES:
            return shapes.SEQUENCES[kind](self._items(path, view, base))
        if kind in shapes.MAPPINGS:
            return shapes.MAPPINGS[kind](self._mapping(path, view, base))
        return read_leaf(kind, detail, view, self._classes)

    def _like_base(self, path: str, view: Json, base: Any) -> Any:
        kind = type(base)
        if is_record(kind) or is_named_tuple(kind):
            return self._instance(kind, path, view, base)
        if kind in (dict, list) and kind is type(view):
            return (self._mapping if kind is dict else self._items)(path, view, base)
        raise Unfit("its annotation no longer gives the kind of object that was stored")

    def _instance(self, kind: Any, path: str, view: Json, base: Any) -> Any:
        if is_record(kind):
            return self._record(kind, path, view, base)
        if not is_named_tuple(kind):
            return _member(kind, view)
        items = self._items(path, view, base)
        try:
            items += [kind._field_defaults[name] for name in kind._fields[len(items) :]]
        except KeyError as error:
            raise Unfit(
                f"it lacks the field {error} of {kind.__name__}. Give that a default"
            ) from None
        return kind._make(items)

    def _items(self, path: str, view: Json, base: Any) -> list[Any]:
        bases = shapes.bases(base, view) or {}
        return [
            self.read(f"{path}/{number}", item, bases.get(str(number), MISSING))
            for number, item in enumerate(view)
        ]

    def _mapping(self, path: str, view: Json, base: Any) -> dict[Any, Any]:
        bases, mapping = shapes.bases(base, view) or {}, {}
        for name, item in view.items():
            step = notes.step(name)
            key = self.read(f"{path}/{notes.KEY}{step}", name, bases.get(notes.KEY + step, MISSING))
            mapping[key] = self.read(f"{path}/{step}", item, bases.get(step, MISSING))
        return mapping

    def _record(self, kind: type, path: str, view: Json, base: Any) -> Any:
        bases, views = shapes.bases(base, view) or {}, shapes.views_by_step(view)
        noted, declared = self._steps.get(path, {}), records.fields(kind)
        inherited = bases if type(base) in kind.__mro__ else {}
        hidden = [
            s.removeprefix(notes.HIDDEN) for s in (*noted, *inherited) if s.startswith(notes.HIDDEN)
        ]
        steps = shapes.record_steps(kind, (*declared, *hidden), view)

        def part(step: str) -> Any:
            known = (inherited if step.startswith(notes.HIDDEN) else bases).get(step, MISSING)
            return self.read(f"{path}/{step}", views.get(step, MISSING), known)

        state = {name: item for name, step in steps.items() if (item := part(step)) is not MISSING}
        extra = {}
        if records.allows_extras(kind) and isinstance(view, dict):
            taken = {*steps.values()}
            extra = {n: part(notes.step(n)) for n in view if notes.step(n) not in taken}
        was_unset = self._notes.get(path, {}).get(notes.UNSET, {})
        unset = [name for name in extra if name in was_unset] + [
            name
            for name, field in declared.items()
            if field.alias in was_unset or (steps[name] not in views and steps[name] not in noted)
        ]
        return records.make(kind, state, extra, unset)
