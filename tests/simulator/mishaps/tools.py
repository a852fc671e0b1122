"""Declares a release's tools. Their requests travel to the provider as those of the grid do."""

import asyncio
from typing import Literal

import onceward
from onceward._core.records.identity import effect_id_in
from onceward._core.workflow.outcome import Answer
from onceward._runtime.ports import Order
from onceward._tasks import settle

from .. import tools
from ..plan import KINDS, TIMEOUT
from .host import here
from .plan import RENAMED, TOOLS

Carrier = Literal["post", "express"]
NO_RESULT = {"absent": onceward.ABSENT, "pending": onceward.PENDING, "partial": onceward.PARTIAL}


class Call(tools.Call):
    def _send(self, fault):
        answer = super()._send(fault)
        if self._contract.tool in self._world.may_need_a_person:
            self._world.may_need_a_person.add(self._contract.tool + RENAMED)
        return answer


async def request(hook, tool, order, receipt=None):
    site, attempt = here(), onceward.current()
    order = site.world.judge.name_at_provider(tool, order, effect_id_in(attempt.effect_id))
    undoes = None if receipt is None else Answer(receipt)
    sent = (hook, attempt.effect_id, attempt.number, attempt.key, {"order": order})
    replied = site.process.create_future()
    call = site.world.Call(
        site,
        site.world.plan.contract(tool),
        Order(*sent, undoes, None, lambda: True),
        lambda reply, _: settle(replied, reply),
    )
    if hook == "send":
        site.faults.strike(site, tool, "start")
    call.begin()
    try:
        reply = await replied
    except asyncio.CancelledError:
        call.cancel()
        raise
    if reply.seen == "refused":
        raise onceward.Refused(reply.note, stored=reply.stored)
    if reply.seen == "not_sent":
        raise onceward.NotSent(reply.note, retry_after=reply.retry_after)
    if reply.seen == "unknown":
        raise ConnectionError(reply.note)
    return NO_RESULT.get(reply.seen, reply.result)


def _sender(plan, release, tool):
    """The function of a tool. A caller passes no more than `order` and `amount`."""
    usual = "express" if release.change == "changed default" else "post"

    async def send(order, amount, by):
        site = here()
        if not isinstance(amount, int) or by not in ("post", "express"):
            site.world.judge.problems.append(f"misfit: {tool} was given {amount!r} and {by!r}")
        if (release.change, plan.changed) == ("effect kills", tool):
            delay = site.world.random.choice([0, 0.002])  # its request may have left by then
            site.process.call_later(delay, site.world.take_down, site, f"book:{order}")
            await asyncio.sleep(0.001)
        return await request("send", tool, order)

    async def plain(order: str, amount: int, by: Carrier = usual) -> int:
        return await send(order, amount, by)

    async def extended(order: str, amount: int, by: Carrier = usual, note: str = "") -> int:
        return await send(order, amount, by)

    return extended if release.change == "optional parameter" else plain


def options(plan, tool):
    declared = KINDS[plan.kinds[tool]].declared
    names = declared.keys() & {"idempotent", "dedupes_for", "settles_in"}
    return {"timeout": TIMEOUT, "wait": 0.5, **{name: declared[name] for name in names}}


def add_hooks(plan, tool, public, lookup, void):
    contract = plan.contract(tool)
    if contract.lookup:
        public.lookup(lookup, retained_for=contract.retained_for)
    if contract.void:
        public.void(void)


def _add_undo(plan, undo, public):
    async def send(receipt: int, order: str) -> int:
        return await request("send", undo, order, receipt)

    async def lookup(receipt: int, order: str):
        return await request("lookup", undo, order)

    async def void(receipt: int, order: str):
        return await request("void", undo, order)

    add_hooks(plan, undo, public.undo(send, name=undo, **options(plan, undo)), lookup, void)


def declare(app, plan, release, tool, name, keyed):
    async def lookup(order: str):
        return await request("lookup", tool, order)

    async def void(order: str):
        return await request("void", tool, order)

    terms = options(plan, tool) | ({"key": "order"} if keyed else {})
    if tool == "charge" and plan.approvals:
        terms["approval"] = lambda order: order in plan.approvals
    public = app.tool(_sender(plan, release, tool), name=name, **terms)
    add_hooks(plan, tool, public, lookup, void)
    if plan.contract(tool).undo:
        _add_undo(plan, f"undo-{tool}", public)
    return public


def declare_all(app, plan, release):
    """Each tool by its name. Mended code has a renamed one under both."""
    names = {tool: tool for tool in TOOLS if tool != "wrap" or plan.change == "effect added"}
    if plan.change == "renamed tool" and (release.mended or release.change == plan.change):
        names[plan.changed + RENAMED] = plan.changed
        if not release.mended:
            del names[plan.changed]
    return {
        name: declare(app, plan, release, tool, name, tool not in plan.keyless)
        for name, tool in names.items()
    }
