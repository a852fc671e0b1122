"""Reads JSON, and says what the reading has changed, so that no write is made of changed values."""

import json
import math
import re
from decimal import Decimal, DecimalException

from .._core.records.types import Json

INEXACT = "onceward/inexact"  # in a message's `_meta`: what it had that could not be kept

NOT_UTF8 = "bytes that are not UTF-8"
HALF_PAIR = "half of a UTF-16 surrogate pair"
NUMBER = "a number that a 64-bit float cannot hold"
TWICE = "a name that occurs twice in one object"

_REPLACEMENT = "\ufffd"
_ESCAPED_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_SURROGATE = re.compile("[\ud800-\udfff]")


def read(raw: bytes) -> tuple[Json, str]:
    """The nearest value, and its flaws in words. What is no JSON is None, with no flaws."""
    flaws: set[str] = set()

    def number(text: str) -> float | None:
        value = float(text)
        if not (math.isfinite(value) and _spells(text, value)):
            flaws.add(NUMBER)
        return value if math.isfinite(value) else None

    def members(pairs: list[tuple[str, Json]]) -> dict[str, Json]:
        if len(found := dict(pairs)) < len(pairs):
            flaws.add(TWICE)
        return found

    text = raw.decode(errors="replace")
    if _REPLACEMENT in text and text.encode() != raw:
        flaws.add(NOT_UTF8)
    try:
        value = json.loads(
            text, object_pairs_hook=members, parse_float=number, parse_constant=number
        )
        if _ESCAPED_SURROGATE.search(text):
            whole, halves = _SURROGATE.subn(_REPLACEMENT, json.dumps(value, ensure_ascii=False))
            if halves:
                value = json.loads(whole)
                flaws.add(HALF_PAIR)
    except (ValueError, RecursionError):
        return None, ""
    return value, ", and ".join(sorted(flaws))


def _spells(text: str, value: float) -> bool:
    try:
        return repr(value) == text or Decimal(repr(value)) == Decimal(text)
    except DecimalException:
        return False


def mark_of(message: Json) -> str:
    """The flaws of a request's parameters or of a result, as noted when it was read."""
    meta = message.get("_meta")
    return str(meta.get(INEXACT, "")) if isinstance(meta, dict) else ""


def is_garbled(reply: Json) -> bool:
    """Whether some of its text was lost."""
    return NOT_UTF8 in mark_of(reply) or HALF_PAIR in mark_of(reply)


def flaws_in(value: Json, view: Json) -> str:
    """Those of a reply, given as its `view`, if they can have changed a value taken from it."""
    flaws = mark_of(view)
    if view.get("structuredContent") is None:
        flaws = ", and ".join(filter(None, (flaws, read(view["text"].encode(errors="replace"))[1])))
    return flaws if TWICE in flaws or _could_be_changed(value) else ""


def _could_be_changed(value: Json) -> bool:
    if isinstance(value, dict):
        return any(map(_could_be_changed, (*value, *value.values())))
    if isinstance(value, list):
        return any(map(_could_be_changed, value))
    if isinstance(value, str):
        return _REPLACEMENT in value or bool(_SURROGATE.search(value))
    return value is None or isinstance(value, float)
