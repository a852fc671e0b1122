"""Each released ledger is restored, migrated, verified and continued. Providers count the acts."""

from collections import Counter
from importlib.metadata import version

import pytest
from support.console import visiting
from support.pruning import command, report
from support.released_ledger import VERSIONS
from support.released_ledger import released as released
from support.site import serving
from support.waiting import reaches, until

import onceward as ow
from onceward.client import Client
from released.shop import LONG

FINISHED = {
    "book:pruned booking": "committed",
    "oversell:pruned abort": "aborted",
    "trip:done \N{PINEAPPLE}": "committed",
    "book:done \N{PINEAPPLE}": "committed",
    "oversell:undone": "aborted",
    "oversell:residue": "residue",
}
# How each open or held workflow is to end, and all that providers are still to do for it.
UNFINISHED = {
    "book:unknown": ("committed", []),
    "book:running": ("committed", ["note running", "mail running"]),
    "trip:nested": ("committed", ["note home", "mail nested"]),
    "trip:in flight": ("committed", ["mail in flight"]),
    "oversell:running abort": ("aborted", ["refund of charge running abort"]),
    "compare:offer": ("committed", []),
    "reward:approval": ("committed", ["pay out approval to account 7"]),
    "chat": ("committed", ["note chat", "mail chat"]),
    "edit:second": ("committed", ["publish second"]),
    "left": ("aborted", ["refund of charge left", "cancel left"]),
}


def test_this_version_has_left_a_ledger():
    assert version("onceward") in VERSIONS, "Run `make released`."


async def test_it_verifies_with_its_checkpoint_and_archive_until_a_record_is_changed(released):
    ledger = released.ledger

    assert [(await released.verify(),)] == ledger.sql("SELECT count(*) FROM onceward.log")
    assert (await report("verify", "--archive", released.home / "archive.jsonl"))["records"] > 0

    ledger.sql("UPDATE onceward.log SET payload = payload || ' ' WHERE route_status = 'intent'")
    assert (await report("verify", exits=1))["fault_count"] > 0


async def test_its_work_is_continued_and_each_effect_happens_once(released):
    shop, app, messages = released.shop, released.shop.app, released.messages

    async def ended(*ids):
        await released.decide_quarantined()
        states = [(await app.status(id)).state for id in ids]
        return states == [UNFINISHED[id][0] for id in ids]

    async def holds_of(kind):
        return [hold for hold in await app.holds() if hold.kind == kind]

    async with app:
        await until(lambda: holds_of("quarantined"))
        assert (await report("quarantine", "status", exits=1))["quarantine"]
        await until(lambda: ended("book:unknown", "book:running", "trip:nested", "left"), 60)

        (approval,) = await until(lambda: holds_of("approval"))
        assert not {"publish second", "mail chat"} & {*released.new_acts}
        await app.approve(approval.effect_id, by="ada")
        await command("quarantine", "release")
        with pytest.raises(ow.Held, match="mail for 'chat'"):  # it began before the release
            async with app.begin("chat"):
                assert await shop.charge("chat", 900) == {"did": "charge chat"}
                assert await shop.publish("home", "first") == {"did": "publish first"}
                await shop.note("chat")
        await until(lambda: ended(*UNFINISHED), 60)
        assert await shop.compare("offer") == {"did": "charge offer b"}
        assert await shop.mail("lost") == {"did": "mail lost"}
        assert await shop.top_up("unknown") == {"did": "top up unknown"}

        assert "second" not in released.invoices
        await app.resolve(messages["first"], happened=False, by="ada")
        await reaches(app, messages["second"], "done")
        await until(lambda: {"unknown", "running", "nested", "in flight"} <= {*released.invoices})
        assert await app.holds() == []

    expected = ["mail lost", *(act for _, acts in UNFINISHED.values() for act in acts)]
    assert sorted(released.new_acts) == sorted(expected)
    assert released.new_acts.index("mail chat") < released.new_acts.index("publish second")
    assert released.invoices.index("first") < released.invoices.index("second")
    assert set(Counter(released.invoices).values()) == {1}
    await released.verify()


async def test_its_finished_work_is_remembered(released):
    shop, app = released.shop, released.shop.app
    done = ["pruned", "pruned booking", "done \N{PINEAPPLE}", "remote", "done"]
    await command("quarantine", "release", "--nothing-lost")

    async with app:
        assert {id: (await app.status(id)).state for id in FINISHED} == FINISHED
        assert await shop.trip(done[2]) == {"did": f"charge {done[2]}"}
        assert await shop.book("pruned booking") == {"did": "charge pruned booking"}
        for order in ("alone", LONG):
            assert await shop.mail(order) == {"did": f"mail {order}"}
        for order in ("pruned", done[2]):
            with pytest.raises(ow.Conflict):
                await shop.charge(order, 1)
        for order in ("undone", "pruned abort"):
            with pytest.raises(ow.Aborted, match="sold out"):
                await shop.oversell(order)
            await shop.charge(order, 900)  # its key is free again
        for key in ("done", "pruned"):
            assert await app.send("billing", {"cents": 900}, key=key) == released.messages[key]
            assert (await app.status(released.messages[key])).state == "done"

        (residue,) = (await app.status("oversell:residue")).residue
        assert released.world.find(residue.effect_id) == {"did": "mail residue"}
        await app.accept_residue(residue.effect_id, by="ada", note="the guest was told")

    about = ("pruned", "done", "alone", "residue")
    acts = [act for act in released.new_acts if any(word in act for word in about)]
    assert acts == ["charge undone", "charge pruned abort"]
    ids = [id for id, _ in released.world.books if id]
    assert len(ids) == len(set(ids))
    assert sorted(key for key in released.invoices if key in done) == sorted(done)


async def test_its_producer_and_its_operator_are_still_admitted(released):
    with serving(released.ledger) as server:
        async with Client(server.url, released.home / "partner.json") as client:
            receipt = await client.send("billing", {"cents": 900}, key="remote")
            assert await client.status("billing", key="remote") == "done"
            (job,) = await client.claim("jobs", most=10)
            assert await client.complete(job)
        async with visiting(server.url) as console:
            browser = await console.stranger()
            assert (await browser.sign_in("operator", released.password)).status_code == 303
            assert "mail for “residue” was not undone" in (await browser.get("/")).text

    assert (receipt.id, job.id) == (released.messages["remote"], released.messages["job"])
    assert job.payload == {"cents": 900}
