"""The decisions that may be followed by an undo, as the programs and the operator know them.

What the ledger gives as the cause of an abort is never enough, since that is what is being judged.
"""

import contextlib

from onceward import Error

from .loop import START
from .plan import DEADLINE


class Grounds:
    """Those of the grid."""

    def __init__(self, world):
        self._world = world
        self._decided = []  # jobs
        self.unseen = set()  # blocks with a step whose hold they swallowed, and went on

    def decide(self, id):
        """Its code has given up on purpose."""
        self._decided.append(id)

    @contextlib.contextmanager
    def deciding(self, id):
        """A person's word may be acted on before they hear that it was recorded."""
        self.decide(id)
        try:
            yield
        except Error:
            self._decided.remove(id)
            raise

    def cover(self, undo, order):
        """Whether one who asked for the effect was given up, or rests on one who was."""
        waiting, seen = list(self._askers(undo, order)), set()
        while waiting:
            if (id := waiting.pop()) in self._decided or self._is_doomed(id):
                return True
            seen.add(id)
            waiting += (other for other in self._rests_on(id) if other not in seen)
        return False

    def _askers(self, undo, order):
        return self._sharing({(undo.removeprefix("undo-"), order)})

    def _sharing(self, effects):
        jobs = self._world.plan.jobs
        return [job.id for job in jobs if any(step[:2] in effects for step in job.steps)]

    def _is_doomed(self, id):
        """By a refusal that it does not catch, or by its deadline."""
        world, job = self._world, self._world.jobs[id]
        uncaught = (step for step in job.steps if not step.optional or (id, step) in self.unseen)
        refused = any(step[:2] in world.refused for step in uncaught)
        return refused or (job.abandoned and world.clock.now >= START + job.starts + DEADLINE)

    def _rests_on(self, id):
        return self._sharing({step[:2] for step in self._world.jobs[id].steps})
