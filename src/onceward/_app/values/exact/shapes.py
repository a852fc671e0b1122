"""Walks a value beside its plain JSON, and says whether two values are alike."""

import enum
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from functools import partial
from types import MappingProxyType
from typing import Any, NamedTuple

from ...._core.records import notes
from ...._core.records.identity import canonical
from ...._core.records.notes import MISSING
from ...._core.records.types import Json
from ...declare.secret_marks import is_secret
from . import leaves, records, sdk
from .classes import is_named_tuple, is_record
from .errors import Unfit

SCALARS = frozenset({str, int, float, bool, type(None)})
_FACTORIES: tuple[Any, ...] = (list, set, dict, int, float)
SEQUENCES: dict[str, Callable[..., Any]] = {
    kind.__name__: kind for kind in (list, tuple, set, frozenset, deque)
}
MAPPINGS: dict[str, Callable[..., Any]] = {
    **{kind.__name__: kind for kind in (dict, OrderedDict, Counter, MappingProxyType)},
    **{f"defaultdict_{k.__name__}": partial(defaultdict, k) for k in _FACTORIES},
}
_CONTAINERS = SEQUENCES | MAPPINGS
_MOST_TOUCHED = 100_000


class Part(NamedTuple):
    """One item or field of a value, with its plain JSON, which may be `MISSING`."""

    value: Any
    view: Json


def container_kind(value: Any) -> str | None:
    """Its name in `SEQUENCES` or `MAPPINGS`."""
    kind = type(value)
    if kind is defaultdict:
        names = (f"defaultdict_{k.__name__}" for k in _FACTORIES if k is value.default_factory)
        return next(names, None)
    name = kind.__name__
    return name if kind is _CONTAINERS.get(name) else None


def _is_mapping(value: Any) -> bool:
    return isinstance(value, dict | MappingProxyType)


def _is_sequence(value: Any) -> bool:
    return isinstance(value, list | tuple | deque)


def is_json(value: Any, depth: int = 100) -> bool:
    """Whether it is made only of the types that JSON has."""
    if type(value) is dict and depth:
        return all(type(name) is str and is_json(item, depth - 1) for name, item in value.items())
    if type(value) is list and depth:
        return all(is_json(item, depth - 1) for item in value)
    return type(value) in SCALARS


def parts(value: Any, view: Json) -> dict[str, Part] | None:
    """What a container or a record holds, by step. None if the JSON does not have its shape."""
    if is_record(type(value)):
        return _of_record(value, view)
    if _is_mapping(value) and isinstance(view, dict) and len(value) == len(view):
        keys = view if value.keys() == view.keys() and is_json(list(value)) else value
        found = {}
        for key, (name, item) in zip(keys, view.items(), strict=True):
            found[notes.KEY + notes.step(name)] = Part(key, name)
            found[notes.step(name)] = Part(value[key], item)
        return found
    if not isinstance(view, list):
        return None
    if isinstance(value, set | frozenset):
        members = sorted((Part(m, view_of(m)) for m in value), key=lambda p: canonical(p.view))
        if [member.view for member in members] != view:
            return None
        value = [member.value for member in members]
    if _is_sequence(value) and len(value) == len(view):
        return {str(n): Part(*pair) for n, pair in enumerate(zip(value, view, strict=True))}
    return None


def bases(base: Any, view: Json) -> dict[str, Any] | None:
    """What the annotation made of each part of this JSON. A set's members have no places."""
    found = None if isinstance(base, set | frozenset) else parts(base, view)
    return None if found is None else {step: part.value for step, part in found.items()}


def record_steps(kind: type, names: Iterable[str], view: Json) -> dict[str, str]:
    """The step to each of these fields or attributes, in a record that has this JSON."""
    declared, shown = records.fields(kind), view if isinstance(view, dict) else {}

    def step(name: str) -> str:
        if name == "root" and records.is_root(kind):
            return notes.ROOT
        field = declared.get(name)
        return notes.step(field.alias) if field and field.alias in shown else notes.HIDDEN + name

    return {name: step(name) for name in names}


def views_by_step(view: Json) -> dict[str, Json]:
    """The JSON that each step of a record may lead to."""
    shown = view if isinstance(view, dict) else {}
    return {notes.step(name): item for name, item in shown.items()} | {notes.ROOT: view}


def _of_record(record: Any, view: Json) -> dict[str, Part] | None:
    if view is MISSING:
        return None
    state, views = records.state(record), views_by_step(view)
    steps = record_steps(type(record), state, view)
    items = {notes.step(name): item for name, item in records.extras(record).items()}
    items |= {steps[name]: item for name, item in state.items()}
    return {step: Part(item, views.get(step, MISSING)) for step, item in items.items()}


def view_of(value: Any) -> Json:
    """Plain JSON for a value or a part that pydantic gives none for."""
    kind = type(value)
    if kind in SCALARS:
        return value
    if isinstance(value, enum.Enum):
        return view_of(value.value)
    if written := leaves.written(value):
        return written[1]
    if apart := sdk.taken_apart(value):
        return view_of(apart[1])
    if is_record(kind):
        state, declared = records.state(value), records.fields(kind)
        if records.is_root(kind):
            return view_of(state["root"])
        shown = {f.alias: state[n] for n, f in declared.items() if n in state and not f.excluded}
        return view_of(records.extras(value) | shown)
    if not (container_kind(value) or is_named_tuple(kind)):
        raise unknown(value)
    if not _is_mapping(value):
        views = [view_of(item) for item in value]
        return sorted(views, key=canonical) if isinstance(value, set | frozenset) else views
    view = {_key_text(key): view_of(item) for key, item in value.items()}
    if len(view) < len(value):
        raise Unfit("two keys of a mapping are the same once written as text")
    return view


def _key_text(key: Any) -> str:
    view = view_of(key)
    return view if isinstance(view, str) else canonical(view)


def unknown(value: Any) -> Unfit:
    name = type(value).__name__
    if is_secret(type(value)):
        return Unfit(
            f"a secret in it ({name}) would not be hidden, or would not come back as it was. "
            "Annotate it with its type, or leave it out with omit="
        )
    return Unfit(
        f"an object of type {name} would not come back as it is. Use its data in a dict, a "
        "dataclass or a model; or, for an argument, leave it out with omit="
    )


def alike(one: Any, other: Any) -> bool:
    """Whether two values are equal, type for type, and in all that `==` overlooks."""
    kind = type(one)
    if kind is not type(other):
        return False
    if kind in SCALARS or one is other:
        return one is other or bool(one == other)
    if kind is dict and {*map(type, one), *map(type, other)} <= {str}:
        return one.keys() == other.keys() and all(map(alike, one.values(), map(other.get, one)))
    if kind not in (dict, list):
        if apart := sdk.taken_apart(one):
            return alike(apart, sdk.taken_apart(other))
        if is_record(kind):
            return all(
                alike(read(one), read(other))
                for read in (records.unset, records.state, records.extras)
            )
    if _is_mapping(one) or isinstance(one, set | frozenset):
        twins = {key: key for key in other}
        return (
            len(one) == len(other)
            and container_kind(one) == container_kind(other)
            and (kind is not OrderedDict or list(one) == list(other))
            and all(alike(key, twins.get(key, MISSING)) for key in one)
            and (not _is_mapping(one) or all(alike(one[key], other[key]) for key in one))
        )
    if _is_sequence(one):
        is_bounded_alike = kind is not deque or one.maxlen == other.maxlen
        return is_bounded_alike and len(one) == len(other) and all(map(alike, one, other))
    if is_secret(kind):
        return alike(one.get_secret_value(), other.get_secret_value())
    has_equality = any("__eq__" in vars(parent) for parent in kind.__mro__[:-1])
    if not has_equality and hasattr(one, "__dict__") and not callable(one):
        return alike(vars(one), vars(other))
    return leaves.alike(one, other)


def is_given_by(value: Any, opened: Any) -> bool:
    """Whether a value needs no notes, if reading its plain JSON gives `opened`.

    State that the JSON leaves out needs them even at its default: a deploy may change that, and
    JSON with no notes is taken to be the same argument whatever that state is.
    """
    return alike(value, opened) and not _hides(value)


def _hides(value: Any) -> bool:
    kind = type(value)
    if kind in SCALARS:
        return False
    if container_kind(value) or is_named_tuple(kind):
        return any(map(_hides, value.values() if _is_mapping(value) else value))
    return is_record(kind) and (
        bool(records.private(kind))
        or any(field.excluded for field in records.fields(kind).values())
        or _hides(records.state(value))
    )


def touch(value: Any) -> None:
    """Asks all that is in a value for its class, at which a placeholder raises `Held`."""
    waiting = [value]
    for _ in range(_MOST_TOUCHED):
        if not waiting:
            return
        item = waiting.pop()
        if _is_mapping(item):
            waiting += item.values() if len(waiting) < _MOST_TOUCHED else ()
        elif _is_sequence(item) or isinstance(item, set | frozenset):
            waiting += item if len(waiting) < _MOST_TOUCHED else ()
        elif is_record(type(item)):
            waiting += [records.state(item), records.extras(item)]
