"""Objects of common SDKs, which are stored as their data and never with their credentials.

An SDK is used only if the program has imported it.
"""

import base64
import re
import sys
import types
import typing
from contextlib import suppress
from typing import Any

from ...._core.records.types import Json
from .classes import Classes, name_of
from .errors import Unfit

STRIPE, RESPONSE = "stripe", "response"
KINDS = (STRIPE, RESPONSE)

_CLIENTS = ("httpx", "httpx2", "requests")
_CREDENTIAL = re.compile(
    r"cookie|authorization|authenticat|credential|password|secret|api.?key|session.?id"
    r"|(auth|access|refresh|security|session|subject|vault|csrf|xsrf|api|\bid|^x).?token",
    re.IGNORECASE,
)


def taken_apart(value: Any) -> tuple[str, dict[str, Any]] | None:
    """The kind of an SDK's object, and the data that stands for it."""
    kind = type(value)
    if _is_stripes(kind):
        scope = f"{value.stripe_version or ''},{value.stripe_account or ''}"
        data = dict(value) if isinstance(value, dict) else value.to_dict(recursive=False)
        return f"{STRIPE} {name_of(kind)},{scope}", data
    client = str(kind.__module__).partition(".")[0]
    if client in _CLIENTS and kind is sys.modules[client].Response:
        return f"{RESPONSE} {client}", _of_response(client, value)
    return None


def read(kind: str, detail: str, data: Json, classes: Classes) -> Any:
    if kind == RESPONSE:
        return _response(detail, data)
    name, version, account = detail.split(",")
    try:
        found: Any = classes.find(name, _is_stripes)
    except Unfit:
        # The SDK defines its classes on first use, and knows which one its own data is for.
        found = type(_imported("stripe").convert_to_stripe_object(data, **_mode(name)))
        if found.__qualname__ != name.partition(":")[2]:
            raise
    return found.construct_from(data, None, version or None, account or None, **_mode(name))


def of_annotation(annotation: Any, view: Json) -> Any:
    """The Stripe object that an annotation asks this JSON to be, which pydantic cannot make."""
    if isinstance(view, dict) and "stripe" in sys.modules:
        is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
        options = typing.get_args(annotation) if is_union else (annotation,)
        kinds = [kind for kind in options if kind is not type(None)]
        if len(kinds) == 1 and isinstance(kind := kinds[0], type) and _is_stripes(kind):
            return kinds[0].construct_from(view, None, **_mode(name_of(kind)))
    return None


def _is_stripes(kind: type) -> bool:
    module = sys.modules.get("stripe._stripe_object")
    return module is not None and module.StripeObject in kind.__mro__


def _mode(name: str) -> dict[str, str]:
    return {"api_mode": "V2" if name.startswith("stripe.v2.") else "V1"}


def _imported(package: str) -> Any:
    if package not in sys.modules:
        raise Unfit(f"it is an object of {package}. Import {package} where the app is declared")
    return sys.modules[package]


def _of_response(client: str, response: Any) -> dict[str, Json]:
    if not isinstance(body := getattr(response, "_content", None), bytes):
        raise Unfit("the body of its response has not been read. Read it before you return it")
    is_requests = client == "requests"
    headers = response.headers.items() if is_requests else response.headers.multi_items()
    data = {
        "status": response.status_code,
        "reason": response.reason if is_requests else response.reason_phrase,
        "headers": [[name, text] for name, text in headers if not _CREDENTIAL.search(name)],
        "encoding": response.encoding,
    }
    with suppress(UnicodeDecodeError):
        return data | {"body": body.decode()}
    return data | {"base64": base64.b64encode(body).decode()}


def _response(client: str, data: Json) -> Any:
    if client not in _CLIENTS:
        raise Unfit("it is the response of an unknown HTTP client")
    package, headers = _imported(client), [tuple(pair) for pair in data["headers"]]
    body = data["body"].encode() if "body" in data else base64.b64decode(data["base64"])
    if client == "requests":
        response = package.Response()
        response.status_code, response.reason = data["status"], data["reason"]
        response._content, response._content_consumed = body, True
        response.headers.update(headers)
    else:
        # `raise_for_status` needs a request. The headers come last, as the body is decoded already.
        response = package.Response(
            data["status"],
            content=body,
            request=package.Request("GET", ""),
            extensions={"reason_phrase": data["reason"].encode()},
        )
        response.headers = package.Headers(headers, encoding="utf-8")
    response.encoding = data["encoding"]
    return response
