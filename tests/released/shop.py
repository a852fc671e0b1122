"""The program that wrote the released ledgers, and that continues them.

It uses only the public API. What it declares stays as it is, like the code of a user who upgrades.
"""

import asyncio
import functools

import onceward as ow

DAY = 86400
LONG = "pruned, with an argument so long that only its digest is left"
FINDABLE = {"timeout": 2, "settles_in": 0.1}


class World:
    """All providers, with their own books. They never deduplicate: their windows are long past."""

    def __init__(self, books=()):
        self.books = list(books)  # [the id that it was given, what was done], for each act
        self.faults = {}  # by act: "lose_request", "lose_reply" or "hang"
        self.stalled = set()  # workflows that get no further than their middle
        self.reached = set()  # those that are there

    @property
    def acts(self):
        return [act for _, act in self.books]

    async def act(self, what):
        fault, id = self.faults.get(what), ow.current().effect_id
        if fault != "lose_request" and not (fault and self.find(id) is not ow.ABSENT):
            self.books.append([id, what])
        while self.faults.get(what) == "hang":
            await asyncio.sleep(0.02)
        if fault in ("lose_request", "lose_reply"):
            raise TimeoutError("no reply")
        return self.find(id)

    def find(self, id):
        return next(({"did": act} for known, act in self.books if known == id), ow.ABSENT)

    async def middle(self, name):
        self.reached.add(name)
        while name in self.stalled:
            await asyncio.sleep(0.02)


class Shop:
    def __init__(self, world, url):
        self.app = app = ow.App("shop", database_url=url, lease=2)
        self._declare_tools(app, world)
        self._declare_workflows(app, world)

        @app.inbox("billing", tries=1)
        async def bill(message: ow.Message, tx):
            if world.faults.get(message.key):
                raise ValueError("the books are closed")
            values = [message.key, message.payload["cents"]]
            await tx.execute("INSERT INTO public.invoices (key, cents) VALUES (%s, %s)", values)

    def _declare_tools(self, app, world):
        @app.tool(key="order", dedupes_for=DAY, **FINDABLE)
        async def charge(order: str, cents: int) -> dict:
            return await world.act(f"charge {order}")

        @charge.undo(dedupes_for=DAY, **FINDABLE)
        async def refund(result: dict, order: str) -> dict:
            return await world.act(f"refund of {result['did']}")

        @app.tool(**FINDABLE)  # no key, so it is known by its arguments and their occurrence
        async def note(text: str) -> dict:
            return await world.act(f"note {text}")

        @app.tool(key="order", approval=True, secret="account", **FINDABLE)
        async def pay_out(order: str, account: str) -> dict:
            return await world.act(f"pay out {order} to {account}")

        @app.tool(key=["page", "text"], resource="page:{page}", wait=0.2, **FINDABLE)
        async def publish(page: str, text: str) -> dict:
            return await world.act(f"publish {text}")

        @app.tool(key="order", expires_in=900, **FINDABLE)
        async def reserve(order: str) -> dict:
            return await world.act(f"reserve {order}")

        @reserve.confirm(**FINDABLE)
        async def confirm(result: dict, order: str) -> dict:
            return await world.act(f"confirm {order}")

        @reserve.cancel(**FINDABLE)
        async def cancel(result: dict, order: str) -> dict:
            return await world.act(f"cancel {order}")

        @app.tool(key="order", timeout=600)
        async def ship(order: str) -> dict:
            return await world.act(f"ship {order}")

        @app.tool(key="order", dedupes_for=DAY, wait=0.2)
        async def top_up(order: str) -> dict:
            return await world.act(f"top up {order}")

        @app.tool(key="order")
        async def mail(order: str) -> dict:
            return await world.act(f"mail {order}")

        async def find() -> dict:
            return world.find(ow.current().effect_id)

        async def find_after(result: dict) -> dict:
            return await find()

        for tool in (charge, note, pay_out, publish, reserve, ship):
            tool.lookup(find)
        for sequel in (refund, confirm, cancel):
            sequel.lookup(find_after)
        self.charge, self.note, self.pay_out, self.publish = charge, note, pay_out, publish
        self.reserve, self.ship, self.top_up, self.mail = reserve, ship, top_up, mail

    def _declare_workflows(self, app, world):
        @app.step
        async def price(order: str) -> int:
            world.books.append(["", f"price {order}"])
            return 900

        @app.workflow(key="order")
        async def book(order: str) -> dict:
            cents = await price(order)
            receipt = await self.charge(order, cents)
            await self.note(order)
            await self.mail.on_commit(order)
            await app.send("billing", {"cents": cents}, key=order)
            await world.middle(f"book:{order}")
            await self.note(order)
            return receipt

        @app.workflow(key="order")
        async def trip(order: str, ships: bool = False) -> dict:
            receipt = await book(order)
            await world.middle(f"trip:{order}")
            await (self.ship(order) if ships else self.note("home"))
            return receipt

        @app.workflow(key="order")
        async def oversell(order: str, mails: bool = False) -> None:
            await self.charge(order, 900)
            if mails:
                await self.mail(order)
            await world.middle(f"oversell:{order}")
            raise ValueError("sold out")

        @app.workflow(key="order")
        async def reward(order: str) -> dict:
            return await self.pay_out(order, "account 7")

        @app.workflow(key="text")
        async def edit(text: str) -> dict:
            return await self.publish("home", text)

        @app.workflow(key="order")
        async def compare(order: str) -> dict:
            offers = [functools.partial(self.charge, f"{order} {offer}", 900) for offer in "ab"]
            best = await app.speculate(*offers, choose=lambda receipts: receipts[-1])
            await world.middle(f"compare:{order}")
            return best

        self.book, self.trip, self.oversell = book, trip, oversell
        self.reward, self.edit, self.compare = reward, edit, compare
