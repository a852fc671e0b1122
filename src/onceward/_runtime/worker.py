"""Puts the parts together, and keeps sweeping for work that has come due."""

import asyncio
import logging
import math
from collections.abc import Callable

from .._core.records.identity import is_resource, is_workflow
from .._tasks import Tasks, within
from .admin.decisions import Decisions
from .admin.status_queries import StatusQueries
from .effect.dispatch import Dispatcher
from .effect.effects import Effects
from .lease import Lease
from .ports import FIRST_PATIENCE, Code, Ledger, ToolCode
from .quarantine import Watch
from .room import Room
from .store import Store
from .workflow.schedules import Schedules
from .workflow.workflows import Workflows

log = logging.getLogger("onceward")

SWEEP_PAUSE = 0.25
SWEEP_SIZE = 100
MOST_DRIVEN = 500  # effects that one worker takes on at a time
# Old workers can hold work for as long as a deploy takes. So a worker has such holds tried again
# after so many leases, and then whenever its age has doubled, until a deploy is surely over.
FIRST_RETRY_IN = 4
LONGEST_DEPLOY = 3600.0


class Worker:
    """`elapsed` counts seconds from any start, and must go on counting through a freeze."""

    def __init__(
        self, app: str, ledger: Ledger, code: Code, lease: float, elapsed: Callable[[], float]
    ) -> None:
        self.app = app
        self.tasks = Tasks()
        self.lease = Lease(ledger, lease, elapsed)
        self.store = Store(ledger, self.lease, self.tasks)
        self.watch = Watch(self.store, self.tasks)
        self.dispatcher = Dispatcher(app, self.store, code, self.tasks)
        self.effects = Effects(app, self.store, code, self.dispatcher, self.tasks)
        self.desk = StatusQueries(self.store, self.dispatcher)
        self.decisions = Decisions(self.store, self.dispatcher, self.desk)
        self.workflows = Workflows(
            self.store, self.effects, self.desk, code, self.tasks, self.dispatcher.suspects
        )
        self.schedules = Schedules(app, self.store, code.schedules)
        self._ledger = ledger
        self.code = code
        self._room = Room(code, self.hurry, self.workflows.resting)
        self._is_behind = False  # the last sweep left work that is due
        self._last_share = ""
        self._is_sweeping = False
        self._swept: set[str] = set()  # which no other worker is offered for a lease, until done
        self._revisited: set[str] = set()
        self._retried: set[str] = set()
        self._born, self._retry_at = elapsed(), FIRST_RETRY_IN * lease
        self._advertised: tuple[int, list[str]] | None = None

    async def start(self, sweep: bool = True) -> None:
        await self.lease.renew()
        self.tasks.spawn(self.lease.keep())
        if sweep and self.lease.footing:
            self.tasks.spawn(self.watch.begin())
        if sweep:
            await self.dispatcher.backlog.poll()  # so that its first call keeps to a Retry-After
            self.tasks.spawn(self._keep_sweeping())
            self.tasks.spawn(self.dispatcher.backlog.keep(lambda: self.dispatcher.stopping))

    def hurry(self) -> None:
        """Something has just come due."""
        self.store.wakeups.wake(self.app)

    async def _keep_sweeping(self) -> None:
        while not self.dispatcher.stopping:
            alarm = self.store.wakeups.alarm(self.app)
            self._is_sweeping = True
            try:
                if await self._sweep():
                    self.hurry()
            except Exception:
                log.exception("A sweep failed, and will be tried again.")
            self._is_sweeping = False
            await within(SWEEP_PAUSE, alarm)
            if self.code.workflows and self.lease.elapsed() - self._born > SWEEP_PAUSE:
                self.store.wakeups.listen()  # for signals, unless it is a short script

    async def _sweep(self) -> bool:
        """Whether more is due."""
        await self.lease.held()
        if self.lease.is_away():
            return False
        tools = dict(self.code.tools)
        if new := sorted({n for n, t in tools.items() if _ends_holds(t)} - self._revisited):
            # A hook that this code has gained may end holds that had no way to end.
            await self._ledger.revisit(self.app, [f"tool:{name}" for name in new])
            self._revisited.update(new)
        of_effects = ["loss", *(f"tool:{name}" for name in tools)]
        of_workflows = ["", *(f"workflow:{name}" for name in list(self.code.workflows))]
        if (offer := (self.lease.epoch, of_effects + of_workflows)) != self._advertised:
            await self._ledger.advertise(offer[0], self.app, offer[1])
            self._advertised = offer
            if new := sorted({*offer[1]} - self._retried - {"", "loss"}):
                await self._ledger.retry_mishaps(self.app, new)
                self._retried.update(new)
        age = self.lease.elapsed() - self._born
        if self._retry_at <= age and self.code.version():
            await self._ledger.retry_mishaps(self.app, sorted(self._retried))
            self._retry_at = 2 * age if age < LONGEST_DEPLOY else math.inf
        await self.schedules.start_due()
        codes, most = self._room.offer(SWEEP_SIZE)
        codes = self.workflows.newer.spared(codes)
        due = await self._shares(codes, most // 2) if self._is_behind else []
        if len(self.dispatcher.driven) - self.dispatcher.limiter.waiting < MOST_DRIVEN:
            codes = of_effects + codes
        due += await self._ledger.sweep(self.app, codes, self.lease.seconds, most - len(due))
        self._is_behind = len(due) >= most or (self._is_behind and self._room.is_full)
        for name, label in dict([*due, *self.workflows.dropped()]).items():
            if self.dispatcher.stopping:
                self._swept.add(name)
            elif is_resource(name):
                self.tasks.spawn(self.effects.resources.tend(self.store.named(name)))
            elif not is_workflow(name):
                self.dispatcher.drive(self.store.named(name), swept=True)
            else:
                self._swept.add(name)
                self._room.take(label, self._resume(name))
        return len(due) >= most

    async def _resume(self, name: str) -> None:
        try:
            await self.workflows.resume(name)
        finally:
            self._swept.discard(name)

    async def _hand_back(self) -> None:
        """What it has swept and not claimed would otherwise wait for a whole lease."""
        while self._is_sweeping:
            await asyncio.sleep(0.01)
        for name in sorted(self._swept):
            stream = self.store.named(name)
            is_settled = is_workflow(name) and (stream.state.owner or stream.state.finished)
            if not (is_settled or stream.fault):
                await self._ledger.postpone(name, self.lease.now().earliest, None)

    async def _shares(self, codes: list[str], most: int) -> list[tuple[str, str]]:
        """Half of a backlog's sweep goes to each tenant in turn, so that none is starved."""
        last, seconds = self._last_share, self.lease.seconds
        rows = await self._ledger.sweep_fairly(self.app, codes, last, seconds, most)
        self._last_share = rows[-1][1] if rows else ""
        return rows

    async def drain(self) -> None:
        """Starts nothing more, and gives calls in flight their timeout to end and be recorded."""
        self.dispatcher.stopping = True
        self.workflows.note_stop()
        await asyncio.sleep(0)
        contracts = [tool.contract for tool in list(self.code.tools.values())]
        timeouts = [c.timeout for c in (*contracts, *(c.undo for c in contracts)) if c]
        began = self.lease.elapsed()
        # Or else a key that only short scripts share would never be restated.
        while self.effects.shared.restating and self.lease.elapsed() - began < FIRST_PATIENCE:
            await asyncio.sleep(0.01)
        while (self.store.writing and self.lease.elapsed() - began < FIRST_PATIENCE) or (
            self.dispatcher.in_flight
            and self.lease.elapsed() - began < max(timeouts, default=0) + self.lease.seconds
        ):
            await asyncio.sleep(0.01)
        began = self.lease.elapsed()
        while self.dispatcher.limiter.has_news and self.lease.elapsed() - began < FIRST_PATIENCE:
            await asyncio.sleep(0.01)
        if self._swept or self._is_sweeping:
            await within(FIRST_PATIENCE, self.tasks.spawn(self._hand_back()))
        if self.dispatcher.in_flight:
            log.error("Stopping with outcomes that could not be recorded. They will be unknown.")


def _ends_holds(tool: ToolCode) -> bool:
    return any(c.lookup or c.complete for c in (tool.contract, tool.contract.undo) if c)
