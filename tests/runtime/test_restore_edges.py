"""Restores that meet a surviving run, a person's word, work with no key, or another role."""

import asyncio

import pytest
from support.restoring import QUICK, Shop, brakes, cause, command, dump, restore
from support.shop import Provider, held, tool
from support.waiting import reaches, until

import onceward as ow
from onceward._runtime.workflow import ending


@pytest.fixture
async def backup(ledger):
    async with ow.App("shop") as app:
        await brakes(app)
    return dump(ledger)


class Stop:
    """Keeps a run at one point, in whichever thread it is."""

    reached = passable = False

    async def __call__(self):
        self.reached = True
        await until(lambda: self.passable)


async def _sweep_nothing(worker):
    async def sweep():
        return 0

    worker._sweep = sweep


@pytest.mark.parametrize("backed_up", ["in the call", "before the commit"])
async def test_a_run_that_outlives_the_loss_does_not_commit_on_what_was_undone(
    ledger, monkeypatch, backed_up
):
    shop, other, in_call, at_end = Shop(), Shop(), Stop(), Stop()
    other.charges, other.refunds = shop.charges, shop.refunds
    survivor = ow.App("shop", lease=30)

    @survivor.tool(key="order", timeout=30, settles_in=0.1)
    async def charge(order: str) -> dict:
        await in_call()
        return shop.charges.send(order)

    @charge.undo(**QUICK)
    async def refund(result: dict, order: str) -> dict:
        return shop.refunds.send(order)

    charge.lookup(lambda: shop.charges.find())
    refund.lookup(lambda result: shop.refunds.find())

    @survivor.workflow(key="order")
    async def book(order: str) -> None:
        if backed_up == "in the call":
            await charge(order)
            await at_end()
        else:
            await charge.on_commit(order)

    async def streams(run, unstopped=ending.streams):
        if run.workflow.phase == "committing":
            await at_end()
        return await unstopped(run)

    monkeypatch.setattr(ending, "streams", streams)
    async with survivor:
        await survivor._host().ask(_sweep_nothing)
        call = asyncio.ensure_future(book("7"))
        await until(lambda: in_call.reached)
        early = await asyncio.to_thread(dump, ledger)
        in_call.passable = True
        await until(lambda: at_end.reached)
        backup = early if backed_up == "in the call" else await asyncio.to_thread(dump, ledger)
        async with other.app() as app:
            await app.abort("book:7", by="operator")
            await reaches(app, "book:7", "aborted")
        await asyncio.to_thread(restore, ledger, backup)
        await until(lambda: cause(survivor))

        at_end.passable = True
        with pytest.raises((ow.Held, ow.Aborted)):
            await call
        assert (await survivor.status("book:7")).state != "committed"
    assert shop.charges.acts == shop.refunds.acts == ["7"]


async def test_a_call_with_no_key_in_a_workflow_with_none_waits_for_a_person(ledger, backup):
    provider = Provider()

    async def thank():
        async with ow.App("shop", lease=1) as app:
            tip = tool(app, "tip", provider, key=None, lookup=True, **QUICK)

            @app.workflow
            async def thanks(order: str) -> dict:
                return await tip(order)

            return await thanks("7")

    await thank()
    restore(ledger, backup)
    assert (await held(thank())).kind == "quarantined"
    assert provider.acts == ["7"]


async def test_a_word_that_it_happened_does_not_say_that_it_still_stands(ledger, backup):
    shop = Shop()
    shop.failing = {"7"}
    async with shop.app():
        with pytest.raises(ow.Aborted):
            await shop.book("7")
    restore(ledger, backup)
    shop.charges.find = lambda: 1 / 0

    async with shop.app(wait=0.2) as app:
        hold = await held(shop.book("7"))
        await app.resolve(hold.effect_id, happened=True, result={"receipt": 1}, by="operator")
        await reaches(app, "book:7", "aborted")
    assert shop.charges.acts == shop.refunds.acts == ["7"]


async def test_nothing_lost_does_not_clear_a_charge_that_the_ledger_had_lost(ledger, backup):
    shop = Shop()
    shop.failing = {"7"}
    async with shop.app(find_refunds=False):
        with pytest.raises(ow.Aborted):
            await shop.book("7")
    restore(ledger, backup)

    async with shop.app(find_refunds=False):
        assert "may have been undone" in (await held(shop.book("7"))).reason
        released = await command("quarantine", "release", "--nothing-lost", "--json")
        await held(shop.book("7"))
    assert (released["cleared"], shop.refunds.acts) == (0, ["7"])


async def test_a_lookup_that_fails_does_not_take_a_find_back(ledger, backup):
    shop = Shop()
    shop.charges.faults.append(ow.Refused("declined"))
    async with shop.app():
        with pytest.raises(ow.Refused):
            await shop.charge("7")
        await shop.charge("7")
    restore(ledger, backup)

    async with shop.app() as app:
        hold = await held(shop.charge("7"))
        shop.charges.find = lambda: 1 / 0
        await app.look_again(hold.effect_id, by="operator")
        surveys = "SELECT 1 FROM onceward.log WHERE route_status = 'surveyed'"
        await until(lambda: len(ledger.sql(surveys)) > 1)
        released = await command("quarantine", "release", "--nothing-lost", "--json")
    assert (released["cleared"], shop.charges.acts) == (0, ["7"])


async def test_a_role_that_sees_more_or_less_of_the_server_finds_no_restore(private_ledger):
    for change in ("REVOKE {} FROM PUBLIC", "GRANT {} TO PUBLIC", "REVOKE {} FROM PUBLIC"):
        private_ledger.sql(change.format("EXECUTE ON FUNCTION pg_control_system"))
        async with ow.App("shop") as app:
            assert await cause(app) is None


async def test_a_release_does_not_uncover_a_workflow_that_began_before_it(ledger):
    mails = Provider()

    async def turn(app, mail, order):
        async with app.begin("talk") as block:
            block.suspend()
            return order and await mail(order)

    async with ow.App("shop", lease=1) as app:
        mail = tool(app, "mail", mails)
        await turn(app, mail, None)
        backup = dump(ledger)
        await turn(app, mail, "lost")
    restore(ledger, backup)
    await command("quarantine", "release")

    async with ow.App("shop", lease=1) as app:
        mail = tool(app, "mail", mails)
        hold = await held(turn(app, mail, "lost"))
        await mail("new")
        assert (hold.kind, mails.acts) == ("quarantined", ["lost", "new"])

        await app.resolve(hold.effect_id, happened=True, by="operator")
        await command("quarantine", "release", "--nothing-lost")
        await turn(app, mail, "later")
    assert mails.acts == ["lost", "new", "later"]
