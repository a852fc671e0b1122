"""One try at an activity: the calls that it replays, and those that it must make again."""

import asyncio
from collections.abc import Awaitable, Callable, Collection
from typing import NamedTuple, TypeVar

from ..._core.errors import Held
from ..._core.records import on_workflow
from ..._core.records.identity import digest
from ..._core.records.types import Json
from ..._core.workflow.frame import Frame
from ..._core.workflow.held import MishapHold, WorkflowHeld
from ..._core.workflow.mishap import Mishap
from ..._core.workflow.state import Workflow
from ..ports import Call, Caller
from ..worker import Worker
from ..workflow.run import Run
from .block import Execution, enter, find_block, open_block, step_out, waiting

T = TypeVar("T")

_MARK = "engine run "


class Rerun(NamedTuple):
    """A run of the engine's workflow, which may follow one that began other steps."""

    steps: Collection[str]  # those that it has begun
    id: str | None = None  # given if `steps` can lack some, to tell its own calls apart
    leg: int = 0  # counts the times that the workflow has continued as new


def has_skipped(workflow: Workflow, rerun: Rerun) -> bool:
    """Whether an earlier run has asked for work in a step that this one has not begun."""
    if not (start := _start_of_leg(workflow, rerun.leg)):
        return False
    parts, let_go = workflow.parts, workflow.let_go
    asks = [*workflow.asks.items()][start[0] :]
    staged = [*workflow.staged.items()][start[1] :]
    left = [(slot, ask.part) for slot, ask in asks] + [(slot, item.part) for slot, item in staged]
    paths = ([slot, *parts.path(part)] for slot, part in left if not parts.dropped(part))
    begun = {digest(step) for step in rerun.steps}
    return any(path[-1].partition(".")[0] not in begun for path in paths if let_go.isdisjoint(path))


def _start_of_leg(workflow: Workflow, leg: int) -> list[int] | None:
    """How many calls were asked for, and staged, before it. None if it has had none."""
    marks = (at for name, at in workflow.steps.items() if name.startswith(f"{_MARK}{leg}/"))
    return min(marks, default=None) if leg else [0, 0]


class _Frame(Frame):
    """Every attempt at one activity arrives at the same slots, and no other activity does."""

    def __init__(self, execution: Execution, step: str, workflow: Workflow) -> None:
        super().__init__("", digest(execution.chain), (workflow.policy,))
        self.path = digest(step)

    def identity(self, name: str) -> str:
        return f"{self.path}.{name}"

    def owns(self, slot: str) -> bool:
        return slot.startswith(self.identity(""))


class _Retries:
    """Holds a try to what earlier tries, and earlier runs of the engine's workflow, asked for."""

    def __init__(self, rerun: Rerun | None) -> None:
        self._rerun = rerun
        self._earlier: set[str] = set()  # the slots that earlier runs of the workflow have filled

    async def read(self, run: Run) -> None:
        """Finds their slots in this leg. A mark in the block says where each run's calls begin."""
        if not ((rerun := self._rerun) and run.token):
            return
        start, end, slot = [0, 0], [None, None], f"{_MARK}{rerun.leg}/{rerun.id}"
        if rerun.id:
            if slot not in run.workflow.steps:
                counts = [len(run.workflow.asks), len(run.workflow.staged)]
                await run.record(None, on_workflow.STEP("", {"slot": slot, "value": counts}))
            start, end = _start_of_leg(run.workflow, rerun.leg) or start, run.workflow.steps[slot]
        workflow = run.workflow
        asks = [*workflow.asks][start[0] : end[0]]
        parts = (part for ask in asks for part in workflow.parts.path(workflow.asks[ask].part))
        own = (ask for ask in asks if not workflow.asks[ask].part)
        staged = [*workflow.staged.items()][start[1] : end[1]]
        self._earlier = {*own, *parts, *(name for name, item in staged if not item.part)}

    def narrow(self, run: Run, expected: set[str]) -> set[str]:
        """A try may skip a call whose key would stop a repeat, as it does after a checkpoint."""
        workflow, unguarded = run.workflow, set()
        for slot, ask in workflow.asks.items():
            parts = workflow.parts.path(ask.part)
            has_key = not ask.keyless or any(workflow.parts.all[part].id for part in parts)
            if not (has_key and run.effects.has_tool(run.effect(ask.effect_id).contract.tool)):
                unguarded |= {slot, *parts}
        return self._inherited(run, expected & unguarded) - workflow.excused

    def _inherited(self, run: Run, slots: Collection[str]) -> set[str]:
        """Those not met yet of earlier tries, and of steps that this code has not begun."""
        steps = [*self._rerun.steps] if self._rerun and self._earlier else []
        begun = {digest(step) for step in steps}
        return {
            slot
            for slot in slots
            if run.root.owns(slot)
            or (begun and slot in self._earlier and slot.partition(".")[0] not in begun)
            if slot not in run.root.slots.used and slot not in run.asked
        }

    def require_same_call(self, run: Run, workflow: Workflow, caller: Caller) -> None:
        """A block keeps what an earlier try staged, so a new version of that would go out too."""
        if not isinstance(caller, Call) or caller.frame or caller.request.key is not None:
            return
        tool = caller.request.contract.tool
        for slot, (_, earlier, _) in workflow.staged.items():
            if earlier.key is not None or slot in workflow.let_go:
                continue
            old = earlier.contract.tool
            if self._inherited(run, [slot]) and (old == tool or not run.effects.has_tool(old)):
                reason = (
                    f"An earlier try in {run.id} staged {old}, and this one calls {tool} in "
                    "another way. Nothing was sent. Record values that vary with @app.step."
                )
                raise run.diverged(Mishap("diverged", reason, "both calls go out", (slot,)))

    def require_same_step(self, run: Run, slot: str, value: Json) -> None:
        """Two tries can be in one step at once. The later one starts over with the first value."""
        if run.workflow.steps.get(slot, value) != value:
            reason = f"Another try in the workflow {run.id} has recorded this step first."
            raise Held(reason, reason=reason, kind="dependency", workflow_id=run.id)


class Activity:
    """One try. From its first call it has a run, which borrows one short turn after another."""

    def __init__(self, execution: Execution, step: str, rerun: Rerun | None) -> None:
        self.run: Run | None = None
        self.execution = execution
        self.step = step
        self._retries = _Retries(rerun)
        self._hold: MishapHold | WorkflowHeld | None = None
        self._turn: Run | None = None
        self._users = 0
        self._door = asyncio.Lock()

    @property
    def id(self) -> str:
        return self.run.id if self.run else self.execution.id

    async def serve(
        self, worker: Worker, work: Callable[[Worker], Awaitable[T]], caller: Caller
    ) -> T:
        """Does the work in a turn, which calls that overlap share."""
        try:
            async with self._door:
                self._users += 1
                if self._turn is None:
                    await self._claim(worker)
            if caller.gone:
                raise waiting(self.id)
            return await work(worker)
        except (MishapHold, WorkflowHeld) as hold:
            self._hold = hold
            raise
        finally:
            async with self._door:
                self._users -= 1
                if not self._users and self.run and (turn := self._turn):
                    self._turn = None
                    await self._release(worker, self.run, turn)

    async def _claim(self, worker: Worker) -> None:
        run = self.run
        id = run.id if run else await open_block(worker, self.execution)
        self._turn = turn = await enter(worker, self.execution, id)
        is_first = run is None
        if run is None:
            run = Run(turn.store, turn.effects, turn.stream, turn.token, self._retries)
            run.root = _Frame(self.execution, self.step, turn.workflow)
            self.run = run
        run.borrow(turn)
        if is_first:
            await self._retries.read(run)
        run.expect(run.root)

    async def _release(self, worker: Worker, run: Run, turn: Run) -> None:
        turn.root.slots.used |= run.caught.keys()  # a refusal that was seen is no bar to a commit
        turn.staged_live |= run.staged_live
        hold, self._hold = self._hold or _standing(run, turn.workflow), None
        await step_out(worker, turn, hold)

    async def has_fallen_short(self, worker: Worker) -> bool:
        """Whether an earlier try asked for an effect that this one has not got to."""
        if (block := await find_block(worker, self.execution)) is None:
            return False
        met = {*self.run.asked, *self.run.frames} if self.run else set()
        left = (slot for slot in block.kept() if slot not in block.let_go)
        own = (slot for slot in left if not block.asks[slot].part)
        parts = (part for part in block.parts.all if not block.parts.dropped(part))
        return any(map(_Frame(self.execution, self.step, block).owns, {*own, *parts} - met))

    def is_waiting(self, worker: Worker, caller: Caller) -> bool:
        """Whether the caller waits for others or for proof, and not for its tool to return."""
        if self._turn is None or self.run is None or caller.outwaits:
            return True
        if caller.effect_id:
            effect = self.run.key(caller.effect_id).state[caller.effect_id]
            return not (effect.resolved or worker.dispatcher.awaits_reply(effect))
        return caller in self.run.waiting or bool(self.run.unseen)


def _standing(run: Run, workflow: Workflow) -> MishapHold | None:
    """A divergence stays listed through later turns, until what it names is asked for again."""
    mishap = workflow.mishap
    if mishap and mishap.kind == "diverged":
        met = {*run.asked, *run.staged_live, *run.root.slots.used}
        if not met.issuperset(mishap.slots):
            return MishapHold(workflow, mishap)
    return None
