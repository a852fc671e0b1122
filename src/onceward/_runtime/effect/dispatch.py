"""Moves effects on: sends, looks up and voids as the rules allow, and records what is seen."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import logging
import math
from collections.abc import Awaitable
from typing import Any

from ..._core.effect import evidence, sharing, steps
from ..._core.effect.evidence import Reply
from ..._core.effect.key import Key
from ..._core.effect.state import Effect
from ..._core.errors import Held, Unavailable
from ..._core.records import on_effect
from ..._core.records.identity import stream_called
from ..._core.records.types import Now, Write
from ..._core.safety import quarantine
from ..._core.safety.holds import ABANDONED
from ..._core.workflow.mishap import CRASHES, is_deadly
from ..._tasks import Tasks
from ..early_answer import EarlyAnswer
from ..ports import Code, ToolCode
from ..store import Store
from ..stream import Draft, Stream
from ..suspects import Suspects
from . import disputes
from .backlog import Backlog
from .circuit_breaker import CircuitBreaker
from .gate import Permit
from .hooks import Hooks
from .invoke import Invocation, Timeouts
from .limiter import IN_MEMORY, Limiter
from .local_objects import keep, local, masked, order_for

log = logging.getLogger("onceward")

NEAR = 1.0  # a step that is further off is left to whichever worker sweeps it up
AFTER_UNKNOWN = 1.0  # for which such a call keeps its permit, so that a pause comes first


class Dispatcher:
    def __init__(self, app: str, store: Store, code: Code, tasks: Tasks) -> None:
        self.stopping = False
        self.in_flight = 0  # attempts that are under way, or whose reply is yet to be written
        self.driven: set[Stream[Key]] = set()
        self.timeouts = Timeouts()
        self.pauses = CircuitBreaker(store)
        self.limiter = Limiter(app, store, tasks)
        take_up = functools.partial(self.drive, swept=True)
        self.backlog = Backlog(app, store, code, self.limiter, take_up, self.driven.__contains__)
        self.suspects = Suspects(store.lease.seconds)
        self._hooks = Hooks(store, self.timeouts, self.pauses)
        self._store = store
        self._lease = store.lease
        self._code = code
        self._tasks = tasks
        self._unrecorded: set[tuple[str, int]] = set()  # attempts whose end only we will see

    def until(self, now: Now, timeout: float) -> float:
        """An attempt must start within half a lease of its record, which bounds its end."""
        return now.latest + self._lease.seconds / 2 + timeout

    def awaits_reply(self, effect: Effect) -> bool:
        return any((effect.id, attempt.number) in self._unrecorded for attempt in effect.attempts)

    def drive(self, stream: Stream[Key], swept: bool = False) -> None:
        if stream not in self.driven and not self.stopping:
            self.driven.add(stream)
            self._tasks.spawn(self._drive(stream, swept))

    async def _drive(self, stream: Stream[Key], swept: bool) -> None:
        try:
            if swept:
                await self._store.refresh([stream])
            before = stream.head
            able = await self._act_while_due(stream, swept)
        finally:
            self.driven.discard(stream)
        if able is None:
            return
        if swept and not able:
            await self._pass_on(stream)
        elif swept and stream.head == before:
            await self._store.reindex(stream)

    async def _act_while_due(self, stream: Stream[Key], swept: bool) -> bool | None:
        """False if the next step needs something that this process lacks; None if it is put off."""
        while not self.stopping:
            await self.record_losses(stream)
            now = self._lease.now()
            plan = steps.plan(stream.state, now)
            if not plan:
                break
            effect, step = min(plan, key=lambda planned: planned[1].at)
            code = self.code_for(stream.state, effect)
            if code and effect.contract.under(code.contract) != effect.contract:
                await self._amend(stream, effect.id, code)
                continue
            if effect.in_queue and not code and swept:
                await self._unqueue(stream, effect.id)
                continue
            if code and self._is_new_to(effect):
                step = steps.next_step(stream.state, effect, now, new_code=True) or step
            if step.at == math.inf:
                break
            delay, hook = step.at - now.earliest, step.action
            if hook == "send" and effect.partial:
                hook = "complete"
            elif hook == "survey":
                code, hook = code.undo_code if code and effect.outcome else code, "lookup"
            if code is None or not self._can(stream, effect, code, hook):
                # Workers that lack the tool altogether are not handed its effects again.
                original = stream.state.undone_by(effect) or effect
                return delay > NEAR or original.contract.tool not in self._code.tools
            if delay > NEAR and code.can(hook, None) and not self._is_new_to(effect):
                break
            if delay > 0:
                await self._store.changed(stream, max(delay, 0.001))
                if stream.fault:
                    break
            elif step.action == "send":
                async with self._turn_of(effect):
                    later = await self._send(stream, effect, code)
                if later == math.inf:
                    break
                if later is not None:
                    await self._store.ledger.postpone(stream.name, later, None)
                    return None
            elif step.action == "survey":
                await self._hooks.survey(stream, effect.id, code)
            else:
                await self._hooks.look(stream, effect.id, step.action, code)
        return True

    def _turn_of(self, effect: Effect) -> contextlib.AbstractAsyncContextManager[None]:
        last_try = len(effect.losses) >= CRASHES - 1 and self._code.version()
        return (
            self.suspects.alone("effect", effect.members) if last_try else contextlib.nullcontext()
        )

    def _is_new_to(self, effect: Effect) -> bool:
        """Code that it has not taken down yet gets one try, which no other worker may use."""
        return effect.crashed and not is_deadly(self._code.version(), effect.losses)

    def code_for(self, key: Key, effect: Effect) -> ToolCode | None:
        original = key.undone_by(effect)
        code = self._code.tools.get((original or effect).contract.tool)
        return code.undo_code if code and original else code

    def _can(self, stream: Stream[Key], effect: Effect, code: ToolCode, hook: str) -> bool:
        ours, original = local(stream, effect.id), stream.state.undone_by(effect)
        if original and original.unstorable and not (ours and ours.value):
            return False
        return code.can(hook, ours.live if ours else None)

    async def _pass_on(self, stream: Stream[Key]) -> None:
        """A re-run of a waiting workflow brings the arguments that are not stored."""
        now, latest = self._lease.now().earliest, stream.state.latest
        await self._store.reindex(stream)
        pause = steps.BACKOFF.lasting(now - latest.created) if latest else 0
        await self._store.ledger.postpone(stream.name, now + pause, None)
        if waiters := [*map(stream_called, stream.state.waiters)]:
            await self._store.ledger.append(Write([], waiters, now, self._lease.epoch, False))

    async def _unqueue(self, stream: Stream[Key], effect_id: str) -> None:
        """No worker has its tool any more, so it becomes a hold like any effect that is unsent."""

        def decide(draft: Draft) -> None:
            if draft.state(stream)[effect_id].in_queue:
                draft.add(stream, on_effect.UNQUEUED(effect_id, {}))

        await self._store.change([stream], decide)

    async def _amend(self, stream: Stream[Key], effect_id: str, code: ToolCode) -> None:
        def decide(draft: Draft) -> None:
            old = draft.state(stream)[effect_id].contract
            if (new := old.under(code.contract)) != old:
                draft.add(stream, on_effect.AMENDED(effect_id, {"contract": new.stored}))

        await self._store.change([stream], decide)

    async def record_losses(self, stream: Stream[Key]) -> None:
        """Records as unknown each attempt whose worker's lease has ended. It takes no code."""
        if expired := await self.expired(stream.state):
            await self._store.change(
                [stream], lambda draft: self.draft_losses(draft, stream, expired), fenced=False
            )

    async def expired(self, key: Key) -> dict[int, float]:
        epochs = {
            attempt.epoch
            for effect in key
            for attempt in effect.attempts
            if attempt.ended is None and (effect.id, attempt.number) not in self._unrecorded
        }
        return {e: at for e in epochs if (at := await self._lease.expiry(e)) is not None}

    def draft_losses(self, draft: Draft, stream: Stream[Key], expired: dict[int, float]) -> None:
        for effect in list(draft.state(stream)):
            for attempt in effect.attempts:
                if attempt.ended is None and attempt.epoch in expired:
                    draft.add(stream, evidence.lost(effect, attempt, expired[attempt.epoch]))

    def draft_marks(self, draft: Draft, stream: Stream[Key]) -> None:
        """What this process's code marks as secret is hidden in earlier effects too."""
        for effect in list(draft.state(stream)):
            code, old = self.code_for(stream.state, effect), effect.contract
            if code and (new := old.hiding(code.contract.secret)) is not old:
                draft.add(stream, on_effect.AMENDED(effect.id, {"contract": new.stored}))

    async def _send(self, stream: Stream[Key], effect: Effect, code: ToolCode) -> float | None:
        """Returns when to try again, if its tool is paused or busy: never, if it is queued."""
        permit = None
        if not self.pauses.holds_back(stream.state.app, effect, self._lease.now()):
            patience = min(IN_MEMORY, effect.contract.wait / 2)  # lest it count as a hold
            urgent = bool(effect.attempts)
            patience = self._lease.seconds / 2 if effect.queued or urgent else patience
            patience = patience if code.can("send", None) else math.inf  # nobody else could send it
            permit = await self.limiter.acquire(code.contract, effect.tenant, patience, urgent)
        try:
            decided = None if self.stopping else await self._begin(stream, effect.id, bool(permit))
            if permit and isinstance(decided, Effect):
                granted, permit = permit, None
                await self.attempt(stream, decided, granted)
        finally:
            if permit:
                permit.release()
        return None if isinstance(decided, Effect) else decided

    async def _begin(
        self, stream: Stream[Key], effect_id: str, permitted: bool
    ) -> Effect | float | None:
        """Records the next attempt, if that is due. Otherwise as `_send`."""
        brakes = self._store.brakes

        def decide(draft: Draft) -> Effect | float | None:
            key = draft.state(stream)
            draft.add(stream, quarantine.of_known(self._store.brakes.state, key, key[effect_id]))
            for record in sharing.too_late(draft.state(stream)[effect_id], draft.now):
                draft.add(stream, record)
            key = draft.state(stream)
            step = steps.next_step(key, key[effect_id], draft.now, self._is_new_to(key[effect_id]))
            if not step or step.action != "send" or step.at > draft.now.earliest:
                return None
            if not (permitted or self.pauses.holds_back(key.app, key[effect_id], draft.now)):
                return self.put_off(draft, stream, key[effect_id])
            if (later := self.pauses.admit(draft, stream, key[effect_id])) is not None:
                return later
            until = min(step.by, self.until(draft.now, key[effect_id].contract.timeout))
            body: on_effect.Attempt = {"until": until}
            if key[effect_id].partial:
                code = self.code_for(key, key[effect_id])
                if not (code and self._can(stream, key[effect_id], code, "complete")):
                    return None
                body["completes"] = True
            if key[effect_id].crashed:
                draft.add(stream, on_effect.CONTINUED(effect_id, {}))
            if key[effect_id].losses:
                body["code"] = self._code.version()
            draft.add(stream, on_effect.ATTEMPT(effect_id, body))
            return draft.state(stream)[effect_id]

        streams: list[Stream[Any]] = [stream, brakes] if brakes.state.paused else [stream]
        return await self._store.change(streams, decide)

    def put_off(self, draft: Draft, stream: Stream[Key], effect: Effect) -> float:
        """For an effect with no permit. One that has been tried backs off instead of queueing."""
        if not effect.attempts:
            draft.add(stream, None if effect.queued else on_effect.QUEUED(effect.id, {}))
            return math.inf
        now, cooling = draft.now.earliest, self.limiter.cooling(effect.contract.tool, effect.tenant)
        return now + (cooling or steps.BACKOFF.lasting(now - (effect.troubled or now)))

    async def attempt(
        self, stream: Stream[Key], effect: Effect, permit: Permit, early: EarlyAnswer | None = None
    ) -> None:
        """Makes the effect's last attempt, which this process has just made durable.

        Returns once its reply, or its timeout, is recorded.
        """
        self._unrecorded.add((effect.id, len(effect.attempts)))
        self.in_flight += 1
        try:
            await self._attempt(stream, effect, permit, early)
        except BaseException:
            permit.release()
            raise
        finally:
            self.in_flight -= 1

    async def _attempt(
        self, stream: Stream[Key], effect: Effect, permit: Permit, early: EarlyAnswer | None
    ) -> None:
        attempt, lease = effect.attempts[-1], self._lease
        start_by = attempt.until - effect.contract.timeout

        def allowed() -> bool:
            in_time = lease.holds(attempt.epoch) and lease.now()[1] <= start_by
            return in_time and not self.stopping and permit.start()

        def extend(seconds: float, idle: bool) -> Awaitable[bool]:
            return self._extend(stream, effect.id, attempt.number, seconds, idle)

        call = Invocation(effect.contract.timeout, allowed, extend)
        code = self.code_for(stream.state, effect)
        if code is None:
            raise LookupError(f"an attempt at {effect.id} was begun without its tool")
        hook = "complete" if attempt.number in effect.completions else "send"
        order = order_for(stream, effect, hook, call, early, lambda: start_by - lease.now().latest)
        reply, value = await call.first(code, order, self.timeouts)
        ended = lease.now().latest if call.last else None
        self.limiter.cool(code.contract, effect.tenant, reply)
        if reply.seen != "unknown":
            permit.release()
        await self._observe(stream, effect, reply, value, ended, early)
        if ended is None:
            self._tasks.spawn(self._late(stream, effect, call, permit, code, early))
        if reply.seen == "unknown" and not (ended is None and permit.epoch):
            call.loop.call_later(AFTER_UNKNOWN, permit.release)

    async def _extend(
        self, stream: Stream[Key], effect_id: str, number: int, seconds: float, idle: bool
    ) -> bool:
        """Moves an attempt's `until`, so that every process knows how long it may yet run."""

        def decide(draft: Draft) -> bool:
            effect = draft.state(stream)[effect_id]
            attempt = effect.attempts[number - 1]
            ours = self._lease.holds(attempt.epoch) and attempt.ended is None
            if self.stopping or not (ours and attempt.open) or effect.quarantined:
                return False
            until = self.until(draft.now, seconds)
            draft.add(
                stream,
                on_effect.EXTENDED(effect_id, {"attempt": number, "until": until, "idle": idle}),
            )
            return True

        try:
            return await self._store.change([stream], decide)
        except (Held, Unavailable):
            return False

    async def _late(
        self,
        stream: Stream[Key],
        effect: Effect,
        call: Invocation,
        permit: Permit,
        code: ToolCode,
        early: EarlyAnswer | None,
    ) -> None:
        reply, value = await call.end()
        self.limiter.cool(code.contract, effect.tenant, reply)
        permit.release()
        await self._observe(stream, effect, reply, value, self._lease.now().latest, early)

    async def _observe(
        self,
        stream: Stream[Key],
        effect: Effect,
        reply: Reply,
        value: Any,
        ended: float | None,
        early: EarlyAnswer | None = None,
        after: float = 0.0,
    ) -> None:
        """Needs no lease: a fenced worker's reply is proof all the same."""
        number, reply = len(effect.attempts), masked(stream, effect.id, reply)

        def decide(draft: Draft) -> None:
            current = draft.state(stream)[effect.id]
            if ended is not None or current.attempts[number - 1].ended is None:
                draft.add(stream, evidence.observed(current, number, reply, ended))
                if reply.misfit == "result" and (original := draft.state(stream).undone_by(effect)):
                    draft.add(stream, evidence.misfit(original, reply.result, reply.note))

        keep(stream, effect, reply, value)
        early = early if early and early.is_given else None
        if early and (ours := local(stream, effect.id)):
            ours.handed_out = True
        told = reply.seen == "unknown" and stream.state[effect.id].attempts[number - 1].seen
        self.in_flight += 1
        try:
            if after:
                await asyncio.sleep(after)
            if not (early and await early.offer(decide)):
                await disputes.record(self._store, stream, effect.id, decide)
        except (Held, Unavailable) as error:
            if stream.fault == ABANDONED:
                log.error("The ledger has lost %s, which was %s.", effect.id, reply.seen)
                return self._unrecorded.discard((effect.id, number))
            log.error("The outcome of %s is kept until it can be written. %s", effect.id, error)
            later = self._lease.seconds / 2
            self._tasks.spawn(self._observe(stream, effect, reply, value, ended, after=later))
            return
        finally:
            self.in_flight -= 1
        if ended is not None:
            self._unrecorded.discard((effect.id, number))
        if stream.state.busy:
            self.drive(stream)
        calm = not (self.pauses.unknowns or self._store.brakes.state.paused)
        if not told and not (calm and reply.seen == "confirmed"):
            await self.pauses.count(stream.state, stream.state[effect.id], reply.seen)

    async def inquire(self, stream: Stream[Key], effect_id: str) -> Effect:
        """Asks the lookup, if there is one, whether a tool had acted before its own error."""
        effect = stream.state[effect_id]
        code, give_up = self.code_for(stream.state, effect), self._lease.now().earliest
        give_up += effect.contract.wait
        while code and effect.contract.lookup and not effect.pruned and (erred := effect.erred):
            if not self._can(stream, effect, code, "lookup"):
                break
            began, settled = self._lease.now().earliest, steps.settles(effect, erred)
            await self._hooks.ask(stream, effect, "lookup", code)
            effect = stream.state[effect_id]
            if not (effect.erred and began < settled <= give_up):
                break
            await asyncio.sleep(max(settled - self._lease.now().earliest, 0) + 0.001)
        return effect
