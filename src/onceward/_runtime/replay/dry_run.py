"""One workflow, taken up as after a deploy by a worker of its own, on a scratch ledger.

So the rules that would hold it are the real ones. Its code is stopped wherever only a tool, a step
or time could take it further, and the run is judged once all of that code has come to a stop.
"""

import asyncio
import functools
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple, NoReturn, TypeVar, cast

from ..._core.backoff import Backoff
from ..._core.errors import Error, Held
from ..._core.records import on_workflow
from ..._core.records.types import Json
from ..._core.workflow.held import MishapHold, WorkflowHeld
from ..._core.workflow.outcome import Ending
from ..._core.workflow.replay import FINE, UNCHECKED, Finding, NotInReplay
from ..._core.workflow.state import Workflow
from ..._tasks import settle, within
from ..ports import Caller, Cancel, Ledger, WorkflowCode
from ..store import Untrusted
from ..stream import Draft, Stream
from ..worker import Worker
from ..workflow import divergence
from ..workflow.run import Run
from .scratch_ledger import ScratchLedger

T = TypeVar("T")

LEASE = 1e9
LOOKS = Backoff(0.05, 0.25)
SETTLED = 0.25  # for code that has repeated everything, and may never be seen to be idle
OVER = "This replay is over."


class _Function(NamedTuple):
    version: int
    needs_thread: bool
    secret: tuple[str, ...]
    start: Callable[..., Cancel]


class _Command(NamedTuple):
    caller: Caller
    strand: object


class DryRun:
    """`outer` has a read-only ledger and disarmed code."""

    _run: Run | None = None
    _returned = _over = False
    _refusal: Error | None = None  # kept, since the code may swallow it

    def __init__(self, outer: Worker, patience: float) -> None:
        self._patience, self._code = patience, outer.code
        self._ledger = ScratchLedger(outer.store)
        self._functions: dict[str, Any] = {}
        code, elapsed = outer.code._replace(workflows=self._functions), outer.lease.elapsed
        self.worker = Worker(outer.app, cast(Ledger, self._ledger), code, LEASE, elapsed)
        self.worker.dispatcher.stopping = True  # it moves no effect on
        self._commands: dict[asyncio.Task[Any] | None, _Command] = {}
        self._moves = 0
        self._stops: list[str | None] = []
        self._catching_up = 0
        self._stuck: asyncio.Future[None] = asyncio.Future()

    # For the run.

    async def stop_at(self, code: str | None) -> NoReturn:
        if not self._over:
            self._stops.append(code)
            await asyncio.Future()
        raise asyncio.CancelledError(OVER)

    async def is_stuck(self, seconds: float) -> bool:
        self._catching_up += 1
        try:
            return self._over or await within(seconds, self._stuck)
        finally:
            self._catching_up -= 1

    async def serve(self, work: Callable[[Worker], Awaitable[T]], caller: Caller, who: object) -> T:
        if self._over:
            raise asyncio.CancelledError(OVER)
        self._commands[task := asyncio.current_task()] = _Command(caller, who)
        self._moves += 1
        try:
            return await work(self.worker)
        except NotInReplay as refusal:
            self._refusal = refusal
            raise
        finally:
            del self._commands[task]
            self._moves += 1

    # For whoever wants the verdict.

    async def read(self, name: str) -> Stream[Workflow]:
        await self.worker.lease.renew()
        await self.worker.store.read([stream := self.worker.store.workflow(name)])
        return stream

    async def play(self, stream: Stream[Workflow], function: WorkflowCode) -> Finding:
        """Of an open workflow of that function."""
        start = functools.partial(self._start, function)
        terms = function.version, function.needs_thread, function.secret
        self._functions[stream.state.name or ""] = _Function(*terms, start)
        resumed = asyncio.create_task(self._resume(stream))
        try:
            return await self._watch(stream, resumed)
        finally:
            self._over = True
            resumed.cancel()
            await asyncio.wait([resumed])
            for task in filter(None, self._commands):
                task.cancel()

    def _start(
        self, function: WorkflowCode, run: Run, args: Json, live: Any, done: Callable[..., None]
    ) -> Cancel:
        def ended(ending: Ending) -> None:
            self._returned, self._moves = ending.how == "returned", self._moves + 1
            done(ending)

        self._run, run.dry = run, self
        self._keys = [*map(run.key, run.workflow.effect_ids)]  # which it lets go of at its end
        run.unseen.clear()  # it is judged as it will be once those have their outcomes
        return function.start(run, args, live, ended)

    async def _resume(self, stream: Stream[Workflow]) -> Finding:
        def free(draft: Draft) -> None:
            """From any claim and any wait. A hold for crashes must keep its count of them."""
            draft.add(stream, on_workflow.CLAIMED("", {"run": stream.state.run or "replay"}))
            mishap = stream.state.mishap
            draft.add(
                stream, on_workflow.SUSPENDED("", {"mishap": mishap.stored} if mishap else {})
            )

        try:
            await self.worker.store.change([stream], free)
            await self.worker.workflows.resume(stream.name)
        except Error as error:
            return self._finding(stream.state, error)
        return self._finding(stream.state, None)

    async def _watch(self, stream: Stream[Workflow], resumed: "asyncio.Task[Finding]") -> Finding:
        elapsed, seen = self.worker.lease.elapsed, -1
        began = since = moved = elapsed()
        # Code can go on for ever past all that is on record, which is no reason to wait for it.
        most = 1000 + 20 * (stream.state.done + len(stream.state.parts.all))
        while not await within(LOOKS.lasting(elapsed() - began), resumed):
            if seen != (seen := self._moves) or self._ledger.reading:
                moved = elapsed()
                since = moved if seen < most else since
            elif stream.state.phase != "open":
                return self._finding(stream.state, None)
            elif await self._has_stopped(elapsed() - moved) and not resumed.done():
                if any(self._stops) or not self._catching_up:
                    return self._finding(stream.state, None)
                settle(self._stuck, None)
                self._stuck, self._moves = asyncio.Future(), self._moves + 1
            is_late = elapsed() - since > self._patience and (seen == self._moves or seen >= most)
            if is_late and not resumed.done():
                return self._finding(stream.state, None, timed_out=True)
        return resumed.result()

    async def _has_stopped(self, stalled: float) -> bool:
        """Whether all of its code waits for the runtime, which has nothing more to give it."""
        run, moves = self._run, self._moves
        if run is None:
            return False
        if run.stop is None:  # its function has ended, and any branches have had their time
            return stalled > 2 * divergence.REORDERING and not self._catching_up
        if not self._commands or run.probe is None:
            return False
        waits, now = run.workflow.waits, self.worker.lease.now().latest
        slots = run.waiter.slots if run.waiter else ()
        if any(waits.all[slot].ended or waits.ready_at(slot) <= now for slot in slots):
            return False
        is_settled = False
        if not divergence.unreached(run):
            whole = run.recalled >= run.workflow.steps.keys()
            is_settled = stalled > (SETTLED if whole else divergence.REORDERING)
        elif any(waits.all[slot].left for slot in slots):
            return False  # an earlier run got past it, by a timeout of its own
        idle: asyncio.Future[bool] = asyncio.Future()
        waiting = [strand for caller, strand in self._commands.values() if not caller.gone]
        run.probe(waiting, functools.partial(settle, idle))
        has_stopped = await within(self._patience, idle) and (idle.result() or is_settled)
        return has_stopped and moves == self._moves and not self._ledger.reading

    def _finding(self, workflow: Workflow, error: Error | None, timed_out: bool = False) -> Finding:
        run, id = self._run, workflow.id
        errors = [self._refusal, error, *(run.unmet.values() if run else ())]
        for found in filter(None, errors):
            if isinstance(found, NotInReplay):
                return Finding(id, UNCHECKED, f"Its code makes a call outside {id}. {found}")
            if isinstance(found, Untrusted):
                return Finding(id, UNCHECKED, found.reason)
            if isinstance(found, MishapHold):
                return Finding(id, found.kind, found.reason, found.mishap.traceback)
            if isinstance(found, WorkflowHeld):
                return Finding(id, found.kind, found.reason)
        if error and not isinstance(error, Held):
            return Finding(id, "stalled", str(error))
        if run and workflow.phase != "open":
            return Finding(id, FINE)
        step = next(filter(None, self._stops), None)
        missing = run and divergence.unreached(run, in_branches=bool(step or timed_out))
        if run is None or timed_out:
            before = f", before it asked for {missing}" if missing else ""
            why = f"Its code got no further for {self._patience:g} seconds{before}."
            return Finding(id, UNCHECKED, why)
        if not missing:
            return Finding(id, FINE)
        if step or not (self._returned or (error is None and self._is_where_it_stood(run))):
            first = f"the {step}, which is not on record" if step else "something new"
            why = f"An earlier run of {id} asked for {missing}, and this run first needs {first}."
            return Finding(id, UNCHECKED, f"{why} A replay cannot tell what follows that.")
        reason = (
            f"An earlier run of {id} asked for {missing}, and this code comes to wait without "
            "having asked for that. It will be held when it goes on, unless it asks for that next."
        )
        return Finding(id, "diverged", reason)

    def _is_where_it_stood(self, run: Run) -> bool:
        """Whether its code waits for nothing but outcomes, timers and signals."""
        waits = len(run.waiter.slots) if run.waiter else 0
        return run.over or len(self._commands) <= len(self._stops) + waits
