"""The grid's world, where each worker runs one release of an app, and deploys replace them."""

import asyncio
from collections import Counter

from onceward._runtime.ports import Code

from .. import faults, wire, world
from ..plan import LEASE, MISHAPS, WRITE_FAULTS
from . import person, program
from .deploys import Deploys
from .grounds import Grounds
from .host import Host
from .judge import Judge
from .plan import RENAMED, plan
from .tools import Call


class Site(world.Site):
    successor = None  # takes its clients once it has gone

    def _code(self):
        self.release = self.world.deploys.current
        self.process.site, self.host = self, self.world.Host(self)
        self.shop = self.world.shop_of(self.release)
        return Code(self.shop.app._tools, self.shop.app._workflows, lambda: self.release.version)

    async def stop(self):
        """As an app does when it is told to."""
        self.host.stopping = True
        for id in self.world.jobs:
            self.world.judge.starting_over(id)
        await self.worker.drain()
        await asyncio.sleep(0.01)
        self.world.kill(self, orderly=True)
        self.world.clock.after(0.005, self.world.database.end_lease, self.worker.lease.epoch)


class Wire(wire.Wire):
    async def retry_mishaps(self, app, codes):
        await self._patiently("retry_mishaps", app, codes)


class Faults(faults.Faults):
    def for_write(self, site, write):
        self._world.deploys.writing(site, write)
        return super().for_write(site, write)


class World(world.World):
    family = "mishaps"
    make_plan, decide = staticmethod(plan), person.decide
    program, Site, Wire, Host, Call = program, Site, Wire, Host, Call
    Faults, Grounds, Judge, Deploys = Faults, Grounds, Judge, Deploys

    def _populate(self):
        self.deploys = self.Deploys(self)
        self.tries = Counter()  # by job and step
        self.slips_left = self.plan.slips
        self._deaths = 0
        self._shops = {}
        super()._populate()

    def shop_of(self, release):
        if release not in self._shops:
            self._shops[release] = self.program.Shop(self.plan, release)
        return self._shops[release]

    def declines(self, tool, args):
        return (tool.removesuffix(RENAMED), args["order"].split()[0]) in self.plan.declined

    def ask_for_result(self, id):
        self._operator.spawn(person.asked_for_result, id)

    def emit(self, record):
        """A worker that is stopped while it cannot reach the database is right to complain."""
        if not (self.stalls and record.getMessage().startswith("Stopping with outcomes")):
            super().emit(record)

    def serving(self):
        return [site for site in self._living() if not site.successor]

    @property
    def stalls(self):
        """How many faults have struck that can cost a worker its lease."""
        return sum(fault in MISHAPS + WRITE_FAULTS for fault, _ in self.faults.log)

    @property
    def losses(self):
        """At most so many runs in a row can have lost their worker."""
        return self._deaths + self.stalls

    def take_down(self, site, id):
        """The job's own code kills its worker."""
        if not (site.process.dead or self.clock.stopped):
            self.note(f"{site.process.name}: killed by {id}")
            self.judge.killing(site, id)
            self.kill(site)

    def kill(self, site, orderly=False):
        if site.process.dead or self.clock.stopped:
            return
        self._deaths += 1
        if not site.successor:
            return super().kill(site)
        self.note(f"{site.process.name}: {'stopped' if orderly else 'killed'} by a deploy")
        site.process.kill()
        self._restarting += 1
        self.clock.after(0.1 * LEASE, self._hand_on, site)

    def _hand_on(self, site):
        if not (serving := self.serving()):
            return self.clock.after(0.1 * LEASE, self._hand_on, site)
        self._restarting -= 1
        for job in site.jobs:
            serving[-1].serve(job)
