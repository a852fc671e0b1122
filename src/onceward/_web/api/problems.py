"""How an error reads over HTTP. The codes are part of the wire format."""

import logging

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse

from ..._bus.arrivals import CannotVerify, Delayed, Full, Unverified
from ..._bus.intake import Forbidden, Replayed, Untimely
from ..._bus.rates import RateLimited
from ..._core.errors import Conflict, Error, Held, Invalid
from ..._core.messaging.message import Fenced
from ..._core.messaging.wire import TooLarge
from ..._core.records.identity import shorten

log = logging.getLogger("onceward")

AWAY = "The site cannot serve it just now. The outcome is unknown: ask again."
UNVERIFIED = "It is not verified: {}. Check that the credential is this site's, and is in force."


class TooSlow(Error):
    pass


class Away(Error):
    """Its cause is in the log already."""


# The first that fits counts.
PROBLEMS: tuple[tuple[type[Exception], int, str], ...] = (
    (TooLarge, 413, "too_large"),
    (Invalid, 400, "invalid"),
    (CannotVerify, 503, "unavailable"),
    (Unverified, 401, "unverified"),
    (Forbidden, 403, "forbidden"),
    (TooSlow, 408, "too_slow"),
    (Fenced, 409, "fenced"),
    (Conflict, 409, "conflict"),
    (Replayed, 409, "replayed"),
    (Untimely, 409, "untimely"),
    (RateLimited, 429, "rate_limited"),
    (Full, 503, "arrivals_full"),
    (Error, 503, "unavailable"),
)
OF_ROUTING = {404: "not_found", 405: "method_not_allowed"}
INTERNAL = "internal"


async def respond(request: Request, error: Exception) -> JSONResponse:
    if isinstance(error, HTTPException):
        code = OF_ROUTING.get(error.status_code, "invalid")
        return _problem(error.status_code, code, error.detail, dict(error.headers or {}))
    if isinstance(error, Held) and error.kind == "unverified_message":
        held = {"arrival": error.effect_id, "reason": error.reason, "message": str(error)}
        return JSONResponse(held, 202, {"Retry-After": "1"} if isinstance(error, Delayed) else {})
    for kind, status, code in PROBLEMS:
        if isinstance(error, kind):
            told = UNVERIFIED.format(error) if code == "unverified" else str(error)
            if code == "unavailable":
                told = AWAY  # the cause may name the site's own hosts and files
                if not isinstance(error, Away):
                    log.warning("A request could not be served: %s", error)
            headers = {"Connection": "close"} if status in (408, 413) else {}
            if status in (429, 503):
                headers["Retry-After"] = str(getattr(error, "retry_after", 1))
            return _problem(status, code, told, headers)
    return _problem(500, INTERNAL, "The site failed. Its log says why.", {"Connection": "close"})


def _problem(status: int, code: str, message: str, headers: dict[str, str]) -> JSONResponse:
    return JSONResponse({"error": code, "message": shorten(message, 2000)}, status, headers)
