"""Puts the console together, as an application of its own beside the bus."""

import logging
import socket
from http import HTTPStatus
from pathlib import Path

from fastapi import Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.staticfiles import StaticFiles

from ... import _settings
from ..._core.errors import Conflict, Error, Invalid
from ..._ops.surveys import Surveys
from ..api.endpoints import NO_TELEMETRY
from ..api.problems import Away
from ..api.site import Site
from . import (
    brakes,
    frame,
    inbox,
    inbox_decisions,
    inbox_memory,
    listing,
    overview,
    reconcile,
    render,
    signin,
    workflow,
    workflow_actions,
)
from .guard import Guard
from .sessions import Sessions
from .view import Views

log = logging.getLogger("onceward")

PAGES = (inbox, inbox_decisions, listing, workflow, workflow_actions, overview, brakes)


def mount(api: FastAPI, site: Site, listener: socket.socket, protected: bool) -> None:
    console = FastAPI(openapi_url=None, redirect_slashes=False, telemetry=NO_TELEMETRY)
    # A browser shares a host's cookies among its ports.
    cookie = f"{'__Secure-' if protected else ''}onceward-{listener.getsockname()[1]}"
    sessions = Sessions(_settings.operator_path())
    console.state.console = frame.Console(Views(site, Surveys(site)), sessions, protected, cookie)
    console.state.inbox = inbox_memory.Memories()
    console.add_exception_handler(frame.SignedOut, _to_sign_in)
    for kind in (Error, HTTPException, RequestValidationError, Exception):
        console.add_exception_handler(kind, _problem)
    console.mount("/static", StaticFiles(directory=Path(__file__).with_name("static")))
    console.include_router(signin.routes)
    for page in PAGES:
        console.include_router(page.routes, dependencies=[Depends(frame.admitted)])
    reconcile.include(console)
    api.mount(render.ROOT, Guard(console, protected))
    api.add_route(render.ROOT, lambda _: frame.redirect(None), include_in_schema=False)


async def _to_sign_in(request: Request, _: Exception) -> Response:
    if rescued := await inbox_memory.rescue(request):
        return rescued
    back = frame.address(request) if request.method == "GET" else None
    return frame.redirect(render.url("/sign-in", next=None if back == render.url("/") else back))


async def _problem(request: Request, error: Exception) -> Response:
    status, told = _explained(error)
    visit = getattr(request.state, "visit", None)
    title = HTTPStatus(status).phrase.capitalize()
    response = render.html("problem.html", status, visit=visit, title=title, told=told)
    if status in (408, 413, 500):
        response.headers["Connection"] = "close"
    return response


def _explained(error: Exception) -> tuple[int, str]:
    if isinstance(error, HTTPException):
        return error.status_code, "No such page." if error.detail == "Not Found" else error.detail
    if isinstance(error, RequestValidationError):
        return 400, "; ".join(f"{e['loc'][-1]}: {e['msg']}" for e in error.errors()) + "."
    if isinstance(error, Invalid | Conflict):
        return 400 if isinstance(error, Invalid) else 409, str(error)
    if not isinstance(error, Error):
        return 500, "The console failed. The server's log says why."
    if not isinstance(error, Away):  # the cause may name the site's own hosts and files
        log.warning("A page could not be served: %s", error)
    return 503, (
        "The console cannot serve this just now, and the server's log says why. If you sent a "
        "decision, look at its item before you send it again."
    )
