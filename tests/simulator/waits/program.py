"""The user's side: one release of an app, and the clients that start and signal its workflows."""

import asyncio
import contextlib
from datetime import UTC, datetime

import onceward
from onceward import Aborted, Conflict, Held, Refused, Unavailable
from onceward._core.workflow.failures import ReadFailed

from ..loop import START
from ..mishaps.host import App, here
from ..program import COME_BACK_IN
from . import plan, tools

LOOKS_EVERY = 0.1


class Shop:
    """An app as one release has it. A place is a job's name, and the way to one of its steps."""

    def __init__(self, planned, release):
        self.app, self.version = App(), int(release.version)
        self.tools = tools.declare_all(self.app, planned)

        @self.app.workflow(key="job", version=self.version)
        async def book(job: str) -> str:
            await Run(self, job).play()
            return job

        @self.app.workflow(key="place", version=self.version)
        async def part(place: str) -> None:
            name, way = place.split()
            step, number = map(int, way.split("."))
            run = Run(self, name, place)
            await run.steps(run.job.steps[step].parts[number], place)

        @self.app.step
        async def stamp() -> float:
            return here().world.random.random()

        async def report(time: datetime) -> None:
            judge, second = here().world.judge, round(time.timestamp() - START)
            judge.schedule.running(second, await stamp())
            await self.tools["post"](f"report {second}")

        self.book, self.part = book, part
        if planned.crons:
            self.app.workflow(report, schedule=planned.crons[self.version][0])


def _when(job, sleep):
    if sleep.until:
        return datetime.fromtimestamp(round(START + job.starts + sleep.seconds, 3), UTC)
    return sleep.seconds


class Run:
    """One run of a workflow function, or of one that is nested in it."""

    def __init__(self, shop, name, part=None):
        self._shop, self._app, self._world = shop, shop.app, here().world
        self.job, self._judge = self._world.plan.job_of(name), self._world.judge
        self._ids = [self.job.id, *[self.job.id_of("part", part)] * bool(part)]
        self._is_alone = not part  # nothing but its waits can hold it up
        self._judge.running(self.job, part, self._app.version(), shop.version)

    async def play(self):
        job = self.job
        for number, step in enumerate(job.steps):
            await self._do(step, f"{job.name} {number}")
        if job.listens:
            await self._do(plan.Receive("bye"), f"{job.name} bye")
            for name in plan.NAMES:
                number = 0
                while await self._do(plan.Receive(name, 0), f"{job.name} {name}{number}"):
                    number += 1
        self._judge.waits.returning(job)

    async def _do(self, step, place):
        return await getattr(self, f"_{type(step).__name__.lower()}")(step, place)

    def _each(self, steps, place):
        return [self._do(step, f"{place}.{number}") for number, step in enumerate(steps)]

    async def steps(self, steps, place):
        for number, step in enumerate(steps):
            await self._do(step, f"{place}.{number}")

    async def _write(self, step, place):
        tool = self._shop.tools[step.tool]
        if step.staged:
            await tool.on_commit(place)
        else:
            self._judge.given(step.tool, place, await tool(place))
        self._judge.needs[self.job.id].add((step.tool, place))

    async def _look(self, step, place):
        with contextlib.suppress(ReadFailed):
            await self._shop.tools["look"](place)

    async def _sleep(self, step, place):
        self._judge.waits.beginning(place, when := _when(self.job, step))
        await self._app.sleep(when)
        self._judge.waits.slept(place, self._is_alone)

    async def _receive(self, step, place):
        self._judge.waits.beginning(place, step.timeout)
        try:
            payload = await self._app.receive(step.name, step.timeout)
        except TimeoutError:
            payload = None
        self._judge.waits.received(place, self._ids, step.name, payload, self._is_alone)
        return payload

    async def _race(self, step, place):
        tasks = [asyncio.create_task(wait) for wait in self._each(step.steps, place)]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            won = [task for task in tasks if not task.cancel()]
        for task in won:
            task.result()
        self._judge.saw(place, [task in won for task in tasks])
        self._world.met.add("race: decided")

    async def _together(self, step, place):
        ended = []

        async def one(number, wait):
            await self._do(wait, f"{place}.{number}")
            ended.extend([number] * (not isinstance(wait, plan.Write)))

        self._is_alone = False
        await asyncio.gather(*(one(*numbered) for numbered in enumerate(step.steps)))
        self._is_alone = True
        self._judge.saw(place, ended)

    async def _nested(self, step, place):
        parts = [f"{place}.{number}" for number in range(len(step.parts))]
        await (
            asyncio.gather(*map(self._shop.part, parts)) if parts[1:] else self._shop.part(*parts)
        )

    async def _result(self, step, place):
        try:
            result = await self._app.result(step.of)
        except Aborted as error:
            if error.workflow_id != step.of:
                raise
            result = None
        self._judge.told_of_end(place, self._world.jobs[step.of], result)

    async def _versioned(self, step, place):
        if self._shop.version >= 2 and self._app.version() >= 2:
            await self.steps(step.steps, place)

    async def _signal(self, step, place):
        await _send(self._app, step, Refused)
        self._world.met.add("signal: from a workflow")


async def _send(app, signal, refusal):
    waits = here().world.judge.waits
    waits.sending(signal)
    try:
        await app.signal(*signal[:3], key=signal.payload if signal.keyed else None)
    except refusal:
        waits.refused(signal)
    else:
        waits.sent(signal)


async def until(condition):
    while not condition():
        await asyncio.sleep(LOOKS_EVERY)


async def client(site, job):
    """Comes back until the job has ended, or is in the workers' hands."""
    judge = site.world.judge
    await until(lambda: judge.begun.issuperset(job.after))
    if job.form == "bye":
        await until(lambda: judge.waits.has_had_all(job.steps[0].to))
    while True:
        try:
            with onceward.tenant(job.tenant) if job.tenant else contextlib.nullcontext():
                return await _serve(site.shop, job, judge)
        except Aborted:
            return
        except Held as held:
            return site.world.met.update(["caller: queued"] * (held.kind == "queued"))
        except Unavailable:
            await asyncio.sleep(COME_BACK_IN)
        if site.host.stopping:
            await asyncio.Future()  # the app takes no more calls, so the next worker gets this one


async def _serve(shop, job, judge):
    if job.form in ("signal", "bye"):
        return await _send(shop.app, job.steps[0], Conflict)
    if job.form == "bare":
        tool = job.steps[0].tool
        return judge.given(tool, job.name, await shop.tools[tool](job.name))
    judge.starters[job.id].add(shop.version)
    if job.form == "function":
        return await shop.book(job.name)
    if job.delay:
        judge.waits.beginning(job.name, when := _when(job, job.delay))
        await shop.book.start_after(when, job.name)
    else:
        await shop.book.start(job.name)
    judge.begun.add(job.id)
