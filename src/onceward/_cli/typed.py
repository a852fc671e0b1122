"""Reads a JSON value that a person gives on the command line."""

import sys

from .._app.values.typed_text import LONGEST_INPUT, parsed
from .._core.records.types import Json


def value(option: str, text: str) -> Json:
    """The text - stands for stdin."""
    return parsed(option, sys.stdin.buffer.read(LONGEST_INPUT + 1) if text == "-" else text)
