"""The saga on Onceward. A restarted process takes a workflow over once its lease has expired."""

import contextlib
from collections.abc import AsyncIterator, Callable
from typing import Any

import onceward as ow
from bench.engines.scenario import (
    DEDUPES_FOR,
    KINDS,
    SETTLES_IN,
    TIMEOUT,
    UNDO,
    Book,
    Outcome,
    Shop,
    kind_of,
    tool,
)
from onceward._lab.chaos.provider import Answer

LEASE = 4.0


def declared(app: ow.App, shop: Shop, kind: str) -> Callable[[str], Any]:
    # The client's own timeout comes first, as it does for the other contenders.
    contract: dict[str, Any] = {"timeout": TIMEOUT + 1}
    if kind == "deduplicating":
        contract["dedupes_for"] = DEDUPES_FOR
    elif kind == "lookup":
        contract["settles_in"] = SETTLES_IN

    def read(answer: Answer) -> Any:
        if answer.status == "declined":
            raise ow.Refused("card declined", stored=kind == "deduplicating")
        if answer.status == "busy":
            raise ow.NotSent("rate limited")
        if answer.status not in ("done", "absent"):
            raise RuntimeError(answer.status)
        return answer.receipt or ow.ABSENT

    def with_hooks(declared: Any, action: str) -> Any:
        async def ask(result: int | None = None, *, order: str) -> Any:
            hook = shop.lookup if kind == "lookup" else shop.void
            return read(await hook(action, order, ow.current().effect_id))

        if kind == "lookup":
            declared.lookup(ask)
        elif kind == "voidable":
            declared.void(ask)
        return declared

    def declare(action: str) -> Any:
        @app.tool(name=tool(kind, action), key="order", **contract)
        async def do(order: str) -> int:
            return read(await shop.send(action, order, ow.current().effect_id))

        async def undo(result: int, order: str) -> int:
            return read(await shop.send(UNDO[action], order, ow.current().effect_id, result))

        if action in UNDO:
            with_hooks(do.undo(name=tool(kind, UNDO[action]), **contract)(undo), UNDO[action])
        return with_hooks(do, action)

    reserve, charge, email = declare("reserve"), declare("charge"), declare("email")

    @app.workflow(name=kind, key="order")
    async def book(order: str) -> None:
        await reserve(order)
        await charge(order)
        await email.on_commit(order)

    return book


@contextlib.asynccontextmanager
async def serving(declare: Callable[..., Any], shop: Shop, url: str) -> AsyncIterator[Book]:
    app = ow.App("bench", database_url=url, lease=LEASE)
    workflows = {kind: declare(app, shop, kind) for kind in KINDS}

    async def book(order: str) -> Outcome:
        try:
            await workflows[kind_of(order)](order)
        except ow.Aborted:
            return "aborted"
        except ow.Held:
            return "held"
        return "committed"

    async with app:
        yield book
