"""Reads the lines of a history, and refuses what it cannot be sure to understand."""

import functools
import json
from collections.abc import Iterator
from typing import IO, Any

from pydantic_core import SchemaValidator, ValidationError, from_json
from pydantic_core import core_schema as schema

from .model import OUTCOMES, PROFILES, Event

LONGEST_LINE = 2**20  # bytes
DEEPEST = 200  # the JSON parser's own limit on nesting

# For each event: the fields that it needs, those of which it needs one, and the optional ones.
_EVENTS = {
    "witness": ("", "", "tools"),
    "externalize": ("effect", "", "instance tool operation partial resource"),
    "neutralize": ("effect", "", "instance partial"),
    "react": ("effect", "", "by"),
    "attempt": ("effect", "", "attempt tool operation sent_as workflow resource provisional"),
    "observe": ("effect outcome", "", "attempt source"),
    "compensate": ("effect", "", "by"),
    "ask": ("workflow", "effect operation", "tool"),
    "required": ("workflow", "effect operation", "tool"),
    "decide": ("workflow", "", ""),
    "commit": ("workflow", "", ""),
    "abort": ("workflow", "", "residue"),
    "depend": ("on", "effect workflow", ""),
    "commute": ("group", "effect tool", ""),
    "profile": ("require", "", "workflow"),
}
_ONE_OF = {name: fields[1].split() for name, fields in _EVENTS.items()}

_Type = tuple[schema.CoreSchema, str]

_TEXT: _Type = schema.str_schema(min_length=1), "a string that is not empty"
_TEXTS: _Type = schema.list_schema(_TEXT[0], fail_fast=True), "a list of strings that are not empty"
_FLAG: _Type = schema.bool_schema(), "true or false"
_LABEL: _Type = schema.union_schema([schema.int_schema(), _TEXT[0]]), "an integer or a string"
_TYPES: dict[str, _Type] = {
    "at": (schema.float_schema(allow_inf_nan=False), "a finite number of seconds"),
    "outcome": (schema.literal_schema([*OUTCOMES]), f"one of {', '.join(OUTCOMES)}"),
    "require": (
        schema.list_schema(schema.literal_schema([*PROFILES]), fail_fast=True),
        f"a list of profiles ({', '.join(PROFILES)})",
    ),
    **dict.fromkeys(("tools", "residue"), _TEXTS),
    **dict.fromkeys(("partial", "provisional"), _FLAG),
    **dict.fromkeys(("attempt", "instance"), _LABEL),
}


class BadLine(ValueError):
    def __init__(self, number: int, cause: str) -> None:
        super().__init__(f"line {number}: {cause}")
        self.number = number
        self.cause = cause


def read(file: IO[bytes]) -> Iterator[tuple[int, Event]]:
    """Each event with the number of its line, and without the fields that the format lacks."""
    for number, line in enumerate(iter(lambda: file.readline(LONGEST_LINE + 1), b""), 1):
        if len(line) > LONGEST_LINE:
            raise BadLine(number, f"it is longer than the limit of {LONGEST_LINE:,} bytes")
        try:
            text = line.decode("utf-8-sig").strip()
        except UnicodeDecodeError:
            raise BadLine(number, "it is not UTF-8") from None
        if text:
            yield number, _event(number, _parsed(number, text))


def _parsed(number: int, text: str) -> Any:
    try:
        return from_json(text, allow_inf_nan=False)
    except ValueError as error:
        reason, _, column = str(error).partition(" at line 1 column ")
    if reason == "recursion limit exceeded":
        raise BadLine(number, f"it is nested deeper than the limit of {DEEPEST} levels")
    near = text.encode()[max(int(column or 1) - 1, 0) :][:20].decode(errors="replace")
    raise BadLine(number, f"it is not one JSON object ({reason} at {near!r})")


def _event(number: int, value: Any) -> Event:
    if not isinstance(value, dict):
        raise BadLine(number, f"it is {_shown(value)}, not a JSON object")
    name = value.get("event")
    if name is None:
        raise BadLine(number, "it lacks `event`")
    if not isinstance(name, str) or name not in _EVENTS:
        raise BadLine(number, f"unknown event {_shown(name)}; there are {', '.join(_EVENTS)}")
    try:
        event: Event = _validator(name).validate_python(value, strict=True)
    except ValidationError as error:
        field = str(error.errors()[0]["loc"][0])
        if field not in value:
            raise BadLine(number, f"this {name} lacks `{field}`") from None
        cause = f"`{field}` must be {_TYPES.get(field, _TEXT)[1]}, not {_shown(value[field])}"
        raise BadLine(number, cause) from None
    if (either := _ONE_OF[name]) and not any(map(event.get, either)):
        raise BadLine(number, f"this {name} lacks `{either[0]}` or `{either[1]}`")
    if name == "witness" and "tool" in value and not event.get("tools"):
        # Passed over as an extra field, it would leave a witness of every tool.
        raise BadLine(number, "a witness takes a list in `tools`, not `tool`")
    return event


@functools.cache
def _validator(name: str) -> SchemaValidator:
    needed, either, optional = (names.split() for names in _EVENTS[name])
    fields = {}
    for field in ("event", "at", *needed, *either, *optional):
        kind, _ = _TYPES.get(field, _TEXT)
        required = field in needed
        kind = kind if required else schema.nullable_schema(kind)
        fields[field] = schema.typed_dict_field(kind, required=required)
    return SchemaValidator(schema.typed_dict_schema(fields))


def _shown(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 60 else text[:59] + "…"
