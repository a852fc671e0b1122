# ruff: noqa: F811
"""Checkpoints, and what `verify` and `export` make of the bus's streams."""

import asyncio
import codecs
import json
import tracemalloc

import pytest
from support.checkpoints import command, cut, losses
from support.checkpoints import either_key as either_key
from support.commands import Shop, refusal, report, run, spoil
from support.vault import moving, site, vault  # noqa: F401
from support.waiting import reaches

import onceward as ow
from onceward._app.host import Host
from onceward._bus.producers import Producers
from onceward._core.records.envelope import Envelope
from onceward._core.records.types import Head
from onceward._ledger import checkpoint
from onceward._runtime.admin import scan


async def send(*keys, handle=False):
    """Gives the messages' streams."""
    async with ow.App("shop") as app:
        if handle:
            app.inbox("billing")(lambda message: None)
        ids = [await app.send("billing", None, key=key) for key in keys]
        for id in ids if handle else ():
            await reaches(app, id, "done")
    return ["message:" + id.removeprefix("msg-") for id in ids]


@pytest.fixture
def file(tmp_path):
    (tmp_path / "kept apart").mkdir()
    return tmp_path / "kept apart" / "ledger.checkpoint"


@pytest.mark.usefixtures("either_key")
async def test_growth_passes_and_a_removed_cut_or_regrown_stream_does_not(ledger, file):
    removed, short, regrown, _ = await send(*"1234", handle=True)
    await send("5")
    await command("checkpoint", file)
    await send("5", "6", handle=True)
    assert "5 streams: nothing of them is lost" in await command("verify", "--checkpoint", file)

    cut(ledger, regrown, 1)
    await command("verify", "--reindex")
    await send("3", handle=True)
    cut(ledger, removed, 0)
    cut(ledger, short, 1)

    await command("verify")  # the ledger alone shows none of this
    assert await losses(file) == {
        removed: f"{removed} is gone, and at the checkpoint it reached record 2",
        short: f"{short} ends at record 1, and at the checkpoint it reached 2",
        regrown: f"record 2 of {regrown} is not the one that the checkpoint saw",
    }
    before = file.read_bytes()
    assert "was kept, since it shows a loss" in await command("checkpoint", file, exits=1)
    assert [path.read_bytes() for path in file.parent.iterdir()] == [before]


@pytest.mark.slow
async def test_a_restored_backup_is_found(ledger, file):
    (first,) = await send("1")
    backup = f"{ledger.database}_backup"
    ledger.sql(f"CREATE DATABASE {backup} TEMPLATE {ledger.database}")
    _, second = await send("1", "2", handle=True)
    assert (await report("checkpoint", str(file)))["records"] == 4
    restored = "--database-url", ledger.cluster.url(database=backup)

    told = (await run("verify", "--checkpoint", str(file), *restored, exits=1)).stdout

    assert f"{first} ends at record 1" in told and f"{second} is gone" in told
    assert "0 faults in the log" in told and "2 of them lost records" in told
    assert "Cannot read the checkpoint" in await refusal("verify", "--checkpoint", f"{file}x")


@pytest.mark.usefixtures("either_key")
async def test_a_changed_or_cut_file_is_refused_and_one_that_was_only_saved_again_is_not(file):
    await send("1", "2")
    await command("checkpoint", file)
    good = file.read_bytes()
    heading, one, two, seal = good.splitlines(keepends=True)
    later = json.dumps(json.loads(seal) | {"issued_at": 4 * 10**15}).encode()
    bad = {
        b"": "is empty",
        b"\xff\xfe" + good: "is no checkpoint",
        b"[" * 100_000: "is no checkpoint",
        good.replace(b'checkpoint":1', b'checkpoint":2'): "a format that this Onceward",
        heading + one + two: "cut short",
        good[:-20]: "cut short or changed: line 4",
        heading + one + seal: "not those that were sealed",
        heading + one + two.replace(b",1,", b",0,") + seal: "not those that were sealed",
        heading + one + b"[1]\n" + seal: "line 3 is neither",
        heading + one + two + seal.replace(b'"operator"', b'"\\ud800"'): "line 4 is neither",
        heading + one + two + later: "seal does not match",
        good + good: "line 5 comes after its seal",
    }

    for content, cause in bad.items():
        file.write_bytes(content)
        assert cause in await command("verify", "--checkpoint", file, exits=1)
    file.write_bytes(codecs.BOM_UTF8 + good.replace(b"\n", b"\r\n") + b"\r\n")
    await command("verify", "--checkpoint", file)


async def test_another_ledgers_checkpoint_is_refused_even_under_the_same_key(ledger, file):
    await command("checkpoint", file)
    ((old,),) = ledger.sql("SELECT id::text FROM onceward.ledger")
    ((new,),) = ledger.sql("UPDATE onceward.ledger SET id = DEFAULT RETURNING id::text")

    assert "of another ledger" in await command("verify", "--checkpoint", file, exits=1)
    file.write_text(file.read_text().replace(old, new))
    assert "seal does not match" in await command("verify", "--checkpoint", file, exits=1)


async def test_a_checkpoint_outlasts_a_rotation_and_the_move_to_a_vault(moving, file):
    await send("1")
    await command("checkpoint", file)
    await command("keys", "rotate")
    moving.switch_on()
    await send("1", handle=True)

    await command("verify", "--checkpoint", file)
    await command("checkpoint", file)
    assert json.loads(file.read_text().splitlines()[-1])["payload_digest"].startswith("t1:")


async def test_nothing_is_written_of_a_bad_ledger_or_over_another_file(ledger, file):
    (stream,) = await send("1")
    key = ledger.key_file.read_bytes()

    assert "left as it is" in await command("checkpoint", ledger.key_file, exits=1)
    assert "is not a file" in await command("checkpoint", file.parent, exits=1)
    assert "Cannot write" in await command("checkpoint", file / "deeper", exits=1)
    spoil(ledger, stream, 1)
    assert f"record 1 of {stream}" in await command("checkpoint", file, exits=1)

    assert ledger.key_file.read_bytes() == key and not any(file.parent.iterdir())


def test_the_file_is_written_and_read_in_bounded_memory(file):
    tracemalloc.start()
    try:
        with checkpoint.writing(file, "ledger") as draft:
            for n in range(5000):
                draft.add({f"workflow:shop:\n\u2028{n:0500}": Head(3, "v1:" + "0" * 64)})
            draft.seal(Envelope("", "", 1, "", 1, 1, "", "", 1, "", b"{}"))
        with checkpoint.reading(file) as found:
            heads = sum(map(len, found.pages(100)))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()

    assert (heads, found.record) == (5000, draft.record)
    assert peak < file.stat().st_size / 5


@pytest.mark.parametrize("length", [6, 7])
async def test_a_long_stream_is_verified_in_steps(ledger, file, monkeypatch, length):
    monkeypatch.setattr(scan, "STEP", 3)
    async with ow.App("shop") as app:
        for key in range(length):
            await app.send("billing", None, key=key, ordered=True)
    ((lane,),) = ledger.sql("SELECT stream FROM onceward.streams WHERE stream LIKE 'lane:%'")

    assert json.loads(await command("checkpoint", file, "--json"))["records"] == 2 * length
    ledger.sql("DELETE FROM onceward.log WHERE log_id = %s", [length])
    assert f"record {length} of {lane} is missing" in await command("verify", exits=1)
    spoil(ledger, lane, 3, 4)
    faults = json.loads(await command("verify", "--json", exits=1))["faults"]
    assert [int(fault["fault"].split()[1]) for fault in faults] == [3, 4, length]


async def admit(name):
    host = Host("operator", None, False, 10, code=None)
    try:
        await Producers(host).add(name, ["billing"], [], "ann")
    finally:
        await asyncio.wrap_future(host.stop())


async def test_the_index_of_the_bus_is_rebuilt_as_it_was(ledger, file):
    await admit("far away/agent.1")
    async with ow.App("shop") as app:

        @app.inbox("billing", tries=1)
        def bill(message):
            if message.key == "2":
                raise ValueError("no such account")

        ids = [await app.send("billing", None, key=key, ordered=True) for key in "1234"]
        await reaches(app, ids[1], "held")
        ids.append(await app.send("shipping", None, key="5"))
    index = "SELECT * FROM onceward.streams ORDER BY stream"
    columns = "stream, head, app, label, code, state, owner, place, due_at IS NULL, held_at IS NULL"
    before = ledger.sql(index.replace("*", columns))
    assert json.loads(await command("checkpoint", file, "--json"))["streams"] == len(before) == 7
    ledger.sql("DELETE FROM onceward.streams")

    assert json.loads(await command("verify", "--json", exits=1))["unindexed"] == 7
    await command("verify", "--reindex", "--checkpoint", file)

    assert ledger.sql(index.replace("*", columns)) == before
    async with ow.App("shop") as app:
        seen = []
        for destination in ("billing", "shipping"):
            app.inbox(destination)(lambda message: seen.append(message.key))
        await reaches(app, ids[4], "done")
        assert [(hold.effect_id, hold.kind) for hold in await app.holds()] == [(ids[1], "failing")]
        await app.resolve(ids[1], happened=False, by="ann")
        await reaches(app, await app.send("billing", None, key="6", ordered=True), "done")
    assert seen == ["5", "2", "3", "4", "6"]


async def test_bad_records_of_the_bus_are_named_and_leave_the_history_whole(ledger, tmp_path):
    await admit("agent")
    async with ow.App("shop") as app:
        shop = Shop(app)

        @app.workflow(key="order")
        async def ship(order: str) -> None:
            await shop.mail(order)
            await app.send("billing", None, key=order, ordered=True)

        await ship("7")
    history = await command("export")
    (tmp_path / "history.jsonl").write_text(history)
    assert "of 2 effects and 1 workflow: 0 findings" in await command(
        "check", tmp_path / "history.jsonl"
    )
    of_the_bus = "SELECT stream FROM onceward.streams WHERE app LIKE 'bus:%' ORDER BY 1"
    streams = [stream for (stream,) in ledger.sql(of_the_bus)]
    for stream in streams:
        spoil(ledger, stream, 1)

    faults = json.loads(await command("verify", "--json", exits=1))["faults"]

    assert [stream.partition(":")[0] for stream in streams] == ["lane", "message", "producer"]
    assert [f["fault"] for f in faults] == [
        f"record 1 of {stream}: its seal does not match" for stream in streams
    ]
    assert await command("export") == history
