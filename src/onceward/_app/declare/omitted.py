"""Finds the text in arguments that are never stored, so that no error carries it to the ledger."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from ..._core.safety.secrets import Secrets
from .secret_marks import is_secret

DEEPEST = 4
MOST_LOOKED_AT = 5000

_CREDENTIAL = re.compile(r"key|token|secret|passw|auth|credential|cookie|dsn", re.IGNORECASE)


def secrets_in(values: Mapping[str, Any], omitted: set[str]) -> Secrets:
    """All text in plain data. Of an object such as a client, what is named like a credential."""
    return Secrets(_texts([values[name] for name in omitted if name in values]))


def _texts(values: list[Any]) -> Iterator[str]:
    level = [(value, True) for value in values]
    for _ in range(DEEPEST + 1):
        inner: list[tuple[Any, bool]] = []
        for value, counts in level[:MOST_LOOKED_AT]:
            try:
                if is_secret(type(value)):
                    value, counts = value.get_secret_value(), True
                if not isinstance(value, str | bytes | int):
                    inner += _inside(value, counts)
                elif counts and not isinstance(value, bool):
                    yield value.decode(errors="replace") if isinstance(value, bytes) else str(value)
            except Exception:
                continue  # another thread has changed it, or it cannot be looked into
        level = inner


def _inside(value: Any, counts: bool) -> list[tuple[Any, bool]]:
    if isinstance(value, list | tuple | set | frozenset):
        return [(item, counts) for item in value]
    if not isinstance(value, Mapping):
        value, counts = {} if isinstance(value, type) else getattr(value, "__dict__", {}), False
    return [(item, counts or bool(_CREDENTIAL.search(str(name)))) for name, item in value.items()]
