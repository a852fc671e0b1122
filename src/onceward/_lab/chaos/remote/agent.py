"""An agent on the Python client. agent.mjs is the same program in JavaScript.

It prints pairs of a subject and a word, as JSON. A line of its input has it freeze: `now`, or else
between the arrival of an order to send to that kind of provider and its start.
"""

import asyncio
import json
import logging
import os
import signal
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

import onceward as ow

from ....client import App
from ....client._remote.declared import RemoteTool
from ....client._remote.orders import Order as Given
from .. import terms
from ..client import Client
from ..provider import Request, operation
from ..saga import declare_tool
from ..script import Order
from ..supplier import CONTRACTS, Supplier
from .plan import PAUSE, SAGA, sort_of

RETRY_AFTER = 0.5


class Brief(NamedTuple):
    url: str
    credential: str
    port: int  # the provider's
    work: list[Order]
    successor: bool  # it only makes sure that sagas are begun: taking over is left to the site
    guarded: bool  # False plants a fault: it starts an order however late that is


def say(subject: str, word: object) -> None:
    os.write(1, json.dumps([subject, word]).encode() + b"\n")


def _freeze() -> None:
    os.kill(os.getpid(), signal.SIGSTOP)


def _attempt(effect_id: str, number: int) -> str:
    return f"{effect_id}#{number}"


class _Supplier(Supplier):
    async def send(self, request: Request, contract: dict[str, Any], began: float = 0.0) -> Any:
        say(f"started {_attempt(request.id, ow.current().number)}", True)
        receipt = await super().send(request, contract, began)
        if isinstance(receipt, int):
            say(f"got {operation(request.tool, request.order)}", receipt)
        return receipt


class Agent:
    def __init__(self, brief: Brief) -> None:
        self._brief = brief
        self._ambush: str | None = None
        self._app = App(terms.APP, url=brief.url, credential=brief.credential, lease=terms.LEASE)
        self._does: dict[str, Any] = {}
        supplier = _Supplier()
        supplier.provider, supplier.detour = Client(brief.port), lambda _: None
        for kind in terms.KINDS:
            self._declare(kind, supplier)

    def _declare(self, kind: str, supplier: Supplier) -> None:
        def tool(step: str, key: str | None = "order") -> Any:
            declared = declare_tool(self._app, supplier, kind, step, CONTRACTS[kind], key)
            return self._does.setdefault(terms.tool(kind, step), declared)

        reserve, pack, charge, email = map(tool, terms.STEPS)
        tool(terms.PAY, key=None)

        async def book(order: str, declined: str) -> list[int]:
            receipts = [await reserve(order, False), await pack(order, False)]
            await self._app.sleep(PAUSE)
            receipts.append(await charge(order, declined == "charge"))
            await email.on_commit(order, declined == "email")
            return receipts

        name = terms.tool(kind, "book")
        self._does[name] = self._app.workflow(key="order", name=name)(book)

    async def run(self) -> None:
        logging.basicConfig(format="%(created).3f %(process)d %(message)s")
        self._intercept_orders()
        asyncio.get_running_loop().add_reader(0, self._obey)
        async with self._app:
            say("ready", True)
            await asyncio.gather(*map(self._take, self._brief.work))
            await asyncio.Future()

    def _obey(self) -> None:
        """On the loop that runs the tools, so no freeze falls between a check and a first line."""
        if not (word := os.read(0, 100).decode().strip()):
            os._exit(1)
        if word == "now":
            _freeze()
        else:
            self._ambush = word

    def _intercept_orders(self) -> None:
        carry_out = RemoteTool.carry_out

        def intercept(tool: RemoteTool, order: Given) -> Awaitable[Any]:
            fields = order.fields
            if fields["hook"] == "send" and terms.kind_of(fields["name"]) == self._ambush:
                self._ambush, current = None, fields["current"]
                say("freezing", _attempt(current["effect_id"], current["number"]))
                _freeze()
                if not self._brief.guarded:
                    del fields["start_within"]
            return carry_out(tool, order)

        RemoteTool.carry_out = intercept  # type: ignore[assignment]

    async def _take(self, order: Order) -> None:
        """Asks again until it has an outcome, as an error's message says that it may."""
        if not self._brief.successor:
            await asyncio.sleep(order.at)
        ask: Callable[[Order, bool], Awaitable[list[int]]]
        ask, again = self._saga if sort_of(order) == SAGA else self._call, self._brief.successor
        while True:
            try:
                return say(order.id, await ask(order, again))
            except (ow.Aborted, ow.Refused):
                return say(order.id, "refused")
            except (ow.Held, ow.Unavailable):
                again = True
            await asyncio.sleep(RETRY_AFTER)

    async def _saga(self, order: Order, again: bool) -> list[int]:
        book = self._does[order.workflow]
        if again:
            return list(await self._app.result(await book.start(order.id, order.declined)))
        return list(await book(order.id, order.declined))

    async def _call(self, order: Order, again: bool) -> list[int]:
        tool = self._does[terms.tool(order.kind, order.steps[0])]
        return [await tool(order.id, bool(order.declined))]
