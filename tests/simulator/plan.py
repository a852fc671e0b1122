"""What a seed stands for: contracts, workflows, and a fault that is aimed at one step.

Any `len(GRID)` seeds in a row aim every fault at every step under every kind of contract. The first
lot does nothing else. Later ones add other workflows, a person's abort and faults at random.
"""

import itertools
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from onceward._core.effect.contract import Contract
from onceward._lab.chaos.provider import Fault, Terms

LEASE = 1.0
TIMEOUT = 0.3
SETTLES_IN = 0.6
LAG = 0.2
DEADLINE = 1.0  # of a block that is abandoned
LONG, SHORT = 3600.0, 2.0  # a provider's memory: an outage outlasts the short one


class Kind(NamedTuple):
    """A provider's real terms, its honest contract, and whether that always ends an unknown."""

    terms: Terms
    declared: dict
    heals: bool


_SETTLES = {"settles_in": SETTLES_IN}
_LOOKUP = {"lookup": True, **_SETTLES}
KINDS = {
    "black box": Kind(Terms(), {}, False),
    "idempotent": Kind(Terms(idempotent=True), {"idempotent": True}, False),
    "idempotent, settles": Kind(Terms(idempotent=True), {"idempotent": True, **_SETTLES}, True),
    "idempotent, lookup": Kind(
        Terms(lag=LAG, idempotent=True), {"idempotent": True, **_LOOKUP}, True
    ),
    "dedupes": Kind(Terms(LONG), {"dedupes_for": LONG}, True),
    "dedupes briefly": Kind(Terms(SHORT), {"dedupes_for": SHORT, **_SETTLES}, False),
    "dedupes briefly, lookup": Kind(Terms(SHORT, LAG), {"dedupes_for": SHORT, **_LOOKUP}, True),
    "lookup": Kind(Terms(lag=LAG), _LOOKUP, True),
    "lookup, never settles": Kind(Terms(lag=LAG), {"lookup": True}, False),
    "lookup, forgets": Kind(Terms(0, LAG, SHORT), {"retained_for": SHORT, **_LOOKUP}, False),
    "void": Kind(Terms(), {"void": True}, True),
    "void, lookup": Kind(Terms(lag=LAG), {"void": True, "lookup": True}, True),
    "void, dedupes": Kind(Terms(LONG), {"void": True, "dedupes_for": LONG}, True),
}

# The moments of one attempt: its record is on its way; it is about to be called; its request is on
# its way; the record of its reply is on its way.
MOMENTS = ("intent", "start", "call", "outcome")
MISHAPS = ("killed", "frozen", "cut off", "database crash")
WRITE_FAULTS = ("write delayed", "commit reply lost")
CALL_FAULTS = (*Fault, "slow request", "slow reply", "pending", "outage", "401")
SLOW_THREAD = "slow thread"
SEND_AFTER_FREEZE = "send after a freeze"
FAULTS = (
    *((fault, "call") for fault in (*CALL_FAULTS, SLOW_THREAD, SEND_AFTER_FREEZE)),
    *itertools.product(MISHAPS, MOMENTS),
    *itertools.product(WRITE_FAULTS, ("intent", "outcome")),
)
TOOLS = ("reserve", "charge", "mail")
TARGETS = (*TOOLS, "undo-charge", "undo-reserve")
GRID = list(itertools.product(TARGETS, FAULTS, KINDS))


class Step(NamedTuple):
    tool: str
    order: str
    keyed: bool = True
    staged: bool = False
    optional: bool = False  # its refusal is caught


@dataclass
class Job:
    """A workflow as a `function`, a `started` one or a `block`; or one `bare` call."""

    id: str
    form: str
    steps: list
    starts: float = 0.0
    callers: int = 1
    concurrent: bool = False
    swallows: bool = False  # it catches Held, and goes on
    gives_up: bool = False
    retried: bool = False  # after giving up; it then goes through
    abandoned: bool = False  # a block that nobody comes back to
    aborted_at: float | None = None  # by a person


@dataclass
class Plan:
    target: str
    fault: tuple
    kinds: dict
    jobs: list
    workers: int = 2
    threads: bool = False  # a call cannot be cancelled
    declined: set = field(default_factory=set)  # tools with an order
    extra_faults: int = 0

    tools = TOOLS

    @property
    def terms(self):
        return {tool: KINDS[kind].terms for tool, kind in self.kinds.items()}

    def heals(self, tool):
        return KINDS[self.kinds[tool]].heals

    @property
    def breaks_contract(self):
        """Whether a request leaves later than its provider can make safe."""
        declared = KINDS[self.kinds[self.target]].declared
        if self.fault[0] == SLOW_THREAD:
            return declared.get("dedupes_for") == SHORT
        safe = declared.get("void") or declared.get("dedupes_for") == LONG
        return self.fault[0] == SEND_AFTER_FREEZE and not safe

    def contract(self, tool):
        undo = self.contract(name) if (name := f"undo-{tool}") in self.kinds else None
        declared = KINDS[self.kinds[tool]].declared
        return Contract(tool, TIMEOUT, wait=0.5, undo=undo, **declared).checked()


def plan(seed, random):
    target, fault, kind = GRID[seed % len(GRID)]
    kinds = {tool: random.choice(list(KINDS)) for tool in TARGETS} | {target: kind}
    steps = [Step("reserve", "7"), Step("charge", "7"), Step("mail", "7", staged=True)]
    form = random.choice(["function", "function", "started", "block"])
    # Only a commit reaches the staged effect, and only an abort the undos.
    gives_up = target not in TOOLS or (target != "mail" and random.random() < 0.5)
    job = Job("first", form, steps, gives_up=gives_up)
    made = Plan(target, fault, kinds, [job], threads=random.random() < 0.4)
    if fault[0] in (SLOW_THREAD, SEND_AFTER_FREEZE):
        made.threads = True
    if seed >= len(GRID):
        _vary(made, random)
    return made


def _vary(plan, random):
    def chance(odds):
        return random.random() < odds

    plan.workers = random.choice([1, 2, 3])
    # Other faults could keep the evidence of a broken contract from the ledger.
    plan.extra_faults = 0 if plan.breaks_contract else random.choice([1, 2, 4, 8])
    if chance(0.15) and plan.target != "undo-charge":
        del plan.kinds["undo-charge"]
    for name in ("second", "third")[: random.choice([0, 1, 1, 2])]:
        order = random.choice(["7", "7", name])
        steps = [step._replace(order=order) for step in plan.jobs[0].steps if chance(0.8)]
        form = random.choice(["function", "started", "block", "bare"])
        if form == "bare" or not steps:
            form, steps = "bare", [Step(random.choice(TOOLS), order)]
        starts = random.choice([0, 0.01, random.uniform(0, 2)])
        plan.jobs.append(Job(name, form, steps, starts, gives_up=chance(0.4)))
    plan.jobs = [job if job.form == "bare" else _varied(job, random) for job in plan.jobs]
    for job in plan.jobs:
        if chance(0.4 if job.form == "bare" else 0.15):
            job.aborted_at = job.starts + random.choice([0.03, 2]) * random.random()
    orders = dict.fromkeys(step.order for job in plan.jobs for step in job.steps)
    plan.declined = {pair for pair in itertools.product(TARGETS, orders) if chance(0.06)}


def _varied(job, random):
    def chance(odds):
        return random.random() < odds

    steps, abandoned = [], job.form == "block" and chance(0.2)
    for step in job.steps:
        step = step._replace(staged=step.staged and chance(0.8))
        if chance(0.15) and not abandoned:  # a second turn would rightly make it a new effect
            step = step._replace(order=f"own-{job.id}", keyed=False)
        steps.append(step._replace(optional=not step.staged and chance(0.3)))
    return replace(
        job,
        steps=steps,
        callers=1 + chance(0.2),
        concurrent=chance(0.25),
        swallows=chance(0.25),
        retried=job.gives_up and job.form == "function" and chance(0.4),
        abandoned=abandoned,
    )
