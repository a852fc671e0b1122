"""The grid's faults, aimed also at the new records, at permits, and at no moment in particular."""

import asyncio
from functools import partialmethod

from onceward import Unavailable
from onceward._lab.chaos.provider import Fault

from .. import faults
from ..mishaps import world as mishaps
from .plan import MOMENTS


class Faults(faults.Faults):
    def __init__(self, world):
        super().__init__(world)
        self._strikes, self._busy = self._plan.strikes, self._plan.busy
        for _ in range(self._strikes if self._plan.fault[1] == "any time" else 0):
            world.clock.after(6 * self._random.random(), self._strike_all)

    def _aimed(self, tool, moment):
        if moment not in MOMENTS:
            return super()._aimed(tool, moment)
        self.struck = True
        return self._plan.fault[0]

    def _strike_all(self):
        for site in self._world.serving():
            self.strike(site, "", "any time")

    def at(self, site, moments):
        """As `strike`, if the plan aims at one of these."""
        if self._plan.fault[1] in moments and self._strikes and self._random.random() < 0.4:
            self._strikes -= 1
            return self.strike(site, "", self._plan.fault[1])
        return None

    def _at_write(self, site, write):
        kinds = {record.kind for part in write.parts for record in part.records}
        return super()._at_write(site, write) or self.at(site, kinds.intersection(MOMENTS))

    def for_call(self, site, tool, hook):
        fault = super().for_call(site, tool, hook)
        if not fault and hook == "send" and self._busy and self._random.random() < 0.2:
            self._busy -= 1
            return Fault.RATE_LIMIT
        return Fault.RATE_LIMIT if fault == "401" else fault


class Wire(mishaps.Wire):
    backlog = partialmethod(mishaps.Wire._patiently, "backlog")
    cool = partialmethod(mishaps.Wire._patiently, "cool")

    async def permit(self, request):
        """If its connection breaks, the statement may have been carried out."""
        site = self._process.site
        fault = site.faults.at(site, ["permit"])
        answer = await super().permit(request)
        if fault in ("write delayed", "commit reply lost"):
            await asyncio.sleep(2 * site.world.random.random())
        if fault == "commit reply lost":
            site.world.met.add("permit: reply lost")
            raise Unavailable("The connection broke.")
        return answer


class Channel:
    """Notices between workers, which are lost while either end is cut off."""

    def __init__(self, site):
        self._site, self._world = site, site.world

    async def notify(self, topics):
        await asyncio.sleep(self._world.latency())
        for site, hear in self._world.listeners.items():
            for topic in topics if not (site.wire.failure or self._site.wire.failure) else ():
                site.process.call_later(self._world.latency(), hear, topic)

    async def listen(self, hear):
        self._world.listeners[self._site] = hear
