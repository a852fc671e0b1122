"""Calls of read-only tools and of quotes, which leave no record of their own."""

from __future__ import annotations

import asyncio
import itertools
import math
from collections.abc import Callable
from typing import Any

from ..._core.effect import steps
from ..._core.effect.evidence import Reply
from ..._core.errors import Refused
from ..._core.records.identity import Request
from ..._core.safety import secrets
from ..._core.workflow import failures
from ..._core.workflow.outcome import Answer
from ..._tasks import Tasks
from ..ports import Call, Code, Order, ToolCode
from .dispatch import Dispatcher
from .invoke import Invocation

TRIES = 3


class Reads:
    """`name` gives a new id for a request."""

    def __init__(
        self, code: Code, dispatcher: Dispatcher, tasks: Tasks, name: Callable[[Request], str]
    ) -> None:
        self._code, self._tasks, self._name = code, tasks, name
        self._limiter, self._timeouts = dispatcher.limiter, dispatcher.timeouts

    async def read(self, call: Call, hook: str = "send") -> Answer:
        """Calls a read-only tool, or a quote. That changes nothing, so a failure is tried again."""
        contract, key, args, *_ = call.request
        call.patience = float("inf")
        code, id = self._code.tools[contract.tool], self._name(call.request)
        for number in itertools.count(1):
            order = Order(hook, id, number, key, args, None, call.live, bool)
            reply, value = await self._read_once(code, order._replace(tenant=call.request.tenant))
            if reply.seen == "confirmed":
                return Answer(reply.result, reply.unstorable, (value,))
            raised = isinstance(value, BaseException)
            nature = failures.nature_in_step(value) if raised else "passing"
            if hidden := secrets.of(call.request):
                reply, value = reply._replace(note=hidden.text(reply.note)), None
            if reply.seen == "refused":
                raise Refused(reply.note, effect_id=id)
            if number == TRIES or reply.retry_after > contract.wait:
                break
            await asyncio.sleep(max(steps.BACKOFF.after(number), reply.retry_after))
        what = contract.tool if hook == "send" else f"The {hook} of {contract.tool}"
        error = failures.ReadFailed(
            f"{what} failed: {reply.note}. It only reads, so it can be repeated."
        )
        error.nature = nature
        raise error from (value if isinstance(value, Exception) and not reply.masked else None)

    async def _read_once(self, code: ToolCode, order: Order) -> tuple[Reply, Any]:
        limiter, contract, permit = self._limiter, code.contract, None
        if order.hook == "send":
            if (cooling := limiter.cooling(contract.tool, order.tenant)) > contract.wait:
                note = f"its provider has asked for no requests for {cooling:.0f} seconds"
                return Reply("not_sent", note, retry_after=cooling), None
            permit = await limiter.acquire(contract, order.tenant, math.inf)
        invocation = Invocation(contract.timeout, permit.start if permit else lambda: True)
        order = order._replace(may_start=invocation.may_start)

        def ended(_: object = None) -> None:
            if invocation.last:
                limiter.cool(contract, order.tenant, invocation.last[0])
            if permit:
                permit.release()

        try:
            return await invocation.first(code, order, self._timeouts)
        finally:
            if invocation.last:
                ended()
            elif permit:
                self._tasks.spawn(invocation.end()).add_done_callback(ended)
