"""A program under test: one saga for each kind of provider, on the public API alone."""

from collections.abc import Awaitable
from typing import Any

import onceward as ow

from . import terms
from .provider import Request
from .supplier import CONTRACTS, TIMES, Supplier


class Shop:
    def __init__(self, app: ow.App, supplier: Supplier) -> None:
        self._app, self._supplier = app, supplier
        self.workflows: dict[str, ow.Workflow[[str, str], Awaitable[None]]] = {}
        for kind in terms.ORDER_KINDS:
            self._declare_booking(kind)
        self._declare_subscription()

    def _declare_booking(self, kind: str) -> None:
        contract = CONTRACTS[kind]
        reserve, pack, charge, email = (self._tool(kind, step, contract) for step in terms.STEPS)

        async def book(order: str, declined: str) -> None:
            await reserve(order, declined == "reserve")
            await pack(order, declined == "pack")
            await charge(order, declined == "charge")
            await email.on_commit(order, declined == "email")

        name = terms.tool(kind, "book")
        self.workflows[name] = self._app.workflow(key="order", name=name)(book)

    def _declare_subscription(self) -> None:
        contract = {"dedupes_for": terms.SHORT_WINDOW, "settles_in": terms.SETTLES_IN}
        renew = self._tool(terms.DEDUPLICATING, terms.RENEW, contract)

        async def subscribe(order: str, declined: str) -> None:
            await renew(order, bool(declined))

        self.workflows["subscribe"] = self._app.workflow(key="order")(subscribe)

    def _tool(self, kind: str, step: str, contract: dict[str, Any]) -> Any:
        return declare_tool(self._app, self._supplier, kind, step, contract)


def declare_tool(
    app: Any,
    supplier: Supplier,
    kind: str,
    step: str,
    contract: dict[str, Any],
    key: str | None = "order",
) -> Any:
    """With its hooks and its undo, on a local app or a remote one."""
    name = terms.tool(kind, step)

    async def act(order: str, declined: bool) -> Any:
        request = Request(name, ow.current().effect_id, order, declined=declined)
        return await supplier.send(request, contract)

    tool = app.tool(name=name, key=key, **TIMES, **contract)(act)
    supplier.add_hook(kind, name, tool)
    if step in terms.UNDOS:
        undo_name = terms.tool(kind, terms.UNDOS[step])

        async def undo(result: int, order: str) -> Any:
            request = Request(undo_name, ow.current().effect_id, order, undoes=result)
            return await supplier.send(request, contract)

        declared = tool.undo(name=undo_name, **TIMES, **contract)(undo)
        supplier.add_hook(kind, undo_name, declared)
    return tool
