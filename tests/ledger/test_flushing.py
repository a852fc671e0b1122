"""Where a commit is durable although fsync is off, and where it is not although fsync is on.

Neither Neon nor macOS is at hand. A real PostgreSQL plays each, as far as a client can tell.
"""

import errno
import fcntl
import os
import subprocess
import sys

import psycopg
import pytest
from support.doctor import doctor
from support.ledgers import ROLE, Ledger
from support.paths import ROOT
from support.programs import need
from support.shop import Provider, tool
from support.waiting import until

import onceward as ow
from onceward._files import durable
from onceward._ledger import keys, schema
from onceward._ledger.embedded import Cluster, binaries
from onceward._ledger.sql import SQL

NOTHING = {"batch": '{"parts": [], "envelopes": [], "rows": [], "wakes": []}'}
NEON = {"neon.safekeepers": "safekeeper-0:5454", "synchronous_standby_names": "walproposer"}


async def configure(ledger, settings):
    for name, value in settings.items():
        ledger.sql(f"ALTER SYSTEM SET {name} = '{value}'")
    loaded = ledger.sql("SELECT pg_conf_load_time()")
    ledger.sql("SELECT pg_reload_conf()")
    await until(lambda: ledger.sql("SELECT pg_conf_load_time()") != loaded)


async def is_refused_everywhere(ledger, words):
    with pytest.raises(ow.Misconfigured, match=words):
        async with ow.App("shop", database_url=ledger.url):
            pass
    with pytest.raises(ow.Misconfigured, match=words):
        schema.migrate(ledger.owner_url)
    with pytest.raises(psycopg.errors.ObjectNotInPrerequisiteState, match=words):
        ledger.sql(SQL["append"], NOTHING)
    assert words in (await doctor(ledger.url)).one("durability", "fault")


@pytest.fixture
async def neon(tmp_path, monkeypatch):
    """It runs with fsync off, and its commits wait for a receiver of its WAL, as Neon's do."""
    if sys.platform != "linux" or not (bindir := next(binaries.bundled(), None)):
        pytest.skip("needs Linux, and the server's headers from the extra `embedded`")
    module, headers = tmp_path / "neon.so", bindir.parent / "include/postgresql/server"
    source = ROOT / "tests/support/safekeepers.c"
    subprocess.run(
        [need("cc"), "-shared", "-fPIC", "-I", headers, "-o", module, source], check=True
    )
    cluster = Cluster(
        tmp_path / "cluster",
        {"fsync": "off", "full_page_writes": "off", "shared_preload_libraries": str(module)},
    )
    cluster.bindir = bindir
    (tmp_path / "wal").mkdir()
    with cluster:
        ledger = Ledger(cluster, "postgres", tmp_path / "keys.json")
        keys.create(ledger.key_file)
        monkeypatch.setenv("ONCEWARD_KEY_FILE", str(ledger.key_file))
        await configure(ledger, NEON)
        receive = [bindir / "pg_receivewal", "--synchronous", "-D", tmp_path / "wal"]
        url = f"{cluster.url()}&application_name=walproposer"
        with subprocess.Popen([*receive, "-d", url]) as receiver:
            try:
                yield ledger
            finally:
                receiver.kill()


async def test_neon_is_durable_for_as_long_as_commits_wait_for_its_safekeepers(neon):
    bank = Provider()
    schema.migrate(neon.owner_url, ROLE, create_role=True)
    async with ow.App("shop", database_url=neon.url) as app:
        await tool(app, "charge", bank)("7")
    report = await doctor(neon.url)

    assert bank.acts == ["7"]
    assert report.ok and report.levels("durability") == report.levels("replication") == ["ok"]
    assert "Neon" in report.one("durability", "ok")
    with psycopg.connect(neon.url) as connection:
        connection.execute("SET synchronous_commit = remote_write")
        connection.execute(SQL["append"], NOTHING)
        assert connection.execute("SHOW synchronous_commit").fetchone() == ("on",)

    for missing in NEON:
        await configure(neon, NEON | {missing: ""})
        await is_refused_everywhere(neon, "fsync=off")


async def test_a_setting_that_is_only_named_like_neons_does_not_pass(tmp_path):
    with Cluster(tmp_path / "cluster") as cluster:
        schema.migrate(cluster.url(), ROLE, create_role=True)
    with Cluster(tmp_path / "cluster", {"fsync": "off", **NEON}) as cluster:
        ledger = Ledger(cluster, "postgres", tmp_path / "keys.json")
        assert ledger.sql("SHOW neon.safekeepers") == [(NEON["neon.safekeepers"],)]
        await is_refused_everywhere(ledger, "fsync=off")


async def test_a_server_on_macos_is_refused_until_it_really_flushes(ledger):
    ledger.sql(f"""
        CREATE FUNCTION public.version() RETURNS text
        RETURN 'PostgreSQL 16.4 (Homebrew) on aarch64-apple-darwin23.4.0, 64-bit';
        CREATE TABLE public.mac AS SELECT 'open_datasync' AS method;
        GRANT SELECT ON public.mac TO PUBLIC;
        CREATE FUNCTION public.current_setting(name text) RETURNS text
        RETURN CASE name WHEN 'wal_sync_method' THEN (SELECT method FROM public.mac)
                         ELSE pg_catalog.current_setting(name) END;
        ALTER DATABASE {ledger.database} SET search_path = public, pg_catalog;
    """)
    await is_refused_everywhere(ledger, "fsync_writethrough")

    ledger.sql("UPDATE public.mac SET method = 'fsync_writethrough'")
    async with ow.App("shop") as app:
        assert await tool(app, "charge", Provider())("7") == {"receipt": 1}


def test_on_macos_the_embedded_server_is_told_to_write_through(tmp_path, monkeypatch):
    if sys.platform != "linux":
        pytest.skip("only Linux refuses that method, and so shows that it was asked for")
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "darwin")
        cluster = Cluster(tmp_path / "cluster")

    with pytest.raises(ow.Misconfigured, match='"wal_sync_method": "fsync_writethrough"'):
        cluster.start()


@pytest.mark.parametrize(
    "failure, calls",
    [(None, ["full"] * 2), (errno.ENOTSUP, ["full", "plain"] * 2), (errno.EIO, ["full"])],
    ids=["a disk", "a share", "a failing disk"],
)
def test_on_macos_a_file_and_its_folder_are_flushed_fully(tmp_path, monkeypatch, failure, calls):
    made, path = [], tmp_path / "file"

    def control(descriptor, command):
        made.append("full" if command == fcntl.F_FULLFSYNC else command)
        if failure:
            raise OSError(failure, os.strerror(failure))

    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", control)
    monkeypatch.setattr(os, "fsync", lambda _: made.append("plain"))
    try:
        with durable.writing(path) as file:
            file.write(b"whole")
    except OSError as error:
        assert error.errno == errno.EIO

    assert made == calls
    assert path.exists() == (failure != errno.EIO)
