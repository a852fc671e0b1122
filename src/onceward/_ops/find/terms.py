"""When a value is the one that somebody has typed or pasted. Each has one term, its normal form."""

import re
import unicodedata
from collections.abc import Iterator
from decimal import Decimal

from ..._core.errors import Invalid
from ..._core.records.identity import shorten
from ..._core.records.spelling import normal_argument
from ..._core.records.types import Json

LONGEST = 1000  # characters

_HIDDEN = re.compile("[\u00ad\u200b-\u200f\u202a-\u202e\u2060-\u2069\ufeff]")
_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_FRACTION = re.compile(r"-?(0|[1-9][0-9]*)\.[0-9]+")
_DECIMAL_COMMA = re.compile(r"-?[0-9]+,[0-9]{1,2}")
_GROUPED = re.compile(r"-?[0-9]{1,3}(,[0-9]{3})+(\.[0-9]+)?")
_EFFECT_ID = re.compile(r"(?<![0-9a-z])[0-9a-f]{32}-[0-9]+")
_AROUND = "\"'`“”„‘’«»<>()[]{} "  # noqa: RUF001


def of(value: Json) -> str:
    """The term of a text or a number. It is empty for what nobody can ask for.

    Zeros after the point do not count, but leading zeros do: 007 is an id of its own.
    """
    if value is None or isinstance(value, bool):
        return ""
    text = f"{Decimal(repr(value)):f}" if isinstance(value, float) else str(value)
    if len(text) > 2 * LONGEST:
        return ""
    if not text.isascii():
        text = unicodedata.normalize("NFKC", _HIDDEN.sub("", text))
    text = normal_argument(" ".join(text.split())).casefold()
    text = text.removeprefix("#") or text  # as shops write an order's number
    if _FRACTION.fullmatch(text):
        return text.rstrip("0").removesuffix(".")
    return text.replace("-", "") if _UUID.fullmatch(text) else text


def sought(text: str) -> frozenset[str]:
    """The terms that a query may stand for: itself, and itself without what a sentence adds."""
    if len(text) > LONGEST:
        raise Invalid(f"The text to find is longer than the limit of {LONGEST:,} characters.")
    if not (whole := of(text)):
        raise Invalid(f"There is nothing to find in {shorten(text)!r}. Give a value or an id.")
    bare = whole.lstrip(_AROUND).rstrip(_AROUND + ".,;:")
    texts = [text, bare]
    if _DECIMAL_COMMA.fullmatch(bare):
        texts.append(bare.replace(",", "."))
    elif _GROUPED.fullmatch(bare):
        texts.append(bare.replace(",", ""))
    return frozenset(filter(None, map(of, texts)))


def effect_ids(text: str) -> list[str]:
    """The effects that a query names, also by an undo's id, a later round's, or in a header."""
    return _EFFECT_ID.findall(of(text))


def key_parts(key: str) -> list[str]:
    """A key, and the values that make it if there are several."""
    parts = key.split(":") if ":" in key else []
    return [key, *(part.replace("%3A", ":").replace("%25", "%") for part in parts)]


def leaves(place: str, value: Json) -> Iterator[tuple[str, Json]]:
    """Each value inside, with its place. A mapping's key counts if it looks like data."""
    if isinstance(value, dict):
        for name, item in value.items():
            if not name.isidentifier():
                yield place, name
            yield from leaves(f"{place}.{name}", item)
    elif isinstance(value, list | tuple):
        for number, item in enumerate(value):
            yield from leaves(f"{place}[{number}]", item)
    else:
        yield place, value
