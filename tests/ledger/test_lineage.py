"""Standbys are promoted and servers crash, under workers and behind their backs."""

import asyncio
import contextlib

import pytest
from support.pruning import Pruner
from support.restoring import Shop, cause, copy, either, sql
from support.shop import held
from support.waiting import until

from onceward._cli import prune as prune_command
from onceward._ledger import lineage


class Pair:
    def __init__(self, ledger, folder):
        self.primary = ledger.cluster
        self.standby = copy(self.primary, folder)
        (self.standby.data / "standby.signal").touch()
        with (self.standby.data / "postgresql.auto.conf").open("a") as settings:
            settings.write(f"primary_conninfo = '{self.primary.url()}'\n")
        self.url = either(self.primary, self.standby)

    async def set(self, cluster, name, value):
        sql(cluster, f"ALTER SYSTEM SET {name} = '{value}'")
        sql(cluster, "SELECT pg_reload_conf()")
        await until(lambda: sql(cluster, f"SHOW {name}") == [(value,)])

    async def synchronise(self):
        await self.set(self.primary, "synchronous_standby_names", "*")
        await until(lambda: self.standbys() == [("sync",)])

    def standbys(self):
        return sql(self.primary, "SELECT sync_state FROM pg_stat_replication")

    async def catch_up(self):
        ((place,),) = sql(self.primary, "SELECT pg_current_wal_flush_lsn()")
        await until(
            lambda: sql(self.standby, f"SELECT pg_last_wal_replay_lsn() >= '{place}'")[0][0]
        )

    async def cut(self):
        await self.set(self.standby, "primary_conninfo", "")
        await until(lambda: not self.standbys())

    def fail_over(self):
        self.primary.kill()
        sql(self.standby, "SELECT pg_promote()")


@pytest.fixture
def pair(private_ledger, tmp_path):
    pair = Pair(private_ledger, tmp_path / "standby")
    with pair.standby:
        yield pair


@pytest.mark.parametrize("survives", [True, False])
async def test_what_an_asynchronous_standby_lacked_is_not_sent_again(pair, survives):
    shop = Shop()
    async with contextlib.AsyncExitStack() as running:
        await running.enter_async_context(app := shop.app(pair.url))
        await shop.book("replicated", mails=True)
        await pair.catch_up()
        await pair.cut()
        await shop.book("lost", mails=True)
        if not survives:
            await running.aclose()
        pair.fail_over()
        if not survives:
            await running.enter_async_context(app := shop.app(pair.url))

        await until(lambda: cause(app))
        await shop.book("replicated", mails=True)
        assert (await held(shop.book("lost", mails=True))).kind == "quarantined"
        await shop.book("new")
        assert await cause(app) == (lineage.ROLLED_BACK if survives else lineage.ASYNCHRONOUS)
    assert shop.charges.acts == ["replicated", "lost", "new"]
    assert shop.mails.acts == ["replicated", "lost"]


async def test_a_worker_that_lost_nothing_cannot_vouch_for_an_asynchronous_standby(pair):
    shop = Shop()
    async with shop.app(pair.url) as app:
        await shop.book("7")
        await pair.catch_up()
        pair.fail_over()
        assert (await held(shop.mail("8"))).kind == "quarantined"
        assert await cause(app) == lineage.ASYNCHRONOUS


@pytest.mark.parametrize("voucher", ["worker", "witness", None])
async def test_a_synchronous_standby_is_trusted_on_the_word_of_a_worker_or_a_witness(
    pair, voucher, monkeypatch, tmp_path
):
    survives = voucher == "worker"
    monkeypatch.setattr("onceward._runtime.quarantine.WITNESS_WAIT", 15 if survives else 0.5)
    await pair.synchronise()
    shop, newcomer = Shop(), Shop()
    async with contextlib.AsyncExitStack() as running:
        await running.enter_async_context(shop.app(pair.url))
        await shop.book("7", mails=True)
        if not survives:
            await running.aclose()
        pair.fail_over()
        if voucher != "witness":
            monkeypatch.setenv("ONCEWARD_HOME", str(tmp_path / "another host"))

        async with newcomer.app(pair.url) as app:
            assert await cause(app) == (None if voucher else lineage.PROMOTED)
        if survives:
            await shop.book("8", mails=True)
            assert shop.mails.acts == ["7", "8"]


async def test_a_wait_for_the_standby_that_is_cancelled_sends_nothing(pair):
    await pair.synchronise()
    shop = Shop()
    waiting = "FROM pg_stat_activity WHERE wait_event = 'SyncRep' AND query LIKE '%append%'"
    async with shop.app(pair.url):
        await shop.mail("first")
        await pair.cut()
        call = asyncio.ensure_future(shop.mail("7"))
        cancelled = set()
        while len(cancelled) < 2:  # the commit, and its repeat that finds the write done
            ((pid,),) = await until(lambda: sql(pair.primary, f"SELECT pid {waiting}"))
            sql(pair.primary, f"SELECT pg_cancel_backend({pid})")
            cancelled.add(pid)
        await until(lambda: {p for (p,) in sql(pair.primary, f"SELECT pid {waiting}")} - cancelled)
        assert shop.mails.acts == ["first"]

        await pair.set(pair.standby, "primary_conninfo", pair.primary.url())
        await asyncio.wait([call])
        call.exception()
        await shop.mail("7")
    assert shop.mails.acts == ["first", "7"]


async def test_a_crash_and_a_rewritten_table_are_no_loss(private_ledger):
    shop = Shop()
    async with shop.app() as app:
        await shop.book("7", mails=True)
        private_ledger.cluster.kill()
        private_ledger.cluster.start()
        await shop.book("8", mails=True)
        private_ledger.sql("VACUUM (FULL, FREEZE) onceward.ledger, onceward.log")
        await shop.book("9", mails=True)
    async with shop.app() as app:
        assert await cause(app) is None
    assert shop.mails.acts == ["7", "8", "9"]


async def test_a_workers_last_write_that_was_pruned_is_no_loss(
    private_ledger, tmp_path, monkeypatch
):
    monkeypatch.setattr(lineage, "SURELY_KEPT_AFTER", 3600)  # as for a worker that was frozen
    monkeypatch.setattr(prune_command, "YOUNGEST", 0)
    shop = Shop()
    async with shop.app() as app:
        await shop.mail("7")
        assert (await Pruner(private_ledger, tmp_path)())["pruned"]["keys"] == 1
        private_ledger.cluster.kill()
        private_ledger.cluster.start()
        await shop.mail("8")
        assert await cause(app) is None


async def test_a_server_that_hides_its_identity_still_works(private_ledger):
    private_ledger.sql("REVOKE EXECUTE ON FUNCTION pg_control_system FROM PUBLIC")
    shop = Shop()
    async with shop.app():
        await shop.mail("7")
    assert private_ledger.sql("SELECT timeline FROM onceward.origin") == [(None,)]
    assert shop.mails.acts == ["7"]
