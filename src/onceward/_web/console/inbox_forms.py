"""What the inbox's forms and links carry, and how it is read back."""

import base64
import re
import secrets
from collections import defaultdict
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from typing import NamedTuple
from urllib.parse import urlencode

from fastapi import Response

from ..._app.values import schemas
from ..._app.values.typed_text import parsed
from ..._core.errors import Invalid
from ..._core.records.identity import canonical, digest
from ..._core.records.types import Json
from ..._ledger.inbox import Place
from . import render
from .frame import Form
from .inbox_items import Item

LONGEST_PAGE_NAME = 32

_EPOCH = datetime.fromtimestamp(0, UTC)
_MICROSECOND = timedelta(microseconds=1)
_STREAM = re.compile(r"(?:effect:|resource:|message:|arrival-|workflow:[^#\0]+#)[0-9a-f]{32}")
_TOKEN = re.compile(r"(\w+)\.([\w-]*)\.([0-9a-f]*)\.([\w-]+)", re.ASCII)
_CURSOR = re.compile(r"(\d{1,17})\.([\w-]+)", re.ASCII)
_TYPED = re.compile(r"(argument-\d+|result|note)\.([0-9a-f]{32})(?:\.(\w+))?", re.ASCII)
_NO_ITEM = "The form does not name an item of the inbox. Load the page again."


class Token(NamedTuple):
    """Names an item as somebody saw it."""

    kind: str
    effect_id: str
    stamp: str
    stream: str

    @classmethod
    def of(cls, item: Item) -> "Token":
        return cls(item.hold.kind, item.hold.effect_id, item.seen.stamp, item.stream)

    @property
    def name(self) -> str:
        """The same for each version of an item."""
        return digest(self.kind, self.effect_id, self.stream)

    @property
    def text(self) -> str:
        return ".".join((self.kind, self.effect_id, self.stamp, _encoded(self.stream)))

    @property
    def tick(self) -> str:
        """The name of its box. A browser restores a box by that, so it holds the version too."""
        return f"tick.{self.name}.{self.stamp}"


class Activity(NamedTuple):
    """What somebody has done with an item, short of deciding it."""

    token: Token
    ticked: bool
    typed: Mapping[str, str]  # only what differs from how it was drawn, by the field's id
    page: str = ""  # the drawing of the page that posted it
    was_drawn: bool = False  # whether that showed text which was typed earlier

    @property
    def size(self) -> int:
        return sum(map(len, self.typed.values()))


class Field(NamedTuple):
    """An argument that an approver can edit."""

    id: str
    name: str
    type: str  # text, number, boolean or JSON
    text: str
    schema: schemas.Schema

    @property
    def follows_schema(self) -> bool:
        """Whether it is typed as its annotation has it. Python does not enforce those."""
        return bool(self.schema) and schemas.is_text(self.schema) == (self.type == "text")

    @property
    def hint(self) -> str:
        return schemas.in_words(self.schema) if self.follows_schema else self.type

    def named(self, item: str) -> str:
        """Its name in the form, which tells whether it was edited with no look at the ledger."""
        return f"{self.id}.{item}.{_mark(self.text)}"


def read_token(text: str) -> Token:
    found = _TOKEN.fullmatch(text)
    if not (found and _STREAM.fullmatch(stream := _decoded(found[4]))):
        raise Invalid(_NO_ITEM)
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


def entries(form: Form) -> dict[str, Activity]:
    """What is ticked and typed for each item of a posted page, by its name."""
    tokens = map(read_token, form.getlist("item"))
    typed: dict[str, dict[str, str]] = defaultdict(dict)
    for name, text in form.items():
        if found := _TYPED.fullmatch(name):
            text = text.replace("\r\n", "\n")
            if _mark(text) != (found[3] or _mark("")):
                typed[found[2]][found[1]] = text
    page = form.get("page", "")[:LONGEST_PAGE_NAME]
    return {
        t.name: Activity(t, t.tick in form, typed[t.name], page, f"drawn.{t.name}" in form)
        for t in tokens
    }


def chosen(form: Form, posted: Mapping[str, Activity]) -> tuple[str, Activity]:
    """The name of the choice that was made, and its item. That of a lone item need not name it."""
    choice, _, name = form.get("choice", "").partition(".")
    if not name and len(posted) == 1:
        (name,) = posted
    if name not in posted:
        raise Invalid(_NO_ITEM)
    return choice, posted[name]


def page_name() -> str:
    """Tells one drawing of a page from the next."""
    return secrets.token_urlsafe(12)


def with_query(redirect: Response, **query: str) -> str:
    """The address that it leads to, with these parameters too."""
    address = redirect.headers["location"]
    return address + ("&" if "?" in address else "?") + urlencode(query) if query else address


def _mark(text: str) -> str:
    return digest(text)[:16]


def fields(
    args: dict[str, Json], shown: dict[str, Json], names: list[str], types: schemas.ToolTypes
) -> list[Field]:
    """An argument that is masked or too long to show gets none, so no form can overwrite it."""
    found = []
    for number, name in enumerate(names):
        value, schema = args[name], types.args.get(name, {})
        if isinstance(value, str) and value.replace("\n", "").isprintable():
            type, text = "text", value
        elif value is None and schemas.is_text(schema):
            type, text = "text", ""
        else:
            number_or_not = "number" if isinstance(value, int | float) else "JSON"
            type = "boolean" if isinstance(value, bool) else number_or_not
            text = render.templates.filters["json"](value, None)
        if canonical(value) == canonical(shown[name]) and len(text) <= render.LONGEST_VALUE:
            found.append(Field(f"argument-{number}", name, type, text, schema))
    return found


def edited(editable: list[Field], typed: Mapping[str, str]) -> list[Field]:
    return [field for field in editable if typed.get(field.id, field.text) != field.text]


def corrections(editable: list[Field], typed: Mapping[str, str]) -> dict[str, Json]:
    """Only what was edited."""
    return {field.name: _value(field, typed[field.id]) for field in edited(editable, typed)}


def _value(field: Field, typed: str) -> Json:
    """A correction keeps the form of what it replaces: text stays text, and a number a number."""
    if field.follows_schema:
        return schemas.from_text(field.name, field.schema, typed)
    form = {"text": {"type": "string"}, "number": {"type": "number"}}.get(field.type, {})
    value = schemas.from_text(field.name, form, typed)
    schemas.require_fit(field.name, field.schema, value)
    return value


def result(schema: schemas.Schema, text: str) -> Json:
    """Text needs no quotes. Those that it has are JSON's, as on the command line."""
    if not text.startswith('"'):
        return schemas.from_text("The result", schema, text)
    value = parsed("The result", text)
    schemas.require_fit("The result", schema, value)
    return value
