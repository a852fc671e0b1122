"""What differs in a message between the old revisions of MCP and the new."""

from mcp.shared.exceptions import MCPError
from mcp_types import INTERNAL_ERROR, SERVER_INFO_META_KEY
from mcp_types.methods import CACHEABLE_METHODS, is_input_required

from ..._contracts import exact
from ..._contracts.objects import object_at
from ..._core.records.types import Json
from .clients import GATEWAY

_ANSWERS = ("requestState", "inputResponses")
_ONLY_NEW = ("resultType", "ttlMs", "cacheScope", "_meta")


def answers(params: Json) -> dict[str, Json]:
    return {key: params[key] for key in _ANSWERS if key in params}


def own_meta(params: Json) -> dict[str, Json]:
    """Without the entries that concern only one hop."""
    return {
        key: value
        for key, value in (params.get("_meta") or {}).items()
        if key != "progressToken" and not key.startswith("io.modelcontextprotocol/")
    }


def bare(params: Json) -> dict[str, Json]:
    return {**{k: v for k, v in params.items() if k not in _ANSWERS}, "_meta": own_meta(params)}


def with_flaws_told(result: Json) -> Json:
    """A model that is not told might write the changed values back."""
    if not ((flaws := exact.mark_of(result)) and isinstance(result.get("content"), list)):
        return result
    note = (
        f"[Onceward] The server's reply had {flaws}, so this is not exactly what it said. "
        "Do not copy the changed parts into a write."
    )
    return {**result, "content": [*result["content"], {"type": "text", "text": note}]}


def for_new(method: str, result: Json) -> dict[str, Json]:
    meta = object_at(result, "_meta") | {SERVER_INFO_META_KEY: GATEWAY}
    shaped = {"resultType": "complete", **result, "_meta": meta}
    if method in CACHEABLE_METHODS and not is_input_required(result):
        # What the gateway serves may be behind a token, whatever the server says of it.
        return {"ttlMs": 0, **shaped, "cacheScope": "private"}
    return shaped


def for_old(method: str, result: Json) -> dict[str, Json]:
    if is_input_required(result):
        why = "The server asked for input that the client did not give, so the call did not finish."
        if method != "tools/call":
            raise MCPError(INTERNAL_ERROR, why)
        return {"content": [{"type": "text", "text": why}], "isError": True}
    shaped = {key: value for key, value in result.items() if key not in _ONLY_NEW}
    meta = dict(object_at(result, "_meta"))
    meta.pop(SERVER_INFO_META_KEY, None)
    if meta:
        shaped["_meta"] = meta
    # An old client rejects structured output that is not an object, and the whole list with it.
    if not isinstance(shaped.get("structuredContent", {}), dict):
        del shaped["structuredContent"]
    if method == "tools/list":
        shaped["tools"] = [_with_object_output(tool) for tool in shaped["tools"]]
    return shaped


def _with_object_output(tool: Json) -> Json:
    schema = tool.get("outputSchema")
    if isinstance(schema, dict) and schema.get("type") != "object":
        return {key: value for key, value in tool.items() if key != "outputSchema"}
    return tool
