"""The course of one trial: plays the scenario, replaces a dead worker, and skips idle time."""

import asyncio
import copy
import functools
import inspect
import threading
import time
from collections.abc import Awaitable, Callable
from contextvars import copy_context
from typing import Any, NamedTuple

from .._app.app import App
from .._app.execute.executors import Job, Origin
from .._app.execute.mailbox import Mailbox
from .._core.errors import Error, Held
from .._core.messaging.message import Said
from .._core.records.identity import is_workflow
from .._core.safety.holds import Hold
from .._runtime.admin.status_queries import Status
from .._runtime.worker import Worker
from . import _asks
from ._database import Database, Survey
from ._faults import Plot
from ._horizon import periods
from ._host import POLL, TrialHost
from ._pace import Pace
from ._waits import OpenWaits


class Setting(NamedTuple):
    """What all the trials of one run share."""

    app: App
    scenario: Callable[[], object]
    approver: Callable[[Hold], object] | None
    signaller: Callable[[str, str], object] | None
    replier: Callable[[str, Any], object] | None
    database: Database
    home: Mailbox  # the loop for the user's async code
    timeout: float
    cancelled: threading.Event


class Rest(NamedTuple):
    status: Status | None
    holds: tuple[Hold, ...]


class Course:
    def __init__(self, setting: Setting, plot: Plot) -> None:
        self.error: BaseException | None = None  # what the scenario last raised
        self._setting = setting
        self._plot = plot
        self._context = copy_context()
        self._played = False
        self._pace = Pace(plot)
        self._timers_ahead = False
        self._cut_short = False  # the scenario's last play did not get to its end
        self._may_lend = False  # no play has brought its unstored arguments since then
        self._shown: set[object] = set()  # to the approver, the signaller or the replier
        self._replies: dict[str, object] = {}  # what the replier has returned, by the ask's id
        self._hook_error: BaseException | None = None
        setting.database.clear()
        self._hosts = [TrialHost(setting.app, setting.database, plot, setting.home, None)]

    @property
    def host(self) -> TrialHost:
        return self._hosts[-1]

    def close(self) -> None:
        for host in reversed(self._hosts):
            host.unwind()

    def settle(self) -> Rest:
        """Goes on until nothing more happens without a person."""
        app, _, _, _, _, database, home, timeout, _ = self._setting
        give_up = time.monotonic() + timeout
        while True:
            self._plot.horizon.restart()
            self._may_lend = True
            try:
                return self.host.conduct(lambda worker: self._conduct(worker, give_up))
            except Error:
                if not self.host.dead:
                    raise
            self.host.await_calls()
            self._shown.clear()  # the crash may have cut an answer short
            self._cut_short, self._plot.lacked_caller = True, False
            self._hosts.append(TrialHost(app, database, self._plot, home, self.host))

    async def _conduct(self, worker: Worker, give_up: float) -> Rest:
        host, database = self.host, self._setting.database
        if not self._played:
            database.begin_scenario()
            self._play()
        while not await self._has_come_to_rest(worker):
            if time.monotonic() > give_up or self._setting.cancelled.is_set():
                raise AssertionError(self._unrest())
            await asyncio.sleep(POLL)
        subject, name = database.survey(worker.lease.epoch).subject, host.app.name
        status = await worker.desk.status(name, subject.id or "") if subject else None
        return Rest(status, tuple(await worker.desk.holds(name)))

    async def _has_come_to_rest(self, worker: Worker) -> bool:
        host, database, request = self.host, self._setting.database, None
        if not await host.is_quiet():
            return False
        if await self._is_replying():
            return False
        survey = database.survey(worker.lease.epoch)
        waits = OpenWaits(worker.store, survey)
        has_read = await waits.read()
        if self._setting.approver:
            holds = (h for h in await worker.desk.holds(host.app.name) if h.kind == "approval")
            request = next((h for h in holds if (h.effect_id, h.reason) not in self._shown), None)
        if has_read or self._setting.approver:
            if not await host.is_quiet():
                return False
            records, survey = survey.records, database.survey(worker.lease.epoch)
            if survey.records != records:
                return False
        if self._hook_error:
            raise self._hook_error
        return self._is_at_rest(worker, survey, waits, request)

    async def _is_replying(self) -> bool:
        """Asks the replier about the oldest ask, or records what it has said."""
        replier, bus = self._setting.replier, self.host.bus
        if not replier or self._hook_error or not (ask := await _asks.unanswered(bus)):
            return False
        if ask.id in self._replies:
            said = Said(self._setting.app._replies.store(self._replies[ask.id]))
            await _asks.answer(bus, ask.id, said)
        elif ask.id not in self._shown:
            self._shown.add(ask.id)
            asked = ask.letter.destination, copy.deepcopy(ask.letter.payload)
            keep = functools.partial(self._replies.__setitem__, ask.id)
            self._start(lambda: replier(*asked), self._hook_failed, keep)
        return True

    def _is_at_rest(
        self, worker: Worker, survey: Survey, waits: OpenWaits, request: Hold | None
    ) -> bool:
        """If not, it does what is needed to get on. It blocks the loop, so nothing slips in."""
        if any(e.due_at and e.due_at <= survey.now for e in survey.entries):
            worker.hurry()
            return False
        if request and (approver := self._setting.approver):
            # Before any time is skipped, in which a reservation could lapse.
            self._shown.add((request.effect_id, request.reason))
            self._start(lambda: approver(request), self._hook_failed)
            return False
        if self._needs_caller(survey):
            self._play()
            return False

        dormant = (e for e in survey.entries if e.is_waiting and e.stream not in waits.asking)
        timers = [*waits.timers, *(e.due_at for e in dormant if e.due_at)]
        self._timers_ahead = bool(timers)
        step = self._pace.step(survey, self._is_busy(survey), timers, self._turns(worker, survey))
        if step == 0:
            return False
        receive = next((one for one in waits.receives if one not in self._shown), None)
        if receive and (signaller := self._setting.signaller):
            self._shown.add(receive)
            self._start(lambda: signaller(receive.workflow_id, receive.name), self._hook_failed)
            return False
        if step is not None:
            self._setting.database.skip(step, worker.lease.epoch)
            worker.hurry()
        return step is None

    def _is_busy(self, survey: Survey) -> bool:
        """A caller waits on for a workflow that waits, and `app.result` also through a hold."""
        horizon = self._plot.horizon
        is_late = horizon.is_behind(horizon.waited(survey.now))
        functions = (entry for entry in survey.entries if entry.is_function)
        idle = {e.id for e in functions if e.is_waiting or (e.blocked and is_late)}
        return self.host.is_busy(idle) or any(entry.owner for entry in survey.entries)

    def _turns(self, worker: Worker, survey: Survey) -> list[float] | None:
        """None unless a call waits for its turn."""
        if not (worker.dispatcher.limiter.waiting or any(e.is_queued for e in survey.entries)):
            return None
        codes = (one for tool in worker.code.tools.values() for one in (tool, tool.undo_code))
        return self._setting.database.turns({p for c in codes if c for p in periods(c.contract)})

    def _needs_caller(self, survey: Survey) -> bool:
        """No worker can go on with a block, or supply an argument that was not stored."""
        subject = survey.subject
        if not (self._cut_short and subject and subject.state == "open") or subject.owner:
            return False
        if is_workflow(subject.stream) and not subject.is_open_block:
            return False
        lend = self._may_lend and self._plot.lacked_caller
        return lend or (subject.is_open_block and not subject.blocked)

    def _play(self) -> None:
        def failed(error: BaseException) -> None:
            self.error, self._cut_short = error, isinstance(error, Held)

        self._played = self._plot.armed = True
        self._cut_short = self._may_lend = False
        self.error = None
        self._start(self._setting.scenario, failed)

    def _hook_failed(self, error: BaseException) -> None:
        self._hook_error = error

    def _start(
        self,
        action: Callable[[], object],
        failed: Callable[[BaseException], None],
        returned: Callable[[object], None] = lambda _: None,
    ) -> None:
        """Runs a plain or async function of the test's as the living worker's code."""
        host, origin = self.host, Origin(None, self._context)

        def begin() -> None:
            value = action()
            if inspect.isawaitable(value):
                host.places.start(Job(lambda: awaited(value), ended, repeatable=True), True, origin)
            else:
                returned(value)

        async def awaited(value: Awaitable[object]) -> None:
            returned(await value)

        def ended(_: Any, error: BaseException | None) -> None:
            if error and not host.dead:
                failed(error)

        host.places.start(Job(begin, ended, repeatable=True), False, origin)

    def _unrest(self) -> str:
        places, steps = self.host.places, self._plot.steps
        if places.calling:
            why = "A tool or one of its hooks is still running"
        elif self._timers_ahead:
            why = "A workflow still has a timer, as in a loop that sleeps and never ends"
        elif places.running:
            why = "The scenario or a workflow function is still running"
        else:
            why = "The worker still has work that is due"
        last = f"after {len(steps)} steps, the last being {steps[-1]}" if steps else "with no step"
        crashed = " A lock that the crashed code held stays held." if self._hosts[1:] else ""
        return (
            f"The trial did not come to rest within {self._setting.timeout:g} seconds. {why}, "
            f"{last}.{crashed} Only app.sleep is skipped: if it is only slow, pass "
            "a larger timeout=."
        )
