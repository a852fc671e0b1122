"""One run of a workflow function, or one turn of a block, under one claim."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import math
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator
from typing import Any, NamedTuple, NoReturn, Protocol, Unpack, cast

from ..._core.effect import sharing
from ..._core.effect.key import Key
from ..._core.effect.state import Effect
from ..._core.errors import Aborted, Conflict, Error, Held, Invalid, Refused, Unavailable
from ..._core.isolation.profiles import unsafe
from ..._core.isolation.read_set import Reads
from ..._core.records import on_workflow
from ..._core.records.identity import Request, is_derived, spelt_out, workflow_stream
from ..._core.records.types import Json, Record
from ..._core.safety import secrets
from ..._core.safety.secrets import Secrets
from ..._core.workflow.failures import Nature
from ..._core.workflow.frame import Frame
from ..._core.workflow.held import MishapHold, WorkflowHeld
from ..._core.workflow.mishap import Mishap
from ..._core.workflow.outcome import Answer, Ending, cause_of
from ..._core.workflow.races import Races
from ..._core.workflow.state import Staged, Workflow, WorkflowHold
from ..._tasks import settle
from ..early_answer import EarlyAnswer
from ..effect.effects import Effects
from ..ports import Call, Caller, Dismissed, Probe, Superseded
from ..store import Store, Untrusted
from ..stream import Draft, Stream


class StepError(NamedTuple):
    """An exception that a step has handed to its workflow, whether it raised it now or earlier."""

    error: BaseException
    slot: str
    nature: Nature
    strand: object
    since: int  # its place in the run's `aftermath`
    replayed: bool


class Retries(Protocol):
    """What else a run must keep to if another engine retries its code, a piece at a time."""

    def narrow(self, run: Run, expected: set[str]) -> set[str]:
        """Those of earlier requests that this try has to make again."""

    def require_same_call(self, run: Run, workflow: Workflow, caller: Caller) -> None: ...

    def require_same_step(self, run: Run, slot: str, value: Json) -> None: ...


class Dry(Protocol):
    """Watches a run that only tries code out, on a ledger that keeps nothing."""

    async def stop_at(self, code: str | None) -> NoReturn:
        """Where only the user's `code` could take the caller further, or else an outcome."""

    async def is_stuck(self, seconds: float) -> bool:
        """Waits for so long, unless none of the run's code can ask for anything more."""

    async def serve(
        self, work: Callable[[Any], Awaitable[Any]], caller: Caller, who: object
    ) -> Any:
        """Carries out a command that the task or thread `who` waits for."""


class Run:
    """With no `token` it only replays: it is a block entered again after its commit."""

    has_caller = True  # who would be told of an abort
    early: EarlyAnswer | None = None  # of the latest call that its function has made itself
    is_swept = False  # a worker has taken it up with nobody waiting
    waiter: Any = None  # its `Waiter`, from its first sleep or receive on
    workspaces: Any = None  # its `Workspaces`, once it has one
    probe: Probe | None = None  # of its function, while that runs
    probes = 0  # that have no answer yet
    dry: Dry | None = None
    is_closed = is_dismissed = False

    def __init__(
        self,
        store: Store,
        effects: Effects,
        stream: Stream[Workflow],
        token: str | None,
        retries: Retries | None = None,
    ) -> None:
        workflow = stream.state
        self.store = store
        self.effects = effects
        self.stream = stream
        self.token = token
        self._retries = retries
        self.id, self.tenant = workflow.id, workflow.tenant
        self._number = workflow.number
        self.is_block = workflow.name is None
        self.over = False  # it takes no more requests
        self.stop: Callable[[Ending], None] | None = None  # ends its function
        spent = workflow.spent if token else ()
        self.root = Frame("", self.id, (workflow.policy,), not self.is_block, spent=spent)
        self.frames: dict[str, Frame] = {}  # of the parts that it has entered
        self.clearing = asyncio.Lock()  # of the parts that were walked away from
        self.asked: set[str] = set()
        self.recalled: set[str] = set()  # the slots of its steps
        self.steps: set[str] = set()  # those that are being run
        self.skipped: dict[str, int] = {}  # how much was done in each part that it does not play
        self.done_before = workflow.done
        self.caught: dict[str, Call] = {}  # slots whose refusal reached the caller
        self.unmet: dict[str, Error] = {}  # slots whose caller got no outcome, and why
        self.pending: dict[Call, asyncio.Future[None]] = {}
        self.waiting: dict[Call, tuple[str, str]] = {}  # for a resource, each with its part
        self.staged: dict[str, Staged] = {}  # a function's, recorded only with its commit
        self.staged_live: dict[str, Any] = {}
        self.unseen: dict[str, None] = {}  # effects that must be resolved before any new one
        self.untrusted: Untrusted | None = None
        self.is_rerun = bool(workflow.steps or workflow.parts.all)
        self.races = Races()
        self.step_errors: list[StepError] = []
        self.aftermath: list[tuple[object, str]] = []  # who asked for which slot since any of those
        self.omitted = secrets.NONE  # the values that its failed steps were given and never store
        self.replayed = Reads()  # what it was given of earlier runs' reads, which may be older
        self.shown = len(workflow.asks)  # how many requests it had made at its latest result
        # All that it has met, in its arguments or its calls.
        self.secrets = secrets.of(workflow, *(item.request for item in workflow.staged.values()))
        self._marks: tuple[str, ...] = ()  # where its own arguments have turned out to hold some
        self._keys: dict[str, Stream[Key]] = {}

    @property
    def workflow(self) -> Workflow:
        """Its state, unless a retry has wiped that since."""
        workflow = self.stream.state
        if workflow.number != self._number:
            raise self._superseded()
        return workflow

    @property
    def ahead(self) -> EarlyAnswer | None:
        """The result that its function has, and the ledger may lack. Any thread may ask."""
        return early if (early := self.early) and early.is_given else None

    def _superseded(self) -> Superseded:
        message = f"Another worker has taken over the workflow {self.id}, so this run has no say."
        return Superseded(message, workflow_id=self.id)

    def close(self) -> None:
        """Its streams refer back to it through their callers' contexts, so it lets go of them."""
        self.over = self.is_closed = True
        if self.waiter:
            self.waiter.close()
        if self.workspaces:
            self.workspaces.close()
        self.waiter = self.probe = self.workspaces = None
        if not self.pending:
            self._keys.clear()
            self.staged_live.clear()

    def answered(self, call: Call) -> None:
        self.pending.pop(call).set_result(None)
        if self.is_closed:
            self.close()

    def dismiss(self, ending: Ending) -> None:
        """Ends a function that only waits. Whatever it asks for as it unwinds is cancelled too."""
        self.over = self.is_dismissed = True
        if self.stop:
            self.stop(ending)

    async def is_idle(self, strands: Collection[object]) -> bool:
        """Whether its code can do nothing while these tasks or threads wait."""
        if self.probe is None:
            return False
        answer: asyncio.Future[bool] = asyncio.Future()
        self.probes += 1
        try:
            self.probe(strands, functools.partial(settle, answer))
            return await answer
        finally:
            self.probes -= 1

    def interrupt(self) -> None:
        if self.stop:
            self.stop(Ending("interrupted"))

    def vet(self, early: EarlyAnswer) -> None:
        """Stops a function that has gone on with a result which did not become the outcome."""
        early.close()
        if early.is_refuted:
            self.early, self.over = early, True
            self.interrupt()
        elif self.early is early:
            self.early = None

    def key(self, effect_id: str) -> Stream[Key]:
        name = effect_id[:32]
        if name not in self._keys:
            self._keys[name] = self.store.key(name)
        return self._keys[name]

    def key_state(self, name: str) -> Key:
        return self.key(name).state

    def effect(self, effect_id: str) -> Effect:
        key = self.key(effect_id).state
        if effect := key.find(effect_id):
            return effect
        self.require_claim(self.stream.state)  # or else a later run has asked for it
        return key[effect_id]

    @property
    def full_name(self) -> str:
        return spelt_out(self.effects.app, self.id)

    def other(self, workflow_id: str) -> Stream[Workflow]:
        return self.store.workflow(workflow_stream(self.effects.app, workflow_id))

    async def load(self) -> None:
        """Reads the effects that earlier runs asked for."""
        ids = self.stream.state.effect_ids
        await self.store.refresh([self.key(id) for id in ids])
        for id in ids:
            stream = self.key(id)
            if stream.state.find(id) is None:
                raise await self.store.distrust(stream, f"{stream.name} lacks the effect {id}")
        self.unseen = {id: None for id in ids if not self.effect(id).resolved}
        if ids or self.stream.state.waits.all:
            self.learn(secrets.of(*map(self.effect, ids)))
            self.expect(self.root)

    def expect(self, frame: Frame) -> None:
        """Notes the effects that earlier runs asked for in the frame, and the parts with any."""
        workflow = self.stream.state
        own = (s for s, ask in workflow.asks.items() if ask.part == frame.part and frame.owns(s))
        frame.replayable = {
            slot: None
            for slot in own
            if slot not in frame.slots.used
            and is_derived(self.effect(workflow.asks[slot].effect_id).key)
        }
        if not frame.reruns:
            return
        parts, frame.expected = workflow.parts, set()
        for slot, ask in workflow.kept().items():
            if ask.part == frame.part:
                frame.expected.add(slot)
            else:
                path = parts.path(ask.part)
                frame.expected.update(p for p in path if parts.all[p].parent == frame.part)
        for slot, wait in workflow.waits.all.items():
            if wait.part == frame.part and (wait.slept or not wait.in_branch):
                frame.expected.add(slot)
        frame.expected -= workflow.let_go
        if self._retries and frame is self.root:
            frame.expected = self._retries.narrow(self, frame.expected)

    def borrow(self, turn: Run) -> None:
        """Goes on under the claim of another run of the same workflow."""
        self.token, self.unseen = turn.token, turn.unseen
        self._keys |= turn._keys

    def diverged(self, mishap: Mishap) -> Error:
        """What a re-run is told that has gone another way."""
        return MishapHold(self.workflow, mishap._replace(reason=self.masked(mishap.reason)))

    def lacks_result(self, frame: Frame, effect_id: str, why: str) -> WorkflowHeld:
        """Holds the workflow, whatever its code does next, until a person supplies the result."""
        own_hold = WorkflowHold("result_lost", effect_id, "", self.masked(why))
        error = WorkflowHeld(self.workflow, own_hold, self.effect(effect_id))
        self.miss(frame, f"result:{effect_id}", error)
        return error

    def require_claim(self, workflow: Workflow) -> None:
        if workflow.run != self.token or workflow.finished:
            raise self._superseded()

    def own(self, draft: Draft) -> Workflow:
        """The workflow, if this run still has it. A lease that lapsed unnoticed is no loss."""
        workflow = draft.state(self.stream)
        self.require_claim(workflow)
        if self.token is None:
            raise self._superseded()
        if workflow.owner != draft.epoch:
            draft.add(self.stream, on_workflow.CLAIMED("", {"run": self.token}))
        if self._marks and (new := [m for m in self._marks if m not in workflow.secret]):
            draft.add(self.stream, on_workflow.MARKED("", {"secret": new}))
        return draft.state(self.stream)

    def require_open(self, workflow: Workflow, caller: Caller) -> None:
        """Raises unless the workflow still takes new requests from this caller."""
        if self.token is None:
            raise Conflict(
                f"The workflow {self.id} has committed, and takes nothing new. Use another id.",
                workflow_id=self.id,
            )
        frame = caller.frame or self.root
        if (self.over or frame.is_closed) and not (caller.reads and frame.checking):
            what = "run" if self.over else "part"
            raise Invalid(f"This {what} of the workflow {self.id} has ended, so nothing was sent.")
        if cause := workflow.cause:
            why = cause["message"].removesuffix(".")
            raise Aborted(f"The workflow {self.id} has been given up: {why}.", workflow_id=self.id)
        self.require_claim(workflow)
        if caller.frame and workflow.parts.dropped(caller.frame.part):
            raise Aborted(f"This part of {self.id} has been discarded.", workflow_id=self.id)
        if caller.turned_away:
            raise Unavailable("The database was away.", workflow_id=self.id)
        if self._retries:
            self._retries.require_same_call(self, workflow, caller)

    def admit(self, draft: Draft, caller: Caller) -> Workflow:
        self.require_open(draft.state(self.stream), caller)
        return self.own(draft)

    async def record(self, caller: Caller | None, *records: Record) -> None:
        """Adds to the workflow's stream, for a caller inside it or else for the run itself."""

        def decide(draft: Draft) -> None:
            self.admit(draft, caller) if caller else self.own(draft)
            for record in records:
                draft.add(self.stream, record)

        await self.store.change([self.stream], decide)

    def receive(self, caller: Caller) -> Frame:
        if self.is_dismissed:
            raise Dismissed
        caller.workflow_id = self.id
        if isinstance(caller, Call) and (self.secrets or caller.request.contract.secret):
            caller.request = self._marked(caller.request)
        if not self.is_block:
            caller.patience = math.inf  # an outage only pauses a function
        return caller.frame or self.root

    def learn(self, found: Secrets) -> None:
        """A value that is secret in one place of a workflow is secret in all of it."""
        if found:
            self.secrets = found | self.secrets
            self._marks = self.secrets.carriers(self.stream.state.args)

    def hide(self, found: Secrets) -> None:
        """Learns those of a call, which is refused if they are in plain sight already."""
        self.learn(found)
        found.require_outside("the id of a workflow", self.id)

    def _marked(self, request: Request) -> Request:
        contract = request.contract
        self.hide(secrets.of(request))
        self.secrets.require_outside(f"the key of {contract.tool}", request.key)
        self.secrets.require_outside(f"the resource of {contract.tool}", request.resource)
        return request._replace(contract=contract.hiding(self.secrets.carriers(request.args)))

    def cause(self, error: BaseException) -> Json:
        cause = cause_of(error)
        return cause | {"message": self.masked(cause["message"])}

    def masked(self, text: str) -> str:
        return (self.secrets | self.omitted).text(text)

    def miss(self, frame: Frame, slot: str, error: Error) -> None:
        parts = self.stream.state.parts
        dropped = frame.part in parts.all and parts.dropped(frame.part)
        if isinstance(error, Held | Unavailable) and not dropped:
            self.unmet[slot] = error
            frame.missed.add(slot)
        if isinstance(error, Untrusted):
            self.untrusted = error
        elif isinstance(error, Held) and error._awaited:
            self.unseen[error._awaited] = None

    def require_nothing_skipped(self, frame: Frame, slot: str) -> None:
        """A function that goes on past a `Held` lacks an outcome, even once that is known."""
        for error in self.unmet.values():
            if isinstance(error, WorkflowHeld | MishapHold):
                raise error
        skipped = (other for other in self.unmet if not self.is_block or frame.lacks(other))
        first = next(skipped, slot)
        if first != slot and frame.reruns:
            raise self.unmet[first]

    def require_whole(self, frame: Frame) -> None:
        """Code that went on past a `Held` is run again, if it can be."""
        for slot, error in self.unmet.items() if frame.reruns else ():
            if slot in frame.missed:
                raise error

    @contextlib.contextmanager
    def needing(self, frame: Frame, slot: str) -> Iterator[None]:
        """For work that the workflow must not commit without, even if it swallows `Held`."""
        try:
            yield
        except Error as error:
            self.unmet.pop(slot, None)
            self.miss(frame, slot, error)
            raise
        self.unmet.pop(slot, None)

    async def drain(self, frame: Frame) -> None:
        """Waits for the requests that the frame's code has left behind, and takes no more."""
        while call := next((c for c in self.pending if (c.frame or self.root).is_in(frame)), None):
            call.leave()  # whatever it comes to, the workflow has not seen it
            await asyncio.shield(self.pending[call])
        frame.closed = True
        self.over = self.over or frame is self.root
        if frame is self.root and self.frames:
            await self.store.change([self.stream], lambda _: None)  # a part may be returning

    def require_no_rival(self, workflow: Workflow, request: Request, part: str) -> None:
        """One claim on a resource covers all parts, so it cannot order them among themselves."""
        for ask in workflow.asks.values() if workflow.parts.all else ():
            if workflow.parts.rivals(part, ask.part):
                effect, group = self.effect(ask.effect_id), request.contract.commutes
                same = (effect.contract.tool, effect.key) == (request.contract.tool, request.key)
                apart = (group and effect.contract.commutes == group) or (same and request.key)
                if effect.resource == request.resource and not apart:
                    raise unsafe(
                        f"{request.contract.tool} uses {request.resource!r} beside "
                        f"{sharing.describe(effect)} of a branch or nested workflow that may yet "
                        "be undone. Stage the writes, or run the two one after the other",
                        self.id,
                    )

    def take_slot(
        self, caller: Caller, identity: str, formers: Iterable[str], recorded: Collection[str]
    ) -> str:
        """The slot of a step or a part, which is given back if its caller leaves.

        That is the one of a former identity if an earlier run, of earlier code, has `recorded` it.
        """
        frame = caller.frame or self.root
        taken = [frame.slots.take(frame.identity(identity))]
        for former in formers if self.is_rerun and taken[0] not in recorded else ():
            if former != identity and frame.slots.peek(frame.identity(former)) in recorded:
                taken.append(frame.slots.take(frame.identity(former)))
                break

        def give_back() -> None:
            for slot in taken:
                frame.slots.give_back(slot)
                self.steps.discard(slot)

        caller.when_gone(give_back)
        return taken[-1]

    async def recall(
        self, caller: Caller, identity: str, formers: Iterable[str] = ()
    ) -> tuple[str, Answer | None, Json]:
        """A step's slot, and its value or its failure if an earlier run recorded one."""
        self.receive(caller)
        workflow = self.workflow
        slot = self.take_slot(caller, identity, formers, workflow.steps)
        lost = slot in workflow.let_go and "unstorable" in workflow.failures.get(slot, ())
        self.recalled.add(slot)
        if slot not in workflow.steps or lost:
            if not caller.gone:
                self.steps.add(slot)
            return slot, None, None
        for read in workflow.read_in.get(slot, ()):
            self.replayed = self.replayed.after(read, workflow.parts)
            self.races.read(read["resource"], caller.strand, read["asks"])
        if slot in workflow.refusals:
            raise Refused(workflow.refusals[slot], effect_id=slot.partition(":")[0])
        return slot, Answer(workflow.steps[slot]), workflow.failures.get(slot)

    async def remember(
        self,
        caller: Caller,
        slot: str,
        value: Json,
        name: str = "",
        **more: Unpack[on_workflow.Failure],
    ) -> None:
        """`more` is the `refusal` or the `failure` that it ended in instead."""
        if self._retries:
            self._retries.require_same_step(self, slot, value)
        self.receive(caller)
        if self.token:
            body = cast(on_workflow.Step, {"slot": slot, "value": value, **more})
            if caller.frame and caller.frame.part:
                body["part"] = caller.frame.part
            if name:
                body["name"] = name
            await self.record(caller, on_workflow.STEP("", body))
        self.steps.discard(slot)
