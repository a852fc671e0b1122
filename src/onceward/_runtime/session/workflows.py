"""What a program can ask of the runtime: outside any workflow, and inside one."""

import asyncio
import math
from collections.abc import Awaitable, Iterable
from typing import Any, NoReturn, TypeVar, Unpack

from ..._core.effect.key import Key
from ..._core.isolation.profiles import Policy
from ..._core.messaging.message import Letter
from ..._core.records import on_workflow
from ..._core.records.types import Json
from ..._core.safety.secrets import Secrets
from ..._core.workflow.failures import Nature
from ..._core.workflow.frame import Frame
from ..._core.workflow.opening import Opening
from ..._core.workflow.outcome import Answer, Ending
from ..._core.workflow.state import Workflow
from ..._core.workflow.waits import Wait
from ..admin.status_queries import Status
from ..ports import Call, Caller, Extension, Probe
from ..worker import Worker
from ..workflow import (
    asking,
    dependencies,
    divergence,
    mishaps,
    ordering,
    outcomes,
    parts,
    replies,
    staging,
    waits,
)
from ..workflow.parts import EnteredPart
from ..workflow.run import Dry, Run, StepError
from ..workflow.waits import Wanted
from ..workspace import hooks
from .commands import Command, Commands, Host, Work, command

T = TypeVar("T")


class Session(Commands):
    """Outside any workflow, where a call shares its effect for good."""

    @property
    def id(self) -> str | None:
        """That of the workflow which it is in."""
        return None

    def _around(self) -> Run | None:
        return None

    def leave(self, caller: Caller) -> None:
        """Says that the caller has missed its answer, so that the same request joins it again."""
        self._host.post(caller.leave)

    @command
    async def started(self, worker: Worker) -> None:
        """Returns once the worker has."""

    def call(self, call: Call) -> Command[Answer]:
        """Has an effect happen once, and gives its result. It can share a write with the last."""

        def work(worker: Worker) -> Awaitable[Answer]:
            if (run := self._around()) is None:
                return worker.effects.call(call)
            call.answer_early = None if run.is_block else self._host.answer
            return asking.ask(run, call)

        return Command(self._host, work, call)

    @command
    def heard(self, worker: Worker, caller: Caller, effect_id: str, member: str) -> Awaitable[None]:
        """Says that the caller of a distant call with no key has had its answer."""
        return worker.effects.heard(effect_id, member)

    @command
    def read(self, worker: Worker, call: Call, slot: str = "") -> Awaitable[Answer]:
        """Calls a read-only tool. In a workflow, `slot` is that of the step which it is in."""
        run = self._around()
        return ordering.read(run, call, slot) if run else worker.effects.read(call)

    @command
    async def reject_result(
        self, worker: Worker, caller: Caller, effect_id: str, result: Json, why: str
    ) -> None:
        """Asks a person for the result again. A workflow is held until it has that."""
        await worker.effects.reject_result(effect_id, result, why)
        if run := self._around():
            raise run.lacks_result(caller.frame or run.root, effect_id, why)

    @command
    def set_idle(
        self, worker: Worker, caller: Caller, attempt: Extension, idle: bool
    ) -> Awaitable[bool]:
        return attempt.set_idle(idle)

    @command
    def locate(self, worker: Worker, caller: Caller, opening: Opening) -> Awaitable[Opening]:
        """The opening under the id that earlier code may have begun the same work with."""
        return worker.workflows.locate(opening, self._around())

    @command
    def run(self, worker: Worker, caller: Caller, opening: Opening, live: Any) -> Awaitable[Answer]:
        """Runs a workflow function to its outcome."""
        return worker.workflows.call(caller, opening, live)

    @command
    async def start(self, worker: Worker, caller: Caller, opening: Opening) -> None:
        """Leaves a workflow function for any worker to run."""
        await worker.workflows.start(caller, opening)
        worker.hurry()

    @command
    async def begin(self, worker: Worker, caller: Caller, opening: Opening) -> "WorkflowSession":
        """Claims a block for one turn, which lasts until `end`."""
        return WorkflowSession(self._host, await worker.workflows.enter(caller, opening))

    @command
    def end_within(
        self, worker: Worker, caller: Caller, id: str, seconds: float
    ) -> Awaitable[Json]:
        """Waits for a workflow's outcome."""
        return outcomes.within(worker.store, worker.desk, worker.app, caller, id, seconds)

    @command
    def vet_message(self, worker: Worker, letter: Letter) -> Awaitable[str]:
        """Gives its id, unless its key was sent as another message."""
        return replies.require_same(worker.store, letter)

    @command
    def reply(self, worker: Worker, caller: Caller, id: str, seconds: float) -> Awaitable[Json]:
        """Waits in memory for the reply to an ask."""
        if run := self._around():
            run.receive(caller)
        return replies.within(worker.store, caller, id, seconds)

    @command
    def status(self, worker: Worker, id: str) -> Awaitable[Status]:
        return worker.desk.status(worker.app, id)

    @command
    async def workflow(self, worker: Worker, id: str) -> Workflow | None:
        stream = await worker.desk.workflow(worker.app, id)
        return stream.state if stream else None

    @command
    async def key_of(self, worker: Worker, effect_id: str) -> Key:
        await worker.store.refresh([stream := worker.store.key(effect_id)])
        return stream.state


class WorkflowSession(Session):
    """One run of a workflow function, or one turn of a block."""

    keeps_failures = True  # a re-run meets the exception of a step again

    def __init__(self, host: Host, run: Run | None) -> None:
        super().__init__(host)
        self._own = run
        self._queue, self._queued = asyncio.Lock(), 0
        self.branches: dict[str, tuple[Any, ...]] = {}  # of a re-run: the first call in each
        self.jobs: set[object] = set()  # its threads, jobs and timeouts, which are not durable

    def _around(self) -> Run | None:
        return self._own

    def _in_order(self, work: Work[T]) -> Work[T]:
        """Commands wait for an outcome that the function is ahead of, and keep their order."""

        async def queued(worker: Worker) -> T:
            self._queued += 1
            try:
                async with self._queue:
                    if ahead := self._run.ahead:
                        await ahead.wait()
            finally:
                self._queued -= 1
            return await work(worker)

        return lambda worker: queued(worker) if self._queued or self.is_ahead else work(worker)

    @command
    async def catch_up(self, worker: Worker) -> None:
        """Returns once the ledger has all that the function was given."""

    @property
    def _run(self) -> Run:
        if (run := self._around()) is None:
            raise LookupError("An activity has no run before its first call.")
        return run

    # What any thread may look at, or note.

    @property
    def id(self) -> str:
        return self._run.id

    @property
    def tenant(self) -> str | None:
        return run.tenant if (run := self._around()) else None

    @property
    def is_block(self) -> bool:
        return self._run.is_block

    @property
    def is_function(self) -> bool:
        return self._own is not None and not self._own.is_block

    def is_let_go(self, slot: str) -> bool:
        return slot in self._run.stream.state.let_go

    def version(self, frame: Frame | None) -> int:
        """That under which the innermost function around the frame began."""
        if (run := self._around()) is None:
            return 1
        workflow = run.stream.state
        return workflow.parts.version_in(frame.part if frame else "") or workflow.version

    @property
    def is_rerun(self) -> bool:
        return bool((run := self._around()) and run.is_rerun)

    @property
    def is_ahead(self) -> bool:
        return bool(self._own and self._own.ahead)

    @property
    def dry(self) -> Dry | None:
        """Set if this run only tries the code out, so that no step, read or check may be run."""
        return self._own.dry if self._own else None

    @property
    def is_over(self) -> bool:
        return bool((run := self._around()) and run.over)

    @property
    def replays(self) -> str | None:
        """Names the code that is run again from its top after a failure. A block has none."""
        return None if self.is_block else self.id

    @property
    def secrets(self) -> Secrets:
        """All that nothing recorded for this workflow may show."""
        return self._run.secrets | self._run.omitted

    def omit(self, values: Secrets) -> None:
        """Notes what a step that has failed was given, and never stores."""
        self._run.omitted |= values

    def is_mishap(self, error: BaseException) -> bool:
        return mishaps.is_mishap(self._run, error)

    def note_step_error(
        self, error: BaseException, slot: str, nature: Nature, strand: object, replayed: bool
    ) -> None:
        since = len(self._run.aftermath)
        self._run.step_errors.append(StepError(error, slot, nature, strand, since, replayed))

    def note_needed_result(self, frame: Frame | None, effect_id: str, why: str) -> None:
        """Holds the workflow, whatever its code does next, until a person supplies the result."""
        self._host.post(self._run.lacks_result, frame or self._run.root, effect_id, why)

    def note_dropped_call(self, frame: Frame | None, what: str) -> None:
        """The same for a call that was never awaited."""
        if run := self._around():
            self._host.post(mishaps.note_dropped_call, run, frame or run.root, what)

    def adopt(self, policy: Policy, secrets: Secrets, probe: Probe) -> None:
        """Takes on what the function declares. For the runtime's loop, before that is run."""
        self._run.root.policies, self._run.probe = (policy,), probe
        self._run.learn(secrets)

    # Effects that wait for the commit.

    @command
    def stage(self, worker: Worker, call: Call) -> Awaitable[None]:
        return staging.stage(self._run, call)

    @command
    async def stage_message(self, worker: Worker, call: Call, letter: Letter) -> str:
        """Gives its id. A key that was sent with another payload is refused."""
        id = await replies.require_same(worker.store, letter)
        await staging.stage(self._run, call)
        return id

    @command
    async def has_staged(self, worker: Worker, key: str | None) -> bool:
        return any(item.request.key == key for item in self._run.workflow.staged.values())

    @command
    def quote(self, worker: Worker, call: Call) -> Awaitable[Answer]:
        """Asks what a call that is about to be staged would do."""
        return staging.quote(self._run, call)

    @command
    def requote(self, worker: Worker, call: Call) -> Awaitable[Answer]:
        """The same for a check, of a call that is staged already."""
        return worker.effects.read(call, "quote")

    @command
    async def unreleased(self, worker: Worker, caller: Caller) -> staging.Whole | None:
        """What the checks of the caller's part are to see; None if it has passed them."""
        items = await staging.unreleased(self._run, caller)
        if self.dry and items is not None:
            await self.dry.stop_at("verdict of a check")
        return items

    # Steps.

    @command
    async def recall(
        self, worker: Worker, caller: Caller, identity: str, formers: Iterable[str]
    ) -> tuple[str, Answer | None, Json]:
        """A step's slot, and its value or its failure if an earlier run recorded one."""
        run = self._run
        slot, answer, failure = await run.recall(caller, identity, formers)
        if run.stream.state.workspaces:
            frame, known = caller.frame or run.root, answer is not None
            with run.needing(frame, slot):
                await hooks.each(
                    run, lambda use: use.before_step(frame, caller.strand, slot, known)
                )
        return slot, answer, failure

    @command
    async def remember(
        self,
        worker: Worker,
        /,
        caller: Caller,
        slot: str,
        value: Json,
        name: str,
        **more: Unpack[on_workflow.Failure],
    ) -> None:
        """`name` starts with the kind of what is recorded. The files come before the record."""
        run, (kind, _, own) = self._run, name.partition(":")
        if run.stream.state.workspaces:
            frame, label = run.receive(caller), own if kind == "step" else ""
            with run.needing(frame, slot):
                await hooks.each(run, lambda use: use.after_step(frame, caller.strand, slot, label))
        await run.remember(caller, slot, value, own, **more)

    @command
    async def reject_step(
        self, worker: Worker, caller: Caller, slot: str, name: str, why: str
    ) -> NoReturn:
        """Holds a re-run that cannot be given what an earlier run got from the step."""
        run = self._run
        with run.needing(run.receive(caller), slot):
            raise divergence.of_step(run, slot, name, why)

    @command
    async def stop_at(self, worker: Worker, caller: Caller, code: str) -> None:
        """A dry run goes no further than a step or a read that is not on record."""
        if self.dry:
            await self.dry.stop_at(code)

    @command
    async def hide(self, worker: Worker, caller: Caller, found: Secrets) -> None:
        """Tells of the secrets in a call that a re-run may answer from its records."""
        self._run.hide(found)

    def back_off(self, seconds: float) -> Command[None]:
        """Between two tries at a step. Nothing is recorded, and a worker that stops ends it."""
        caller = Caller()
        caller.patience = math.inf
        return Command(self._host, lambda _: asyncio.sleep(seconds), caller)

    # Waits.

    @command
    def wait(self, worker: Worker, caller: Caller, wanted: Wanted) -> Awaitable[Wait]:
        """A sleep, a receive or the wait for a reply, as it has ended."""
        return waits.wait(self._run, caller, wanted)

    @command
    async def reject_signal(
        self, worker: Worker, caller: Caller, slot: str, name: str, why: str
    ) -> NoReturn:
        """Holds a run whose code cannot read a payload."""
        run = self._run
        with run.needing(run.receive(caller), slot):
            raise divergence.of_signal(run, slot, name, why)

    @command
    def end_of(self, worker: Worker, caller: Caller, id: str) -> Awaitable[Json]:
        """Waits for the outcome of another workflow."""
        return outcomes.for_run(self._run, caller, id)

    # Parts: nested workflows, and the branches of a speculation.

    @command
    def nest(
        self,
        worker: Worker,
        caller: Caller,
        identity: str,
        formers: Iterable[str],
        opening: Opening,
        policy: Policy,
    ) -> Awaitable[EnteredPart | Answer]:
        return parts.nest(self._run, caller, identity, formers, opening, policy)

    @command
    def branch(
        self, worker: Worker, caller: Caller, identity: str, formers: Iterable[str], count: int
    ) -> Awaitable[EnteredPart]:
        return parts.branch(self._run, caller, identity, formers, count)

    @command
    def complete(
        self, worker: Worker, caller: Caller, entry: EnteredPart, answer: Answer
    ) -> Awaitable[None]:
        return parts.complete(self._run, caller, entry, answer)

    @command
    def choose(
        self, worker: Worker, caller: Caller, entry: EnteredPart, winner: Frame
    ) -> Awaitable[None]:
        return parts.choose(self._run, caller, entry, winner)

    @command
    def fail(
        self, worker: Worker, caller: Caller, entry: EnteredPart, id: str, error: BaseException
    ) -> Awaitable[None]:
        return parts.fail(self._run, caller, entry, id, error)

    @property
    def has_workspaces(self) -> bool:
        return bool((run := self._around()) and run.stream.state.workspaces and not run.over)

    @command
    def take_back_files(self, worker: Worker, entry: EnteredPart) -> Awaitable[None]:
        """Those of a nested workflow that is cancelled, before the code around it goes on."""
        return hooks.leave(self._run, entry.frames, at_once=True)

    def abandon(self, caller: Caller, entry: EnteredPart) -> None:
        self._host.post(parts.abandon, caller, entry)

    # Its end.

    @command
    def depend_on(self, worker: Worker, caller: Caller, id: str, wait: float) -> Awaitable[None]:
        return dependencies.declare(self._run, caller, id, wait)

    @command
    def end(self, worker: Worker, caller: Caller, ending: Ending) -> Awaitable[None]:
        """Commits, aborts or suspends a block."""
        return worker.workflows.leave(caller, self._run, ending)
