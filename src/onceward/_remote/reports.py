"""Errors as they travel: what an agent's code has thrown, and what a request has ended in."""

import dataclasses
import re
from collections.abc import Callable, Iterator

from pydantic_core import to_json

from .._core.errors import Aborted, Error, Held, Invalid, NotSent, Refused
from .._core.records.identity import shorten
from .._core.records.types import Json
from .._core.workflow import failures
from .._core.workflow.failures import Nature, Thrown
from .shapes import Report

DEEPEST = 4
LONGEST_STACK = 3000
LONGEST_DATA = 60_000  # bytes, within what is stored of one part of an exception

# JavaScript's own classes for a mistake in the program.
_BUGS = {
    *("TypeError", "ReferenceError", "RangeError", "SyntaxError", "URIError", "EvalError"),
    *("AssertionError", "DOMException"),
}
# Those of Node.js, undici and axios, and of the SDKs of model providers and of Stripe.
_PASSING_CODE = re.compile(
    r"ECONN(RESET|REFUSED|ABORTED)|ETIMEDOUT|EPIPE|ENOTFOUND|EAI_AGAIN|E(HOST|NET)(UNREACH|DOWN)"
    r"|UND_ERR_(\w+_TIMEOUT|SOCKET|CLOSED)|ERR_(NETWORK|SOCKET_\w+|STREAM_PREMATURE_CLOSE)"
)
_PASSING_TYPE = re.compile(r"\w*(Timeout|Connection|RateLimit|Abort|Retry|Overloaded)Error")
_TO_ABORT = "To abort on purpose, throw Refused, or a class that is listed in `errors`."


def raised(report: Report, earlier: Callable[[int], Exception | None], depth: int = 0) -> Exception:
    """`earlier` gives the error with which a request was answered."""
    if report.id is not None:
        return earlier(report.id) or Invalid("It threw an error that belongs to other work.")
    message = shorten(report.message, 2000)
    if report.verdict == "refused":
        return Refused(message, stored=report.stored)
    if report.verdict == "not_sent":
        return NotSent(message, retry_after=report.retry_after)
    if report.errors and depth < DEEPEST:
        return ExceptionGroup(message, [raised(one, earlier, depth + 1) for one in report.errors])
    kept = report.model_dump(exclude_defaults=True)
    kept |= {"message": message, "stack": shorten(report.stack, LONGEST_STACK)}
    if len(to_json(kept)) > LONGEST_DATA:
        kept = {name: value for name, value in kept.items() if name not in ("data", "cause")}
    name = shorten(next(iter(report.types), "Error"), 100)
    error = Thrown(name, message, report.nature or _nature(report), kept)
    if error.nature == "bug" and not report.nature and _BUGS.isdisjoint(report.types):
        error.advice = _TO_ABORT
    if report.cause and report.cause.id is not None:
        error.__cause__ = earlier(report.cause.id)
    return error


def _nature(report: Report) -> Nature:
    """As `failures.nature`, for JavaScript. `fetch` wraps a lost connection in a TypeError."""
    for one in _with_causes(report):
        is_passing = _PASSING_CODE.fullmatch(one.code or "") or one.verdict == "not_sent"
        is_passing = is_passing or any(map(_PASSING_TYPE.fullmatch, one.types))
        if is_passing or failures.is_passing_status(one.status or 0):
            return "passing"
    is_error = "Error" in report.types
    return "deliberate" if report.own and is_error and _BUGS.isdisjoint(report.types) else "bug"


def _with_causes(report: Report | None) -> Iterator[Report]:
    while report:
        yield report
        report = report.cause


def told(error: BaseException, depth: int = 0) -> dict[str, Json]:
    """The `error` of an answer."""
    if isinstance(error, Thrown):
        return {"type": "Raised", "message": str(error), "report": error.report}
    if isinstance(error, BaseExceptionGroup):
        inner = [_report(one, depth + 1) for one in error.exceptions if depth < DEEPEST]
        report = {"types": ["AggregateError", "Error"], "message": error.message, "errors": inner}
        return {"type": "Raised", "message": error.message, "report": report}
    fields: dict[str, Json] = {"type": _type(error), "message": str(error)}
    if isinstance(error, Error):
        fields |= {"effect_id": error.effect_id, "workflow_id": error.workflow_id}
    if isinstance(error, Refused | Held):
        fields["reason"] = error.reason
    if isinstance(error, Held | Aborted):
        fields["kind"] = error.kind
    if isinstance(error, Aborted):
        fields["residue"] = list(map(dataclasses.asdict, error.residue))
        fields["exposed"] = list(map(dataclasses.asdict, error.exposed))
        fields["cause"] = told(error.cause, depth + 1) if error.cause and depth < DEEPEST else None
    return fields


def _report(error: BaseException, depth: int) -> Json:
    fields = told(error, depth)
    return fields.get("report") or {"types": [fields["type"], "Error"], "message": str(error)}


def _type(error: BaseException) -> str:
    if isinstance(error, TimeoutError):
        return "TimeoutError"
    public = (k.__name__ for k in type(error).__mro__ if Error in k.__bases__)
    return next((name for name in public if name in _TYPES), "Error")


_TYPES = {
    *("Refused", "NotSent", "Held", "Conflict", "Stale", "Unsafe", "Aborted", "Invalid"),
    *("Unavailable", "Misconfigured"),
}
