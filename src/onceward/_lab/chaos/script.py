"""What a cycle is to do, as a function of its seed."""

import enum
import random
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from . import deals, terms
from .bus import plan as messages
from .deals import Deal
from .mishaps import plan as mishaps
from .plan import Plan
from .provider import Fault, operation

WORKERS = 2
ORDERS_PER_KIND = 4
SPREAD = 0.8  # orders come in over this many seconds

RATES = dict.fromkeys(Fault, 0.03) | {Fault.HALF_APPLIED: 0.08}
_OVERDUE_BY = 3.0
_FRAGILE = {terms.tool(kind, terms.BATCH): 0.5 for kind in terms.CAN_COMPLETE}


class Blow(enum.StrEnum):
    """A fault of a process or of the database. Consecutive seeds take them in turn."""

    WORKER_KILLED = "worker killed"
    WORKER_FROZEN = "worker frozen past its lease"
    DATABASE_KILLED = "database killed"
    DATABASE_CUT_OFF = "database cut off"
    COMMIT_REPLY_LOST = "COMMIT reply lost"
    SEND_AFTER_FREEZE = "send after a freeze"
    POWER_CUT = "power cut"


class Order(NamedTuple):
    id: str
    kind: str
    workflow: str
    steps: tuple[str, ...]
    declined: str  # the step that the provider refuses, or empty
    at: float
    callers: tuple[int, ...]  # the workers that are asked for it

    @property
    def workflow_id(self) -> str:
        return f"{self.workflow}:{self.id}"

    def operation(self, step: str) -> str:
        return operation(terms.tool(self.kind, step), self.id)


@dataclass(frozen=True)
class Script:
    seed: int
    orders: list[Order]
    plan: Plan
    blows: list[Blow]
    outage: tuple[float, float] | None  # when, and for how long
    freezes: Order | None  # its caller freezes just before it sends the first step
    deals: list[Deal] = field(default_factory=list)
    errands: list[messages.Errand] = field(default_factory=list)
    jobs: list[mishaps.Job] = field(default_factory=list)


def write(seed: int, power_cuts: bool) -> Script:
    dice = random.Random(f"script:{seed}")
    blows = [list(Blow)[seed % len(Blow)]]
    orders = [draw_order(dice, kind, n) for kind in terms.KINDS for n in range(ORDERS_PER_KIND)]

    freezes = None
    if blows[0] is Blow.SEND_AFTER_FREEZE:
        kind = dice.choices(terms.KINDS, weights=(2, 5, 2, 1))[0]
        freezes = draw_order(dice, kind, "frozen")._replace(callers=(0,))
        if kind == terms.LOOKUP:
            # An abort would leave the expected duplicate standing, and blur it into an A4.
            freezes = freezes._replace(declined="")
        orders.append(freezes)
    elif dice.random() < 0.25:
        blows.append(dice.choice((Blow.WORKER_KILLED, Blow.WORKER_FROZEN, Blow.DATABASE_KILLED)))
    if blows[0] is Blow.POWER_CUT and not power_cuts:
        blows[0] = Blow.DATABASE_KILLED

    overdue, expiring = {}, []
    if dice.random() < 0.2:
        orders.append(draw_order(dice, terms.LOOKUP, "overdue")._replace(declined="", at=0.0))
        overdue[orders[-1].operation(terms.STEPS[0])] = _OVERDUE_BY
    if dice.random() < 0.2:
        steps = (terms.RENEW,)
        orders.append(Order("expiring", terms.DEDUPLICATING, "subscribe", steps, "", 0.0, (0,)))
        expiring.append(orders[-1].operation(terms.RENEW))
    outage = (dice.uniform(0, SPREAD), dice.uniform(0.1, 0.6)) if dice.random() < 0.25 else None

    batches = tuple(terms.tool(kind, terms.BATCH) for kind in terms.ORDER_KINDS)
    tools = terms.TERMS | mishaps.TERMS
    plan = Plan(seed, tools, RATES, terms.LATE_BY, 0.3, batches, tuple(expiring), overdue)
    plan = _with_hooks(plan, orders)
    drawn = deals.draw(seed, WORKERS, SPREAD), messages.draw(seed, WORKERS, SPREAD)
    return Script(seed, orders, plan, blows, outage, freezes, *drawn, mishaps.draw(seed))


def _with_hooks(plan: Plan, orders: list[Order]) -> Plan:
    """Adds the orders of the providers that have hooks, and those that get a request twice."""
    dice = random.Random(f"hooks:{plan.seed}")
    orders += [draw_order(dice, kind, 0) for kind in terms.LIKE]

    def operations(kind: str, name: str) -> list[str]:
        """A new order's effects, or else its undos. An abort would blur the former into an A4."""
        aborts = dice.random() < 1 / 3
        orders.append(draw_order(dice, kind, name)._replace(declined="email" if aborts else ""))
        return [*map(orders[-1].operation, terms.UNDOS.values() if aborts else terms.STEPS)]

    overdue = {dice.choice(operations(kind, "overdue")): _OVERDUE_BY for kind in terms.CAN_LIST}
    doubled = {
        name: dice.choice((0, dice.random()))
        for kind in (*terms.CAN_LIST, *[terms.LOOKUP] * (dice.random() < 0.2))
        for name in operations(kind, "doubled")
    }
    return replace(plan, overdue=plan.overdue | overdue, doubled=doubled, fragile=_FRAGILE)


def draw_order(dice: random.Random, kind: str, name: int | str) -> Order:
    declined = dice.choices(("", "charge", "email"), weights=(15, 4, 1))[0]
    callers = tuple(dice.sample(range(WORKERS), 2 if dice.random() < 0.15 else 1))
    at = dice.uniform(0, SPREAD)
    return Order(
        f"{kind}-{name}", kind, terms.tool(kind, "book"), terms.STEPS, declined, at, callers
    )
