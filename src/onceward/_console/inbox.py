"""The console's home: what waits for a person, and the routes that take their decisions."""

import logging
from typing import Any

from fastapi import APIRouter, Response

from .._core.errors import Error, Invalid
from .._ledger.inbox import MOST_COUNTED, Pile
from .._runtime.worker import Worker
from . import briefing, render
from . import inbox_forms as forms
from .actions import Actions, Outcome
from .briefing_choices import LABELS
from .frame import Visit, Visiting
from .inbox_items import Filter, Page, Reader

log = logging.getLogger("onceward")

routes = APIRouter()

PAGE_SIZE = 25
MOST_AT_ONCE = 100
TABS = {
    "": "All",
    "hold": "Holds",
    "approval": "Approvals",
    "residue": "Residue",
    "message": "Messages",
}
IN_BULK = {action: label for action, label in LABELS.items() if action != "correct"}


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

    async def read(worker: Worker) -> tuple[list[Pile], Page]:
        reader = Reader(worker, visit.console.site.bus)
        piles = await reader.piles.all()
        if id.strip():
            return piles, Page(await reader.called(id) or await reader.called(id.strip()))
        return piles, await reader.page(list(filter(chosen.admits, piles)), place, PAGE_SIZE)

    piles, page = await visit.ask(read)
    asked = {**chosen._asdict(), "id": id, "after": after}
    return {
        "items": [briefing.of(item) for item in page.items],
        "asked": asked,
        "back": render.url("/", **asked),
        "more": page.more and forms.cursor(page.more),
        "tabs": [
            (what, label, _count(piles, chosen._replace(what=what))) for what, label in TABS.items()
        ],
        "tools": sorted({chosen.tool, *(pile.tool for pile in piles)} - {""}),
        "apps": sorted({chosen.app, *(p.app for p in piles if p.what != "message")} - {""}),
        "in_bulk": IN_BULK,
        "typed": {},
    }


def _count(piles: list[Pile], chosen: Filter) -> str:
    heights = [pile.height for pile in piles if chosen.admits(pile)]
    counted = sum(min(height, MOST_COUNTED) for height in heights)
    return f"{counted:,}{'+' if counted < sum(heights) else ''}"


def _actions(visit: Visit, worker: Worker) -> Actions:
    return Actions(worker, visit.console.site.bus, visit.operator.name)


@routes.post("/inbox/decide")
async def decide(visit: Visiting) -> Response:
    form = visit.form
    token, name = forms.read_token(form.get("item", "")), form.get("choice", "")
    outcome = await visit.ask(lambda worker: _actions(visit, worker).take(token, name, form))
    if outcome.item and (choice := outcome.choice):
        visit.flash(f"{outcome.item.title} — {choice.label}. {choice.outcome}")
        return visit.redirect(form.get("back"))
    typed = {
        name: text for name, text in form.items() if name not in ("csrf", "item", "choice", "back")
    }
    values = {"outcome": outcome, "typed": typed, "back": _back(visit), "id": token.effect_id}
    return visit.page("inbox_refused.html", outcome.status, **values)


@routes.post("/inbox/bulk")
async def bulk(visit: Visiting) -> Response:
    """First shows what the choice would cause for each item. Once confirmed, decides each apart."""
    texts, name = dict.fromkeys(visit.form.getlist("item")), visit.form.get("choice", "")
    if not texts or name not in IN_BULK:
        raise Invalid("Tick at least one item, and choose what to do with them.")
    if len(texts) > MOST_AT_ONCE:
        raise Invalid(f"At most {MOST_AT_ONCE} items can be decided at once.")
    tokens, confirmed = list(map(forms.read_token, texts)), "confirmed" in visit.form
    typed = {"note": visit.form.get("note", "")}

    async def one(token: forms.Token) -> Outcome:
        if not confirmed:
            return await visit.ask(lambda w: _actions(visit, w).preview(token, name))
        return await visit.ask(lambda w: _actions(visit, w).take(token, name, typed))

    outcomes: list[Outcome] = []
    try:
        for token in tokens:
            outcomes.append(await one(token))
    except Error as error:  # those before it are decided, which the operator must learn
        log.warning("A decision in bulk was cut short: %s", error)
        doubt = "The ledger did not answer. Look at this item before you decide it again."
        untried = "It was not tried, since the ledger did not answer."
        rest = [doubt, *[untried] * (len(tokens) - len(outcomes) - 1)]
        outcomes += [Outcome(None, None, why) for why in rest]
    return visit.page(
        "inbox_bulk.html",
        rows=list(zip(tokens, outcomes, strict=True)),
        accepted=sum(outcome.choice is not None for outcome in outcomes),
        choice=name,
        label=IN_BULK[name],
        confirmed=confirmed,
        back=_back(visit),
    )


def _back(visit: Visit) -> str:
    return visit.redirect(visit.form.get("back")).headers["location"]
