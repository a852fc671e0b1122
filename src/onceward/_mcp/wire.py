"""Looks at each message before the SDK reads it, which would change some of them in silence."""

import json

from mcp_types import INVALID_PARAMS

from .._contracts import exact
from .._contracts.objects import object_at
from .._core.records.types import Json


def from_client(raw: bytes) -> bytes:
    """A request that cannot be kept exactly is marked for refusal. An answer becomes an error."""
    message, flaws = exact.read(raw)
    if not (flaws and isinstance(message, dict)):
        return raw
    if "method" in message:
        message["params"] = _marked(message.get("params"), flaws)
    else:
        message.pop("result", None)
        message["error"] = {"code": INVALID_PARAMS, "message": f"The client's answer has {flaws}."}
    return json.dumps(message).encode()


def from_server(raw: bytes) -> bytes:
    """A result that cannot be kept exactly is marked. It still says how its call has ended."""
    message, flaws = exact.read(raw)
    if not (flaws and isinstance(message, dict)):
        return raw
    if isinstance(message.get("result"), dict):
        message["result"] = _marked(message["result"], flaws)
    return json.dumps(message, ensure_ascii=False).encode()


def _marked(part: Json, flaws: str) -> dict[str, Json]:
    return {**object_at(part), "_meta": {**object_at(part, "_meta"), exact.INEXACT: flaws}}
