"""Finds the class that a note names, among those that this process has already defined.

Nothing is imported, and only a class that is plain data is given out, so stored data cannot choose
code to run.
"""

import dataclasses
import enum
import sys
import typing
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import Any, TypeVar

from .errors import Unfit

T = TypeVar("T")

_CONVERTED = ("collections", "datetime", "decimal", "fractions", "ipaddress", "pathlib", "uuid")


def per_class(function: Callable[[Any], T]) -> Callable[[Any], T]:
    """Remembers an answer about a class, which is asked for again with each of its instances."""
    return lru_cache(maxsize=1024)(function)


def is_model(kind: type) -> bool:
    pydantic = sys.modules.get("pydantic.main")
    return pydantic is not None and pydantic.BaseModel in kind.__mro__


@per_class
def is_record(kind: Any) -> bool:
    """Whether it is a pydantic model or a dataclass."""
    return dataclasses.is_dataclass(kind) or is_model(kind)


def is_named_tuple(kind: type) -> bool:
    return issubclass(kind, tuple) and hasattr(kind, "_fields")


def is_data(kind: type) -> bool:
    return is_record(kind) or is_named_tuple(kind) or issubclass(kind, enum.Enum)


def is_same_module(one: str, other: str) -> bool:
    """Onceward's private modules count as one, since a release may move its classes among them."""
    return one == other or (one.startswith("onceward._") and other.startswith("onceward._"))


def name_of(kind: type) -> str:
    return f"{kind.__module__}:{kind.__qualname__}"


class Classes:
    """The classes that the values of one annotation may have."""

    def __init__(self, annotation: Any) -> None:
        self._annotation = annotation

    @cached_property
    def _declared(self) -> list[type]:
        seen: dict[int, Any] = {}
        waiting = [self._annotation]
        while waiting:
            if id(item := waiting.pop()) not in seen:
                seen[id(item)] = item
                waiting += _mentioned(item)
        return [item for item in seen.values() if isinstance(item, type)]

    @cached_property
    def has_records(self) -> bool:
        """Whether the annotation mentions a class of the user's that holds data."""
        return any(map(is_data, self._declared))

    @cached_property
    def has_conversions(self) -> bool:
        """Whether reading JSON by the annotation makes anything that JSON does not have."""
        return self.has_records or any(
            kind in (bytes, bytearray, tuple, set, frozenset)
            or kind.__module__ in _CONVERTED
            or hasattr(kind, "__get_pydantic_core_schema__")
            for kind in self._declared
        )

    def find(self, name: str, fits: Callable[[type], bool] = is_data) -> type:
        for kind in self._candidates(name):
            if isinstance(kind, type) and fits(kind):
                return kind
        raise Unfit(
            f"this process has not defined the class {name}. Import it where the app is declared, "
            "or name it in the annotation"
        )

    def _candidates(self, name: str) -> Iterator[Any]:
        module, _, qualified = name.partition(":")
        yield from (kind for kind in self._declared if name_of(kind) == name)
        found: Any = sys.modules.get(module)
        for part in qualified.split("."):
            found = vars(found).get(part) if hasattr(found, "__dict__") else None
        yield found
        # A class that was made in a function, or whose script is now imported, or that has moved.
        declared = [kind for kind in self._declared if is_data(kind)]
        for namesakes in (_namesakes(declared, qualified), _namesakes([object], qualified)):
            yield from (kind for kind in namesakes if is_same_module(kind.__module__, module))
            if len(namesakes) == 1 and (
                "__main__" in (module, namesakes[0].__module__)
                or any(kind in namesakes[0].__mro__ for kind in declared)
            ):
                yield namesakes[0]


def _namesakes(roots: list[type], qualified: str) -> list[type]:
    """The classes with that name among these and their subclasses, the newest first."""
    seen: dict[int, type] = {}
    waiting = list(roots)
    while waiting:
        if id(kind := waiting.pop()) not in seen:
            seen[id(kind)] = kind
            waiting += type.__subclasses__(kind)
    return [kind for kind in seen.values() if kind.__qualname__ == qualified]


def _mentioned(annotation: Any) -> list[Any]:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is typing.Annotated:
        return [arguments[0]]
    if origin is typing.Literal:
        return [type(argument) for argument in arguments]
    if origin:
        return [origin, *arguments]
    if not isinstance(annotation, type):
        return [getattr(annotation, name, None) for name in ("__value__", "__supertype__")]
    if is_model(annotation):
        return [
            field.annotation for field in getattr(annotation, "__pydantic_fields__", {}).values()
        ]
    if dataclasses.is_dataclass(annotation) or issubclass(annotation, dict | tuple):
        with suppress(NameError):
            return list(typing.get_type_hints(annotation).values())
    return []
