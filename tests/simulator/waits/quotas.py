"""What docs/throttling.md promises, as the tools and their providers saw it."""

import contextlib
from collections import defaultdict
from typing import NamedTuple

from ..plan import TIMEOUT
from .plan import PER_WORKER

IN_FLIGHT = 0.05  # for a call whose attempt was being recorded
FOLLOWING = 0.25  # within which other workers learn of a Retry-After


class Seen(NamedTuple):
    at: float
    tenant: str | None
    site: object = None
    lease: int = 0


class Limits:
    def __init__(self, world, judge):
        self._world, self._plan, self._clock, self._judge = world, world.plan, world.clock, judge
        self._calls, self._arrivals = defaultdict(list), defaultdict(list)  # by tool
        self._pauses = defaultdict(list)  # each with its end

    def _check(self, tool, option, most, counted):
        if len(counted) > most:
            times = ", ".join(f"{self._clock.now - seen.at:.4f}" for seen in counted)
            self._judge.problems.append(f"over the limit: {option} of {tool}, {times} seconds ago")
        elif len(counted) == most:
            self._world.met.add(f"limit reached: {option}")

    def _counts(self, call, is_declared):
        """After its timeout, only a declared limit counts it, and only while its worker lives."""
        lives = not call.site.process.dead and self._world.database.lives(call.lease)
        return self._clock.now < call.at + TIMEOUT or (is_declared and lives)

    @contextlib.contextmanager
    def calling(self, site, tool, order):
        options, calls = self._plan.limits[tool], self._calls[tool]
        call = Seen(self._clock.now, self._plan.tenant_of(order), site, site.worker.lease.epoch)
        calls.append(call)
        running = [other for other in calls if self._counts(other, True)]
        if most := options.get("concurrency"):
            self._check(tool, "concurrency", most, running)
        elif tool != "look":
            here = [other for other in calls if other.site is site and self._counts(other, False)]
            self._check(tool, "the default", PER_WORKER, here)
        if most := options.get("tenant_concurrency"):
            own = [other for other in running if other.tenant == call.tenant]
            self._check(tool, "tenant_concurrency", most, own)
        self._check_quiet(tool, call)
        try:
            yield
        finally:
            calls.remove(call)

    def arrived(self, tool, order, took):
        """A request that was slow on its way is outside the promise."""
        now, tenant = self._clock.now, self._plan.tenant_of(order)
        rates = {name: rate for name, rate in self._plan.limits[tool].items() if "rate" in name}
        if any(took > period / 4 for _, period in rates.values()):
            return
        self._arrivals[tool].append(Seen(now, tenant))
        for option, (most, period) in rates.items():
            recent = [seen for seen in self._arrivals[tool] if seen.at > now - period]
            own = [seen for seen in recent if seen.tenant == tenant]
            self._check(tool, option, most, recent if option == "rate" else own)

    def told_to_wait(self, site, tool, order, seconds):
        told = Seen(self._clock.now, self._plan.tenant_of(order), site)
        self._pauses[tool].append((told, told.at + seconds))
        self._world.met.add("retry-after")

    def _check_quiet(self, tool, call):
        options = self._plan.limits[tool]
        is_for_each = all(name.startswith("tenant_") for name in options)
        for told, end in self._pauses[tool] if self._world.is_calm else ():
            begins = told.at + IN_FLIGHT + FOLLOWING * (told.site is not call.site)
            if begins < call.at < end and not (is_for_each and told.tenant != call.tenant):
                early = f"{end - call.at:.2f} of {end - told.at:.2f} seconds"
                self._judge.problems.append(f"Retry-After ignored: {tool} was {early} early")
