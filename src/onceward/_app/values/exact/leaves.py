"""The standard types that JSON holds as one text: how each is written, read and compared."""

import base64
import ipaddress
import pathlib
import sys
import uuid
from collections.abc import Callable
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from fractions import Fraction
from typing import Any
from zoneinfo import ZoneInfo

from pydantic_core import SchemaValidator, core_schema, to_jsonable_python

from ...._core.records.types import Json
from .errors import Unfit

_FROM_TEXT: dict[str, type] = {
    kind.__name__: kind
    for kind in (
        *(Decimal, Fraction, complex, uuid.UUID, ZoneInfo),
        *(pathlib.PosixPath, pathlib.PurePosixPath, pathlib.PureWindowsPath),
        *(ipaddress.IPv4Address, ipaddress.IPv4Network, ipaddress.IPv4Interface),
        *(ipaddress.IPv6Address, ipaddress.IPv6Network, ipaddress.IPv6Interface),
    )
}
_DURATION = SchemaValidator(core_schema.timedelta_schema())
_URLS = "pydantic.networks"


def written(value: Any) -> tuple[list[str], Json] | None:
    """The kinds under which JSON may hold such a value, and its JSON under the last of them."""
    kind = type(value)
    name = kind.__name__
    if _FROM_TEXT.get(name) is kind:
        return [name], str(value)
    if kind in (bytes, bytearray):  # a model writes bytes as UTF-8, unless its config says not to
        return [f"{name} utf8", name], base64.urlsafe_b64encode(value).decode()
    if kind in (datetime, time):
        return [f"{name} {_clock(value)}".strip()], value.isoformat().replace("+00:00", "Z", 1)
    if kind in (date, timedelta):
        return [name], to_jsonable_python(value)
    if kind.__module__ == _URLS and _url_class(name) is kind:
        return [f"url {name}"], str(value)
    return None


def read(kind: str, detail: str, data: Json) -> Any:
    return _FROM_TEXT[kind](data) if kind in _FROM_TEXT else _READERS[kind](detail, data)


def alike(one: Any, other: Any) -> bool:
    """For two values of one type: equal, and no different in zone or in places."""
    if isinstance(one, datetime | time):
        return (one.isoformat(), _clock(one)) == (other.isoformat(), _clock(other))
    if isinstance(one, Decimal):
        return str(one) == str(other)
    return bool(one == other)


def _clock(value: datetime | time) -> str:
    """What ISO 8601 leaves out: the fold, and the zone or the name of the offset."""
    zone, words = value.tzinfo, ["fold"] * value.fold
    if isinstance(zone, ZoneInfo) and zone.key:
        words += ["in", zone.key]
    elif isinstance(zone, timezone):
        if (name := zone.tzname(None)) != timezone(zone.utcoffset(None)).tzname(None):
            words += ["named", name]
    elif zone is not None and not _is_offset(zone):
        raise Unfit(f"its zone, a {type(zone).__name__}, has no name to store. Use a ZoneInfo")
    return " ".join(words)


def _is_offset(zone: Any) -> bool:
    """pytz never moves an offset by itself, and boto's `tzlocal` is whatever the machine has."""
    kind = type(zone)
    return (
        kind.__module__.startswith("pytz")
        or kind.__name__ == "tzlocal"
        or zone.utcoffset(None) is not None
    )


def _on_clock(value: Any, detail: str) -> Any:
    """If the offset is not the zone's, as after a correction, the instant is what counts."""
    how, _, name = detail.removeprefix("fold").lstrip().partition(" ")
    zone, offset = value.tzinfo, value.utcoffset()
    if how:
        zone = ZoneInfo(name) if how == "in" else timezone(offset, name)
    placed = value.replace(tzinfo=zone, fold=int(detail.startswith("fold")))
    return placed if offset in (None, placed.utcoffset()) else value.astimezone(zone)


def _bytes(detail: str, data: str) -> bytes:
    return data.encode() if detail else base64.b64decode(data, b"-_", validate=True)


def _url_class(name: str) -> Any:
    return vars(sys.modules[_URLS]).get(name) if name.endswith(("Url", "Dsn")) else None


def _url(name: str, data: str) -> Any:
    import pydantic.networks  # noqa: F401

    return _url_class(name)(data)


_READERS: dict[str, Callable[[str, Any], Any]] = {
    "bytes": _bytes,
    "bytearray": lambda detail, data: bytearray(_bytes(detail, data)),
    "datetime": lambda detail, data: _on_clock(datetime.fromisoformat(data), detail),
    "time": lambda detail, data: _on_clock(time.fromisoformat(data), detail),
    "date": lambda _, data: date.fromisoformat(data),
    "timedelta": lambda _, data: _DURATION.validate_python(data),
    "url": _url,
}
KINDS = frozenset({*_FROM_TEXT, *_READERS})
