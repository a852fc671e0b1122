"""The ledger is put back and nobody says so. Mail is a black box, so only noticing can help."""

import asyncio
import contextlib
import os
import shutil
import subprocess
import sys

import psycopg
import pytest
from support.restoring import Shop, cause, command, sql
from support.shop import held
from support.waiting import until

import onceward as ow
from onceward import _settings
from onceward._ledger import lineage
from onceward._ledger.embedded import Cluster

KILLED = """
import os, onceward as ow
app = ow.App("shop")
@app.tool(key="order")
def mail(order: str) -> dict:
    os.write(1, b"sent")
    os._exit(0)
mail("7")
"""


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr("onceward._runtime.quarantine.WITNESS_WAIT", 0.5)


@pytest.fixture
def move_to(monkeypatch, tmp_path):
    return lambda host: monkeypatch.setenv("ONCEWARD_HOME", str(tmp_path / host))


class Snapshot:
    def __init__(self, cluster, folder):
        self.cluster, self.folder = cluster, folder
        cluster.stop()
        subprocess.run(["cp", "-a", cluster.data, folder], check=True)
        cluster.start()

    def put_back(self, settings=""):
        self.cluster.stop()
        shutil.rmtree(self.cluster.data)
        subprocess.run(["cp", "-a", self.folder, self.cluster.data], check=True)
        if settings:
            with (self.cluster.data / "postgresql.auto.conf").open("a") as file:
                file.write(settings)
            (self.cluster.data / "recovery.signal").touch()
        self.cluster.start()


@pytest.fixture
def snapshot(private_ledger, tmp_path):
    return lambda: Snapshot(private_ledger.cluster, tmp_path / "snapshot")


def restart(ledger):
    ledger.cluster.kill()
    ledger.cluster.start()


async def mail(shop, order):
    async with shop.app():
        await shop.mail(order)


async def cause_of_holding(shop, order):
    async with shop.app() as app:
        assert (await held(shop.mail(order))).kind == "quarantined"
        return await cause(app)


@pytest.mark.parametrize("used", [True, False], ids=["of a used ledger", "of a new ledger"])
async def test_a_snapshot_that_is_put_back_while_no_worker_runs_sends_nothing_twice(snapshot, used):
    shop = Shop()
    if used:
        await mail(shop, "6")
    taken = snapshot()
    await mail(shop, "7")
    taken.put_back()

    assert "quarantine" in await command("doctor", exits=1)
    assert await cause_of_holding(shop, "7") == lineage.ROLLED_BACK
    assert shop.mails.acts.count("7") == 1


async def test_the_witness_knows_of_a_send_before_it_leaves(snapshot):
    await mail(shop := Shop(), "6")
    taken = snapshot()
    assert subprocess.check_output([sys.executable, "-c", KILLED]) == b"sent"
    taken.put_back()

    assert await cause_of_holding(shop, "7") == lineage.ROLLED_BACK


async def test_a_running_worker_notices_a_snapshot(snapshot):
    shop = Shop()
    async with shop.app() as app:
        taken = await asyncio.to_thread(snapshot)
        await shop.mail("7")
        await asyncio.to_thread(taken.put_back)
        assert (await held(shop.mail("7"))).kind == "quarantined"
        assert await cause(app) == lineage.ROLLED_BACK
    assert shop.mails.acts == ["7"]


@pytest.mark.parametrize("running", ["an idle worker", "a call", None])
async def test_a_machine_that_is_put_back_with_its_memory_is_noticed(ledger, running):
    """The server seems never to have stopped, and has only older rows."""
    shop, rows = Shop(), {}

    def put_back():
        with psycopg.connect(ledger.owner_url) as connection:
            for table, data in rows.items():
                connection.execute(f"DELETE FROM {table}")
                with connection.cursor().copy(f"COPY {table} FROM STDIN") as copy:
                    copy.write(data)

    async def renewed():
        before = ledger.sql(expiries := "SELECT expires_at FROM onceward.leases")
        await until(lambda: ledger.sql(expiries) != before)

    async with shop.app(lease=30) as app:
        await shop.mail("6")
        with psycopg.connect(ledger.owner_url) as connection:
            for table in "onceward.leases", "onceward.runs", "onceward.streams", "onceward.log":
                with connection.cursor().copy(f"COPY {table} TO STDOUT") as copy:
                    rows[table] = b"".join(copy)
        await shop.mail("7")
        await renewed()
        await renewed()  # the worker has had the reply to the one before
        if running:
            put_back()
            if running == "a call":
                assert (await held(shop.mail("7"))).kind == "quarantined"
            assert await until(lambda: cause(app)) == lineage.ROLLED_BACK
    if not running:
        put_back()

    assert await cause_of_holding(shop, "7") == lineage.ROLLED_BACK
    assert shop.mails.acts == ["6", "7"]


async def test_a_recovery_to_a_point_in_time_is_noticed_with_the_timeline_hidden(
    private_ledger, snapshot
):
    cluster, shop = private_ledger.cluster, Shop()
    sql(cluster, "REVOKE EXECUTE ON FUNCTION pg_current_wal_insert_lsn FROM PUBLIC")
    base = snapshot()
    async with shop.app():
        await shop.mail("6")
        sql(cluster, "SELECT pg_create_restore_point('wanted')")
        await shop.mail("7")
    cluster.stop()
    subprocess.run(["cp", "-a", cluster.data / "pg_wal", cluster.folder / "archive"], check=True)
    base.put_back(
        "restore_command = 'cp ../archive/%f %p'\nhot_standby = off\n"
        "recovery_target_name = 'wanted'\nrecovery_target_action = promote\n"
    )

    assert sql(cluster, "SELECT left(pg_walfile_name(pg_current_wal_lsn()), 8)") == [("00000002",)]
    assert sql(cluster, "SELECT timeline FROM onceward.origin") == [(None,)]
    assert await cause_of_holding(shop, "7") == lineage.ROLLED_BACK
    await mail(shop, "6")
    assert shop.mails.acts == ["6", "7"]


async def test_a_snapshot_is_noticed_again_after_its_quarantine_was_released(snapshot):
    await mail(shop := Shop(), "6")
    taken = snapshot()
    for order in "78":
        await mail(shop, order)
        taken.put_back()
        await cause_of_holding(shop, order)
        await command("quarantine", "release")
    await mail(shop, "9")
    assert shop.mails.acts == ["6", "7", "8", "9"]


async def test_restarts_and_crashes_that_no_worker_lives_through_are_no_loss(private_ledger):
    await mail(shop := Shop(), "6")
    private_ledger.cluster.stop()
    private_ledger.cluster.start()
    assert subprocess.check_output([sys.executable, "-c", KILLED]) == b"sent"
    restart(private_ledger)
    restart(private_ledger)
    await mail(shop, "8")
    assert shop.mails.acts == ["6", "8"]


async def test_a_host_that_never_saw_the_ledger_holds_after_a_restart(private_ledger, move_to):
    await mail(shop := Shop(), "6")
    move_to("second")
    await mail(shop, "7")  # the server is the same, so nobody has to vouch
    restart(private_ledger)
    move_to("third")

    assert await cause_of_holding(shop, "8") == lineage.UNVOUCHED
    await command("quarantine", "release", "--nothing-lost")
    await mail(shop, "8")
    assert shop.mails.acts == ["6", "7", "8"]


async def test_a_report_on_another_host_leaves_a_restart_to_the_workers(private_ledger, move_to):
    move_to("worker")
    await mail(shop := Shop(), "6")
    restart(private_ledger)
    move_to("laptop")
    await command("holds")
    await command("quarantine", "status")
    move_to("worker")
    await mail(shop, "7")
    assert shop.mails.acts == ["6", "7"]


async def test_a_host_cannot_vouch_for_what_another_wrote_last(private_ledger, move_to):
    shop = Shop()
    for host, order in (("first", "6"), ("second", "7")):
        move_to(host)
        await mail(shop, order)
    restart(private_ledger)
    move_to("first")

    assert await cause_of_holding(shop, "8") == lineage.UNVOUCHED


async def test_hosts_that_share_a_database_as_their_witness_need_no_disk(
    private_ledger, snapshot, move_to, monkeypatch, tmp_path
):
    shop = Shop()
    with Cluster(tmp_path / "witness") as other:
        monkeypatch.setenv("ONCEWARD_WITNESS", other.url())
        move_to("first")
        await mail(shop, "6")
        taken = snapshot()
        move_to("second")
        await mail(shop, "7")
        taken.put_back()
        move_to("third")
        assert await cause_of_holding(shop, "7") == lineage.ROLLED_BACK
    assert shop.mails.acts == ["6", "7"]
    assert not any((tmp_path / host).exists() for host in ("first", "second", "third"))


async def test_nothing_is_sent_while_the_named_witness_is_away(ledger, monkeypatch, tmp_path):
    shop = Shop()
    with Cluster(tmp_path / "witness") as other:
        monkeypatch.setenv("ONCEWARD_WITNESS", other.url())
        async with shop.app(timeout=60) as app:
            await shop.mail("6")
            await asyncio.to_thread(other.stop)
            call = asyncio.ensure_future(shop.charge("7"))
            await until(lambda: "ONCEWARD_WITNESS" in str(app._host().ledger.failure))
            assert shop.charges.acts == []
            await asyncio.to_thread(other.start)
            with contextlib.suppress(ow.Unavailable):
                await call
            await shop.charge("7")
    assert shop.charges.acts == ["7"]


@pytest.mark.parametrize(
    ("place", "why"),
    [
        ("{url}", "on the ledger's own server"),
        ("{key}/witness", "is no folder"),
        ("s3://bucket/witness", "must be the path of a folder"),
    ],
)
async def test_a_place_that_cannot_be_a_witness_is_refused(ledger, monkeypatch, place, why):
    monkeypatch.setenv("ONCEWARD_WITNESS", place.format(url=ledger.url, key=ledger.key_file))
    with pytest.raises(ow.Misconfigured, match=why):
        await mail(Shop(), "7")


async def test_a_damaged_mark_vouches_for_nothing(private_ledger):
    await mail(shop := Shop(), "6")
    (mark,) = _settings.home().glob("witness/*/*.mark")
    mark.write_bytes(mark.read_bytes().replace(b"[", b"(", 1))
    restart(private_ledger)

    assert await cause_of_holding(shop, "7") == lineage.UNVOUCHED


async def test_a_witness_whose_files_are_put_back_too_does_not_vouch(snapshot, tmp_path):
    await mail(shop := Shop(), "6")
    taken, home = snapshot(), _settings.home()
    subprocess.run(["cp", "-a", home, tmp_path / "backup"], check=True)
    await mail(shop, "7")
    taken.put_back()
    shutil.rmtree(home)
    subprocess.run(["cp", "-a", tmp_path / "backup", home], check=True)

    assert await cause_of_holding(shop, "7") == lineage.UNVOUCHED
    assert shop.mails.acts == ["6", "7"]


async def test_a_copy_of_the_embedded_databases_home_does_not_vouch_for_itself(tmp_path):
    shop, home, backup = Shop(), _settings.home(), tmp_path / "backup"

    async def run(order):
        app = ow.App("shop", embedded=True)

        @app.tool(key="order")
        async def send(order: str) -> dict:
            return shop.mails.send(order)

        async with app:
            await send(order)

    await run("6")
    subprocess.run(["cp", "-a", home, backup], check=True)
    await run("7")
    shutil.rmtree(home)
    os.rename(backup, home)

    assert (await held(run("7"))).kind == "quarantined"
    assert shop.mails.acts == ["6", "7"]
