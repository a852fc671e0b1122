"""Throughput, unknown outcomes and the age of holds, for each tool."""

from dataclasses import dataclass, field

from fastapi import APIRouter, Response

from .._core.errors import Invalid
from .._ledger.overview import MOST_HOLDS, MOST_RECORDS, PERIODS, SLOTS, Holds, Overview, Traffic
from .frame import Visiting

CHOICES = PERIODS[1:]
AGES = (300.0, 3600.0, 86400.0)
BANDS = ("under 5 min", "under 1 h", "under 1 d", "older")
MOST_TOOLS = 100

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


def figures(traffic: Traffic, holds: list[Holds]) -> tuple[Figures, list[Figures]]:
    """The total, and each tool's, with those first that most need a person."""
    total, tools = Figures(), dict[tuple[str, str], Figures]()

    def both(app: str, code: str) -> tuple[Figures, Figures]:
        name = (app, code.removeprefix("tool:") if code.startswith("tool:") else "")
        return total, tools.get(name) or tools.setdefault(name, Figures(*name))

    for app, code, slot, ended, unknown in traffic.attempts:
        for one in both(app, code):
            one.ended[slot] += ended
            one.unknown[slot] += unknown
    for app, code, band, number, oldest in holds:
        for one in both(app, code):
            one.holds[band] += number
            one.oldest = max(one.oldest, oldest)
    return total, sorted(
        tools.values(), key=lambda t: (-sum(t.holds), -sum(t.unknown), -sum(t.ended), t.app, t.tool)
    )


@routes.get("/overview")
async def overview(visit: Visiting, period: int = 900) -> Response:
    if period not in CHOICES:
        raise Invalid(f"The period must be one of {', '.join(map(str, CHOICES))} seconds.")

    async def read(overview: Overview, now: float) -> tuple[Traffic, list[Holds]]:
        return await overview.traffic(now, period), await overview.holds(AGES)

    traffic, holds = await visit.survey(read)
    total, tools = figures(traffic, holds)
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
        more_holds=sum(total.holds) >= MOST_HOLDS,
        most_records=MOST_RECORDS,
    )
