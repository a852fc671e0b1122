"""Asks a provider what became of an effect, by a lookup, a void or a verify, and records that."""

from __future__ import annotations

import asyncio
import contextlib

from ..._core.effect import evidence, steps
from ..._core.effect.evidence import Reply
from ..._core.effect.key import Key
from ..._core.effect.state import Effect
from ..._core.records import on_effect
from ..._core.records.types import Now
from ..._core.safety import quarantine
from ..._core.workflow.outcome import Answer
from ..ports import ToolCode
from ..store import Store
from ..stream import Draft, Stream
from . import disputes
from .circuit_breaker import CircuitBreaker
from .invoke import Invocation, Timeouts
from .local_objects import keep, masked, order_for


class Hooks:
    def __init__(self, store: Store, timeouts: Timeouts, pauses: CircuitBreaker) -> None:
        self._store, self._lease = store, store.lease
        self._timeouts, self._pauses = timeouts, pauses

    async def look(self, stream: Stream[Key], effect_id: str, hook: str, code: ToolCode) -> None:
        def prepare(draft: Draft) -> Effect | None:
            key = draft.state(stream)
            step = steps.next_step(key, key[effect_id], draft.now)
            if not step or step.action != hook or step.at > draft.now.earliest:
                return None
            if hook == "void" and not key[effect_id].barred:
                draft.add(stream, on_effect.VOIDING(effect_id, {}))
            return draft.state(stream)[effect_id]

        if before := await self._store.change([stream], prepare):
            await self.ask(stream, before, hook, code)

    async def ask(self, stream: Stream[Key], before: Effect, hook: str, code: ToolCode) -> None:
        effect_id = before.id
        began = self._lease.now().earliest
        call = Invocation(before.contract.timeout, lambda: True)
        reply, value = await call.first(code, order_for(stream, before, hook, call), self._timeouts)
        span = Now(began, self._lease.now().latest)
        keep(stream, before, reply, value)
        reply = masked(stream, effect_id, reply)

        def record(draft: Draft) -> None:
            effect = draft.state(stream)[effect_id]
            if hook == "verify":
                draft.add(stream, evidence.verified(effect, reply, span))
            else:
                draft.add(stream, evidence.looked(before, effect, hook, reply, span))

        while True:
            with contextlib.suppress(disputes.Postponed):
                await disputes.record(self._store, stream, effect_id, record)
                break
            await asyncio.sleep(self._lease.seconds / 2)  # nobody would ask for this answer again
        if reply.seen == "confirmed":
            await self._pauses.count(stream.state, stream.state[effect_id], reply.seen)

    async def survey(self, stream: Stream[Key], effect_id: str, code: ToolCode) -> None:
        """Looks for a quarantined effect, or for its undo, under each id that it may have had."""
        before, began = stream.state[effect_id], self._lease.now().earliest
        answers: dict[str, Reply] = {}
        for id in (quarantine.asked_id(before), *quarantine.later_ids(before)):
            call = Invocation(steps.surveyed_contract(before).timeout, lambda: True)
            order = order_for(stream, before, "lookup", call)._replace(sent_id=id)
            if before.outcome:
                order = order._replace(undoes=Answer(before.result))
            answers[id], _ = await call.first(code, order, self._timeouts)
            if answers[id].seen != "absent":
                break
        span = Now(began, self._lease.now().latest)

        def record(draft: Draft) -> None:
            draft.add(stream, quarantine.surveyed(draft.state(stream), before, answers, span))

        await self._store.change([stream], record)
