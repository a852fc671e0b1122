"""Declares the tools with their limits. Their calls take time, and some cannot be cancelled."""

import asyncio
from unittest import mock

from onceward import NotSent
from onceward._app.declare import limit_options

from ..mishaps import tools
from ..mishaps.host import here
from ..plan import TIMEOUT
from .plan import PER_WORKER


class Call(tools.Call):
    def _leave(self, fault):
        self._left = self._clock.now
        super()._leave(fault)

    def _arrive(self, fault):
        if self._order.hook == "send":
            order, took = self._order.args["order"], self._clock.now - self._left
            self._world.judge.limits.arrived(self._contract.tool, order, took)
        super()._arrive(fault)

    def _read(self, answer):
        reply = super()._read(answer)
        return reply._replace(retry_after=reply.retry_after * self._random.choice([1, 4, 12]))


async def _linger(world):
    """The rest of a call, once its reply has come."""
    is_slow = world.random.random() < 0.05
    end = world.clock.now + world.random.choice([0.7, 2] if is_slow else [0, 0.1, 0.25])
    while world.clock.now < end and not world.clock.stopped:
        try:
            await asyncio.sleep(end - world.clock.now + 1e-6)
        except asyncio.CancelledError:
            if not world.plan.threads:
                raise


async def _call(tool, order, receipt=None):
    site = here()
    with site.world.judge.limits.calling(site, tool, order):
        try:
            answer = await tools.request("send", tool, order, receipt)
        except NotSent as busy:
            await _linger(site.world)
            site.world.judge.limits.told_to_wait(site, tool, order, busy.retry_after)
            raise
        await _linger(site.world)
    return answer


def _declare(app, plan, tool):
    async def send(order: str) -> int:
        return await _call(tool, order)

    async def lookup(order: str):
        return await tools.request("lookup", tool, order)

    async def void(order: str):
        return await tools.request("void", tool, order)

    key = {} if tool == "post" else {"key": "order"}
    public = app.tool(send, name=tool, **key, **tools.options(plan, tool), **plan.limits[tool])
    tools.add_hooks(plan, tool, public, lookup, void)
    return public


def _add_undo(plan, tool, public):
    async def send(receipt: int, order: str) -> int:
        return await _call(tool, order, receipt)

    async def lookup(receipt: int, order: str):
        return await tools.request("lookup", tool, order)

    async def void(receipt: int, order: str):
        return await tools.request("void", tool, order)

    undo = public.undo(send, name=tool, **tools.options(plan, tool), **plan.limits[tool])
    tools.add_hooks(plan, tool, undo, lookup, void)


@mock.patch.object(limit_options, "PER_WORKER", PER_WORKER)
def declare_all(app, plan):
    @app.tool(read_only=True, timeout=TIMEOUT, wait=0.5, **plan.limits["look"])
    async def look(order: str) -> None:
        await _call("look", order)

    declared = {tool: _declare(app, plan, tool) for tool in ("charge", "mail", "post")}
    _add_undo(plan, "undo-charge", declared["charge"])
    return declared | {"look": look}
