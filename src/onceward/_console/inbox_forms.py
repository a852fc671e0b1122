"""What the inbox's forms and links carry, and how it is read back."""

import base64
import re
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from .._app.typed import parsed
from .._core.errors import Invalid
from .._core.identity import canonical
from .._core.records import Json
from .._ledger.inbox import Place
from . import render
from .inbox_items import Item

_EPOCH = datetime.fromtimestamp(0, UTC)
_MICROSECOND = timedelta(microseconds=1)
_STREAM = re.compile(r"(?:effect:|resource:|message:|arrival-)[0-9a-f]{32}|workflow:[^:\0]+:[^\0]+")
_TOKEN = re.compile(r"(\w+)\.([\w-]*)\.([0-9a-f]*)\.([\w-]+)", re.ASCII)
_CURSOR = re.compile(r"(\d{1,17})\.([\w-]+)", re.ASCII)


class Token(NamedTuple):
    """Names an item as somebody saw it."""

    kind: str
    effect_id: str
    stamp: str
    stream: str

    def names(self, item: Item) -> bool:
        """Whether it is the same item, though perhaps in another version."""
        return (self.kind, self.effect_id) == (item.hold.kind, item.hold.effect_id)


class Field(NamedTuple):
    """An argument that an approver can edit."""

    id: str
    name: str
    type: str  # text, number, boolean or JSON
    text: str


def token(item: Item) -> str:
    return ".".join((item.hold.kind, item.hold.effect_id, item.seen.stamp, _encoded(item.stream)))


def read_token(text: str) -> Token:
    found = _TOKEN.fullmatch(text)
    if not (found and _STREAM.fullmatch(stream := _decoded(found[4]))):
        raise Invalid("The form does not name an item of the inbox. Load the page again.")
    return Token(found[1], found[2], found[3], stream)


def cursor(place: Place) -> str:
    return f"{(place.since - _EPOCH) // _MICROSECOND}.{_encoded(place.stream)}"


def read_cursor(text: str) -> Place:
    if not text:
        return Place()
    found = _CURSOR.fullmatch(text)
    if not (found and (stream := _decoded(found[2]))) or "\0" in stream:
        raise Invalid("The address does not name a page of the inbox.")
    return Place(_EPOCH + int(found[1]) * _MICROSECOND, stream)


def _encoded(stream: str) -> str:
    """A form would change the line breaks in a workflow's id."""
    return base64.urlsafe_b64encode(stream.encode()).decode().rstrip("=")


def _decoded(text: str) -> str:
    try:
        return base64.urlsafe_b64decode(text + "==").decode()
    except ValueError:
        return ""


def fields(args: dict[str, Json], shown: dict[str, Json], names: list[str]) -> list[Field]:
    """An argument that is masked or too long to show gets none, so no form can overwrite it."""
    found = []
    for number, name in enumerate(names):
        value = args[name]
        if isinstance(value, str) and value.replace("\n", "").isprintable():
            type, text = "text", value
        else:
            number_or_not = "number" if isinstance(value, int | float) else "JSON"
            type = "boolean" if isinstance(value, bool) else number_or_not
            text = render.templates.filters["json"](value, None)
        if canonical(value) == canonical(shown[name]) and len(text) <= render.LONGEST_VALUE:
            found.append(Field(f"argument-{number}", name, type, text))
    return found


def corrections(editable: list[Field], form: Mapping[str, str]) -> dict[str, Json]:
    """Only what was edited."""
    changes = {}
    for id, name, type, text in editable:
        typed = form.get(id, text).replace("\r\n", "\n")
        if typed != text:
            changes[name] = typed if type == "text" else _value(name, type, typed)
    return changes


def _value(name: str, type: str, typed: str) -> Json:
    if type == "number" and not re.fullmatch(r"\s*-?(0|[1-9]\d*)(\.\d+)?([eE][-+]?\d+)?\s*", typed):
        raise Invalid(f"{name} must be a number, such as 40 or 2.5, with no other marks.")
    return parsed(name, typed)
