"""Workflows written as `begin` blocks."""

import asyncio
import contextlib

import pytest
from support.shop import Provider, held, tool
from support.waiting import reaches

import onceward as ow


async def test_leaving_the_block_commits(app):
    world = Provider()
    charge, send = tool(app, "charge", world), tool(app, "send", world)

    async with app.begin("chat") as workflow:
        await send.on_commit("mail")
        await charge("charge")
        assert (await app.status(workflow.id)).state == "open"

    assert (await app.status("chat")).state == "committed"
    assert world.acts == ["charge", "mail"]


async def test_an_exception_aborts_and_is_raised_with_a_note_of_any_residue(app):
    refunds = Provider()
    charge, send = tool(app, "charge", Provider(), undo=refunds), tool(app, "send", Provider())

    with pytest.raises(ValueError, match=r"residue.*send"):
        async with app.begin("chat"):
            await charge("7")
            await send("7")
            raise ValueError

    assert len(refunds.acts) == 1
    with pytest.raises(ow.Aborted, match="ValueError"):
        await app.begin("chat").__aenter__()


async def test_cancelling_a_block_holds_it_until_its_deadline(app):
    refunds, inside = Provider(), asyncio.Event()
    charge = tool(app, "charge", Provider(), undo=refunds)

    async def turn():
        async with app.begin("chat", deadline=3):
            await charge("7")
            inside.set()
            await asyncio.Event().wait()

    task = asyncio.create_task(turn())
    await inside.wait()
    task.cancel()

    (hold,) = (await reaches(app, "chat", "held")).holds
    assert (hold.kind, refunds.acts) == ("failing", [])
    assert "deadline" in (await reaches(app, "chat", "aborted")).cause
    assert len(refunds.acts) == 1


async def test_a_later_turn_goes_on_where_a_suspended_one_left_off(app):
    world, mail, ticks = Provider(), Provider(), iter(range(9))
    write, send = tool(app, "write", world, key=None), tool(app, "send", mail)
    now = app.step(name="now")(lambda: next(ticks))

    async with app.begin("chat") as workflow:
        await write("A")
        await send.on_commit("7")
        first = now()
        workflow.suspend()
    assert ((await app.status("chat")).state, mail.acts) == ("open", [])

    async with app.begin("chat"):
        await write("A")
        assert now() != first
    assert (world.acts, mail.acts) == (["A", "A"], ["7"])


async def test_a_block_that_nobody_comes_back_to_aborts_at_its_deadline(app):
    refunds = Provider()
    charge = tool(app, "charge", Provider(), undo=refunds)

    async with app.begin("chat", deadline=1) as workflow:
        await charge("7")
        workflow.suspend()

    assert "deadline" in (await reaches(app, "chat", "aborted")).cause
    assert len(refunds.acts) == 1


async def test_held_leaves_the_block_open_and_the_next_turn_gets_the_outcome(app):
    mail, refunds = Provider("lose_reply"), Provider()
    charge, send = tool(app, "charge", Provider(), undo=refunds), tool(app, "send", mail, key=None)

    async def turn():
        async with app.begin("chat"):
            await charge("7")
            return await send("7")

    error = await held(turn())
    assert (await app.status("chat")).state == "held"
    await app.resolve(error.effect_id, happened=True, result={"receipt": 1}, by="operator")

    assert await turn() == {"receipt": 1}
    assert (mail.acts, refunds.acts) == (["7"], [])


@pytest.mark.parametrize("kept_from_shipping", [False, True])
async def test_a_block_that_swallows_held_commits_only_on_proof_and_if_whole(
    app, kept_from_shipping
):
    ship = Provider()
    charge, dispatch = tool(app, "charge", Provider("lose_reply")), tool(app, "ship", ship)

    async def turn():
        async with app.begin("chat"):
            with contextlib.suppress(ow.Held):
                await charge("7")
            if kept_from_shipping:
                await held(dispatch("7"))

    await app.resolve((await held(turn())).effect_id, happened=True, by="operator")

    if kept_from_shipping:
        async with app.begin("chat"):
            assert ship.requests == []
            await dispatch("7")
    await reaches(app, "chat", "committed")


async def test_an_exception_under_unknown_undoes_nothing_until_there_is_proof(app):
    refunds = Provider()
    charge = tool(app, "charge", Provider(None, "lose_reply"), undo=refunds)

    with pytest.raises(ValueError, match="It is unknown whether"):
        async with app.begin("chat"):
            await charge("7")
            error = await held(charge("8"))
            raise ValueError
    assert ((await app.status("chat")).state, refunds.requests) == ("held", [])

    await app.resolve(error.effect_id, happened=True, result={"receipt": 2}, by="operator")
    await reaches(app, "chat", "aborted")
    assert refunds.acts == [("charge", "8", {"receipt": 2}), ("charge", "7", {"receipt": 1})]


async def test_a_committed_block_replays_and_takes_nothing_new(app):
    bank = Provider()
    charge = tool(app, "charge", bank, key=None)
    for _ in range(2):
        async with app.begin("chat"):
            assert await charge("7") == {"receipt": 1}

    with pytest.raises(ow.Conflict, match="has committed"):
        async with app.begin("chat"):
            await charge("8")
    assert bank.acts == ["7"]


async def test_turns_take_their_turn(app):
    inside, most = 0, 0

    async def turn():
        nonlocal inside, most
        async with app.begin("chat") as workflow:
            inside += 1
            most = max(most, inside)
            await app.status("chat")
            inside -= 1
            workflow.suspend()

    await asyncio.gather(*(turn() for _ in range(5)))
    assert most == 1


async def test_a_person_can_abort_a_block_that_is_under_way(app):
    bank, refunds = Provider(), Provider()
    charge = tool(app, "charge", bank, undo=refunds)

    with pytest.raises(ow.Aborted):
        async with app.begin("chat"):
            await charge("7")
            await app.abort("chat", by="operator")
            await charge("8")

    await reaches(app, "chat", "aborted")
    assert (bank.acts, len(refunds.acts)) == (["7"], 1)


async def test_a_turn_that_was_held_can_be_played_again_from_its_start(app):
    mail = Provider()
    send, charge = tool(app, "send", mail, key=None), tool(app, "charge", Provider("lose_reply"))

    async def turn():
        async with app.begin("call:1"):
            await send("7")
            await charge("7")

    await app.resolve((await held(turn())).effect_id, happened=True, by="operator")
    await turn()
    assert mail.acts == ["7"]


async def test_a_key_refused_while_the_block_was_away_is_free(app):
    bank = Provider("lose_request", ow.Refused("too much"))
    charge = tool(app, "charge", bank)

    async def turn(cents):
        async with app.begin("chat"):
            await charge("7", cents)

    error = await held(turn(900))
    await app.resolve(error.effect_id, happened=False, by="operator")
    await reaches(app, error.effect_id, "aborted")

    await turn(500)
    assert bank.acts == ["7"]


async def test_a_staged_effect_is_not_lost_in_an_outage(private_ledger):
    mail = Provider()
    async with ow.App("shop", lease=20) as app:
        send = tool(app, "send", mail)
        with contextlib.suppress(ow.Unavailable):
            async with app.begin("chat"):
                await asyncio.to_thread(private_ledger.cluster.stop)
                with pytest.raises(ow.Unavailable):
                    await send.on_commit("7")
                restart = asyncio.create_task(asyncio.to_thread(private_ledger.cluster.start))
        await restart
        assert ((await app.status("chat")).state, mail.acts) in [("open", []), ("committed", ["7"])]
