"""Workflow functions: commit, abort, staging and re-runs."""

import asyncio
import contextlib
import itertools
import threading

import psycopg
import pytest
from support.shop import Provider, held, tool
from support.waiting import reaches, until

import onceward as ow


async def test_a_finished_workflow_gives_its_outcome_without_running(app):
    bank, runs = Provider(), []
    charge = tool(app, "charge", bank)

    @app.workflow(key="order")
    async def book(order: str, seats: int = 2) -> dict:
        runs.append(order)
        return await charge(order)

    assert await asyncio.gather(book("7"), book("7")) == [{"receipt": 1}] * 2
    assert await book("7") == (await app.status("book:7")).result == {"receipt": 1}
    with pytest.raises(ow.Conflict, match="seats was 2 and is now 3"):
        await book("7", 3)
    assert runs == ["7"]


async def test_an_abort_undoes_in_reverse_order_each_with_its_own_result(app):
    world, undos = Provider(), Provider()
    reserve, charge = (tool(app, name, world, undo=undos) for name in ("reserve", "charge"))
    failure = ValueError("sold out")

    @app.workflow(key="order")
    async def book(order: str):
        await reserve(order)
        await charge(order)
        raise failure

    with pytest.raises(ow.Aborted) as aborted:
        await book("7")

    assert (aborted.value.cause, aborted.value.residue) == (failure, ())
    assert undos.acts == [("charge", "7", {"receipt": 2}), ("reserve", "7", {"receipt": 1})]
    assert (await app.status("book:7")).state == "aborted"
    with pytest.raises(ow.Aborted, match="ValueError: sold out"):
        await book("7")


async def test_what_cannot_be_undone_is_residue_by_name(app):
    undos = Provider(ow.Refused("it was edited since"))
    reserve = tool(app, "reserve", Provider(), undo=undos)
    write, send = tool(app, "write", Provider(), undo=undos), tool(app, "send", Provider())

    @app.workflow(key="order")
    async def book(order: str):
        for effect in (reserve, write, send):
            await effect(order)
        raise ValueError

    with pytest.raises(ow.Aborted, match="edited since") as aborted:
        await book("7")

    assert [item.tool for item in aborted.value.residue] == ["send", "write"]
    status = await app.status("book:7")
    assert (status.state, status.residue) == ("residue", aborted.value.residue)
    assert [name for name, *_ in undos.acts] == ["reserve"]


async def test_an_unknown_undo_holds_the_abort_and_the_key(app):
    bank, refunds = Provider(), Provider("lose_reply")
    charge = tool(app, "charge", bank, undo=refunds)

    @app.workflow(key="order")
    async def book(order: str):
        await charge(order)
        raise ValueError

    error = await held(book("7"))
    assert (await app.status("book:7")).state == "held"
    await held(charge("7"))
    await app.resolve(error.effect_id, happened=True, by="operator")

    await reaches(app, "book:7", "aborted")
    await charge("7")
    assert (len(bank.acts), len(refunds.requests)) == (2, 1)


async def test_retry_runs_an_aborted_workflow_anew(app):
    bank, refunds = Provider(), Provider()
    charge = tool(app, "charge", bank, undo=refunds)

    @app.workflow(key="order")
    async def book(order: str, fail: bool):
        receipt = await charge(order)
        if fail:
            raise ValueError
        return receipt

    with pytest.raises(ow.Aborted):
        await book("7", True)
    assert await book.retry("7", False) == await book.retry("7", False) == {"receipt": 2}
    assert (len(set(bank.requests)), len(refunds.acts)) == (2, 1)


@pytest.mark.parametrize("then", ["returns", "raises", "carries on"])
async def test_swallowing_held_neither_commits_nor_aborts_nor_sends(app, then):
    bank, refunds, mail, ship = Provider(), Provider(), Provider("lose_reply"), Provider()
    charge = tool(app, "charge", bank, undo=refunds)
    send, dispatch = tool(app, "send", mail), tool(app, "ship", ship)

    @app.workflow(key="order")
    async def book(order: str):
        await charge(order)
        try:
            await send(order)
        except ow.Held:
            if then == "returns":
                return "guessed"
            if then == "raises":
                raise RuntimeError("mail failed") from None
        with contextlib.suppress(ow.Held):
            await dispatch(order)
        return "sure"

    error = await held(book("7"))
    assert (await app.status("book:7")).state == "held"
    assert (await app.holds())[0].workflow_ids == ("book:7",)
    assert ship.requests == refunds.requests == []

    await app.resolve(error.effect_id, happened=True, by="operator")
    assert (await reaches(app, "book:7", "committed")).result == "sure"
    assert bank.acts == mail.acts == ship.acts == ["7"]


async def test_nothing_goes_out_behind_a_call_that_the_workflow_gave_up_on(app):
    ship, go = Provider(), asyncio.Event()
    dispatch = tool(app, "ship", ship)

    @app.tool(key="order")
    async def charge(order: str):
        await go.wait()
        raise TimeoutError

    @app.workflow(key="order")
    async def book(order: str):
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(charge(order), 0.1)
        go.set()
        await dispatch(order)

    await held(book("7"))
    assert ship.requests == []


async def test_a_refusal_that_the_workflow_never_saw_aborts_it(app):
    refunds, started, go = Provider(), asyncio.Event(), asyncio.Event()
    reserve = tool(app, "reserve", Provider(), undo=refunds)

    @app.tool(key="order")
    async def charge(order: str):
        started.set()
        await go.wait()
        raise ow.Refused("declined")

    @app.workflow(key="order")
    async def book(order: str):
        await reserve(order)
        forgotten = asyncio.create_task(charge(order))
        forgotten.add_done_callback(lambda task: task.exception())
        await started.wait()
        asyncio.get_running_loop().call_later(0.3, go.set)

    with pytest.raises(ow.Aborted, match="declined"):
        await book("7")
    assert len(refunds.acts) == 1


async def test_a_caught_refusal_is_not_required_and_a_re_run_sees_it_again(app):
    bank, mail, seen = Provider(ow.Refused("declined")), Provider("lose_reply"), []
    charge, send = tool(app, "charge", bank), tool(app, "send", mail)

    @app.workflow(key="order")
    async def book(order: str):
        try:
            await charge(order, 1)
        except ow.Refused as refused:
            seen.append(refused.reason)
            await charge(order, 2)
        await send(order)

    await app.resolve((await held(book("7"))).effect_id, happened=True, by="operator")
    await reaches(app, "book:7", "committed")
    assert (seen, len(bank.requests)) == (["declined"] * 2, 2)


async def test_an_abort_does_not_resend_what_is_irreversible(app):
    mail = Provider(*["lose_request"] * 1000, dedupes=True)
    send = tool(app, "send", mail, dedupes_for=3600, wait=0)

    @app.workflow(key="order")
    async def book(order: str):
        await send(order)

    await held(book("7"))
    await app.abort("book:7", by="operator")

    async def stopped():
        return [hold for hold in await app.holds() if "not sent again" in hold.reason]

    (hold,) = await until(stopped)
    mail.faults.clear()
    await app.resolve(hold.effect_id, happened=False, by="operator")
    assert (await reaches(app, "book:7", "aborted")).cause == "Error: operator aborted it"
    assert mail.acts == []


async def test_an_unsettled_attempt_delays_the_undo(app):
    store, undos = Provider("delay"), Provider()
    put = tool(app, "put", store, idempotent=True, undo=undos)

    @app.workflow(key="order")
    async def book(order: str):
        await put(order)
        raise ValueError

    error = await held(book("7"))
    assert "may still land" in error.reason
    assert undos.requests == []

    await app.resolve(error.effect_id, happened=True, by="operator")
    await reaches(app, "book:7", "aborted")
    assert len(undos.acts) == 1


@pytest.mark.parametrize("second_aborts", [True, False])
async def test_a_shared_effect_is_undone_only_when_all_have_aborted(app, second_aborts):
    bank, refunds = Provider(), Provider()
    charge = tool(app, "charge", bank, undo=refunds)
    charged, go = asyncio.Event(), asyncio.Event()

    @app.workflow(key="name")
    async def book(name: str):
        await charge("7")
        if name == "second":
            charged.set()
            await go.wait()
        if name == "first" or second_aborts:
            raise ValueError

    second = asyncio.create_task(book("second"))
    await charged.wait()
    with pytest.raises(ow.Aborted):
        await book("first")
    assert refunds.requests == []
    go.set()
    await asyncio.gather(second, return_exceptions=True)

    assert (len(bank.acts), len(refunds.acts)) == (1, int(second_aborts))


async def test_an_effect_that_a_bare_call_was_given_is_never_undone(app):
    refunds = Provider()
    charge = tool(app, "charge", Provider(), undo=refunds)
    charged, go = asyncio.Event(), asyncio.Event()

    @app.workflow
    async def book():
        await charge("7")
        charged.set()
        await go.wait()
        raise ValueError

    booking = asyncio.create_task(book())
    await charged.wait()
    await charge("7")
    go.set()
    with pytest.raises(ow.Aborted):
        await booking
    assert refunds.requests == []


async def test_a_staged_effect_goes_out_last_and_only_on_commit(app):
    world = Provider()
    send, charge = tool(app, "send", world), tool(app, "charge", world, undo=Provider())

    @app.workflow(key="order")
    async def book(order: str):
        await send.on_commit(f"mail {order}")
        await charge(f"charge {order}")
        if order == "bad":
            raise ValueError

    await book("7")
    with pytest.raises(ow.Aborted):
        await book("bad")
    assert world.acts == ["charge 7", "mail 7", "charge bad"]
    with pytest.raises(ow.Invalid, match="outside any workflow"):
        await send.on_commit("8")


async def test_a_refused_staged_effect_aborts_if_all_can_be_undone(app):
    refunds = Provider()
    charge = tool(app, "charge", Provider(), undo=refunds)
    send = tool(app, "send", Provider(ow.Refused("no such address")))

    @app.workflow(key="order")
    async def book(order: str):
        await charge(order)
        await send.on_commit(order)

    with pytest.raises(ow.Aborted, match="no such address") as aborted:
        await book("7")
    assert isinstance(aborted.value.cause, ow.Refused)
    assert len(refunds.acts) == 1


@pytest.mark.parametrize(
    ("decision", "state", "mails"),
    [(False, "committed", ["7"]), (True, "committed", []), ("abort", "residue", [])],
)
async def test_a_refused_staged_effect_holds_after_something_irreversible(
    app, decision, state, mails
):
    mail = Provider(ow.Refused("mailbox full"))
    post, send = tool(app, "post", Provider()), tool(app, "send", mail)

    @app.workflow(key="order")
    async def book(order: str):
        await post.on_commit(order)
        await send.on_commit(order)

    await held(book("7"))
    (hold,) = await app.holds()
    assert (hold.kind, hold.tool) == ("refused", "send")

    if decision == "abort":
        await app.abort("book:7", by="operator")
    else:
        await app.resolve(hold.effect_id, happened=decision, by="operator")
    await reaches(app, "book:7", state)
    assert mail.acts == mails


async def test_steps_reads_and_effects_with_no_key_replay(app):
    world, mail, catalogue, counter, seen = (
        Provider(),
        Provider("lose_reply"),
        Provider(),
        itertools.count(),
        [],
    )
    write, send = tool(app, "write", world, key=None), tool(app, "send", mail)
    price = tool(app, "price", catalogue, read_only=True)

    @app.step
    async def draw() -> tuple[int, str]:
        return next(counter), "drawn"

    @app.workflow(key="order")
    async def book(order: str):
        seen.append(
            [await draw(), await draw(), await price("x"), *[await write(x) for x in "ABA"]]
        )
        await send(order)

    await app.resolve((await held(book("7"))).effect_id, happened=True, by="operator")
    await reaches(app, "book:7", "committed")

    assert seen[0] == seen[1]
    assert seen[0][:2] == [(0, "drawn"), (1, "drawn")]
    assert (world.acts, len(catalogue.requests)) == (["A", "B", "A"], 1)


async def test_an_effect_that_a_re_run_no_longer_asks_for_holds_the_commit(app):
    runs = itertools.count()
    charge, send = tool(app, "charge", Provider()), tool(app, "send", Provider("lose_reply"))

    @app.workflow(key="order")
    async def book(order: str):
        if next(runs) == 0:
            await charge(order)
        await send(order)

    await app.resolve((await held(book("7"))).effect_id, happened=True, by="operator")
    (hold,) = await until(app.holds)
    assert (hold.kind, hold.tool) == ("unasked", "charge")

    await app.resolve(hold.effect_id, happened=True, by="operator")
    await reaches(app, "book:7", "committed")


async def test_a_result_that_cannot_be_stored_is_used_once_and_then_asked_of_a_person(app):
    socket, seen = object(), []
    send = tool(app, "send", Provider("lose_reply"))

    @app.tool(key="order")
    async def charge(order: str):
        seen.append("charged")
        return socket

    @app.workflow(key="order")
    async def book(order: str):
        seen.append(await charge(order))
        await send(order)

    error = await held(book("7"))
    await app.__aexit__()  # as a restart would, this forgets the object
    await app.__aenter__()
    await app.resolve(error.effect_id, happened=True, by="operator")
    (hold,) = await until(app.holds)
    assert (hold.kind, hold.tool) == ("result_lost", "charge")

    await app.resolve(hold.effect_id, happened=True, result="ch_1", by="operator")
    await reaches(app, "book:7", "committed")
    assert seen == ["charged", socket, "ch_1"]


async def test_effects_in_steps_and_workflows_begun_apart_are_refused(app):
    bank = Provider()
    charge = tool(app, "charge", bank)

    @app.step
    async def think():
        await charge("7")

    @app.workflow
    async def outer(apart: bool):
        await (app.begin("other").__aenter__() if apart else think())

    with pytest.raises(ow.Aborted, match="inside the step think"):
        await outer(False)
    with pytest.raises(ow.Aborted, match="cannot be begun apart"):
        await outer(True)
    assert bank.requests == []


async def test_start_does_not_wait_and_can_join_a_transaction(app, ledger):
    bank = Provider()
    charge = tool(app, "charge", bank)

    @app.workflow(key="order")
    async def book(order: str):
        await charge(order)

    async with await psycopg.AsyncConnection.connect(ledger.url) as tx:
        await book.start("rolled back", tx=tx)
        await tx.rollback()
        await book.start("7", tx=tx)
        # An open transaction delays a write to that workflow, and no other.
        blocked = asyncio.create_task(book.start("7"))
        assert await book.start("8") == "book:8"
        await reaches(app, "book:8", "committed")
        assert bank.acts == ["8"]
        await tx.commit()
        await blocked
        assert await book.start("7", tx=tx) == "book:7"

    await reaches(app, "book:7", "committed")
    assert bank.acts == ["8", "7"]
    with pytest.raises(ow.Invalid, match="no workflow"):
        await app.status("book:rolled back")


async def test_a_hold_goes_on_in_whichever_worker_has_the_code(ledger):
    mail = Provider("lose_request")

    def declare(app):
        send = tool(app, "send", mail)

        @app.workflow(key="order")
        async def book(order: str):
            await send(order)

        return book

    async with ow.App("shop") as first:
        error = await held(declare(first)("7"))
    async with ow.App("shop") as codeless, ow.App("shop") as second:
        await codeless.resolve(error.effect_id, happened=False, by="operator")
        declare(second)
        await reaches(codeless, "book:7", "committed")
    assert mail.acts == ["7"]


async def test_a_stray_attempt_at_an_undo_delays_the_keys_next_effect(app):
    tables, releases = Provider(), Provider("delay")
    reserve = tool(app, "reserve", tables)
    reserve.undo(name="release", idempotent=True)(lambda result, order: releases.send(order))
    with pytest.raises(ValueError):
        async with app.begin("chat"):
            await reserve("7")
            raise ValueError

    error = await held(reserve("7"))
    assert (error.effect_id, tables.acts) == (releases.requests[0], ["7"])

    await app.resolve(error.effect_id, happened=True, by="operator")
    assert await reserve("7") == {"receipt": 2}


async def test_a_refusal_in_a_task_that_nobody_reads_is_not_caught(app):
    charge = tool(app, "charge", Provider(ow.Refused("declined")))
    tasks = []

    @app.workflow
    async def book():
        tasks.append(asyncio.create_task(charge("7")))
        await asyncio.wait(tasks)

    with pytest.raises(ow.Aborted, match="declined"):
        await book()
    assert isinstance(tasks[0].exception(), ow.Refused)


async def test_a_caught_conflict_does_not_hold_the_commit(app):
    charge = tool(app, "charge", Provider())

    @app.workflow
    async def book():
        await charge("7", 900)
        with pytest.raises(ow.Conflict):
            await charge("7", 950)
        return "booked"

    assert await book() == "booked"


async def test_concurrent_branches_keep_their_own_steps_and_effects_on_a_re_run(app):
    bank, ids, runs, paid = Provider(), itertools.count(), itertools.count(), asyncio.Event()
    check, pay = tool(app, "check", Provider()), tool(app, "pay", bank, key=None)
    send = tool(app, "send", Provider("lose_reply"))

    @app.step
    async def new_id() -> int:
        return next(ids)

    async def branch(who, last):
        await check(who)
        if last:
            await paid.wait()
        await pay(f"{who} {await new_id()}")
        paid.set()

    @app.workflow(key="order")
    async def book(order: str):
        paid.clear()
        first_run = next(runs) == 0
        await asyncio.gather(branch("a", first_run), branch("b", not first_run))
        await send(order)

    await app.resolve((await held(book("7"))).effect_id, happened=True, by="operator")
    await reaches(app, "book:7", "committed")
    assert bank.acts == ["b 0", "a 1"]


async def test_a_required_effect_that_falls_during_the_commit_stops_it(app):
    late, shipping, go = threading.Event(), asyncio.Event(), asyncio.Event()
    mail = Provider()
    send = tool(app, "send", mail)

    @app.tool(key="order", timeout=0.1, wait=0)
    def charge(order: str):
        late.wait(30)
        raise ow.Refused("declined")

    @app.tool(key="order")
    async def ship(order: str):
        shipping.set()
        await go.wait()

    @app.workflow(key="order")
    async def book(order: str):
        await asyncio.to_thread(charge, order)
        await ship.on_commit(order)
        await send.on_commit(order)

    error = await held(book("7"))
    await app.resolve(error.effect_id, happened=True, by="operator")
    await shipping.wait()
    late.set()
    await until(app.holds)
    await app.resolve(error.effect_id, happened=False, by="operator")
    go.set()

    assert [item.tool for item in (await reaches(app, "book:7", "residue")).residue] == ["ship"]
    assert mail.requests == []


async def test_a_person_can_abort_a_function_that_is_stuck(app):
    refunds, stuck = Provider(), asyncio.Event()
    charge = tool(app, "charge", Provider(), undo=refunds)

    @app.workflow(key="order")
    async def book(order: str):
        await charge(order)
        stuck.set()
        await asyncio.Event().wait()

    booking = asyncio.create_task(book("7"))
    await stuck.wait()
    await app.abort("book:7", by="operator")

    with pytest.raises(ow.Aborted, match="operator aborted it"):
        await booking
    assert len(refunds.acts) == 1


async def test_a_workflow_whose_runs_keep_being_cut_short_is_held(app):
    @app.workflow(key="order")
    async def book(order: str):
        raise asyncio.CancelledError

    await book.start("7")

    (hold,) = await until(app.holds)
    assert (hold.kind, hold.workflow_ids) == ("stalled", ("book:7",))
    assert "CancelledError" in hold.reason


async def test_a_call_refused_by_a_stopping_app_is_not_lost_by_being_swallowed(ledger):
    app, bank, slow, swallowed = ow.App("shop"), Provider(), asyncio.Event(), asyncio.Event()
    charge = tool(app, "charge", bank)

    @app.tool
    async def keep_the_app_draining():
        slow.set()
        await swallowed.wait()
        await asyncio.sleep(0.3)

    @app.workflow(key="order")
    async def book(order: str):
        inside.set()
        await stopping.wait()
        with contextlib.suppress(ow.Error):
            await charge(order)
        swallowed.set()

    inside, stopping = asyncio.Event(), asyncio.Event()
    async with app:
        calls = asyncio.gather(book("7"), keep_the_app_draining(), return_exceptions=True)
        await inside.wait()
        await slow.wait()
        asyncio.get_running_loop().call_soon(stopping.set)
    await calls

    async with app:
        await reaches(app, "book:7", "committed")
    assert bank.acts == ["7"]


async def test_an_abort_repeats_what_it_can_undo_to_learn_its_outcome(app):
    bank, refunds = Provider("lose_reply", dedupes=True), Provider()
    charge = tool(app, "charge", bank, undo=refunds, dedupes_for=600, wait=0)

    with pytest.raises(ValueError):
        async with app.begin("trip"):
            await held(charge("7"))
            raise ValueError("the traveller left")

    await reaches(app, "trip", "aborted")
    assert bank.acts == ["7"]
    assert refunds.acts == [("charge", "7", {"receipt": 1})]


async def test_an_abort_does_not_end_while_an_effect_that_it_left_is_disputed(app):
    stalled, refunding, refunded = threading.Event(), asyncio.Event(), asyncio.Event()
    charge = tool(app, "charge", Provider())

    @charge.undo
    async def refund(result, order):
        refunding.set()
        await refunded.wait()

    @app.tool(key="order", dedupes_for=3, timeout=0.2, wait=10)
    def ticket(order: str):
        if ow.current().number == 1:
            stalled.wait()

    @app.workflow(key="order")
    async def book(order: str):
        await charge(order)
        await asyncio.to_thread(ticket, order)
        raise ValueError("sold out")

    booking = asyncio.create_task(held(book("7")))
    await refunding.wait()
    await asyncio.sleep(3)  # the window itself
    stalled.set()
    (dispute,) = await until(app.holds)
    refunded.set()

    assert (await booking).effect_id == dispute.effect_id
    await app.resolve(dispute.effect_id, happened=True, by="Operator")
    with pytest.raises(ow.Aborted) as aborted:
        await book("7")
    assert [item.tool for item in aborted.value.residue] == ["ticket"]


async def test_a_function_that_swallowed_held_sends_nothing_past_what_it_skipped(app):
    world = Provider("lose_reply")
    reserve, charge, ship = (tool(app, name, world, wait=0) for name in ("reserve", "pay", "ship"))

    @app.workflow(key="order")
    async def book(order: str):
        for effect, what in ((reserve, "reserve"), (charge, "charge"), (ship, "ship")):
            try:
                await effect(what)
            except ow.Held as error:
                if what == "charge":
                    await app.resolve(error.effect_id, happened=True, by="Operator")

    await book("7")

    assert world.acts == ["reserve", "charge", "ship"]
