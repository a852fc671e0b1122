"""What every contender meets: the orders, the provider's terms and faults, and its API."""

import time
from collections.abc import Awaitable, Callable
from typing import Literal

from onceward._lab.chaos.client import Client, NoReply
from onceward._lab.chaos.plan import Plan
from onceward._lab.chaos.provider import Answer, Fault, Request, Terms

TIMEOUT = 3.0
LATE_BY = 2.0
LAG = 0.5  # no longer than either engine's first pause, so lag alone cannot fool a retry
SETTLES_IN = LATE_BY + LAG + 0.5
DEDUPES_FOR = 24 * 3600.0

KINDS = {
    "deduplicating": Terms(dedupes_for=DEDUPES_FOR),
    "lookup": Terms(lag=LAG),
    "voidable": Terms(),
    "blackbox": Terms(),
}
ACTIONS = ("reserve", "charge", "email")
UNDO = {"reserve": "release", "charge": "refund"}
RATES = {fault: 0.03 for fault in Fault if fault is not Fault.HALF_APPLIED}
SILENT = 0.25

Outcome = Literal["committed", "aborted", "held"]
Book = Callable[[str], Awaitable[Outcome]]


def orders(each: int) -> list[str]:
    return [f"{kind}-{number}" for number in range(each) for kind in KINDS]


def kind_of(order: str) -> str:
    return order.partition("-")[0]


def bad_card(order: str) -> bool:
    return int(order.partition("-")[2]) % 5 == 1


def tool(kind: str, action: str) -> str:
    return f"{kind}_{action}"


def plan(seed: int) -> Plan:
    actions = (*ACTIONS, *UNDO.values())
    terms = {tool(kind, action): KINDS[kind] for kind in KINDS for action in actions}
    return Plan(seed, terms, RATES, late_by=LATE_BY, silent=SILENT)


class Shop:
    """The provider's API. It never retries, and no reply reads as an error."""

    def __init__(self, port: int) -> None:
        self._client = Client(port)

    async def send(self, action: str, order: str, id: str, undoes: int | None = None) -> Answer:
        declined = action == "charge" and bad_card(order)
        request = Request(tool(kind_of(order), action), id, order, undoes, declined)
        # The provider enforces this bound, so a busy machine cannot break SETTLES_IN.
        lands_by = time.monotonic() + TIMEOUT + LATE_BY
        return await _answer(self._client.asend(request, TIMEOUT, lands_by))

    async def lookup(self, action: str, order: str, id: str) -> Answer:
        return await _answer(self._client.alookup(tool(kind_of(order), action), id, TIMEOUT))

    async def void(self, action: str, order: str, id: str) -> Answer:
        return await _answer(self._client.avoid(tool(kind_of(order), action), id, TIMEOUT))


async def _answer(call: Awaitable[Answer]) -> Answer:
    try:
        return await call
    except NoReply:
        return Answer("error")
