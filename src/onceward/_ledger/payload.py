"""A record's body as the bytes that are sealed and stored. Nothing else reads or writes those."""

from pydantic_core import from_json, to_json

from .._core.records.types import Json


def encode(body: dict[str, Json]) -> bytes:
    return to_json(body)


def decode(payload: bytes) -> dict[str, Json]:
    body: dict[str, Json] = from_json(payload)
    return body
