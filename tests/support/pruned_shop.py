"""A shop whose finished work is pruned."""

import pytest

import onceward as ow
from support.shop import Provider, tool


class Shop:
    def __init__(self, app, *faults):
        self.charges, self.refunds, self.notes = Provider(), Provider(), Provider()
        self.mails = Provider(*faults)
        self.runs = []
        self.charge = tool(app, "charge", self.charges, undo=self.refunds)
        self.mail = tool(app, "mail", self.mails, wait=0)
        self.note = tool(app, "note", self.notes, key=None, undo=Provider())

        @app.step
        async def think(order: str) -> str:
            self.runs.append(order)
            return "a long answer " * 100

        @app.workflow(key="order")
        async def book(order: str, regret: bool = False) -> dict:
            await think(order)
            receipt = await self.charge(order, 900)
            await self.note(order)
            if regret:
                raise ValueError("changed my mind")
            await self.mail(order)
            return receipt

        self.book = book

    @property
    def sent(self):
        providers = (self.charges, self.refunds, self.notes, self.mails)
        return [list(provider.requests) for provider in providers], list(self.runs)

    async def regret(self, order):
        with pytest.raises(ow.Aborted, match="changed my mind"):
            await self.book(order, regret=True)


def key_of(effect_id):
    return f"effect:{effect_id[:32]}"
