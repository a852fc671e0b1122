"""One schedule: workers, a database, a provider and a person, from the start to the verdict."""

import asyncio
import gc
import logging
import math
import traceback
from collections import Counter
from random import Random
from typing import NamedTuple
from unittest import mock

from onceward import Error
from onceward._core.effect import sharers
from onceward._core.isolation import resource
from onceward._core.records.identity import is_workflow
from onceward._core.workflow.state import FINISHED
from onceward._lab.chaos.provider import Provider
from onceward._runtime.ports import Code
from onceward._runtime.worker import Worker

from . import person, program
from .database import Database
from .faults import Faults
from .grounds import Grounds
from .judge import Judge
from .loop import START, Clock, Process
from .plan import LEASE, plan
from .tools import Call, Tool
from .wire import Wire

HORIZON = 120.0
LOOK_EVERY = 0.1


class Outcome(NamedTuple):
    seed: int
    problems: list
    struck: bool
    story: list
    family: str
    met: frozenset  # names for what came to pass, to show what the schedules cover
    tally: Counter  # writes, and how many of them came to each end

    def __str__(self):
        replay = f'make simulate ARGS="--family {self.family} --replay {self.seed}"'
        return (
            f"Seed {self.seed}: {'; '.join(self.problems) or 'no fault found'}. To see it: {replay}"
        )


class Site:
    """A process with a worker in it. The operator's has no code, and meets no fault."""

    def __init__(self, world, name, works=True):
        self.world, self.faults = world, world.faults
        self.process = world.Process(world.clock, name, world.on_error)
        self.calls = {}  # under way, each with the id that it is about
        self.jobs = []  # whose clients are here
        on_write = self._on_write if works else None
        self.wire = world.Wire(self.process, world.database, world.latency, on_write)
        code = self._code() if works else Code({}, {})
        booted = world.clock.now - world.random.uniform(0, 1000)
        self.worker = Worker("shop", self.wire, code, LEASE, lambda: world.clock.now - booted)
        self._started = self.process.create_task(self.worker.start(sweep=works))

    def _on_write(self, write):
        self.world.judge.writing(self, write)
        return self.faults.for_write(self, write)

    def _code(self):
        tools = {tool: Tool(self, self.world.plan.contract(tool)) for tool in self.world.plan.tools}
        return Code(tools, {"book": self.world.program.Function(self)})

    def spawn(self, work, *args):
        async def once_started():
            await asyncio.shield(self._started)
            try:
                await work(self, *args)
            except Exception as error:
                self.world.fail(error)

        self.process.create_task(once_started())

    def serve(self, job):
        async def client(site):
            await asyncio.sleep(START + job.starts - self.process.time())
            await self.world.program.client(site, job)
            self.jobs.remove(job)

        self.jobs.append(job)
        self.spawn(client)


class World(logging.Handler):
    """That of the grid. Another family of schedules replaces these parts."""

    family = "grid"
    program = program
    make_plan = staticmethod(plan)
    decide, abort = person.decide, staticmethod(person.abort)
    Site, Process, Wire, Call = Site, Process, Wire, Call
    Faults, Grounds, Judge = Faults, Grounds, Judge

    def __init__(self, seed, tells):
        super().__init__(logging.ERROR)
        self.random = Random(seed)
        self.plan = self.make_plan(seed, self.random)
        self.jobs = {job.id: job for job in self.plan.jobs}
        self.clock = Clock()
        self.database = Database(lambda: self.clock.now)
        self.provider = Provider(self.plan.terms)
        self.landings = {}  # for each id, the latest time at which a request lands
        self.may_need_a_person = set()  # tools that met a fault which no contract covers
        self.refused = set()  # tools with an order
        self.retrying = set()
        self.met, self.tally = set(), Counter()
        self.story = [] if tells else None
        self.faults, self.grounds = self.Faults(self), self.Grounds(self)
        self.judge = self.Judge(self)
        self._restarting = 0
        self._sites = []
        self._populate()

    def _populate(self):
        for _ in range(self.plan.workers):
            self.add_site()
        for job in self.plan.jobs:
            for _ in range(job.callers):
                self.random.choice(self._sites).serve(job)
        self._operator = self.Site(self, "operator", works=False)
        self._operator.spawn(person.attend)
        for job in self.plan.jobs:
            if job.aborted_at is not None:
                self._operator.spawn(self.abort, job)
        self.clock.after(0, self._look)

    def add_site(self):
        self._sites.append(self.Site(self, f"worker {len(self._sites) + 1}"))
        return self._sites[-1]

    def latency(self):
        return 0.0005 + 0.004 * self.random.random() ** 4

    def declines(self, tool, args):
        return (tool, args["order"]) in self.plan.declined

    def note(self, text):
        if self.story is not None:
            self.story.append((self.clock.now, text))

    def fail(self, error):
        if not self.clock.stopped:
            self.judge.problems.append(f"unexpected: {error!r}")
            if isinstance(error, BaseException):
                self.note("".join(traceback.format_exception(error)))

    def emit(self, record):
        self.fail(record.exc_info[1] if record.exc_info else record.getMessage())

    def on_error(self, error):
        # The error of a branch that its workflow no longer waits for.
        if not isinstance(error, Error):
            self.fail(error)

    def kill(self, site):
        def restart():
            self._restarting -= 1
            new = self.add_site()
            for job in site.jobs:
                new.serve(job)

        if not site.process.dead:
            site.process.kill()
            self._restarting += 1
            self.clock.after(self.random.uniform(0.1, 2) * LEASE, restart)

    def crash_database(self, seconds):
        self.database.crash()
        for site in self._sites:
            site.wire.cut(seconds)

    def _living(self):
        return [site for site in self._sites if not site.process.dead]

    def is_on_its_way(self, prefix=""):
        """Whether a call about such an id still runs, or its request has yet to land."""
        ids = [id for id, at in self.landings.items() if at >= self.clock.now]
        ids += [id for site in self._living() for id in site.calls.values()]
        return any(id.startswith(prefix) for id in ids)

    def _unfinished(self):
        left = [job.id for site in self._living() for job in site.jobs]
        for stream, line in self.database.index.items():
            waits = line.owner is not None or (line.held_at and line.topic != "residue")
            if waits or (is_workflow(stream) and line.state not in FINISHED):
                left.append(stream)
        return left

    def _look(self):
        quiet = not (self._restarting or self.is_on_its_way())
        quiet = quiet and not any(site.wire.writes for site in self._sites)
        quiet = quiet and not any(site.worker.dispatcher.in_flight for site in self._living())
        if quiet and not self._unfinished():
            self.clock.stopped = True
        elif self.clock.now > START + HORIZON:
            self.judge.problems.append(f"stuck: {', '.join(self._unfinished())}")
        if self.judge.problems or (quiet and self.judge.flagged):
            self.clock.stopped = True
        self.clock.after(LOOK_EVERY, self._look)

    def play(self):
        try:
            self.clock.run()
        except Exception as error:
            self.fail(error)
        self.clock.stopped = True
        for site in (*self._sites, self._operator):
            site.process.close()
        self.provider.land(math.inf)
        self.judge.conclude()

    def tell(self):
        lines = list(self.story)
        for stream, facts in self.database.log.items():
            for (kind, id, body), at, epoch in facts:
                lines.append((at, f"    lease {epoch} writes {kind} {id or stream} {body}"))
        lines.sort(key=lambda line: line[0])
        return [str(self.plan), *(f"{at - START:8.4f} {text}" for at, text in lines)]


def simulate(seed, tells=False, family=World):
    log, world = logging.getLogger("onceward"), family(seed, tells)
    log.addHandler(world)
    log.propagate = False
    # What a worker remembers of a stream must not depend on when the collector runs.
    gc.disable()
    try:
        with (  # no schedule is long enough otherwise
            mock.patch.object(resource, "RESTATE_AFTER", 5),
            mock.patch.multiple(sharers, RESTATE_AFTER=2, LISTED=1),
        ):
            world.play()
    finally:
        gc.enable()
        asyncio._set_running_loop(None)
        log.removeHandler(world)
        log.propagate = True
    story, met = world.tell() if tells else [], frozenset(world.met)
    problems, struck = world.judge.problems, world.faults.struck
    return Outcome(seed, problems, struck, story, world.family, met, world.tally)
