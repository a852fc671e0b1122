"""Reads JSON from outside, and refuses what two parsers could read in two ways."""

import json
from collections.abc import Callable
from typing import Any, NoReturn

_LONGEST_NAME = 80


class RepeatedName(ValueError):
    def __init__(self, name: str) -> None:
        super().__init__(f"the name {name[:_LONGEST_NAME]!r} appears twice in one object")


def loads(content: str | bytes, parse_float: Callable[[str], Any] = float) -> Any:
    """Raises `ValueError`, or `RecursionError` for what is nested too deeply."""
    return json.loads(
        content, object_pairs_hook=_once_each, parse_float=parse_float, parse_constant=_no_number
    )


def _once_each(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found = {}
    for name, value in pairs:
        if name in found:
            raise RepeatedName(name)
        found[name] = value
    return found


def _no_number(word: str) -> NoReturn:
    raise ValueError(f"JSON has no {word}")
