"""The user's side: one release of an app, and the clients that call it."""

import asyncio
import contextlib

from onceward import Aborted, Error, Held, Refused, Unavailable
from onceward._core.workflow.failures import ReadFailed

from ..plan import TIMEOUT
from ..program import COME_BACK_IN
from . import tools
from .host import App, here
from .plan import RENAMED, Look, Pause, Slip, Together, Write

AMOUNT = 900
MOST_PATIENCE = 5.0


class SoldOutError(Exception):
    pass


class SdkError(Exception):
    pass


class BadStatusError(Exception):
    status_code = 503


async def _die(id):
    site = here()
    site.world.take_down(site, id)
    await asyncio.Future()


async def _look(job, name):
    """No two tries give the same value, or the same message."""
    world, id = here().world, f"book:{job}"
    if name == "step kills":
        await _die(id)
    look = next((s for s in world.jobs[id].steps if isinstance(s, Look) and s.name == name), None)
    world.tries[id, name] += 1
    number = world.tries[id, name]
    await asyncio.sleep(world.latency())
    if look and number > look.times:
        return number
    trouble = look.trouble if look else "bug"
    world.met.add(f"{'read' if look and look.is_read else 'step'} raised: {trouble}")
    if trouble == "wrapped 503":
        raise SdkError(f"try {number}") from BadStatusError()
    raise {"timeout": TimeoutError, "no": SoldOutError, "bug": KeyError}[trouble](f"try {number}")


class Shop:
    """An app as one release has it."""

    def __init__(self, plan, release):
        self.app, self.release = App(), release
        self.tools = tools.declare_all(self.app, plan, release)
        usual = 2 if release.change == "changed default" else 1

        async def look(job: str, name: str, depth: int = usual) -> int:
            return await _look(job, name)

        async def look_more(job: str, name: str, depth: int = usual, note: str = "") -> int:
            return await _look(job, name)

        async def book(job: str, rush: int = usual) -> list[list[str]]:
            return await Run(self, f"book:{job}").play()

        async def book_more(job: str, rush: int = usual, note: str = "") -> list[list[str]]:
            return await Run(self, f"book:{job}").play()

        more = release.change == "optional parameter"
        self.step = self.app.step(look_more if more else look, name="look")
        self.read = self.app.tool(
            look_more if more else look, name="read", read_only=True, timeout=TIMEOUT
        )
        self.book = self.app.workflow(book_more if more else book, name="book", key="job")


class Run:
    """One run of the workflow function. It returns the effects that it needs."""

    def __init__(self, shop, id):
        self._shop, self._world = shop, here().world
        self._job, self._judge = self._world.jobs[id], self._world.judge
        self._change = shop.release.change
        if shop.release.mended:
            self._change = self._world.deploys.way_of(id)
        self._asked = set()  # tools
        self._needs = []
        self._amount = AMOUNT  # what it has seen goes into what it asks for

    async def play(self):
        job, release = self._job, self._shop.release
        self._judge.running(here(), job.id, release)
        try:
            for step in self._world.plan.steps_under(self._change, job):
                with contextlib.suppress(*[Held] * job.swallows):
                    await _STEPS[type(step)](self, step)
            if job.gives_up:
                raise SoldOutError("as planned")
        except Exception as error:
            self._world.grounds.raised(job.id, error, self._asked)
            self._judge.raised(job.id, error)
            raise
        return self._needs

    async def write(self, step):
        renamed = (self._change, self._world.plan.changed) == ("renamed tool", step.tool)
        tool = self._shop.tools[step.tool + RENAMED * renamed]
        with contextlib.suppress(*[Refused] * step.optional):
            if step.staged:
                await tool.on_commit(step.order, self._amount + step.more)
            else:
                self._asked.add(step.tool)
                receipt = await tool(step.order, self._amount + step.more)
                if step.needed:
                    self._judge.given(step, receipt + 0)
            self._needs.append([step.tool, step.order])

    async def together(self, step):
        await asyncio.gather(*map(self.write, step.writes))

    async def look(self, step):
        try:
            seen = await (self._shop.read if step.is_read else self._shop.step)(
                self._job.name, step.name
            )
        except Exception as error:
            if not step.caught or (isinstance(error, Error) and not isinstance(error, ReadFailed)):
                raise
            self._world.met.add("fallback taken")
            seen = f"{type(error).__name__}: {error}"
        self._judge.saw(self._job.id, step.name, seen)
        self._amount += seen if isinstance(seen, int) else 0

    async def pause(self, step):
        await asyncio.sleep(step.seconds)

    async def slip(self, step):
        world, id = self._world, self._job.id
        if step.how == "function kills":
            await _die(id)
        world.tries[id, step.how] += 1
        if step.how == "raises early":
            raise SoldOutError("early")
        if step.how == "bug" or world.tries[id, step.how] <= 2:
            world.met.add(f"function raised: {step.how}")
            int("nine hundred") if world.random.random() < 0.5 else len(AMOUNT)


_STEPS = {
    Write: Run.write,
    Together: Run.together,
    Look: Run.look,
    Pause: Run.pause,
    Slip: Run.slip,
}


async def client(site, job):
    """Comes back until the job has ended, or is in the workers' hands."""
    if job.form == "bare":
        return await _insist(site, job)
    while True:
        try:
            return await (site.shop.book.start if job.form == "started" else site.shop.book)(
                job.name
            )
        except (Aborted, Held):
            return
        except Unavailable:
            await asyncio.sleep(COME_BACK_IN)
        if site.host.stopping:
            await asyncio.Future()  # the app takes no more calls, so the next worker gets this one


async def _insist(site, job):
    """Gives up on a call that takes too long, and makes it again, until it has an outcome."""
    world, step, patience = site.world, job.steps[0], job.patience
    world.tries[job.id, "call"] += 1
    if world.tries[job.id, "call"] > 1:
        return  # the outcome may have been on its way to it when its process died
    while True:
        try:
            async with asyncio.timeout(patience):
                receipt = await site.shop.tools[step.tool](step.order, AMOUNT)
            return world.judge.given(step, receipt + 0) if step.needed else None
        except Refused:
            return
        except TimeoutError:
            world.met.add("keyless call retried: gave up")
        except Held as held:
            world.met.add("keyless call retried: held")
            if held.kind == "result_lost":
                world.ask_for_result(held.effect_id)
        patience = min(2 * patience, MOST_PATIENCE)
        await asyncio.sleep(world.random.choice([0, 0.003, COME_BACK_IN]))
