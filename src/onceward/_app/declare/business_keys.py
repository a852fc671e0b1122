"""Gives equal business keys one text, and lists the texts that they may have had before."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal
from typing import Any

from ..._core.records import notes
from ..._core.records.defaults import versions, without
from ..._core.records.identity import Guess, canonical, key_forms, key_text, normal_text
from ..._core.records.spelling import decimal_text, instant_text, respelt
from ..._core.records.types import Json
from ..values.exact import shapes
from ..values.exact.defaulted import Place, places

_PLACES = (0, 2, 1, 3, 4, 6, 8)  # that amounts are commonly written with
_ZONES = [timezone(timedelta(hours=hours)) for hours in (*range(-10, 14), 5.5, 9.5)]
_ORDINARY = 32  # shorter ASCII text holds no UUID, so it has one spelling


def forms(owner: str, values: Sequence[Any], views: list[Json]) -> tuple[str, tuple[str, ...]]:
    """The normal text and the former ones of the key with these parts and their plain JSON."""
    if all(map(_is_ordinary, values)) and all(map(_is_ordinary, views)):
        return key_text(owner, views), ()
    found = [
        place
        for number, pair in enumerate(zip(values, views, strict=True))
        for place in places(*pair, str(number))
    ]
    optional = [place.path for place in found if place.is_default]
    normal = without(_rewritten(views, found, _normal), optional)
    key, former = key_forms(owner, normal, _others(views, found, optional))
    # What is passed for a field may have been its default under earlier code, and so left out.
    passed = [place.path for place in found if place.is_optional and not place.is_default]
    guesses = (key_forms(owner, version)[0] for version in versions(normal, passed) if passed)
    return key, (*former, *(Guess(text) for text in guesses if text not in (key, *former)))


def _is_ordinary(value: Any) -> bool:
    if type(value) is str:
        return value.isascii() and (len(value) < _ORDINARY or "-" not in value)
    return type(value) is int


def _others(views: list[Json], found: list[Place], optional: list[str]) -> Iterator[list[Json]]:
    yield from versions(views, optional)
    yield from versions(_rewritten(views, found, _normal), optional)
    if any(isinstance(place.value, Decimal) for place in found):
        for count in _PLACES:
            yield _rewritten(views, found, lambda p, n=count: _spelt(p, places=n))
    if any(_is_instant(place.value) for place in found):
        for zone in _ZONES:
            yield _rewritten(views, found, lambda p, z=zone: _spelt(p, zone=z))


def _rewritten(views: list[Json], found: list[Place], spell: Callable[..., Json]) -> list[Json]:
    edits = {
        f"/{place.path}": lambda _, place=place: spell(place)
        for place in found
        if isinstance(place.value, Decimal | datetime | set | frozenset)
    }
    return list(notes.edited(views, edits))


def _is_instant(value: Any) -> bool:
    return isinstance(value, datetime) and value.utcoffset() is not None


def _spelt(place: Place, places: int = 0, zone: timezone = UTC) -> Json:
    if isinstance(place.value, Decimal):
        return decimal_text(place.value, places)
    if _is_instant(place.value):
        with suppress(OverflowError):
            return instant_text(place.value, zone)
    return place.view


def _normal(place: Place) -> Json:
    value = place.value
    if isinstance(value, set | frozenset):
        with suppress(ValueError):  # members that only pydantic can write stay as they are
            members = [_normal(Place("", item, shapes.view_of(item))) for item in value]
            return sorted(respelt(members, normal_text), key=canonical)
    spelt = _spelt(place)
    is_whole = isinstance(value, Decimal) and spelt.lstrip("-").isdigit()
    return int(spelt) if is_whole else spelt
