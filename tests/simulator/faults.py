"""Decides where faults strike: the plan's own at its step, and a few more at random."""

from onceward._lab.chaos.provider import Fault

from .loop import START
from .plan import CALL_FAULTS, LEASE, MISHAPS, SHORT, SLOW_THREAD, WRITE_FAULTS
from .tools import SENDS

ODDS_FOR_A_CALL = 0.3
ODDS_FOR_A_MOMENT = 0.04
CALM_AFTER = 30.0  # so that the pause after the last fault ends before a schedule counts as stuck


class Faults:
    def __init__(self, world):
        self.struck = False  # whether the plan's own fault has
        self.log = []  # every fault that has struck, with its tool
        self._world, self._plan, self._random = world, world.plan, world.random
        self._left = world.plan.extra_faults
        self._outage = {}
        self._tools = {}  # by effect id
        # A thread that outlives both its timeout and a living worker's lease breaks the contract.
        slow_thread = self._plan.fault[0] == SLOW_THREAD
        self._mishaps = MISHAPS[:1] if slow_thread else MISHAPS + WRITE_FAULTS

    def _aimed(self, tool, moment):
        fault, when = self._plan.fault
        if self.struck or (tool, moment) != (self._plan.target, when):
            return None
        self.struck = True
        return fault

    def _extra(self, odds, choices):
        if not self._left or self._random.random() >= odds:
            return None
        if self._world.clock.now > START + CALM_AFTER:
            return None
        self._left -= 1
        return self._random.choice(choices)

    def _long(self):
        return self._random.uniform(0.5, 3.5) * LEASE

    def strike(self, site, tool, moment):
        """Carries out a fault of the process or the database, and gives back any other."""
        if self._world.clock.stopped:
            return None  # a process that is being unwound must get to its end
        fault = self._aimed(tool, moment) or self._extra(ODDS_FOR_A_MOMENT, self._mishaps)
        if fault in MISHAPS + WRITE_FAULTS:
            self.log.append((fault, tool))
            self._world.note(f"{site.process.name}: {fault} at {moment} of {tool}")
        if fault == "killed":
            self._world.kill(site)
        elif fault == "frozen":
            site.process.freeze(self._long())
        elif fault == "cut off":
            site.wire.cut(self._long())
        elif fault == "database crash":
            self._world.crash_database(self._long())
        else:
            return fault
        return None

    def for_call(self, site, tool, hook):
        now = site.process.time()
        fault = self.strike(site, tool, "call") if hook in SENDS else None
        if fault is None or fault in WRITE_FAULTS:
            fault = self._extra(ODDS_FOR_A_CALL, CALL_FAULTS)
        self.log += [(fault, tool)] if fault else []
        if fault == "outage":
            self._outage[tool] = now + self._random.uniform(0.5, 2) * SHORT
            return Fault.ERROR_AFTER
        if fault is None and now < self._outage.get(tool, 0):
            return self._random.choice([Fault.ERROR_BEFORE, Fault.RATE_LIMIT])
        return fault

    def for_write(self, site, write):
        """How much later than usual the write arrives, and its reply."""
        return self._delays(site, self._at_write(site, write))

    def _at_write(self, site, write):
        steps = [(None, "a write")]
        for kind, id, body in (record for part in write.parts for record in part.records):
            if kind == "intent":
                self._tools[id] = name = body["contract"]["tool"]
                self._tools[id + "u"] = f"undo-{name}"
            if id and ("until" in body or kind == "observed"):
                steps.append((self._tools[id], "intent" if "until" in body else "outcome"))
        aim = self._plan.target, self._plan.fault[1]
        return self.strike(site, *(aim if aim in steps else steps[-1]))

    def _delays(self, site, fault):
        if fault == "write delayed" or (site.process.dead and self._random.random() < 0.5):
            return self._long(), 0.0
        return 0.0, self._long() if fault == "commit reply lost" else 0.0
