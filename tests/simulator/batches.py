"""The grid again, with batches that are half applied, and tools that have a `complete` hook.

Any `len(PAIRS)` seeds in a row aim every fault at a completion under every kind of contract. Later
lots add what the grid's do, and aim some faults at the first request. An item that is applied twice
makes a second entry at the provider, which the checker finds as A1.
"""

import math
from dataclasses import dataclass, replace

from onceward._lab.chaos.provider import Answer

from . import faults, judge, person, tools, world
from . import plan as grid

PAIRS = range(len(grid.FAULTS) * len(grid.KINDS))
ODDS_OF_A_HALF = 0.35


@dataclass
class Plan(grid.Plan):
    at_completion: bool = True  # or else the fault is aimed at the first request

    def contract(self, tool):
        return replace(super().contract(tool), complete=True)

    @property
    def breaks_contract(self):
        """No provider deduplicates or bars what completes a batch."""
        if self.at_completion:
            return self.fault[0] == grid.SEND_AFTER_FREEZE
        return super().breaks_contract


def plan(seed, random):
    place = random.randrange(len(grid.TARGETS)) * len(PAIRS) + seed % len(PAIRS)
    varied = seed >= len(PAIRS)
    made = Plan(**vars(grid.plan(place + varied * len(grid.GRID), random)))
    made.at_completion = not varied or random.random() < 0.7
    if made.breaks_contract:
        made.extra_faults = 0
    return made


class Faults(faults.Faults):
    def _aimed(self, tool, moment):
        if self._plan.at_completion and not self._is_completing(tool, moment):
            return None
        return super()._aimed(tool, moment)

    def _is_completing(self, tool, moment):
        if moment == "intent":
            entries = self._world.provider.entries
            return any(entry.partial and entry.request.tool == tool for entry in entries)
        return tool in self._world.completing


class Call(tools.Call):
    _rest = None  # what the batch lacked when the hook asked

    def __init__(self, site, contract, order, done):
        super().__init__(site, contract, order, done)
        if order.hook == "complete":
            self._world.completing.add(contract.tool)

    def begin(self):
        if self._order.hook == "complete":
            # Only `settles_in` can allow for an answer that lags.
            about = self._contract.tool, self._order.sent_id, self._contract.settles_in is not None
            self._rest = self._world.provider.missing(self._clock.now, *about)
        super().begin()

    def _request(self):
        request, entries = super()._request(), self._world.provider.entries
        is_first = not any(entry.request.tool == request.tool for entry in entries)
        is_aimed = is_first and request.tool == self._world.plan.target
        request = request._replace(halved=is_aimed or self._random.random() < ODDS_OF_A_HALF)
        if self._rest:
            return request._replace(to=self._rest.receipt, adds=self._rest.items, declined=False)
        return request

    def _send(self, fault):
        if self._order.hook == "complete" and not (self._rest and self._rest.items):
            return Answer("done", self._rest.receipt) if self._rest else Answer("busy")
        return super()._send(fault)


class Judge(judge.Judge):
    def conclude(self):
        super().conclude()
        met, log = self._world.met, self._world.database.log
        records = (fact.record for facts in log.values() for fact in facts)
        for effect in {self.stored(id) for _, id, body in records if "completes" in body}:
            last = effect.attempts[-1]
            if effect.outcome == "confirmed" and not effect.decided_by:
                met.add("completed an undo" if effect.id.endswith("u") else "completed")
                met.update(["completed, and then undone"] * (effect.state == "undone"))
                met.update(["completed in several attempts"] * (len(effect.completions) > 1))
                met.update(["completed, and found by a lookup"] * (last.seen != "confirmed"))
            met.update(["left to a person"] * bool(effect.decided_by))
            met.update(["disputed"] * bool(effect.dispute))


async def decide(world, desk, hold):
    """Leaves a batch to its hook, so that one which is not completed shows as stuck."""
    if hold.kind == "partial":
        if not _needs_a_person(world, world.judge.stored(hold.effect_id)):
            return
        world.may_need_a_person.add(hold.tool)
    await person.decide(world, desk, hold)


def _needs_a_person(world, effect):
    contract, seen = effect.contract, {attempt.seen for attempt in effect.doubts}
    if None in seen or not effect.partial:
        return False
    own = (entry for entry in world.provider.entries if entry.request.id.startswith(effect.id))
    age = world.clock.now - max(entry.at for entry in own)
    forgotten = age > (contract.retained_for or math.inf) + grid.SETTLES_IN
    may_go_on = "pending" in seen or ("unknown" in seen and contract.settles_in is None)
    return may_go_on or forgotten or not (effect.wanted or effect.revocable)


class World(world.World):
    family = "batches"
    make_plan = staticmethod(plan)
    decide = decide
    Call, Faults, Judge = Call, Faults, Judge

    def _populate(self):
        self.completing = set()  # the tools whose hook has been called
        super()._populate()
