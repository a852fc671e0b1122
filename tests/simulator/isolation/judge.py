"""What must hold where workflows stage, nest and contend, beyond the grid's rules."""

from collections import defaultdict
from typing import NamedTuple

from onceward._core.isolation.profiles import PROFILES
from onceward._core.records.identity import effect_id_in, workflow_stream
from onceward._core.workflow.state import Workflow

from .. import judge
from . import endings, history
from .plan import LARGE, STALLS, account_of, amount_of
from .tools import own_args

PROFILE_OF = {anomaly: name for name, anomalies in PROFILES.items() for anomaly in anomalies}


class Asked(NamedTuple):
    """The program's word on one request."""

    job: str  # the outermost
    staged: bool
    policies: tuple

    def requires(self, profile):
        return any(profile in policy.require for policy in self.policies)


class Judge(judge.Judge):
    def __init__(self, world):
        super().__init__(world)
        self.asked = defaultdict(list)  # by tool and order
        self.returned = set()  # jobs whose code, with its checks, has come to its end
        self.consents = defaultdict(list)  # by effect id
        self.accepted = set()  # residue that a person has let a commit leave
        self._sent = {}  # the arguments, by effect id
        self._built_on = {}
        self._workflows = {}

    def workflow(self, id):
        """As the database has it."""
        workflow, seen = self._workflows.get(id) or (Workflow(), 0)
        facts = self._world.database.log.get(workflow_stream("shop", id), [])
        for fact in facts[seen:]:
            workflow.apply(fact)
        self._workflows[id] = workflow, len(facts)
        return workflow

    def asking(self, run, scene, step):
        self.asked[step.tool, step.order].append(Asked(run.id, step.staged, scene.policies))
        request = run.id, run.stream.state.number, step.tool, step.order
        self._built_on.setdefault(request, list(scene.given or ()))

    def calling(self, job, step):
        self.asked[step.tool, step.order].append(Asked(job.id, False, ()))

    def askers(self, effect):
        """For an undo or a confirm, those of the effect that it follows."""
        tool = self._plan.origin[effect.contract.tool].tool
        return self.asked[tool, own_args(effect.args)["order"]]

    def premises(self, run, step, effect_id):
        """What another workflow, which has yet to end, had built a shared effect on."""
        sender = self.stored(effect_id).sender
        if sender == run.id or sender not in self._world.jobs:
            return []
        self._world.met.add("shared key")
        other = self.workflow(sender)
        if other.finished or other.number > 1:
            return []
        return self._built_on.get((sender, 1, step.tool, step.order), [])

    def checked(self, scene, shown):
        """Code that swallows a hold may have asked for more than its trace has."""
        expected = {(tool, order) for tool, order in scene.trace["unreleased"]}
        surplus = set(shown) - expected if not self._swallows() else ()
        if expected - set(shown) or surplus or len(shown) > len(set(shown)):
            self.problems.append(f"wrong check: {scene.job.id} saw {shown}, not {sorted(expected)}")

    def _swallows(self):
        return any(job.swallows for job in self._world.jobs.values())

    def reviewing(self, effect):
        """Nothing is released before all that its workflow has staged is approved."""
        askers = self.askers(effect)
        if self.consents[effect.id] or not self._only_staged(effect):
            return
        workflow = self.workflow(askers[0].job)
        for slot in workflow.staged.keys() & workflow.asks.keys() if workflow.number == 1 else ():
            other = self.stored(workflow.asks[slot].effect_id)
            if other.attempts and self._only_staged(other) and not workflow.replaced:
                self.problems.append(f"too early: {other.id} went before {effect.id} was approved")

    def _only_staged(self, effect):
        askers = self.askers(effect)
        return all(asked.staged and asked.job == askers[0].job for asked in askers)

    def _check_timing(self, tool, order, effect):
        self._sent[effect.id] = order.args
        askers, origin = self.askers(effect), self._plan.origin[tool]
        if order.undoes:
            return self._check_cancel(origin, order)
        waits = tool != origin.tool or all(asked.staged for asked in askers)
        if waits and self.returned.isdisjoint(asked.job for asked in askers):
            self.problems.append(f"too early: {tool} went out before any check had passed")
        if tool == origin.tool and not (effect.contract.undo or effect.approval):
            self._check_reservations(effect)
        large = amount_of(own_args(order.args)["order"]) >= LARGE
        if tool == origin.tool and origin.approval in ("always", "by rule" if large else "always"):
            self._check_consent(order, effect)

    def _check_cancel(self, origin, order):
        if origin.confirm and self._world.stands(origin.confirm.tool, order.args["order"]):
            self.problems.append(f"cancelled: {order.sent_id} went out after its confirm")

    def _check_reservations(self, effect):
        """Unless its worker stalls, a commit stakes nothing irreversible on what has expired."""
        stalled = any(fault in STALLS for fault, _ in self._world.faults.log)
        if stalled or len(effect.attempts) > 1 or not self._only_staged(effect):
            return
        workflow = self.workflow(self.askers(effect)[0].job)
        others = [self.stored(id) for id in workflow.effect_ids]
        others += (self.stored(e) for id in workflow.pledged for e in self.workflow(id).effect_ids)
        others = [other for other in others if other.id != effect.id]
        if any(other.state == "confirmed" and not other.contract.undo for other in others):
            return
        for other in (self.stored(ask.effect_id) for ask in workflow.kept().values()):
            own = all(asked.job == workflow.id for asked in self.askers(other))
            if own and other.contract.confirm and other.state == "confirmed":
                made = self._world.provider.entries[other.result - 1].at
                if effect.created > made + other.contract.expires_in:
                    self.problems.append(f"too late: {effect.id} went out after {other.id} expired")

    def _check_consent(self, order, effect):
        """An expiry stops no repeat of an attempt that may have taken effect."""
        began = effect.attempts[0].started if order.attempt == 1 else 0
        if not any(c.args == order.args and began < c.until for c in self.consents[effect.id]):
            self.problems.append(f"unapproved: {effect.id} went out with {order.args}")

    def _commits(self):
        workflows = (self.workflow(id) for id, _ in self._each_workflow())
        return {w.id: w.result for w in workflows if w.phase == "committed"}

    def history(self):
        return history.events(self._world, self._recorded(), self._commits())

    def _is_forbidden(self, finding):
        """The checker holds all to every profile. This keeps what the askers had required."""
        self._world.met.add(f"{finding.anomaly} found")
        return self._breaks_promise(finding)

    def _breaks_promise(self, finding):
        if finding.anomaly not in ("A4", "A5", "A8") or "not reported" in finding.message:
            return True
        effect = self.stored(effect_id_in(finding.effects[0]))
        askers = self.askers(effect)
        if not all(asked.requires(PROFILE_OF[finding.anomaly]) for asked in askers):
            return False
        if finding.anomaly == "A4" and (self.undo_failed(effect) or self.cut_off(askers)):
            return False
        return not self.let_through(effect)

    def let_through(self, effect):
        policies = (policy for asked in self.askers(effect) for policy in asked.policies)
        return bool(self.consents[effect.id]) and any(p.asks_a_person for p in policies)

    def undo_failed(self, effect):
        undo = effect.undo and (effect.undo.contract.tool, effect.args["order"])
        return undo in self._world.refused or undo in self._plan.futile

    def cut_off(self, askers):
        """Whether a person aborted the release of one of these workflows, which may be joint."""
        log = self._world.database.log
        ids = {id for asked in askers for id in (asked.job, *self.pledged_to(asked.job))}
        streams = {workflow_stream("shop", id) for id in ids}
        return any(endings.was_cut_off(log.get(stream, ())) for stream in streams)

    def pledged_to(self, id):
        """The workflows on whose commit this one relied when it released something for good."""
        for other, facts in self._each_workflow():
            if any(f.record.kind == "pledged" and f.record.body["to"] == id for f in facts):
                yield other

    def _check_ending(self, job, facts):
        self.problems += endings.faults(self._world, job, facts)
        self._check_pledges(job, facts)

    def _check_pledges(self, job, facts):
        """No refusal aborts it once a partner that relied on it has released something for good."""
        partners = set()
        for (kind, _, body), at, _ in facts:
            if kind in ("begun", "pledged"):
                partners = partners | {body["to"]} if kind == "pledged" else set()
            elif kind == "aborting" and body["cause"]["type"] == "Refused":
                gone = sorted(id for id in partners if self._released_for_good(id, at))
                if gone and not self.cut_off(Asked(id, True, ()) for id in partners):
                    self.problems.append(f"broken pledge: {job.id} aborted under {gone}")

    def _released_for_good(self, id, by):
        workflow = self.workflow(id)
        effects = (
            self.stored(a.effect_id) for s, a in workflow.asks.items() if s in workflow.staged
        )
        return any(
            not e.contract.undo and e.state == "confirmed" and e.confirmed_at < by for e in effects
        )

    def conclude(self):
        super().conclude()
        if self.problems:
            return
        commits, entries = self._commits(), self._world.provider.entries
        needed = {need for trace in commits.values() for need in history.needs(self._plan, trace)}
        for entry in entries:
            tool, order, id = entry.request.tool, entry.request.order, entry.request.id
            if tool not in self._plan.tools:
                continue
            effect = self.stored(effect_id_in(id))
            if entry.standing and (tool, order) in needed:
                self._check_update(entry, effect)
            elif entry.standing:
                self._check_leftover(effect)
            elif self._plan.contract(tool).visible and not entry.partial:
                self._check_exposure(effect)
        for id, trace in commits.items():
            self._check_release(id, trace)
            for other in set(trace["after"]) - commits.keys():
                self.problems.append(f"A6: {id} committed, and {other} did not")

    def _check_update(self, entry, effect):
        if (base := self._sent[effect.id].get("base")) is None:
            return
        self._world.met.add("read-modify-write committed")
        jobs = {asked.job for asked in self.askers(effect)}
        for other in self._world.provider.entries[: entry.receipt - 1]:
            tool, order = other.request.tool, other.request.order
            same = account_of(order) == account_of(entry.request.order)
            foreign = jobs.isdisjoint(asked.job for asked in self.asked[tool, order])
            counts = self._plan.contract(tool).resource and other.standing
            if same and foreign and counts and other.receipt not in base:
                self.problems.append(f"lost update: {effect.id} overwrote {other.request.id}")

    def _reported(self, name):
        for facts in self._world.database.log.values():
            for fact in facts:
                yield from (item["effect_id"] for item in fact.record.body.get(name, ()))

    def _check_leftover(self, effect):
        """The checker cannot see what the discarded parts of a committed workflow leave."""
        if any(self._world.jobs[asked.job].form == "bare" for asked in self.askers(effect)):
            return
        if effect.id not in (*self.accepted, *self._reported("residue")):
            self.problems.append(f"leftover: nobody wants {effect.id}, or was told of it")

    def _check_exposure(self, effect):
        askers = [self.workflow(asked.job) for asked in self.askers(effect)]
        whole = all(workflow.phase != "committed" for workflow in askers)
        if whole and effect.id not in (*self._reported("exposed"), *self._reported("residue")):
            self.problems.append(f"unreported: {effect.id} was undone after it could be seen")

    def _check_release(self, id, trace):
        """Of what the workflow alone has released, whatever can be undone went first."""
        ranks = []
        for entry in self._world.provider.entries if self.workflow(id).number == 1 else ():
            tool, order = entry.request.tool, entry.request.order
            origin = self._plan.origin[tool]
            askers = self.asked[origin.tool, order]
            if [origin.tool, order] not in trace["unreleased"] or tool not in self._plan.tools:
                continue
            if all(a.job == id and (a.staged or tool != origin.tool) for a in askers):
                ranks.append(_rank(self.stored(effect_id_in(entry.request.id)).contract, origin))
        if ranks != sorted(ranks):
            self.problems.append(f"wrong order: {id} released in the ranks {ranks}")


def _rank(contract, origin):
    if contract.tool != origin.tool or (contract.visible and not contract.undo):
        return 4
    return 0 if contract.confirm else 1 + contract.visible if contract.undo else 3
