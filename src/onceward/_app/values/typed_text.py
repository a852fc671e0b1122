"""Reads a value that a person gives as text. It is JSON, so its type is plain."""

import json

from ..._core.errors import Invalid
from ..._core.records.identity import shorten
from ..._core.records.types import Json
from .codec import DEFAULT_MAX_BYTES, MAX_DEPTH, Codec

# Whitespace and escapes make a text longer than the value that is stored.
LONGEST_INPUT = 8 * DEFAULT_MAX_BYTES


def parsed(what: str, raw: str | bytes) -> Json:
    if len(raw) > LONGEST_INPUT:
        raise Invalid(f"{what} is larger than the limit of {DEFAULT_MAX_BYTES:,} bytes.")
    try:
        value = json.loads(raw, object_pairs_hook=_without_repeats)
    except RecursionError:
        raise Invalid(f"{what} is nested deeper than the limit of {MAX_DEPTH} levels.") from None
    except ValueError as error:
        raise Invalid(f"{what} is not valid JSON: {error}. Text needs double quotes.") from None
    return Codec(what, Json, DEFAULT_MAX_BYTES, replayed=False).store(value)


def _without_repeats(pairs: list[tuple[str, Json]]) -> dict[str, Json]:
    found: dict[str, Json] = {}
    for name, value in pairs:
        if name in found:
            raise ValueError(f"the key {shorten(name)!r} appears twice")
        found[name] = value
    return found
