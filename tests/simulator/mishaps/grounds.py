"""The decisions that may be followed by an undo, where code has bugs and changes."""

import contextlib
from collections import defaultdict

from onceward import Error

from .. import grounds
from .program import SoldOutError


class Grounds(grounds.Grounds):
    """An exception is a decision only in a run that had asked for all that its job has done."""

    def __init__(self, world):
        super().__init__(world)
        self.denied = set()  # tools with an order
        self.let_go = []  # the jobs and effects that an operator has told to go on
        self._gave_up = defaultdict(list)  # by job: the tools that each such run had asked for

    @contextlib.contextmanager
    def letting_go(self, id):
        self.let_go.append(id)
        try:
            yield
        except Error:
            self.let_go.remove(id)
            raise

    def raised(self, id, error, asked):
        if isinstance(error, SoldOutError) or isinstance(error.__cause__, SoldOutError):
            self._gave_up[id].append(set(asked))

    def gave_up(self, id):
        return bool(self._gave_up[id])

    def _askers(self, undo, order):
        return [f"book:{order.split()[0]}"]

    def _is_doomed(self, id):
        world, job = self._world, self._world.jobs[id]
        refused = {tool for tool, order in world.refused | self.denied if _is_of(job, order)}
        caught = {write.tool for write in job.writes if write.optional}
        requests = (entry.request for entry in world.provider.entries)
        done = {r.tool for r in requests if _is_of(job, r.order) and r.undoes is None}
        whole = any(done <= asked or id in self.let_go for asked in self._gave_up[id])
        return whole or any(not tool.startswith("undo-") for tool in refused - caught)

    def _rests_on(self, id):
        return ()


def _is_of(job, order):
    return order.split()[0] == job.name
