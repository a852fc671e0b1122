"""Exceptions as the session protocol carries them."""

import contextlib
import traceback
from collections.abc import Callable
from typing import Any

from ..._app.values import exceptions
from ..._core import errors
from ..._core.effect.evidence import Reply
from ..._core.effect.no_result import of_error
from ..._core.errors import Aborted, Error, Exposure, Held, Invalid, Refused, Residue
from ..._core.records.identity import shorten
from ..._core.records.types import Json
from ..._core.safety import secrets
from ..._core.workflow import failures

DEEPEST = 4

Origin = Callable[[BaseException], int | None]  # gives the request that an error has answered


def report(error: BaseException, op: str, origin: Origin, depth: int = 0) -> Json:
    """`op` is that of the order whose code it has left."""
    if (id := origin(error)) is not None:
        return {"id": id}
    reply = of_error(error)
    if reply.seen != "unknown" and op != "step":  # whose re-run must meet the same class
        return verdict(reply)
    if isinstance(error, BaseExceptionGroup) and depth < DEEPEST:
        inner = [report(one, op, origin, depth + 1) for one in error.exceptions]
        return {"message": shorten(error.message), "errors": inner}
    nature = failures.nature if op in ("run", "block") else failures.nature_in_step
    told: dict[str, Json] = {
        "types": [type(error).__name__],
        "message": reply.note.partition(": ")[2] if reply.seen == "unknown" else reply.note,
        "stack": shorten("".join(traceback.format_exception(error))[-2500:], 2500),
        "nature": "passing" if failures.pause_in(error) else nature(error),
        "retry_after": failures.retry_after(error),
    }
    with contextlib.suppress(Exception):
        told["data"] = exceptions.stored(error, secrets.NONE)
    return told


def verdict(reply: Reply) -> Json:
    """The report of a refusal, or of a request that was not sent."""
    told = {"stored": reply.stored, "retry_after": reply.retry_after}
    return {"verdict": reply.seen, "message": reply.note, **told}


def bug(message: str) -> Json:
    return {"types": ["Invalid"], "message": message, "nature": "bug"}


def instead(told: dict[str, Json], why: Invalid) -> dict[str, Json]:
    """The end of an order, without the value or the details that the site would refuse."""
    if "error" not in told:
        return {"unstorable": str(why)}
    kept = ("types", "message", "nature", "verdict", "stored")
    return {"error": {name: told["error"][name] for name in kept if name in told["error"]}}


def answered(told: Json, own: BaseException | None) -> BaseException:
    """`own` is what the request's own code has raised, if that is at hand. May raise `Invalid`."""
    is_own = told["type"] == ("Refused" if isinstance(own, Refused) else None)
    return own if own and (is_own or told["type"] == "Raised") else _made(told)


def _made(told: Json) -> Exception:
    kind, message = told["type"], told["message"]
    if kind == "Raised":
        return _revived(told["report"])
    error: Any
    if kind == "TimeoutError":
        error = errors.SignalTimeout(message)
    elif kind == "Aborted":
        error = Aborted(
            message,
            cause=_cause(told["cause"]) if told.get("cause") else None,
            residue=[Residue(**item) for item in told["residue"]],
            exposed=[Exposure(**i | {"reactions": tuple(i["reactions"])}) for i in told["exposed"]],
            kind=told["kind"],
        )
    elif kind == "Held":
        error = Held(message, reason=told["reason"], kind=told["kind"])
    else:
        error = getattr(errors, kind, Error)(message)
        if isinstance(error, Refused):
            error.reason = told["reason"]
    error.effect_id, error.workflow_id = told.get("effect_id"), told.get("workflow_id")
    made: Exception = error
    return made


def _cause(told: Json) -> Exception:
    try:
        return _made(told)
    except Invalid as lost:
        return lost


def _revived(told: Json) -> Exception:
    if "errors" in told:
        return ExceptionGroup(told["message"], list(map(_revived, told["errors"])))
    try:
        return exceptions.revived(told["data"])
    except (Invalid, KeyError, TypeError):
        what = f"{told.get('types', ['An error'])[0]}: {told.get('message', '')}"
        raise Invalid(f"This code cannot make again what was raised ({what}).") from None
