"""One shop for the library and the Python client. door_shop.mjs is its twin in JavaScript.

It does what each line of its input names, and prints the outcome.
"""

import asyncio
import contextlib
import json
import os
import sys
import uuid

import onceward as ow
from onceward import client

from .remote import LOOPBACK, post_async

door, name, port = sys.argv[1:]
app = (ow.App if door == "library" else client.App)(name, lease=2)
NEWER = os.environ.get("NEWER")


def post(action, order):
    return post_async(int(port), action, order)


@app.tool(key="order", dedupes_for=600, timeout=3)
async def charge(order: str, cents: int = 900):
    return await post("charge", order)


@charge.undo(dedupes_for=600)
async def refund(result, order: str):
    return await post("undo-charge", f"{order}-{result['receipt']}")


@app.tool(key="order", settles_in=0.1, timeout=3)
async def reserve(order: str):
    return await post("reserve", order)


@reserve.lookup
async def find(order: str):
    return await post("find-reserve", order)


@app.tool(key="order", timeout=3)
async def ship(order: str):
    return await post("ship", order)


@ship.void
async def void(order: str):
    return await post("void-ship", order)


@app.tool(key="order", wait=0.5, timeout=3)
async def mail(order: str) -> None:
    await post("mail", order)


@app.tool(wait=0.5, timeout=3)
async def tip(order: str):
    return await post("tip", order)


@app.tool(key="order", wait=0.5, approval=lambda cents: cents > 100)
async def pay(order: str, cents: int):
    return await post("pay", f"{order}-{cents}")


@app.tool(key="order", tenant="shop")
async def invoice(order: str, shop: str):
    return await post("invoice", f"{order}-{ow.current().tenant}")


@app.tool(key="order", expires_in=600, dedupes_for=600)
async def seat(order: str):
    return await post("ticket", order)


@seat.confirm(idempotent=True)
async def confirm(result, order: str):
    await post("confirm", order)


@seat.cancel(idempotent=True)
async def cancel(result, order: str):
    await post("cancel", order)


@app.tool(key="order")
async def buy(order: str, cents: int):
    return await post("buy", order)


@buy.quote
async def price(cents: int):
    return cents * 2


@app.tool(read_only=True, resource="{order}")
async def look(order: str):
    return await post("look", order)


@app.tool(resource="{order}")
async def write(order: str, by: str):
    return await post("write", order)


@app.tool(key="order", dedupes_for=600)
async def bundle(order: str):
    await tip(order)
    return await post("charge", order)


async def note(step):
    reader, writer = await asyncio.open_connection(LOOPBACK, int(port))
    writer.write(f"POST /step/{step}/none HTTP/1.0\r\n\r\n".encode())
    await reader.read()
    writer.close()


@app.step
async def new_id():
    await note("id")
    return uuid.uuid4().hex


class SoldOut(Exception):
    pass


@app.step
async def stock(order: str):
    await note("stock")
    raise SoldOut("none is left")


@app.workflow(key="order")
async def book(order: str, then: str = ""):
    receipt = await charge(order)
    await mail.on_commit(order)
    await reserve(order)
    if then == "refuse":
        raise SoldOut("none is left")
    if then == "bug" and not NEWER:
        return receipt["missing"]["field"]
    return receipt


@app.workflow(key="order")
async def wait(order: str, timeout: float = 600):
    id = await new_id()
    try:
        await stock(order)
    except SoldOut:
        await charge(f"{order}-{'newer' if NEWER else 'older'}")
    try:
        said = await app.receive("go", timeout)
    except TimeoutError:
        said = "nothing"
    await app.sleep(0.05)
    await tip(id)
    return said


@app.workflow(key="order")
async def fan(order: str):
    async def branch(name):
        await charge(name)
        await tip(f"{name}-{await new_id()}")

    await asyncio.gather(*(branch(f"{order}{letter}") for letter in "abc"))
    await app.receive("go")


@app.workflow(key="order")
async def thank(order: str):
    return (await tip(order))["receipt"]["number"]


@app.workflow(key="order")
async def race(order: str):
    async def add(by):
        await look(order)
        await write(order, by)

    await asyncio.gather(add("a"), add("b"))


@app.workflow(key="order")
async def trip(order: str, budget: int):
    await seat(order)
    return await buy.on_commit(order, 50)


@trip.check
def within(staged, budget: int):
    return None if sum(item.quote or 0 for item in staged) <= budget else "over the budget"


@app.workflow(key="order")
async def first_try(order: str):
    await charge(order)
    await mail.on_commit(order)
    raise SoldOut("none is left")


@app.workflow(key="order")
async def fall_back(order: str):
    try:
        await first_try(order)
    except (SoldOut, ow.Aborted):
        return await ship(order)


@app.workflow(key="order")
async def consult(order: str):
    reply = await app.ask(f"{name}-desk", {"order": order})
    await app.send(f"{name}-desk", {"order": f"{order}-sent"}, key=order)
    return reply


@app.inbox(f"{name}-desk")
async def desk(message):
    await book.start(message.payload["order"])
    return {"from": message.producer}


async def turn(id, order, suspend):
    async with app.begin(id) as block:
        await charge(order)
        await mail.on_commit(order)
        if suspend:
            block.suspend()


async def status(id):
    return (await app.status(id)).state


async def holds(tenant=None):
    with ow.tenant(tenant) if tenant else contextlib.nullcontext():
        return [{"kind": hold.kind, "id": hold.effect_id} for hold in await app.holds()]


async def start(workflow, **args):
    return await globals()[workflow].start(**args)


async def retry(workflow, **args):
    return await globals()[workflow].retry(**args)


async def as_tenant(tenant, tool, **args):
    with ow.tenant(tenant):
        return await globals()[tool](**args)


async def signal(id, payload):
    await app.signal(id, "go", payload)


async def result(id):
    return await app.result(id)


async def ask(order):
    return await app.ask(f"{name}-desk", {"order": order}, key=order)


async def serve(number, what, args):
    try:
        outcome = {"value": await globals()[what](**args)}
    except Exception as error:
        kind = next(k for k in type(error).__mro__ if getattr(ow, k.__name__, Exception) is k)
        outcome = {"error": kind.__name__, "message": str(error)}
        outcome["residue"] = [item.tool for item in getattr(error, "residue", ())]
    print(json.dumps({"number": number, **outcome}), flush=True)


async def main():
    reader, tasks = asyncio.StreamReader(), []
    protocol = asyncio.StreamReaderProtocol(reader)
    await asyncio.get_running_loop().connect_read_pipe(lambda: protocol, sys.stdin)
    async with app:
        print("{}", flush=True)
        async for line in reader:
            tasks.append(asyncio.create_task(serve(*json.loads(line))))


asyncio.run(main())
