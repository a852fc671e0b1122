"""One spelling for values that are equal: text, UUIDs, decimal numbers and instants."""

import re
import unicodedata
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime, tzinfo
from decimal import Decimal
from typing import Literal

from .types import Json

_UUID = re.compile(
    r"(?<![0-9a-z])[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}(?![0-9a-z])", re.I | re.A
)
_INSTANT = re.compile(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(\.\d{1,6})?(Z|[+-]\d\d:\d\d)", re.A)
_MOST_ZEROS = 100  # a number that needs more is written with an exponent


def normal_text(text: str) -> str:
    """Text in Unicode's composed form (NFC), with any UUID in it in lower case."""
    return _spelt(text, "NFC", str.lower)


def _spelt(text: str, form: Literal["NFC", "NFD"], case: Callable[[str], str]) -> str:
    if not text.isascii():
        text = unicodedata.normalize(form, text)
    return _UUID.sub(lambda found: case(found[0]), text) if "-" in text else text


TEXT_SPELLINGS: tuple[Callable[[str], str], ...] = (
    normal_text,
    lambda text: _spelt(text, "NFC", str.upper),
    lambda text: _spelt(text, "NFD", str.lower),
    lambda text: _spelt(text, "NFD", str.upper),
)


def respelt(value: Json, spell: Callable[[str], str]) -> Json:
    """A JSON value with each text spelt anew. Keys are left, as two of them could become one."""
    if isinstance(value, dict):
        return {name: respelt(item, spell) for name, item in value.items()}
    if isinstance(value, list):
        return [respelt(item, spell) for item in value]
    return spell(value) if isinstance(value, str) else value


def normal_argument(text: str) -> str:
    """Like `normal_text`, and a timestamp with an offset is given in UTC."""
    if _INSTANT.fullmatch(text):
        with suppress(ValueError, OverflowError):
            return instant_text(datetime.fromisoformat(text))
    return normal_text(text)


def instant_text(instant: datetime, zone: tzinfo = UTC) -> str:
    """An instant in that zone, as pydantic writes it."""
    return instant.astimezone(zone).isoformat().replace("+00:00", "Z")


def decimal_text(number: Decimal, places: int = 0) -> str:
    """A number with no more trailing zeros than it takes to have `places`. It never rounds."""
    sign, digits, exponent = number.as_tuple()
    if not isinstance(exponent, int):
        return str(number)
    kept = "".join(map(str, digits)).rstrip("0")
    exponent += len(digits) - len(kept)
    short = Decimal(f"{'-' * sign}{kept}E{exponent}") if kept else Decimal(0)
    if kept and abs(exponent) > _MOST_ZEROS:
        return str(short)
    return f"{short:.{max(places, -exponent if kept else 0)}f}"


def normal_decimal(value: Json) -> Json:
    """The JSON of a `Decimal`, or of a number that may equal one, in its one spelling."""
    if type(value) in (str, int, float):
        with suppress(ArithmeticError, ValueError):
            return decimal_text(Decimal(str(value)))
    return value
