"""The tools that deals use, for each kind of provider, on the public API alone."""

from typing import Any

import onceward as ow

from . import terms
from .provider import Request
from .supplier import CONTRACTS, TIMES, Supplier

_PROTECTIONS: dict[str, dict[str, Any]] = {
    terms.OFFER: {"visible": True},
    terms.POST: {"resource": "{on}"},
    terms.TIP: {"resource": "{on}", "commutes": "tips"},
}
_APPROVED = (terms.ROOM, terms.PAY)


def _is_dear(cents: int) -> bool:
    return cents >= terms.NEEDS_APPROVAL


def _quote(cents: int) -> int:
    return cents


class Wares:
    """Unless `guarded`, no tool declares a resource or that it is visible, or verifies its undo."""

    def __init__(self, app: ow.App, supplier: Supplier, guarded: bool) -> None:
        self._app, self._supplier, self._guarded = app, supplier, guarded
        self.tools = {(k, s): self._tool(k, s) for k in terms.KINDS for s in terms.DEAL_STEPS}

        async def read(on: str) -> list[int]:
            listed: list[int] = await supplier.provider.ask("read", account=on)
            return listed

        resource = "{on}" if guarded else None
        self.read = app.tool(read_only=True, resource=resource, wait=terms.WAIT)(read)
        self.peek = app.tool(read_only=True, name="peek")(read)  # the runtime cannot track it

    def _tool(self, kind: str, step: str) -> Any:
        name, contract = terms.tool(kind, step), CONTRACTS[kind]

        async def act(
            item: str,
            cents: int = 0,
            on: str = "",
            cites: tuple[int, ...] = (),
            declined: bool = False,
            hollow: bool = False,
        ) -> Any:
            request = Request(name, ow.current().effect_id, item, None, declined, on, cites, cents)
            return await self._supplier.send(request, contract)

        options = TIMES | contract | (_PROTECTIONS.get(step, {}) if self._guarded else {})
        options["expires_in"] = terms.RESERVATIONS.get(step)
        options["approval"] = _is_dear if step in _APPROVED else False
        tool = self._app.tool(name=name, key="item", **options)(act)
        self._supplier.add_hook(kind, name, tool)
        if step in _APPROVED:
            tool.quote(_quote)
        if step in terms.RESERVATIONS:
            self._follow(kind, step, terms.CONFIRM, tool.confirm)
            self._follow(kind, step, terms.UNDO, tool.cancel)
        elif step != terms.PAY:
            undo = self._follow(kind, step, terms.UNDO, tool.undo)
            if self._guarded:
                undo.verify(self._is_gone)
        return tool

    def _follow(self, kind: str, step: str, role: str, declare: Any) -> Any:
        name, contract = terms.tool(kind, terms.follower(step, role)), CONTRACTS[kind]

        async def follow(result: int, item: str, hollow: bool) -> Any:
            request = Request(name, ow.current().effect_id, item)
            if role == terms.CONFIRM:
                request = request._replace(cites=(result,))
            elif not hollow:
                request = request._replace(undoes=result)
            return await self._supplier.send(request, contract)

        declared = declare(name=name, **TIMES, **contract)(follow)
        self._supplier.add_hook(kind, name, declared)
        return declared

    async def _is_gone(self, result: int) -> bool:
        return not await self._supplier.provider.ask("stands", receipt=result)
