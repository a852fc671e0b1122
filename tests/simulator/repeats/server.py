"""The servers. They keep their own record of what they did, and honour their contracts."""

import asyncio
from typing import NamedTuple

from onceward._tasks import settle

from ..plan import SETTLES_IN, TIMEOUT


class Act(NamedTuple):
    wish: str  # only the judge knows that
    what: str
    id: str | None  # of its effect
    receipt: str


class UpstreamError(Exception):
    """The server's own answer, which says nothing of whether it has acted."""


class Servers:
    def __init__(self, world):
        self.acts = []
        self._world = world

    async def write(self, site, wish, id):
        """Gives the receipt. What has left goes on, whatever becomes of its sender."""
        world, random, reply = self._world, self._world.random, site.process.create_future()
        fault = world.faults.for_request(site, wish)
        world.note(f"{site.process.name} sends {wish.id} as {id}: {fault or 'no fault'}")
        lands = random.uniform(0.2, 0.95) * TIMEOUT if fault == "slow to act" else world.latency()
        answers = lands + world.latency()
        if fault == "slow to reply":
            answers += random.uniform(0.5, 8) * TIMEOUT
        elif fault == "errs, and acts later":
            lands = answers + random.uniform(0, 0.95) * (SETTLES_IN - TIMEOUT)
        receipts = []
        if fault not in ("errs before acting", "request lost"):
            at = world.clock.now + lands
            world.landings[id or ""] = max(at, world.landings.get(id, 0))
            world.clock.at(at, lambda: receipts.append(self._act(wish, id)))
        site.process.call_later(answers, settle, reply, None)
        site.calls[reply] = id or ""
        try:
            await reply
        finally:
            del site.calls[reply]
        if fault in ("request lost", "reply lost"):
            raise ConnectionError("the connection broke")
        if fault and fault.startswith("errs"):
            raise UpstreamError("the upstream timed out")
        return receipts[0]

    def _act(self, wish, id):
        if wish.tool.has("dedupe") and id and (receipt := self.receipt_of(id)):
            return receipt
        wish = self._world.judge.beneficiary(wish)
        self.acts.append(act := Act(wish.id, wish.what, id, f"receipt-{len(self.acts) + 1}."))
        self._world.note(f"the server acts: {act}")
        self._world.judge.acted(wish)
        return act.receipt

    def receipt_of(self, id):
        return next((act.receipt for act in self.acts if act.id == id), None)

    async def find(self, id):
        await asyncio.sleep(self._world.latency())
        receipt = self.receipt_of(id)
        await asyncio.sleep(self._world.latency())
        return receipt
