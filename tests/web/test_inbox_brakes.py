"""What the inbox says and offers while a tool is paused, or the ledger is in quarantine."""

from support import console as consoles
from support import street as streets
from support.inbox import card, decide
from support.restoring import Shop, brakes, cause, command, dump, restore
from support.shop import Provider, held, tool
from support.waiting import reaches, until

console, street = consoles.console, streets.street


async def test_what_waits_for_a_paused_tool_is_done_by_hand_given_up_or_resumed(
    app, console, monkeypatch
):
    monkeypatch.setattr("onceward._core.safety.brakes.FIRST_REST", 600)
    provider = Provider("lose_request")
    mail = tool(app, "mail", provider, pause_after=1, wait=0.2)
    await held(mail("unknown"))
    ids = [(await held(mail(order))).effect_id for order in ("by hand", "unwanted", "later")]
    client = await console.client()
    by_hand, unwanted, _ = [await card(client, id, "paused") for id in ids]

    assert list(by_hand.choices) == ["happened", "abort"]
    assert "It goes out by itself" in by_hand.text
    await decide(client, by_hand, "happened")
    await decide(client, unwanted, "abort")
    update = (await client.get("/inbox/items", params={"tool": "mail"})).text
    banner = update.partition('id="tabs"')[0]
    assert "mail of shop is paused" in banner
    assert 'name="back" value="/console/?tool=mail"' in banner
    await client.submit("/resume", app="shop", tool="mail")

    await reaches(app, ids[2], "committed")
    assert provider.acts == ["later"]


async def test_following_the_inboxs_advice_after_a_restore_repeats_nothing(ledger, console):
    shop = Shop()
    shop.stalled, shop.failing = {"kept", "refunded"}, {"refunded"}
    async with shop.app(wait=0.2) as app:
        for order in shop.stalled:
            await shop.book.start(order)
        confirmed = "SELECT 1 FROM onceward.log WHERE route_status = 'observed'"
        await until(lambda: len(ledger.sql(confirmed)) == 2)
        backup = dump(ledger)
        shop.stalled.clear()
        await shop.mail("mailed")
        await reaches(app, "book:kept", "committed")
        await reaches(app, "book:refunded", "aborted")
    shop.failing.clear()
    restore(ledger, backup)
    await command("quarantine", "begin")
    client = await console.client()

    async with shop.app(find_refunds=False) as app:
        kept, refunded = [
            await card(client, f"book:{o}", "quarantined") for o in ("kept", "refunded")
        ]
        assert "Does charge for “kept” still stand?" in kept.text
        assert f"for its undo. Likely id {kept.id} {kept.id}u" in kept.text
        await decide(client, kept, "happened")
        await decide(client, refunded, "not_happened")
        await reaches(app, "book:kept", "committed")
        await reaches(app, "book:refunded", "aborted")

        mailed = await card(client, (await held(shop.mail("mailed"))).effect_id, "quarantined")
        assert "Did mail for “mailed” happen in records that were lost?" in mailed.text
        await decide(client, mailed, "happened")
        await shop.mail("mailed")

    assert sorted(shop.charges.acts) == ["kept", "refunded"]
    assert (sorted(shop.refunds.acts), shop.mails.acts) == (["refunded"], ["mailed"])


async def test_a_lost_effect_that_was_undone_is_cleared_as_the_inbox_advises(app, street, console):
    charge = street.tool("charge", undo=True)

    @app.workflow(key="order")
    async def book(order: str) -> None:
        await charge(order)

    await brakes(app)
    await command("quarantine", "begin")
    await until(lambda: cause(app))
    id = (await held(book("7"))).effect_id
    client = await console.client()

    lost = await card(client, id, "quarantined")
    assert "was undone, choose “Abort” first, and then “It did not”." in lost.text
    await decide(client, lost, "abort")
    lost = await card(client, id, "quarantined")
    assert "Nothing is sent" in lost.choices["not_happened"]
    await decide(client, lost, "not_happened")

    await reaches(app, "book:7", "aborted")
    assert street.acts == []
