"""Stores the exception of a step, and makes it again for a re-run. No constructor is called."""

import sys
from collections.abc import Iterator
from typing import Any

from pydantic_core import PydanticCustomError, ValidationError

from ..._core.errors import Invalid
from ..._core.records.identity import shorten
from ..._core.records.types import Json
from ..._core.safety.secrets import Secrets
from .codec import Codec
from .exact.classes import is_same_module

LONGEST_MESSAGE = 2000
DEEPEST = 4

_CLIENTS = ("httpx", "httpx2")
_PART = Codec("A part of an exception", Any, 1 << 16)
# What built-in exceptions keep beside their `args`, and outside their `__dict__`.
_BUILT_IN = (
    *("errno", "strerror", "filename", "filename2", "name", "path", "encoding", "object"),
    *("start", "end", "reason", "msg", "lineno", "offset", "text"),
)


def stored(error: BaseException, hidden: Secrets, depth: int = 0) -> Json:
    """A part of it that cannot be stored is left out, and the `hidden` values are masked."""
    kind = type(error)
    body: dict[str, Json] = {"module": kind.__module__, "type": kind.__qualname__}
    body["message"] = hidden.text(_message(error))
    if isinstance(error, BaseExceptionGroup):
        body["args"] = [hidden.text(error.message)]
        inner = error.exceptions if depth < DEEPEST else ()
        body["group"] = [stored(one, hidden, depth + 1) for one in inner]
    elif isinstance(error, ValidationError):
        found = error.errors(include_url=False, include_context=False)
        body["args"] = [error.title]
        body["errors"] = [
            hidden.value(_kept(one) or _kept({**one, "input": None})) for one in found
        ]
    else:
        body["args"] = [hidden.value(_argument(argument)) for argument in error.args]
    own = {n: getattr(error, n, None) for n in _BUILT_IN if _is_built_in(kind, n)}
    parts = {
        n: _PART.try_store(v)
        for n, v in (own | vars(error)).items()
        if n not in own or v is not None
    }
    body["fields"] = {n: hidden.value(value) for n, (value, why) in parts.items() if why is None}
    if request := _request_of(error):
        body["request"] = hidden.value(request)
    if error.__cause__ and depth < DEEPEST:
        body["cause"] = stored(error.__cause__, hidden, depth + 1)
    return body


def revived(body: Json) -> Exception:
    """Raises `Invalid` if it would not be the exception that it was."""
    kind = _class(body["module"], body["type"])
    try:
        error = _made(kind, body)
        for name, value in body["fields"].items():
            object.__setattr__(error, name, _PART.restore(value))
        if "request" in body:
            _give_request(error, *body["request"])
        is_same = type(error) is kind and ("errors" in body or _message(error) == body["message"])
    except Invalid:
        raise
    except Exception:
        is_same = False
    if not is_same:
        raise Invalid(f"it raised a {body['type']} that cannot be made again ({body['message']})")
    try:
        error.__cause__ = revived(body["cause"]) if "cause" in body else None
    except Invalid as lost:
        error.__cause__ = lost
    return error


def _made(kind: Any, body: Json) -> Exception:
    args = [_PART.restore(argument) for argument in body["args"]]
    if "errors" in body:
        details = [
            {"type": PydanticCustomError(e["type"], e["msg"]), "loc": e["loc"], "input": e["input"]}
            for e in map(_PART.restore, body["errors"])
        ]
        made: Exception = kind.from_exception_data(args[0], details)
        return made
    if "group" in body:
        args.append([revived(inner) for inner in body["group"]])
    base: Any = next(k for k in kind.__mro__ if k.__module__ == "builtins")
    error: Exception = base.__new__(kind, *args) if "group" in body else base.__new__(kind)
    error.args = tuple(args)
    return error


def _request_of(error: BaseException) -> list[str] | None:
    """Where an httpx request went. Its headers, its body and its query may hold a credential."""
    for name in ("_request", "request"):
        request = vars(error).get(name)
        if request is not None and type(request).__module__ in _CLIENTS:
            url = request.url.copy_with(query=None, userinfo=b"")
            return [type(request).__module__, name, request.method, str(url)]
    return None


def _give_request(error: Exception, module: str, name: str, method: str, url: str) -> None:
    client: Any = sys.modules[module] if module in _CLIENTS else None
    vars(error)[name] = request = client.Request(method, url)
    if isinstance(response := vars(error).get("response"), client.Response):
        response.request = request


def _class(module: str, name: str) -> type:
    """Among those that are loaded, since stored data must not choose what is imported."""
    found: Any = sys.modules.get(module)
    for step in name.split("."):
        found = getattr(found, "__dict__", {}).get(step)
    if isinstance(found, type) and issubclass(found, Exception):
        return found
    # A script's module has another name where a worker imports it.
    scripts = ("__main__", "__mp_main__")
    named = {k: None for k in _subclasses(Exception) if k.__qualname__ == name}
    same = [k for k in named if is_same_module(k.__module__, module)]
    moved = [k for k in named if module in scripts or k.__module__ in scripts]
    if same or len(moved) == 1:
        return (same or moved)[-1]
    raise Invalid(f"it raised a {module}.{name}, and this code has no such class")


def _subclasses(kind: type) -> Iterator[type]:
    direct: list[type] = type.__subclasses__(kind)
    for subclass in direct:
        yield subclass
        yield from _subclasses(subclass)


def _is_built_in(kind: type, name: str) -> bool:
    return any(k.__module__ == "builtins" and name in vars(k) for k in kind.__mro__)


def _kept(value: Any) -> Json:
    return _PART.try_store(value)[0]


def _argument(value: Any) -> Json:
    """One that cannot be kept, such as an inner exception, still gives the same message."""
    kept, why = _PART.try_store(value)
    return kept if why is None else shorten(str(value), LONGEST_MESSAGE + 1)


def _message(error: BaseException) -> str:
    try:
        return shorten(str(error), LONGEST_MESSAGE)
    except Exception:
        return "its message cannot be shown"
