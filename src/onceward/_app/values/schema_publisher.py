"""Publishes the types of an app's tools, for the processes that have none of its code."""

import asyncio
import contextlib
import enum
import json
import logging
from collections.abc import Callable, Mapping
from typing import Any

import psycopg
from pydantic.json_schema import GenerateJsonSchema

from ..._core.effect.contract import Contract
from ..._core.errors import Error
from ..._core.records.types import Json
from ..._ledger.connection import Line
from ..._ledger.tool_types import TypeTable
from ..._tasks import on_thread
from ..results import uses_result
from ..tool import Declared
from .codec import Codec
from .schemas import FORMATS, LIMITS, Schema

log = logging.getLogger("onceward")

PAUSE = 0.25  # between looks for tools that have been declared since
RETRY = 10.0
RENEWAL = 300.0  # so that the types of a deploy that was rolled back do not stay
TIMEOUT = 5.0
LAST_CHANCE = 2.0

_DECIMAL_LIMITS = ("gt", "ge", "lt", "le", "max_digits", "decimal_places")


class Publisher:
    """Works on a thread and a connection of its own, so that no write waits for it."""

    def __init__(self, app: str, url: str, tools: Mapping[str, object]) -> None:
        self._app, self._url, self._tools = app, url, tools
        self._made: dict[str, tuple[Contract, Json]] = {}
        self._is_due = False
        self._turn = asyncio.Lock()

    async def keep(self) -> None:
        clock = asyncio.get_running_loop().time
        renewed = clock()
        while True:
            if clock() - renewed > RENEWAL:
                self._is_due, renewed = bool(self._made), clock()
            await asyncio.sleep(PAUSE if await self._publish() else RETRY)

    async def finish(self) -> None:
        """A script may stop as soon as its call is held, which is when a person needs the types."""
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._publish(), LAST_CHANCE)

    async def _publish(self) -> bool:
        async with self._turn:
            for name, code in dict(self._tools).items():
                # A hook that is added replaces the contract.
                if isinstance(code, Declared) and code.contract is not self._contract_of(name):
                    self._made[name] = code.contract, await _apart(code)
                    self._is_due = True
            if not self._is_due:
                return True
            line = Line(self._url, TIMEOUT)
            try:
                made = {name: types for name, (_, types) in self._made.items()}
                await TypeTable(line).publish(self._app, made)
                self._is_due = False
            except (Error, psycopg.Error) as error:
                log.info("The types of the tools are not published yet. %s", error)
            finally:
                await line.close()
            return not self._is_due

    def _contract_of(self, name: str) -> Contract | None:
        return self._made[name][0] if name in self._made else None


async def _apart(code: Declared) -> Json:
    try:
        return await on_thread("onceward-types", lambda: types_of(code))
    except Exception as error:  # an annotation can run any code
        log.info("The types of %s cannot be told: %s", code.contract.tool, type(error).__name__)
        return {}


def types_of(code: Declared) -> Json:
    """As `schemas.of_tool` reads them. Secret and omitted arguments are left out."""
    has_own_args = code.role == "tool" and not code.contract.needs_run
    codecs = code.signature.open_codecs() if has_own_args else {}
    types: Json = {"args": {name: schema_of(codec) for name, codec in codecs.items()}}
    types["result"] = _of_result(code)
    if undo := code.undo_code:
        types["undo"] = {"result": _of_result(undo), "uses_result": uses_result(undo._function)}
    return types


def _of_result(code: Declared) -> Schema:
    """Not of `code.result`, which would keep a name that is not yet defined as `Any` for good."""
    return schema_of(code.signature.result_of(code.contract.tool, code._function))


def schema_of(codec: Codec) -> Schema:
    try:
        whole = codec.json_schema(_Lenient)
        (value,) = whole["prefixItems"]
        schema = _bare(value)
        if "$defs" in whole:
            schema["$defs"] = {name: _bare(part) for name, part in whole["$defs"].items()}
        json.dumps(schema, allow_nan=False)
    except Exception:  # such as a model that is not yet fully defined
        return {}
    return schema


def _bare(schema: Json) -> dict[str, Json]:
    """Only the shape. Defaults, examples, descriptions and patterns might give a secret away."""
    if not isinstance(schema, dict):
        return {}
    kept = {name: schema[name] for name in ("type", "enum", "required", *LIMITS) if name in schema}
    if "const" in schema:
        kept["enum"] = [schema["const"]]
    if schema.get("format") in FORMATS:
        kept |= {name: schema[name] for name in ("format", "limits") if name in schema}
    if schema.get("$ref", "").startswith("#/$defs/"):
        kept["$ref"] = schema["$ref"]
    if "properties" in schema:
        kept["properties"] = {name: _bare(part) for name, part in schema["properties"].items()}
    for name in ("items", "additionalProperties"):
        if part := _bare(schema.get(name)):
            kept[name] = part
    for name, ours in (("anyOf", "anyOf"), ("oneOf", "anyOf"), ("prefixItems", "prefixItems")):
        if name in schema:
            kept[ours] = list(map(_bare, schema[name]))
    return kept


def _anything(*_: Any) -> dict[str, Json]:
    return {}


class _Lenient(GenerateJsonSchema):
    """Admits anything where the user's code may take more than the annotation says."""

    handle_invalid_for_json_schema: Callable[..., Any] = _anything
    function_before_schema: Callable[..., Any] = _anything
    function_wrap_schema: Callable[..., Any] = _anything
    function_plain_schema: Callable[..., Any] = _anything

    def emit_warning(self, kind: Any, detail: str) -> None:
        """The user has asked for no schema."""

    def default_schema(self, schema: Any) -> dict[str, Json]:
        return self.generate_inner(schema["schema"])

    def decimal_schema(self, schema: Any) -> dict[str, Json]:
        if schema.get("allow_inf_nan"):
            return {"type": "string"}
        limits = {
            n: str(schema[n]) if len(n) == 2 else schema[n] for n in _DECIMAL_LIMITS if n in schema
        }
        return {"format": "decimal"} | ({"limits": limits} if limits else {})

    def enum_schema(self, schema: Any) -> dict[str, Json]:
        is_closed = schema["cls"]._missing_.__func__ is vars(enum.Enum)["_missing_"].__func__
        return super().enum_schema(schema) if is_closed else {}

    def model_schema(self, schema: Any) -> dict[str, Json]:
        return {} if schema.get("custom_init") else super().model_schema(schema)

    def field_is_required(self, field: Any, total: bool) -> bool:
        """One with an alias may be given under another name."""
        return "validation_alias" not in field and super().field_is_required(field, total)

    def sort(self, value: Any, parent_key: str | None = None) -> Any:
        return value
