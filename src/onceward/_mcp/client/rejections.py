"""Tells the answers that a server can give only before it passes a call to its tool.

After such an HTTP answer a read counts as not sent. So does an undo, a confirm or a cancel, which
is tried again. The rejection of a write's later round proves nothing, since the first may have
acted.
"""

import re

import httpx2
from mcp.client.auth.utils import extract_field_from_www_auth
from mcp.client.streamable_http import MCP_SESSION_ID
from mcp_types import JSONRPCError

from ..._contracts.calls import is_reply
from ..._contracts.expressions import failed, text_of
from ..._core.records.types import Json

_NO_CREDENTIALS = "it does not accept the gateway's credentials"
_NO_SESSION = "the session had ended, and the next call opens a new one"
_BY_STATUS = {
    401: _NO_CREDENTIALS,
    412: "a precondition failed",
    421: "the request is for another host",
    425: "the request came too early",
}
# Other statuses prove nothing alone: MCP lets a session end in the middle of a call. These are how
# the official SDKs for Python, TypeScript and Go start what they say before they pass a request on.
_BY_WORDS = {
    (404, "Session not found"): _NO_SESSION,
    (404, "session not found"): _NO_SESSION,
    (404, "Not Found: Session has been terminated"): _NO_SESSION,
    (404, "Not Found: Invalid or expired session ID"): _NO_SESSION,
    (400, "Bad Request: Server not initialized"): _NO_SESSION,
    (400, "Bad Request: No valid session ID provided"): _NO_SESSION,
    (400, "Bad Request: Unsupported protocol version"): "it speaks another revision of MCP",
    (400, "Parse error: Invalid JSON"): "it cannot read the request",
    (413, "Request body too large"): "the request is too large",
    (413, "Payload Too Large: Request body must not exceed"): "the request is too large",
}
# TOOL stands for the tool's name.
_CODE = r"(MCP error -32602: )?"
_NO_TOOL = rf'{_CODE}(Unknown tool: TOOL|Tool TOOL (not found|disabled)|unknown tool "TOOL")'
_BAD_ARGUMENTS = (
    rf"{_CODE}(Input validation error: |Invalid arguments for tool TOOL: "
    r'|validating "arguments": '
    r"|Error executing tool TOOL: \d+ validation errors? for \w+Arguments\n)"
)


def of_response(
    response: httpx2.Response, text: str, error: JSONRPCError | None, id: object
) -> str | None:
    """Why the HTTP response proves that the request `id` was not carried out, if it does.

    `text` is its body if that is plain text, and `error` if it is a JSON-RPC error.
    """
    status = response.status_code
    if status == 401 and "www-authenticate" in response.headers:
        return _NO_CREDENTIALS
    if status == 403 and extract_field_from_www_auth(response, "error") == "insufficient_scope":
        return "the gateway's token lacks a scope that the call needs"
    if status != 400 and error and str(error.id) == str(id):
        return None  # it has read the request, and the status may stand for its tool's error
    words, in_session = error.error.message if error else text, response.request.headers
    for (said_with, start), why in _BY_WORDS.items():
        if status == said_with and words.startswith(start):
            return why if why != _NO_SESSION or MCP_SESSION_ID in in_session else None
    return _BY_STATUS.get(status)


def says_no_such_tool(reply: Json, tool: str) -> bool:
    """A tool could say so too, so this is proof only if the server has stopped listing it."""
    return bool(re.fullmatch(_NO_TOOL.replace("TOOL", re.escape(tool)), _complaint(reply)))


def rejects_arguments(reply: Json, tool: str, arguments: Json, schema: Json) -> bool:
    """Whether an SDK's check of the arguments gave this reply.

    Neither sign is proof alone. A tool can pass the words on from a server that it has called, and
    a lax server runs a tool with arguments that break its schema.
    """
    worded = re.match(_BAD_ARGUMENTS.replace("TOOL", re.escape(tool)), _complaint(reply))
    return bool(worded) and _breaks(arguments, schema)


def _complaint(reply: Json) -> str:
    return text_of(reply) if is_reply(reply) and failed(reply) else ""


def _breaks(arguments: Json, schema: Json) -> bool:
    # Imported late, as they are slow to load and seldom needed.
    from jsonschema import Draft202012Validator, validators  # type: ignore[import-untyped]
    from referencing import Registry

    try:
        validator = validators.validator_for(schema, Draft202012Validator)
        validator.check_schema(schema)
        # With a registry of its own it fetches no `$ref`.
        return not validator(schema, registry=Registry()).is_valid(arguments)
    except Exception:
        return False  # a schema that cannot be used proves nothing
