"""Reconciling by an export: upload it, say what it holds, see what it would do, and apply that."""

import asyncio
import logging
from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

from fastapi import APIRouter, FastAPI, Query, Response

from ..._app.exports import described
from ..._core.errors import Invalid
from ..._core.reconcile import words
from ..._core.reconcile.findings import DISPUTES, Finding
from ..._core.records.identity import shorten
from ..._files import table
from ..._files.export import Export
from . import reconcile_form as form
from . import render, uploads
from .frame import Visit, Visiting
from .reconcile_memory import LIFETIME, Comparison, File, Memory, size_of

log = logging.getLogger("onceward")

FIRST_SHOWN, PAGE = 10, 500
MOST_COLUMNS = 300  # that are offered
PATIENCE = 15  # seconds, after which the page says that recording goes on

CHANGED = ("Left out", "It changed after it was compared, so nothing was recorded for it.")

routes = APIRouter()


class Section(NamedTuple):
    title: str
    meaning: str
    total: int
    items: Sequence[Any]  # findings, or rows that no effect explains


def include(console: FastAPI) -> None:
    """Each route admits by itself, since one takes a file, which the frame alone would refuse."""
    console.state.exports = Memory()
    console.include_router(routes)


@routes.get("/reconcile")
async def start(visit: Visiting) -> Response:
    return _start(visit)


@routes.post("/reconcile")
async def upload(upload: uploads.Uploading) -> Response:
    visit, name, data = upload.visit, shorten(upload.name), upload.data
    if not name:
        return _start(visit, "Choose a file first.")
    received = await visit.view.now()
    try:
        async with _memory(visit).reading:
            columns = await asyncio.to_thread(table.columns, data, name)
    except Invalid as error:
        return _start(visit, str(error))
    told = visit.form.get("saved", "")
    file = File(
        owner=visit.operator.owner,
        size=2 * len(data),  # its columns are a part of it
        name=name,
        data=data,
        columns=columns[:MOST_COLUMNS],
        saved=int(told) / 1000 or None if told.isdecimal() and len(told) < 15 else None,
        received=received,
    )
    _memory(visit).keep(file)
    return visit.redirect(render.url("/reconcile/file", id=file.id))


@routes.get("/reconcile/file")
async def describe(visit: Visiting, id: str = "") -> Response:
    file = _memory(visit).find(visit.operator.owner, File, id)
    return visit.page(
        "reconcile_file.html",
        file=file,
        tools=form.tools(await visit.view.subjects()),
        form=form,
        more_columns=len(file.columns) == MOST_COLUMNS,
    )


@routes.post("/reconcile/file")
async def compare(visit: Visiting, id: str = "") -> Response:
    memory = _memory(visit)
    file = memory.find(visit.operator.owner, File, id)
    memory.keep(file)
    try:
        file.typed, file.problem = form.typed(visit.form), ""
        memory.keep(comparison := await _compare(visit, file))
    except Invalid as error:
        file.problem = str(error)
        return visit.redirect(render.url("/reconcile/file", id=id))
    return visit.redirect(render.url("/reconcile/findings", id=comparison.id))


async def _compare(visit: Visit, file: File) -> Comparison:
    columns, scope = form.options(file)
    async with _memory(visit).reading:
        export = await asyncio.to_thread(Export, file.data, file.name, columns, form.spell)
        plan = await visit.view.plan(export, scope)
    findings = [found for found in plan.report.findings if found.kind != "agrees"]
    kept = plan._replace(report=plan.report._replace(findings=findings))
    return Comparison(
        owner=file.owner,
        size=await asyncio.to_thread(size_of, kept),
        file_id=file.id,
        tool=scope.tool,
        plan=kept,
        rows=len(export.rows),
        ignored=export.ignored,
        agreeing=len(plan.report.findings) - len(findings),
    )


@routes.get("/reconcile/findings")
async def findings(
    visit: Visiting, id: str = "", only: str = "", page: Annotated[int, Query(ge=1)] = 1
) -> Response:
    comparison = _memory(visit).find(visit.operator.owner, Comparison, id)
    state, changed = _progress(comparison)
    sections = _sections(comparison, changed)
    if only and only not in sections:
        raise Invalid(f"The list must be one of {', '.join(sections)}.")
    first, most = ((page - 1) * PAGE, PAGE) if only else (0, FIRST_SHOWN)
    return visit.page(
        "reconcile_findings.html",
        comparison=comparison,
        state=state,
        news=sum(found.is_news for found in comparison.plan.report.findings) - len(changed),
        changed=len(changed),
        sections=sections,
        disputes=DISPUTES,
        described=described,
        only=only,
        page=page,
        first=first,
        most=most,
    )


@routes.post("/reconcile/findings")
async def apply(visit: Visiting, id: str = "") -> Response:
    """Records the very plan that was shown, in one task however often it is asked to."""
    by = visit.operator.name
    comparison = _memory(visit).find(visit.operator.owner, Comparison, id)
    if comparison.applying is None:
        _memory(visit).keep(comparison)
        comparison.applying = asyncio.ensure_future(visit.view.apply(comparison.plan, by))
        comparison.applying.add_done_callback(_log_failure)
    await asyncio.wait([comparison.applying], timeout=PATIENCE)
    return visit.redirect(render.url("/reconcile/findings", id=id))


def _log_failure(task: asyncio.Task[list[Finding]]) -> None:
    if not task.cancelled() and (error := task.exception()):
        log.warning("An export could not be applied in full: %s", error)


def _progress(comparison: Comparison) -> tuple[str, list[Finding]]:
    """With the findings that were left out."""
    if (task := comparison.applying) is None:
        return "shown", []
    if not task.done():
        return "recording", []
    return ("failed", []) if task.cancelled() or task.exception() else ("recorded", task.result())


def _sections(comparison: Comparison, changed: list[Finding]) -> dict[str, Section]:
    report, left = comparison.plan.report, {found.effect.id for found in changed}
    sections = {"changed": Section(*CHANGED, len(changed), changed)}
    for kind, heading in words.HEADINGS.items():
        found = [found for found in report.of(kind) if found.effect.id not in left]
        count = comparison.agreeing if kind == "agrees" else len(found)
        sections[kind] = Section(*heading, count, found)
    strays = report.unexplained
    return sections | {"unexplained": Section(*words.UNEXPLAINED, len(strays), strays)}


def _start(visit: Visit, problem: str = "") -> Response:
    return visit.page(
        "reconcile.html",
        400 if problem else 200,
        problem=problem,
        files=list(_memory(visit).of(visit.operator.owner, File).values()),
        uploads=uploads,
        lifetime=LIFETIME,
    )


def _memory(visit: Visit) -> Memory:
    memory: Memory = visit.request.app.state.exports
    return memory
