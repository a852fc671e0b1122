"""An app before and after a deploy that changes each of its workflows in another way.

Whatever a tool, a hook or a step does is a line in the file $BOOKS. Each workflow comes to stand
at the signal "go", or at an approval.
"""

import asyncio
import contextvars
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from pydantic import BaseModel

import onceward as ow


def note(line):
    with Path(os.environ["BOOKS"]).open("a") as books:
        books.write(line + "\n")


def declare(app, new):
    """Gives each workflow function by its name."""
    flows = {}

    def flow(function=None, **options):
        if function is None:
            return lambda function: flow(function, **options)
        flows[function.__name__] = app.workflow(key="id", **options)(function)
        return flows[function.__name__]

    def tool(name, plain=False, undo=True, **options):
        def act(id: str, cents: int = 0) -> str:
            note(f"{name} {id}")
            return "receipt"

        async def act_async(id: str, cents: int = 0) -> str:
            return act(id)

        declared = app.tool(name=name, key="id", **options)(act if plain else act_async)
        if not options.get("read_only"):
            declared.lookup(lambda id: note(f"look for {name} {id}") or ow.ABSENT)
            if undo:
                declared.undo(name=f"un{name}")(lambda result, id: note(f"undo {name} {id}"))
        return declared

    charge, fee, mail = tool("charge"), tool("fee"), tool("mail", concurrency=50)
    bill, ship = tool("bill" if new else "invoice"), tool("ship", approval=True)
    book, price = tool("book", undo=not new), tool("price", read_only=True)
    pack, label = tool("pack", plain=True), tool("label", plain=True)

    class Draft(BaseModel):
        text: str
        if new:
            tone: str

    @app.step
    async def think(id: str) -> str:
        note(f"think {id}")
        return id

    @app.step
    async def draft(id: str) -> Draft:
        return Draft(text="hello", tone="warm")

    @app.tool(key="id")
    async def post(id: str) -> Draft:
        return Draft(text="hello", tone="warm")

    @app.workflow(name="settle" if new else "pay")
    async def pay(id: str):
        await charge(id)

    @app.workflow(key="id")
    async def inner(id: str):
        await charge(id, 5 if new and "arguments" in id else 0)
        await app.receive("go")

    async def rest(id):
        await app.receive("go")
        await mail(id)

    @flow
    async def harmless(id: str):
        await charge(await think(id), **({"cents": 0} if new else {}))
        await price(id)
        await fee.on_commit(id)
        await app.send("news", id)
        await rest(id)
        if new:
            await think("afterwards")

    @flow
    async def harmless_held(id: str):
        await asyncio.gather(ship(id), charge(id), inner(id))

    @flow
    async def harmless_busy(id: str):
        await app.speculate(lambda: charge(id), lambda: app.sleep(3600))
        await asyncio.wait_for(rest(id), 3600)

    @flow
    def harmless_plain(id: str):
        with ThreadPoolExecutor() as pool:
            list(pool.map(pack, [f"{id} 1", f"{id} 2"]))
        app.receive_sync("go")

    @flow(version=2 if new else 1)
    async def versioned(id: str):
        await (fee(id) if app.version() >= 2 else charge(id))
        await rest(id)

    @flow(version=1 if new else 2)
    async def rolled_back(id: str):
        await rest(id)

    @flow
    async def renamed_tool(id: str):
        await bill(id)
        await rest(id)

    @flow
    async def renamed_nested(id: str):
        await pay(id)
        await rest(id)

    @flow
    async def new_effect(id: str):
        if new:
            await fee(id)
        await charge(id)
        await rest(id)

    @flow
    async def new_effect_held(id: str):
        if new:
            await fee(id)
        await ship(id)

    @flow
    def new_effect_plain(id: str):
        if new:
            label(id)
        pack(id)
        app.receive_sync("go")

    @flow
    async def arguments(id: str):
        await charge(id, 7 if new else 5)
        await rest(id)

    @flow
    async def nested_arguments(id: str):
        await inner(id)

    @flow
    async def concurrent_arguments(id: str):
        await asyncio.gather(fee(id), charge(id, 7 if new else 5), rest(id))

    @flow
    async def removed_effect(id: str):
        if not new:
            await charge(id)
        await rest(id)

    @flow
    async def removed_last_effect(id: str):
        await app.sleep(0)
        if not new:
            await charge(id)
        await asyncio.gather(asyncio.sleep(0) if new else app.receive("go"))

    @flow
    async def removed_wait(id: str):
        await charge(id)
        if not new:
            await app.receive("go")

    @flow
    async def added_wait(id: str):
        if new:
            await app.sleep(3600)
        await charge(id)
        await rest(id)

    @flow
    async def raises(id: str):
        if new:
            raise ValueError("orders are closed")
        await charge(id)
        await rest(id)

    @flow
    async def gives_up(id: str):
        async def pay():
            await charge(id)
            if new:
                raise ValueError("orders are closed")

        await asyncio.gather(rest(id), pay())

    @flow(secret="pin")
    async def bug(id: str, pin: str = "hunter2-hunter2"):
        await charge(id)
        {"hunter2-hunter2": 1, "": 2}[pin + "!" * new]
        await rest(id)

    @flow
    async def step_value(id: str):
        await draft(id)
        await rest(id)

    @flow
    async def result_value(id: str):
        await post(id)
        await rest(id)

    @flow
    async def own_arguments(id: str, first: Draft = Draft(text="hello", tone="warm")):  # noqa: B008
        await rest(id)

    @flow
    async def new_step(id: str):
        if new:
            await asyncio.gather(think(id), price(id))
        await charge(id)
        await rest(id)

    @flow
    async def lost_undo(id: str):
        await book(id)
        await rest(id)

    pay_out = None if new else tool("pay_out", undo=False, approval=True)

    @flow
    async def lost_staged_tool(id: str):
        await pay_out.on_commit(id)

    if not new:

        @flow
        async def lost_function(id: str):
            await rest(id)

    return flows


def declare_unruly(app, new):
    """The new code reaches for the ledger in every way that it can."""
    other = ow.App("other")

    @app.tool(key="id", resource="till")
    def charge(id: str):
        note(f"charge {id}")

    @app.tool(read_only=True)
    def price():
        note("price")

    @app.tool(key="id", approval=True)
    def ship(id: str):
        note(f"ship {id}")

    @other.workflow(key="id")
    def foreign(id: str):
        note("foreign")

    @app.workflow(key="id")
    def sleeper(id: str):
        try:
            app.receive_sync("go")
        finally:
            if new:
                app.step(name="tidy")(note)("tidy")

    @app.workflow(key="id")
    def shipper(id: str):
        ship(id)

    @app.workflow(key="id")
    def later(id: str):
        charge.on_commit(id)

    later.check(lambda staged: note("check"))

    def approve_all():
        for hold in asyncio.run(app.holds()):
            asyncio.run(app.approve(hold.effect_id, by="the code"))

    def in_transaction():
        import psycopg

        with psycopg.connect(os.environ["ONCEWARD_DATABASE_URL"]) as tx:
            sleeper.start("in a transaction", tx=tx)

    outside = {
        "start": lambda: sleeper.start("another"),
        "run": lambda: shipper("another"),
        "signal": lambda: app.signal_sync("sleeper:7", "go"),
        "send": lambda: app.send_sync("news", 1),
        "approve": approve_all,
        "tool": lambda: charge("outside"),
        "read": price,
        "transaction": in_transaction,
        "foreign": lambda: foreign.start("7"),
    }

    @app.workflow(key="how")
    def unruly(how: str):
        if new:
            print("This is no part of the report.")
            if how == "hang":
                time.sleep(3600)
            elif how == "abort":
                asyncio.run(app.abort("sleeper:7", by="the code"))
            else:
                contextvars.Context().run(outside[how])
        app.receive_sync("go")

    if new:
        app.workflow(name="tick", schedule="* * * * * *")(lambda: note("tick"))
        app.inbox("news")(lambda message, tx: note("news"))
    return sleeper, shipper, later, unruly, [*outside]


def __getattr__(name):
    """The apps that a command can load."""
    if name not in ("old", "new", "unruly"):
        raise AttributeError(name)
    app = ow.App("shop")
    (declare_unruly if name == "unruly" else declare)(app, name != "old")
    return app
