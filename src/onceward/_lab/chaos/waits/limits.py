"""Judges each tool's limits by when the provider got its requests, as docs/throttling.md has them.

A request counts against a rate for one period from its arrival. It counts against `concurrency`
until it is answered or its sender hangs up. A frozen worker cannot be told from a dead one, so its
requests count only until their timeout.

A request is `excused`, and left out, only if it was late and a fault made it so: its process was
frozen while it was on its way, or the network held it up. For a rate, late is over a quarter of the
period after its call began. For `concurrency`, it is after the call's timeout.
"""

import math
from collections import defaultdict

from .. import terms
from ..blows import Dealt
from ..judge import Result
from ..plan import Call
from . import plan
from .plan import PERIOD, Case, Limit

COUNTS = ("requests", "at_limit", "excused", "exceeded")

_TRANSIT = min(PERIOD / 4, 1.0)


def judge(result: Result, cases: list[Case], calls: list[Call], dealt: list[Dealt]) -> None:
    tenants = {case.id: case.tenant for case in cases}
    for tool, limits in plan.LIMITS.items():
        for limit, most in limits.items():
            shares: defaultdict[str, list[Call]] = defaultdict(list)
            for call in (call for call in calls if call.tool == tool):
                result.add("limits", limit, "requests")
                if _is_excused(call, limit, dealt):
                    result.add("limits", limit, "excused")
                else:
                    whose = tenants[plan.owner(call.order)] if limit.is_per_tenant else ""
                    shares[whose].append(call)
            for share in shares.values():
                _judge_share(result, limit, most, share, dealt)


def _judge_share(
    result: Result, limit: Limit, most: int, calls: list[Call], dealt: list[Dealt]
) -> None:
    counted: list[Call] = []
    for call in sorted(calls, key=lambda call: call.arrived):
        counted = [*(c for c in counted if _counts_until(c, limit, dealt) > call.arrived), call]
        result.add("limits", limit, "at_limit", by=len(counted) == most)
        if len(counted) > most:
            slowest = max(one.arrived - one.began for one in counted)
            problem = (
                f"{call.tool} has a {limit} of {most}, and the provider counted {len(counted)}: "
                f"{', '.join(one.order for one in counted)}. The slowest of them took "
                f"{slowest:.3f} seconds to arrive."
            )
            result.fail(problem, "limits", limit, "exceeded")


def _is_excused(call: Call, limit: Limit, dealt: list[Dealt]) -> bool:
    is_late = call.arrived - call.began > (_TRANSIT if limit.is_rate else terms.TIMEOUT)
    return is_late and (call.delayed or _was_frozen(call, call.arrived, dealt))


def _counts_until(call: Call, limit: Limit, dealt: list[Dealt]) -> float:
    if limit.is_rate:
        return call.arrived + PERIOD
    ended = call.ended or math.inf
    return min(ended, call.began + terms.TIMEOUT) if _was_frozen(call, ended, dealt) else ended


def _was_frozen(call: Call, by: float, dealt: list[Dealt]) -> bool:
    """Whether its process was, between the call's start and then."""
    return any(call.pid in blow.frozen and call.began <= blow.at <= by for blow in dealt)
