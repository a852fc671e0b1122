"""Signing in and out."""

from typing import Any

from fastapi import APIRouter, Request, Response

from ..api.site import address_of
from . import frame, operators, render
from .frame import Console
from .sessions import LIFETIME, WINDOW, Throttled

LARGEST_FORM = 16 << 10

routes = APIRouter()


@routes.get("/sign-in")
async def ask(request: Request, next: str = "") -> Response:
    return _page(request.app.state.console, 200, next)


@routes.post("/sign-in")
async def sign_in(request: Request) -> Response:
    console: Console = request.app.state.console
    form = await frame.read_form(request, LARGEST_FORM)
    name, next = form.get("name", ""), form.get("next", "")
    try:
        session = console.sessions.begin(name, form.get("password", ""), address_of(request))
    except Throttled:
        response = _page(console, 429, next, name, "Too many tries. Wait for a minute.")
        response.headers["Retry-After"] = str(WINDOW)
        return response
    if not session:
        return _page(console, 403, next, name, "That name and password do not match.")
    _end_session(console, request)  # its cookie is replaced, so nobody could sign out of it
    response = frame.redirect(next)
    response.set_cookie(console.cookie, session.token, LIFETIME, **_cookie(console))
    return response


@routes.post("/sign-out")
async def sign_out(request: Request) -> Response:
    """Takes no CSRF token, since a tab may have that of an earlier session.

    The guard has already turned away any form from another origin.
    """
    console: Console = request.app.state.console
    _end_session(console, request)
    response = frame.redirect(render.url("/sign-in"))
    response.delete_cookie(console.cookie, **_cookie(console))
    return response


def _end_session(console: Console, request: Request) -> None:
    console.sessions.end(request.cookies.get(console.cookie, ""))


def _cookie(console: Console) -> dict[str, Any]:
    # Lax, so that a link in a notification opens signed in. No GET changes anything.
    return {"path": render.ROOT, "secure": console.protected, "httponly": True, "samesite": "lax"}


def _page(console: Console, status: int, next: str, name: str = "", problem: str = "") -> Response:
    anybody = bool(operators.load(console.sessions.path))
    values = {"next": next, "name": name, "problem": problem, "anybody": anybody}
    return render.html("sign_in.html", status, visit=None, **values)
