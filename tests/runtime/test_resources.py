"""Effects on one resource are ordered, and a write on an overwritten read is stale."""

import asyncio

import pytest
from support import street as streets
from support.shop import held
from support.street import Pause, aborted, hold_of
from support.waiting import reaches, until

import onceward as ow

street = streets.street


def writer(app, put, name="write", pause=None):
    @app.workflow(name=name, key="value")
    async def write(value: int, counter: str = "a"):
        await put(counter, value)
        if pause:
            await pause()

    return write


@pytest.mark.parametrize("fails", [False, True])
async def test_a_second_writer_waits_until_the_first_has_ended(app, street, fails):
    (_, put, _), pause = street.counters(wait=0.1), Pause()
    first = await pause.start(writer(app, put, "slow", pause)(1))
    write = writer(app, put)

    assert "held by slow:1" in (await held(write(2))).reason
    assert (await hold_of(app, "resource")).workflow_ids == ("write:2",)
    await write(3, "b")
    pause.end(ValueError() if fails else None)
    await asyncio.wait([first])
    assert bool(first.exception()) == fails

    await reaches(app, "write:2", "committed")
    assert street.acts == ["put a 1", "put b 3", *["restore a 0"] * fails, "put a 2"]


async def test_workflows_that_stage_a_tool_with_no_resource_do_not_wait_for_each_other(app, street):
    mail = street.tool("mail", wait=0.1)

    for order in ("7", "8"):
        async with app.begin(order) as block:
            await mail.on_commit(order)
            block.suspend()
    async with app.begin("8"):
        pass

    assert street.acts == ["mail 8"]


async def test_waiters_go_in_the_order_of_asking_and_a_group_does_not_overtake(app, street):
    (_, put, add), pause = street.counters(wait=0.1), Pause()
    first = await pause.start(writer(app, add, "slow", pause)(1))
    add_to, write = writer(app, add, "add"), writer(app, put)

    await add_to(2)
    await held(write(10))
    await held(add_to(3))
    await held(put("a", 20))
    await held(write(30))
    pause.end()
    await first

    await reaches(app, "write:30", "committed")
    assert street.acts == ["add a 1", "add a 2", "put a 10", "add a 3", "put a 20", "put a 30"]


async def test_an_unknown_effect_keeps_its_resource_when_its_worker_is_gone(ledger):
    async with ow.App("shop", lease=1) as app:
        street = streets.Street(app)
        street.faults["put"].append("lose_reply")
        unknown = await held(writer(app, street.counters()[1])(1))

    async with ow.App("shop", lease=1) as app:
        street = streets.Street(app)
        await held(writer(app, street.counters(wait=1.5)[1])(2))
        assert street.acts == []
        await app.resolve(unknown.effect_id, happened=True, result=0, by="operator")
        await reaches(app, "write:2", "committed")
    assert street.acts == ["put a 2"]


@pytest.mark.parametrize("bare", [False, True])
async def test_an_attempt_that_may_still_land_keeps_the_resource(app, street, bare):
    _, put, _ = street.counters(idempotent=True, wait=1)
    street.faults["put"].append(TimeoutError())
    write = writer(app, put)

    await (put("a", 1) if bare else write(1))
    await held(write(2))
    await app.resolve((await hold_of(app, "unsettled")).effect_id, happened=True, by="operator")

    await reaches(app, "write:2", "committed")
    assert street.acts == ["put a 1", "put a 2"]


@pytest.mark.parametrize("staged", [False, True])
@pytest.mark.parametrize("through_a_step", [False, True])
async def test_a_write_on_an_overwritten_read_is_stale(app, street, staged, through_a_step):
    (get, put, _), pause = street.counters(), Pause()
    read = app.step(name="look")(_calling(get)) if through_a_step else get
    write = put.on_commit if staged else put

    @app.workflow
    async def increment():
        value = await read("a")
        await pause()
        for _ in range(2):
            with pytest.raises(ow.Stale, match="changed 'counter:a' since"):
                await write("a", value + 1)
        await write("a", await read("a") + 1)

    task = await pause.start(increment())
    await put("a", 10)
    pause.end()
    await task
    assert street.acts == ["put a 10", "put a 11"]


async def test_a_nested_workflow_that_reads_again_does_not_do_so_for_the_outer_one(app, street):
    (get, put, _), pause = street.counters(), Pause()

    @app.workflow
    async def inner():
        with pytest.raises(ow.Stale):
            await put("a", 1)
        await put("a", await get("a") + 1)

    @app.workflow
    async def outer():
        value = await get("a")
        await pause()
        await inner()
        await put("a", value + 1)

    task = await pause.start(outer())
    await put("a", 10)
    pause.end()
    assert isinstance((await aborted(task)).cause, ow.Stale)
    assert street.acts == ["put a 10", "put a 11", "restore a 10"]


def _calling(tool):
    async def call(name: str) -> int:
        return await tool(name)

    return call


async def test_a_read_stays_stale_when_its_workflow_is_run_again(app, street):
    get, put, _ = street.counters()
    review = street.tool("review", approval=True)

    @app.workflow(key="order")
    async def increment(order: str):
        value = await get("a")
        await review(order)
        await put("a", value + 1)

    error = await held(increment("7"))
    await put("a", 10)
    await app.approve(error.effect_id, by="operator")

    assert "Stale" in (await reaches(app, "increment:7", "residue")).cause
    assert street.values["a"] == 10


async def test_a_deadlock_has_one_victim_which_can_be_retried(app, street):
    (_, put, _), both = street.counters(), [Pause(), Pause()]

    @app.workflow(key="number")
    async def swap(number: int, one: str, other: str):
        await put(one, number)
        await both[number]()
        await put(other, number)

    older = await both[0].start(swap(0, "a", "b"))
    younger = await both[1].start(swap(1, "b", "a"))
    for pause in both:
        pause.end()

    await older
    error = await aborted(younger)
    assert (type(error.cause), error.kind) == (ow.Conflict, "deadlock")
    assert "swap:1 waited for 'counter:a', held by swap:0" in str(error)
    assert street.acts == ["put a 0", "put b 1", "restore b 0", "put b 0"]
    await swap.retry(1, "b", "a")
    assert street.values == {"a": 1, "b": 1}


async def test_a_block_that_nobody_is_in_does_not_keep_its_place(app, street):
    (_, put, _), pause = street.counters(wait=0.1), Pause()
    first = await pause.start(writer(app, put, "slow", pause)(1))

    async def turn():
        async with app.begin("chat"):
            await put("a", 2)

    await held(turn())
    pause.end()
    await first
    await put("a", 3)
    await turn()
    assert street.acts == ["put a 1", "put a 3", "put a 2"]


async def test_calls_outside_workflows_take_turns(app):
    inside, overlaps = set(), []

    @app.tool(key="order", resource=lambda account: account.lower())
    async def post(order: int, account: str) -> None:
        overlaps.append(len(inside))
        inside.add(order)
        await asyncio.sleep(0.01)
        inside.remove(order)

    await asyncio.gather(*(post(n, "Aa"[n % 2]) for n in range(10)))
    assert overlaps == [0] * 10


async def test_a_call_that_is_given_up_in_the_queue_blocks_nobody(app, street):
    (_, put, _), pause = street.counters(wait=0.1), Pause()
    first = await pause.start(writer(app, put, "slow", pause)(1))
    await app.abort((await held(put("a", 2))).effect_id, by="operator")
    await held(put("a", 3))
    pause.end()
    await first

    await until(lambda: street.values["a"] == 3)
    assert street.acts == ["put a 1", "put a 3"]


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"resource": "account:{acount}"}, "may name only its stored arguments"),
        ({"resource": "account:{account.id}"}, "may name only its stored arguments"),
        ({"resource": "account:{account"}, "is malformed"),
        ({"commutes": "sums"}, "so it needs one"),
    ],
)
def test_a_mistyped_resource_is_refused(options, problem):
    with pytest.raises(ow.Invalid, match=problem):
        ow.App("shop").tool(name="post", **options)(lambda account: None)


async def test_a_read_that_finds_nothing_is_a_read_and_is_replayed(app, street):
    (_, put, _), review = street.counters(), street.tool("review", approval=True)

    @app.tool(read_only=True, resource="counter:{name}")
    async def fetch(name: str) -> int:
        if name not in street.values:
            raise ow.Refused("no such counter")
        return street.values[name]

    @app.workflow(key="name")
    async def create(name: str):
        with pytest.raises(ow.Refused, match="no such counter"):
            await fetch(name)
        await review(name)
        await put(name, 1)

    error = await held(create("a"))
    await put("a", 100)
    await app.approve(error.effect_id, by="operator")
    assert "Stale" in (await reaches(app, "create:a", "residue")).cause


async def test_a_staged_write_that_is_tried_again_after_a_hold_goes_out_once(app, street):
    (_, put, add), pause = street.counters(wait=0.1), Pause()
    first = await pause.start(writer(app, put, "slow", pause)(0))

    async with app.begin("chat"):
        assert "unless you make the same call again" in str(await held(add.on_commit("a", 5)))
        pause.end()
        await first
        await add.on_commit("a", 5)
    assert street.values["a"] == 5


async def test_staged_writes_to_one_resource_are_not_reordered(app, street):
    wipe = street.tool("wipe", resource="page:{order}")
    publish = street.tool("publish", undo=True, resource="page:{order}")

    async with app.begin("chat"):
        await wipe.on_commit("7")
        await publish.on_commit("8")
        with pytest.raises(ow.Unsafe, match="a commit would release it first"):
            await publish.on_commit("7")
    assert street.acts == ["publish 8", "wipe 7"]


async def test_an_on_commit_that_is_repeated_after_a_timeout_goes_out_once(app, street):
    (_, put, add), pause = street.counters(), Pause()
    first = await pause.start(writer(app, put, "slow", pause)(0))

    @app.workflow
    async def deposit():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(add.on_commit("a", 5), 0.3)
        pause.end()
        await add.on_commit("a", 5)

    await asyncio.gather(first, deposit())
    assert street.values["a"] == 5


@pytest.mark.parametrize("rerun", [False, True])
async def test_two_tasks_of_one_workflow_lose_no_update(app, rerun):
    counter, both_have_read = {"n": 0}, asyncio.Barrier(2)

    @app.tool(read_only=True, resource="counter")
    async def get() -> int:
        return counter["n"]

    @app.tool(resource="counter")
    async def put(value: int) -> None:
        counter["n"] = value

    @app.tool(approval=rerun)
    async def pause() -> None: ...

    async def add(amount):
        value = await get()
        await both_have_read.wait()
        try:
            await put(value + amount)
        except ow.Stale:
            await put(await get() + amount)

    @app.workflow(key="id")
    async def count(id: str):
        await asyncio.gather(add(1), add(10))
        await pause()

    if rerun:
        await app.approve((await held(count("7"))).effect_id, by="al")
    await count("7")
    assert counter == {"n": 11}
