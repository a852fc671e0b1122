"""Checks what a person gives against a tool's types, in a process that lacks the tool's code.

Workers publish the types as JSON schemas, which leave out whatever only the code can judge. So a
value that passes here may still be turned down by a worker. The empty schema admits anything, and
stands for a type that nobody has published.
"""

import json
import re
from collections.abc import Awaitable, Callable, Iterator, Mapping
from decimal import Decimal
from functools import cache
from typing import Any, NamedTuple, TypeAlias

from pydantic_core import SchemaValidator, ValidationError

from ..._core.effect.key import Key
from ..._core.effect.state import Effect
from ..._core.errors import Invalid
from ..._core.records.identity import canonical, plain, shorten
from ..._core.records.types import Json
from ..._core.safety import secrets
from .typed_text import parsed

Schema: TypeAlias = Mapping[str, Json]
Published: TypeAlias = Callable[[str, str], Awaitable[Json]]  # reads by app and tool

# For each format: pydantic's name for the type, and ours.
FORMATS = {
    "decimal": ("decimal", "a decimal number, such as 40 or 2.50, with no other marks"),
    "date": ("date", "a date, such as 2030-01-31"),
    "date-time": ("datetime", "a date and time, such as 2030-01-31T09:30:00Z"),
    "time": ("time", "a time of day, such as 09:30:00"),
    "duration": ("timedelta", "a duration, such as PT90S"),
    "uuid": ("uuid", "a UUID"),
}
_TYPES = {
    "string": "text",
    "integer": "a whole number, such as 40, with no other marks",
    "number": "a number, such as 40 or 2.5, with no other marks",
    "boolean": "true or false",
    "null": "null",
    "array": "a JSON list",
    "object": "a JSON object",
}
LIMITS = {
    "minimum": "be at least {}",
    "maximum": "be at most {}",
    "exclusiveMinimum": "be more than {}",
    "exclusiveMaximum": "be less than {}",
    "minLength": "have at least {} characters",
    "maxLength": "have at most {} characters",
    "minItems": "have at least {} items",
    "maxItems": "have at most {} items",
}
_NUMBER = re.compile(r"-?(0|[1-9]\d*)(\.\d+)?([eE][-+]?\d+)?", re.ASCII)
_DEEPEST_SKETCH = 3


class ToolTypes(NamedTuple):
    """An undo has a result of its own, and its `uses_result` speaks of its tool's."""

    args: Mapping[str, Schema] = {}
    result: Mapping[str, Json] = {}
    undo: "ToolTypes | None" = None
    uses_result: bool = False


async def of_tool(read: Published, app: str, tool: str) -> ToolTypes:
    """As a worker of the app last published them."""
    found = await read(app, tool) or {}
    undo = ToolTypes(**found["undo"]) if "undo" in found else None
    return ToolTypes(found.get("args", {}), found.get("result", {}), undo)


async def of_effect(read: Published, key: Key, id: str) -> ToolTypes:
    """Those of an effect's tool, or of an undo."""
    original = key.undone_by(key[id])
    types = await of_tool(read, key.app, (original or key[id]).contract.tool)
    return (types.undo or ToolTypes()) if original else types


def why_not(what: str, schema: Schema, value: Json) -> str | None:
    """A sentence on why `what` does not fit, or None if it does. It never quotes the value."""
    error = next(_validator()(schema).iter_errors(value), None) if schema else None
    if error is None:
        return None
    while error.context:  # of a union: follow the only option that is of the value's kind
        others = {e.relative_schema_path[0] for e in error.context if _is_of_other_kind(e)}
        near = [e for e in error.context if e.relative_schema_path[0] not in others]
        if len({e.relative_schema_path[0] for e in near}) != 1:
            break
        error = near[0]
    place = shorten(".".join(map(str, error.absolute_path)))
    subject = f"{what} does not fit: {place}" if place else what
    if error.validator == "required":
        lacking = ", ".join(name for name in error.validator_value if name not in error.instance)
        return f"{subject} lacks {lacking}."
    if error.validator in LIMITS:
        return f"{subject} must {LIMITS[error.validator].format(error.validator_value)}."
    if error.validator == "limits":
        return f"{subject} is out of bounds: {error.message}."
    hint = " Put it in quotes." * (
        error.schema == {"type": "string"} and error.instance is not None
    )
    return f"{subject} must be {_in_words(error.schema, schema)}.{hint}"


def require_fit(what: str, schema: Schema, value: Json) -> None:
    if why := why_not(what, schema, value):
        raise Invalid(why)


def require_corrections(types: ToolTypes, effect: Effect, changes: Mapping[str, Json]) -> None:
    """A correction may repeat the mask of a secret, so only a worker can judge such an argument."""
    hidden = set(map(secrets.argument, effect.contract.secret))
    for name, value in changes.items():
        is_open = name in effect.args and name not in hidden
        if is_open and canonical(value) != canonical(plain(effect.args[name])):
            require_fit(name, types.args.get(name, {}), plain(value))


def from_text(what: str, schema: Schema, text: str) -> Json:
    """The value that a form's field or a table's cell stands for, or else `Invalid`.

    Where the type is text, that is the text itself, and otherwise it is read as JSON. Blank text
    is null, if the type allows that.
    """
    options, word = list(_options(schema, schema)), text.strip()
    kinds = {option.get("type") for option in options}
    value: Json
    if not word and "null" in kinds:
        value = None
    elif is_text(schema):
        is_free = any(o.get("type") == "string" and not {"format", "enum"} & {*o} for o in options)
        value = text if is_free else word
    elif "boolean" in kinds and word.lower() in ("true", "false"):
        value = word.lower() == "true"
    elif kinds <= {"integer", "number", "boolean", "null"} and not (
        _NUMBER.fullmatch(word) or word == "null"
    ):
        raise Invalid(f"{what} must be {in_words(schema)}.")
    else:
        value = parsed(what, text)
    if isinstance(value, str):
        value = parsed(what, json.dumps(value))  # for its limits
    require_fit(what, schema, value)
    return value


def from_cells(what: str, schema: Schema, value: Json) -> Json:
    """The same for a table's cell, or for an object with a cell in each field."""
    if isinstance(value, str):
        return from_text(what, schema, value)
    if isinstance(value, dict):
        options = list(_options(schema, schema))
        fields = {n: field for o in options for n, field in o.get("properties", {}).items()}
        defined = {"$defs": schema.get("$defs", {})}
        value = {
            name: from_text(f"{what}: {name}", {**defined, **fields[name]}, cell)
            if isinstance(cell, str) and fields.get(name)
            else cell
            for name, cell in value.items()
        }
    require_fit(what, schema, value)
    return value


def is_text(schema: Schema) -> bool:
    """Whether a value is typed as it is, with no quotes. That holds for decimals and dates too."""
    options = [option for option in _options(schema, schema) if option.get("type") != "null"]
    return bool(options) and all(o.get("type") == "string" or "format" in o for o in options)


def is_nothing(schema: Schema) -> bool:
    """Whether it is that of `None`."""
    return schema.get("type") == "null"


def in_words(schema: Schema) -> str:
    """Such as `a JSON object like {"tracking": text}`."""
    return _in_words(schema, schema)


def _in_words(schema: Schema, root: Schema) -> str:
    words = []
    for option in _options(schema, root):
        if "enum" in option:
            words.append(f"one of {_sketch(option, root, 0)}")
        elif "format" in option:
            words.append(FORMATS[option["format"]][1])
        else:
            has_parts = option.keys() & {"properties", "items", "prefixItems"}
            like = f" like {_sketch(option, root, 0)}" if has_parts else ""
            words.append(_TYPES.get(option.get("type", ""), "any JSON") + like)
    return shorten(", or ".join(dict.fromkeys(words)), 600)


def _sketch(schema: Schema, root: Schema, depth: int) -> str:
    def inner(part: Schema) -> str:
        return _sketch(part, root, depth + 1) if depth < _DEEPEST_SKETCH else "…"

    def one(option: Schema) -> str:
        if "enum" in option:
            return " | ".join(json.dumps(value, ensure_ascii=False) for value in option["enum"])
        if "properties" in option:
            fields = (
                f'"{name}"{"" if name in option.get("required", ()) else "?"}: {inner(part)}'
                for name, part in option["properties"].items()
            )
            return f"{{{', '.join(fields)}}}"
        if "prefixItems" in option:
            return f"[{', '.join(map(inner, option['prefixItems']))}]"
        if "items" in option:
            return f"[{inner(option['items'])}, …]"
        name = str(option.get("format") or option.get("type", "any"))
        return "text" if name == "string" else name

    return " | ".join(map(one, _options(schema, root)))


def _options(schema: Schema, root: Schema) -> Iterator[Schema]:
    """The alternatives of a union, with references followed."""
    if "$ref" in schema:
        yield from _options(root["$defs"][schema["$ref"].removeprefix("#/$defs/")], root)
    elif "anyOf" in schema:
        for option in schema["anyOf"]:
            yield from _options(option, root)
    else:
        yield schema


def _is_of_other_kind(error: Any) -> bool:
    return error.validator == "type" and not error.relative_path


@cache
def _validator() -> Any:
    """Takes numbers and formats as a worker does. It is imported late, since few commands check."""
    import jsonschema  # type: ignore[import-untyped]
    from referencing import Registry

    def problem(kind: str, value: Json, limits: Mapping[str, Json]) -> str | None:
        bounds = {name: Decimal(n) if isinstance(n, str) else n for name, n in limits.items()}
        core: Any = {"type": kind, **bounds}
        try:
            SchemaValidator(core).validate_json(json.dumps(value), strict=True)
        except ValidationError as error:
            return error.errors()[0]["msg"]
        return None

    def format(_: Any, name: str, value: Json, __: Schema) -> Iterator[Exception]:
        if why := problem(FORMATS[name][0], value, {}):
            yield jsonschema.ValidationError(why)

    def limits(_: Any, given: Schema, value: Json, __: Schema) -> Iterator[Exception]:
        if why := problem("decimal", value, given):
            yield jsonschema.ValidationError(why)

    base = jsonschema.Draft202012Validator
    whole = base.TYPE_CHECKER.redefine("integer", lambda _, value: type(value) is int)
    made = jsonschema.validators.extend(base, {"format": format, "limits": limits}, None, whole)
    return lambda schema: made(schema, registry=Registry())  # which fetches no reference
