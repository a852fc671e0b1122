"""Reads a value that a person gives as text. It is JSON, so its type is plain."""

from ..._core import strict_json
from ..._core.errors import Invalid
from ..._core.records.types import Json
from .codec import DEFAULT_MAX_BYTES, MAX_DEPTH, Codec

# Whitespace and escapes make a text longer than the value that is stored.
LONGEST_INPUT = 8 * DEFAULT_MAX_BYTES


def parsed(what: str, raw: str | bytes) -> Json:
    if len(raw) > LONGEST_INPUT:
        raise Invalid(f"{what} is larger than the limit of {DEFAULT_MAX_BYTES:,} bytes.")
    try:
        value = strict_json.loads(raw)
    except RecursionError:
        raise Invalid(f"{what} is nested deeper than the limit of {MAX_DEPTH} levels.") from None
    except ValueError as error:
        quotes = "Text needs double quotes, and in a shell single ones around those."
        raise Invalid(f"{what} is not valid JSON: {error}. {quotes}") from None
    return Codec(what, Json, DEFAULT_MAX_BYTES, replayed=False).store(value)
