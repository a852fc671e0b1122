"""What a cycle's agents are asked for and what befalls them, as a function of its seed."""

import enum
import random
from collections.abc import Sequence
from typing import NamedTuple

from .. import script, terms
from ..outcomes import FAILURES
from ..plan import Plan
from ..script import Order, Script

PRODUCER = terms.APP
APP = f"{terms.APP}@{PRODUCER}"  # as the site names it
PYTHON, TYPESCRIPT = LANGUAGES = ("python", "typescript")
SAGA, KEYED, UNKEYED = SORTS = ("sagas", "calls_with_a_key", "calls_without_a_key")
OUTCOMES = ("committed", "refused", "held", "abandoned", *FAILURES)
VIOLATIONS = ("false_success", "false_refusal", "late_start")

SAGAS_PER_KIND = 2
PAUSE = 0.2  # for which each saga sleeps before its charge


class Blow(enum.StrEnum):
    """Consecutive seeds take them in turn."""

    KILLED = "agent killed"
    FROZEN = "agent frozen past its lease"
    FROZEN_WITH_ORDER = "agent frozen before it starts an order"
    REQUESTS_DROPPED = "link drops requests"
    REPLIES_DROPPED = "link drops replies"
    SILENT = "link silent"
    CUT = "link cut"
    SERVER_KILLED = "server killed"


class Draw(NamedTuple):
    script: Script  # its orders are the sagas
    calls: list[Order]  # each is one step, outside any workflow
    blow: Blow
    language: str
    ambushed: str  # the kind of provider of the order with which an agent is frozen

    @property
    def work(self) -> list[Order]:
        return self.script.orders + self.calls


def sort_of(order: Order) -> str:
    return order.workflow if order.workflow in SORTS else SAGA


def draw(seed: int, languages: Sequence[str]) -> Draw:
    """With two languages, any sixteen seeds from a multiple of eight give each every blow."""
    dice = random.Random(f"remote:{seed}")
    sagas = [script.draw_order(dice, k, n) for k in terms.KINDS for n in range(SAGAS_PER_KIND)]
    calls = [_call(dice, kind, sort) for kind in terms.KINDS for sort in (KEYED, UNKEYED)]
    batches = tuple(terms.tool(kind, terms.BATCH) for kind in terms.KINDS)
    plan = Plan(seed, terms.TERMS, script.RATES, terms.LATE_BY, 0.3, batches)
    turns, turn = divmod(seed, len(Blow))
    language = languages[(turns + turn) % len(languages)]
    # Mostly the lookup, where a late send would be a duplicate.
    ambushed = dice.choices(terms.KINDS, weights=(1, 5, 1, 1))[0]
    drawn = Script(seed, sagas, plan, [], None, None)
    return Draw(drawn, calls, list(Blow)[turn], language, ambushed)


def _call(dice: random.Random, kind: str, sort: str) -> Order:
    order, step = script.draw_order(dice, kind, sort), "charge" if sort == KEYED else terms.PAY
    # Without a key, two callers would ask for two effects.
    callers = order.callers if sort == KEYED else order.callers[:1]
    return order._replace(
        workflow=sort, steps=(step,), declined=order.declined and step, callers=callers
    )
