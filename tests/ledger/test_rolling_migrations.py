"""Workers go on through a migration that allows them, and send nothing after one that does not."""

import asyncio
import contextlib
import subprocess
import sys

import psycopg
import pytest
from support import clerk
from support.commands import report
from support.doctor import doctor
from support.ledgers import ROLE
from support.released_source import released as released
from support.running import running
from support.shop import Provider, tool
from support.waiting import until

import onceward as ow
from onceward._ledger import schema

NOW, NEXT = schema.VERSION, schema.VERSION + 1
CHANGE = "ALTER TABLE onceward.streams ADD COLUMN colour text;"
LIVING = "SELECT count(*) FROM onceward.leases WHERE NOT ended AND expires_at > clock_timestamp()"


@pytest.fixture
def next_release(ledger, tmp_path):
    """Migrates as a release would that has these further migrations."""

    def migrate(*scripts):
        with pytest.MonkeyPatch.context() as patch:
            for version, script in enumerate(scripts, NEXT):
                (file := tmp_path / f"{version}.sql").write_text(script)
                patch.setitem(schema.MIGRATIONS, version, file)
            return schema.migrate(ledger.owner_url)

    return lambda *scripts: asyncio.to_thread(migrate, *scripts)


@contextlib.contextmanager
def clerk_of(ledger, charges, **env):
    """Gives a function that has a worker process charge an order."""
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    env = ledger.env | env | {"CHARGES": str(charges)}
    with subprocess.Popen([sys.executable, "-P", clerk.__file__], env=env, **options) as process:

        def ask(order):
            print(order, file=process.stdin, flush=True)
            return process.stdout.readline().strip()

        try:
            yield ask
        finally:
            process.kill()


async def test_a_worker_runs_through_a_migration_that_allows_it(ledger, app, next_release):
    bank, done = Provider(), asyncio.Event()
    charge = tool(app, "charge", bank)

    async def keep_charging(line):
        orders = []
        while not done.is_set():
            orders.append(f"{line}-{len(orders)}")
            await charge(orders[-1])
        return orders

    lines = asyncio.gather(*map(keep_charging, range(4)))
    await until(lambda: bank.done)
    assert await next_release(f"-- oldest: {NOW}\n{CHANGE}") == [NEXT]
    by_then = len(bank.done)
    await until(lambda: len(bank.done) > by_then + 8)
    done.set()
    orders = [order for line in await lines for order in line]

    async with ow.App("shop") as restarted:
        charge = tool(restarted, "charge", bank)
        await asyncio.gather(charge(orders[0]), charge("last"))
    assert sorted(bank.acts) == sorted([*orders, "last"])
    assert f"Version {NEXT}, which allows" in (await doctor(ledger.url)).one("schema", "ok")
    again = await report("migrate", "--database-url", ledger.owner_url, "--runtime-role", ROLE)
    assert (again["version"], again["applied"]) == (NEXT, [])
    with pytest.raises(ow.Misconfigured, match="from the newer one"):
        schema.migrate(ledger.owner_url, f"new_{ledger.database}", create_role=True)


async def test_a_worker_sends_nothing_after_one_that_does_not(ledger, next_release, tmp_path):
    charges, line = tmp_path / "charges", ("-m", "onceward", "worker", f"{clerk.__file__}:app")
    with (
        clerk_of(ledger, charges) as ask,
        running(ledger, tmp_path, *line, "--monitor", "0") as idle,
    ):
        assert ask("1") == "charged"
        await until(lambda: idle.answers("/readyz", 200))

        # The later one is harmless in itself, which must not hide the earlier.
        await next_release(CHANGE, f"-- oldest: {NOW}\nSELECT 1")

        assert f"needs an Onceward that knows schema version {NEXT}" in ask("2")
        await until(lambda: idle.answers("/healthz", 503, "needs a newer Onceward"))
        await idle.says("Upgrade Onceward")
        await until(lambda: ledger.sql(LIVING) == [(0,)])
        idle.terminate()
        assert await idle.ends() == 0
        assert "Traceback" not in idle.output

    assert charges.read_text() == "1\n"
    with pytest.raises(ow.Misconfigured, match="Upgrade Onceward"):
        async with ow.App("shop"):
            pass


async def test_a_worker_of_the_last_release_is_stopped_too(ledger, released, tmp_path):
    charges, as_released = tmp_path / "charges", {"PYTHONPATH": str(released)}
    ledger.sql("DROP SCHEMA onceward CASCADE")
    migrate = ["migrate", "--database-url", ledger.owner_url, "--runtime-role", ROLE]
    command = [sys.executable, "-m", "onceward", *migrate]
    subprocess.run(command, env=ledger.env | as_released, check=True)

    with clerk_of(ledger, charges, **as_released) as ask:
        assert ask("1") == "charged"
        assert schema.migrate(ledger.owner_url)[0] == 3

        assert "knows only up to 2, so it sends nothing. Upgrade Onceward" in ask("2")
        await until(lambda: ledger.sql(LIVING) == [(0,)])
        assert charges.read_text() == "1\n"

        with clerk_of(ledger, charges) as ask_new:
            assert [ask_new("1"), ask_new("2")] == ["charged"] * 2
    assert charges.read_text() == "1\n2\n"


async def test_a_migration_that_waits_for_a_lock_lets_workers_pass(
    ledger, app, next_release, monkeypatch
):
    bank, script = Provider(), f"-- oldest: {NOW}\n{CHANGE}"
    waiting = """
        SELECT 1 FROM pg_stat_activity
        WHERE datname = current_database() AND query LIKE '-- oldest%' AND wait_event_type = 'Lock'
    """
    with psycopg.connect(ledger.owner_url, application_name="pg_dump") as dump:
        dump.execute("LOCK onceward.streams IN ACCESS SHARE MODE")
        with monkeypatch.context() as patch, pytest.raises(ow.Unavailable, match=r"\(pg_dump\)"):
            patch.setattr(schema, "PATIENCE", 0)
            await next_release(script)

        migration = asyncio.ensure_future(next_release(script))
        await until(lambda: ledger.sql(waiting))
        await tool(app, "charge", bank)("7")
        assert not migration.done()

    assert await migration == [NEXT]
    assert bank.acts == ["7"]
