"""Ways for a call to end with no result. They mean the same here and at a remote producer."""

import enum
import inspect
from collections.abc import AsyncIterator, Awaitable, Iterator
from typing import Any

from ..errors import Invalid, NotSent, OwnPause, Refused
from ..records.identity import shorten
from ..workflow.failures import kind_of
from .contract import seconds
from .evidence import Reply

_DEPTH = 3  # of the lists and dicts in a returned value that are looked into
_PLAIN = frozenset({str, int, float, bool, bytes, type(None)})

# Classes are known by package and name, so that none of these packages has to be imported.
_STATUS_ATTRIBUTES = {
    ("httpx", "Response"): "status_code",
    ("httpx2", "Response"): "status_code",
    ("requests", "Response"): "status_code",
    ("aiohttp", "ClientResponse"): "status",
    ("urllib3", "HTTPResponse"): "status",
    ("urllib3", "BaseHTTPResponse"): "status",
    ("urllib", "addinfourl"): "status",
    ("http", "HTTPResponse"): "status",
}
_FUTURES = {("_asyncio", "Future"), ("asyncio", "Future"), ("concurrent", "Future")}
_IF_REFUSED = "Raise Refused or NotSent where that proves that nothing happened"


class NoResult(enum.Enum):
    """An answer that is not a result."""

    ABSENT = "absent"
    PENDING = "pending"
    PARTIAL = "partial"

    def __repr__(self) -> str:
        return f"onceward.{self.name}"


def of_error(error: BaseException) -> Reply:
    try:
        text = shorten(str(error), 500)
    except Exception:
        text = "its message cannot be shown"
    # A refusal with an effect id is that of another tool, which this one called on its way.
    if isinstance(error, Refused) and error.effect_id is None:
        return Reply("refused", text, stored=error.stored is True)
    if isinstance(error, NotSent):
        try:
            pause = seconds("retry_after", error.retry_after or 0)
            return Reply("not_sent", text, retry_after=pause, is_own_pause=type(error) is OwnPause)
        except Invalid:
            return Reply("not_sent", text)
    return Reply("unknown", f"{kind_of(error)}: {text}".removesuffix(": "))


def of_unfinished(value: Any) -> Reply | None:
    """The reply for a returned value whose work has yet to be done. Coroutines are closed.

    It is unknown, because the function may have acted before it returned.
    """
    items = list(_items(value))
    causes = [cause for item in items if (cause := _unfinished(item))]
    for item in filter(inspect.iscoroutine, items):
        if inspect.getcoroutinestate(item) == inspect.CORO_CREATED:
            item.close()
    return Reply("unknown", f"it returned {causes[0]}") if causes else None


def status_of(value: Any) -> int | None:
    """That of an HTTP response of a common client."""
    names = (_STATUS_ATTRIBUTES[kind] for kind in _classes(value) if kind in _STATUS_ATTRIBUTES)
    status = next((getattr(value, name) for name in names), None)
    return status if isinstance(status, int) else None


def of_failure(value: Any) -> Reply | None:
    """The reply for a returned value that reports a failure, which is no proof of absence."""
    cause = next(filter(None, map(_failure, _items(value))), None)
    return Reply("unknown", f"it returned {cause}") if cause else None


def _items(value: Any, depth: int = _DEPTH) -> Iterator[Any]:
    """The value, or those in it: a list of coroutines has done no more than one."""
    if type(value) in _PLAIN:
        return
    if type(value) in (list, tuple, set, dict):
        for item in (value.values() if type(value) is dict else value) if depth else ():
            if type(item) not in _PLAIN:
                yield from _items(item, depth - 1)
    elif depth and _is_future(value) and value.done() and not value.cancelled():
        yield from _items(value.exception() or value.result(), depth - 1)
    else:
        yield value


def _classes(value: Any) -> list[tuple[str, str]]:
    return [(str(kind.__module__).partition(".")[0], kind.__name__) for kind in type(value).__mro__]


def _is_future(value: Any) -> bool:
    return not _FUTURES.isdisjoint(_classes(value))


def _unfinished(value: Any) -> str | None:
    name = type(value).__name__
    if _is_future(value):
        return f"a {name} that has not finished. Wait for it, and return its result"
    if isinstance(value, Awaitable):
        return f"an awaitable ({name}) that was never awaited. Await it, in an async function"
    # A file, a response or a database's cursor iterates over the outcome of work that is done.
    if isinstance(value, Iterator | AsyncIterator) and not (
        hasattr(value, "read") or hasattr(value, "fetchone")
    ):
        return f"a lazy iterator ({name}) that has not run. Run it to its end, and return a list"
    return None


def _failure(value: Any) -> str | None:
    if isinstance(value, BaseException):
        return f"an exception ({of_error(value).note}). Raise it. {_IF_REFUSED}"
    if ("subprocess", "CompletedProcess") in _classes(value) and value.returncode:
        return f"a process that ended with code {value.returncode}. {_IF_REFUSED}"
    if (status := status_of(value) or 0) >= 400:
        return (
            f"an HTTP response with status {status}. {_IF_REFUSED}, or return a value of your "
            "own where it means success"
        )
    return None
