"""Finds the fields of a value that were left to their defaults, as `_core.defaults` lists them."""

from collections.abc import Iterator
from decimal import Decimal
from typing import Any, NamedTuple

from ...._core.records import defaults, notes
from ...._core.records.notes import MISSING
from ...._core.records.types import Json
from . import records, shapes
from .classes import is_model, is_record

_EMPTY = (list, dict, set, frozenset, tuple, str, bytes, int, float, Decimal)


class Place(NamedTuple):
    """A value somewhere inside another one."""

    path: str
    value: Any
    view: Json
    is_default: bool = False  # it has its default, passed or not
    is_unpassed: bool = False  # as far as its record can tell
    is_optional: bool = False


def listed(value: Any, view: Json, path: str) -> Iterator[str]:
    """What a call lists for the argument at `path`.

    A value from a factory such as `uuid4` is new each time, and may be all that tells two calls
    apart. So it counts, unless the other call has no such field.
    """
    for place in places(value, view, path):
        if place.is_default and place.is_unpassed:
            yield place.path
        elif place.is_default or place.is_unpassed:
            yield defaults.OPTIONAL + place.path
        if isinstance(place.value, Decimal):
            yield defaults.DECIMAL + place.path


def places(value: Any, view: Json, path: str) -> Iterator[Place]:
    """The value and all that is in it. Sets, and parts that are plain JSON, are not entered."""
    yield Place(path, value, view)
    yield from _inside(value, view, path)


def _inside(value: Any, view: Json, path: str) -> Iterator[Place]:
    if isinstance(value, set | frozenset) or shapes.is_json(value):
        return
    flags = _flags(value, view) if is_record(type(value)) else {}
    for step, part in (shapes.parts(value, view) or {}).items():
        if step.startswith(notes.KEY):
            continue
        inner = path if step == notes.ROOT else f"{path}/{step}"
        shown = (
            view.get(step, MISSING) if part.view is MISSING and type(view) is dict else part.view
        )
        if shown is not MISSING:
            yield Place(inner, part.value, shown, *flags.get(step, ()))
            yield from _inside(part.value, shown, inner)


def _flags(record: Any, view: Json) -> dict[str, tuple[bool, bool, bool]]:
    kind, state, unset = type(record), records.state(record), records.unset(record)
    hidden = records.private(kind)
    declared = hidden if records.is_root(kind) else records.fields(kind) | hidden
    steps, flags = shapes.record_steps(kind, declared, view), {}
    for name in (name for name in declared if name in state):
        field, item = declared[name], state[name]
        is_default = _has_default(field, item)
        if name in unset and field.default is not MISSING and _cannot_change(item):
            is_default = True  # the default that it had when it was stored
        is_unpassed = name in unset if is_model(kind) and name not in hidden else is_default
        flags[steps[name]] = is_default, is_unpassed, field.default is not MISSING
    return flags


def _cannot_change(value: Any) -> bool:
    return type(value).__hash__ is not None and not is_record(type(value))


def _has_default(field: records.Field, value: Any) -> bool:
    """No factory of the user's is called: it may count, or give something else each time."""
    if field.factory is None:
        return field.default is not MISSING and _equal(value, field.default)
    if field.factory is not type(value):
        return False
    if not is_record(type(value)):
        return field.factory in _EMPTY and not value
    state = records.state(value)
    declared = records.fields(type(value)) | records.private(type(value))
    return not records.extras(value) and all(
        name in declared and _has_default(declared[name], item) for name, item in state.items()
    )


def _equal(value: Any, default: Any) -> bool:
    if {type(value), type(default)} <= {int, float, Decimal}:
        return bool(value == default)
    return shapes.alike(value, default)
