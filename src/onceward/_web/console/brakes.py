"""What a person can do about the banners: resume a paused tool."""

from fastapi import APIRouter, Response

from ..._core.errors import Conflict
from ..._core.records.identity import shorten
from .frame import Visiting

routes = APIRouter()


@routes.post("/resume")
async def resume(visit: Visiting) -> Response:
    app, tool, by = visit.form.get("app", ""), visit.form.get("tool", ""), visit.operator.name
    try:
        await visit.view.resume(app, tool, by)
    except Conflict as error:
        visit.flash(shorten(str(error), 400), "warn")
    else:
        visit.flash(f"Resumed {tool}.")
    return visit.redirect(visit.form.get("back"))
