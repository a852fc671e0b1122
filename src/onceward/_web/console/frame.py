"""What every page stands on: who asks, whether they may, and the way to the runtime."""

import asyncio
import hmac
import re
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal
from urllib.parse import parse_qsl

from fastapi import Depends, Request
from markupsafe import Markup
from starlette.datastructures import ImmutableMultiDict
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import HTMLResponse, RedirectResponse

from ..._core.errors import Held
from ..._core.safety.brakes import Brakes
from ..api.site import BODY_TIMEOUT
from . import render
from .operators import Operator
from .sessions import Session, Sessions
from .view import View, Views

Form = ImmutableMultiDict[str, str]

LARGEST_FORM = 4 << 20
MOST_FIELDS = 2000
MOST_FLASHES = 20

_OWN_PAGE = re.compile(rf"{render.ROOT}/[\w/-]*(\?[!-~]*)?", re.ASCII)


@dataclass(frozen=True, slots=True)
class Console:
    views: Views
    sessions: Sessions
    protected: bool  # by TLS, its own or a proxy's
    cookie: str


class SignedOut(Exception):
    pass


@dataclass(slots=True)
class Visit:
    """One request of somebody who has signed in."""

    request: Request
    console: Console
    session: Session
    form: Form = field(default_factory=Form)
    brakes: Brakes = field(default_factory=Brakes)
    brakes_fault: str | None = None

    @property
    def operator(self) -> Operator:
        return self.session.operator

    @property
    def csrf(self) -> Markup:
        """The field that each form must have."""
        return Markup('<input type="hidden" name="csrf" value="{}">').format(self.session.csrf)

    @property
    def here(self) -> str:
        return address(self.request)

    @property
    def view(self) -> View:
        return self.console.views.within(self.operator.limits)

    def flash(self, text: str, tone: Literal["good", "warn", "bad", "info"] = "good") -> None:
        """Shown once, on the next whole page."""
        self.session.flashes[:] = [*self.session.flashes, (tone, text)][-MOST_FLASHES:]

    def take_flashes(self) -> list[tuple[str, str]]:
        taken, self.session.flashes = self.session.flashes, []
        return taken

    def page(self, template: str, status: int = 200, /, **values: Any) -> HTMLResponse:
        return render.html(template, status, visit=self, **values)

    def redirect(self, to: str | None) -> RedirectResponse:
        return redirect(to)


def address(request: Request) -> str:
    query = request.scope["query_string"].decode("latin-1")
    return str(request.scope["path"] + ("?" + query if query else ""))


def redirect(to: str | None) -> RedirectResponse:
    """Anything but a page of the console leads to its home."""
    return RedirectResponse(to if to and _OWN_PAGE.fullmatch(to) else render.url("/"), 303)


async def read_form(request: Request, most: int) -> Form:
    too_large = HTTPException(413, f"The form is larger than the limit of {most:,} bytes.")
    if int(request.headers.get("content-length", 0)) > most:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_TIMEOUT):
            async for chunk in request.stream():
                body += chunk
                if len(body) > most:
                    raise too_large
        return Form(parse_qsl(body.decode(), True, errors="strict", max_num_fields=MOST_FIELDS))
    except (TimeoutError, ClientDisconnect):
        raise HTTPException(408, "The form did not arrive whole.") from None
    except ValueError:
        told = f"A form must be URL-encoded UTF-8, with at most {MOST_FIELDS:,} fields."
        raise HTTPException(400, told) from None


def _session(request: Request) -> Session:
    console: Console = request.app.state.console
    if not (session := console.sessions.find(request.cookies.get(console.cookie, ""))):
        raise SignedOut
    return session


async def signed_in(request: Request) -> Visit:
    """Admits either role. Whatever is not a GET must carry the session's CSRF token."""
    visit = request.state.visit = Visit(request, request.app.state.console, _session(request))
    if request.method != "GET":
        visit.form = await read_form(request, LARGEST_FORM)
        _session(request)  # a form can take long enough for its sender to lose the role
        if not hmac.compare_digest(
            visit.form.get("csrf", "").encode(), visit.session.csrf.encode()
        ):
            raise HTTPException(403, "The form is not from this session. Load the page again.")
    return visit


async def admitted(visit: Annotated[Visit, Depends(signed_in)]) -> Visit:
    """Whatever is not a GET takes the operator role."""
    if visit.request.method != "GET" and not visit.operator.may_act:
        raise HTTPException(403, "A viewer cannot decide anything. That takes the operator role.")
    try:
        visit.brakes = await visit.view.brakes()
    except Held as error:  # a bad seal there must not keep people from the other pages
        visit.brakes_fault = error.reason
    return visit


Visiting = Annotated[Visit, Depends(admitted)]
