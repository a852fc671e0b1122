# ruff: noqa: F811
"""`onceward doctor` on roles, schema, keys, poolers and code. Each finding is really caused."""

import asyncio
import uuid

import psycopg
import pytest
from support.commands import run, spoil
from support.doctor import doctor, follow_fix
from support.pooler import pgbouncer
from support.shop import Provider, held, tool
from support.vault import moving, site, vault  # noqa: F401
from support.waiting import until

import onceward as ow
from onceward import _settings
from onceward._ledger import keys, schema


async def charge_once():
    async with ow.App("shop") as app:
        await tool(app, "charge", Provider())("7")


def contents(ledger):
    tables = ledger.sql("SELECT tablename FROM pg_tables WHERE schemaname = 'onceward'")
    return {name: ledger.sql(f"TABLE onceward.{name}") for (name,) in tables}


async def test_a_sound_ledger_has_no_fault_and_is_left_as_it_was(ledger):
    await charge_once()
    keys.rotate(ledger.key_file)  # a worker would make this version known to the ledger
    before = contents(ledger)

    report = await doctor(ledger.url)
    text = (await run("doctor")).stdout

    assert [f["check"] for f in report.findings if f["level"] != "ok"] == ["replication"]
    assert "None. If this server is lost" in report.one("replication", "warning")
    assert "newest version is 2" in report.one("keys", "ok")
    assert all(finding["text"] in text for finding in report.findings)
    assert text.endswith("0 faults, 1 warning.\n")
    assert contents(ledger) == before


async def test_it_checks_the_embedded_database_but_does_not_make_one():
    assert "There is no ledger" in (await run("doctor", exits=1)).stderr
    assert not _settings.home().exists()

    async with ow.App("shop", embedded=True):
        assert "onceward_runtime can rewrite neither" in (await run("doctor")).stdout


@pytest.mark.parametrize(
    ("grant", "power"),
    [
        ("GRANT UPDATE (payload) ON onceward.log TO {role}", "may change or delete records."),
        ("GRANT TRUNCATE ON onceward.log TO PUBLIC", "may change or delete records."),
        ("GRANT CREATE ON SCHEMA onceward TO {role}", "may create in the schema."),
        ("ALTER FUNCTION onceward.append OWNER TO {role}", "owns the schema or a part of it."),
        ("ALTER DATABASE {database} OWNER TO {role}", "owns the database."),
        ("GRANT onceward_owner TO {role}", "is a superuser as onceward_owner."),
        ("GRANT pg_write_all_data TO {role}", "may change or delete records as pg_write_all_data."),
    ],
)
async def test_a_runtime_role_that_can_rewrite_history_is_a_fault(ledger, grant, power):
    role = f"role_{uuid.uuid4().hex}"
    ledger.sql(f"CREATE ROLE {role} LOGIN NOINHERIT")
    schema.migrate(ledger.owner_url, role)
    ledger.sql(grant.format(role=role, database=ledger.database))

    found = (await doctor(ledger.url)).of("roles")

    (ours,) = (finding for finding in found if finding["text"].startswith(role))
    assert ours["level"] == "fault"
    assert ours["text"].endswith(power)


async def test_the_owner_may_ask_but_may_not_be_a_worker(ledger):
    assert "Keep this URL from workers" in (await doctor(ledger.owner_url)).one("roles", "warning")

    async with ow.App("shop", database_url=ledger.owner_url):
        assert "onceward_owner can rewrite" in (await doctor(ledger.url)).one("roles", "fault")


async def test_it_goes_on_past_a_missing_schema_and_says_what_it_could_not_see(
    cluster, empty_database
):
    report = await doctor(cluster.url(database=empty_database))

    assert "has no Onceward schema" in report.one("schema", "fault")
    for check in ("roles", "keys", "code", "brakes"):
        assert report.levels(check) == ["unseen"]
    assert report.levels("durability") == ["ok"]


async def test_a_role_without_grants_and_a_newer_schema_are_faults(ledger):
    ledger.sql(f"CREATE ROLE {ledger.database} LOGIN")
    stranger = await doctor(ledger.cluster.url(ledger.database, ledger.database))
    assert "--runtime-role" in stranger.one("schema", "fault")
    assert "permission denied" in stranger.one("keys", "unseen")

    ledger.sql("INSERT INTO onceward.migrations VALUES (999)")
    assert "Upgrade Onceward" in (await doctor(ledger.url)).one("schema", "fault")


async def test_a_key_that_is_open_to_others_missing_or_wrong_is_a_fault(ledger):
    await charge_once()

    ledger.key_file.chmod(0o644)
    assert "chmod" in (await doctor(ledger.url)).one("keys", "fault")
    ledger.key_file.unlink()
    assert str(ledger.key_file) in (await doctor(ledger.url)).one("keys", "fault")
    keys.create(ledger.key_file)
    report = await doctor(ledger.url)
    assert "the wrong key" in report.one("keys", "fault")
    assert report.levels("brakes") == ["unseen"]


async def test_a_key_in_a_vault_is_tried(site, ledger, monkeypatch):
    assert "can seal and verify" in (await doctor(ledger.url)).one("keys", "ok")
    assert contents(ledger)["keys"] == []
    await charge_once()

    ledger.sql("UPDATE onceward.keys SET fingerprint = repeat('0', 64)")
    assert "The wrong key is set" in (await doctor(ledger.url)).one("keys", "fault")
    monkeypatch.delenv("ONCEWARD_VAULT_KEY")
    assert "sealed by a vault" in (await doctor(ledger.url)).one("keys", "fault")


async def test_an_unlogged_or_unvacuumed_table_is_found_and_its_fix_works(ledger):
    ledger.sql("ALTER TABLE onceward.log SET UNLOGGED")
    ledger.sql("ALTER TABLE onceward.streams SET (autovacuum_enabled = off)")

    report = await doctor(ledger.url)

    assert "onceward.log is unlogged" in report.one("durability", "fault")
    assert "off for onceward.streams" in report.one("vacuum", "warning")
    for check in ("durability", "vacuum"):
        follow_fix(ledger, report.of(check)[0])
        assert (await doctor(ledger.url)).levels(check) == ["ok"]


async def test_a_pooler_is_seen_and_statement_mode_is_a_fault(ledger):
    assert "None is seen" in (await doctor(ledger.url)).one("pooler", "ok")
    with pgbouncer(ledger.cluster) as pooler:
        report = await doctor(pooler.url("onceward_runtime", ledger.database))
        assert report.ok
        assert "There is one" in report.one("pooler", "ok")
    with pgbouncer(ledger.cluster, mode="statement") as pooler:
        report = await doctor(pooler.url("onceward_runtime", ledger.database))
        assert "pool_mode=transaction" in report.one("pooler", "fault")
        assert report.levels("schema") == ["ok"]


async def test_work_that_no_worker_has_the_code_for_is_a_fault(ledger):
    async def faults():
        return [f["text"] for f in (await doctor(ledger.url)).of("code") if f["level"] == "fault"]

    async def become(expected):
        async def match():
            return await faults() == expected

        await until(match)

    async with ow.App("shop") as old:
        await held(tool(old, "mail", Provider("lose_reply"))("7"))

        @old.workflow(key="order")
        async def book(order: str):
            await asyncio.Event().wait()

        await book.start("7")
        await become([])
    mail = "Work waits for the tool mail of shop (1 held, 0 due), and "
    booking = "Work waits for the workflow book of shop (0 held, 1 due), and "
    assert await faults() == [work + "no worker of shop is running." for work in (mail, booking)]

    async with ow.App("shop") as new, ow.App("another") as another:
        tool(another, "mail", Provider())
        await become([work + "no worker has its code." for work in (mail, booking)])
        tool(new, "mail", Provider())
        await become([booking + "no worker has its code."])


async def test_a_quarantine_is_a_fault_until_it_is_released_and_so_is_its_forgery(ledger):
    await run("quarantine", "begin", "--reason", "a drill")
    assert "in quarantine: a drill." in (await doctor(ledger.url)).one("brakes", "fault")

    await run("quarantine", "release")
    assert (await doctor(ledger.url)).levels("brakes") == ["ok"]

    spoil(ledger, "brakes", 1)
    assert "record 1 of brakes" in (await doctor(ledger.url)).one("brakes", "fault")


async def test_a_copy_is_found_before_any_worker_has_seen_it(ledger):
    await charge_once()
    copy = f"{ledger.database}_copy"
    ledger.sql(f"CREATE DATABASE {copy} TEMPLATE {ledger.database}")

    report = await doctor(ledger.cluster.url("onceward_runtime", copy))

    assert "restored or copied" in report.one("brakes", "fault")


async def test_a_paused_tool_is_named(app, ledger):
    mail = tool(app, "mail", Provider("lose_reply", "lose_reply"), pause_after=2)
    for order in ("7", "8"):
        await held(mail(order))

    async def paused():
        return (await doctor(ledger.url)).levels("brakes") == ["fault"]

    await until(paused)
    assert "`onceward resume mail --app shop`" in (await doctor(ledger.url)).one("brakes", "fault")
    await run("resume", "mail", "--app", "shop")
    assert not await paused()


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://shop:hunter2@/shop?host=/nonexistent",
        "postgresql://shop:my@hunter2@/shop?host=/nonexistent",
        "postgresql://shop:hunter2/x@/shop?host=/nonexistent",
        "postgresql://shop:hunter2%zz@/shop?host=/nonexistent",
        "host=/nonexistent password=my hunter2",
    ],
)
async def test_a_url_that_does_not_work_is_a_fault_that_shows_no_password(url):
    report = await doctor(url)

    assert "hunter2" not in report.one("connection", "fault")


async def test_the_queries_of_other_sessions_are_not_shown(ledger):
    with psycopg.connect(ledger.owner_url) as session:
        session.execute("SELECT pg_current_xact_id(), 'hunter2'")
        report = await doctor(ledger.owner_url)
        assert f"session {session.info.backend_pid}" in report.one("vacuum", "ok")

    assert "hunter2" not in str(report.findings)


async def test_a_listing_that_keeps_failing_or_is_overdue_is_a_warning(ledger):
    async with ow.App("shop") as app:
        charge = tool(app, "charge", Provider())

        @charge.records(every=0.1)
        def records(since):
            raise ConnectionError("https://provider.example/?token=hush")

        await charge("7")
        await until(lambda: ledger.sql("SELECT 1 FROM onceward.listings WHERE failure > ''"))

    async def after(change):
        ledger.sql(f"UPDATE onceward.listings SET {change}")
        report = await doctor(ledger.url)
        assert "hush" not in repr(report.findings)
        return report

    report = await after("done_at = NULL, failure = 'hush'")
    assert "charge in shop fails, and none has succeeded" in report.one("listings", "warning")
    assert (await after("done_at = now() - interval '20 minutes'")).levels("listings") == ["ok"]
    report = await after("done_at = now() - interval '3 hours'")
    assert "fails, and the last that succeeded was 03:0" in report.one("listings", "warning")
    assert (await after("failure = NULL")).levels("listings") == ["ok"]
    report = await after("due_at = now() - interval '2 hours'")
    assert "is 02:0" in report.one("listings", "warning")
    follow_fix(ledger, report.of("listings")[0])
    assert (await doctor(ledger.url)).levels("listings") == ["ok"]
