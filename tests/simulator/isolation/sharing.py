"""Rings of workflows in which each shares, by its key, an effect that the next one has sent.

The other families come upon that too seldom. In half of these plans nothing but sharing joins the
workflows, so any deadlock counts as a needless abort. In the rest they also contend, read and nest.
"""

from dataclasses import replace

from onceward._core.isolation.profiles import Policy

from . import world
from .plan import READ, Author, Job, Pause, Plan, Write, random_contract, random_policy


class RingAuthor(Author):
    def __init__(self, plan, random, mixed):
        super().__init__(plan, random, Policy)
        self._mixed = mixed
        self._ring = self._ids[: random.choice([2, 3, 4])]

    def _job(self, id):
        chance, pick = self._chance, self._random.choice
        policy = random_policy(self._random) if chance(0.15) else Policy()
        steps = [Write("link", f"a/own-{id}"), Write("link", f"a/link-{id}")]
        steps.append(Pause(pick([0.1, 0.5, 1.5])))
        others = [pick(self._ids)] * chance(0.3)
        if id in self._ring:
            others.append(self._ring[self._ring.index(id) - 1])
        steps += [Write("link", f"a/link-{other}") for other in others]
        steps += [self._more(policy) for _ in range(pick([0, 1, 1, 2, 3]))]
        steps.append(Pause(pick([0.1, 0.5, 2]) * self._random.random()))
        job = Job(id, pick(["function", "function", "started", "block"]), steps, policy)
        job.gives_up, job.callers = chance(0.05), 1 + chance(0.1)
        job.retried = job.form == "function" and chance(0.4)
        job.aborted_at = 4 * self._random.random() if chance(0.1) else None
        return job

    def _more(self, policy):
        if self._mixed and self._chance(0.6):
            return self._step((policy,), 0, False, False)
        write = self._write((policy,), False, False)
        if self._chance(0.5) and "common" not in write.order:
            return write._replace(staged=True, optional=False)
        return write


def plan(_, random):
    mixed = random.random() < 0.5
    contracts = [random_contract(f"tool{n}", random) for n in range(random.choice([2, 3]))]
    if not mixed:
        contracts = [_unordered(contract) for contract in contracts]
    while not (link := random_contract("link", random)).undo or link.confirm:
        pass
    contracts += [replace(_unordered(link), approval=None), *[READ] * mixed]
    made = Plan(contracts, {contract.tool for contract in contracts if contract.resource})
    RingAuthor(made, random, mixed).finish()
    made.only_shares = not mixed
    return made


def _unordered(contract):
    return replace(contract, resource=None, commutes=None)


class World(world.World):
    family = "sharing"
    make_plan = staticmethod(plan)
