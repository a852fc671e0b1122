"""What an operator can do on a workflow's page: send it a signal, or abort it while it waits."""

from typing import Any

from fastapi import APIRouter, Response

from ..._app.values.codec import DEFAULT_MAX_BYTES, Codec
from ..._app.values.typed_text import parsed
from ..._core.errors import Conflict, Held, Invalid
from ..._core.records.identity import checked_name, shorten
from ..._runtime.session import Changed
from . import render, workflow
from .frame import Visit, Visiting
from .view import Shown

routes = APIRouter()


@routes.post("/workflow/signal")
async def signal(visit: Visiting) -> Response:
    """The form brings the signal's key, so sending it twice sends one signal."""
    app, id = _subject(visit)
    name, text = visit.form.get("name", "").strip(), visit.form.get("payload", "")
    try:
        value = parsed("The payload", text) if text.strip() else None
        payload = Codec("The payload", Any, DEFAULT_MAX_BYTES).store(value)
        key, by = visit.form.get("key", ""), visit.operator.name
        is_new = await (await visit.view.steering(app, id)).signal(id, name, payload, key, by)
    except (Conflict, Held, Invalid) as error:
        refused = workflow.Refused(shorten(str(error), 400), name, text)
        status = 400 if isinstance(error, Invalid) else 409
        return await workflow.again(visit, app, id, status, refused)
    if is_new:
        visit.flash(f"Sent the signal {name}.")
    else:
        visit.flash(f"This form had already sent {name}. Nothing more was sent.", "info")
    return visit.redirect(render.url("/workflow", app=app, id=id))


@routes.post("/workflow/abort")
async def abort(visit: Visiting) -> Response:
    """Refused if the workflow has moved on since its page was drawn."""
    app, id = _subject(visit)
    try:
        work = await visit.view.work(id, app)
        seen = work.account.seen if isinstance(work, Shown) else None
        operator = await visit.view.steering(app, id, seen)
        if not seen or seen.stamp != visit.form.get("stamp"):
            raise Changed()
        await operator.abort_work(id, visit.operator.name)
    except (Conflict, Held) as error:
        return await workflow.again(visit, app, id, 409, workflow.Refused(str(error)))
    visit.flash("Recorded the abort. A worker undoes what can be undone.")
    return visit.redirect(render.url("/workflow", app=app, id=id))


def _subject(visit: Visit) -> tuple[str, str]:
    return checked_name("an app", visit.form.get("app", "")), visit.form.get("id", "")
