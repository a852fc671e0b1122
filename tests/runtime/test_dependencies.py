"""Nested workflows, speculative branches, and commits that wait for other workflows."""

import asyncio
import contextlib

import pytest
from support import street as streets
from support.shop import held
from support.street import Pause, aborted, hold_of
from support.waiting import reaches

import onceward as ow

street = streets.street


@pytest.fixture
def stay(app, street):
    room, mail = street.tool("room", undo=True), street.tool("mail")

    @app.workflow(key="order")
    async def stay(order: str) -> str:
        await mail.on_commit(order)
        booked = await room(order)
        if order == "full":
            raise ValueError("no beds")
        return booked

    return stay


async def test_a_nested_workflow_stands_or_falls_with_the_outer_one(app, street, stay):
    @app.workflow
    async def trip(goes: bool):
        assert await stay("7") == await stay("7") == "room 7"
        assert (await app.status("stay:7")).state == "open"
        if not goes:
            raise ValueError("no flight")

    await aborted(trip(False))
    assert (await app.status("stay:7")).state == "aborted"
    await trip(True)
    assert await stay("7") == "room 7"
    assert street.acts == ["room 7", "undo-room 7", "room 7", "mail 7"]


async def test_the_outer_workflow_can_go_on_without_a_nested_one_that_aborted(app, street, stay):
    @app.workflow
    async def trip():
        assert isinstance((await aborted(stay("full"))).cause, ValueError)
        assert street.acts == ["room full", "undo-room full"]
        return await stay("7")

    assert await trip() == "room 7"
    assert street.acts[2:] == ["room 7", "mail 7"]


async def test_whoever_calls_a_nested_workflow_waits_for_its_outer_one(app, street, stay):
    pause = Pause()

    @app.workflow
    async def trip():
        await stay("7")
        await pause()

    outer = await pause.start(trip())
    alone = asyncio.create_task(stay("7"))
    with pytest.raises(ow.Conflict, match="Abort that one"):
        await app.abort("stay:7", by="operator")
    pause.end(ValueError())
    await aborted(outer)

    assert await alone == "room 7"
    assert street.acts == ["room 7", "undo-room 7", "room 7", "mail 7"]


async def test_what_a_discarded_part_leaves_standing_holds_the_commit(app, street, stay):
    street.faults["undo-room"].append(ow.Refused("not refundable"))

    @app.workflow(key="order")
    async def trip(order: str):
        with contextlib.suppress(ow.Aborted):
            await stay("full")
        await stay(order)

    error = await held(trip("7"))
    assert "not refundable" in error.reason
    await app.resolve(error.effect_id, happened=True, by="operator")
    assert [item.tool for item in (await reaches(app, "trip:7", "committed")).residue] == ["room"]
    assert street.acts == ["room full", "room 7", "mail 7"]


async def test_only_the_chosen_branch_survives(app, street, stay):
    @app.workflow
    async def trip():
        branches = (lambda order=order: stay(order) for order in ("a", "b", "full"))
        return await app.speculate(*branches, choose=max)

    assert await trip() == "room b"
    assert sorted(street.acts) == [
        *("mail b", "room a", "room b", "room full", "undo-room a", "undo-room full")
    ]


async def test_a_losing_branch_in_flight_is_undone_once_its_outcome_is_known(app, street):
    flight, sending, lost = street.tool("flight", undo=True), asyncio.Event(), asyncio.Event()

    @app.tool
    async def train():
        sending.set()
        await lost.wait()
        street.act("train")

    train.undo(lambda result: street.act("undo-train"), name="undo-train")

    async def slow():
        try:
            await train()
        finally:
            lost.set()

    async def fast():
        await sending.wait()
        return await flight("7")

    async with app.begin("chat"):
        assert await app.speculate(slow, fast) == "flight 7"
        assert street.acts == ["flight 7", "train", "undo-train"]


async def test_the_winner_stays_the_winner_when_the_workflow_is_run_again(app, street, stay):
    review = street.tool("review", approval=True)

    @app.workflow(key="order")
    async def trip(order: str) -> str:
        room = await app.speculate(lambda: stay("a"), lambda: stay("b"), choose=lambda r: r[1])
        await review(order)
        return room

    await app.approve((await held(trip("7"))).effect_id, by="operator")
    assert (await reaches(app, "trip:7", "committed")).result == "room b"
    assert street.acts[2:] == ["undo-room a", "review 7", "mail b"]


async def test_an_effect_that_the_winner_shares_with_a_loser_stays(app, street):
    visa = street.tool("visa", undo=True)

    @app.workflow
    async def trip():
        await app.speculate(lambda: visa("7"), lambda: visa("7"), choose=lambda all: all[1])

    await trip()
    assert street.acts == ["visa 7"]


async def test_a_branch_does_nothing_that_it_could_not_take_back(app, street):
    mail = street.tool("mail")

    @app.workflow
    async def trip():
        await app.speculate(lambda: mail("a"), lambda: mail("b"))

    assert "this branch may lose" in str(await aborted(trip()))
    assert street.acts == []


async def test_branches_stage_their_writes_to_one_resource(app, street):
    _, put, _ = street.counters()

    @app.workflow
    async def edit(staged: bool):
        async def branch(value):
            await (put.on_commit if staged else put)("a", value)
            return value

        return await app.speculate(lambda: branch(1), lambda: branch(2), choose=max)

    assert await edit(True) == 2
    assert street.acts == ["put a 2"]
    assert await edit(False) == street.values["a"]
    assert len(street.acts) == 2


@pytest.mark.parametrize("survives", [True, False])
@pytest.mark.parametrize("through", ["a read", "a key", "a declaration"])
async def test_a_commit_waits_for_what_it_depends_on(app, street, through, survives):
    (get, put, _), pause = street.counters(wait=0.1), Pause()
    ticket, mail = street.tool("ticket", undo=True, wait=0.1), street.tool("mail")

    @app.workflow(key="order")
    async def book(order: str):
        await put("room", 12)
        await ticket(order)
        await pause()

    @app.workflow(key="order")
    async def invite(order: str):
        if through == "a declaration":
            await app.depend_on(f"book:{order}", wait=0.1)
        else:
            await (get("room") if through == "a read" else ticket(order))
        await mail.on_commit(order)

    booking = await pause.start(book("7"))
    assert "waits for book:7 to end" in (await held(invite("7"))).reason
    await hold_of(app, "dependency")
    assert "mail 7" not in street.acts
    pause.end(None if survives else ValueError())
    await (booking if survives else aborted(booking))

    status = await reaches(app, "invite:7", "committed" if survives else "aborted")
    assert street.acts.count("mail 7") == survives
    assert street.acts.count("undo-ticket 7") != survives
    assert survives or "it rests on book:7, which aborted" in status.cause


@pytest.mark.parametrize("happened", [True, False])
async def test_a_sharer_that_comes_back_late_still_rests_on_the_senders_work(app, street, happened):
    hall, van = street.tool("hall", undo=True), street.tool("van", undo=True)
    street.faults["van"] += ["lose_reply"] if happened else [TimeoutError(), ow.Refused()]

    @app.workflow(key="order")
    async def lead(order: str):
        await hall(order)
        await van(order)
        raise ValueError("cancelled")

    async def follow(id):
        async with app.begin(id):
            with contextlib.suppress(ow.Refused):
                await van("7")

    id = (await held(lead("7"))).effect_id
    await held(follow("second"))
    await app.resolve(id, happened=happened, result="van 7" if happened else None, by="operator")
    await reaches(app, "lead:7", "aborted")

    if happened:
        for id in ("third", "second"):
            assert "rests on lead:7" in str(await aborted(follow(id)))
        assert street.acts == ["hall 7", "van 7", "undo-hall 7", "undo-van 7"]
    else:
        await follow("second")
        assert street.acts == ["hall 7", "undo-hall 7"]


@pytest.mark.parametrize("fails_first", [True, False])
@pytest.mark.parametrize("retry", ["commits", "aborts"])
async def test_a_bug_in_what_it_depends_on_undoes_nothing(app, street, fails_first, retry):
    ticket, pause, mended = street.tool("ticket", undo=True), Pause(), []

    @app.workflow(key="order")
    async def check(order: str):
        if not mended:
            await pause()
        elif retry == "aborts":
            raise ValueError("no")

    @app.workflow(key="order")
    async def book(order: str):
        await ticket(order)
        await app.depend_on(f"check:{order}", wait=0.1)

    checking = await pause.start(check("7"))
    if not fails_first:
        await held(book("7"))
    pause.end(KeyError("seat"))
    await aborted(checking)
    hold = await held(book("7"))
    assert "That failed (KeyError" in hold.reason
    assert "onceward resolve book:7 --abort" in str(hold)
    assert street.acts == ["ticket 7"]

    mended.append(True)
    with contextlib.suppress(ow.Aborted):
        await check.retry("7")

    await reaches(app, "book:7", "committed" if retry == "commits" else "aborted")
    assert street.acts == ["ticket 7"] + ["undo-ticket 7"] * (retry == "aborts")


async def test_a_workflow_that_a_bug_ended_is_run_anew_as_a_nested_one(app, street):
    ticket, seats = street.tool("ticket", undo=True), {}

    @app.workflow(key="order")
    async def check(order: str):
        return seats[order]

    @app.workflow(key="order")
    async def book(order: str):
        await ticket(order)
        return await check(order)

    await aborted(check("7"))
    seats["7"] = 12

    assert await book("7") == 12
    assert street.acts == ["ticket 7"]


async def test_workflows_that_depend_on_each_other_do_not_wait_for_ever(app):
    both = asyncio.Barrier(2)

    @app.workflow(key="name")
    async def wait(name: str, other: str):
        await both.wait()
        await app.depend_on(f"wait:{other}")

    errors = await asyncio.gather(aborted(wait("a", "b")), aborted(wait("b", "a")))
    assert sorted("deadlock" in str(error) for error in errors) == [False, True]


async def test_only_another_workflow_that_exists_can_be_depended_on(app):
    async with app.begin("chat"):
        with pytest.raises(ow.Invalid, match="no workflow with the id 'chta'"):
            await app.depend_on("chta")
        with pytest.raises(ow.Invalid, match="on itself"):
            await app.depend_on("chat")
    with pytest.raises(ow.Invalid, match="only inside a workflow"):
        await app.depend_on("chat")


def test_plain_code_nests_and_speculates(ledger):
    app, acts = ow.App("shop"), []

    @app.tool(key="name")
    def room(name: str) -> str:
        acts.append(name)
        return name

    room.undo(lambda result: acts.remove(result), name="free")

    @app.workflow(key="name")
    def stay(name: str) -> str:
        return room(name)

    @app.workflow
    def trip() -> str:
        return asyncio.run(app.speculate(lambda: stay("a"), lambda: stay("b"), choose=max))

    with app:
        assert trip() == "b"
    assert acts == ["b"]
