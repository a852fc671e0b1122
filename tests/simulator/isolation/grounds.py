"""The decisions that may be followed by an undo, where workflows nest, race and contend."""

from collections import defaultdict

from onceward import Conflict, Refused, Stale, Unsafe
from onceward._core.records.identity import workflow_stream
from onceward._core.workflow.failures import leaves

from .. import grounds
from ..plan import LONG

# Each is the answer to a request that the program then gives up on.
TURNED_DOWN = (Conflict, Stale, Unsafe)


class Grounds(grounds.Grounds):
    """A deadlock or a lost premise counts if the plan allows for it and the ledger names it too."""

    def __init__(self, world):
        super().__init__(world)
        self.denied = set()  # tools with an order
        self.corrected = set()  # likewise. A commit refuses one that its checks saw otherwise.
        self.may_diverge = set()  # outermost jobs that swallowed a hold, and made the call again
        self._asked = defaultdict(set)  # the innermost jobs, by tool and order
        self._raced = set()  # tools with an order
        self._requests = defaultdict(set)  # the steps, by outermost job
        self._touched = defaultdict(set)  # accounts and jobs, by outermost job
        self._falls_with = defaultdict(set)
        self._parts = defaultdict(set)  # by outermost job
        self._failed = defaultdict(set)  # the branches of each race
        self._racing = set()  # outermost jobs

    def asking(self, outermost, scene, step):
        self._asked[step.tool, step.order].add(scene.job.id)
        self._requests[outermost].add(step)
        if scene.racing:
            self._raced.add((step.tool, step.order))
            self._racing.add(outermost)

    def calling(self, job, step):
        self._asked[step.tool, step.order].add(job.id)

    def touching(self, outermost, name):
        self._touched[outermost] |= {outermost, name}

    def nesting(self, outermost, parent, step):
        self._parts[outermost].add(step.job.id)
        self.touching(outermost, step.job.id)
        self._falls_with[step.job.id].add(parent)
        if not step.optional:
            self._falls_with[parent].add(step.job.id)

    def raised(self, outermost, id, error):
        """An exception has left the job's code."""
        if self._is_refusal(outermost, error):
            self.decide(id)

    def branch_raised(self, outermost, job, race, number, error):
        """A race that no branch can win raises in its job."""
        if self._is_refusal(outermost, error):
            self._failed[id(race)].add(number)
            if len(self._failed[id(race)]) == len(race.branches):
                self.decide(job)

    def _is_refusal(self, outermost, error):
        refused = any(self._was_refused(step) for step in self._requests[outermost])
        kinds = (*TURNED_DOWN, Refused) if refused else TURNED_DOWN
        return any(isinstance(leaf, kinds) for leaf in leaves(error))

    def cover(self, undo, order):
        """That the branch which won keeps its effects is for the checker to see."""
        lost = (self._world.plan.origin[undo].tool, order) in self._raced
        return lost or super().cover(undo, order)

    def _askers(self, undo, order):
        return self._asked[self._world.plan.origin[undo].tool, order]

    def _was_refused(self, step):
        return step[:2] in self._world.refused | self.denied

    def _is_doomed(self, id):
        plan = self._world.plan
        may_deadlock = not (plan.orderly or plan.only_shares) and self._neighbours(id)
        if may_deadlock and "deadlock" in self._causes(id):
            return True
        if self._racing.intersection(self._premises(id, "discarded")):
            return True
        # Workflows that share each other's effects are released as one.
        theirs = (step for other in self._neighbours(id) for step in self._requests[other])
        named = [step for step in theirs if self._is_named(step, self._causes(id))]
        return any(map(self._cannot_be_released, (*self._requests[id], *named)))

    def _cannot_be_released(self, step):
        contract = self._world.plan.contract(step.tool)
        if step.staged and (self._was_refused(step) or step[:2] in self.corrected):
            return True
        return bool(contract.confirm) and (
            contract.expires_in < LONG / 10
            or (contract.confirm.tool, step.order) in self._world.refused
        )

    def _rests_on(self, id):
        parts = (part for other in self._premises(id, "discarded") for part in self._parts[other])
        return {*self._falls_with[id], *self._premises(id, "aborted"), *parts}

    def _premises(self, id, fate):
        causes = self._causes(id)
        return [o for o in self._neighbours(id) if f"it rests on {o}, which {fate}" in causes]

    def _neighbours(self, id):
        """The other jobs that accounts and dependencies join it to, however indirectly."""
        names = set(self._touched[id])
        for _ in self._touched:
            names = names.union(*(some for some in self._touched.values() if some & names))
        return sorted(names & self._world.jobs.keys() - {id})

    def _causes(self, id):
        records = (f.record for f in self._world.database.log.get(workflow_stream("shop", id), ()))
        ends = (body for kind, _, body in records if kind in ("aborting", "discarding"))
        return "\n".join(body["cause"]["message"] for body in ends if body.get("cause"))

    def _is_named(self, step, causes):
        """An effect that is dropped for the sake of a reservation does not say of which."""
        if self._world.plan.contract(step.tool).confirm and "a reservation has expired" in causes:
            return True
        keyed = getattr(step, "keyed", True)
        return (repr(step.order) if keyed else f"{step.tool} (effect") in causes
