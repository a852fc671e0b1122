"""What a seed stands for: workflows that wait, their signals, a backlog, and the faults."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from .. import plan as grid
from ..isolation.plan import WITHIN_CONTRACTS
from ..mishaps import plan as mishaps

SENDERS = ("charge", "mail")
LIMITED = (*SENDERS, "undo-charge", "look")
NAMES = ("a", "b")  # of signals
FOREVER = 1000.0
PER_WORKER = 2  # in place of the default limit, which no schedule is large enough to reach
LIMITS = (
    *({}, {}, {"concurrency": 1}, {"concurrency": 2}, {"rate": (2, 1.0)}, {"rate": (1, 0.4)}),
    *({"tenant_concurrency": 1}, {"tenant_rate": (1, 0.6)}),
    {"concurrency": 3, "tenant_concurrency": 2},
    {"concurrency": 2, "rate": (3, 0.5), "tenant_rate": (2, 1.0)},
)
# The records at which a fault can be aimed, and then two moments that have none.
RECORDS = ("waits", "woke", "unwaited", "signalled", "suspended", "scheduled", "queued")
MOMENTS = (*RECORDS, "permit", "any time")
# By version: a cron expression, and the seconds into a schedule at which it comes.
CRONS = {1: ("41-44 46 13 * * *", (1, 2, 3, 4)), 2: ("42-46/2 46 13 * * *", (2, 4, 6))}


class Write(NamedTuple):
    tool: str
    staged: bool = False


class Look(NamedTuple):
    """A call of the read-only tool."""


class Sleep(NamedTuple):
    seconds: float
    until: bool = False  # it gives a time, which is so long after its job's start


class Receive(NamedTuple):
    name: str
    timeout: float | None = None


class Race(NamedTuple):
    """The waits that have not ended with the first are cancelled."""

    steps: tuple


class Together(NamedTuple):
    steps: tuple


class Nested(NamedTuple):
    """Workflows that run side by side, each with its steps."""

    parts: tuple


class Result(NamedTuple):
    of: str


class Versioned(NamedTuple):
    """What the second version has added."""

    steps: tuple


class Signal(NamedTuple):
    """Also the step by which a workflow sends it. No two have the same payload."""

    to: str
    name: str
    payload: str
    keyed: bool = True


@dataclass
class Job:
    """A `function`, a `started` or a `delayed` workflow; a `bare` call; a `signal` or a `bye`."""

    name: str
    form: str
    steps: list
    tenant: str | None = None
    starts: float = 0.0
    callers: int = 1
    delay: Sleep | None = None
    listens: bool = False  # it ends by taking all that it was sent before its `bye`
    after: list = field(default_factory=list)  # the workflows that must have begun
    aborted_at: float | None = None  # by a person, so long after it has begun

    @property
    def id(self):
        return self.id_of("book", self.name)

    def id_of(self, function, key):
        return f"{function}@{self.tenant}:{key}" if self.tenant else f"{function}:{key}"


@dataclass
class Plan(mishaps.Plan):
    limits: dict = field(default_factory=dict)  # each tool's options
    expected: dict = field(default_factory=dict)  # by workflow: the signals that are sure to come
    strikes: int = 1  # of the aimed fault
    busy: int = 0  # how many more times a provider answers with a Retry-After
    cramped: bool = False  # a worker has room for few workflows
    notifies: bool = True  # or else workers learn of a signal by polling
    deployed_at: float | None = None
    crons: dict = field(default_factory=dict)  # by version

    def contract(self, tool):
        return replace(super().contract(tool), read_only=tool == "look")

    def job_of(self, order):
        return next((job for job in self.jobs if job.name == order.split()[0]), None)

    def tenant_of(self, order):
        return job.tenant if (job := self.job_of(order)) else None


def plan(seed, random):
    pick = random.choice
    kinds = {tool: pick(list(grid.KINDS)) for tool in (*LIMITED, "post")}
    made = Plan(pick(SENDERS), (None, None), kinds, [], pick([1, 2, 2, 3]), random.random() < 0.4)
    if random.random() < 0.75:
        stall = pick(grid.MISHAPS + grid.WRITE_FAULTS), pick(MOMENTS)
        made.fault = stall if random.random() < 0.8 else pick(WITHIN_CONTRACTS)
        made.strikes, made.extra_faults = pick([1, 1, 3]), pick([0, 0, 2, 5])
    made.limits = {tool: pick(LIMITS) for tool in LIMITED} | {"post": {}}
    made.busy, made.cramped = pick([0, 0, 1, 3]), random.random() < 0.25
    made.notifies = random.random() < 0.7
    if random.random() < 0.3:
        made.deployed_at, made.overlap = pick([0, 1, 4]) * random.random(), pick([0, 0.5, 3, 3])
    if random.random() < 0.3:
        made.crons = {1: CRONS[1], 2: CRONS[pick([1, 2])]}
    waiting, backlog = pick([(1, 0), (2, 0), (3, 0), (1, 4), (2, 3), (0, 9)])
    tenant = pick([None, "x"])
    for number in range(waiting):
        _Author(made, Job(f"w{number}", "", [], tenant, listens=True), random).write()
    if waiting and made.deployed_at is not None:  # while old and new workers are side by side
        made.jobs[-2].starts = made.deployed_at + 0.6 * made.overlap
    made.jobs += [_of_backlog(f"q{number}", random) for number in range(backlog)]
    return made


def _of_backlog(name, random):
    pick = random.choice
    form = pick(["started", "started", "function", "bare"])
    steps = [Write("mail"), Write("charge"), Write("mail", staged=True), Look()]
    job = Job(name, form, [pick(steps[:2])], pick([None, "x", "x", "y"]))
    job.starts = pick([0, 0.1, 2]) * random.random()
    if form != "bare":
        job.steps += [pick(steps) for _ in range(pick([0, 1, 2]))]
        job.aborted_at = 2 * random.random() if random.random() < 0.15 else None
    return job


class _Author:
    """Writes one workflow, and a signal for each receive in it. It rests only on earlier ones."""

    def __init__(self, plan, job, random):
        self._plan, self._job, self._random, self._pick = plan, job, random, random.choice
        self._earlier = [other for other in plan.jobs if other.listens]
        self._signals = plan.expected[job.id] = []

    def write(self):
        job, random, pick = self._job, self._random, self._pick
        job.form, job.callers = pick(["function", "started", "delayed"]), pick([1, 1, 1, 2])
        job.starts = pick([0, 0.5, 2]) * random.random()
        job.delay = self._sleep() if job.form == "delayed" else None
        job.steps = [self._step(f"{job.name} {place}") for place in range(pick([2, 3, 5]))]
        if random.random() < 0.15:
            job.aborted_at = 4 * random.random()
            job.steps += [Sleep(FOREVER)] * pick([0, 1])
        self._plan.jobs.append(job)
        bye = Signal(job.id, "bye", f"{job.name} bye")
        self._plan.jobs.append(Job(f"{job.name}-bye", "bye", [bye], job.tenant))

    def _seconds(self):
        return self._pick([0, 0.05, 0.9, 1.1, 2.5]) + 0.1 * self._random.random()

    def _sleep(self):
        return Sleep(self._seconds(), self._random.random() < 0.25)

    def _receive(self, name=None, to=None):
        job, pick = self._job, self._pick
        payload = f"{job.name} signal {len(self._signals)}"
        signal = Signal(to or job.id, name or pick(NAMES), payload)
        self._signals.append(signal)
        senders = [other for other in self._earlier if other.aborted_at is None]
        if senders and self._random.random() < 0.4:
            pick(senders).steps.append(signal._replace(keyed=pick([True, False])))
        else:
            for _ in range(pick([1, 1, 2])):  # a repeat under the same key
                at = pick([0, 1, 3, 3.001]) + pick([0, 0.01, 3]) * self._random.random()
                name = f"{job.name}-{len(self._plan.jobs)}"
                self._plan.jobs.append(Job(name, "signal", [signal], job.tenant, at))
        return Receive(signal.name, None if to else pick([None, self._seconds()]))

    def _wait(self):
        return self._pick([self._sleep, self._receive, self._receive])()

    def _write(self):
        return Write(self._pick(SENDERS), self._random.random() < 0.2)

    def _race(self):
        others = [self._sleep()] * self._pick([0, 1])
        return Race((*map(self._receive, NAMES), *others))

    def _part(self, place):
        own = self._receive("own", self._job.id_of("part", place))
        more = self._pick([self._wait, self._write, lambda: Versioned((self._sleep(),))])()
        return self._pick([(own, more), (more, own)])

    def _step(self, place):
        kind = self._pick([*["wait"] * 4, *["race", "write"] * 2, "both", "nested", "new", "other"])
        if kind == "both":
            return Together((self._wait(), self._pick([self._wait, self._write])()))
        if kind == "nested":
            return Nested(tuple(self._part(f"{place}.{n}") for n in range(self._pick([1, 2]))))
        if kind == "new":
            return Versioned((self._write(), self._sleep()))
        if kind == "other" and self._earlier:
            self._job.after.append(other := self._pick(self._earlier).id)
            return Result(other)
        return {"race": self._race, "write": self._write}.get(kind, self._wait)()
