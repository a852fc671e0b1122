"""The newest workflows, and calls outside any."""

from datetime import UTC, datetime, timedelta
from typing import Annotated

from fastapi import APIRouter, Query, Response

from .._core.errors import Invalid
from .._core.identity import checked_name
from .._core.producer import REMOTE
from .._ledger.overview import Place
from . import render
from .frame import Visiting

PAGE = 50
STATES = ("open", "held", "committing", "committed", "aborting", "aborted", "residue")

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
) -> Response:
    if app := app.strip():
        checked_name("an app", app.removeprefix(REMOTE))
    if state and state not in STATES:
        raise Invalid(f"The state must be one of {', '.join(STATES)}.")
    given = None if before is None else Place(_EPOCH + before * _TICK, stream)
    rows, next = await visit.survey(
        lambda overview, now: overview.begun(
            given or Place(render.utc(now)), app or None, state or None, PAGE
        )
    )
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
