"""Describes the routes. Their bodies are read as bytes, so FastAPI cannot infer it."""

from collections.abc import Collection
from typing import Any

from pydantic import BaseModel

from ..._core.messaging import wire
from ..._core.messaging.message import LONGEST_RELAYED_KEY
from ..._core.records.envelope import SCHEMA_VERSION
from ..._core.records.types import Json
from .problems import INTERNAL, PROBLEMS

DESCRIPTION = (
    "Every request and every answer with status 200 is one sealed envelope. Believe an answer only "
    "once its seal is verified. docs/wire-format.md says how to seal and verify."
)

_NUMBER = {"type": "integer", "minimum": 0, "maximum": wire.LARGEST_NUMBER}
_TEXT = {"type": "string", "maxLength": LONGEST_RELAYED_KEY, "pattern": r"^[^\x00]*$"}
_NAME = {
    "type": "string",
    "minLength": 1,
    "maxLength": 128,
    "pattern": r"^[\p{L}\p{N}_./ -]+$",
}
_SEAL = {**_TEXT, "type": ["string", "null"], "description": "v, the key's version, : and the HMAC"}
_STRING = {"type": "string"}


def of_send() -> dict[str, Any]:
    named = {"effect_id": {**_TEXT, "minLength": 1}, "destination": _NAME}
    place = {**_NUMBER, "minimum": 1, "maximum": wire.LARGEST_NUMBER - 1}
    other_version = {
        "title": "An envelope of another version, which is held",
        "type": "object",
        "required": ["schema_version"],
        "properties": {"schema_version": {**_NUMBER, "not": {"const": SCHEMA_VERSION}}},
    }
    kinds = [
        _envelope(wire.MESSAGE, {}, **named),
        _envelope(wire.ORDERED, {}, **named, log_id=place),
        _envelope(wire.ASK, {}, **named),
        other_version,
    ]
    held = _object({"arrival": _STRING, "reason": _STRING, "message": _STRING})
    responses = {
        200: _content("Recorded. Its receipt.", _answer(wire.RECEIPT)),
        202: _content("Held, and not delivered. Keep it, and send it again.", held),
        **problems(without=("unverified", "replayed", "untimely")),
    }
    return _route("send", "Send a message", {"anyOf": kinds}, responses)


def of_request(name: str, summary: str, shape: type[BaseModel]) -> dict[str, Any]:
    responses = {
        200: _content("The reply.", _answer(wire.REPLY)),
        **problems(without=("fenced", "arrivals_full")),
    }
    return _route(name, summary, _envelope(name, shape.model_json_schema()), responses)


def problems(without: Collection[str] = ()) -> dict[int, Json]:
    codes: dict[int, set[str]] = {500: {INTERNAL}}
    for _, status, code in PROBLEMS:
        if code not in without:
            codes.setdefault(status, set()).add(code)
    found = {}
    for status, names in sorted(codes.items()):
        schema = _object({"error": {"enum": sorted(names)}, "message": _STRING})
        found[status] = _content(", ".join(sorted(names)), schema)
        if status in (429, 503):
            found[status]["headers"] = {"Retry-After": {"schema": {"type": "integer"}}}
    return found


def _route(name: str, summary: str, body: Json, responses: dict[int, Json]) -> dict[str, Any]:
    extra = {"requestBody": {"required": True, **_content("A sealed envelope.", body)}}
    return {
        "operation_id": name,
        "summary": summary,
        "responses": responses,
        "openapi_extra": extra,
    }


def _envelope(route_status: str, payload: Json, **changed: Json) -> Json:
    fields = {
        "event_id": _TEXT,
        "effect_id": _TEXT,
        "log_id": {"type": "integer", "const": 1},
        "producer_id": _NAME,
        "schema_version": {"type": "integer", "const": SCHEMA_VERSION},
        "session_epoch": _NUMBER,
        "destination": _TEXT,
        "route_status": {"type": "string", "const": route_status},
        "issued_at": {**_NUMBER, "description": "Microseconds since 1970"},
        "payload_digest": _SEAL,
        "payload": {**_STRING, "contentMediaType": "application/json", "contentSchema": payload},
    }
    required = [name for name in fields if name != "payload_digest"]
    return _object(fields | changed) | {"title": route_status, "required": required}


def _answer(route_status: str) -> Json:
    schema = _envelope(route_status, {"type": "object"}, log_id=_NUMBER, payload_digest=_STRING)
    return schema | {"required": list(schema["properties"])}


def _object(fields: dict[str, Json]) -> Json:
    closed = {"required": list(fields), "additionalProperties": False}
    return {"type": "object", "properties": fields, **closed}


def _content(description: str, schema: Json) -> Json:
    return {"description": description, "content": {"application/json": {"schema": schema}}}
