"""`onceward doctor` on servers that are really misconfigured, replicated or blocked."""

import socket
import subprocess
from contextlib import contextmanager

import psycopg
import pytest
from support.doctor import doctor, follow_fix
from support.ledgers import Ledger
from support.pooler import pgbouncer
from support.programs import need
from support.waiting import until

from onceward._ledger import keys, schema
from onceward._ledger.embedded import Cluster, account, folders
from onceward._ops.doctor.vacuum import FAR_TOO_OLD, OLD

SETTINGS = {"max_prepared_transactions": "2", "min_wal_size": "32MB", "max_wal_size": "64MB"}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("doctor")
    with Cluster(folder / "primary", SETTINGS) as cluster:
        ledger = Ledger(cluster, "postgres", folder / "keys.json")
        schema.migrate(ledger.owner_url, "onceward_runtime", create_role=True)
        keys.create(ledger.key_file)
        yield ledger


@pytest.fixture
async def ledger(server, monkeypatch):
    monkeypatch.setenv("ONCEWARD_KEY_FILE", str(server.key_file))
    yield server
    server.sql("ALTER SYSTEM RESET ALL")
    await configure(server)


async def configure(ledger, **settings):
    for name, value in settings.items():
        ledger.sql(f"ALTER SYSTEM SET {name} = '{value}'")
    loaded = ledger.sql("SELECT pg_conf_load_time()")
    ledger.sql("SELECT pg_reload_conf()")
    await until(lambda: ledger.sql("SELECT pg_conf_load_time()") != loaded)


@contextmanager
def standby_of(primary, folder, **settings):
    folders.make_private(folder)
    (user := account.choose(folder)).make_folder(folder / "data")
    copy = [primary.bindir / "pg_basebackup", "-d", primary.url(), "-D", folder / "data"]
    subprocess.run([*user.prefix, *copy, "-R", "--checkpoint=fast", "--no-sync"], check=True)
    with Cluster(folder, {**SETTINGS, "cluster_name": "East 1", **settings}) as standby:
        yield standby


def spend_transactions(ledger, number):
    ledger.sql(f"""
        CREATE TEMPORARY TABLE spent ();
        DO $$ BEGIN FOR n IN 1..{number} LOOP
            BEGIN INSERT INTO spent DEFAULT VALUES; EXCEPTION WHEN OTHERS THEN RAISE; END;
        END LOOP; END $$
    """)


async def test_settings_that_lose_commits_are_found(tmp_path):
    names = ("fsync", "full_page_writes", "synchronous_commit", "autovacuum")
    with Cluster(tmp_path / "cluster", dict.fromkeys(names, "off")) as cluster:
        report = await doctor(cluster.url())

    assert report.levels("durability") == ["fault", "warning", "warning"]
    for name, finding in zip(names, report.of("durability") + report.of("vacuum"), strict=False):
        assert f"Set {name}=on" in finding["fix"]


async def test_replication_is_followed_from_asynchronous_to_a_missing_standby(ledger, tmp_path):
    async def replication(level, url=ledger.url):
        return (await doctor(url)).one("replication", level)

    def is_now(role):
        return lambda: ledger.sql("SELECT state, sync_state FROM pg_stat_replication") == [role]

    with standby_of(ledger.cluster, tmp_path / "standby") as standby:
        await until(is_now(("streaming", "async")))
        assert "Asynchronous, to East 1." in await replication("warning")
        assert "read-only" in (await doctor(standby.url())).one("connection", "fault")

        await configure(ledger, synchronous_standby_names='west, "east 1"')
        await until(is_now(("streaming", "sync")))
        assert "Synchronous, to East 1." in await replication("ok")
        assert "pg_read_all_stats" in await replication("unseen")
        assert (await doctor(ledger.owner_url)).levels("replication") == ["ok"]

        for commit, check in (("local", "durability"), ("remote_write", "replication")):
            url = f"{ledger.url}&options=-csynchronous_commit%3D{commit}"
            assert f"synchronous_commit is {commit}" in (await doctor(url)).one(check, "warning")

        for names, have in (("west", "0 of the 1"), ("ANY 2 (*)", "1 of the 2")):
            await configure(ledger, synchronous_standby_names=names)
            for url in (ledger.url, ledger.owner_url):
                assert have in await replication("fault", url)

    await configure(ledger, synchronous_standby_names="*")
    await until(lambda: not ledger.sql("TABLE pg_stat_replication"))
    assert "A synchronous standby is missing" in await replication("fault")


async def test_a_slot_that_nobody_reads_is_found_as_it_grows_and_is_lost(ledger):
    ledger.sql("SELECT pg_create_physical_replication_slot('forgotten', true)")
    assert "Nothing reads the slot forgotten" in (await doctor(ledger.url)).one("slots", "warning")

    for _ in range(6):
        ledger.sql("SELECT pg_logical_emit_message(false, '', ''), pg_switch_wal()")
    assert "beyond max_wal_size" in (await doctor(ledger.url)).one("slots", "fault")

    await configure(ledger, max_slot_wal_keep_size="16MB")
    ledger.sql("CHECKPOINT")
    report = await doctor(ledger.url)
    assert "has lost WAL" in report.one("slots", "warning")
    follow_fix(ledger, report.of("slots")[0])
    assert (await doctor(ledger.url)).levels("slots") == ["ok"]


async def test_a_session_that_blocks_vacuum_is_named_and_a_bystander_is_not(ledger):
    elsewhere = ledger.cluster.url(database="template1")
    with psycopg.connect(ledger.owner_url) as reader, psycopg.connect(elsewhere) as bystander:
        for session in (reader, bystander):
            session.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SELECT 1")
        spend_transactions(ledger, OLD)

        named = f"blocked by session {reader.info.backend_pid} (role onceward_owner"
        assert named in (await doctor(ledger.url)).one("vacuum", "warning")
        assert "open for 0" in (await doctor(ledger.owner_url)).one("vacuum", "warning")

        spend_transactions(ledger, FAR_TOO_OLD)
        report = await doctor(ledger.url)
        assert named in report.one("vacuum", "fault")
        follow_fix(ledger, report.of("vacuum")[0])
        with pytest.raises(psycopg.OperationalError):
            reader.execute("SELECT pg_sleep(30)")
        assert (await doctor(ledger.url)).levels("vacuum") == ["ok"]


async def test_a_prepared_transaction_that_blocks_vacuum_is_named(ledger):
    ledger.sql("BEGIN; SELECT pg_current_xact_id(); PREPARE TRANSACTION 'o''clock'")
    spend_transactions(ledger, OLD)

    report = await doctor(ledger.url)

    assert "the prepared transaction 'o''clock'" in report.one("vacuum", "warning")
    follow_fix(ledger, report.of("vacuum")[0])
    assert (await doctor(ledger.url)).levels("vacuum") == ["ok"]


@pytest.mark.parametrize(
    ("slot", "blocker"),
    [("", "feedback from the standby East 1"), ("east", "the replication slot east")],
)
async def test_a_query_on_a_standby_that_blocks_vacuum_is_traced(ledger, tmp_path, slot, blocker):
    if slot:
        ledger.sql("SELECT pg_create_physical_replication_slot(%s)", [slot])
    settings = {"hot_standby_feedback": "on", "primary_slot_name": slot}
    horizons = """
        SELECT backend_xmin FROM pg_stat_replication WHERE backend_xmin IS NOT NULL
        UNION ALL SELECT xmin FROM pg_replication_slots WHERE xmin IS NOT NULL
    """
    with (
        standby_of(ledger.cluster, tmp_path / "standby", **settings) as standby,
        psycopg.connect(standby.url()) as reader,
    ):
        reader.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ; SELECT 1")
        await until(lambda: ledger.sql(horizons))
        spend_transactions(ledger, OLD)

        assert f"blocked by {blocker}," in (await doctor(ledger.url)).one("vacuum", "warning")
    await until(lambda: not ledger.sql("TABLE pg_stat_replication"))
    ledger.sql("SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots")


async def test_tls_is_told_from_none_and_from_unverified(tmp_path):
    certificate, key = tmp_path / "server.crt", tmp_path / "server.key"
    request = ["req", "-x509", "-nodes", "-subj", "/CN=127.0.0.1", "-newkey", "rsa:2048"]
    subprocess.run([need("openssl"), *request, "-keyout", key, "-out", certificate], check=True)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    settings = {"listen_addresses": "127.0.0.1", "port": port, "ssl": "on"}
    settings |= {"ssl_cert_file": str(certificate), "ssl_key_file": str(key)}

    with Cluster(tmp_path / "cluster", settings) as cluster:
        with psycopg.connect(cluster.url()) as owner:
            owner.execute("CREATE ROLE shop LOGIN PASSWORD 'hunter2'")
        url = f"postgresql://shop:hunter2@127.0.0.1:{port}/postgres?sslmode="
        clear, unverified, verified, refused = [
            await doctor(url + "disable"),
            await doctor(url + "require"),
            await doctor(f"{url}verify-full&sslrootcert={certificate}"),
            await doctor(url.replace("shop", "stranger") + "require"),
        ]
        with pgbouncer(cluster, f"host=127.0.0.1 port={port} user=shop password=hunter2") as pooler:
            pooled = await doctor(pooler.url())

    assert "has no TLS" in clear.one("tls", "warning")
    assert "does not check the server's name" in unverified.one("tls", "warning")
    assert verified.levels("tls") == ["ok"]
    assert "pooler's own connection" in pooled.one("tls", "warning")
    assert "password authentication failed" in refused.one("connection", "fault")
    assert "hunter2" not in str([r.findings for r in (clear, verified, refused, pooled)])
