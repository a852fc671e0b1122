"""A program under test: workflows that require profiles, on the public API alone."""

import contextlib
import functools
from collections.abc import Awaitable, Callable
from typing import Any

import onceward as ow

from . import terms
from .deals import EAGER, NESTED, PROFILES, ROOMS, STRICT, VAN, Deal, Scene
from .supplier import Supplier
from .wares import Wares

# A partner may be in the queue for what the other holds, so the wait for it is short.
_PATIENCE = 0.6
_PATIENCE_WITHOUT_QUEUES = 30.0
_HEAD_START = 0.05


def _within_budget(staged: list[ow.Staged]) -> bool:
    return sum(item.quote or item.args["cents"] for item in staged) <= terms.BUDGET


class Market:
    """Unless `guarded`, no workflow requires a profile, stages, or declares a dependency."""

    def __init__(self, app: ow.App, supplier: Supplier, guarded: bool) -> None:
        self._app, self._supplier, self._guarded = app, supplier, guarded
        self._wares = Wares(app, supplier, guarded)
        self._nested = self._declare(NESTED, self._cater, ())
        self.workflows: dict[str, Any] = {}
        for function in ("trip", "party", "hire", "post", "tip", "lead", "follow", "swap"):
            for manner, profiles in PROFILES.items():
                name, body = f"{function}.{manner}", getattr(self, f"_{function}")
                self.workflows[name] = self._declare(name, body, profiles if guarded else ())
                if function == "trip":
                    self.workflows[name].check(_within_budget)

    def _declare(
        self, name: str, body: Callable[[Deal], Awaitable[str | None]], require: tuple[str, ...]
    ) -> Any:
        async def run(id: str, deal: Deal) -> str | None:
            result = await body(deal)
            if name != NESTED and deal.function not in ("trip", "hire", "follow"):
                await self._pay(deal)
            return result

        return self._app.workflow(name=name, key="id", require=require)(run)

    async def _send(self, deal: Deal, step: str, name: str, **more: Any) -> Any:
        """Stages whatever the deal's profiles forbid it to send at once."""
        tool = self._wares.tools[deal.kind, step]
        waits = deal.manner == STRICT or step in (terms.PAY, terms.OFFER)
        staged = self._guarded and waits and step not in terms.RESERVATIONS
        return await (tool.on_commit if staged else tool)(deal.item(name), **more)

    async def _pay(self, deal: Deal, **more: Any) -> None:
        await self._send(deal, terms.PAY, "bill", declined="declined" in deal.twists, **more)

    async def _meet(self, deal: Deal, when: str) -> None:
        patience = _PATIENCE if self._guarded else _PATIENCE_WITHOUT_QUEUES
        await self._wait(deal, f"{deal.scene}: {when}", patience)

    async def _wait(self, deal: Deal, place: str, patience: float) -> None:
        await self._supplier.provider.ask("meet", place=place, who=deal.id, patience=patience)

    async def _trip(self, deal: Deal) -> None:
        """No one price is over the budget, but their sum may be."""
        seat = terms.OPTION if "brief" in deal.twists else terms.SEAT
        await self._send(deal, seat, "flight", cents=900)
        await self._send(deal, terms.ROOM, "hotel", cents=400)
        if {"brief", "slow"} <= {*deal.twists}:
            await self._wait(deal, deal.id, terms.RESERVATIONS[seat])
        await self._pay(deal, cents=700 if "over budget" in deal.twists else 200)

    async def _party(self, deal: Deal) -> str:
        async def plan(room: str) -> str:
            taken = room == ROOMS[0] and "room taken" in deal.twists
            receipt = await self._send(deal, terms.SEAT, room, declined=taken)
            await self._send(deal, terms.OFFER, room, cites=(receipt,))
            return room

        branches = [functools.partial(plan, room) for room in ROOMS]
        choose = None if "first wins" in deal.twists else min
        room: str = await self._app.speculate(*branches, choose=choose)
        with contextlib.suppress(ow.Aborted):
            await self._nested(deal.id, deal)
        return room

    async def _cater(self, deal: Deal) -> None:
        await self._send(deal, terms.SEAT, "table")
        await self._send(deal, terms.ROOM, "kitchen")
        if "no food" in deal.twists:
            await self._send(deal, terms.SEAT, "cook", declined=True)

    async def _hire(self, deal: Deal) -> None:
        dear = 2 * terms.NEEDS_APPROVAL
        await self._send(deal, terms.OFFER, "letter")
        await self._send(deal, terms.ROOM, "desk", cents=dear * ("dear desk" in deal.twists))
        await self._pay(deal, cents=dear)

    async def _post(self, deal: Deal) -> None:
        for account in deal.accounts:
            while True:
                listed = await self._wares.read(account)
                if deal.scene is Scene.RACE:
                    await self._meet(deal, "read")
                with contextlib.suppress(ow.Stale):
                    await self._send(deal, terms.POST, account, on=account, cites=tuple(listed))
                    break
            if deal.scene is Scene.CROSSING:
                await self._meet(deal, "written")
        if deal.scene is Scene.DIRTY_READ:
            await self._be_seen(deal)

    async def _tip(self, deal: Deal) -> None:
        (account,) = deal.accounts
        await self._send(deal, terms.TIP, account, on=account)
        await self._meet(deal, "written")

    async def _lead(self, deal: Deal) -> None:
        await self._send(deal, terms.ROOM, "hall", on=deal.id, hollow=not deal.partner)
        if deal.scene is Scene.SHARED:
            await self._share(deal)
        elif deal.partner:
            await self._be_seen(deal)

    async def _share(self, deal: Deal) -> None:
        """The leader asks first, unless a fault delays it, and its van then rests on its hall."""
        await self._meet(deal, "ready")
        if deal.function == "follow":
            await self._wait(deal, deal.id, _HEAD_START)
        await self._wares.tools[deal.kind, terms.ROOM](VAN)
        await self._meet(deal, "asked")

    async def _swap(self, deal: Deal) -> None:
        """Each sends its own cart and then shares the other's, so they must commit together."""
        await self._send(deal, terms.ROOM, "cart")
        await self._meet(deal, "written")
        await self._wares.tools[deal.kind, terms.ROOM](deal.partners_cart)
        await self._meet(deal, "asked")

    async def _be_seen(self, deal: Deal) -> None:
        await self._meet(deal, "written")
        await self._meet(deal, "read")

    async def _follow(self, deal: Deal) -> None:
        if deal.scene is Scene.SHARED:
            await self._share(deal)
            return await self._pay(deal)
        await self._meet(deal, "written")
        if deal.accounts:
            seen = await self._wares.read(*deal.accounts)
        elif (seen := await self._wares.peek(deal.partner)) and self._guarded:
            await self._app.depend_on(f"lead.{EAGER}:{deal.partner}", wait=terms.WAIT)
        await self._meet(deal, "read")
        await self._pay(deal, cites=tuple(seen))
