"""Reads TOML, within limits that keep the parser quick."""

import re
import tomllib
from pathlib import Path

from .._core.errors import Invalid
from .._core.records.types import Json
from . import count_values, read_bytes, too_deep

LARGEST = 256 << 10
MOST_PARTS = 16  # of a dotted key, for which the parser takes quadratic time and memory

_PART = r"""[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+'"""
_LONG_KEY = re.compile(rf"(?:\.[ \t]*+(?:{_PART})[ \t]*+){{{MOST_PARTS}}}")


def read_toml(path: Path) -> dict[str, Json]:
    try:
        text = read_bytes(path, LARGEST).decode("utf-8-sig")
    except UnicodeError:
        raise Invalid(f"{path} is not UTF-8, which TOML must be.") from None
    if found := _LONG_KEY.search(text):
        line = text.count("\n", 0, found.start()) + 1
        raise Invalid(
            f"{path}, line {line}: a dotted name is past the limit of {MOST_PARTS} parts."
        )
    try:
        document = tomllib.loads(text)
    except RecursionError:
        raise too_deep(str(path)) from None
    except ValueError as error:
        raise Invalid(f"{path} is not valid TOML: {error}.") from None
    count_values(document, str(path))
    return document
