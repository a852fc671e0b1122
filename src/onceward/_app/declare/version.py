"""Tells one deploy of an app's code from the next, so that new code can retry what is held."""

import functools
import hashlib
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any


class Version:
    """A digest of the declared functions and of the files that they are in.

    The files are read as each is declared, since a deploy may replace them under a running process.
    """

    def __init__(self) -> None:
        self._parts: set[bytes] = set()

    def add(self, function: Callable[..., Any]) -> None:
        if code := getattr(inspect.unwrap(function), "__code__", None):
            self._parts.add(
                b"%s:%d:%s" % (_digest_of(code.co_filename), code.co_firstlineno, code.co_code)
            )

    def __call__(self) -> str:
        return hashlib.sha256(b"".join(sorted(self._parts.copy()))).hexdigest()[:12]


@functools.cache
def _digest_of(file: str) -> bytes:
    try:
        return hashlib.sha256(Path(file).read_bytes()).digest()
    except OSError:
        return b""  # it was typed at a prompt, or comes from an archive
