"""Each released ledger is restored, migrated, verified and continued. Providers count the acts."""

import json
import shutil
from collections import Counter
from importlib.metadata import version

import psycopg
import pytest
from conftest import ROLE, Ledger
from released import FOLDER
from released.shop import LONG, Shop, World
from support.console import visiting
from support.pruning import command, report
from support.site import serving
from support.waiting import reaches, until

import onceward as ow
from onceward.client import Client

VERSIONS = sorted(dump.parent.name for dump in FOLDER.glob("*/ledger.sql"))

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


class Released:
    """A release's files in a home, and its dump in a database that has been migrated."""

    def __init__(self, home, ledger):
        self.home, self.ledger = home, ledger
        outside = json.loads((home / "world.json").read_text())
        self.password, self.messages = outside["password"], outside["messages"]
        self.world = World(outside["books"])
        self.shop = Shop(self.world, ledger.url)
        self._before = len(self.world.books)

    @property
    def new_acts(self):
        return self.world.acts[self._before :]

    @property
    def invoices(self):
        return [key for (key,) in self.ledger.sql("SELECT key FROM invoices ORDER BY number")]

    async def verify(self):
        found = await report("verify", "--checkpoint", self.home / "checkpoint.jsonl")
        assert (found["faults"], found["unindexed"], found["checkpoint"]["lost"]) == ([], 0, 0)
        return found["records"]

    async def decide_quarantined(self):
        """As a person would, who looks at the provider for what no lookup can tell."""
        for hold in await self.shop.app.holds():
            if hold.kind == "quarantined" and hold.tool in ("mail", "top_up"):
                found = self.world.find(hold.effect_id)
                result = None if found is ow.ABSENT else found
                await self.shop.app.resolve(
                    hold.effect_id, happened=bool(result), result=result, by="ada"
                )


@pytest.fixture(params=VERSIONS)
async def released(request, cluster, empty_database, tmp_path, monkeypatch):
    home = shutil.copytree(FOLDER / request.param, tmp_path / "home")
    for file in home.iterdir():
        file.chmod(0o600)
    ledger = Ledger(cluster, empty_database, home / "keys.json")
    monkeypatch.setenv("ONCEWARD_HOME", str(home))
    monkeypatch.setenv("ONCEWARD_DATABASE_URL", ledger.url)

    with psycopg.connect(ledger.owner_url) as owner:
        owner.execute((home / "ledger.sql").read_bytes())
        owner.execute("RESET ALL")  # a pooler would pass the dump's settings on
        if not owner.execute("SELECT FROM pg_roles WHERE rolname = %s", [ROLE]).rowcount:
            owner.execute(f"CREATE ROLE {ROLE} LOGIN")
        owner.execute(f"GRANT ALL ON invoices, invoices_number_seq TO {ROLE}")
    await command("migrate", "--runtime-role", ROLE, "--database-url", ledger.owner_url)
    return Released(home, ledger)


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
