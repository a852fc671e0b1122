"""Asking for an effect, and waiting for its outcome."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import math
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from typing import Any
from weakref import WeakValueDictionary

from ..._core.effect import evidence, sharing, steps
from ..._core.effect.evidence import Reply
from ..._core.effect.key import Key
from ..._core.effect.state import BARE, Effect
from ..._core.errors import Aborted, Held, Refused, Unavailable, Uncertain
from ..._core.records import on_effect
from ..._core.records.identity import Request
from ..._core.records.kind import By, Kind
from ..._core.records.types import Json, Now, Record
from ..._core.safety import holds, quarantine
from ..._core.safety.secrets import NONE, Secrets
from ..._core.workflow.outcome import Answer
from ..._core.workflow.state import Workflow
from ..._tasks import Tasks
from ..early_answer import EarlyAnswer
from ..ports import Call, Code, ExtraWrite, ToolCode
from ..store import Store
from ..stream import Draft, Stream
from .dispatch import Dispatcher
from .gate import Permit
from .limiter import IN_MEMORY
from .local_objects import lend, local
from .reads import Reads
from .resources import Resources
from .shared_keys import SharedKeys
from .stream_names import Names

RECHECK = 0.1  # of a workflow that waits for its turn, and may come to be suspended


class Effects:
    keeper: Any  # of its host's workspaces

    # Raises if the run of that workflow, which has waited so long for its turn, is suspended.
    leave_queue: Callable[[str, float, Held], Awaitable[None]]

    def __init__(
        self, app: str, store: Store, code: Code, dispatcher: Dispatcher, tasks: Tasks
    ) -> None:
        self.app = app
        self.tasks = tasks
        self._store = store
        self._lease = store.lease
        self._code = code
        self._dispatcher = dispatcher
        self.names = Names(app, store)
        self.resources = Resources(app, store, dispatcher)
        self.read = Reads(code, dispatcher, tasks, lambda r: self.name(r, self.token())).read
        self._serial = itertools.count(1)
        # Like calls with no key share one ever longer stream, which is costly to read again.
        self._recent: deque[Stream[Key]] = deque(maxlen=32)
        self.shared = SharedKeys(store, tasks)
        self._joining: set[str] = set()  # our calls that may yet take their share back
        self._lines: WeakValueDictionary[object, asyncio.Lock] = WeakValueDictionary()

    def has_tool(self, tool: str) -> bool:
        return tool in self._code.tools

    def needs_caller(self, tool: str) -> bool:
        """Whether this process has the tool, and it or a hook takes what is not stored."""
        code = self._code.tools.get(tool)
        return any(
            not one.can(hook, None)
            for one in filter(None, (code, code and code.undo_code))
            for hook in ("send", "lookup", "void", "verify")
            if getattr(one.contract, hook, True)
        )

    def token(self) -> str:
        """A name that no other worker, and no other call of this, has."""
        return f"{self._lease.epoch}.{next(self._serial)}"

    def name(self, request: Request, *scope: str) -> str:
        return self.names.of(request, *scope)

    async def call(self, call: Call) -> Answer:
        """A call outside any workflow: it shares its effect for good, so nothing undoes it."""
        call.request = await self.names.locate(call.request, tuple)
        name, member = await self.names.of_bare_call(call.request), BARE + self.token()
        stream = self._store.key(name)
        if keyless := call.request.key is None:
            self._recent.append(stream)
        resources = [self.resources.stream(r) for r in [call.request.resource] if r]

        def enter(draft: Draft, join: Callable[[], Record]) -> str:
            if call.turned_away:
                raise Unavailable("The caller was told that nothing was sent.")
            for earlier in draft.state(stream).effects.values() if call.drafted else ():
                if member in earlier.members:
                    return earlier.id  # its reply was lost, and a prune took what would show that
            if keyless and call.gone:
                raise Unavailable("Its caller has left, and a retry may have overtaken it.")
            record = join()
            effect = draft.state(stream).find(record.effect_id)
            if effect and effect.resolved:
                if "retries" not in record.body and any(m.startswith(BARE) for m in effect.members):
                    return effect.id
            elif call.request.resource:
                record = self.resources.queue_call(draft, call.request, record)
            elif effect and sharing.is_plain(record) and self._stands_for_others(effect):
                return effect.id
            call.drafted = True
            draft.add(stream, record)
            if keyless and call.is_distant:
                call.member = member
                draft.add(stream, on_effect.MISSED(record.effect_id, {"by": member}))
            return record.effect_id

        def miss() -> None:
            self.tasks.spawn(self._note_caller(stream, member, on_effect.MISSED))

        if keyless:
            call.on_gone = miss
        self._joining.add(member)
        try:
            effect, mine = await self.join(
                stream,
                name,
                call.request,
                member,
                resources,
                enter,
                None,
                extra=call.extra,
                is_nested=call.is_nested,
            )
            if call.turned_away:
                await self._take_back(stream, effect, member, mine)
                raise Unavailable("The caller was told that nothing was sent.")
        finally:
            self._joining.remove(member)
        call.effect_id, call.patience = effect.id, max(call.patience, effect.contract.wait)
        if resources and None in effect.members.values():
            await self.resources.tidy(resources[0])
        try:
            effect = await self.attend(stream, effect, call.live, mine, None)
        except Held:
            if keyless and not stream.fault:
                await self._note_caller(stream, member, on_effect.MISSED)
            raise
        if member in effect.missed and not (call.gone or call.member):  # another worker recorded it
            await self._note_caller(stream, member, on_effect.HEARD)
        if resources:
            await self.resources.tidy(resources[0])
        if effect.suspicion and effect.state == "undone" and not call.extra:
            return await self.call(call)  # so its key is free, as it was before the loss
        answer = self.answer(stream, effect)
        sharing.require_as_asked(effect, call.request)
        return answer

    def _stands_for_others(self, effect: Effect) -> bool:
        """Whether an earlier call wants the effect for good, so that one more needs no record.

        Only of its own calls can a worker know that they will not be taken back.
        """
        ours = f"{BARE}{self._lease.epoch}."
        wanting = (member for member, wants in effect.members.items() if wants)
        return any(member.startswith(ours) and member not in self._joining for member in wanting)

    async def heard(self, effect_id: str, member: str) -> None:
        """Takes a distant caller's word that it has had the outcome."""
        await self._store.refresh([stream := self._store.key(effect_id)])
        if stream.state.app == self.app:
            await self._note_caller(stream, member, on_effect.HEARD)

    async def _note_caller(self, stream: Stream[Key], member: str, kind: Kind[By]) -> None:
        """A keyless call whose caller has `missed` the outcome is joined by the next like it."""

        def decide(draft: Draft) -> None:
            draft.add(stream, sharing.caller_note(draft.state(stream), member, kind))

        await self._store.change([stream], decide, fenced=False)

    async def reject_result(self, effect_id: str, result: Json, why: str) -> None:
        """Asks again for the result of an effect, since the one that a person gave is of no use."""
        stream = self._store.key(effect_id)

        def decide(draft: Draft) -> None:
            draft.add(stream, evidence.misfit(draft.state(stream)[effect_id], result, why))

        with contextlib.suppress(Held):
            await self._store.refresh([stream])
            await self._store.change([stream], decide, fenced=False)

    async def _take_back(
        self, stream: Stream[Key], effect: Effect, member: str, mine: Permit | None
    ) -> None:
        if mine:
            mine.release()

        def decide(draft: Draft) -> None:
            current = draft.state(stream)[effect.id]
            if mine:
                reply = Reply("not_sent", "the database was away, and its caller was told so")
                draft.add(stream, evidence.observed(current, 1, reply, draft.now.latest))
            if member in current.members and not current.resolved:
                draft.add(stream, on_effect.WITHDRAWN(effect.id, {"by": member}))

        await self._store.change([stream], decide, fenced=False)

    async def join(
        self,
        stream: Stream[Key],
        name: str,
        request: Request,
        member: str,
        others: Sequence[Stream[Any]],
        enter: Callable[[Draft, Callable[[], Record]], str],
        workflow: Workflow | None,
        send: bool = True,
        extra: ExtraWrite | None = None,
        rests_on: EarlyAnswer | None = None,
        is_nested: bool = False,
    ) -> tuple[Effect, Permit | None]:
        """The effect that `enter` joined, and a permit if its first attempt is ours to make."""
        if extra:
            others = [*others, extra.stream]

        def decide(draft: Draft) -> tuple[Effect, bool] | str:
            if request.contract.expires_in:
                draft.add(stream, sharing.lapse(draft.state(stream).latest, draft.now))
            key = draft.state(stream)
            known = len(key.effects)
            if obstacle := sharing.obstacle(key):
                return obstacle.id
            until = self._dispatcher.until(draft.now, request.contract.timeout) if permit else None
            brakes = self._store.brakes.state
            doubt = brakes.latest and (
                brakes.over(workflow.begun) if workflow else brakes.quarantine
            )
            if braked := doubt or (brakes.paused and self._is_paused(request)):
                until = None

            def joining() -> Record:
                record = sharing.join(key, name, self.app, request, member, until)
                return quarantine.renumbered(brakes, key, record) if brakes.latest else record

            id = enter(draft, joining)
            is_new = len(draft.state(stream).effects) > known
            if is_new and doubt:
                draft.add(stream, quarantine.of_new(doubt, draft.state(stream)[id], workflow))
            elif is_new and can_queue and not (permit or braked):
                key = draft.state(stream)
                step = steps.next_step(key, key[id], draft.now)
                if step and step.action == "send" and step.at <= draft.now.earliest:
                    self._dispatcher.put_off(draft, stream, key[id])
            effect = draft.state(stream)[id]
            if extra:
                extra.add(draft, stream, effect, is_new)
            return effect, is_new and bool(effect.attempts)

        change = (rests_on or self._store).change
        code = self._code.tools.get(request.contract.tool) if send else None
        while True:
            limiter = self._dispatcher.limiter
            permit = limiter.at_once(code.contract, request.tenant, is_nested) if code else None
            can_queue = False
            if code and not permit:
                can_queue = code.can("send", None)
                permit = await self._await_turn(code, request.tenant, can_queue)
            joined: tuple[Effect, bool] | str = ""
            try:
                joined = await change([stream, *others], decide)
            finally:
                if permit and (isinstance(joined, str) or not joined[1]):
                    permit.release()
            if not isinstance(joined, str):
                break
            await self.outcome(stream, joined, workflow.id if workflow else None)
        if workflow:
            self.shared.joined(stream)
        return joined[0], permit if joined[1] else None

    async def _await_turn(
        self, code: ToolCode, tenant: str | None, can_queue: bool
    ) -> Permit | None:
        """What only its caller can send must not be left in a queue, so it waits here instead."""
        if self._dispatcher.backlog.has(code.contract.tool, tenant):
            return None
        patient = not can_queue and self._is_only_busy(code, tenant)
        limiter = self._dispatcher.limiter
        return await limiter.acquire(code.contract, tenant, math.inf if patient else IN_MEMORY)

    def _is_only_busy(self, code: ToolCode, tenant: str | None) -> bool:
        """Whether it is the default limit that stands in the way. That never fails a caller."""
        cooling = self._dispatcher.limiter.cooling(code.contract.tool, tenant)
        return not (cooling or code.contract.limits.are_shared)

    def _is_paused(self, request: Request) -> bool:
        return (self.app, request.contract.tool) in self._store.brakes.state.paused

    async def attend(
        self,
        stream: Stream[Key],
        effect: Effect,
        live: Any,
        mine: Permit | None,
        workflow_id: str | None,
        hidden: Secrets = NONE,
        early: EarlyAnswer | None = None,
    ) -> Effect:
        """Lends the caller's own objects to the effect, and sees it through to its outcome."""
        if live is not None:
            lend(stream, effect.id, live, hidden)
        if mine:
            await self._dispatcher.attempt(stream, effect, mine, early)
        return await self.outcome(stream, effect.id, workflow_id)

    async def outcome(self, stream: Stream[Key], effect_id: str, workflow_id: str | None) -> Effect:
        """The effect once it is at rest. Raises `Held` when waiting is over, or is pointless."""
        if not stream.fault and (effect := stream.state[effect_id]).resolved:
            return effect
        asked = self._lease.now().earliest
        # Whatever ends one caller's wait also ends that of all who came before it. So they stand
        # in line, and a record wakes only the first. Workflows and calls wait for other things.
        line = self._lines.setdefault((effect_id, workflow_id is None), asyncio.Lock())
        if line.locked() and not (stream.fault or self._dispatcher.awaits_reply(effect)):
            self._dispatcher.drive(stream)  # this caller may have lent what the effect lacked
        async with line:
            return await self._await_outcome(stream, effect_id, workflow_id, asked)

    async def _await_outcome(
        self, stream: Stream[Key], effect_id: str, workflow_id: str | None, asked: float
    ) -> Effect:
        checked = False
        while True:
            if stream.fault:
                await self._store.refresh([stream])
            key, now = stream.state, self._lease.now()
            effect = key[effect_id]
            step = None if effect.resolved else steps.next_step(key, effect, now)
            if step is None or (workflow_id and steps.is_settled_for_workflow(key, effect, now)):
                return effect
            ours = self._dispatcher.awaits_reply(effect)
            give_up = max(steps.held_at(effect, step), asked + effect.contract.wait)
            if effect.state == "sending":
                give_up = max(give_up, effect.attempts[-1].until)
            elif (
                steps.is_left_half_done(effect)
                or effect.dispute
                or (step is steps.HOLD and not ours)
            ):
                give_up = asked
            elif step.action == "send" and effect.contract.needs_run:
                lent = local(stream, effect_id)
                if not (lent and lent.live):  # only a run that is at its call can send it
                    give_up = steps.held_at(effect, step)
            pause, in_queue = give_up - now.earliest + 0.001, give_up == math.inf
            if in_queue or effect.deferred:
                code, waited = self._dispatcher.code_for(key, effect), now.earliest - asked
                ours = ours or in_queue  # the backlog takes it when its turn is near
                if in_queue and not (code and self._is_only_busy(code, effect.tenant)):
                    give_up = asked + effect.contract.wait
                if workflow_id and (not code or code.can("send", None)):
                    await self.leave_queue(
                        workflow_id, waited, _held(key, effect, now, workflow_id)
                    )
                    if stream.state is not key:
                        continue
                pause = min(give_up - now.earliest + 0.001, max(waited, RECHECK))
            if now.earliest < give_up:
                if not ours:
                    self._dispatcher.drive(stream)
                await self._store.changed(stream, pause)
                checked = False
            elif checked:
                raise _held(key, effect, now, workflow_id)
            else:
                await self._store.refresh([stream])
                checked = True

    def answer(self, stream: Stream[Key], effect: Effect) -> Answer:
        """A resolved effect's result, or its refusal raised."""
        name = sharing.describe
        if effect.state == "refused":
            then = "so its key is free for a corrected request"
            if effect.approval and effect.decided_by and not effect.attempts:
                then = "and is not to be asked for again unless that person agrees"
            refused = Refused(
                f"{name(effect)} was refused: {effect.refusal.removesuffix('.')}. It did not "
                f"happen, {then}.",
                effect_id=effect.id,
            )
            refused.reason = effect.refusal
            raise refused
        if effect.state == "uncertain":
            raise Uncertain(
                f"{name(effect)} answered with an error, and may have acted before that: "
                f"{effect.refusal.removesuffix('.')}.",
                effect_id=effect.id,
            )
        if effect.state != "confirmed":
            why = f": {effect.refusal}" if effect.suspicion and effect.refusal else ""
            error = Aborted(f"{name(effect)} was given up, and is {effect.state}{why}.")
            error.effect_id = effect.id
            raise error
        ours = local(stream, effect.id)
        if ours and ours.value and (effect.unstorable or not ours.handed_out):
            ours.handed_out = True
            return Answer(effect.result, effect.unstorable, ours.value)
        return Answer(effect.result, effect.unstorable, (), effect.vouched)


def _held(key: Key, effect: Effect, now: Now, workflow_id: str | None) -> Held:
    held = holds.as_error(holds.of_effect(key, effect, now), workflow_id)
    held._awaited = effect.id
    return held
