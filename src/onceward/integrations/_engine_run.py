"""One try at an activity: the calls that it replays, and those that it must make again."""

import asyncio
from collections.abc import Collection
from typing import NamedTuple, TypeVar

from .._app.host import Work
from .._core.errors import Held
from .._core.records.identity import digest
from .._core.records.types import Json, Record
from .._core.workflow.frame import Frame
from .._core.workflow.held import MishapHold, WorkflowHeld
from .._core.workflow.mishap import Mishap
from .._core.workflow.state import Workflow
from .._runtime.ports import Call, Caller
from .._runtime.worker import Worker
from .._runtime.workflow.run import Run
from ._engine_block import Execution, enter, find_block, open_block, step_out, waiting

T = TypeVar("T")

_MARK = "engine run "


class Rerun(NamedTuple):
    """A run of the engine's workflow, which may follow one that began other steps."""

    steps: Collection[str]  # those that it has begun
    id: str | None = (
        None  # given if `steps` can lack some, so that its own calls must be told apart
    )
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


class AttemptRun(Run):
    """One attempt's run, which borrows the claim of one short turn after another."""

    keeps_failures = False  # the engine's retry is there to try a failed step again

    def __init__(self, execution: Execution, step: str, rerun: Rerun | None) -> None:
        self.id = execution.id
        self._rerun = rerun
        self._earlier: set[str] = set()  # the slots that earlier runs of the workflow have filled
        self._hold: MishapHold | WorkflowHeld | None = None
        self._execution = execution
        self._step = step
        self._turn: Run | None = None
        self._users = 0
        self._begun = False
        self._door = asyncio.Lock()

    @property
    def replays(self) -> str:
        return digest(self._execution.chain, self._step)

    def expect(self, frame: Frame) -> None:
        """A try may skip a call whose key would stop a repeat, as it does after a checkpoint."""
        super().expect(frame)
        if frame is not self.root:
            return
        workflow, unguarded = self.workflow, set()
        for slot, ask in workflow.asks.items():
            parts = workflow.parts.path(ask.part)
            has_key = not ask.keyless or any(workflow.parts.all[part].id for part in parts)
            if not (has_key and self.effects.has_tool(self.effect(ask.effect_id).contract.tool)):
                unguarded |= {slot, *parts}
        frame.expected = self._inherited(frame.expected & unguarded) - workflow.excused

    def _inherited(self, slots: Collection[str]) -> set[str]:
        """Those not met yet of earlier tries, and of steps that this code has not begun."""
        steps = [*self._rerun.steps] if self._rerun and self._earlier else []
        begun = {digest(step) for step in steps}
        return {
            slot
            for slot in slots
            if self.root.owns(slot)
            or (begun and slot in self._earlier and slot.partition(".")[0] not in begun)
            if slot not in self.root.slots.used and slot not in self.asked
        }

    def require_open(self, workflow: Workflow, caller: Caller) -> None:
        """A block keeps what an earlier try staged, so a new version of that would go out too."""
        super().require_open(workflow, caller)
        if not isinstance(caller, Call) or caller.frame or caller.request.key is not None:
            return
        tool = caller.request.contract.tool
        for slot, (_, earlier, _) in workflow.staged.items():
            if earlier.key is not None or slot in workflow.let_go or not self._inherited([slot]):
                continue
            if (old := earlier.contract.tool) == tool or not self.effects.has_tool(old):
                reason = (
                    f"An earlier try in {self.id} staged {old}, and this one calls {tool} in "
                    "another way. Nothing was sent. Record values that vary with @app.step."
                )
                then = "both calls go out"
                raise self.diverged(Mishap("diverged", reason, then, (slot,)))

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
                raise waiting(self.id)
            return await work(worker)
        except (MishapHold, WorkflowHeld) as hold:
            self._hold = hold
            raise
        finally:
            async with self._door:
                self._users -= 1
                if not self._users and (turn := self._turn):
                    self._turn = None
                    await self._release(worker, turn)

    async def _claim(self, worker: Worker) -> None:
        id = self.id if self._begun else await open_block(worker, self._execution)
        turn = await enter(worker, self._execution, id)
        if is_first := not self._begun:
            super().__init__(turn.store, turn.effects, turn.stream, turn.token)
            self.root, self._begun = _Frame(self._execution, self._step, turn.workflow), True
        self._turn, self.token = turn, turn.token
        self._keys, self.unseen = self._keys | turn._keys, turn.unseen
        if is_first and self._rerun and self.token:
            self._earlier = await self._of_earlier_runs(self._rerun)
        self.expect(self.root)

    async def _of_earlier_runs(self, rerun: Rerun) -> set[str]:
        """Their slots in this leg. A mark in the block says where each run's calls begin."""
        start, end, slot = [0, 0], [None, None], f"{_MARK}{rerun.leg}/{rerun.id}"
        if rerun.id:
            if slot not in self.workflow.steps:
                counts = [len(self.workflow.asks), len(self.workflow.staged)]
                await self.record(None, Record("step", "", {"slot": slot, "value": counts}))
            start, end = _start_of_leg(self.workflow, rerun.leg) or start, self.workflow.steps[slot]
        workflow = self.workflow
        asks = [*workflow.asks][start[0] : end[0]]
        parts = (part for ask in asks for part in workflow.parts.path(workflow.asks[ask].part))
        own = (ask for ask in asks if not workflow.asks[ask].part)
        staged = [*workflow.staged.items()][start[1] : end[1]]
        return {*own, *parts, *(name for name, item in staged if not item.part)}

    async def _release(self, worker: Worker, turn: Run) -> None:
        turn.root.slots.used |= self.caught.keys()  # a refusal that was seen is no bar to a commit
        turn.staged_live |= self.staged_live
        hold, self._hold = self._hold or self._standing(turn), None
        await step_out(worker, turn, hold)

    def _standing(self, turn: Run) -> MishapHold | None:
        """A divergence stays listed through later turns, until what it names is asked for again."""
        mishap = turn.workflow.mishap
        if mishap and mishap.kind == "diverged":
            met = {*self.asked, *self.staged_live, *self.root.slots.used}
            if not met.issuperset(mishap.slots):
                return MishapHold(turn.workflow, mishap)
        return None

    async def has_fallen_short(self, worker: Worker) -> bool:
        """Whether an earlier try asked for an effect that this one has not got to."""
        if (block := await find_block(worker, self._execution)) is None:
            return False
        frame, asked = _Frame(self._execution, self._step, block), self.asked if self._begun else ()
        left = (slot for slot in block.kept() if slot not in asked and slot not in block.let_go)
        own = (slot for slot in left if not block.asks[slot].part)
        parts = (part for part in block.parts.all if not (self._begun and part in self.frames))
        return any(map(frame.owns, (*own, *(p for p in parts if not block.parts.dropped(p)))))

    def is_waiting(self, worker: Worker, caller: Caller) -> bool:
        """Whether the caller waits for others or for proof, and not for its tool to return."""
        if self._turn is None:
            return True
        if caller.effect_id:
            effect = self.key(caller.effect_id).state[caller.effect_id]
            return not (effect.resolved or worker.dispatcher.awaits_reply(effect))
        return caller in self.waiting or bool(self.unseen)
