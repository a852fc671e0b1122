"""Throughput, unknown outcomes and the age of what waits for a person, for each tool.

An attempt counts once, as it was first seen, and an undo counts for the tool that it undoes. What
goes on by itself is left out, though the inbox lists it: a wait for a paused tool, a resource,
another workflow or an earlier message. That takes each item's records, and those of 1,000 are read.
Any others are counted from the index, and the total then reads "about".
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from fastapi import APIRouter, Response

from ..._core.errors import Invalid
from ..._core.records.plain import BUS
from ..._core.safety.holds import Hold
from ..._ledger.overview import MOST_HOLDS, PERIODS, SLOTS, Holds, Queued, Traffic
from .frame import Visiting

CHOICES = PERIODS[1:]
AGES = (300.0, 3600.0, 86400.0)
BANDS = ("under 5 min", "under 1 h", "under 1 d", "older")
MOST_TOOLS = 100
NEED_NOBODY = ("paused", "resource", "dependency", "behind")  # these holds end by themselves

routes = APIRouter()


@dataclass
class Figures:
    """Of one tool, or of all. `tool` is empty for what belongs to no tool."""

    app: str = ""
    tool: str = ""
    ended: list[int] = field(default_factory=lambda: [0] * SLOTS)
    unknown: list[int] = field(default_factory=lambda: [0] * SLOTS)
    holds: list[int] = field(default_factory=lambda: [0] * len(BANDS))
    oldest: float = 0.0
    queued: int = 0


def figures(
    traffic: Traffic, holds: list[Holds], queued: Iterable[Queued] = ()
) -> tuple[Figures, list[Figures]]:
    """The total, and each tool's, with those first that most need a person."""
    total, tools = Figures(), dict[tuple[str, str], Figures]()

    def both(app: str, code: str) -> tuple[Figures, Figures]:
        tool = code.removeprefix("tool:") if code.startswith("tool:") else ""
        name = (app, app.removeprefix(BUS) if app.startswith(BUS) else tool)
        return total, tools.get(name) or tools.setdefault(name, Figures(*name))

    for app, code, slot, ended, unknown in traffic.attempts:
        for one in both(app, code):
            one.ended[slot] += ended
            one.unknown[slot] += unknown
    for app, code, band, number, oldest, _ in holds:
        for one in both(app, code):
            one.holds[band] += number
            one.oldest = max(one.oldest, oldest)
    for app, tool, number in queued:
        for one in both(app, f"tool:{tool}"):
            one.queued += number
    return total, sorted(
        tools.values(),
        key=lambda t: (-sum(t.holds), -sum(t.unknown), -t.queued, -sum(t.ended), t.app, t.tool),
    )


def needing_people(rows: list[Holds], found: Mapping[str, list[Hold]]) -> list[Holds]:
    """Each item once, though an effect and the workflows that it stops each have a stream."""
    items: dict[str, Holds] = {}
    for row in sorted(rows, key=lambda row: not row.code.startswith("tool:")):
        for hold in found.get(row.stream or "", ()):
            if hold.kind not in NEED_NOBODY:
                name = hold.reason if hold.kind == "bad_seal" else hold.effect_id
                items.setdefault(name or row.stream or "", row)
    return [*items.values(), *(row for row in rows if not row.stream)]


@routes.get("/overview")
async def overview(visit: Visiting, period: int = 900) -> Response:
    if period not in CHOICES:
        raise Invalid(f"The period must be one of {', '.join(map(str, CHOICES))} seconds.")
    traffic, holds, found, queued = await visit.view.figures(period, AGES)
    total, tools = figures(traffic, needing_people(holds, found), queued)
    return visit.page(
        "overview.html",
        asked=period,
        choices=CHOICES,
        traffic=traffic,
        step=traffic.period // SLOTS,
        total=total,
        tools=tools[:MOST_TOOLS],
        left_out=len(tools[MOST_TOOLS:]),
        bands=BANDS,
        more_holds=sum(row.number for row in holds) >= MOST_HOLDS,
        roughly=any(not row.stream and row.code != "arrival" for row in holds),
    )
