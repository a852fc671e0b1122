"""Three no-op effects on Onceward as it is shipped: keyed, sealed, and under the runtime role."""

import asyncio
import os
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any

import onceward as ow
from bench.workflows.contender import STEPS, Contender, Load, Round, expect

APP = "bench"


def declare(app: ow.App, step: Callable[[str, str], str], plain: bool = False) -> Any:
    """The workflow `book`, whose tools have `step` for a body."""

    def tool(name: str) -> Any:
        async def asynchronous(order: str) -> str:
            return step(name, order)

        def blocking(order: str) -> str:
            return step(name, order)

        return app.tool(name=name, key="order")(blocking if plain else asynchronous)

    tools = [tool(name) for name in STEPS]

    async def asynchronous(order: str) -> list[str]:
        return [await tool(order) for tool in tools]

    def blocking(order: str) -> list[str]:
        return [tool(order) for tool in tools]

    return app.workflow(name="book", key="order")(blocking if plain else asynchronous)


class Onceward:
    def __init__(self, app: ow.App, plain: bool = False, prefix: str = "") -> None:
        self._app = app
        self._plain = plain
        self._load = Load(prefix)
        self._book = declare(app, self._load.step, plain)

    async def round(self, concurrency: int, seconds: float) -> Round:
        if self._plain:
            return await asyncio.to_thread(self._load.on_threads, self._book, concurrency, seconds)
        return await self._load.on_tasks(self._book, concurrency, seconds)

    async def verify(self, workflows: int) -> None:
        self._load.verify(workflows)
        orders = iter(self._load.orders)

        async def count(reader: ow.App) -> int:
            return sum([(await reader.status(f"book:{o}")).state == "committed" for o in orders])

        # Another app object has no memory of the work, so its answers come from the ledger.
        async with ow.App(self._app.name) as reader:
            committed = await asyncio.gather(*(count(reader) for _ in range(8)))
        expect("committed workflows", sum(committed), workflows)


@asynccontextmanager
async def contender(
    settings: dict[str, str], plain: bool = False, prefix: str = ""
) -> AsyncIterator[Contender]:
    """`prefix` keeps its orders apart from those of other workers on the same ledger."""
    os.environ.update(settings)
    app = ow.App(APP)
    declared = Onceward(app, plain, prefix)
    async with app:
        yield declared
