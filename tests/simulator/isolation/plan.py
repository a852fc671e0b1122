"""What a seed stands for: random contracts and policies, and programs that get in each other's way.

An order is `ACCOUNT/NAME`. Tools act on its account, and that is the resource where they name one.
"""

import itertools
import math
from dataclasses import dataclass, field
from typing import NamedTuple

from onceward._core.effect.contract import Contract
from onceward._core.isolation.profiles import PROFILES, UNKNOWN_SAFE, Policy
from onceward._lab.chaos.provider import Terms

from ..plan import (
    FAULTS,
    KINDS,
    LAG,
    LONG,
    MISHAPS,
    SEND_AFTER_FREEZE,
    SHORT,
    SLOW_THREAD,
    TIMEOUT,
    WRITE_FAULTS,
)

WAIT = 0.5
LARGE = 100  # an amount for which a rule asks for approval
RESOURCE = "{account}"
OPTIONAL_PROFILES = tuple(name for name in PROFILES if name != UNKNOWN_SAFE)
WITHIN_CONTRACTS = [fault for fault in FAULTS if fault[0] not in (SLOW_THREAD, SEND_AFTER_FREEZE)]
STALLS = {*MISHAPS, *WRITE_FAULTS}
READ = Contract("read", TIMEOUT, WAIT, read_only=True, resource=RESOURCE)


class Write(NamedTuple):
    tool: str
    order: str
    keyed: bool = True
    staged: bool = False
    optional: bool = False  # its refusal is caught
    updates: bool = False  # it reads its account first, and writes on that


class Together(NamedTuple):
    writes: list


class Read(NamedTuple):
    tool: str
    account: str


class Pause(NamedTuple):
    seconds: float


class DependOn(NamedTuple):
    job: str


class Nest(NamedTuple):
    job: "Job"
    keyed: bool
    optional: bool  # its abort is caught


class Race(NamedTuple):
    branches: list
    chooses: bool  # it waits for all of them, and takes the last


@dataclass
class Job:
    """A workflow as a `function`, a `started` one or a `block`; or one `bare` call."""

    id: str
    form: str
    steps: list
    policy: Policy = field(default_factory=Policy)
    starts: float = 0.0
    callers: int = 1
    swallows: bool = False  # it catches Held, and goes on
    gives_up: bool = False
    rereads: bool = True  # after Stale
    budget: int | None = None  # a check vetoes a commit that would release more
    retried: bool = False
    aborted_at: float | None = None  # by a person


@dataclass
class Plan:
    contracts: list
    contended: set  # the tools that really act on their account, or read it
    jobs: list = field(default_factory=list)
    nested: list = field(default_factory=list)
    orderly: bool = False  # all take their resources in one order, so nothing can deadlock
    only_shares: bool = False  # nothing else joins its workflows, so nothing can deadlock
    target: str = ""
    fault: tuple = (None, None)
    extra_faults: int = 0
    workers: int = 2
    threads: bool = False
    declined: set = field(default_factory=set)  # tools with an order
    futile: set = field(default_factory=set)  # undos with an order, which take nothing back
    verdicts: dict = field(default_factory=dict, repr=False)  # if all have the same policy

    breaks_contract = False

    def __post_init__(self):
        self._index()

    def add(self, contract):
        self.contracts.append(contract)
        self.contended.add(contract.tool)
        self._index()

    def _index(self):
        self.origin = {part.tool: c for c in self.contracts for part in _with_hooks(c)}
        self._all = {part.tool: part for c in self.contracts for part in _with_hooks(c)}
        self.tools = [part.tool for c in self.contracts for part in (c, c.confirm) if part]
        self.terms = {tool: _honest(contract) for tool, contract in self._all.items()}

    @property
    def reader(self):
        return next((c.tool for c in self.contracts if c.read_only and c.resource), None)

    def contract(self, tool):
        return self._all[tool]

    def heals(self, tool):
        contract, terms = self._all[tool], self.terms[tool]
        finds = contract.idempotent or (contract.lookup and terms.retained_for > SHORT)
        remembers = (contract.dedupes_for or 0) > SHORT
        return contract.void or remembers or (finds and contract.settles_in)


def _with_hooks(contract):
    return filter(None, (contract, contract.undo, contract.confirm))


def _honest(contract):
    lag, retained = LAG * contract.lookup, contract.retained_for or math.inf
    # Where nothing bounds how late a request lands, only a long memory keeps a dedupe promise.
    window = contract.dedupes_for and (contract.dedupes_for if contract.settles_in else LONG)
    return Terms(window or 0.0, lag, retained, contract.idempotent)


def account_of(order):
    return order.partition("/")[0]


def amount_of(order):
    """The same for all who share the order."""
    return LARGE if order.endswith(("0", "2", "4", "6", "8")) else 1


def random_contract(tool, random):
    def chance(odds):
        return random.random() < odds

    def made(name, **more):
        kind = random.choice(list(KINDS.values()))
        return Contract(name, TIMEOUT, WAIT, **kind.declared, **more).checked()

    terms = {"visible": chance(0.25)}
    if chance(0.2):
        life = random.choice([0.4, 1.5, LONG, LONG])
        terms |= {"expires_in": life, "confirm": made(f"confirm-{tool}")}
    if "confirm" in terms or chance(0.7):
        terms["undo"] = made(f"undo-{tool}", verify=chance(0.3))
    if chance(0.65):
        terms |= {"resource": RESOURCE, "commutes": "sums" if chance(0.3) else None}
    if chance(0.2):
        terms["approval"] = random.choice(["always", "by rule"])
    return made(tool, **terms)


def random_policy(random):
    require = tuple(name for name in OPTIONAL_PROFILES if random.random() < 0.35)
    return Policy(require, asks_a_person=random.random() < 0.3)


def plan(_, random):
    contracts = [random_contract(f"tool{n}", random) for n in range(random.choice([2, 3, 4]))]
    contracts.append(READ)
    made = Plan(contracts, {contract.tool for contract in contracts if contract.resource})
    made.orderly = random.random() < 0.1
    return Author(made, random, lambda: random_policy(random)).finish()


class Author:
    """Writes the plan's programs, and picks its faults."""

    def __init__(self, plan, random, policy):
        self._plan, self._random, self._policy = plan, random, policy
        self._writers = [c for c in plan.contracts if not c.read_only]
        self._readers = [c.tool for c in plan.contracts if c.read_only]
        self._accounts = "abc"[: random.choice([1, 2, 2, 3])]
        self._ids = ["first", "second", "third", "fourth"][: random.choice([2, 2, 3, 3, 4])]
        self._serial = itertools.count(1)
        self._orders = []
        self._common = []  # writes that other jobs may ask for too
        self._shared = None  # a nested workflow with a key

    def _chance(self, odds):
        return self._random.random() < odds

    def finish(self):
        plan, pick = self._plan, self._random.choice
        for id in self._ids:
            plan.jobs.append(self._job(id))
        if self._shared and self._chance(0.4):
            plan.jobs.append(self._shared)
        pairs = itertools.product(plan.terms, dict.fromkeys(self._orders))
        for tool, order in pairs:
            if self._chance(0.06):
                plan.declined.add((tool, order))
            elif plan.contract(tool).verify and self._chance(0.25):
                plan.futile.add((tool, order))
        plan.target, plan.fault = pick(list(plan.terms)), pick(WITHIN_CONTRACTS)
        plan.extra_faults, plan.workers = pick([0, 1, 2, 4, 8]), pick([1, 2, 2, 3])
        plan.threads = self._chance(0.3)
        return plan

    def _job(self, id):
        chance, pick = self._chance, self._random.choice
        starts = pick([0, 0, 0.02, 0.2, 1.5]) * self._random.random()
        plain = [contract for contract in self._writers if not contract.confirm]
        if plain and id != "first" and chance(0.15):
            job = Job(id, "bare", [Write(pick(plain).tool, self._order(0.3))], starts=starts)
        else:
            job = self._workflow(id, pick(["function", "function", "started", "block"]), (), 0)
            job.starts, job.callers = starts, 1 + chance(0.1)
            job.retried = job.form == "function" and chance(0.4)
        if chance(0.08):
            job.aborted_at = starts + pick([0.1, 2]) * self._random.random()
        return job

    def _workflow(self, id, form, outer, depth, keyed=False):
        chance, policy = self._chance, self._policy()
        if depth and not self._plan.verdicts and chance(0.7):
            policy = Policy()
        steps = self._steps((*outer, policy), depth, keyed, False)
        job = Job(id, form, steps, policy, gives_up=chance(0.22), rereads=chance(0.9))
        job.swallows = form != "block" and chance(0.15)
        job.budget = self._random.choice([0, LARGE, 9 * LARGE]) if chance(0.3) else None
        return job

    def _steps(self, policies, depth, keyed, racing):
        count = self._random.choice([1, 2] if depth else [2, 3, 4])
        if self._plan.orderly:
            writes = [self._write(policies, keyed, racing) for _ in range(count)]
            apart = {account_of(write.order): write for write in writes}
            return [step for a in sorted(apart) for step in (apart[a], self._pause())]
        steps = []
        for _ in range(count):
            steps.append(self._step(policies, depth, keyed, racing))
            steps += [self._pause()] if self._chance(0.35) else []
        return steps

    def _pause(self):
        return Pause(self._random.choice([0.05, 0.2, 0.8]) * self._random.random())

    def _step(self, policies, depth, keyed, racing):
        roll, pick = self._random.random(), self._random.choice
        if roll < 0.15 and self._readers:
            return Read(pick(self._readers), pick(self._accounts))
        if 0.15 <= roll < 0.19 and not depth:
            return DependOn(pick(self._ids))
        if 0.19 <= roll < 0.27 and depth < 2:
            count = pick([2, 2, 3])
            branches = [self._steps(policies, depth + 1, keyed, True) for _ in range(count)]
            return Race(branches, self._chance(0.4))
        if 0.27 <= roll < 0.39 and depth < 2:
            return self._nest(policies, depth, keyed)
        if not self._writers:
            return self._pause()
        if roll > 0.93:
            # A re-run cannot tell apart two tasks that begin with the same read.
            writes = [self._write(policies, keyed, racing) for _ in range(2)]
            return Together(list({account_of(write.order): write for write in writes}.values()))
        return self._write(policies, keyed, racing)

    def _nest(self, policies, depth, keyed):
        shares = not keyed and self._chance(0.5)
        job = self._shared if shares else None
        if job is None:
            id = "shared" if shares else f"part{next(self._serial)}"
            job = self._workflow(id, "function", policies, depth + 1, keyed or shares)
            self._plan.nested.append(job)
            self._shared = job if shares else self._shared
        return Nest(job, shares, self._chance(0.7))

    def _order(self, odds_of_sharing):
        shares = not self._plan.orderly and self._chance(odds_of_sharing)
        account = self._random.choice(self._accounts[:2] if shares else self._accounts)
        name = f"common{ord(account)}" if shares else f"own{next(self._serial)}"
        self._orders.append(f"{account}/{name}")
        return self._orders[-1]

    def _write(self, policies, keyed, racing):
        """Mostly one that its policies allow, or few workflows would get far."""
        chance, contract = self._chance, self._random.choice(self._writers)
        require = {name for policy in policies for name in policy.require}
        unsafe = (
            (not contract.undo and (racing or "compensation-safe" in require))
            or (not contract.confirm and "speculation-safe" in require)
            or (contract.visible and "externally-mediated" in require)
            or not (policies[-1].tools or {}).get(contract.tool, True)
        )
        staged = chance((0.5 if policies[-1].asks_a_person else 0.9) if unsafe else 0.3)
        updates = self._plan.reader is not None and not self._plan.orderly and chance(0.35)
        updates = updates and contract.resource is not None
        order = self._order(0 if updates else 0.3)
        if self._common and not updates and self._chance(0.2):
            return self._random.choice(self._common)
        # With no key, another parent or another base would rightly make it a second effect.
        keyed = keyed or updates or "common" in order or chance(0.8)
        write = Write(contract.tool, order, keyed, staged, not staged and chance(0.3), updates)
        self._common += [write] * ("common" in order)
        return write
