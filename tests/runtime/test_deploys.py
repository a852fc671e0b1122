"""New code under open work: a harmless deploy goes through, and any other is held."""

import asyncio
import json
import subprocess
import sys

import pytest
from pydantic import BaseModel
from support.deploys import as_printed, command_line, deployed, hold_of
from support.paths import SUPPORT
from support.shop import Provider, held, tool
from support.waiting import reaches, until

import onceward as ow
from onceward._runtime.suspects import Suspects

KILLER = SUPPORT / "killer.py"


def harmless(app, world, change, key):
    class Order(BaseModel):
        id: str
        tries: int = 5 if change == "field default" else 3
        if change == "field":
            coupon: str | None = None

    retries = 5 if change == "default" else 3

    async def draft(order: Order, retries: int = retries) -> int:
        world.append("draft")
        return len(world)

    async def charge(id: str, order: Order, text: int, retries: int = retries) -> None:
        world.append("charge")

    if change == "parameter":

        async def draft(order: Order, retries: int = retries, tone: str = "") -> int:
            world.append("draft")
            return len(world)

        async def charge(id: str, order: Order, text: int, retries: int = 3, memo: str = ""):
            world.append("charge")

    draft, charge = app.step(draft), app.tool(key=key)(charge)
    charge.undo(name="refund")(lambda result: world.append("refund"))
    ship = tool(app, "ship", Provider(), approval=True)

    @app.workflow
    async def pay(order: Order, retries: int = retries) -> None:
        async def branch():
            await charge(order.id, order, await draft(order))

        await asyncio.gather(branch())

    @app.workflow(key="id")
    async def book(id: str, retries: int = retries) -> None:
        await pay(Order(id=id))
        await ship(id)

    return book


@pytest.mark.parametrize("key", ["id", "order", None])
@pytest.mark.parametrize("change", ["parameter", "field", "default", "field default"])
async def test_a_harmless_deploy_goes_through(ledger, change, key):
    world = []
    async with deployed(harmless, world, None, key) as (_, book):
        error = await held(book("7"))

    async with deployed(harmless, world, change, key) as (app, book):
        await app.approve(error.effect_id, by="al")
        await book("7")

    assert world == ["draft", "charge"]


async def test_an_amount_that_is_now_left_to_another_default_is_no_harmless_change(app):
    bank = Provider()
    charge = tool(app, "charge", bank)
    await charge("7", 500)
    with pytest.raises(ow.Conflict, match="cents was 500 and is now 0"):
        await charge("7")


def shop(app, world, refunds, change=None, key="order"):
    charge = tool(app, "bill" if change == "renamed" else "charge", world, undo=refunds, key=key)
    fee = tool(app, "fee", world, undo=refunds)
    ship = tool(app, "ship", world, approval=True)

    @app.workflow(name="settle" if change == "renamed part" else "pay")
    async def pay(order: str):
        await charge(order, *([5] if change == "arguments" else []))

    @app.workflow(key="order")
    async def book(order: str):
        if change == "raises":
            raise ValueError("orders are closed")
        if change == "one more":
            await fee(f"fee {order}")
        await pay(order)
        await ship(f"ship {order}")

    return book


async def under_new_code(world, refunds, *orders, key="order"):
    async with deployed(shop, world, refunds, key=key) as (_, book):
        return [(await held(book(order))).effect_id for order in orders]


@pytest.mark.parametrize(
    ("change", "key", "shown"),
    [
        ("renamed", "order", "which has happened, and this run asks the same of bill"),
        ("arguments", "order", "cents was 0 and is now 5"),
        ("arguments", None, "cents was 0 and is now 5"),
        ("renamed part", None, "asked for charge"),
        ("one more", "order", "asks for fee instead"),
        ("raises", "order", "raised ValueError: orders are closed"),
    ],
)
async def test_a_re_run_that_goes_another_way_is_held_until_the_old_code_is_back(
    ledger, change, key, shown
):
    world, refunds = Provider(), Provider()
    (ship,) = await under_new_code(world, refunds, "7", key=key)

    async with deployed(shop, world, refunds, change, key) as (app, _):
        await app.approve(ship, by="al")
        assert shown in (await hold_of(app, "diverged")).reason

    async with deployed(shop, world, refunds, key=key) as (app, _):
        await reaches(app, "book:7", "committed")
    assert (world.acts, refunds.acts) == (["7", "ship 7"], [])


@pytest.mark.parametrize(
    ("change", "state", "added", "undone"),
    [
        ("renamed", "committed", [], 0),
        ("renamed part", "committed", [], 0),
        ("arguments", "committed", [], 0),
        ("one more", "committed", ["fee 7"], 0),
        ("raises", "residue", [], 1),
    ],
)
async def test_an_operator_lets_a_re_run_go_on(ledger, change, state, added, undone):
    world, refunds = Provider(), Provider()
    key = None if change == "renamed part" else "order"
    (ship,) = await under_new_code(world, refunds, "7", key=key)

    async with deployed(shop, world, refunds, change, key) as (app, _):
        await app.approve(ship, by="al")
        await as_printed(await hold_of(app, "diverged"), "continue")
        await reaches(app, "book:7", state)
        with pytest.raises(ow.Conflict, match="No mishap holds"):
            await app.go_on("book:7", by="al")

    assert (world.acts, len(refunds.acts)) == (["7", "ship 7", *added], undone)


async def test_holds_are_let_go_in_bulk(ledger):
    world, refunds, orders = Provider(), Provider(), "abcde"
    ships = await under_new_code(world, refunds, *orders)

    async with deployed(shop, world, refunds, "one more") as (app, _):
        for ship in ships:
            await app.approve(ship, by="al")

        async def all_held():
            return [hold.kind for hold in await app.holds()] == ["diverged"] * 5

        await until(all_held)
        assert "no hold of the kind bug" in await command_line("continue", "--all", "bug")
        told = json.loads(await command_line("continue", "--all", "diverged", "--json"))
        for order in orders:
            await reaches(app, f"book:{order}", "committed")

    assert sorted(item["id"] for item in told["items"]) == [f"book:{order}" for order in orders]
    assert (len(world.acts), len(set(world.acts)), refunds.acts) == (15, 15, [])


async def test_a_denial_in_one_branch_aborts_before_the_others_have_caught_up(app):
    world, undos, slow = Provider(), Provider(), asyncio.Event()
    step, ship = tool(app, "step", world, undo=undos), tool(app, "ship", world, approval=True)
    slow.set()

    @app.workflow(key="order")
    async def book(order: str):
        async def prepare():
            await slow.wait()
            await step("a")

        async def approve():
            await until(lambda: world.acts)
            await ship(order)

        async with asyncio.TaskGroup() as group:
            group.create_task(prepare())
            group.create_task(approve())

    error = await held(book("7"))
    slow.clear()
    await app.deny(error.effect_id, by="al")

    await reaches(app, "book:7", "aborted")
    assert len(undos.acts) == 1


async def test_a_result_that_no_longer_fits_its_type_holds(ledger):
    class Old(BaseModel):
        id: str

    class New(BaseModel):
        number: int

    def declare(app, kind, value):
        @app.tool(key="order")
        async def charge(order: str) -> kind:
            return value

        ship = tool(app, "ship", Provider(), approval=True)

        @app.workflow(key="order")
        async def book(order: str):
            await charge(order)
            await ship(order)

        return book

    suspensions = "SELECT count(*) FROM onceward.log WHERE route_status = 'suspended'"
    async with deployed(declare, Old, Old(id="a")) as (_, book):
        error = await held(book("7"))
    async with deployed(declare, New, None) as (app, _):
        await app.approve(error.effect_id, by="al")
        since = (await hold_of(app, "result_lost")).since
    async with deployed(declare, New, None) as (app, book):
        before = ledger.sql(suspensions)
        await held(book("7"))
        await until(lambda: ledger.sql(suspensions) > before)
        assert (await hold_of(app, "result_lost")).since == since
    async with deployed(declare, Old, None) as (app, _):
        await reaches(app, "book:7", "committed")


class Supervisor:
    """Starts the worker again whenever it has died."""

    def __init__(self, ledger, folder, kind):
        self._line, self._env = [sys.executable, KILLER, folder / "world", kind], ledger.env
        self._world = folder / "world"
        self._world.touch()
        self._worker = None

    def count(self, what):
        return self._world.read_text().split().count(what)

    async def run(self, version, condition):
        async def done():
            if self._worker is None or self._worker.poll() is not None:
                self._worker = subprocess.Popen([*self._line, version], env=self._env)
            return await condition()

        try:
            return await until(done, 60)
        finally:
            self._worker.kill()
            self._worker.wait()


@pytest.mark.parametrize("kind", ["step", "effect"])
async def test_what_kills_its_worker_is_held_alone_until_there_is_new_code(
    app, ledger, tmp_path, kind
):
    supervisor = Supervisor(ledger, tmp_path, kind)

    def has(id, state):
        async def arrived():
            return supervisor.count("begun") and (await app.status(id)).state == state

        return arrived

    async def only_the_guilty_is_held():
        return await has("publish:small", "committed")() and await has("publish:big", "held")()

    await supervisor.run("broken", only_the_guilty_is_held)
    hold = await hold_of(app, "crashed")
    assert (hold.workflow_ids, supervisor.count("big")) == (("publish:big",), 3)

    async def held_again():
        return supervisor.count("big") > 3 and await app.holds()

    await as_printed(hold, "continue")
    await supervisor.run("broken", held_again)
    tries = supervisor.count("big")
    await supervisor.run("mended", has("publish:big", "committed"))
    assert supervisor.count("big") == tries + 1


async def test_a_suspect_effect_that_comes_late_in_its_runs_turn_has_a_whole_one():
    suspects, clock = Suspects(longest=0.4), asyncio.get_running_loop().time
    async with suspects.alone("run", ["small"]):
        await asyncio.sleep(0.2)
        came = clock()
        async with suspects.alone("effect", ["small"]), suspects.alone("effect", ["big"]):
            assert clock() - came > 0.39


@pytest.mark.parametrize("form", ["call", "block"])
async def test_a_held_call_with_no_key_is_joined_after_a_default_has_changed(ledger, form):
    mails = Provider("lose_reply")

    def declare(app, default):
        @app.tool
        async def mail(to: str, retries: int = default) -> None:
            mails.send(to)

        async def turn():
            async with app.begin("chat"):
                await mail("ann", 5)

        return turn if form == "block" else lambda: mail("ann", 5)

    async with deployed(declare, 3) as (app, call):
        await app.resolve((await held(call())).effect_id, happened=True, by="al")
    async with deployed(declare, 5) as (_, call):
        await call()
    assert mails.acts == ["ann"]


@pytest.mark.parametrize("form", ["tool", "workflow"])
async def test_a_key_that_spells_out_a_default_is_found_once_that_has_changed(ledger, form):
    sent = []

    def declare(app, default):
        class Ref(BaseModel):
            order: str
            region: str = default

        async def charge(ref: Ref) -> None:
            sent.append(ref.region)

        charge = getattr(app, form)(key="ref")(charge)
        return lambda region: charge(Ref(order="7", region=region))

    async with deployed(declare, "eu") as (_, charge):
        await charge("eu")
    async with deployed(declare, "us") as (_, charge):
        await charge("eu")
        await charge("asia")
    assert sent == ["eu", "asia"]
