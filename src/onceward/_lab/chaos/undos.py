"""Finds the undos that reached the provider although no decision had asked for them.

It goes by the plan, the provider's records and the operator's words, and never reads the ledger.

A decision is a request that the plan has the provider refuse, a denial, or an operator's abort. The
plan alone excuses a trip that is over budget or has a short reservation, all branches of a party
but one, and deals that may deadlock on an account.
"""

import math

from . import terms
from .books import Books
from .deals import ROOMS, Deal, Scene
from .judge import Result
from .mishaps.verdict import Facts, decided_at
from .plan import Call
from .script import Order

UNASKED_UNDO = "unasked_undo"


def judge(result: Result, orders: list[Order], books: Books, facts: Facts) -> None:
    calls = [call for call in books.records.calls if call.verb == "send"]
    firsts = {call.id: call for call in reversed(calls) if _is_undo(call)}
    for undo in firsts.values():
        decisions = [
            *(_refused_at(order, calls) for order in orders if order.id == undo.order),
            *(_asked_at(deal, undo, books) for deal in books.deals if deal.owns(undo.order)),
            *(decided_at(job, facts, calls) for job in facts.jobs if job.owns(undo.order)),
        ]
        result.add("cases", UNASKED_UNDO)
        if min(decisions, default=math.inf) > undo.arrived:
            problem = f"{undo.tool} was sent for {undo.order}, and no decision had asked for that."
            result.fail(problem, "anomalies", UNASKED_UNDO)


def _is_undo(call: Call) -> bool:
    return call.tool.rpartition(".")[2] in (terms.UNDO, *terms.UNDOS.values())


def _first(calls: list[Call], tool: str, order: str) -> float:
    return min((c.arrived for c in calls if (c.tool, c.order) == (tool, order)), default=math.inf)


def _refused_at(order: Order, calls: list[Call]) -> float:
    return _first(calls, terms.tool(order.kind, order.declined), order.id)


def _asked_at(deal: Deal, undo: Call, books: Books) -> float:
    """From when this undo was called for. Zero where only the plan shows that it was."""
    calls, part = books.records.calls, undo.order.partition("/")[2]
    times = [_aborts_at(deal, books)]
    if deal.function == "party" and part in ROOMS and _keeps_a_room(deal, calls, undo.arrived):
        times.append(0)  # a branch that lost
    elif deal.function == "party" and part not in ROOMS and "no food" in deal.twists:
        times.append(_first(calls, terms.tool(deal.kind, terms.SEAT), deal.item("cook")))
    elif _has_rival(deal, books.deals):
        times.append(0)  # it may lose a deadlock, or a write that it rests on
    return min(times)


def _aborts_at(deal: Deal, books: Books) -> float:
    bill, times = deal.item("bill"), [math.inf]
    if "declined" in deal.twists:
        times.append(_first(books.records.calls, terms.tool(deal.kind, terms.PAY), bill))
    if "denied" in deal.twists:
        times.append(books.records.signed.get(bill, math.inf))
    if "over budget" in deal.twists or "brief" in deal.twists:
        times.append(0)  # its check, or the deadline of its reservation
    return min(times)


def _keeps_a_room(deal: Deal, calls: list[Call], at: float) -> bool:
    taken = {deal.item(ROOMS[0])} if "room taken" in deal.twists else set()
    rooms = {call.order for call in calls} & {*map(deal.item, ROOMS)} - taken
    return bool(rooms - {call.order for call in calls if _is_undo(call) and call.arrived <= at})


def _has_rival(deal: Deal, deals: list[Deal]) -> bool:
    return any(
        other != deal
        and {*other.accounts} & {*deal.accounts}
        and not other.scene is deal.scene is Scene.TIPS
        for other in deals
    )
