"""What is kept back until the commit: staged effects, quotes, checks and reservations."""

import asyncio

import pytest
from support import street as streets
from support.shop import held
from support.street import aborted, hold_of
from support.waiting import reaches

import onceward as ow

street = streets.street


async def test_a_commit_releases_in_the_safest_order(app, street):
    news, wire = street.tool("news", visible=True), street.tool("wire")
    post, charge = street.tool("post", undo=True, visible=True), street.tool("charge", undo=True)
    seat = street.tool("seat", expires_in=600)

    @app.workflow
    async def book():
        for tool in (news, wire, post, charge, seat):
            await tool.on_commit("7")
        assert street.acts == []

    await book()
    assert street.acts == ["seat 7", "charge 7", "post 7", "wire 7", "confirm-seat 7", "news 7"]


async def test_a_check_sees_fresh_quotes_of_the_whole_set_and_can_veto_it(app, street):
    buy, seat = street.tool("buy"), street.tool("seat", expires_in=600)
    prices, seen = {"flight": 800, "hotel": 700}, []
    buy.quote(lambda order: prices[order])

    @app.workflow
    async def trip(budget: int):
        await seat("7")
        assert [await buy.on_commit(item) for item in ("flight", "hotel")] == [800, 700]
        prices["flight"] = 900

    @trip.check
    def within(staged, budget):
        seen.extend(staged)
        if (total := sum(item.quote or 0 for item in staged)) > budget:
            return f"{total} is over the budget"

    error = await aborted(trip(1500))
    assert "the check within vetoed the commit: 1600 is over the budget" in str(error)
    assert street.acts == ["seat 7", "cancel-seat 7"]
    assert [(s.tool, s.key, s.quote, s.result) for s in seen] == [
        ("seat", "7", None, "seat 7"),
        ("buy", "flight", 900, None),
        ("buy", "hotel", 700, None),
    ]

    prices["flight"] = 800
    await trip(1600)
    assert street.acts[2:] == ["seat 7", "buy flight", "buy hotel", "confirm-seat 7"]


@pytest.mark.parametrize("verdict", [False, 0, "", ValueError("no")])
async def test_whatever_is_not_a_yes_is_a_veto(app, street, verdict):
    mail = street.tool("mail")

    async def check(staged):
        if isinstance(verdict, Exception):
            raise verdict
        return verdict

    with pytest.raises(ow.Aborted):
        async with app.begin("chat", checks=[check]):
            await mail.on_commit("7")
    assert street.acts == []


async def test_a_blocks_check_covers_its_earlier_turns_and_cannot_be_left_out(app, street):
    mail = street.tool("mail")

    def at_most_one(staged):
        return len(staged) <= 1

    async with app.begin("chat", checks=[at_most_one]) as block:
        await mail.on_commit("1")
        block.suspend()
    with pytest.raises(ow.Conflict, match="has the check at_most_one"):
        await app.begin("chat").__aenter__()
    with pytest.raises(ow.Aborted, match="vetoed"):
        async with app.begin("chat", checks=[at_most_one]):
            await mail.on_commit("2")
    assert street.acts == []


async def test_a_check_can_cause_no_effect(app, street):
    mail = street.tool("mail")

    @app.workflow
    async def book():
        pass

    @book.check
    async def meddles(staged):
        await mail("7")

    assert isinstance((await aborted(book())).cause, ow.Invalid)
    assert street.acts == []


def test_plain_code_has_checks_and_reservations_too(ledger):
    app, acts = ow.App("shop"), []

    @app.tool(key="order", expires_in=600)
    def seat(order: str) -> int:
        return 12

    seat.confirm(lambda number, order: acts.append(("confirmed", number, order)), name="ticket")
    seat.cancel(lambda number: acts.append(("cancelled", number)), name="release")

    @app.workflow
    def book(order: str):
        seat(order)

    @book.check
    async def lucky(staged, order):
        return order != "13"

    with app:
        book("7")
        with pytest.raises(ow.Aborted):
            book("13")
    assert acts == [("confirmed", 12, "7"), ("cancelled", 12)]


@pytest.fixture
def trip(app, street):
    def declare(expires_in=600, before_commit=None):
        seat, room = (street.tool(name, expires_in=expires_in) for name in ("seat", "room"))
        wire = street.tool("wire")

        @app.workflow(key="order", require=["compensation-safe", "speculation-safe"])
        async def trip(order: str):
            await seat(order)
            await room(order)
            await wire.on_commit(order)
            if before_commit:
                await before_commit()

        return trip

    return declare


async def test_reservations_and_one_irreversible_effect_are_all_or_nothing(street, trip):
    book = trip()
    street.faults["wire"].append(ow.Refused("no funds"))

    assert (await aborted(book("7"))).residue == ()
    assert street.acts == ["seat 7", "room 7", "cancel-room 7", "cancel-seat 7"]
    await book.retry("7")
    assert street.acts[4:] == ["seat 7", "room 7", "wire 7", "confirm-seat 7", "confirm-room 7"]


async def test_nothing_irreversible_is_staked_on_an_expired_reservation(street, trip):
    book = trip(0.3, lambda: asyncio.sleep(0.3))

    assert "has expired" in str(await aborted(book("7")))
    assert street.acts == ["seat 7", "room 7", "cancel-room 7", "cancel-seat 7"]


@pytest.mark.parametrize("decision", ["try", "without", "abort"])
async def test_an_expiry_after_the_irreversible_effect_is_held(app, street, decision):
    seat, wire = street.tool("seat", expires_in=3), street.tool("wire")
    street.faults["wire"].append("lose_reply")

    @app.workflow(key="order")
    async def book(order: str):
        await seat(order)
        await wire.on_commit(order)

    unknown = await held(book("7"))
    await asyncio.sleep(3)
    await app.resolve(unknown.effect_id, happened=True, by="operator")
    hold = await hold_of(app, "expired")
    assert (hold.tool, (await app.status("book:7")).state) == ("seat", "held")

    if decision == "abort":
        await app.abort("book:7", by="operator")
        assert [r.tool for r in (await reaches(app, "book:7", "residue")).residue] == ["wire"]
    else:
        await app.resolve(hold.effect_id, happened=decision == "without", by="operator")
        await reaches(app, "book:7", "committed")
    last = {"try": ["confirm-seat 7"], "without": [], "abort": ["cancel-seat 7"]}[decision]
    assert street.acts == ["seat 7", "wire 7", *last]


async def test_a_partial_release_is_held_and_named(app, street, trip):
    book = trip()
    street.faults["confirm-room"].append(ow.Refused("overbooked"))

    error = await held(book("7"))
    assert "confirm-room" in error.reason
    assert "overbooked" in error.reason
    await app.abort("trip:7", by="operator")

    status = await reaches(app, "trip:7", "residue")
    assert street.acts == ["seat 7", "room 7", "wire 7", "confirm-seat 7", "cancel-room 7"]
    assert {"wire", "seat"} <= {item.tool for item in status.residue}


async def test_a_shared_reservation_is_confirmed_once(street, app):
    seat, both = street.tool("seat", expires_in=600), asyncio.Barrier(2)

    @app.workflow
    async def book():
        await seat("7")
        await both.wait()

    await asyncio.gather(book(), book())
    assert street.acts == ["seat 7", "confirm-seat 7"]


async def test_a_reservation_needs_its_hooks_and_a_workflow(app, street):
    with pytest.raises(ow.Invalid, match="needs a workflow to confirm or cancel it"):
        await street.tool("seat", expires_in=600)("7")

    @app.tool(expires_in=600)
    async def room():
        street.act("room")

    with pytest.raises(ow.Invalid, match="needs a confirm and a cancel"):
        async with app.begin("chat"):
            await room()
    assert street.acts == []


async def test_a_retry_does_not_cancel_a_reservation_that_was_confirmed(app, street, trip):
    book = trip()
    street.faults["confirm-room"].append(ow.Refused("overbooked"))
    await held(book("7"))
    await app.abort("trip:7", by="operator")
    await reaches(app, "trip:7", "residue")
    street.faults["room"].append(ow.Refused("full"))

    assert [item.tool for item in (await aborted(book.retry("7"))).residue] == ["seat"]
    assert "cancel-seat 7" not in street.acts


async def test_a_reservation_that_has_lapsed_is_no_residue(street, trip):
    book = trip(0.3, lambda: asyncio.sleep(0.4))
    street.faults["cancel-seat"].append(ow.Refused("no such hold"))

    assert (await aborted(book("7"))).residue == ()
    await aborted(book.retry("7"))
    assert street.acts.count("seat 7") == 2


async def test_nothing_irreversible_is_tried_again_after_the_expiry(street, trip):
    street.faults["wire"].append(ow.NotSent("busy", retry_after=2))

    assert "has expired" in str(await aborted(trip(2)("7")))
    assert street.acts == ["seat 7", "room 7", "cancel-room 7", "cancel-seat 7"]


async def test_a_key_that_is_taken_stops_the_release_before_it_begins(app, street):
    mail, pay = street.tool("mail"), street.tool("pay")
    await pay("7", 100)

    with pytest.raises(ow.Aborted, match="cents was 100 and is now 900"):
        async with app.begin("chat"):
            await mail.on_commit("7")
            await pay.on_commit("7", 900)
    assert street.acts == ["pay 7 100"]


async def test_a_check_that_a_later_turn_adds_binds_the_rest(app):
    def never(staged):
        return False

    for checks in ([], [never]):
        async with app.begin("chat", checks=checks) as block:
            block.suspend()
    with pytest.raises(ow.Conflict, match="the check never"):
        await app.begin("chat").__aenter__()
    with pytest.raises(ow.Invalid, match="define each with def"):
        app.begin("chat", checks=[lambda staged: True])


async def test_what_a_check_reads_is_depended_on(app, street):
    (get, put, _), pause, wire = street.counters(wait=0.1), streets.Pause(), street.tool("wire")

    @app.workflow
    async def deposit():
        await put("balance", 1000)
        await pause()

    @app.workflow(key="order")
    async def spend(order: str):
        await wire.on_commit(order, 900)

    @spend.check
    async def covered(staged):
        return staged[0].args["cents"] <= await get("balance")

    first = await pause.start(deposit())
    await held(spend("7"))
    pause.end(ValueError())
    await aborted(first)
    assert (await aborted(spend("7"))).kind == "dependency"
    assert street.acts == ["put balance 1000", "restore balance 0"]


async def test_a_reservation_that_another_has_confirmed_does_not_expire(app, street):
    seat, mail = street.tool("seat", expires_in=2), street.tool("mail")
    async with app.begin("book"):
        await seat("7")
    await asyncio.sleep(2)
    street.faults["mail"].append(ow.NotSent("busy"))

    async with app.begin("remind"):
        await seat("7")
        await mail.on_commit("7")
    assert street.acts == ["seat 7", "confirm-seat 7", "mail 7"]
