"""Doors on one ledger, the servers behind them, the clients before them, and an operator."""

import asyncio

from .. import person as operator
from .. import world
from ..plan import SETTLES_IN
from . import agent, gateway, person
from .faults import Faults
from .host import Process, virtual
from .judge import Judge
from .plan import plan
from .server import Servers


class World(world.World):
    family = "repeats"
    make_plan, decide = staticmethod(plan), person.decide
    Process, Faults, Judge = Process, Faults, Judge
    doors = {"gateway": gateway.Site, "adapter": agent.Site}  # noqa: RUF012

    def _populate(self):
        self.servers = Servers(self)
        self.holds_seen = {}
        self.clients = [
            self.doors[self.plan.door].Client(self, script) for script in self.plan.jobs
        ]
        for _ in range(self.plan.workers):
            self.add_site()
        self._operator = world.Site(self, "operator", works=False)
        self._operator.spawn(operator.attend)
        for client in self.clients:  # in the one process that meets no fault
            self._operator.spawn(lambda _, client=client: client.work())
        self.clock.after(0, self._look)

    def add_site(self):
        self._sites.append(self.doors[self.plan.door](self, f"process {len(self._sites) + 1}"))
        return self._sites[-1]

    async def site_for(self, client):
        while not (sites := [site for site in self._sites if self._may_serve(site, client)]):
            await asyncio.sleep(0.05)
        stays = client.site in sites and (client.is_tied or not client.script.roams)
        return client.site if stays else self.random.choice(sites)

    def _may_serve(self, site, client):
        if site.is_open and client.is_tied and site is not client.site:
            return client.site.ended < site.started
        return site.is_open

    def restart(self, client):
        """A process that serves no other client ends with it, as on stdio."""
        if sum(other.site is client.site for other in self.clients) == 1:
            client.site.stop()

    def kill(self, site):
        if not site.process.dead:
            super().kill(site)
            site.ended = self.clock.now
            site.hang_up()

    async def has_happened(self, wish):
        """As its user finds it, once nothing more can land."""
        await asyncio.sleep(SETTLES_IN)
        return bool(self.judge.receipts(wish))

    def emit(self, record):
        """A worker that is stopped while it cannot reach the database is right to complain."""
        if not (self.faults.log and record.getMessage().startswith("Stopping with outcomes")):
            super().emit(record)

    def _unfinished(self):
        return [c.name for c in self.clients if not c.finished] + super()._unfinished()

    def play(self):
        with virtual(self.clock):
            super().play()
