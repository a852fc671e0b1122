"""Workers that die, freeze or misread the time, and requests that land late."""

import asyncio
import time

import pytest
from support import faults
from support.agency import LEASE, Agency
from support.faults import database_time_passes, observations
from support.programs import need
from support.remote import Request, post_async, remote_tool
from support.shop import held
from support.waiting import reaches, until

import onceward as ow
from onceward._ledger.postgres import Postgres
from onceward._runtime.ports import Superseded
from onceward._runtime.workflow import finish

provider, link, spawn = faults.provider, faults.link, faults.spawn

BOOKED = ["reserve 7", "charge 7", "ticket 7", "mail 7"]
UNDONE = ["reserve 7", "charge 7", "undo-charge 7", "undo-reserve 7"]

either_code = pytest.mark.parametrize("plain", [False, True], ids=["async", "plain"])


def survivor(provider, **options):
    """A worker in this process, not yet started."""
    return Agency(ow.App("shop", lease=2), provider.port, **options)


async def kill_at(gate, worker, *call):
    worker.call(*call)
    await gate.reached()
    await worker.kill()


@either_code
async def test_a_dead_workers_function_is_finished_by_another(provider, spawn, plain):
    await kill_at(provider.stall_reply("charge"), await spawn(plain=plain), "book", "7")

    async with survivor(provider, plain=plain).app as app:
        status = await reaches(app, "book:7", "committed")

    assert status.result == {"receipt": 2}
    assert provider.acts == BOOKED
    assert provider.asked("reserve") == 1


async def test_a_caller_who_waits_for_a_workflow_takes_over_when_its_owner_dies(provider, spawn):
    gate, owner, agency = provider.stall_reply("reserve"), await spawn(), survivor(provider)
    owner.call("book", "7")
    await gate.reached()

    async with agency.app:
        waiting = asyncio.create_task(agency.book("7"))
        await agency.app.status("book:7")
        await owner.kill()
        assert await waiting == {"receipt": 2}

    assert provider.acts == BOOKED


async def test_a_request_that_died_with_its_worker_is_sent_again_once_it_has_settled(
    provider, spawn
):
    await kill_at(provider.delay_request("reserve"), await spawn(), "book", "7")

    async with survivor(provider).app as app:
        await reaches(app, "book:7", "committed")

    assert provider.acts == BOOKED
    assert provider.asked("reserve") == 2


@either_code
async def test_a_dead_workers_block_is_entered_again_and_repeats_nothing(provider, spawn, plain):
    await kill_at(provider.stall_reply("charge"), await spawn(plain=plain), "turn", "chat", "7")
    agency = survivor(provider, plain=plain)

    async with agency.app as app:
        assert await agency.call("turn", "chat", "7") == {"receipt": 2}
        assert (await app.status("chat")).state == "committed"

    assert provider.acts == BOOKED


@either_code
async def test_a_dead_workers_block_is_undone_at_its_deadline(provider, spawn, plain):
    worker = await spawn(plain=plain)
    await kill_at(provider.stall_reply("charge"), worker, "turn", "chat", "7", 2)

    async with survivor(provider, plain=plain).app as app:
        status = await reaches(app, "chat", "aborted")

    assert "deadline" in status.cause
    assert provider.acts == UNDONE


@pytest.mark.parametrize(
    ("plain", "call", "workflow_id"),
    [(False, ["turn", "chat", "7"], "chat"), (True, ["book", "7"], "book:7")],
    ids=["async block", "plain function"],
)
async def test_a_commit_that_was_cut_short_releases_the_rest_of_its_staged_effects(
    provider, spawn, plain, call, workflow_id
):
    await kill_at(provider.stall_reply("ticket"), await spawn(plain=plain), *call)
    assert provider.acts == BOOKED[:3]

    async with survivor(provider, plain=plain).app as app:
        await reaches(app, workflow_id, "committed")

    assert provider.acts == BOOKED


@either_code
async def test_an_abort_that_was_cut_short_undoes_the_rest(provider, spawn, plain):
    await kill_at(provider.stall_reply("undo-charge"), await spawn(plain=plain), "book", "7", True)
    assert provider.acts == UNDONE[:3]

    async with survivor(provider, plain=plain).app as app:
        status = await reaches(app, "book:7", "aborted")

    assert status.cause == "ValueError: sold out"
    assert provider.acts == UNDONE


async def test_a_new_process_with_a_new_workflow_gets_the_first_receipt(ledger, provider, spawn):
    await kill_at(provider.stall_reply("charge"), await spawn(), "turn", "first", "7")

    assert await (await spawn()).call("turn", "second", "7") == {"receipt": 2}

    # The abandoned workflow shares the charge, so giving it up refunds nothing.
    async with survivor(provider).app as app:
        await app.abort("first", by="operator")
        await reaches(app, "first", "aborted")
    assert provider.acts == BOOKED


@either_code
async def test_a_black_box_that_acts_and_stalls_is_asked_once_and_held(provider, app, plain):
    mail = remote_tool(app, provider.port, "mail", plain=plain, timeout=1, wait=0.2)
    gate = provider.stall_reply("mail")

    first, second = [await held(asyncio.to_thread(mail, "7") if plain else mail("7")) for _ in "12"]

    assert "no reply within 1 seconds" in first.reason
    assert "do not repeat it" in str(first)
    assert [hold.effect_id for hold in await app.holds()] == [first.effect_id] == [second.effect_id]
    assert provider.acts == ["mail 7"]
    assert len(provider.requests) == 1
    await gate.open()


def create_only_tool(app, provider):
    """Its first reply is lost, and so is that of the first lookup, so the write is repeated."""
    provider.create_only.add("put")
    provider.lose_reply("put")
    provider.lose_reply("find-put")
    return remote_tool(app, provider.port, "put", idempotent=True, lookup=True, settles_in=1)


async def test_a_412_that_our_own_lost_write_caused_is_a_success(provider, app):
    put = create_only_tool(app, provider)

    assert await put("7") == {"receipt": 1}

    assert [request.action for request in provider.requests] == ["put", "find-put"] * 2
    assert provider.acts == ["put 7"]


async def test_a_412_that_somebody_elses_write_caused_is_a_refusal(provider, app):
    put = create_only_tool(app, provider)
    provider.done.append(theirs := Request("put", "7", "somebody else's"))

    with pytest.raises(ow.Refused, match="412"):
        await put("7")

    assert provider.asked("put") >= 2
    assert provider.asked("find-put") >= 2
    assert provider.done == [theirs]


async def test_a_tool_that_blocks_its_event_loop_for_five_leases_keeps_its_claim(
    ledger, provider, spawn
):
    gate, lease = provider.stall_reply("hog"), 1.5
    answer = (await spawn(lease=lease)).call("hog", "7")
    await gate.reached()

    async with survivor(provider).app as rival:
        await database_time_passes(ledger, 5 * lease)
        assert ledger.sql("SELECT epoch FROM onceward.leases WHERE ended") == []
        assert await rival.holds() == []
        await gate.open()
        assert await answer == {"receipt": 1}

    assert observations(ledger) == ["confirmed"]
    assert len(provider.requests) == 1


async def test_a_frozen_workers_effect_is_not_sent_again_and_its_late_reply_settles_it(
    ledger, provider, spawn
):
    gate, worker, agency = provider.stall_reply("hog"), await spawn(), survivor(provider)
    answer = worker.call("hog", "7")
    await gate.reached()
    worker.freeze()

    async with agency.app as app:
        error = await held(agency.hog("7"))
        await database_time_passes(ledger, LEASE)
        assert [hold.effect_id for hold in await app.holds()] == [error.effect_id]

        await gate.open()
        worker.wake()

        await reaches(app, error.effect_id, "committed")
        assert await answer == await agency.hog("7") == {"receipt": 1}
    assert observations(ledger) == ["unknown", "confirmed"]
    assert len(provider.requests) == 1


async def test_a_worker_that_wakes_after_its_workflow_was_finished_sends_nothing(provider, spawn):
    gate, worker = provider.stall_reply("charge"), await spawn()
    answer = worker.call("book", "7")
    await gate.reached()
    worker.freeze()
    async with survivor(provider).app as app:
        await reaches(app, "book:7", "committed")
        requests = list(provider.requests)

        await gate.open()
        worker.wake()

        assert await answer == {"receipt": 2}
        assert await app.holds() == []
    assert provider.requests == requests
    assert provider.acts == BOOKED


async def test_a_worker_frozen_between_its_intent_and_its_call_does_not_make_the_call(
    ledger, provider, link, spawn
):
    intent, worker = link.hold('"intent"'), await spawn(link.instead_of(ledger.url))
    answer = worker.call("reserve", "7")
    await intent.sprung()
    worker.freeze()
    await intent.release()
    agency = survivor(provider)

    async with agency.app:
        assert await agency.reserve("7") == {"receipt": 1}
        worker.wake()
        assert await answer == {"receipt": 1}

    assert provider.asked("reserve") == 1


async def test_a_success_between_the_reapers_read_and_its_write_stands(
    ledger, provider, link, spawn
):
    gate, worker = provider.stall_reply("mail"), await spawn()
    answer = worker.call("mail", "7")
    await gate.reached()
    worker.freeze()
    loss = link.hold('"observed"')

    async with ow.App("shop", database_url=link.instead_of(ledger.url)) as reaper:
        await loss.sprung()
        await gate.open()
        worker.wake()
        assert await answer == {"receipt": 1}
        await loss.release()

        status = await reaper.status(provider.done[0].effect_id)
        assert (status.state, status.result) == ("committed", {"receipt": 1})
        assert await reaper.holds() == []
    assert observations(ledger) == ["confirmed"]
    assert len(provider.requests) == 1


async def test_a_worker_that_restarts_under_its_old_name_does_not_keep_its_old_claim_alive(
    ledger, provider, spawn
):
    await kill_at(provider.stall_reply("mail"), await spawn(), "mail", "7")

    restarted = await spawn()

    await until(lambda: observations(ledger) == ["unknown"])
    assert await restarted.call("mail", "7") == "Held"
    assert len(provider.requests) == 1


async def test_a_survivor_with_no_tool_code_records_the_loss(ledger, provider, spawn):
    await kill_at(provider.stall_reply("mail"), await spawn(), "mail", "7")

    async with ow.App("shop") as reaper:
        await until(lambda: observations(ledger) == ["unknown"])
        (hold,) = await reaper.holds()

    assert hold.effect_id == provider.done[0].effect_id
    assert "its worker was lost" in hold.reason
    assert len(provider.requests) == 1


@pytest.mark.parametrize("has_code", [True, False], ids=["with the tool", "with no tool code"])
async def test_a_survivor_records_the_loss_when_the_reaper_has_died_too(
    ledger, provider, link, spawn, has_code
):
    loss = link.hold('"observed"')
    worker, reaper = await asyncio.gather(
        spawn(), spawn(link.instead_of(ledger.url), has_code=False)
    )
    await kill_at(provider.stall_reply("mail"), worker, "mail", "7")
    await loss.sprung()
    await reaper.kill()
    assert observations(ledger) == []

    async with survivor(provider).app if has_code else ow.App("shop") as app:
        await until(lambda: observations(ledger) == ["unknown"])
        assert [hold.kind for hold in await app.holds()] == ["unknown"]

    assert len(provider.requests) == 1


@pytest.mark.parametrize("hours", [1, -1], ids=["ahead, then behind", "behind, then ahead"])
async def test_workers_whose_clocks_are_an_hour_out_come_to_the_same_outcome(
    ledger, provider, spawn, hours
):
    # A wrong wall clock leaves the monotonic ones alone. The variable turns off a workaround of
    # faketime's that makes Python's threads spin.
    faketime = ["env", "FAKETIME_FORCE_MONOTONIC_FIX=0", need("faketime")]
    faketime += ["-m", "--exclude-monotonic", "-f"]
    owner, rival = await asyncio.gather(
        *(
            spawn(prefix=[*faketime, f"{shift:+}h"], lease=2, settles_in=600)
            for shift in (hours, -hours)
        )
    )
    assert owner.clock_offset == pytest.approx(3600 * hours, abs=60)
    assert rival.clock_offset == pytest.approx(-3600 * hours, abs=60)
    charge = provider.stall_reply("charge")
    owner.call("book", "7")
    await charge.reached()

    # The lease is alive for the rival, and the provider's window of ten minutes is still open.
    await database_time_passes(ledger, 2.5)
    assert provider.asked("charge") == 1
    reserve = provider.delay_request("reserve")
    await kill_at(reserve, owner, "book", "8")
    assert await rival.call("book", "7") == {"receipt": 2}

    # Nor have the ten minutes passed in which the delayed request can land.
    await until(lambda: provider.asked("find-reserve") >= 3)
    await reserve.open()
    assert await rival.call("book", "8") == {"receipt": 6}

    assert provider.acts == BOOKED + [act.replace("7", "8") for act in BOOKED]
    assert provider.asked("reserve") == 2
    assert ledger.sql(
        "SELECT max(greatest(issued_at - now(), now() - issued_at)) < '5 min' FROM onceward.log"
    ) == [(True,)]


async def give_up_on(app, tool, delayed):
    """Aborts a block while its one request is on its way."""
    with pytest.raises(ValueError):
        async with app.begin("trip"):
            call = asyncio.create_task(tool("7"))
            await delayed.reached()
            call.cancel()
            raise ValueError("the traveller left")


async def test_an_abort_waits_for_a_delayed_request_and_undoes_it_once_it_lands(provider, app):
    reserve = remote_tool(
        app, provider.port, "reserve", lookup=True, undo=True, timeout=1, settles_in=600, wait=0.5
    )
    delayed = provider.delay_request("reserve")
    await give_up_on(app, reserve, delayed)

    await until(lambda: provider.asked("find-reserve") >= 2)
    assert [hold.kind for hold in (await reaches(app, "trip", "held")).holds] == ["unknown"]
    assert provider.asked("undo-reserve") == 0
    await delayed.open()

    await reaches(app, "trip", "aborted")
    assert provider.acts == ["reserve 7", "undo-reserve 7"]
    assert provider.asked("reserve") == provider.asked("undo-reserve") == 1


async def test_an_abort_ends_with_no_undo_once_a_lost_request_has_settled(provider, app):
    reserve = remote_tool(
        app, provider.port, "reserve", lookup=True, undo=True, timeout=1, settles_in=1
    )
    delayed = provider.delay_request("reserve")
    began = time.monotonic()

    await give_up_on(app, reserve, delayed)
    await reaches(app, "trip", "aborted")

    assert time.monotonic() - began >= 1 + 1
    assert (provider.asked("reserve"), provider.asked("undo-reserve")) == (1, 0)


async def test_an_abort_voids_a_delayed_request_so_that_it_lands_on_nothing(provider, app):
    reserve = remote_tool(
        app, provider.port, "reserve", lookup=True, void=True, undo=True, timeout=2
    )
    delayed = provider.delay_request("reserve")

    await give_up_on(app, reserve, delayed)
    await reaches(app, "trip", "aborted")
    await delayed.open()

    assert provider.acts == []
    assert (provider.asked("reserve"), provider.asked("undo-reserve")) == (1, 0)


async def test_a_tool_that_acts_and_raises_is_unknown_and_is_resolved_before_its_undo(
    provider, app
):
    @app.tool(key="order", wait=0.2)
    async def charge(order: str):
        await post_async(provider.port, "charge", order)
        raise KeyError("receipt")

    @charge.lookup
    async def find(order: str):
        return await post_async(provider.port, "find-charge", order)

    @charge.undo
    async def refund(result, order: str):
        return await post_async(provider.port, f"refund-{result['receipt']}", order)

    lookup = provider.delay_request("find-charge")
    with pytest.raises(ValueError):
        async with app.begin("trip"):
            error = await held(charge("7"))
            raise ValueError("the traveller left")

    await lookup.reached()
    assert "unknown whether charge" in error.reason
    assert (await app.status("trip")).state == "held"
    assert provider.acts == ["charge 7"]
    await lookup.open()

    await reaches(app, "trip", "aborted")
    assert [request.action for request in provider.requests] == [
        "charge",
        "find-charge",
        "refund-1",
    ]


async def test_a_run_that_ends_with_no_record_is_taken_up_by_the_holder_of_its_claim(
    ledger, monkeypatch
):
    app, runs, end = ow.App("shop", lease=2), [], finish.finish

    @app.workflow(key="order")
    async def book(order: str) -> str:
        runs.append(order)
        return "booked"

    async def outswept(*_):
        return []  # other workers are always first, and cannot have it

    async def not_at_first(run, ending):
        if len(runs) == 1:
            monkeypatch.setattr(Postgres, "sweep", outswept)
            raise Superseded("it is run again")
        await end(run, ending)

    monkeypatch.setattr(finish, "finish", not_at_first)
    async with app:
        await reaches(app, await book.start("7"), "committed")

    assert runs == ["7", "7"]
