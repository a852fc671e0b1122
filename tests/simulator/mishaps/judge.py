"""What must hold through deploys, bugs and slips, beyond the grid's rules."""

from collections import Counter, defaultdict

from onceward._core.records.identity import effect_id_in, workflow_stream
from onceward._lab.chaos.provider import operation

from .. import judge
from .plan import DEADLY, DIVERGING, RENAMED
from .program import SdkError

MOST_KILLS = 3  # in a row, as the docs have it
AGAIN = " again"
# These make a call another one. So can its place, which decides what values go into it.
RESPELLING = ("renamed tool", "changed arguments", "effects reordered")


class Judge(judge.Judge):
    def __init__(self, world):
        super().__init__(world)
        self.effects = {}  # each one's order at the provider, by id
        self._sent = defaultdict(list)  # effect ids, by tool and order
        self._seen = {}  # by job and step
        self._kills = Counter()  # by job, since its count last began
        self._running = defaultdict(set)  # the sites that have run each job since then
        self._reached = {}  # how far each job had come at its last kill
        self._escaped = set()  # the holds that a job's exceptions call for, each with the job
        self._lacking = set()  # effects whose result the operator has left out or garbled

    def name_at_provider(self, tool, order, id):
        """An operator who lets a diverged run go on has asked for its effects as well."""
        if tool.startswith("undo-"):
            return self.effects.get(id.removesuffix("u"), order)
        if id not in self.effects:
            earlier = self._sent[tool, order]
            asked = f"book:{order}" in self._world.grounds.let_go
            again = earlier and asked and self._plan.change in RESPELLING
            self.effects[id] = order + AGAIN * bool(again)
            self._world.met.update(["sent again on an operator's word"] * bool(again))
            earlier.append(id)
        return self.effects[id]

    def entries_of(self, id):
        return [e for e in self._world.provider.entries if effect_id_in(e.request.id) == id]

    def _check_timing(self, tool, order, effect):
        """Which effects go first changes with the code."""

    def given(self, step, receipt):
        entries = self._world.provider.entries
        request = entries[receipt - 1].request if 0 < receipt <= len(entries) else None
        if not request or (request.tool, request.order.removesuffix(AGAIN)) != step[:2]:
            self.problems.append(f"wrong result: {step.tool} {step.order} returned {receipt}")

    def saw(self, id, name, seen):
        if (id, name) in self._seen:
            self._world.met.add(f"replayed: {'a value' if isinstance(seen, int) else 'an error'}")
        if (first := self._seen.setdefault((id, name), seen)) != seen:
            self.problems.append(f"saw otherwise: {name} of {id} gave {first!r}, and then {seen!r}")

    def raised(self, id, error):
        for one in (error, error.__cause__):
            if isinstance(one, TimeoutError | SdkError):
                self._escaped.add(("failing", id))
            elif type(one) in (KeyError, TypeError, ValueError):
                self._escaped.add(("bug", id))

    def running(self, site, id, release):
        if release.change not in DEADLY:
            self.starting_over(id)
        self._running[id] = {site}

    def killing(self, site, id):
        self._world.met.add(f"worker killed: {self._plan.change}")
        if self._plan.change != "effect kills" and site not in self._running[id]:
            return  # by a run from before the count began, or one cut off from the ledger
        facts = self._world.database.log.get(workflow_stream("shop", id), ())
        records = (fact.record for fact in facts if "failure" not in fact.record.body)
        reached = sum(record.kind in ("asked", "step") for record in records)
        if self._reached.get(id) != reached:
            self._reached[id], self._kills[id] = reached, 0
        self._kills[id] += 1
        if self._kills[id] > MOST_KILLS:
            self.problems.append(f"crash loop: {id} has killed {self._kills[id]} workers in a row")

    def starting_over(self, id):
        """A person, other code or an orderly stop has come between two deaths."""
        self._kills.pop(id, None)
        self._running.pop(id, None)

    def resolving(self, id, result):
        if not (result and isinstance(result[0], int)):
            self._lacking.add(id)
        self.starting_over(f"book:{self.stored(id).args['order']}")

    def held(self, hold):
        self._world.met.add(f"hold: {hold.kind}")
        if hold.kind == "result_lost" and hold.effect_id not in self._lacking:
            self.problems.append(f"needless hold: {hold.reason}")
        elif hold.kind in ("stalled", "crashed"):
            self._check_hold(hold.kind, None, hold.reason)

    def _check_hold(self, kind, id, reason):
        self._world.met.add(f"hold: {kind}")
        if kind in ("diverged", "unasked"):
            called_for = self._plan.change in DIVERGING
        elif kind == "crashed":
            called_for = self._world.losses >= MOST_KILLS
        else:
            called_for = (kind, id) in self._escaped
        if not called_for:
            self.problems.append(f"needless hold: {kind}: {reason}")

    def history(self):
        events, results = self._recorded(), {}
        for id, facts in self._each_workflow():
            for kind, _, body in (fact.record for fact in facts):
                if kind in ("committing", "committed") and "result" in body:
                    results[f"shop:{id}"] = body["result"]
        for attempt in (event for event in events if event["event"] == "attempt"):
            attempt["tool"] = attempt["tool"].removesuffix(RENAMED)
        done = {(e.request.tool, e.request.order) for e in self._world.provider.entries}
        for commit in [event for event in events if event["event"] == "commit"]:
            for tool, order in results.get(commit["workflow"], ()):
                name = order + AGAIN * ((tool, order + AGAIN) in done)
                events.append(commit | {"event": "required", "operation": operation(tool, name)})
        return events

    def _check_ending(self, job, facts):
        for kind, _, body in (fact.record for fact in facts):
            if mishap := body.get("mishap"):
                self._check_hold(mishap["kind"], job.id, mishap["reason"])
            elif body.get("snag", [None])[0] == "unasked":
                self._check_hold("unasked", job.id, body["snag"])
            elif kind in ("committed", "aborted", "residue"):
                self._world.met.add(f"ended: {kind}")
            if kind == "committed" and job.gives_up:
                self.problems.append(f"wrong commit: {job.id} was to give up")
            elif kind == "aborting" and not self._may_abort(job):
                self.problems.append(f"needless abort: {job.id}: {body['cause']}")

    def _may_abort(self, job):
        """With nothing to undo, any exception aborts."""
        grounds, requests = self._world.grounds, (e.request for e in self._world.provider.entries)
        failed = grounds.gave_up(job.id) or ("bug", job.id) in self._escaped
        untouched = not any(request.order == job.name for request in requests)
        return grounds.cover("", job.name) or (failed and untouched)
