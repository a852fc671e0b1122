"""Checks the plain JSON that pydantic writes for a value: its size, its depth and its losses."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from pydantic_core import to_jsonable_python

from ..._core.records.identity import canonical
from ..._core.records.types import Json
from ..declare.secret_marks import is_secret
from .exact.errors import Unfit

MAX_DEPTH = 64

_STARS = "*" * 10
_ASTERISKS = (
    "a secret would be stored as asterisks. Only an argument can be one: annotate the parameter "
    "with its type, or in an adapter's contract name it in secret. Or leave it out with omit="
)


def too_large(limit: int) -> str:
    return f"it is larger than the limit of {limit:,} bytes"


def measure(value: Any, max_bytes: int, marked: bool) -> None:
    """Stops at the first excess, so that even a huge or circular value is refused quickly."""
    size, level = 0, [value]
    for _ in range(MAX_DEPTH + 1):
        inner: list[Any] = []
        for item in level:
            if isinstance(item, str | bytes | bytearray):
                size += len(item)
            elif isinstance(item, Mapping | list | tuple | set | frozenset):
                size += len(item)
                if size <= max_bytes:
                    inner += item.values() if isinstance(item, Mapping) else item
            elif isinstance(item, float) and not math.isfinite(item):
                raise Unfit(f"JSON has no {item}")
            elif isinstance(item, Iterator):
                raise Unfit("reading an iterator would use it up; pass a list")
            elif hasattr(type(item), "get_secret_value") and not marked:
                raise Unfit(_ASTERISKS)
            if size > max_bytes:
                raise Unfit(too_large(max_bytes))
        if not inner:
            return
        level = inner
    raise Unfit(f"it is nested deeper than the limit of {MAX_DEPTH} levels")


def jsonable(value: Any, form: Any) -> Json:
    return to_jsonable_python(value, bytes_mode=form)


def faithful(parts: Any, stored: Json, form: str | None = None) -> Json:
    """Gives sets one order in every process, and refuses what JSON would merge or round.

    With a `form` for bytes, it writes out secret types.
    """
    if form and is_secret(type(parts)):
        return jsonable(parts.get_secret_value(), form)
    if isinstance(parts, int) and isinstance(stored, float) and abs(parts) > 2**53:
        raise ValueError(f"its annotation is float, which cannot hold {parts} exactly")
    if isinstance(parts, set | frozenset) and isinstance(stored, list):
        return sorted(stored, key=canonical)
    if isinstance(parts, dict) and isinstance(stored, dict):
        if len(stored) < len(parts):
            raise Unfit("two keys of a mapping are the same once written as text")
        if _STARS in stored and _STARS not in parts:
            raise Unfit(_ASTERISKS)
        if len(stored) == len(parts):
            pairs = zip(parts.values(), stored.items(), strict=True)
            return {name: faithful(part, item, form) for part, (name, item) in pairs}
    elif isinstance(parts, list | tuple) and isinstance(stored, list) and len(parts) == len(stored):
        return [faithful(part, item, form) for part, item in zip(parts, stored, strict=True)]
    return stored
