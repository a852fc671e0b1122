"""Begins workflows, claims them, and sees each claim through to its end."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import math
from typing import Any

from ..._core.errors import Conflict, Error, Held, Unavailable
from ..._core.messaging.message import Message
from ..._core.records import on_workflow
from ..._core.records.identity import Guess, workflow_stream
from ..._core.safety import secrets
from ..._core.workflow.mishap import CRASHES
from ..._core.workflow.opening import Opening, begun, require_same
from ..._core.workflow.outcome import Answer, Ending, outcome
from ..._core.workflow.state import Workflow
from ..._tasks import Tasks, settle
from ..admin.status_queries import StatusQueries
from ..effect.effects import Effects
from ..ports import Caller, Cancel, Code, Dismissed, Superseded
from ..store import Store, Untrusted
from ..stream import Draft, Stream
from ..suspects import Suspects
from ..workspace import hooks
from . import aside, finish, mishaps, replies, versions
from .run import Run
from .unstored_arguments import UnstoredArguments
from .waits import NEAR

DEFAULT_DEADLINE = 24 * 3600.0
PATIENCE = 60.0  # for a database that is away, or for another turn to leave a block
RECHECK = 0.25


class Workflows:
    def __init__(
        self,
        store: Store,
        effects: Effects,
        desk: StatusQueries,
        code: Code,
        tasks: Tasks,
        suspects: Suspects,
    ) -> None:
        self._store = store
        self._effects = effects
        self._desk = desk
        self._code = code
        self._tasks = tasks
        self._suspects = suspects
        self._queued: set[Stream[Workflow]] = set()  # suspects that wait for their turn
        self._runs: dict[Stream[Workflow], Run] = {}
        self._waiting: dict[Run, Cancel] = {}  # those that are about to go dormant
        self._dropped: dict[str, tuple[float, str]] = {}
        self._loans = UnstoredArguments(effects, code)
        self.newer = versions.NewerWork(code, store.lease.elapsed)
        effects.leave_queue = self._leave_queue

    def resting(self) -> list[Run]:
        """The runs that it has taken up, and that stay in memory only to wait."""
        swept = (run for run in self._runs.values() if run.is_swept)
        return [run for run in swept if run.waiting or (run.waiter and run.waiter.lingers)]

    @property
    def is_probing(self) -> bool:
        """Whether any run waits to hear from its own code."""
        return any(run.probes for run in self._runs.values())

    async def _leave_queue(self, id: str, waited: float, held: Held) -> None:
        if run := self._runs.get(stream := self._stream(id)):
            await aside.from_queue(run, waited, held)
        elif stream.state.name:
            raise Dismissed  # another call of that run has had it suspended

    def _stream(self, workflow_id: str) -> Stream[Workflow]:
        return self._store.workflow(workflow_stream(self._effects.app, workflow_id))

    async def locate(self, opening: Opening, parent: Run | None) -> Opening:
        """The opening under the id that earlier code may have begun the same work with."""
        streams = {id: self._stream(id) for id in (*opening.former_ids, opening.id)}
        ownerless = {id: self._stream(id) for id in opening.ownerless_ids}
        parts = parent.workflow.parts.all.items() if parent else ()
        entered = parent.frames if parent and opening.tenant else ()
        own = {part.id for name, part in parts if part.id in streams or name not in entered}
        if known := next(
            (id for id in (*streams, *ownerless) if id in own and not isinstance(id, Guess)), None
        ):
            return opening._replace(id=known)
        await self._store.refresh([*streams.values(), *ownerless.values()])
        if known := next((id for id, s in streams.items() if _is_same(id, s.state, opening)), None):
            opening = opening._replace(id=known)
        standing = (id for id, s in ownerless.items() if s.state.phase not in ("new", "aborted"))
        return opening._replace(namesake=next(standing, None))

    async def call(self, caller: Caller, opening: Opening, live: Any) -> Answer:
        """Runs a workflow function, or waits for whoever is running it, and gives its outcome."""
        stream, waited, asks = self._stream(opening.id), False, list[Stream[Message]]()
        if opening.keyed:
            caller.workflow_id = opening.id
        while True:
            run = await self._claim(stream, opening, caller)
            opening = opening._replace(retry=False)
            if run and caller.turned_away and not caller.workflow_id:
                # With no key its caller cannot come back to it, and was told that nothing ran.
                await self._carry(run, Ending("raised", error=Error("the database was away")))
            caller.workflow_id, caller.patience = opening.id, PATIENCE
            ending = await self._carry(run, live=live) if run and not run.over else None
            while not run and stream.state.owner is not None and not stream.state.finished:
                waited = True
                await self._store.changed(stream, RECHECK)
                if stream.fault or await self._is_free(stream):
                    break
            if not await self._outlast_wait(stream, caller, asks):
                return Answer(None)
            if stream.state.parent:
                await self._outlast_parent(stream)
            if stream.state.finished and not (
                stream.state.parent and stream.state.phase == "aborted"
            ):
                return outcome(stream.state, ending)
            if waited and stream.state.blocked and (held := await self._desk.held(stream)):
                raise held

    async def _outlast_wait(
        self, stream: Stream[Workflow], caller: Caller, asks: list[Stream[Message]]
    ) -> bool:
        """Waits until a run here could go on. False if the caller leaves, which it may well.

        It leaves in `asks` those that it has watched, which stay in memory while that is kept.
        """
        while not stream.fault and (left := self._rest_of(stream.state)) > 0:
            if caller.gone:
                return False
            asks[:] = replies.streams(self._store, stream.state.awaited_replies)
            with replies.watching(self._store, asks, stream.notify):
                await self._store.changed(stream, min(left + 0.001, RECHECK * 4))
        return True

    def _rest_of(self, workflow: Workflow) -> float:
        """For how long it has nothing to do in this process."""
        if not (workflow.dormant or workflow.version > 1 or workflow.parts.all):
            return 0.0
        is_answered = any(replies.has_ended(self._store, id) for id in workflow.awaited_replies)
        left = 0.0 if is_answered else workflow.wakes_at - self._store.lease.now().earliest
        return math.inf if left <= NEAR and self.newer.is_for_others(workflow) else left

    async def _outlast_parent(self, stream: Stream[Workflow]) -> None:
        """Waits for a workflow that another runs as one of its parts."""
        give_up = self._store.lease.elapsed() + PATIENCE
        while (workflow := stream.state).parent and not workflow.finished:
            if (left := give_up - self._store.lease.elapsed()) <= 0:
                reason = f"{workflow.id} is running as a part of {workflow.parent}."
                message = f"{reason} Ask for it again once that has ended."
                raise Held(message, reason=reason, kind="dependency", workflow_id=workflow.id)
            await self._store.changed(stream, left)

    async def start(self, caller: Caller, opening: Opening) -> None:
        """Leaves the workflow for any worker to run."""
        stream = self._stream(opening.id)
        caller.workflow_id = opening.id
        await self._store.change([stream], lambda draft: self._open(draft, stream, opening, None))

    async def start_in(self, store: Store, opening: Opening) -> None:
        """The same through a store that writes in the caller's own transaction."""
        stream = store.workflow(workflow_stream(self._effects.app, opening.id))
        await store.change([stream], lambda d: self._open(d, stream, opening, None), fenced=False)

    async def enter(self, caller: Caller, opening: Opening) -> Run:
        """Claims a block for one turn."""
        stream, lease = self._stream(opening.id), self._store.lease
        caller.workflow_id, give_up = opening.id, lease.elapsed() + PATIENCE
        while not stream.state.finished:
            run = await self._claim(stream, opening, caller)
            if run and stream.state.phase == "open" and not self._overdue(stream.state):
                return await self._hand_over(run, caller)
            if run:
                await self._carry(run)
            elif lease.elapsed() > give_up:
                raise Conflict(
                    f"Another turn is still inside the workflow {opening.id}. Try again later.",
                    workflow_id=opening.id,
                )
            elif not stream.state.finished:
                await self._store.changed(stream, RECHECK)
        require_same(stream.state, opening)
        outcome(stream.state, None)
        if stream.state.pruned:
            raise Conflict(
                f"The workflow {opening.id} has committed and was pruned, so it cannot be entered "
                "again. Nothing was sent. Its work is done: do not repeat it under another id.",
                workflow_id=opening.id,
            )
        replay = Run(self._store, self._effects, stream, None)
        await replay.load()
        return replay

    async def _hand_over(self, run: Run, caller: Caller) -> Run:
        def step_out() -> None:
            self._tasks.spawn(self._carry(run, Ending("idle")))

        try:
            await run.load()
            await self._loans.collect(run)
        except Untrusted as error:
            await self._carry(run, Ending("raised", error=error))
        caller.when_gone(step_out)
        return run

    async def leave(self, caller: Caller, run: Run, ending: Ending) -> None:
        """Ends a block's turn: commits, aborts or suspends it."""
        caller.workflow_id = run.id
        if ending.how == "returned":
            caller.patience = PATIENCE
        if run.token is None:
            if run.workspaces:
                run.workspaces.close()
            return
        await self._carry(run, ending)
        stream = run.stream
        while ending.how != "suspended" and not stream.state.finished:
            if stream.state.phase == "open":
                raise Unavailable(
                    f"This turn lost its claim on the workflow {run.id}, which is still open. "
                    "Enter it again.",
                    workflow_id=run.id,
                )
            if again := await self._claim(stream):
                await self._carry(again)
            elif not stream.state.finished:
                await self._store.changed(stream, RECHECK)
        if stream.state.finished:
            outcome(stream.state, ending)

    async def resume(self, name: str) -> None:
        """Takes over a workflow that the sweep found due."""
        stream = self._store.workflow(name)
        await self._store.refresh([stream])
        workflow = stream.state
        if self._is_ours(stream):
            return
        unknown = workflow.name is not None and workflow.name not in self._code.workflows
        rests = workflow.wakes_at > self._store.lease.now().earliest + NEAR
        if rests and workflow.awaited_replies and not unknown:
            await self._store.reindex(stream)  # first, or that could undo a reply's wake-up
            asks = await replies.read(self._store, workflow.awaited_replies)
            if rests := not any(ask.state.finished for ask in asks):
                return
        if workflow.finished or workflow.parent or (unknown and workflow.phase == "open") or rests:
            await self._store.reindex(stream)
        elif self._rest_of(workflow) == math.inf:
            self.newer.give_way(workflow)
            await self._store.ledger.postpone(name, self._store.lease.now().earliest, None)
        elif workflow.phase != "new" and stream not in self._queued:
            while 0 < (left := self._rest_of(stream.state)) <= NEAR:
                await asyncio.sleep(left + 0.001)  # it knows the time only within bounds
            async with contextlib.AsyncExitStack() as turn:
                if self._is_suspect(workflow):
                    self._queued.add(stream)
                    await turn.enter_async_context(self._suspects.alone("run", [workflow.id]))
                    self._queued.discard(stream)
                if run := await self._claim(stream):
                    run.is_swept = True
                    await self._carry(run)

    def _is_suspect(self, workflow: Workflow) -> bool:
        """Whether the next death of its worker would hold it."""
        deaths = len(workflow.lost) + (workflow.run is not None)
        return deaths >= CRASHES - 1 and workflow.phase == "open" and bool(self._code.version())

    def note_stop(self) -> None:
        """Keeps an orderly stop from being taken for one more crash."""
        for run in self._runs.values():
            if run.stream.state.lost and run.stream.state.phase == "open":
                self._tasks.spawn(self._note_stop(run))

    async def _note_stop(self, run: Run) -> None:
        def decide(draft: Draft) -> None:
            if run.own(draft).phase == "open":
                draft.add(run.stream, on_workflow.STOPPING("", {}))

        await self._store.change([run.stream], decide)

    def _is_ours(self, stream: Stream[Workflow]) -> bool:
        """Whether a run in this process has the workflow. One that has lost it is stopped."""
        run = self._runs.get(stream)
        if run and run.token != stream.state.run:
            run.interrupt()
        return run is not None and run.token == stream.state.run

    async def _is_free(self, stream: Stream[Workflow]) -> bool:
        owner, lease = stream.state.owner, self._store.lease
        if self._is_ours(stream):
            return False
        return owner is None or owner == lease.epoch or await lease.expiry(owner) is not None

    async def _claim(
        self, stream: Stream[Workflow], opening: Opening | None = None, caller: Caller | None = None
    ) -> Run | None:
        """None if the workflow is finished, or somebody else is at it."""
        token, owner = self._effects.token(), stream.state.owner
        gone = owner if owner is not None and await self._is_free(stream) else None

        def decide(draft: Draft) -> bool:
            if caller and caller.turned_away and draft.state(stream).phase == "new":
                raise Unavailable("The caller was told that nothing was sent.")
            if caller and opening and self._open(draft, stream, opening, token):
                caller.drafted = True
                return True
            workflow = draft.state(stream)
            taken = workflow.parent or workflow.owner not in (None, gone)
            if workflow.finished or taken or self._is_ours(stream) or self._rest_of(workflow) > 0:
                return False
            body: on_workflow.Claimed = {"run": token}
            if workflow.name and (workflow.run or workflow.lost):
                body["code"] = self._code.version()
            if opening and opening.deadline is not None and not self._overdue(workflow):
                body["deadline"] = draft.now.latest + opening.deadline
            if opening and not opening.name:
                policy = workflow.policy.tightened(opening.policy)
                if policy != workflow.policy:
                    body["policy"] = policy.stored
            draft.add(stream, on_workflow.CLAIMED("", body))
            return True

        if not await self._store.change([stream], decide):
            return None
        run = self._runs[stream] = Run(self._store, self._effects, stream, token)
        return run

    def _open(
        self, draft: Draft, stream: Stream[Workflow], opening: Opening, token: str | None
    ) -> bool:
        """Begins the workflow, unless it exists."""
        more: on_workflow.Start = {"run": token}
        if not opening.name:
            after = DEFAULT_DEADLINE if opening.deadline is None else opening.deadline
            more["deadline"] = draft.now.latest + after
        if opening.delay is not None:
            more["not_before"] = draft.now.latest + opening.delay
        elif opening.not_before is not None:
            more["not_before"] = opening.not_before
        record = begun(self._effects.app, draft.state(stream), opening, **more)
        if token is None and (nested := draft.state(stream)).parent and not nested.finished:
            raise Conflict(
                f"{opening.id} is running as a part of {nested.parent}, which may yet undo it. "
                "Start it once that has ended.",
                workflow_id=opening.id,
            )
        draft.add(stream, record)
        return record is not None

    def _overdue(self, workflow: Workflow) -> bool:
        return (workflow.deadline or math.inf) <= self._store.lease.now().earliest

    async def _carry(
        self, run: Run, ending: Ending | None = None, live: Any = None
    ) -> Ending | None:
        """Takes a claim as far as it goes, and gives it up. Raises what holds the workflow."""
        try:
            try:
                ending = ending or await self._play(run, live)
                if ending and ending.how == "waiting":
                    await finish.go_dormant(run, ending.error)
                    ending = None
                elif ending and ending.how in ("suspended", "idle"):
                    if run.workspaces:
                        await hooks.each(run, lambda use: use.end_turn())
                    await finish.suspend(run, None, turn_over=ending.how == "suspended")
                else:
                    await finish.finish(run, ending)
            except (Held, Unavailable) as why:
                if isinstance(why, Superseded) or not await finish.suspend(run, why):
                    raise
        except Superseded:
            await self._store.refresh([run.stream])
            return None
        finally:
            self._release(run)
        return ending

    def _release(self, run: Run) -> None:
        self._loans.keep(run)
        if cancel := self._waiting.pop(run, None):
            cancel()  # only now, so that nothing in its `finally` blocks can be recorded
        run.close()
        workflow = run.stream.state
        if self._runs.get(run.stream) is run:
            del self._runs[run.stream]
        run.stream.notify()
        if workflow.run == run.token and not workflow.finished and not run.stream.fault:
            retry = self._store.lease.elapsed() + self._store.lease.seconds
            self._dropped[run.stream.name] = (retry, workflow.name or "")

    def dropped(self) -> list[tuple[str, str]]:
        """The stream and function of each run that ended with no record, and is due again.

        While the lease of its claim lasts, no other worker can take it up.
        """
        now = self._store.lease.elapsed()
        due = [name for name, (retry, _) in self._dropped.items() if retry <= now]
        return [(name, self._dropped.pop(name)[1]) for name in due]

    async def _play(self, run: Run, live: Any) -> Ending | None:
        """Runs the function, if the workflow has one and is still open."""
        await run.load()
        await self._loans.collect(run)
        workflow = run.stream.state
        if workflow.phase != "open":
            return None
        if workflow.name is None:
            if self._overdue(workflow):
                return Ending("raised", error=Error("nobody came back to it before its deadline"))
            return Ending("idle")
        versions.require(self._code, workflow)
        mishaps.require_no_crash_loop(run, self._code.version())
        run.has_caller = live is not None
        ended: asyncio.Future[Ending] = asyncio.get_running_loop().create_future()
        done = functools.partial(settle, ended)
        cancel = self._code.workflows[workflow.name].start(run, workflow.args, live, done)
        run.stop = done
        try:
            return await ended
        finally:
            run.stop = None
            if ended.cancelled() or not ended.done() or ended.result().how == "interrupted":
                cancel()
            elif ended.result().how == "waiting":
                self._waiting[run] = cancel


def _is_same(id: str, workflow: Workflow, opening: Opening) -> bool:
    if workflow.phase == "new" or not isinstance(id, Guess):
        return workflow.phase != "new"
    return not secrets.changes(
        workflow.args, opening.args, opening.defaulted, (), workflow.defaulted
    )
