"""A value as the bytes of a payload."""

from typing import Any

from pydantic_core import to_json

from .._core.errors import Invalid
from .._core.messaging import wire
from .._core.records.identity import shorten


def encoded(value: Any, what: str = "The payload") -> bytes:
    """Refuses here what the site would refuse."""
    try:
        content = to_json(value)
    except (ValueError, TypeError) as error:
        raise Invalid(f"{what} cannot be written as JSON: {shorten(str(error))}.") from None
    wire.require_size(content)
    wire.value_of(content)
    return content
