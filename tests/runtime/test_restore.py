"""An older dump is restored, and the same work is asked for again."""

import asyncio
import json

import pytest
from support.remote_agent import Agent
from support.restoring import QUICK, Shop, brakes, cause, command, dump, restore
from support.shop import Provider, held, tool
from support.waiting import reaches, until

import onceward as ow
from onceward._lab.checker import check
from onceward._ledger import lineage


@pytest.fixture
async def backup(ledger):
    """Of a ledger that has been used, and has no work in it."""
    async with ow.App("shop") as app:
        await brakes(app)
    return dump(ledger)


async def test_the_documented_procedure_repeats_nothing_and_work_resumes(ledger):
    shop = Shop()
    shop.failing = {"refunded"}
    async with shop.app():
        await shop.book("early", mails=True)
        backup = dump(ledger)
        receipts = [await shop.book("lost"), await shop.book("mailed", mails=True)]
        with pytest.raises(ow.Aborted):
            await shop.book("refunded")
    shop.failing.clear()

    restore(ledger, backup)
    await command("quarantine", "begin", "--by", "operator")
    assert "may be lost" in await command("quarantine", "status", exits=1)
    await command("verify")

    async with shop.app() as app:
        await shop.book("early", mails=True)
        assert await shop.book("lost") == receipts[0]
        with pytest.raises(ow.Aborted, match="happened and was undone"):
            await shop.book("refunded")
        await shop.book("new")
        hold = await held(shop.book("mailed", mails=True))
        assert (hold.kind, "No lookup can tell" in hold.reason) == ("quarantined", True)
        await command("resolve", hold.effect_id, "--happened")
        assert (await reaches(app, "book:mailed", "committed")).result == receipts[1]

        await command("quarantine", "release")
        await shop.book("later", mails=True)
        await shop.book.retry("refunded")
    assert (await command("quarantine", "status", "--json"))["quarantine"] is None
    charged = ["early", "lost", "mailed", "refunded", "new", "later", "refunded"]
    assert (shop.charges.acts, shop.refunds.acts) == (charged, ["refunded"])
    assert len(set(shop.charges.requests)) == len(charged)
    assert shop.mails.acts == ["early", "mailed", "later"]
    await command("verify")

    history = [json.loads(line) for line in (await command("export")).splitlines()[:-1]]
    undone = [event["effect"] for event in history if event["event"] == "compensate"]
    assert [f"{id}u" for id in undone] == shop.refunds.requests
    verdicts = check(history).verdicts
    assert "found" not in verdicts.values()
    confirmed = {event["effect"] for event in history if event.get("outcome") == "confirmed"}
    assert confirmed == {*shop.charges.requests, *shop.refunds.requests, *shop.mails.requests}


async def test_workers_notice_a_restore_that_nobody_declared(ledger, backup):
    shop = Shop()
    async with shop.app():
        await shop.book("7")
    restore(ledger, backup)

    async with shop.app() as app:
        await shop.book("7")
        assert await cause(app) == lineage.RESTORED
    assert shop.charges.acts == ["7"]


async def test_a_restore_under_a_running_worker_is_noticed_before_it_sends(ledger, backup):
    shop = Shop()
    async with shop.app() as app:
        await shop.book("7", mails=True)
        await asyncio.to_thread(restore, ledger, backup)
        assert (await held(shop.book("7", mails=True))).kind == "quarantined"
        assert await cause(app) == lineage.RESTORED
    assert shop.charges.acts == shop.mails.acts == ["7"]


@pytest.mark.parametrize("find_refunds", [True, False])
async def test_a_workflow_does_not_commit_on_a_charge_whose_refund_was_lost(ledger, find_refunds):
    shop = Shop()
    shop.stalled, shop.failing = {"kept", "refunded"}, {"refunded"}
    async with shop.app(find_refunds=find_refunds) as app:
        for order in shop.stalled:
            await shop.book.start(order)
        confirmed = "SELECT 1 FROM onceward.log WHERE route_status = 'observed'"
        await until(lambda: len(ledger.sql(confirmed)) == 2)
        backup = dump(ledger)
        shop.stalled.clear()
        await reaches(app, "book:kept", "committed")
        await reaches(app, "book:refunded", "aborted")
    shop.failing.clear()
    restore(ledger, backup)

    async with shop.app(find_refunds=find_refunds) as app:
        if not find_refunds:
            for order in ("kept", "refunded"):
                (hold,) = (await reaches(app, f"book:{order}", "held")).holds
                await app.resolve(hold.effect_id, happened=order == "kept", by="operator")
        await reaches(app, "book:kept", "committed")
        await reaches(app, "book:refunded", "aborted")
    assert (sorted(shop.charges.acts), shop.refunds.acts) == (["kept", "refunded"], ["refunded"])


async def test_an_undo_that_was_due_in_the_backup_is_not_sent_again(ledger):
    shop = Shop()
    shop.failing = {"7"}
    shop.refunds.faults.extend([ow.NotSent("busy", retry_after=1)])
    async with shop.app() as app:
        await shop.book.start("7")
        observed = "SELECT 1 FROM onceward.log WHERE route_status = 'observed'"
        await until(lambda: len(ledger.sql(observed)) == 2)
        backup = dump(ledger)
        await reaches(app, "book:7", "aborted")
    restore(ledger, backup)

    async with shop.app() as app:
        await reaches(app, "book:7", "aborted")
    assert shop.charges.acts == shop.refunds.acts == ["7"]


async def test_an_approval_does_not_send_again_what_an_earlier_one_has(ledger):
    shop = Shop()
    async with shop.app(approval=True) as app:
        id = (await held(shop.charge("7"))).effect_id
        backup = dump(ledger)
        await app.approve(id, by="operator")
        receipt = await shop.charge("7")
    restore(ledger, backup)

    async with shop.app(approval=True) as app:
        assert await shop.charge("7") == receipt
        assert (await held(shop.charge("8"))).kind == "approval"
    assert shop.charges.acts == ["7"]


async def test_a_later_generation_is_found_though_the_first_left_no_trace(ledger, backup):
    shop = Shop()
    shop.charges.faults.append(ow.Refused("declined"))
    async with shop.app():
        with pytest.raises(ow.Refused):
            await shop.charge("7")
        await shop.charge("7")
    restore(ledger, backup)

    async with shop.app():
        hold = await held(shop.charge("7"))
        assert f"under the later id {shop.charges.requests[1]}" in hold.reason
        released = await command("quarantine", "release", "--nothing-lost", "--json")
        assert released["cleared"] == 0
        await held(shop.charge("7"))
    assert shop.charges.acts == ["7"]


async def test_a_call_goes_on_to_the_generation_that_still_stands(ledger, backup):
    shop = Shop()
    shop.failing = {"7"}
    async with shop.app():
        with pytest.raises(ow.Aborted):
            await shop.book("7")
        receipt = await shop.charge("7")
    restore(ledger, backup)

    async with shop.app():
        assert await shop.charge("7") == receipt
    assert (shop.charges.acts, shop.refunds.acts) == (["7", "7"], ["7"])


async def test_a_request_that_lands_after_the_restore_is_waited_for(ledger, backup):
    shop = Shop()
    shop.charges.faults.append("delay")
    async with shop.app(settles_in=30, wait=0):
        await held(shop.charge("7"))
    restore(ledger, backup)

    async with shop.app(settles_in=30, wait=1) as app:
        await until(lambda: _reason(app, shop.charge("7"), "a lost attempt may still land"))
        shop.charges.land()
        await app.look_again((await app.holds())[0].effect_id, by="operator")
        await until(lambda: _none(app.holds()))
        await until(lambda: _result(shop.charge("7")))
    assert (shop.charges.acts, len(shop.charges.requests)) == (["7"], 1)


async def _reason(app, call, words):
    return words in (await held(call)).reason


async def _none(holds):
    return not await holds


async def _result(call):
    try:
        return await call
    except ow.Held:
        return None


@pytest.mark.parametrize(
    ("terms", "why"),
    [
        ({"dedupes_for": 3600}, "No lookup can tell"),
        ({"lookup": True}, "proves nothing with no settles_in"),
        ({"lookup": {"retained_for": 0.2}, **QUICK}, "may have forgotten it"),
    ],
)
async def test_what_no_lookup_can_clear_waits_for_a_person(ledger, backup, terms, why):
    restore(ledger, backup)
    provider = Provider()
    async with ow.App("shop", lease=1) as app:
        send = tool(app, "send", provider, **terms)
        hold = await held(send("7"))
        assert (hold.kind, why in hold.reason, provider.requests) == ("quarantined", True, [])

        await app.resolve(hold.effect_id, happened=False, by="operator")
        await send("7")
    assert provider.acts == ["7"]


async def test_what_cannot_happen_twice_goes_on_and_a_resource_is_handed_on(ledger, backup):
    restore(ledger, backup)
    provider = Provider()
    async with ow.App("shop", lease=1) as app:
        await tool(app, "put", provider, idempotent=True)("same")
        book = tool(app, "book", provider, lookup=True, resource="table", **QUICK)
        await asyncio.gather(book("7"), book("8"))
    assert sorted(provider.acts) == ["7", "8", "same"]


async def test_a_call_with_no_key_does_not_get_the_id_of_a_lost_one(ledger, backup):
    provider = Provider(dedupes=True)
    terms = {"key": None, "dedupes_for": 3600, "lookup": True, **QUICK}
    async with ow.App("shop", lease=1) as app:
        await tool(app, "tip", provider, **terms)("7")
    restore(ledger, backup)

    async with ow.App("shop", lease=1) as app:
        tip = tool(app, "tip", provider, **terms)
        hold = await held(tip("7"))
        await app.resolve(hold.effect_id, happened=False, by="operator")
        await until(lambda: len(provider.acts) == 2)
        await reaches(app, hold.effect_id, "committed")
        await command("quarantine", "release")
        await tip("7")  # the retry of the call that was held
        assert provider.acts == ["7"] * 2
        await tip("7")
    assert provider.acts == ["7"] * 3


async def test_a_release_can_be_for_one_tool_and_can_let_go_of_what_is_held(ledger, backup):
    restore(ledger, backup)
    provider = Provider()
    async with ow.App("shop", lease=1) as app:
        mail, text = tool(app, "mail", provider), tool(app, "text", provider)
        await held(mail("held"))
        await command("quarantine", "release", "--tool", "mail")
        await mail("released")
        await held(mail("held"))
        await held(text("other"))
        assert provider.acts == ["released"]

        assert "Cleared 2 held effects" in await command("quarantine", "release", "--nothing-lost")
        await until(lambda: sorted(provider.acts) == ["held", "other", "released"])
        assert "not in quarantine" in await command("quarantine", "release", exits=1)


async def test_a_remote_producer_is_not_told_to_send_again(ledger, backup):
    async with ow.App("shop") as app:
        leave = await Agent(app).intend()
        await Agent(app).report(leave, "confirmed", result="ch_1")
    restore(ledger, backup)

    async with ow.App("shop") as app:
        assert "may have happened" in (await Agent(app).comes_to("held"))["reason"]
        await command("resolve", leave["effect_id"], "--happened", "--result", '"ch_1"')
        assert (await Agent(app).intend())["result"] == "ch_1"


async def test_nothing_is_sent_while_the_brakes_cannot_be_trusted(ledger):
    await command("quarantine", "begin")
    ledger.sql("UPDATE onceward.log SET route_status = 'released' WHERE route_status = 'marked'")
    provider = Provider()
    async with ow.App("shop") as app:
        assert (await held(tool(app, "mail", provider)("7"))).kind == "bad_seal"
    assert provider.requests == []


@pytest.mark.parametrize("since", ["yesterday", "2027-01-31T04:00"])
async def test_a_time_that_is_not_clear_is_refused(ledger, since):
    assert "--since" in await command("quarantine", "begin", "--since", since, exits=1)
    await command("quarantine", "status")
