"""HTTP requests as keys and arguments, and responses in their stored form."""

import base64
import re
from http import HTTPStatus
from typing import Any
from urllib.parse import parse_qsl

from pydantic_core import from_json, to_json
from starlette.requests import Request
from starlette.responses import Response

from .._contracts.files import parse_json
from .._core.errors import Invalid
from .._core.records.identity import shorten
from .._core.records.types import Json
from ._operations import LARGEST

MOST_FIELDS = 1000

_QUOTED = re.compile(r'"((?:[ !#-\[\]-~]|\\["\\])*)"')
_BARE = re.compile(r"[!#-+\--~]+")  # no comma, with which a proxy joins two headers
_HEADER_NAME = re.compile(rb"[\w!#$%&'*+.^`|~-]+")
_HEADER_VALUE = re.compile(rb"[\t -~\x80-\xff]*")

# A cookie is a credential of one client, and an account can have many. The rest would be stale.
_FLEETING = ("set-cookie", "authentication-info", "date", "connection", "keep-alive")


class Rejected(Exception):
    """The request never reached the barrier."""

    def __init__(self, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.status = status


def key_of(request: Request) -> str:
    given = [value.strip(" \t") for value in request.headers.getlist("idempotency-key")]
    if not given:
        raise Rejected("This operation needs an Idempotency-Key header.")
    if len(given) == 1 and (quoted := _QUOTED.fullmatch(given[0])):
        return re.sub(r"\\(.)", r"\1", quoted[1])
    if len(given) == 1 and _BARE.fullmatch(given[0]):
        return given[0]
    raise Rejected("Idempotency-Key must be one ASCII string, quoted if it has a space or a comma.")


async def arguments_of(request: Request, path: dict[str, str], form: bool) -> dict[str, Json]:
    found: dict[str, Json] = dict(path)
    try:
        parts = [_fields(request.scope["query_string"])]
        if body := await _body(request):
            kind = request.headers.get("content-type", "").partition(";")[0].strip().lower()
            takes = "application/x-www-form-urlencoded" if form else "application/json"
            if kind != takes:
                raise Rejected(f"The body must be {takes}.", 415)
            parts.append(_fields(body) if form else parse_json(body, "The body", LARGEST))
    except Invalid as error:
        raise Rejected(str(error)) from None
    for part in parts:
        if not isinstance(part, dict):
            raise Rejected("The body must be a JSON object of the arguments.")
        if twice := found.keys() & part.keys():
            raise Rejected(f"The argument {shorten(min(twice), 60)!r} is given in two places.")
        found |= part
    return found


async def _body(request: Request) -> bytes:
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > LARGEST:
            raise Rejected(f"The body is larger than the limit of {LARGEST:,} bytes.", 413)
    return bytes(body)


def _fields(encoded: bytes) -> dict[str, Json]:
    """A name that is repeated gives a list."""
    try:
        pairs = parse_qsl(encoded.decode(), True, errors="strict", max_num_fields=MOST_FIELDS)
    except ValueError:
        raise Rejected(f"Fields must be UTF-8, and at most {MOST_FIELDS:,}.") from None
    lists: dict[str, list[str]] = {}
    for name, value in pairs:
        lists.setdefault(name, []).append(value)
    return {name: values if len(values) > 1 else values[0] for name, values in lists.items()}


def stored(value: Any, status: int = 200, media_type: str = "application/json") -> Json:
    """Of a response, or of anything that can be written as JSON."""
    if not isinstance(value, Response):
        body = to_json(value, by_alias=True, inf_nan_mode="null")
        value = Response(body, status, media_type=media_type)
    if not hasattr(value, "body") or value.background:
        raise Invalid("A response is stored whole, so it cannot stream or have a background task.")
    return {
        "status": value.status_code,
        "headers": headers_of(value.raw_headers),
        "body": base64.b64encode(value.body).decode(),
    }


def headers_of(raw: list[tuple[bytes, bytes]]) -> list[list[str]]:
    """One that no server would send must fail before the commit, and not at every replay."""
    for name, value in raw:
        if not (_HEADER_NAME.fullmatch(name) and _HEADER_VALUE.fullmatch(value)):
            raise Invalid(f"The header {name[:60]!r} has a character that HTTP does not allow.")
    return [[name.decode().lower(), value.decode("latin-1").strip()] for name, value in raw]


def lasting(reply: Json) -> Json:
    return {**reply, "headers": [pair for pair in reply["headers"] if pair[0] not in _FLEETING]}


def problem(outcome: str, status: int, detail: Json) -> Json:
    """As in RFC 9457."""
    title = next((known.phrase for known in HTTPStatus if known == status), "Error")
    document = {"title": title, "status": status, "detail": detail, "onceward": outcome}
    reply = stored(document, status, "application/problem+json")
    if status in (409, 503) and outcome != "refused":
        reply["headers"].append(["retry-after", "1"])
    return reply


def response_of(reply: Json, *more: tuple[str, str]) -> Response:
    response = Response(base64.b64decode(reply["body"]), reply["status"])
    pairs = (*reply["headers"], *more)
    response.raw_headers = [(n.encode("latin-1"), v.encode("latin-1")) for n, v in pairs]
    return response


def shown(reply: Json) -> dict[str, Json]:
    """As a contract's expressions see a reply."""
    text, status = base64.b64decode(reply["body"]).decode(errors="replace"), reply["status"]
    try:
        data = from_json(text, allow_inf_nan=False)
    except ValueError:
        data = None
    return {**reply, "isError": status >= 400, "text": text, "json": data}
