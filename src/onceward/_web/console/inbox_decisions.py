"""The routes that take the inbox's form: decisions, and what is ticked and typed."""

import asyncio

from fastapi import APIRouter, Response
from starlette.exceptions import HTTPException

from ..._core.errors import Conflict, Invalid
from ..._core.records.identity import canonical, digest
from ..._core.safety.authorship import LONGEST_NOTE
from . import inbox_bulk as bulk
from . import inbox_forms as forms
from . import inbox_memory as memories
from . import render
from .actions import Actions, Outcome
from .briefing_choices import Choice
from .frame import Visit, Visiting
from .inbox_bulk import Review, Row
from .inbox_items import Filter, Item
from .inbox_memory import Memory, Receipt

routes = APIRouter()

MOST_FOLLOWED = 100  # of a review's rows, for which the page reads what workers have done
PATIENCE = 3.0  # before a decision in bulk shows how far it is


def _kept(visit: Visit) -> tuple[Memory, dict[str, forms.Activity]]:
    memory, entries = memories.of(visit), forms.entries(visit.form)
    memory.keep(entries.values())
    return memory, entries


def _back(visit: Visit, **query: str) -> str:
    return forms.with_query(visit.redirect(visit.form.get("back")), **query)


@routes.post("/inbox/keep")
async def keep(visit: Visiting) -> Response:
    """A button that leaves the page says where `to`. The page's script only saves."""
    memory, _ = _kept(visit)
    if "untick" in visit.form:
        memory.keep([entry._replace(ticked=False) for entry in memory.entries.values()])
        return visit.redirect(_back(visit))
    return visit.redirect(visit.form["to"]) if "to" in visit.form else Response(status_code=204)


@routes.post("/inbox/decide")
async def decide(visit: Visiting) -> Response:
    """The same form again, as after a double click, leads to the notice of the first."""
    memory, entries = _kept(visit)
    name, entry = forms.chosen(visit.form, entries)
    page, what = visit.form.get("page", ""), digest(*entry.token, name, canonical(entry.typed))

    def pick(_: Item, offered: list[Choice]) -> Choice:
        if choice := next((choice for choice in offered if choice.name == name), None):
            return choice
        raise Conflict("That choice is not open for this item.")

    async def record() -> Outcome:
        actions = Actions(visit)
        try:
            item = (await actions.find([entry.token])).get(entry.token.name)
            outcome = await actions.take(item, entry, pick)
        finally:
            del memory.deciding[what]
        if outcome.choice:
            receipt = Receipt(Row.of(entry._replace(typed={}), outcome), page)
            memories.add(memory.receipts, what, receipt, memories.MOST_RECEIPTS)
        return outcome

    # "Look again" and "Continue" leave an item as it was, so a new page may ask for them anew.
    if not (page and what in memory.receipts and memory.receipts[what].page == page):
        if what not in memory.deciding:
            memory.deciding[what] = asyncio.create_task(record())
        outcome = await asyncio.shield(memory.deciding[what])
        if what not in memory.receipts:
            return _refused(visit, memory, entry, outcome)
    memory.entries.pop(entry.token.name, None)
    return visit.redirect(_back(visit, decided=memory.receipts[what].id))


def _refused(visit: Visit, memory: Memory, entry: forms.Activity, outcome: Outcome) -> Response:
    if outcome.item is None:
        memory.entries.pop(entry.token.name, None)
    return visit.page(
        "inbox_refused.html",
        outcome.status,
        outcome=outcome,
        entry=entry,
        back=_back(visit),
        page=forms.page_name(),
    )


@routes.post("/inbox/bulk")
async def begin_review(visit: Visiting) -> Response:
    memory, form = _kept(visit)[0], visit.form
    ticked = [entry for entry in memory.entries.values() if entry.ticked]
    review = Review(form.get("bulk", ""), _back(visit))
    if review.choice not in bulk.CHOICES or not (ticked or "matching" in form):
        lacks = "Tick at least one item" if review.choice else "Choose what to do with the items"
        visit.flash(f"{lacks} first.", "warn")
        return visit.redirect(review.back)
    if "matching" in form:
        chosen = Filter(*(form.get(name, "") for name in Filter._fields))
        await bulk.add_matching(visit, review, chosen, form.get("id", ""), dict(memory.entries))
    else:
        await bulk.add_ticked(visit, review, ticked)
    idle = [id for id, old in memory.reviews.items() if not old.task or old.task.done()]
    for id in idle[: 1 - memories.MOST_REVIEWS]:
        del memory.reviews[id]
    memory.reviews[review.id] = review
    return visit.redirect(render.url("/inbox/review", id=review.id))


def _review(memory: Memory, id: str) -> Review:
    if id not in memory.reviews:
        told = "This review is no longer kept. Whatever it left undecided is still in the inbox."
        raise HTTPException(404, told)
    return memory.reviews[id]


@routes.get("/inbox/review")
async def show_review(visit: Visiting, id: str = "") -> Response:
    review = _review(memories.of(visit), id)
    is_running = bool(review.task and not review.task.done())
    followed = [] if is_running else [row for row in review.rows if row.trail][:MOST_FOLLOWED]
    view = visit.view
    progress = {
        row.entry.token.name: await view.progress(row.trail) for row in followed if row.trail
    }
    return visit.page("inbox_bulk.html", review=review, running=is_running, progress=progress)


@routes.post("/inbox/confirm")
async def confirm(visit: Visiting) -> Response:
    """Only the first confirmation of a review starts anything."""
    memory, note = memories.of(visit), visit.form.get("note", "").strip()
    review = _review(memory, visit.form.get("review", ""))

    def done(row: Row) -> None:
        if row.state == "recorded":
            memory.entries.pop(row.entry.token.name, None)

    if review.task is None:
        if len(note) > LONGEST_NOTE:
            raise Invalid(f"The reason must have at most {LONGEST_NOTE:,} characters.")
        for row in review.rows:
            entry = memory.entries.get(row.entry.token.name, row.entry._replace(typed={}))
            if row.state == "ready" and entry.typed != row.entry.typed:
                row.state, row.text = (
                    "left out",
                    "What is typed for it has changed since the review.",
                )
        names = {row.entry.token.name for row in review.rows}
        memory.keep([e._replace(ticked=False) for n, e in memory.entries.items() if n in names])
        review.task = asyncio.create_task(bulk.carry_out(visit, review, note, done))
    await asyncio.wait([review.task], timeout=PATIENCE)
    return visit.redirect(render.url("/inbox/review", id=review.id))
