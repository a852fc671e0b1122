"""Migrations, what the runtime role may do, and what stops a worker from starting."""

import asyncio
import json
import sys
from subprocess import PIPE

import psycopg
import pytest
from support.link import Link
from support.shop import Provider, tool
from support.waiting import until

import onceward as ow
from onceward._ledger import keys, schema
from onceward._ledger.embedded import Cluster

ROLE = "onceward_runtime"
MIGRATE = f"""
import sys
from onceward._ledger.embedded import Cluster
from onceward._ledger import schema
print(schema.migrate(sys.argv[1], {ROLE!r}, create_role=True))
"""


async def test_sixteen_processes_apply_each_migration_once_although_one_is_killed(
    cluster, empty_database
):
    url, processes = cluster.url(database=empty_database), []
    versions = sorted(schema.MIGRATIONS)
    waiting = """
        SELECT count(*) FROM pg_stat_activity
        WHERE datname = current_database() AND wait_event_type = 'Lock'
    """

    async def migrate(url):
        command = (sys.executable, "-c", MIGRATE, url)
        processes.append(await asyncio.create_subprocess_exec(*command, stdout=PIPE))

    with psycopg.connect(url, autocommit=True) as owner:
        try:
            async with Link(cluster) as link:
                commit = link.hold("COMMIT\0")
                await migrate(link.instead_of(url))
                await commit.sprung()
                for _ in range(15):
                    await migrate(url)
                await until(lambda: owner.execute(waiting).fetchone() == (15,), timeout=90)
                processes[0].kill()
            outputs = [(await process.communicate())[0] for process in processes]
        finally:
            for process in processes:
                if process.returncode is None:
                    process.kill()

        assert [process.returncode for process in processes] == [-9] + [0] * 15
        assert sorted(map(json.loads, outputs[1:])) == [[]] * 14 + [versions]
        applied = owner.execute("SELECT version FROM onceward.migrations ORDER BY 1").fetchall()
        assert applied == [(version,) for version in versions]
        assert owner.execute("SELECT count(*) FROM onceward.ledger").fetchone() == (1,)


async def test_migrating_again_under_a_running_worker_keeps_its_effects(ledger, app):
    bank = Provider()
    await tool(app, "charge", bank)("7")

    assert schema.migrate(ledger.owner_url, ROLE) == []

    async with ow.App("shop") as later:
        assert await tool(later, "charge", bank)("7") == {"receipt": 1}
    assert len(bank.requests) == 1


async def refusal(**options):
    """Why an app does not start. A call is refused in the same words, and sends nothing."""
    app, bank = ow.App("shop", **options), Provider()
    charge = tool(app, "charge", bank)
    with pytest.raises(ow.Misconfigured) as on_entry:
        async with app:
            pass
    with pytest.raises(ow.Misconfigured) as on_first_use:
        await charge("7")
    assert str(on_first_use.value) == str(on_entry.value)
    assert bank.requests == []
    return str(on_entry.value)


async def start_once():
    async with ow.App("shop") as app:
        await tool(app, "charge", Provider())("1")


async def test_the_wrong_key_stops_start_up(ledger):
    await start_once()
    ledger.key_file.unlink()
    keys.create(ledger.key_file)
    keys.rotate(ledger.key_file)

    message = await refusal()

    assert f"{ledger.key_file} is the wrong key" in message
    assert "Point ONCEWARD_KEY_FILE at" in message
    assert ledger.sql("SELECT version FROM onceward.keys") == [(1,)]


@pytest.mark.parametrize("version", ["1", "2"], ids=["the old one", "the new one"])
async def test_a_key_file_that_lacks_a_version_stops_start_up(ledger, version):
    keys.rotate(ledger.key_file)
    await start_once()
    content = json.loads(ledger.key_file.read_text())
    del content["keys"][version]
    ledger.key_file.write_text(json.dumps(content))

    message = await refusal()

    assert f"lacks version {version}" in message
    assert "Copy the current key file" in message


async def test_a_missing_key_file_stops_start_up(ledger):
    ledger.key_file.unlink()
    assert "run `onceward keys new`" in await refusal()


async def test_a_database_with_no_schema_stops_start_up_until_it_is_migrated(ledger):
    ledger.sql("DROP SCHEMA onceward CASCADE")

    message = await refusal()
    assert "has no Onceward schema" in message
    assert "Run `onceward migrate`" in message

    schema.migrate(ledger.owner_url, ROLE)
    await start_once()


async def test_an_older_schema_stops_start_up(ledger, monkeypatch):
    installed = schema.VERSION
    monkeypatch.setattr(schema, "VERSION", installed + 1)

    message = await refusal()

    assert f"is at schema version {installed}" in message
    assert "Run `onceward migrate`" in message


async def test_a_newer_schema_stops_start_up_and_migration(ledger):
    ledger.sql("INSERT INTO onceward.migrations VALUES (%s)", [schema.VERSION + 1])

    assert "Upgrade Onceward" in await refusal()
    with pytest.raises(ow.Misconfigured, match="Upgrade Onceward"):
        schema.migrate(ledger.owner_url)


async def test_a_role_with_no_grants_stops_start_up(ledger):
    ledger.sql(f"CREATE ROLE stranger_{ledger.database} LOGIN")
    url = ledger.cluster.url(f"stranger_{ledger.database}", ledger.database)

    assert "`onceward migrate --runtime-role ROLE`" in await refusal(database_url=url)


async def test_fsync_off_stops_start_up(tmp_path):
    with Cluster(tmp_path / "cluster", {"fsync": "off"}) as cluster:
        assert "Set fsync=on" in await refusal(database_url=cluster.url())
        with pytest.raises(ow.Misconfigured, match="Set fsync=on"):
            schema.migrate(cluster.url())


async def test_an_app_with_no_database_does_not_start():
    message = await refusal()

    for way in ("database_url=", "ONCEWARD_DATABASE_URL", "embedded=True"):
        assert way in message


FORBIDDEN = [
    "UPDATE onceward.log SET payload = ''",
    "INSERT INTO onceward.log SELECT * FROM onceward.log "
    "ON CONFLICT (destination, log_id) DO UPDATE SET payload = ''",
    "DELETE FROM onceward.log",
    "TRUNCATE onceward.log",
    "DROP TABLE onceward.log",
    "ALTER TABLE onceward.log DROP CONSTRAINT log_pkey",
    "ALTER TABLE onceward.log SET UNLOGGED",
    "CREATE RULE quiet AS ON INSERT TO onceward.log DO INSTEAD NOTHING",
    "CREATE TRIGGER quiet BEFORE UPDATE ON onceward.log "
    "FOR EACH ROW EXECUTE FUNCTION suppress_redundant_updates_trigger()",
    "CREATE TABLE onceward.extra ()",
    "DROP FUNCTION onceward.append",
    "ALTER SCHEMA onceward RENAME TO other",
    "DROP SCHEMA onceward CASCADE",
    "INSERT INTO onceward.migrations VALUES (1000)",
    "DELETE FROM onceward.migrations",
    "UPDATE onceward.ledger SET id = gen_random_uuid()",
    "UPDATE onceward.keys SET fingerprint = ''",
    "DELETE FROM onceward.keys",
]


async def test_the_runtime_role_can_neither_change_the_schema_nor_rewrite_the_log(ledger):
    await start_once()

    def is_allowed(url, statement):
        with psycopg.connect(url) as connection, connection.transaction(force_rollback=True):
            try:
                connection.execute(statement)
            except psycopg.errors.InsufficientPrivilege:
                return False
        return True

    assert [s for s in FORBIDDEN if is_allowed(ledger.url, s)] == []
    assert [s for s in FORBIDDEN if is_allowed(ledger.owner_url, s)] == FORBIDDEN


def test_the_runtime_role_cannot_migrate(ledger):
    ledger.sql("DROP SCHEMA onceward CASCADE")

    with pytest.raises(ow.Misconfigured, match="URL of the database's owner"):
        schema.migrate(ledger.url)
