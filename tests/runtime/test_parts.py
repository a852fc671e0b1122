"""Nested workflows and branches that are cancelled, held, left out or run side by side."""

import asyncio
import contextlib

import pytest
from support import street as streets
from support.shop import held
from support.street import Pause, aborted, cancel, hold_of
from support.waiting import reaches, until

import onceward as ow

street = streets.street


async def test_a_nested_workflows_residue_is_not_sent_again(app, street):
    wire = street.tool("wire", key=None)

    @app.workflow(key="order")
    async def pay(order: str):
        await wire(order, 900)

    @app.workflow
    async def trip():
        await pay("7")
        raise ValueError("no flight")

    await aborted(trip())
    assert [item.tool for item in (await aborted(pay("7"))).residue] == ["wire"]
    await pay.retry("7")
    assert street.acts == ["wire 7 900"]


@pytest.mark.parametrize("when", ["racing", "undoing"])
async def test_nothing_of_a_cancelled_speculation_is_committed(app, street, when):
    invite, pause, booked = street.tool("invite"), Pause(), set()

    @app.tool(key="name")
    async def room(name: str):
        booked.add(name)

    @room.undo
    async def free(result, name: str):
        if when == "undoing":
            await pause()
        booked.remove(name)

    async def plan(name):
        await room(name)
        await invite.on_commit(name)
        if when == "racing" and name < "C":
            await pause()
        return name

    def either(one, other):
        return app.speculate(lambda: plan(one), lambda: plan(other), choose=min)

    @app.workflow
    async def meet():
        await cancel(await pause.start(either("A", "B")))
        pause.end()
        return await either("C", "D")

    assert await meet() == "C"
    assert (street.acts, booked) == (["invite C"], {"C"})


async def test_a_nested_workflow_that_a_rerun_leaves_out_does_not_commit(app, street):
    mail, review, first = street.tool("mail"), street.tool("review", approval=True), [True]

    @app.workflow(key="order")
    async def notify(order: str):
        await mail.on_commit(order)

    @app.workflow(key="order")
    async def outer(order: str):
        if first and first.pop():
            await notify(order)
        await review(order)

    await app.approve((await held(outer("7"))).effect_id, by="operator")
    await reaches(app, "outer:7", "committed")
    assert street.acts == ["review 7"]
    await notify("7")
    assert street.acts == ["review 7", "mail 7"]


@pytest.mark.parametrize("resumed", [True, False])
async def test_a_block_does_not_undo_a_held_nested_workflow_unasked(app, street, resumed):
    refund = street.tool("refund", undo=True, approval=True)

    @app.workflow(key="order")
    async def settle(order: str):
        await refund(order)

    async def turn(calls):
        async with app.begin("chat"):
            if calls:
                await settle("7")

    await app.approve((await held(turn(True))).effect_id, by="operator")
    await until(lambda: street.acts)
    assert (await held(turn(False))).kind == "unfinished"
    if not resumed:
        id = (await hold_of(app, "unfinished")).effect_id
        await app.resolve(id, happened=False, by="operator")

    await turn(resumed)
    assert street.acts == ["refund 7", *["undo-refund 7"] * (not resumed)]


async def test_a_nested_workflow_takes_nothing_once_its_checks_have_run(app, street):
    pay, late = street.tool("pay"), Pause()

    async def straggle():
        await late()
        await pay.on_commit("7", 900)

    @app.workflow
    async def payroll():
        tasks.append(await late.start(straggle()))

    payroll.check(lambda staged: not staged)
    tasks = []

    async with app.begin("month"):
        await payroll()
        late.end()
        with pytest.raises(ow.Invalid, match="This part of the workflow month has ended"):
            await tasks[0]
    assert street.acts == []


def one_level_down(app, write):
    @app.workflow
    async def store(name: str, value: int):
        await write(name, value)

    return store


@pytest.mark.parametrize("deeper", [False, True])
async def test_nested_workflows_side_by_side_lose_no_update(app, street, deeper):
    (get, put, _), pause = street.counters(), Pause()
    put = one_level_down(app, put) if deeper else put

    @app.workflow
    async def deposit(amount: int):
        value = await get("a")
        if amount == 20:
            await pause()
        try:
            await put("a", value + amount)
        except (ow.Stale, ow.Aborted):
            await put("a", await get("a") + amount)

    async with app.begin("batch"):
        slow = await pause.start(deposit(20))
        await deposit(10)
        pause.end()
        await slow
        await deposit(5)
    assert street.acts == ["put a 10", "put a 30", "put a 35"]


@pytest.mark.parametrize("deeper", [False, True])
async def test_a_read_cannot_build_on_another_parts_staged_write(app, street, deeper):
    get, put, _ = street.counters()
    stage = one_level_down(app, put.on_commit) if deeper else put.on_commit

    @app.workflow
    async def deposit(amount: int):
        await stage("a", await get("a") + amount)

    async with app.begin("batch"):
        await deposit(10)
        assert "its read cannot have seen" in str(await aborted(deposit(20)))
    assert street.acts == ["put a 10"]


async def test_one_key_is_staged_with_one_set_of_arguments(app, street):
    pay = street.tool("pay")

    @app.workflow
    async def inner():
        await pay.on_commit("7", 100)

    async with app.begin("chat"):
        await inner()
        with pytest.raises(ow.Conflict, match="cents was 100 and is now 900"):
            await pay.on_commit("7", 900)
    assert street.acts == ["pay 7 100"]


async def test_having_waited_for_a_nested_id_is_no_deadlock(app, street, ledger):
    (_, put, _), one, two = street.counters(wait=0.5), Pause(), Pause()

    @app.workflow(key="order")
    async def stay(order: str):
        pass

    @app.workflow(key="name")
    async def trip(name: str):
        if name != "writer":
            await stay("7")
        await (one() if name == "failing" else put("a", 1))
        if name == "writer":
            await two()

    failing, writer = await one.start(trip("failing")), await two.start(trip("writer"))
    second = asyncio.create_task(trip("second"))
    await until(lambda: ledger.sql("SELECT 1 FROM onceward.log WHERE route_status = 'behind'"))
    one.end(ValueError())
    await aborted(failing)

    assert (await held(second)).kind == "resource"
    two.end()
    await writer
    await reaches(app, "trip:second", "committed")


async def test_a_losing_branch_gives_up_its_place_in_a_queue(app, street, ledger):
    (_, put, _), one, two = street.counters(), Pause(), Pause()
    wants = "SELECT 1 FROM onceward.log WHERE route_status = 'wants'"

    @app.workflow
    async def other():
        await put("a", 1)
        await one()

    @app.workflow
    async def plan():
        await app.speculate(lambda: put("a", 2), lambda: until(lambda: ledger.sql(wants)[1:]))
        await two()

    first = await one.start(other())
    second = await two.start(plan())
    one.end()
    await first
    await put("a", 3)
    two.end()
    await second
    assert street.acts == ["put a 1", "put a 3"]


async def test_a_read_that_saw_a_discarded_part_is_made_again(app, street):
    (_, put, _), writing, reading = street.counters(), Pause(), Pause()

    @app.tool(read_only=True, resource="counter:{name}")
    async def fetch(name: str) -> int:
        value = street.values[name]
        await reading()
        return value

    @app.workflow
    async def inner():
        await put("room", 12)
        await writing()

    @app.workflow
    async def outer():
        await aborted(inner())

    @app.workflow
    async def look() -> int:
        return await fetch("room")

    writer, reader = await writing.start(outer()), await reading.start(look())
    writing.end(ValueError())
    await writer
    reading.end()
    assert await reader == 0


async def test_a_sharer_of_a_losing_branchs_effect_does_not_commit(app, street):
    room, letter = street.tool("room", undo=True), street.tool("letter", undo=True)
    street.faults["letter"].append("lose_reply")
    sent = asyncio.Event()

    async def slow():
        await room("7")
        with contextlib.suppress(ow.Held):
            await letter("7")
        sent.set()
        await asyncio.Event().wait()

    @app.workflow(key="order")
    async def plan(order: str):
        await app.speculate(slow, sent.wait)

    @app.workflow(key="order")
    async def other(order: str):
        await letter(order)

    id = (await held(plan("7"))).effect_id
    await held(other("7"))
    await app.resolve(id, happened=True, result="letter 7", by="operator")
    assert "discarded that work" in (await reaches(app, "other:7", "aborted")).cause
