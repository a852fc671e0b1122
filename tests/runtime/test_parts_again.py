"""Parts that were cut short or had passed, when their workflow goes on or is run again."""

import asyncio
import contextlib

import pytest
from support import street as streets
from support.shop import held
from support.street import Pause, cancel
from support.waiting import reaches

import onceward as ow

street = streets.street


@pytest.fixture
def review(street):
    return street.tool("review", approval=True)


async def approved(app, call):
    """The status that a workflow ends in, once it has been held, approved and run again."""
    error = await held(call)
    await app.approve(error.effect_id, by="operator")
    return await reaches(app, error.workflow_id, "committed", "aborted", "residue")


@pytest.mark.parametrize("key", [None, "order"])
async def test_a_nested_workflow_that_a_turn_left_running_is_resumed(app, street, review, key):
    wire, pause = street.tool("wire", key=None), Pause()

    @app.workflow(key=key)
    async def pay(order: str):
        await wire(order, 900)
        await pause()

    async with app.begin("chat") as block:
        running = await pause.start(pay("7"))
        await held(review("7"))
        block.suspend()
    await cancel(running)
    pause.end()
    await app.approve((await app.holds())[0].effect_id, by="operator")

    async with app.begin("chat"):
        await pay("7")
    assert sorted(street.acts) == ["review 7", "wire 7 900"]


async def test_a_nested_id_does_not_commit_unless_this_run_finished_it(app, street, review):
    mail, runs = street.tool("mail"), []

    @app.workflow(key="order")
    async def notify(order: str):
        runs.append(order)
        if len(runs) == 2:
            await pause()
        await mail.on_commit(order)

    @app.workflow
    async def outer():
        left.append(await pause.start(notify("7")))
        await review("7")

    pause, left = Pause(), []
    assert (await approved(app, outer())).state == "committed"
    await cancel(left[1])
    await notify("7")
    assert street.acts == ["review 7", "mail 7"]


async def test_a_cancelled_winner_is_undone_before_the_fallback_writes(app, street):
    (_, put, _), undoing, booked = street.counters(), Pause(), Pause()
    room = app.tool(lambda: None, name="room")

    @room.undo
    async def free(result):
        await undoing()

    async def loser():
        await asyncio.to_thread(room)
        booked.end()
        await asyncio.Event().wait()

    async def winner():
        await booked()
        await put("a", 1)

    async with app.begin("chat"):
        await cancel(await undoing.start(app.speculate(winner, loser)))
        undoing.end()
        await put("a", 5)
    assert street.acts == ["put a 1", "restore a 0", "put a 5"]


async def test_a_part_that_was_cancelled_is_out_of_the_next_turns_way(app, street):
    (get, put, _), pause = street.counters(), Pause()

    @app.workflow
    async def edit():
        await put("a", 1)
        await pause()

    async with app.begin("chat") as block:
        await cancel(await pause.start(edit()))
        block.suspend()
    async with app.begin("chat"):
        assert await get("a") == 0


async def test_a_part_that_timed_out_times_out_on_a_rerun_too(app, street, review):
    seat, train = (street.tool(name, undo=True) for name in ("seat", "train"))
    pause = Pause()

    @app.workflow
    async def flight():
        await seat("7")
        await pause()

    @app.workflow
    async def trip():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(await pause.start(flight()), 0.2)
        pause.end()
        await train("7")
        await review("7")

    assert (await approved(app, trip())).state == "committed"
    assert street.acts == ["seat 7", "undo-seat 7", "train 7", "review 7"]


async def test_a_nested_check_that_has_passed_is_not_run_again(app, street, review):
    mail, verdicts = street.tool("mail"), [True]

    @app.workflow
    async def notify():
        await mail.on_commit("7")

    notify.check(lambda staged: bool(verdicts and verdicts.pop()))

    @app.workflow
    async def outer():
        await notify()
        await review("7")

    assert (await approved(app, outer())).state == "committed"
    assert street.acts == ["review 7", "mail 7"]


def shop(acts, down):
    app = ow.App("shop", lease=2)
    street = streets.Street(app)
    mail, review = street.tool("mail"), street.tool("review", approval=True)

    @app.tool(key="order", omit="client")
    async def charge(client, order: str):
        acts.append("charge")

    @charge.undo(wait=0.2 if down else 60)
    async def refund(result, client):
        if down:
            raise ow.NotSent("down")
        acts.append("refund")

    @app.workflow
    async def flight(order: str):
        await charge(object(), order)
        raise ValueError("no seat")

    @app.workflow(key="order")
    async def book(order: str):
        await mail.on_commit(order)
        if order == "nested":
            with contextlib.suppress(ow.Aborted):
                await flight(order)
        else:
            await charge(object(), order)
            await review(order)

    return app, book


@pytest.mark.parametrize("order", ["plain", "nested"])
async def test_an_undo_gets_its_client_in_another_process(ledger, order):
    acts = []
    app, book = shop(acts, down=True)
    async with app:
        await held(book(order))
    app, _ = shop(acts, down=False)
    async with app:
        if order == "plain":
            await app.abort("book:plain", by="operator")
        await reaches(app, f"book:{order}", "aborted" if order == "plain" else "committed")
    assert acts == ["charge", "refund"]


async def test_a_race_that_a_bug_has_lost_undoes_nothing(app, street):
    hall = street.tool("hall", undo=True)

    async def full():
        raise ValueError("no room")

    async def buggy():
        return {}["room"]

    @app.workflow(key="order")
    async def book(order: str):
        await hall(order)
        await app.speculate(full, buggy)

    assert (await held(book("7"))).kind == "bug"
    assert street.acts == ["hall 7"]


async def test_a_branch_that_swallows_the_hold_of_a_read_does_not_win(app, street):
    (get, _, _), van = street.counters(), street.tool("van", undo=True, approval=True, wait=0)
    waiting, seen = asyncio.Event(), []

    async def look():
        await waiting.wait()
        with contextlib.suppress(ow.Held):
            seen.append(await get("room"))

    async def stubborn():
        with contextlib.suppress(ow.Held):
            await van("7")
        waiting.set()
        await asyncio.Event().wait()

    @app.workflow(key="order")
    async def book(order: str):
        await app.speculate(stubborn, look)

    await held(book("7"))

    assert seen == []
    assert (await app.status("book:7")).state != "committed"


async def test_a_part_that_swallows_a_hold_sends_nothing_from_a_part_within_it(app, street):
    hall, van = street.tool("hall", undo=True), street.tool("van", undo=True)
    (_, put, _), pause = street.counters(wait=0.1), Pause()

    @app.workflow
    async def occupy():
        await put("room", 1)
        await pause()

    @app.workflow
    async def inner():
        await van("7")

    @app.workflow
    async def outer():
        with contextlib.suppress(ow.Held):
            await put("room", 2)
        await inner()

    async def turn():
        async with app.begin("chat"):
            await hall("7")
            await outer()

    occupying = await pause.start(occupy())
    await held(turn())

    assert street.acts == ["put room 1", "hall 7"]
    pause.end()
    await occupying
