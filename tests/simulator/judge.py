"""What must hold in a schedule: the checker's verdict, and the rules that a history cannot show."""

from collections import defaultdict

from onceward._core import history
from onceward._core.effect.key import Key
from onceward._core.effect.state import BARE
from onceward._core.isolation.dependencies import reached
from onceward._core.records.identity import effect_id_in, effect_stream, is_workflow
from onceward._core.workflow.state import FINISHED, Workflow
from onceward._lab.chaos.provider import operation
from onceward._lab.checker import check

GOING_ON = ("asked", "step", "entered", "wants", "committing", "committed", "aborting")


def _needed_before(job, tool):
    place = next(n for n, step in enumerate(job.steps) if step.tool == tool)
    if job.steps[place].staged:
        return [step for step in job.steps if not step.staged]
    # A block that is told of a hold chooses for itself how to go on.
    in_order = not (job.concurrent or (job.form == "block" and job.swallows))
    return job.steps[:place] if in_order else []


class Judge:
    def __init__(self, world):
        self.problems = []
        self._world, self._plan = world, world.plan
        self._keys = {}
        self._early = {}  # by site and workflow: each run, with an effect and what it was given
        self._resting = []  # each write, with an effect and the result that it rests on
        world.database.on_append = self.written

    def key(self, stream):
        """As the database has it, which may be less than a worker believes."""
        key, seen = self._keys.get(stream) or (Key(), 0)
        facts = self._world.database.log.get(stream, [])
        for fact in facts[seen:]:
            key.apply(fact)
        self._keys[stream] = key, len(facts)
        return key

    def stored(self, effect_id):
        return self.key(effect_stream(effect_id)).find(effect_id)

    def _ever_done(self, step):
        entries = self._world.provider.entries
        return any(e.request.tool == step.tool and e.request.order == step.order for e in entries)

    def sending(self, tool, order):
        if order.undoes and not self._world.grounds.cover(tool, order.args["order"]):
            self.problems.append(f"unasked undo: no decision led to {tool} {order.args['order']}")
        effect = self.stored(effect_id_in(order.sent_id))
        if not effect or len(effect.attempts) < order.attempt:
            self.problems.append(f"write first: {tool} was sent before its attempt was durable")
            return
        if self._was_given_up(effect, order.attempt):
            self.problems.append(f"given up: {tool} was sent again, and will not be undone")
        entries = self._world.provider.entries
        if any(e.request.id == order.sent_id and e.partial and not e.standing for e in entries):
            self.problems.append(f"spent id: {tool} went out under that of a removed batch")
        self._check_timing(tool, order, effect)

    def _check_timing(self, tool, order, effect):
        jobs = [job for job in self._plan.jobs if job.id in effect.members]
        if order.attempt == 1 and len(jobs) == len(effect.members) == 1:
            for step in _needed_before(jobs[0], tool):
                if not (step.optional or self._ever_done(step)):
                    self.problems.append(f"too early: {tool} went out without {step.tool}")

    def _was_given_up(self, effect, attempt):
        """Whether it was unwanted, with nothing to take it back, when that attempt was recorded."""
        key = Key()
        for fact in self._world.database.log[effect_stream(effect.id)] if attempt > 1 else ():
            key.apply(fact)
            if (then := key.find(effect.id)) and len(then.attempts) == attempt:
                bare = any(member.startswith(BARE) for member in then.members)
                return not then.wanted and (bare or not then.contract.undo)
        return False

    def answered_early(self, site, call, receipt):
        stream = site.worker.workflows._stream(call.workflow_id)
        if (run := site.worker.workflows._runs.get(stream)) and call in run.pending:
            self._early.setdefault((site, stream.name), []).append((run, call.effect_id, receipt))
            self._world.met.add("answered early")

    def writing(self, site, write):
        """Notes a write by which a run that was answered early goes on."""
        for part in write.parts:
            if any(r.kind in GOING_ON and "by" not in r.body for r in part.records):
                for run, *given in self._early.get((site, part.stream), ()):
                    if run.token == run.stream.state.run:
                        self._resting.append((write, *given))

    def written(self, write):
        for _, effect_id, receipt in (rests for rests in self._resting if rests[0] is write):
            effect = self.stored(effect_id)
            if (effect.outcome, effect.result) != ("confirmed", receipt):
                self.problems.append(f"write first: a run went on without {effect_id}'s outcome")
            if any(part.stream == effect_stream(effect_id) for part in write.parts):
                self._world.met.add("outcome shared a commit")

    def answered(self, step, call, receipt):
        effect, entries = self.stored(call.effect_id), self._world.provider.entries
        if not (getattr(call, "is_early", False) or (effect and effect.outcome == "confirmed")):
            self.problems.append(f"write first: {step.tool} returned before it was durable")
        request = entries[receipt - 1].request if receipt else None
        if not request or (request.tool, request.order) != (step.tool, step.order):
            self.problems.append(f"wrong result: {step.tool} {step.order} returned {receipt}")

    def _disputes(self):
        facts = (fact for facts in self._world.database.log.values() for fact in facts)
        return [(self.stored(f.record.effect_id), f) for f in facts if "dispute" in f.record.body]

    @property
    def flagged(self):
        """Whether the ledger has noticed the contract that the plan breaks."""
        return self._plan.breaks_contract and any(
            effect.contract.tool == self._plan.target for effect, _ in self._disputes()
        )

    def _recorded(self):
        events = list(self._world.provider.events)
        for stream, facts in self._world.database.log.items():
            events += history.events(stream, facts)
        return events

    def history(self):
        events = self._recorded()
        # What a commit needs comes from the program, not from the runtime's word.
        for commit in [event for event in events if event["event"] == "commit"]:
            job = self._world.jobs.get(commit["workflow"].partition(":")[2])
            for tool, order, *_, optional in job.steps if job else ():
                if not (optional and (tool, order) in self._world.refused):
                    needs = {"event": "required", "operation": operation(tool, order)}
                    events.append(commit | needs)
        return events

    def conclude(self):
        excused = set()
        for effect, fact in self._disputes():
            body, overran = fact.record.body, _overran(effect, fact)
            if self._plan.breaks_contract and effect.contract.tool == self._plan.target:
                excused.add(effect_stream(effect.id))
            elif not overran and effect.contract.tool not in self._world.may_need_a_person:
                self.problems.append(f"needless dispute: {effect.id}: {body['dispute']}")
        report = check(self.history())
        for found in report.findings:
            stands = found.anomaly == "A3" or excused.isdisjoint(map(effect_stream, found.effects))
            if stands and self._is_forbidden(found):
                self.problems.append(f"{found.anomaly}: {found.message.removesuffix('.')}")
        if self._world.provider.entries and "cannot tell" in report.verdicts.values():
            self.problems.append(f"the checker cannot tell: {report.verdicts}")
        for id, facts in self._each_workflow():
            self._check_workflow(id, facts)
            self._check_nothing_held(id, facts)
        self._note_mutual_sharing()

    def _each_workflow(self):
        """Each one's id and records."""
        for stream, facts in self._world.database.log.items():
            if is_workflow(stream):
                yield facts[0].record.body["id"], facts

    def _check_workflow(self, id, facts):
        self._check_ending(self._world.jobs[id], facts)

    def _check_nothing_held(self, id, facts):
        workflow = Workflow()
        for fact in facts:
            workflow.apply(fact)
        if workflow.phase == "committed" and workflow.blocked:
            self.problems.append(f"still held: {id} has committed")

    def _note_mutual_sharing(self):
        """Notes whether workflows came to rest on each other by sharing, and how that ended."""
        shares, endings = defaultdict(set), {}
        for id, facts in self._each_workflow():
            number = 0
            for kind, _, body in (fact.record for fact in facts):
                number += kind == "begun"
                if kind == "depends" and body["via"]:
                    shares[id, number].add((body["on"], body["number"]))
                elif kind in FINISHED:
                    endings[id, number] = kind
                elif kind == "pledged":
                    self._world.met.add("mutual sharing: pledged")
        if mutual := [run for run in list(shares) if run in reached(run, shares)]:
            self._world.met.add("mutual sharing")
            if all(endings.get(run) == "committed" for run in mutual):
                self._world.met.add("mutual sharing: all committed")
                self._world.met.update(["mutual sharing: three committed"] * (len(mutual) > 2))

    def _is_forbidden(self, finding):
        return True

    def _check_ending(self, job, facts):
        reasons = ["as planned", "declined", "unauthorised"]
        reasons += ["deadline"] * job.abandoned + ["operator"] * self._person_may_abort(job)
        reasons += [f"it rests on {id}, which aborted" for id in self._aborted()]
        for kind, _, body in (fact.record for fact in facts):
            if kind == "aborting" and not any(r in body["cause"]["message"] for r in reasons):
                self.problems.append(f"needless abort: {job.id}: {body['cause']}")
            if kind == "committed" and (job.abandoned or (job.gives_up and not job.retried)):
                self.problems.append(f"wrong commit: {job.id} was to give up")

    def _aborted(self):
        for id, facts in self._each_workflow():
            if any(fact.record.kind == "aborting" for fact in facts):
                yield id

    def _person_may_abort(self, job):
        refused = any(s.staged and (s.tool, s.order) in self._world.refused for s in job.steps)
        return job.aborted_at is not None or refused


def _overran(effect, fact):
    """A reply that was only slow cannot be told from a request, or a lookup, that left too late."""
    body = fact.record.body
    if "ended" in body:
        return body["ended"] > effect.attempts[body["attempt"] - 1].until
    began = body.get("began", fact.at)
    is_overtaken = any(began < attempt.started < fact.at for attempt in effect.attempts)
    return is_overtaken and fact.at > began + effect.contract.timeout
