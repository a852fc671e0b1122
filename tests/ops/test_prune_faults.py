# ruff: noqa: F811
"""A prune that is killed, runs out of disk or races with workers; its archive; and checkpoints."""

import asyncio
import codecs
import itertools
import json
import resource
import signal
import subprocess
import sys

import psycopg
import pytest
from support import pruning
from support.checkpoints import cut, either_key, losses  # noqa: F401
from support.commands import spoil
from support.pruned_shop import Shop, key_of
from support.pruning import command, prune, report  # noqa: F401
from support.shop import Provider, tool
from support.stored import stream_of
from support.vault import moving, site, vault  # noqa: F401
from support.waiting import reaches, until

import onceward as ow
from onceward._cli.ledger import operator
from onceward._ledger.postgres import Postgres
from onceward._ops.prune import owner, run
from onceward._ops.prune.run import _Prune
from onceward._ops.prune.session import PruneSession


async def process(prune, place, calls, *more, **options):
    arguments = [pruning.__file__, place, str(calls), *prune.arguments, "--older-than", "0s", *more]
    return await asyncio.to_thread(
        subprocess.run, [sys.executable, "-P", *arguments], capture_output=True, **options
    )


def meanwhile(monkeypatch, holder, name, work, when=lambda *_: True):
    """Has `work` happen on the test's loop, once, just before the prune calls that method."""
    real, loop, pending = getattr(holder, name), asyncio.get_running_loop(), [work]

    def interrupted(self, *arguments):
        if pending and when(*arguments):
            asyncio.run_coroutine_threadsafe(pending.pop()(), loop).result(30)
        return real(self, *arguments)

    monkeypatch.setattr(holder, name, interrupted)


async def test_a_prune_that_is_killed_anywhere_loses_nothing(app, prune):
    shop = Shop(app)
    booked = await shop.book("7")
    await shop.regret("8")
    before, sent = prune.log(), shop.sent

    for place, calls in (
        ("onceward._ops.prune.archive:Draft.add", 5),
        ("os.link", 1),
        ("onceward._ops.prune.session:PruneSession.append", 1),
        ("onceward._ops.prune.owner:Owner.delete_behind", 1),
        ("onceward._ops.prune.owner:Owner.delete_behind", 2),
    ):
        earlier = set(prune.folder.glob("*.jsonl"))
        killed = await process(prune, place, calls)
        assert killed.returncode == -signal.SIGKILL
        for file in set(prune.folder.glob("*.jsonl")) - earlier:
            assert f"{file}. Keep it" in killed.stderr.decode()
        assert (prune.log() | prune.archived()).items() >= before.items()
        assert (await report("verify"))["ok"]
        assert await shop.book("7") == booked
        await shop.regret("8")

    await prune()
    assert len(prune.log()) == len(prune.pruned()) == 7
    assert prune.archived().items() > before.items()
    for file in prune.folder.iterdir():
        assert (await report("verify", "--archive", file))["ok"]
    assert await shop.charge("7", 900) == booked
    assert shop.sent == sent


async def test_a_full_disk_deletes_nothing(app, prune):
    await Shop(app).book("7")
    before = prune.log()

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000))

    env = prune.ledger.env | {"PYTHONDONTWRITEBYTECODE": "1"}
    done = await process(prune, "os.link", 1, preexec_fn=limit, env=env)

    assert done.returncode == 1 and done.stderr.startswith(b"Error: Cannot write the archive")
    assert (prune.log(), list(prune.folder.iterdir())) == (before, [])


async def test_an_archive_that_does_not_verify_deletes_nothing(app, prune, ledger, monkeypatch):
    await Shop(app).book("7")
    before = prune.log()

    async def rot():
        spoil(ledger, stream_of("book:7"), 1)

    meanwhile(monkeypatch, owner.Owner, "envelopes", rot, lambda heads: len(heads) == 1)

    assert "Nothing was deleted" in await prune.refusal()
    assert (prune.log(), list(prune.folder.iterdir())) == (before, [])


async def test_an_archive_replaces_no_file(app, prune, monkeypatch):
    await Shop(app).book("7")
    monkeypatch.setattr("onceward._ops.prune.run._archive_name", lambda now: "taken")
    (prune.folder / "taken.jsonl").write_text("earlier")

    assert "File exists" in await prune.refusal()
    assert [file.read_text() for file in prune.folder.iterdir()] == ["earlier"]
    assert not prune.pruned()


@pytest.mark.usefixtures("either_key")
async def test_an_archive_verifies_until_a_line_is_changed(prune, tmp_path):
    async with ow.App("shop") as app:
        shop = Shop(app)
        booked, records = await shop.book("7"), len(prune.log())
        archive = prune.folder / (await prune())["archive"]
        assert await shop.book("7") == booked and shop.charges.acts == ["7"]
    lines, copy = archive.read_bytes().splitlines(keepends=True), tmp_path / "copy"

    copy.write_bytes(codecs.BOM_UTF8 + b"".join(lines).replace(b"\n", b"\r\n"))
    assert (await report("verify", "--archive", copy))["records"] == records

    one, other = (json.loads(line)["payload"].encode() for line in lines[1:3])
    altered = [line.replace(one, other) for line in lines]
    for damaged, words in (
        (altered, "its seal does not match"),
        (lines[:1] + lines[2:], "record 1 of effect:"),
        (lines[:1] + lines[3:], "not those that were sealed"),  # a whole stream
        (lines[:-2] + lines[-1:], "not those that were sealed"),
        (lines[:-1], "cut short"),
        ([*lines[:-1], lines[-1][:50]], "cut short"),
        (lines + lines[1:2], "comes after its seal"),
        ([b"\xff\x00"], "is no archive"),
    ):
        copy.write_bytes(b"".join(damaged))
        assert words in await command("verify", "--archive", copy, exits=1)


async def test_a_remainder_that_is_changed_or_gone_holds_its_key(app, prune, ledger):
    shop = Shop(app)
    for order in "78":
        await shop.mail(order)
    await prune()
    changed, gone = map(key_of, shop.mails.requests)
    spoil(ledger, changed, 3)
    ledger.sql("DELETE FROM onceward.log WHERE destination = %s", [gone])

    for order in "78":
        with pytest.raises(ow.Held):
            await shop.mail(order)
    assert shop.mails.acts == ["7", "8"]
    assert (await report("verify", exits=1))["fault_count"] == 2
    assert (await prune("--forget-after", "0s", exits=1))["left"] == {"bad_seal": 2}


async def test_a_checkpoint_tells_a_prune_from_a_loss(prune, ledger, tmp_path):
    file = tmp_path / "checkpoint"
    async with ow.App("shop") as app:
        shop = Shop(app)
        for order in ("sound", "lost", "rewritten"):
            await shop.mail(order)
        async with app.begin("grows") as block:
            block.suspend()
        await command("checkpoint", file)
        async with app.begin("grows"):
            pass
    _, lost, rewritten = map(key_of, shop.mails.requests)
    cut(ledger, lost, 0)
    cut(ledger, rewritten, 0)
    async with ow.App("shop") as app:
        await Shop(app).mail("rewritten")

    await prune()
    assert (await losses(file)).keys() == {lost, rewritten}
    await command("checkpoint", later := tmp_path / "later")
    assert sum((await prune.forgetting())["forgotten"].values()) == 3
    assert (await losses(file)).keys() == {lost, rewritten}
    async with ow.App("shop") as app:
        await Shop(app).mail("sound")
    await command("checkpoint", later)  # which it replaces only if nothing of it is lost


@pytest.mark.parametrize("moment", [(_Prune, "_replace"), (PruneSession, "append")])
async def test_a_worker_that_comes_first_keeps_its_streams(app, prune, monkeypatch, moment):
    shop = Shop(app)
    await shop.book("7")
    await shop.regret("8")

    async def come_back():
        await shop.book.retry("8")
        async with app.begin("sharer") as block:
            await shop.charge("7", 900)
            block.suspend()

    meanwhile(monkeypatch, *moment, come_back)
    done = await prune()

    assert done["pruned"] == {"workflows": 1, "keys": 2, "messages": 0}
    assert done["left"] == {"recent": 4}
    await app.abort("sharer", by="ada")
    await reaches(app, "sharer", "aborted")
    await shop.book("8")
    assert (shop.charges.acts, len(shop.refunds.acts)) == (["7", "8", "8"], 1)
    assert (await report("verify"))["ok"]


async def test_a_key_that_is_joined_as_it_is_forgotten_stays(app, prune, monkeypatch):
    shop = Shop(app)
    await shop.book("7")

    meanwhile(monkeypatch, owner.Owner, "forget", lambda: shop.charge("7", 900), bool)
    done = await prune.forgetting()

    assert done["forgotten"] == {"workflows": 0, "keys": 2, "messages": 0}
    await shop.charge("7", 900)
    await shop.book("7")
    assert (shop.charges.acts, shop.mails.acts) == (["7"], ["7"])
    assert (await report("show", "book:7"))["state"] == "committed"
    assert (await report("verify"))["ok"]


async def test_a_call_whose_write_is_repeated_after_a_prune_is_no_new_call(app, prune, monkeypatch):
    """Its worker never heard that its intent was committed, and stood still while all this ran."""
    provider, real, loop = Provider(), Postgres._submit, asyncio.get_running_loop()

    def declared(app):
        note = tool(app, "note", provider, key=None, timeout=1, settles_in=0.1)
        note.lookup(lambda: {"receipt": 0})
        return note

    async def pruned():
        return (await prune())["pruned"]["keys"]

    async def others_finish_it():
        prune.ledger.sql("UPDATE onceward.leases SET ended = true")
        async with ow.App("shop") as other:
            declared(other)
            await other.holds()
            await until(pruned)

    async def twice(self, sealed):
        monkeypatch.setattr(Postgres, "_submit", real)
        await real(self, sealed)
        await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(others_finish_it(), loop))
        return await real(self, sealed)

    monkeypatch.setattr(Postgres, "_submit", twice)

    assert (await declared(app)("7"), provider.requests) == ({"receipt": 0}, [])


async def test_it_waits_for_a_transaction_that_has_appended(app, prune, ledger, monkeypatch):
    shop = Shop(app)
    await shop.book("7")
    monkeypatch.setattr(owner, "PATIENCE", 0.1)

    async with await psycopg.AsyncConnection.connect(ledger.url) as tx:
        await shop.book.start("8", tx=tx)
        assert "stays open" in await prune.refusal()
        assert not prune.pruned()

    await reaches(app, "book:8", "committed")
    assert (await prune())["pruned"]["workflows"] == 2


async def test_prunes_and_workers_at_once_repeat_nothing(app, prune):
    provider, refunds, orders = Provider(), Provider(), itertools.count()
    done = asyncio.Event()

    async def work(app):
        charge = tool(app, "charge", provider, undo=refunds)

        @app.workflow(key="n")
        async def book(n: int) -> dict:
            return await charge(str(n // 3))

        while not done.is_set():
            newest = next(orders)
            for n in (newest, newest // 2, newest // 5):
                assert await book(n) == await charge(str(n // 3))

    async def keep_pruning():
        await until(lambda: len(provider.acts) > 2)
        return [await asyncio.to_thread(once) for _ in range(3)]

    def once():
        with operator(prune.ledger.owner_url) as host:
            return run.prune(host, prune.folder, 0).pruned["keys"]

    async with ow.App("shop") as other:
        workers = asyncio.gather(work(app), work(other))
        counts = await asyncio.gather(keep_pruning(), keep_pruning())
        done.set()
        await workers

    assert sum(map(sum, counts)) > 2
    assert len(provider.requests) == len(set(provider.acts)) and not refunds.acts
    assert (await report("verify"))["ok"]
    known = prune.log() | prune.archived()
    assert all(place == 1 or (stream, place - 1) in known for stream, place in known)
