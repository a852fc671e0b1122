"""Which of a function's arguments are secret: those it names, and pydantic's secret types."""

import dataclasses
import typing
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from ..._core.errors import Invalid
from ..._core.records.identity import shorten
from ..._core.safety.secrets import EVERY

Steps = tuple[str, ...]


def named(owner: str, option: Any) -> list[str]:
    """Reads `secret=`."""
    names = [option] if isinstance(option, str) else option
    if not (isinstance(names, list | tuple) and all(isinstance(name, str) for name in names)):
        raise Invalid(
            f"secret of {owner} must be an argument's name or a list of names, "
            f"not {shorten(repr(option))}."
        )
    return list(names)


def is_secret(kind: Any) -> bool:
    return hasattr(kind, "get_secret_value")


def places(annotation: Any, outer: tuple[Any, ...] = ()) -> Iterator[Steps]:
    """Where the stored form of such a value holds a secret type."""
    if not _reaches_one(annotation, {}):
        return
    # No path spells out every depth of a type that contains itself.
    if annotation in outer or is_secret(typing.get_origin(annotation) or annotation):
        yield ()
        return
    for step, kind in _inner(annotation):
        yield from ((*step, *steps) for steps in places(kind, (*outer, annotation)))


def _reaches_one(annotation: Any, seen: dict[int, Any]) -> bool:
    if id(annotation) in seen:
        return False
    seen[id(annotation)] = annotation
    return is_secret(typing.get_origin(annotation) or annotation) or any(
        _reaches_one(kind, seen) for _, kind in _inner(annotation)
    )


def _inner(annotation: Any) -> list[tuple[Steps, Any]]:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is typing.Annotated:
        return [((), arguments[0])]
    if origin:
        is_collection = isinstance(origin, type) and issubclass(origin, Collection)
        return [((EVERY,) * is_collection, kind) for kind in arguments]
    try:
        return _fields(annotation)
    except NameError:
        return []  # a secret that is missed here is refused when it is to be stored


def _fields(kind: Any) -> list[tuple[Steps, Any]]:
    if type(kind).__name__ == "TypeAliasType":
        return [((), kind.__value__)]
    if not isinstance(kind, type):
        return []
    if fields := getattr(kind, "__pydantic_fields__", None):
        is_root = getattr(kind, "__pydantic_root_model__", False)
        return [
            (() if is_root else (field.serialization_alias or name,), field.annotation)
            for name, field in fields.items()
        ]
    if not (dataclasses.is_dataclass(kind) or issubclass(kind, dict | tuple)):
        return []
    hints = typing.get_type_hints(kind)
    return [((EVERY if issubclass(kind, tuple) else name,), hint) for name, hint in hints.items()]


def held_in(value: Any) -> Iterator[Any]:
    """What the secret types inside a value stand for. It must not contain itself."""
    if is_secret(type(value)):
        yield value.get_secret_value()
        return
    inner: Any = ()
    if isinstance(value, Mapping):
        inner = (*value, *value.values())
    elif isinstance(value, list | tuple | set | frozenset):
        inner = value
    elif hasattr(type(value), "model_fields"):
        inner = dict(value).values()
    elif dataclasses.is_dataclass(value):
        inner = (getattr(value, field.name, None) for field in dataclasses.fields(value))
    for item in inner:
        yield from held_in(item)
