"""Who makes the barrier's table, and that what it holds stays readable."""

import hashlib
import threading
from concurrent.futures import ThreadPoolExecutor
from importlib.resources import files

import pytest
from support import kit_server
from support.kit_callers import Bench, acts, calling, sql
from support.kit_callers import protocol as protocol
from support.kit_callers import url as url

import onceward as ow
from onceward import kit

RELEASED = {"0001_calls.sql": "433c0679d5e86135"}

# A row as the first release wrote it. Never change these.
CALLERS = {"http": "12ed8d14a55fdb4701ee8219f10fcf27", "mcp": "e3b0c44298fc1c149afbf4c8996fb924"}
FINGERPRINT = "e7b995efa755c5ff3b84d2188b58cb4a"
REPLIES = {
    "http": '{"status":200,"headers":[["content-length","8"]],"body":"eyJpZCI6N30="}',
    "mcp": '{"content":[{"type":"text","text":"7"}],"structuredContent":{"id":7},"isError":false}',
}
KEPT = '{"args":{"text":"hi"},"result":{"id":7,"text":"hi"}}'


def test_released_migrations_are_unchanged():
    for name, checksum in RELEASED.items():
        data = files("onceward.kit").joinpath("migrations", name).read_bytes()
        assert hashlib.sha256(data).hexdigest()[:16] == checksum


async def test_a_row_of_the_first_release_is_replayed_and_undone(protocol, url):
    kit.Barrier("sandbox", url).migrate()
    sql(url, "INSERT INTO notes VALUES (7, 'hi')")
    sql(
        url,
        "INSERT INTO onceward_kit.calls (barrier, protocol, caller, tool, key, outcome, "
        "fingerprint, reply, kept) VALUES ('sandbox', %s, %s, 'add_note', 'k', 'done', %s, %s, %s)",
        [protocol, CALLERS[protocol], FINGERPRINT, REPLIES[protocol], KEPT],
    )
    async with calling(kit_server.build(protocol, url)) as c:
        assert (await c.send("add_note", "k", text="hi"))[1]["json"] == {"id": 7}
        assert (await c.follow("add_note", "undo", "u", "k"))[0] == "confirmed"
    assert (acts(url), sql(url, "SELECT id FROM notes")) == (["remove_note"], [])


def test_starts_at_one_moment_make_it_once(url, empty_database):
    sql(url, f"ALTER DATABASE {empty_database} SET default_transaction_isolation = serializable")
    together = threading.Barrier(8)

    def start(_):
        together.wait()
        kit.Barrier("shop", url).migrate()

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(start, range(8)))
    assert sql(url, "SELECT version FROM onceward_kit.migrations") == [(1,)]

    sql(url, "INSERT INTO onceward_kit.migrations VALUES (2)")
    with pytest.raises(ow.Misconfigured, match="Upgrade Onceward"):
        kit.Barrier("shop", url).migrate()


async def test_a_role_that_cannot_make_it_is_granted_it(url, cluster, empty_database):
    role = f"service_of_{empty_database}"
    sql(url, f"CREATE ROLE {role} LOGIN; GRANT ALL ON acts, acts_id_seq TO {role}")
    sql(url, f"ALTER ROLE {role} SET synchronous_commit = off")
    bench = Bench("http", cluster.url(role, empty_database))

    @bench.write
    def durability(tx) -> str:
        tx.execute(kit_server.ACT, ["durability", ""])
        return tx.execute("SHOW synchronous_commit").fetchone()[0]

    with pytest.raises(ow.Misconfigured, match="grant_to"):
        await bench.barrier.sweep()
    with pytest.raises(ow.Misconfigured, match="does not exist"):
        kit.Barrier("bench", url).migrate(grant_to="nobody")
    kit.Barrier("bench", url).migrate(grant_to=role)
    async with calling(bench.served) as c:
        assert (await c.send("durability", "k"))[1]["json"] == "on"
        await bench.barrier.sweep()
    assert acts(url) == ["durability"]
