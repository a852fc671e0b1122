"""The newest workflows and calls outside any, and the search for work by its values."""

from datetime import UTC, datetime, timedelta
from typing import Annotated

from fastapi import APIRouter, Query, Response

from ..._core.errors import Invalid
from ..._core.messaging.message import is_on_bus
from ..._core.messaging.producer import checked_app
from ..._ledger.overview import Place
from . import render
from .frame import Visit, Visiting

PAGE = 50
MOST_FOUND = 1000
STATES = (
    "unstarted",
    "open",
    "waiting",
    "held",
    "committing",
    "committed",
    "aborting",
    "aborted",
    "residue",
)

_EPOCH = datetime.fromtimestamp(0, UTC)
_TICK = timedelta(microseconds=1)

routes = APIRouter()


@routes.get("/workflows")
async def workflows(
    visit: Visiting,
    app: str = "",
    state: str = "",
    before: Annotated[int | None, Query(ge=0, le=10**17)] = None,
    stream: Annotated[str, Query(pattern=r"^[^\x00]*$")] = "",
    q: str = "",
    limit: Annotated[int, Query(ge=1, le=MOST_FOUND)] = PAGE,
) -> Response:
    if app := app.strip():
        checked_app(app)
    if q.strip():
        return await _search(visit, q, app, limit)
    if state and state not in STATES:
        raise Invalid(f"The state must be one of {', '.join(STATES)}.")
    given = None if before is None else Place(_EPOCH + before * _TICK, stream)
    rows, next = await visit.view.begun(given, app or None, state or None, PAGE)
    older = next and {"before": (next.at - _EPOCH) // _TICK, "stream": next.stream}
    return visit.page(
        "workflows.html",
        rows=rows,
        app=app,
        state=state,
        states=STATES,
        first=given is None,
        older=older,
        reached=next.at if next and len(rows) < PAGE else None,
    )


async def _search(visit: Visit, text: str, app: str, limit: int) -> Response:
    if is_on_bus(text.strip()):
        return visit.redirect(render.url("/workflow", id=text.strip()))
    found, caveats = await visit.view.find(text, app or None, limit)
    if len(found.matches) == 1 and not found.more and "id" in (only := found.matches[0]).matched:
        return visit.redirect(render.url("/workflow", app=only.app, id=only.id))
    return visit.page(
        "search.html",
        q=text,
        app=app,
        found=found,
        caveats=[caveat.replace("`", "") for caveat in caveats],
        longer=min(4 * limit, MOST_FOUND) if found.more and limit < MOST_FOUND else None,
    )
