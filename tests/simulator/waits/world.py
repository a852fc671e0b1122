"""The world of the mishaps, with an app whose workflows wait and whose tools have limits."""

from contextlib import ExitStack
from unittest import mock

from onceward._bus import built_in
from onceward._core.effect.limits import QUEUED
from onceward._runtime import room, worker
from onceward._runtime.effect import backlog
from onceward._runtime.ports import Code

from ..mishaps import deploys
from ..mishaps import world as mishaps
from ..mishaps.plan import FIRST, Release
from . import person, program
from .faults import Channel, Faults, Wire
from .host import Host
from .judge import Grounds, Judge
from .plan import plan
from .tools import Call


class Site(mishaps.Site):
    def __init__(self, world, name, works=True):
        self._signaller = built_in.tools()["onceward:signal"]
        super().__init__(world, name, works)
        self._signaller.worker = self._signaller.bus = self.worker  # which has a bus's tasks
        wakeups = self.worker.store.wakeups
        wakeups.channel = Channel(self) if world.plan.notifies else None
        self.worker.store.listeners.append(lambda write, _: wakeups.pass_on(write))

    def _code(self):
        code, app = super()._code(), self.shop.app
        tools = {**code.tools, self._signaller.contract.tool: self._signaller}
        return Code(tools, code.workflows, code.version, schedules=app._schedules)


class Deploys(deploys.Deploys):
    """At most one, of a second version."""

    def __init__(self, world):
        super().__init__(world)
        if world.plan.deployed_at is not None:
            world.clock.after(world.plan.deployed_at, self._roll, Release("2", "new version"))

    def _change(self):
        """No moment of the work brings one about."""

    def _replace(self, old):
        """What is yet to be started is asked of the new worker too."""
        super()._replace(old)
        for job in old.jobs if old.successor else ():
            if job.listens:
                old.successor.serve(job)


class World(mishaps.World):
    family = "waits"
    make_plan, decide, abort = staticmethod(plan), person.decide, staticmethod(person.abort)
    program, Site, Wire, Host, Call = program, Site, Wire, Host, Call
    Faults, Grounds, Judge, Deploys = Faults, Grounds, Judge, Deploys

    def _populate(self):
        self.listeners = {}
        super()._populate()

    @property
    def is_calm(self):
        """Whether no worker has been held up so far, so that the docs' times must hold."""
        return not self.stalls and self.deploys.current is FIRST

    def _unfinished(self):
        """A signal may have been sent to a nested workflow that never began."""
        index, done = self.database.index, {e.request.order for e in self.provider.entries}
        left = [n for n in super()._unfinished() if n not in index or index[n].state != "unstarted"]
        left += [name for name, line in index.items() if (line.topic or "").startswith(QUEUED)]
        left += [job.name for job in self.plan.jobs if job.form == "bare" and job.name not in done]
        return left + self.judge.schedule.unfinished()

    def play(self):
        with ExitStack() as patches:  # no schedule is large enough otherwise
            if self.plan.cramped:
                patches.enter_context(mock.patch.multiple(room, MOST_TASKS=2, FEWEST=1))
                patches.enter_context(mock.patch.object(worker, "SWEEP_SIZE", 2))
                patches.enter_context(mock.patch.multiple(backlog, BATCH=2, FEWEST=1))
            super().play()
