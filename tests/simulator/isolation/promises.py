"""Holds schedules to the verdicts that `onceward explain` gives for their contracts and policy.

A verdict counts while the schedule keeps to the assumptions that it names. What is excluded may
then neither occur nor need a person: she leaves such holds alone, and the schedule is stuck if
workers do not end them. What is excluded by holding may occur only where she let it through.
"""

from onceward._core.effect.contract import Contract
from onceward._core.isolation.guarantees import EXCLUDED, NOT_EXCLUDED, derive
from onceward._core.isolation.profiles import EXTERNALLY_MEDIATED, SPECULATION_SAFE
from onceward._core.records.identity import effect_id_in

from ..loop import START
from ..plan import SHORT, TIMEOUT
from . import judge, person, world
from .plan import READ, STALLS, Author, Job, Pause, Plan, Write, random_contract, random_policy

BLIND_READ = Contract("search", TIMEOUT, read_only=True)
NEIGHBOURS_TOOL = Contract("post", TIMEOUT, void=True, undo=Contract("unpost", TIMEOUT, void=True))


def plan_for(contracts, policy, random):
    """All its workflows have the one policy, but for a neighbour who gives reads a thing to see."""

    def contends(contract):
        waiver = SPECULATION_SAFE if contract.read_only else EXTERNALLY_MEDIATED
        return contract.resource or waiver not in policy.require

    made = Plan(list(contracts), {c.tool for c in contracts if contends(c)})
    made.verdicts = derive(policy, [(contract, True) for contract in contracts]).anomalies
    Author(made, random, lambda: policy).finish()
    made.jobs = [job for job in made.jobs if job.form != "bare"]
    if any(c.read_only and not c.resource for c in contracts):
        steps = [Write(NEIGHBOURS_TOOL.tool, "a/neighbour"), Pause(0.5)]
        made.jobs.append(Job("neighbour", "function", steps, gives_up=True))
        made.add(NEIGHBOURS_TOOL)
    return made


def plan(_, random):
    contracts = [random_contract(f"tool{n}", random) for n in range(random.choice([1, 1, 2, 3]))]
    contracts += random.choice([[], [READ], [READ], [BLIND_READ]])
    listed = {contract.tool: contract.read_only or random.random() < 0.6 for contract in contracts}
    policy = random_policy(random)._replace(tools=random.choice([None, listed, listed]))
    return plan_for(contracts, policy, random)


class Judge(judge.Judge):
    def verdict(self, anomaly):
        guarantee = self._plan.verdicts[anomaly]
        holds = not any(self._is_broken(ground) for ground in guarantee.rests_on)
        return guarantee.verdict if holds else NOT_EXCLUDED

    def _is_broken(self, ground):
        world, tool = self._world, ground.tool
        contract = self._plan.contract(tool)
        refused = {tool for tool, _ in world.refused}
        match ground.name:
            case "outage":
                return self._was_out(contract)
            case "undo":
                futile = {undo for undo, _ in self._plan.futile}
                return contract.undo.tool in refused | futile
            case "accepted":
                return tool in refused
            case "one call":
                effects = (asks for (name, _), asks in self.asked.items() if name == tool)
                jobs = [job for asks in effects for job in {asked.job for asked in asks}]
                together = any({*self.pledged_to(job)} & {*jobs} for job in jobs)
                return together or len(jobs) > len(set(jobs))
            case "in time":
                expired = world.clock.now > START + contract.expires_in
                return contract.confirm.tool in refused or expired
            case "whole release":
                asks = (asked for asks in self.asked.values() for asked in asks)
                return self.cut_off(asked for asked in asks if world.jobs[asked.job].aborted_at)
        return False

    def _was_out(self, contract):
        """A long memory outlasts any schedule, and a short one only a single timeout."""
        if SHORT not in (contract.dedupes_for, contract.retained_for):
            return False
        log = self._world.faults.log
        faults = [fault for fault, tool in log if tool == contract.tool or fault in STALLS]
        return len(faults) > 1 or self._plan.threads or bool({"outage", *STALLS} & {*faults})

    def _breaks_promise(self, finding):
        anomaly, effects = finding.anomaly, [self.stored(effect_id_in(e)) for e in finding.effects]
        if anomaly != "A6" and any(e.contract.tool == NEIGHBOURS_TOOL.tool for e in effects):
            return False
        if anomaly in ("A1", "A2", "A3") or "not reported" in finding.message:
            return True
        verdict = self.verdict(anomaly)
        if verdict == NOT_EXCLUDED:
            return False
        askers = self.askers(effects[0])
        decided = self.let_through(effects[0]) or (anomaly == "A4" and self.cut_off(askers))
        return verdict == EXCLUDED or anomaly in ("A6", "A7") or not decided

    def may_need_a_person(self, hold):
        if hold.kind not in ("unknown", "unsettled", "refused", "expired", "residue"):
            return True
        if hold.tool in self._world.may_need_a_person:
            return True  # no contract covers half a batch, or a request that is left pending
        return all(self.verdict(anomaly) != EXCLUDED for anomaly in self._at_stake(hold))

    def _at_stake(self, hold):
        """The anomalies that this hold keeps from occurring."""
        if hold.kind in ("refused", "expired", "residue"):
            return ["A4"] if hold.kind == "residue" else ["A2"]
        effect, origin = self.stored(hold.effect_id), self._plan.origin[hold.tool]
        is_undo = hold.effect_id.endswith("u")
        stakes = ["A7"] * bool(origin.resource)
        if hold.kind == "unsettled":
            if "is not free" in hold.reason:
                return stakes
            return [*stakes, "A2" if is_undo else "A4"]
        if effect.wanted:
            return [*stakes, "A4" if is_undo else "A2", *["A1"] * (not effect.contract.idempotent)]
        return [*stakes, "A3", *["A4"] * bool(effect.contract.undo)]

    def conclude(self):
        super().conclude()
        for anomaly in self._plan.verdicts:
            self._world.met.add(f"{anomaly} {self.verdict(anomaly)}")


class World(world.World):
    family = "guarantees"
    make_plan = staticmethod(plan)
    Judge = Judge

    async def decide(self, desk, hold):
        if self.judge.may_need_a_person(hold):
            await person.decide(self, desk, hold)
        else:
            self.note(f"operator: leaves {hold.kind} {hold.effect_id} to the workers")
