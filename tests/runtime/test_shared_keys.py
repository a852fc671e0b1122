"""A key that many workflows share is restated, and means the same afterwards."""

import asyncio
import json

import pytest
from support import pruning
from support.commands import report, run, spoil
from support.shop import Provider, held, tool
from support.street import Pause, aborted
from support.waiting import until

import onceward as ow
from onceward._core.effect import restatement, sharers
from onceward._core.effect.key import Key
from onceward._core.effect.state import Effect
from onceward._core.records.identity import effect_stream
from onceward._ledger.postgres import Postgres
from onceward._runtime.effect import shared_keys

prune = pruning.prune

RESTATE_AFTER, LISTED = 8, 2


@pytest.fixture(autouse=True)
def soon(monkeypatch):
    monkeypatch.setattr(sharers, "RESTATE_AFTER", RESTATE_AFTER)
    monkeypatch.setattr(sharers, "LISTED", LISTED)


class Site:
    def __init__(self, app, ledger, accounts=None, closings=None):
        self.ledger, self.pause = ledger, Pause()
        self.accounts, self.closings = accounts or Provider(dedupes=True), closings or Provider()
        self.mails = Provider()
        open_account = tool(app, "open", self.accounts, undo=self.closings, dedupes_for=3600)
        mail = tool(app, "mail", self.mails)

        @app.workflow(key="name")
        async def order(name: str, waits: bool = False, fails: bool = False) -> dict:
            account = await open_account("acme")
            if waits:
                await self.pause()
                await mail(name)
            if fails:
                raise ValueError("sold out")
            return account

        self.order, self.open_account = order, open_account

    @property
    def stream(self):
        return effect_stream(self.accounts.requests[0])

    def restatements(self):
        query = "SELECT payload FROM onceward.log WHERE route_status = 'restated' ORDER BY log_id"
        return [json.loads(payload) for (payload,) in self.ledger.sql(query)]

    async def order_until_restated(self, times, **options):
        """Gives the sharers that the last restatement lists."""
        for number in range(1000):
            if len(found := self.restatements()) >= times:
                return list([*found[-1]["effects"].values()][-1]["members"])
            call = self.order(f"{times}-{number}", **options)
            await (aborted(call) if options else call)
        raise AssertionError("it was never restated")


@pytest.mark.parametrize("fails", [False, True])
async def test_a_new_process_reads_only_from_the_latest_restatement(ledger, monkeypatch, fails):
    async with ow.App("shop") as app:
        site = Site(app, ledger)
        first = await site.order("first")
        listed = await site.order_until_restated(5, **{"fails": True} if fails else {})
    read, counts = Postgres.read, []

    async def counted(self, heads):
        tails = await read(self, heads)
        counts.extend(len(tail.facts) for name, tail in tails.items() if name == site.stream)
        return tails

    async with ow.App("shop") as app:
        later = Site(app, ledger, site.accounts, site.closings)
        monkeypatch.setattr(Postgres, "read", counted)
        assert await later.order("last") == first
        assert 0 < max(counts) < 2 * RESTATE_AFTER
        with pytest.raises(ow.Conflict):
            await later.open_account("acme", 5)

    assert listed[0] == "order:first" and len(listed) < RESTATE_AFTER
    assert (site.accounts.acts, site.closings.acts) == (["acme"], [])
    assert (await report("verify"))["ok"]
    await run("check", "-", input=(await run("export")).stdout)


async def test_a_script_that_ends_at_once_restates_what_was_never_restated(ledger, monkeypatch):
    with monkeypatch.context() as released:
        released.setattr(sharers, "RESTATE_AFTER", 1000)
        async with ow.App("shop") as app:
            site = Site(app, ledger)
            await asyncio.gather(*(site.order(str(number)) for number in range(40)))
    monkeypatch.setattr(shared_keys, "READ_AT_ONCE", 1)
    monkeypatch.setattr("onceward._runtime.worker.FIRST_PATIENCE", 60)

    async with ow.App("shop") as app:
        await Site(app, ledger, site.accounts).order("last")

    assert len(site.restatements()) == 1


async def test_show_counts_the_sharers_that_it_does_not_list(app, ledger):
    site = Site(app, ledger)
    await site.order_until_restated(3)
    orders = len(ledger.sql("SELECT 1 FROM onceward.log WHERE route_status = 'committed'"))

    (effect,) = (await report("show", site.accounts.requests[0]))["effects"]
    text = (await run("show", site.accounts.requests[0])).stdout

    assert 0 < effect["unlisted"] == orders - len(effect["workflow_ids"])
    assert f"and {orders - text.count(' order:')} more" in text


async def test_damage_before_the_restatement_stops_a_decision_and_no_work(ledger):
    async with ow.App("shop") as app:
        site = Site(app, ledger)
        await site.order_until_restated(2)
    spoil(ledger, site.stream, 3)

    async with ow.App("shop") as app:
        assert await Site(app, ledger, site.accounts).order("last") == {"receipt": 1}
        with pytest.raises(ow.Held, match="record 3 of"):
            await app.resolve(site.accounts.requests[0], happened=True, by="al")

    assert f"record 3 of {site.stream}" in str(await report("verify", exits=1))


async def test_the_abort_of_every_earlier_sharer_undoes_nothing(app, ledger):
    site = Site(app, ledger)
    names = [f"order:{name}" for name in "abc"]
    for name in names:
        async with app.begin(name) as block:
            await site.open_account("acme")
            block.suspend()
    listed = await site.order_until_restated(2)

    for name in names:
        await app.abort(name, by="operator")
    await until(
        lambda: (
            ledger.sql("SELECT count(*) FROM onceward.log WHERE route_status = 'aborted'") == [(3,)]
        )
    )

    assert listed[:3] == names and site.closings.acts == []


async def test_a_dispute_stops_an_open_sharer_from_before_the_restatement(app, ledger, tmp_path):
    site = Site(app, ledger)
    await site.order_until_restated(1)
    waiting = await site.pause.start(site.order("slow", waits=True))
    assert "order:slow" in await site.order_until_restated(3)

    (export := tmp_path / "accounts.csv").write_text("Account,Order\n1,acme\n2,acme\n")
    arguments = ("--tool", "open", "--key", "Order", "--apply")
    await run("reconcile", str(export), *arguments)
    site.pause.end()

    await held(waiting)
    assert [hold.kind for hold in await app.holds()] == ["disputed"] and site.mails.acts == []


async def test_a_restatement_changes_nothing_but_the_list_of_sharers(app, ledger, monkeypatch):
    compared, apply = [], Key.apply

    def fields(effect):
        names = (name for name, default in vars(Effect).items() if not hasattr(default, "__get__"))
        own = ("id", "contract", "key", "args", "created", "sender")
        found = {name: getattr(effect, name) for name in (*names, *own) if name[0] != "_"}
        sharers = len(effect.members) + found.pop("unlisted")
        return found | {"undo": effect.undo and fields(effect.undo), "sharers": sharers}

    def checked(key, fact):
        before = key.copy()
        apply(key, fact)
        if fact.record.kind == "restated" and before.effects:
            compared.append([[*map(fields, one.effects.values())] for one in (before, key)])

    monkeypatch.setattr(Key, "apply", checked)
    site = Site(app, ledger, Provider("lose_request", dedupes=True))
    await aborted(site.order("undone", fails=True))
    site.accounts.faults.append("lose_reply")
    await site.order_until_restated(2)
    await pruning.report("verify")

    assert len(compared) >= 4 and all(before == after for before, after in compared)
    (undone, standing), _ = compared[-1]
    assert undone["undo"] and any(standing[name] for name in restatement.REST)


async def test_a_restated_key_is_pruned_and_restated_again(ledger, prune):
    async with ow.App("shop") as app:
        site = Site(app, ledger)
        await site.order_until_restated(2)
    await prune()
    assert site.stream in prune.pruned() and site.restatements() == []

    async with ow.App("shop") as app:
        later = Site(app, ledger, site.accounts, site.closings)
        assert len(await later.order_until_restated(3)) < RESTATE_AFTER
    async with ow.App("shop") as app:
        assert await Site(app, ledger, site.accounts).order("last") == {"receipt": 1}

    assert site.accounts.acts == ["acme"] and (await report("verify"))["ok"]
