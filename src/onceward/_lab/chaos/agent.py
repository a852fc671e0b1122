"""The people around a deal: its caller, who retries a deadlock's victim, and its approver."""

import asyncio
import contextlib
from typing import Any

import onceward as ow

from . import terms
from .client import Client
from .deals import CORRECTED_TO, Deal

POLL = 0.25


def lost_deadlock(status: ow.Status) -> bool:
    return status.state == "aborted" and "to end a deadlock" in (status.cause or "")


class Agent:
    """It runs in a worker, so faults strike it too."""

    def __init__(self, app: ow.App, provider: Client, workflow: Any, deal: Deal) -> None:
        self._app, self._provider, self._workflow, self._deal = app, provider, workflow, deal

    async def see_through(self, successor: bool) -> None:
        """A successor only makes sure that it has begun: taking over is left to the runtime."""
        deal = self._deal
        call = self._workflow.start if successor else self._workflow
        while call:
            with contextlib.suppress(ow.Unavailable):
                with contextlib.suppress(ow.Held, ow.Aborted):
                    await call(deal.id, deal)
                    if call is self._workflow:
                        return
                call = await self._watch()
                continue
            await asyncio.sleep(POLL)

    async def _watch(self) -> Any:
        """Returns what to call next, once the workflow has ended."""
        while self._deal.accounts or self._deal.function == "hire":
            status = await self._app.status(self._deal.workflow_id)
            if status.state in ("committed", "aborted", "residue"):
                return self._workflow.retry if lost_deadlock(status) else None
            for hold in status.holds:
                if hold.kind == "approval":
                    with contextlib.suppress(ow.Conflict):  # another caller has decided
                        await self._decide(hold)
            await asyncio.sleep(POLL)
        return None

    async def _decide(self, hold: ow.Hold) -> None:
        is_bill, twists = terms.step_of(hold.tool) == terms.PAY, self._deal.twists
        await self._provider.ask("sign", item=self._deal.item("bill" if is_bill else "desk"))
        if is_bill and "denied" in twists:
            await self._app.deny(hold.effect_id, by="the approver", reason="too dear")
        else:
            args = {"cents": CORRECTED_TO} if "corrected" in twists else None
            await self._app.approve(hold.effect_id, by="the approver", args=args)
