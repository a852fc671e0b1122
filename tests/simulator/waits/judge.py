"""What must hold for workflows that wait, beyond the grid's rules."""

from collections import defaultdict

from onceward._core.effect.contract import SIGNAL
from onceward._lab.chaos.provider import operation

from .. import grounds, judge
from ..mishaps.judge import MOST_KILLS
from .quotas import Limits
from .timing import Schedule, Waits

USUAL_HOLDS = ("unknown", "partial", "disputed", "unsettled", "unsent", "dependency")


class Grounds(grounds.Grounds):
    """Only a person gives a workflow up."""

    def cover(self, undo, order):
        return self._world.plan.job_of(order).id in self._decided


class Judge(judge.Judge):
    def __init__(self, world):
        super().__init__(world)
        self.waits, self.schedule = Waits(world, self), Schedule(world, self)
        self.limits = Limits(world, self)
        self.begun = set()  # workflows
        self.starters = defaultdict(set)  # by workflow: the versions that have tried to begin it
        self.needs = defaultdict(set)  # by workflow: tools with an order
        self._seen = {}  # by place

    def name_at_provider(self, tool, order, id):
        return order

    def starting_over(self, id):
        """No code here kills its worker."""

    def _check_timing(self, tool, order, effect):
        """A program that has gone on without an effect is given a wrong result."""

    def saw(self, place, seen):
        """Whether no run has been there before."""
        if is_new := place not in self._seen:
            self._seen[place] = seen
        elif (first := self._seen[place]) != seen:
            self.problems.append(f"saw otherwise: {place} gave {first!r}, and then {seen!r}")
        else:
            self._world.met.add("replayed")
        return is_new

    def running(self, job, part, version, code):
        self.begun.add(job.id)
        self.saw(f"the version of {part or job.name}", version)
        if version > code or not (part or version in self.starters[job.id]):
            self.problems.append(f"wrong version: {job.id} ran as {version} in release {code}")
        self._world.met.add(f"version {version} in release {code}")
        if job.delay and not part:
            self._world.met.add("delayed start")
            self.waits.slept(job.name, True)

    def given(self, tool, order, receipt):
        request = self._world.provider.entries[receipt - 1].request
        if (request.tool, request.order) != (tool, order):
            self.problems.append(f"wrong result: {tool} {order} returned {receipt}")

    def told_of_end(self, place, other, result):
        self.saw(place, result)
        self._world.met.add("result of another")
        if result != other.name and not self._world.grounds.cover("", other.name):
            self.problems.append(f"wrong result: {other.id} gave {result!r}")

    def history(self):
        """A signal has no provider, and is judged by who took it."""
        events = self._recorded()
        signals = {event["effect"] for event in events if event.get("tool") == SIGNAL.tool}
        events = [event for event in events if event.get("effect") not in signals]
        for commit in [event for event in events if event["event"] == "commit"]:
            for need in sorted(self.needs[commit["workflow"].partition(":")[2]]):
                events.append(commit | {"event": "required", "operation": operation(*need)})
        return events

    def _check_workflow(self, id, facts):
        for kind, _, body in (fact.record for fact in facts):
            if mishap := body.get("mishap"):
                self.held(mishap["kind"], mishap["reason"])
            elif kind == "aborting" and "operator aborted it" not in body["cause"]["message"]:
                self.problems.append(f"needless abort: {id}: {body['cause']}")
            elif kind == "aborting":
                self._world.met.add("aborted")
            elif kind == "unwaited":
                self._world.met.add("wait: cancelled")
            elif kind == "suspended" and body.keys() & {"waits", "queued"}:
                self._world.met.add(f"suspended: {'dormant' if 'waits' in body else 'queued'}")

    def held(self, kind, reason):
        is_worn_out = kind in ("crashed", "stalled") and self._world.losses >= MOST_KILLS
        if not (kind in USUAL_HOLDS or is_worn_out):
            self.problems.append(f"needless hold: {kind}: {reason}")

    def conclude(self):
        super().conclude()
        self.schedule.conclude()
