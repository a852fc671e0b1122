"""An engine's workflow as one block, which its activities or steps enter call by call.

A turn for a whole activity would let one that hangs shut out its siblings and its own retry. So
the block is claimed only while a call is being served, and it has no deadline: the engine ends it.
"""

import asyncio
import contextlib
import math
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, NoReturn, TypeVar, cast

from .._app.app import App
from .._app.calling import Ask, Script
from .._app.host import Host, Work
from .._app.scope import InWorkflow, scope, strand
from .._core.contract import LONGEST
from .._core.errors import Aborted, Conflict, Error, Held, Invalid, Refused, Stale, Unsafe
from .._core.identity import digest, shorten
from .._core.mishap import Mishap
from .._core.records import Json, Record
from .._core.workflow import Workflow
from .._runtime.finish import pause_in
from .._runtime.frame import Frame
from .._runtime.opening import Opening, begun
from .._runtime.ports import Call, Caller, Ending
from .._runtime.run import Run
from .._runtime.store import Draft
from .._runtime.tasks import within
from .._runtime.worker import Worker

T = TypeVar("T")

# A retry would only be given the same answer again.
FINAL = (Refused, Conflict, Stale, Unsafe, Aborted, Invalid)

OWNER = "engine"  # the slot that says which execution a block belongs to
LONGEST_ID = 400
RECHECK = 0.25


class Execution(NamedTuple):
    """One start of an engine's workflow."""

    id: str
    chain: str  # tells it from other starts under the same id
    round: int = 1  # counts the engine's retries of the whole workflow


def _require_latest(workflow: Workflow, execution: Execution) -> None:
    if workflow.steps[OWNER]["round"] > execution.round:
        message = f"The workflow {workflow.id} has been retried since, so this run has no say."
        raise Aborted(message, workflow_id=workflow.id)


async def _open(worker: Worker, execution: Execution) -> str:
    """Begins the execution's block if need be, and gives its id."""
    id = shorten(execution.id, LONGEST_ID)
    for candidate in (id, f"{id}~{execution.chain}"):
        if await _take(worker, execution, candidate):
            return candidate
    raise Conflict(f"The id {candidate} is taken by other work.", workflow_id=candidate)


async def _take(worker: Worker, execution: Execution, id: str) -> bool:
    stream = worker.workflows._stream(id)
    ours = {"chain": execution.chain, "round": execution.round}

    def decide(draft: Draft) -> bool:
        workflow = draft.state(stream)
        owner = workflow.steps.get(OWNER, {})
        if workflow.phase != "new" and owner.get("chain") != execution.chain:
            return False
        if owner.get("round", 0) < execution.round:
            opening, never = Opening(id, None, retry=True), draft.now.latest + LONGEST
            draft.add(stream, begun(worker.app, workflow, opening, run=None, deadline=never))
            if draft.state(stream).phase == "open":
                draft.add(stream, Record("step", "", {"slot": OWNER, "value": ours}))
        return True

    return await worker.store.change([stream], decide)


async def _enter(worker: Worker, execution: Execution, id: str) -> Run:
    try:
        turn = await worker.workflows.enter(Caller(), Opening(id, None))
    except Conflict as busy:
        raise _waiting(id) from busy
    try:
        _require_latest(turn.workflow, execution)
    except Aborted:
        await worker.workflows.leave(Caller(), turn, Ending("suspended"))
        raise
    return turn


def _waiting(id: str, effect_id: str | None = None) -> Held:
    reason = f"A call in the workflow {id} still waits for its turn or its outcome."
    return Held(reason, reason=reason, kind="dependency", effect_id=effect_id, workflow_id=id)


class _Frame(Frame):
    """Every attempt at one activity arrives at the same slots, and no other activity does."""

    def __init__(self, execution: Execution, step: str, workflow: Workflow) -> None:
        super().__init__("", digest(execution.chain), (workflow.policy,))
        self.path = digest(step)

    def identity(self, name: str) -> str:
        return f"{self.path}.{name}"

    def owns(self, slot: str) -> bool:
        return slot.startswith(self.identity(""))


class _Run(Run):
    """One attempt's run, which borrows the claim of one short turn after another."""

    keeps_failures = False  # the engine's retry is there to try a failed step again

    def __init__(self, execution: Execution, step: str) -> None:
        self.id = execution.id
        self._execution = execution
        self._step = step
        self._turn: Run | None = None
        self._users = 0
        self._begun = False
        self._door = asyncio.Lock()

    def expect(self, frame: Frame) -> None:
        super().expect(frame)
        if frame is self.root:
            keyless = {slot for slot, ask in self.workflow.asks.items() if ask.keyless}
            ours = {slot for slot in frame.expected if frame.owns(slot)}
            frame.expected = (ours & keyless) - frame.slots.used - self.workflow.excused

    def diverged(self, mishap: Mishap) -> Error:
        """What follows from it is the engine's to decide."""
        return Conflict(self.masked(mishap.reason), workflow_id=self.id)

    def require_open(self, workflow: Workflow, caller: Caller) -> None:
        """A block keeps what an earlier try staged, so a new version of that would go out too."""
        super().require_open(workflow, caller)
        if not isinstance(caller, Call) or caller.frame or caller.request.key is not None:
            return
        tool = caller.request.contract.tool
        for slot, (_, earlier, _) in workflow.staged.items():
            skipped = self.root.owns(slot) and slot not in self.root.slots.used
            if skipped and earlier.key is None and earlier.contract.tool == tool:
                raise Conflict(
                    f"An earlier try in {self.id} staged {tool}, and this one calls it in another "
                    "way. Nothing was sent. Record values that vary with @app.step.",
                    workflow_id=self.id,
                )

    async def remember(self, caller: Caller, slot: str, value: Json, **more: Json) -> None:
        """Two tries can be in one step at once. The later one starts over with the first value."""
        if self.workflow.steps.get(slot, value) != value:
            reason = f"Another try in the workflow {self.id} has recorded this step first."
            raise Held(reason, reason=reason, kind="dependency", workflow_id=self.id)
        await super().remember(caller, slot, value, **more)

    async def serve(self, worker: Worker, work: Work[T], caller: Caller) -> T:
        try:
            async with self._door:
                self._users += 1
                if self._turn is None:
                    await self._claim(worker)
            if caller.gone:
                raise _waiting(self.id)
            return await work(worker)
        finally:
            async with self._door:
                self._users -= 1
                if not self._users and (turn := self._turn):
                    self._turn = None
                    await self._release(worker, turn)

    async def _claim(self, worker: Worker) -> None:
        id = self.id if self._begun else await _open(worker, self._execution)
        turn = await _enter(worker, self._execution, id)
        if not self._begun:
            super().__init__(turn.store, turn.effects, turn.stream, turn.token)
            self.root, self._begun = _Frame(self._execution, self._step, turn.workflow), True
        self._turn, self.token = turn, turn.token
        self._keys, self.unseen = self._keys | turn._keys, turn.unseen
        self.expect(self.root)

    async def _release(self, worker: Worker, turn: Run) -> None:
        turn.root.slots.used |= self.caught.keys()  # a refusal that was seen is no bar to a commit
        turn.staged_live |= self.staged_live
        await worker.workflows.leave(Caller(), turn, Ending("suspended"))

    def is_waiting(self, worker: Worker, caller: Caller) -> bool:
        """Whether the caller waits for others or for proof, and not for its tool to return."""
        if self._turn is None:
            return True
        if caller.effect_id:
            effect = self.key(caller.effect_id).state[caller.effect_id]
            return not (effect.resolved or worker.dispatcher.awaits_reply(effect))
        return caller in self.waiting or bool(self.unseen)


class Attempt:
    """One try at an activity or a step. To the calls in it, it stands in for the app's host.

    `patience` gives the seconds for which a call may wait before it is held instead.
    """

    def __init__(
        self,
        app: App,
        execution: Execution,
        step: str,
        patience: Callable[[], float] = lambda: math.inf,
    ) -> None:
        self._app = app
        self._run = _Run(execution, step)
        self._patience = patience
        self._pause: Error | None = None

    @property
    def has_called(self) -> bool:
        return self._run._begun

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """Code that went on past a `Held` lacks an outcome, so it ends in that `Held`."""
        token = scope.set(InWorkflow(self._app, cast(Host, self), self._run, strand()))
        try:
            yield
        except Exception:
            if self._pause is None:
                raise
        finally:
            scope.reset(token)
        if self._pause:
            raise self._pause

    def __getattr__(self, name: str) -> Any:
        return getattr(self._app._host(), name)

    async def ask(self, work: Work[T], caller: Caller) -> T:
        with self._noting():
            return await self._app._host().ask(self._in_turn(work, caller), caller)

    def wait(self, work: Work[T], caller: Caller) -> T:
        with self._noting():
            return self._app._host().wait(self._in_turn(work, caller), caller)

    @contextlib.contextmanager
    def _noting(self) -> Iterator[None]:
        if self._pause:
            raise self._pause
        try:
            yield
        except Error as error:
            self._pause = self._pause or pause_in(error)
            raise

    def _in_turn(self, work: Work[T], caller: Caller) -> Work[T]:
        give_up = time.monotonic() + self._patience()

        async def served(worker: Worker) -> T:
            task = worker.tasks.spawn(self._run.serve(worker, work, caller))
            while not await within(RECHECK, task):
                if time.monotonic() > give_up and self._run.is_waiting(worker, caller):
                    caller.leave()
                    raise _waiting(self._run.id, caller.effect_id)
            return task.result()

        return served


def end(app: App, execution: Execution, failure: str | None) -> Script[str]:
    """Commits, or aborts for that failure, and tells how it ended. It can be repeated.

    A block is begun even if no tool was called, so that a straggler cannot begin one later.
    """

    async def work(worker: Worker) -> str:
        id = await _open(worker, execution)
        ending = Ending("returned") if failure is None else Ending("raised", error=Error(failure))
        try:
            await worker.workflows.leave(Caller(), await _enter(worker, execution, id), ending)
        except Aborted as aborted:
            if failure is None:
                raise
            return str(aborted)
        return f"The workflow {id} has committed."

    told: str = yield Ask(app._host(), work)
    return told


def stands(app: App, workflow_id: str | None, effect_id: str | None) -> Script[bool]:
    """Whether the ledger still lists a hold on that effect."""
    if not (workflow_id and effect_id):
        return False
    status = yield Ask(app._host(), lambda worker: worker.desk.status(app.name, workflow_id))
    return any(hold.effect_id == effect_id for hold in status.holds)


@contextlib.contextmanager
def barred(where: str) -> Iterator[None]:
    """Refuses calls that would otherwise go out as if they were in no workflow."""

    def refuse(_: object) -> NoReturn:
        raise Invalid(f"Nothing was sent: Onceward cannot be called {where}.")

    kind: Any = type("Barred", (InWorkflow,), {"app": property(refuse)})
    outer = scope.get()
    scope.set(kind(None, None, None, None))
    try:
        yield
    finally:
        scope.set(outer)  # an evicted workflow is closed in another context, where no token fits
