"""Reads the files that people give us, within limits under which any such file loads quickly."""

import json
from pathlib import Path

from .._core.errors import Invalid
from .._core.records.types import Json

LARGEST = 1 << 20
DEEPEST = 100
MOST_VALUES = 50_000  # that are checked, since each can be a mistake that takes memory to describe


def read_bytes(path: Path, largest: int = LARGEST) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(largest + 1)
    except OSError as error:
        raise Invalid(f"{path} cannot be read: {error.strerror}.") from None
    except ValueError:
        raise Invalid(f"{str(path)!a} is no name that a file can have.") from None
    require_size(data, str(path), largest)
    return data


def read_text(path: Path) -> str:
    """Decoded as `json.loads` would, so also the UTF-16 that PowerShell writes."""
    data = read_bytes(path)
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeError:
        raise Invalid(f"{path} cannot be read as UTF-8 or UTF-16 text.") from None


def require_size(data: bytes, where: str, largest: int) -> None:
    if len(data) > largest:
        raise Invalid(f"{where} is larger than the limit of {largest:,} bytes.")


def count_values(document: Json, where: str) -> int:
    """Raises `Invalid` if it is nested too deeply."""
    level, count = [document], 0
    for _ in range(DEEPEST + 1):
        count += len(level)
        nested = (v.values() if type(v) is dict else v for v in level if type(v) in (dict, list))
        if not (level := [inner for items in nested for inner in items]):
            return count
    raise too_deep(where)


def too_deep(where: str) -> Invalid:
    return Invalid(f"{where} is nested deeper than the limit of {DEEPEST} levels.")
