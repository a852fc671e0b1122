"""Tells an exception that was raised on purpose from a bug and from a passing failure.

Only the first is a decision, so only the first may undo anything.
"""

import dis
import sys
import traceback
from collections.abc import Iterator
from types import FrameType
from typing import Literal

from ..errors import Error, Held, Invalid, Misconfigured, NotSent, SignalTimeout, Unavailable
from ..records.types import Json

Nature = Literal["deliberate", "bug", "passing"]

# The classes of the standard library with which a program says "no". The rest tell of a bug.
_REFUSALS = (Exception, ValueError, RuntimeError, PermissionError)
# By name, so that no client library is imported: those of the standard library, httpx, requests,
# urllib3, aiohttp, botocore, database drivers, and the SDKs of model providers and of Stripe.
_PASSING = frozenset(
    {
        *("TimeoutError", "ConnectionError", "gaierror", "IncompleteRead", "SSLEOFError"),
        *("SMTPServerDisconnected", "TimeoutException", "NetworkError", "RemoteProtocolError"),
        *("ProxyError", "Timeout", "ChunkedEncodingError", "MaxRetryError", "ProtocolError"),
        *("ClientConnectionError", "ClientPayloadError", "HTTPClientError", "OperationalError"),
        *("APIConnectionError", "APITimeoutError", "RateLimitError", "OverloadedError"),
        *("ThrottlingException", "ServiceUnavailable", "DeadlineExceeded", "ResourceExhausted"),
    }
)
_STATUS_FIELDS = ("status_code", "http_status", "status", "code")
# Where a future or a mock raises an exception that was made elsewhere.
_PASSES_ON = ("__get_result", "result", "_execute_mock_call")
_RUNTIMES = ("onceward", "temporalio", "dbos")  # which call the program
_RAISE = dis.opmap["RAISE_VARARGS"]
_LONGEST_CHAIN = 20


class ReadFailed(Error):
    """A read-only tool gave no answer. It has the nature of what the tool raised."""

    nature: Nature = "passing"


class Thrown(Exception):
    """What a remote agent's code has thrown, as that agent has reported it."""

    advice = ""  # for a workflow that it holds

    def __init__(self, kind: str, message: str, nature: Nature, report: Json) -> None:
        super().__init__(message)
        self.kind, self.nature, self.report = kind, nature, report


class ErrorResponse(Error):
    """A step has returned a response that tells of a passing failure."""

    def __init__(self, message: str, response: object) -> None:
        super().__init__(message)
        self.response = response


class Unusable(Error):
    """An effect has happened, and its result cannot be handed over."""


def kind_of(error: BaseException) -> str:
    """The name of its class, in the program that raised it."""
    return error.kind if isinstance(error, Thrown) else type(error).__name__


def nature(error: BaseException) -> Nature:
    """Of an exception that has left a workflow's own code. A group is as grave as its worst."""
    if isinstance(error, BaseExceptionGroup):
        natures = {nature(leaf) for leaf in leaves(error)}
        return "bug" if "bug" in natures else "passing" if "passing" in natures else "deliberate"
    if isinstance(error, ReadFailed | Thrown):
        return error.nature
    if isinstance(error, SignalTimeout):
        return "deliberate"
    if not isinstance(error, Exception) or _is_passing(error):
        return "passing"
    if isinstance(error, Error):
        return "bug" if isinstance(error, Invalid | Misconfigured | Unusable) else "deliberate"
    kind = type(error)
    if _is_standard(kind.__module__) and kind not in _REFUSALS:
        return "bug"
    return "deliberate" if _was_raised_by_choice(error) else "bug"


def nature_in_step(error: BaseException) -> Nature:
    """The same for a step or a read, where an SDK may have wrapped a passing failure."""
    cause: BaseException | None = error
    for _ in range(_LONGEST_CHAIN):
        if cause is None:
            break
        if any(map(_is_passing, leaves(cause))):
            return "passing"
        cause = cause.__cause__
    return nature(error)


def pause_in(error: BaseException | None) -> Error | None:
    """The error, or the one in its group, that calls for waiting rather than for an abort."""
    if isinstance(error, BaseExceptionGroup):
        return next(filter(None, map(pause_in, error.exceptions)), None)
    return error if isinstance(error, Held | Unavailable) else None


def leaves(error: BaseException) -> Iterator[BaseException]:
    if isinstance(error, BaseExceptionGroup):
        for inner in error.exceptions:
            yield from leaves(inner)
    else:
        yield error


def retry_after(error: BaseException) -> float:
    """The seconds that the response in an exception asks its client to wait, if it does."""
    if isinstance(error, Thrown):
        return float(error.report.get("retry_after") or 0)
    try:
        return max(float(getattr(error, "response", error).headers["retry-after"]), 0.0)  # type: ignore[union-attr]
    except Exception:
        return 0.0


def _is_passing(error: BaseException) -> bool:
    if isinstance(error, NotSent | ErrorResponse) or any(
        k.__name__ in _PASSING for k in type(error).__mro__
    ):
        return True
    reason = getattr(error, "reason", None) if isinstance(error, OSError) else None
    if isinstance(reason, OSError) and _is_passing(reason):  # as urllib wraps it
        return True
    return any(map(is_passing_status, _statuses(error)))


def is_passing_status(status: int) -> bool:
    return status in (408, 429) or 500 <= status < 600


def _statuses(error: BaseException) -> list[int]:
    try:
        response = getattr(error, "response", None)
        found = [getattr(one, name, None) for one in (error, response) for name in _STATUS_FIELDS]
        if isinstance(response, dict):  # botocore's
            found.append(response.get("ResponseMetadata", {}).get("HTTPStatusCode"))
    except Exception:
        return []  # a property of the exception has failed
    return [status for status in found if isinstance(status, int)]


def _was_raised_by_choice(error: BaseException) -> bool:
    """Whether a `raise` of the program's own stands behind it.

    Not so for the `ValueError` of `int("x")`, nor for what a library raises at a missing column
    or an expired token.
    """
    last = error.__traceback__
    if last is None:
        return True
    packages = (_package(frame) for frame, _ in traceback.walk_tb(last))
    # The program may be installed as well. It is the first to be called by the runtime.
    own = next(
        (name for name in packages if name not in _RUNTIMES and not _is_standard(name)), None
    )
    while last.tb_next:
        last = last.tb_next
    code, package = last.tb_frame.f_code, _package(last.tb_frame)
    if _is_standard(package):
        return code.co_name in _PASSES_ON
    is_library = package not in (own, "onceward") and "-packages" in code.co_filename
    return code.co_code[last.tb_lasti] == _RAISE and not is_library


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", "")).partition(".")[0]


def _is_standard(module: str) -> bool:
    return module.partition(".")[0] in sys.stdlib_module_names
