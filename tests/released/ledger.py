"""Writes a small ledger with work of every main kind, and backs it up while that work runs.

The database's clock is set back to 2020, so that its leases, deadlines and windows are years past
on the day that it is written.
"""

import json
import os
import re
import shutil
import subprocess
import tempfile
from importlib.resources import files
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import psycopg
import pytest
from psycopg.conninfo import make_conninfo
from support.pruning import command, report
from support.shop import held
from support.site import serving
from support.waiting import reaches, until

import onceward as ow
from onceward._ledger.embedded import Cluster
from onceward.client import Client

from .shop import DAY, LONG, Shop, World

TABLE = "CREATE TABLE public.invoices (number serial, key text, cents integer)"
# Comments name the programs' builds. The other lines are not SQL, or not to PostgreSQL 15.
NOISE = re.compile(r"^(--.*|\\(un)?restrict .*|SET transaction_timeout.*|)\n", re.MULTILINE)


async def write(folder):
    with tempfile.TemporaryDirectory() as name, Cluster(Path(name, "cluster")) as cluster:
        (draft := Path(name, "draft")).mkdir()
        url = make_conninfo(cluster.url(), options="-c search_path=trial,pg_catalog")
        with psycopg.connect(url, autocommit=True) as owner:
            owner.execute(files("onceward.testing").joinpath("clock.sql").read_bytes())
            owner.execute("UPDATE trial.clock SET skipped = '2020-01-01Z' - pg_catalog.now()")
            owner.execute(TABLE)
        settings = {k: v for k, v in os.environ.items() if not k.startswith("ONCEWARD_")}
        settings |= {"ONCEWARD_HOME": str(draft), "ONCEWARD_DATABASE_URL": url}
        with patch.dict(os.environ, settings, clear=True):
            await _fill(cluster, url, draft)
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        for file in draft.iterdir():
            shutil.copyfile(file, folder / file.name)


async def _fill(cluster, url, draft):
    await command("keys", "new")
    await command("migrate", "--database-url", cluster.url())  # binds no default to that clock
    password = (await report("operators", "add", "operator"))["password"]
    rights = ["--send-to", "billing", "--read", "jobs", "--by", "operator"]
    await command("producers", "add", "partner", *rights, "--output", draft / "partner.json")

    world = World()
    shop = Shop(world, url)
    async with shop.app:
        messages = await _pruned_work(shop, draft)
        await command("keys", "rotate")
        messages |= await _finished_work(shop, draft)
        await command("checkpoint", draft / "checkpoint.jsonl")
        messages |= await _held_work(shop, world)
        await _open_work(shop, world)

        dump = [cluster.bindir / "pg_dump", "--no-owner", "--no-privileges", "--inserts"]
        text = subprocess.check_output([*dump, "--exclude-schema=trial", cluster.url()], text=True)
        (draft / "ledger.sql").write_text(NOISE.sub("", text), "utf-8")
        outside = {"password": password, "messages": messages, "books": world.books}
        (draft / "world.json").write_text(json.dumps(outside, indent=1) + "\n")
        world.stalled.clear()
        world.faults.clear()


async def _send(shop, key, *states, destination="billing", **options):
    id = await shop.app.send(destination, {"cents": 900}, key=key, **options)
    await reaches(shop.app, id, *states)
    return {key: id}


async def _pruned_work(shop, draft):
    await shop.mail(LONG)
    await shop.charge("pruned", 900)
    with pytest.raises(ow.Aborted):
        await shop.oversell("pruned abort")
    await shop.book("pruned booking")
    messages = await _send(shop, "pruned", "done")
    with patch("onceward._cli.prune.YOUNGEST", 0):
        pruned = await report("prune", draft, "--older-than", "0s")
    Path(pruned["archive"]).rename(draft / "archive.jsonl")
    return messages


async def _finished_work(shop, draft):
    await shop.mail("alone")
    await shop.trip("done \N{PINEAPPLE}")
    for order, mails in {"undone": False, "residue": True}.items():
        with pytest.raises(ow.Aborted):
            await shop.oversell(order, mails)
    with serving(SimpleNamespace(env=os.environ)) as server:
        async with Client(server.url, draft / "partner.json") as client:
            receipt = await client.send("billing", {"cents": 900}, key="remote")
    await reaches(shop.app, receipt.id, "done")
    return {"remote": receipt.id} | await _send(shop, "done", "done")


async def _held_work(shop, world):
    world.faults |= {"mail unknown": "lose_reply", "mail lost": "lose_request"}
    world.faults |= {"top up unknown": "lose_reply", "first": "fail"}
    for call in (shop.book("unknown"), shop.mail("lost"), shop.top_up("unknown")):
        assert (await held(call)).kind == "unknown"
    assert (await held(shop.reward("approval"))).kind == "approval"
    return {
        **await _send(shop, "first", "held", ordered=True),
        **await _send(shop, "second", "waiting", ordered=True),
        **await _send(shop, "job", "waiting", destination="jobs"),
    }


async def _open_work(shop, world):
    async with shop.app.begin("chat", deadline=99 * 365 * DAY) as block:
        await shop.charge("chat", 900)
        await shop.publish("home", "first")
        await shop.mail.on_commit("chat")
        block.suspend()
    assert (await held(shop.edit("second"))).kind == "resource"

    async with shop.app.begin("left") as block:
        await shop.charge("left", 900)
        await shop.reserve("left")
        await shop.mail.on_commit("left")
        block.suspend()

    world.stalled |= {"book:running", "trip:nested", "oversell:running abort", "compare:offer"}
    world.faults["ship in flight"] = "hang"
    await shop.book.start("running")
    await shop.trip.start("nested")
    await shop.compare.start("offer")
    await shop.trip.start("in flight", ships=True)
    await shop.oversell.start("running abort")
    await until(lambda: world.stalled <= world.reached and "ship in flight" in world.acts)
