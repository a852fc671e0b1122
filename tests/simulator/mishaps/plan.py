"""What a seed stands for: workflows, a deploy that changes their code, and the usual faults.

Any `len(CHANGES)` seeds in a row deploy each kind of change.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from .. import plan as grid
from ..isolation.plan import WITHIN_CONTRACTS

TOOLS = ("reserve", "charge", "ship", "mail", "wrap")
UNDOS = ("undo-reserve", "undo-charge", "undo-ship", "undo-wrap")
CHANGED = ("reserve", "charge", "ship")  # the tools that a change can be aimed at
RENAMED = "-v2"

HARMLESS = ("same code", "optional parameter", "changed default")
DIVERGING = (
    *("changed arguments", "renamed tool", "effect added", "effect dropped"),
    *("effects reordered", "raises early"),
)
DEADLY = ("function kills", "step kills", "effect kills")
CHANGES = (*HARMLESS, *DIVERGING, "bug", "bug in a step", *DEADLY)
MOMENTS = ("open", "held", "committing")


class Write(NamedTuple):
    tool: str
    order: str
    staged: bool = False
    optional: bool = False  # its refusal is caught
    needed: bool = False  # its result is used
    more: int = 0  # than the usual amount


class Together(NamedTuple):
    writes: tuple


class Look(NamedTuple):
    """A step or a read. Its first tries end in `trouble`, and no two others give the same."""

    name: str
    is_read: bool
    trouble: str  # timeout, wrapped 503, no or bug
    times: int
    caught: bool


class Pause(NamedTuple):
    seconds: float


class Slip(NamedTuple):
    """What the function's own code does wrong."""

    how: str  # a change, or a passing bug


class Release(NamedTuple):
    version: str
    change: str = "same code"
    mended: bool = False  # it has no fault, and takes each workflow the way that it has gone


FIRST = Release("1")


@dataclass
class Job:
    """A workflow as a `function` or a `started` one; or one `bare` call with no key."""

    name: str
    form: str
    steps: list
    starts: float = 0.0
    callers: int = 1
    swallows: bool = False  # it catches Held, and goes on
    gives_up: bool = False
    aborted_at: float | None = None  # by a person
    patience: float = 0.0  # of a bare caller, who then gives up and tries again

    @property
    def id(self):
        return f"book:{self.name}"

    @property
    def writes(self):
        steps = (one for step in self.steps for one in getattr(step, "writes", [step]))
        return [step for step in steps if isinstance(step, Write)]


@dataclass
class Plan(grid.Plan):
    change: str = "same code"
    changed: str = ""  # the tool at which it is aimed
    moment: str = "open"  # the deploy waits for work like that
    overlap: float = 0.0  # for how long old workers may go on beside new ones
    rolled_back_after: float | None = None
    mended_after: float | None = None
    keyless: set = field(default_factory=set)  # tools
    approvals: set = field(default_factory=set)  # orders whose charge needs one
    slips: int = 0  # of the operator's

    def heals(self, tool):
        return super().heals(tool.removesuffix(RENAMED))

    def steps_under(self, change, job):
        """The job's code after that change."""
        steps = list(job.steps)
        place = next((n for n, step in enumerate(steps) if self._is_aimed_at(step)), None)
        if place is None:
            return steps
        write = steps[place]
        if change == "changed arguments":
            steps[place] = write._replace(more=50)
        elif change == "effect added":
            steps.insert(place, Write("wrap", job.name))
        elif change == "effect dropped":
            del steps[place]
        elif change == "effects reordered":
            others = [n for n, step in enumerate(steps) if isinstance(step, Write) and n != place]
            for other in others[:1]:
                steps[place], steps[other] = steps[other], write
        elif change in ("raises early", "bug", "function kills"):
            steps.insert(place + (change != "raises early"), Slip(change))
        elif change in ("bug in a step", "step kills"):
            steps.insert(place + 1, Look(change, False, change, 0, False))
        return steps

    def _is_aimed_at(self, step):
        return isinstance(step, Write) and step.tool == self.changed


def plan(seed, random):
    pick, change = random.choice, CHANGES[seed % len(CHANGES)]
    kinds = {tool: pick(list(grid.KINDS)) for tool in (*TOOLS, *UNDOS)}
    names = ("first", "second", "third")[: pick([1, 2, 2, 3])]
    jobs = [_workflow(name, random) for name in names]
    keyless = {tool for tool in TOOLS if random.random() < 0.35}
    if "mail" in keyless:
        call = Write("mail", "note", needed=random.random() < 0.5)
        jobs.append(Job("note", "bare", [call], random.random(), patience=pick([0.004, 0.02, 0.4])))
    made = Plan(pick([*TOOLS[:4], "undo-charge"]), pick(WITHIN_CONTRACTS), kinds, jobs)
    made.workers, made.extra_faults = pick([1, 2, 2, 3]), pick([0, 0, 1, 2, 4])
    made.declined = {(t, job.name) for t in TOOLS for job in jobs if random.random() < 0.02}
    made.keyless = keyless
    made.approvals = {name for name in names if random.random() < 0.3}
    made.change, made.changed, made.moment = change, pick(CHANGED), pick(MOMENTS)
    made.overlap, made.slips = pick([0, 0, 0.5, 3]), pick([0, 2, 6])
    lasts = random.uniform(*(8, 30) if change in DEADLY else (1, 8))
    if random.random() < 0.4:
        made.rolled_back_after = lasts * random.random()
    # Only a change in what is asked for leaves work that the first release cannot finish.
    if change in DIVERGING or not (change in HARMLESS or made.rolled_back_after):
        made.mended_after = lasts
    return made


def _workflow(name, random):
    def chance(odds):
        return random.random() < odds

    def write(tool, staged=False):
        return Write(tool, name, staged, not staged and chance(0.2), chance(0.5))

    writes = [write("reserve"), write("charge"), write("ship", chance(0.3))]
    if chance(0.15):
        writes[:2] = [Together(tuple(writes[:2]))]
    steps = []
    for number, step in enumerate((*writes, write("mail", True))):
        steps += [_look(f"look{number}", random)] * chance(0.4)
        steps += [step, *[Pause(random.choice([0.1, 1]) * random.random())] * chance(0.4)]
        steps += [Slip("passing bug")] * chance(0.04)
    job = Job(name, random.choice(["function", "started"]), steps)
    job.starts = 0 if name == "first" else random.choice([0, 0.5, 3]) * random.random()
    job.callers, job.swallows, job.gives_up = 1 + chance(0.1), chance(0.15), chance(0.15)
    job.aborted_at = job.starts + 4 * random.random() if chance(0.06) else None
    return job


def _look(name, random):
    trouble = random.choice(["timeout", "wrapped 503", "no", "bug"])
    times = random.choice([0, 1, 3] if trouble in ("no", "bug") else [0, 2, 5, 7])
    return Look(name, random.random() < 0.4, trouble, times, random.random() < 0.6)
