"""The console's home: what waits for a person, and what became of their last decision."""

from typing import Any

from fastapi import APIRouter, Response

from ..._core.errors import Invalid
from ..._ledger.inbox import MOST_COUNTED, Pile, Place
from . import briefing, inbox_bulk, inbox_memory, render
from . import inbox_forms as forms
from .briefing import Briefing
from .frame import Visit, Visiting
from .inbox_items import Filter, Page

routes = APIRouter()

PAGE_SIZE = 25
# The page is one form, which must stay within `frame`'s limits when it is encoded.
MOST_EDITABLE = 1500
LONGEST_EDITABLE = 250_000
TABS = {
    "": "All",
    "hold": "Holds",
    "approval": "Approvals",
    "residue": "Residue",
    "message": "Messages",
}


@routes.get("/")
async def inbox(visit: Visiting) -> Response:
    return visit.page("inbox.html", **await _listing(visit))


@routes.get("/inbox/items")
async def items(visit: Visiting) -> Response:
    """The part of the page that its script keeps up to date."""
    return visit.page("inbox_update.html", **await _listing(visit))


async def _listing(visit: Visit) -> dict[str, Any]:
    query = visit.request.query_params
    chosen = Filter(*(query.get(name, "") for name in Filter._fields))
    id, after = query.get("id", ""), query.get("after", "")
    place = forms.read_cursor(after)
    if chosen.what not in TABS:
        raise Invalid(f"what must be one of {', '.join(filter(None, TABS))}.")

    memory, decided = inbox_memory.of(visit), query.get("decided", "")
    receipt = next((r for r in memory.receipts.values() if r.id == decided), None)

    trail, session = receipt and receipt.row.trail, visit.view.inbox()
    piles = await session.piles()
    page = await session.search(id, list(filter(chosen.admits, piles)), place, PAGE_SIZE)
    asked = {**chosen._asdict(), "id": id, "after": after}
    told, more = (
        _within_a_form(page) if not id.strip() else ([*map(briefing.of, page.items)], page.more)
    )
    here = {item.name for item in told}
    return {
        "items": told,
        "entries": memory.entries,
        "elsewhere": sum(e.ticked and name not in here for name, e in memory.entries.items()),
        "page": forms.page_name(),
        "decided": decided,
        "receipt": receipt,
        "progress": await visit.view.progress(trail) if trail else "",
        "unsent": "unsent" in query,
        "asked": asked,
        "back": render.url("/", **asked),
        "more": more and forms.cursor(more),
        "tabs": [
            (what, label, _count(piles, chosen._replace(what=what))) for what, label in TABS.items()
        ],
        "tools": sorted({chosen.tool, *(pile.tool for pile in piles)} - {""}),
        "apps": sorted({chosen.app, *(p.app for p in piles if p.what != "message")} - {""}),
        "in_bulk": inbox_bulk.CHOICES,
    }


def _within_a_form(page: Page) -> tuple[list[Briefing], Place | None]:
    """A page with much to edit ends early."""
    told: list[Briefing] = []
    fields: list[forms.Field] = []
    for last, item in zip([None, *page.items], page.items, strict=False):
        one = briefing.of(item)
        fields += one.fields
        is_full = len(fields) > MOST_EDITABLE or sum(len(f.text) for f in fields) > LONGEST_EDITABLE
        if is_full and last and last.listed and last.stream != item.stream:
            return told, Place(last.listed, last.stream)
        told.append(one)
    return told, page.more


def _count(piles: list[Pile], chosen: Filter) -> str:
    heights = [pile.height for pile in piles if chosen.admits(pile)]
    counted = sum(min(height, MOST_COUNTED) for height in heights)
    return f"{counted:,}{'+' if counted < sum(heights) else ''}"
