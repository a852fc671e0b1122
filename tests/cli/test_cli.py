"""The commands, as real processes against real PostgreSQL."""

import asyncio
import json
import os
import pty
import re
import signal
import subprocess
import sys
from contextlib import suppress
from importlib.metadata import version

import psycopg
import pytest
import typer
from support.commands import HOSTILE, ONCEWARD, Shop, refusal, report, run, spoil
from support.shop import held
from support.stored import stream_of
from support.waiting import reaches, until

import onceward as ow
from onceward._cli import cli
from onceward._runtime.admin.scan import PAGE


async def test_the_help_has_each_command_in_one_group():
    listed = re.findall(r"^  ([a-z][a-z-]+)  ", (await run("--help")).stdout, re.M)
    assert sorted(listed) == sorted(typer.main.get_command(cli).commands)


def test_help_and_version_load_no_driver():
    command = [sys.executable, "-X", "importtime", "-m", "onceward"]
    helped = subprocess.run([*command, "--help"], capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in helped.stderr.splitlines()}
    assert "resolve" in helped.stdout
    assert "typer" in imported
    assert not imported & {"psycopg", "httpx", "pydantic"}
    assert subprocess.check_output([ONCEWARD, "--version"], text=True).split() == [
        "onceward",
        version("onceward"),
    ]


async def test_setting_up_ones_own_server(cluster, empty_database, tmp_path, monkeypatch):
    key_file, role = tmp_path / "keys.json", f"workers_of_{empty_database}"
    monkeypatch.setenv("ONCEWARD_KEY_FILE", str(key_file))
    monkeypatch.setenv("ONCEWARD_DATABASE_URL", cluster.url(role, empty_database))
    owner_url = cluster.url(database=empty_database)
    as_owner = ("--database-url", owner_url)

    assert "onceward migrate" in await refusal("list", *as_owner)
    assert "CREATE ROLE" in await refusal("migrate", "--runtime-role", role, *as_owner)
    with psycopg.connect(owner_url, autocommit=True) as connection:
        connection.execute(f"CREATE ROLE {role} LOGIN")
    migrated = await report("migrate", "--runtime-role", role, *as_owner)
    assert migrated["applied"] == list(range(1, migrated["version"] + 1))
    assert "already" in (await run("migrate", *as_owner)).stdout
    assert "onceward keys new" in await refusal("list")

    made = await run("keys", "new")
    assert f"version 1 to {key_file}" in made.stdout
    assert "already exists" in await refusal("keys", "new")
    async with ow.App("shop") as app:
        await Shop(app).book("7")
    rotated = await run("keys", "rotate", "--json")
    assert json.loads(rotated.stdout) == {"path": str(key_file), "version": 2}
    assert "Other hosts need the new file" in rotated.stderr
    for secret in json.loads(key_file.read_text())["keys"].values():
        assert secret not in made.stdout + made.stderr + rotated.stdout + rotated.stderr
    assert (await report("verify"))["streams"] == 3


async def test_with_no_url_it_uses_the_embedded_database_and_says_so():
    done = await run("list", "--json")
    assert json.loads(done.stdout) == []
    assert f"embedded database in {os.environ['ONCEWARD_HOME']}" in done.stderr


async def test_a_database_that_cannot_be_used_is_one_message(tmp_path):
    assert "unreachable" in await refusal("holds", "--database-url", f"host={tmp_path}")
    assert "hunter2" not in await refusal("migrate", "--database-url", "postgres:/u:hunter2@[")


async def test_list_and_show_tell_where_things_stand(app):
    shop = Shop(app)
    await shop.book("good")
    with pytest.raises(ow.Aborted):
        await shop.book("bad", regret=True)
    await shop.mail("alone")
    bare = shop.mails.requests[-1]

    assert [(row["id"], row["state"]) for row in await report("list")] == [
        (bare, "committed"),
        ("book:bad", "residue"),
        ("book:good", "committed"),
    ]
    assert [row["id"] for row in await report("list", "--state", "residue")] == ["book:bad"]
    assert await report("list", "--app", "another") == []
    newest = await run("list", "--limit", "1")
    assert bare in newest.stdout and "book:" not in newest.stdout and "--limit" in newest.stderr

    shown = await report("show", "book:bad")
    reserve, mail = shown["effects"]
    assert shown["cause"] == "ValueError: changed my mind"
    assert [item["effect_id"] for item in shown["residue"]] == [mail["id"]]
    assert (reserve["state"], reserve["args"]["order"]) == ("undone", "bad")
    assert [attempt["seen"] for attempt in reserve["undo"]["attempts"]] == ["confirmed"]
    assert reserve["contract"]["settles_in"] == {"value": 1, "basis": "assumed"}
    assert reserve["contract"]["dedupes_for"] == {"value": None, "basis": "unknown"}
    text = (await run("show", "book:bad")).stdout
    for words in ("changed my mind", "it has no undo", "assumed: settles_in=1s", "unreserve"):
        assert words in text
    assert (await report("show", bare))["result"] == {"receipt": 3}
    assert "no workflow or effect" in await refusal("show", "book:none")


async def test_a_decision_lets_the_workflow_go_on(app):
    shop = Shop(app, "lose_reply", "lose_request")
    sent, lost = [(await held(shop.book(order))).effect_id for order in ("sent", "lost")]
    assert [hold["effect_id"] for hold in await report("holds")] == [sent, lost]

    as_ann = {**os.environ, "LOGNAME": "ann"}
    decided = await report("resolve", sent, "--happened", "--result", '{"receipt": 9}', env=as_ann)
    await run("resolve", lost, "--not-happened", "--by", "bob")

    assert decided["by"] == "ann"
    assert (await reaches(app, "book:sent", "committed")).result == {"receipt": 9}
    await reaches(app, "book:lost", "committed")
    assert shop.mails.acts == ["sent", "lost"]
    assert (await report("show", lost))["effects"][0]["decided_by"] == "bob"
    assert "as ann decided" in await refusal("resolve", sent, "--not-happened")
    assert (await run("holds")).stdout == "Nothing is held.\n"


async def test_abort_takes_a_workflow_or_a_bare_call(app):
    shop = Shop(app, "lose_request", "lose_request")
    in_workflow = (await held(shop.book("7"))).effect_id
    bare = (await held(shop.mail("alone"))).effect_id
    async with ow.App("other") as other:
        await Shop(other).book("7")

    assert "other, shop. Choose one with --app" in await refusal("resolve", "book:7", "--abort")
    assert (await report("show", "book:7", "--app", "other"))["state"] == "committed"
    assert "Still held" in (await run("resolve", "book:7", "--abort", "--app", "shop")).stdout
    await run("resolve", bare, "--abort")
    for effect_id in (in_workflow, bare):
        await app.resolve(effect_id, happened=False, by="ann")

    await reaches(app, "book:7", "aborted")
    await reaches(app, bare, "aborted")
    assert (shop.mails.acts, len(shop.releases.acts)) == ([], 1)


@pytest.mark.slow
async def test_a_bad_decision_records_nothing(app):
    effect_id = (await held(Shop(app, "lose_reply").book("7"))).effect_id
    for result, why in {
        "{": "not valid JSON",
        "[NaN]": "JSON has no NaN",
        "1e999": "JSON has no inf",
        '{"a": {"b": 1, "b": 2}}': "'b' appears twice",
        '"\\ud800"': "cannot be stored",
        "[" * 70 + "]" * 70: "nested deeper",
        "[" * 100_000: "nested deeper",
        json.dumps("x" * (2 << 20)): "larger than the limit",
    }.items():
        assert why in await refusal("resolve", effect_id, "--happened", "--result=-", input=result)
    assert "only --abort" in await refusal("resolve", "book:7", "--happened")
    assert "name of who" in await refusal("resolve", effect_id, "--happened", "--by", " ")
    for flags in ([], ["--happened", "--abort"], ["--not-happened", "--result", "1"]):
        await run("resolve", effect_id, *flags, exits=2)
    assert [hold.effect_id for hold in await app.holds()] == [effect_id]


async def test_users_text_stays_text_and_ids_stay_whole(app):
    shop, long = Shop(app, RuntimeError(HOSTILE), "lose_reply"), "a long order " * 20 + "7"
    await held(shop.book(HOSTILE))
    effect_id = (await held(shop.book(long))).effect_id
    narrow = {**os.environ, "COLUMNS": "40"}

    listed, holds, shown, as_json = [
        (await run(*command, env=narrow)).stdout
        for command in (["list"], ["holds"], ["show", f"book:{HOSTILE}"], ["holds", "--json"])
    ]
    missing = await refusal("show", HOSTILE)

    for text in (listed, holds, shown, as_json, missing):
        assert "[bold red]x[/] :smile: \\" in text
        assert text.replace("\n", "").isprintable() and "\nforged" not in text
    assert f"book:{long} " in listed and f"book:{long}\n" in holds
    assert f"`onceward resolve {effect_id} --happened`" in holds
    assert json.loads(as_json)[0]["workflow_ids"] == [f"book:{HOSTILE}"]


async def test_verify_names_each_bad_record_and_show_still_works(ledger):
    async with ow.App("shop") as app:
        shop = Shop(app)
        for order in ("forged", "cut", "gone", "sound"):
            await shop.book(order)
    mail = shop.mails.requests[0]
    effect, forged = f"effect:{mail[:32]}", stream_of("book:forged")
    assert "0 faults" in (await run("verify")).stdout

    spoil(ledger, effect, 2)
    spoil(ledger, forged, 1, 3)
    delete = "DELETE FROM onceward.log WHERE destination = %s"
    ledger.sql(f"{delete} AND log_id = 2", [stream_of("book:cut")])
    ledger.sql(delete, [stream_of("book:gone")])

    expected = [
        f"record 2 of {effect}: its seal does not match",
        f"record 2 of {stream_of('book:cut')} is missing",
        f"record 1 of {forged}: its seal does not match",
        f"record 3 of {forged}: its seal does not match",
        f"record 1 of {stream_of('book:gone')} is missing",
    ]
    found = await report("verify", exits=1)
    assert sorted(item["fault"] for item in found["faults"]) == sorted(expected) and not found["ok"]
    rebuilt = (await run("verify", "--reindex", exits=1)).stdout
    assert all(fault in rebuilt for fault in expected)
    assert "Rebuilt the index for 8 streams" in rebuilt

    text = (await run("show", "book:forged", exits=1)).stdout
    assert "cannot be trusted" in text and expected[3] in text
    shown = await report("show", mail, exits=1)
    assert (shown["state"], shown["faults"], shown["result"]) == ("held", expected[:1], None)
    assert (await report("show", "book:sound"))["state"] == "committed"
    assert [hold["kind"] for hold in await report("holds")] == ["bad_seal"] * 4


async def test_work_goes_on_after_the_index_was_emptied(ledger):
    async with ow.App("shop") as app:
        shop = Shop(app, "lose_reply", "lose_reply")
        decided, waiting = [(await held(shop.book(order))).effect_id for order in ("a", "b")]
        await asyncio.gather(*(shop.mail(f"filler {number}") for number in range(PAGE)))
    await run("resolve", decided, "--happened", "--result", '{"receipt": 1}')
    before = await report("list", "--limit", "500")
    ((streams,),) = ledger.sql("SELECT count(*) FROM onceward.streams")
    ledger.sql("TRUNCATE onceward.streams")

    damaged = (await run("verify", exits=1)).stdout
    assert f"lacks {streams} streams" in damaged and "`onceward verify --reindex`" in damaged
    assert (await report("verify", "--reindex"))["reindexed"] == streams

    assert (await report("verify"))["unindexed"] == 0
    after = await report("list", "--limit", "500")
    assert {r["id"]: r["state"] for r in after} == {r["id"]: r["state"] for r in before}
    assert [hold["effect_id"] for hold in await report("holds")] == [waiting]
    app = ow.App("shop")
    shop = Shop(app)
    async with app:
        await reaches(app, "book:a", "committed")
    assert shop.mails.acts == []


async def test_verify_shows_progress_on_a_terminal(app):
    await Shop(app).book("7")
    ours, theirs = pty.openpty()
    terminal = {**os.environ, "TERM": "xterm"}
    command = [ONCEWARD, "verify", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=theirs, env=terminal) as process:
        os.close(theirs)
        seen = b""
        with open(ours, "rb", buffering=0) as screen, suppress(OSError):
            while chunk := screen.read(4096):
                seen += chunk
        assert json.load(process.stdout)["ok"]
    assert b"in 3 streams" in seen


SERVICE = """
import asyncio, pathlib
import onceward as ow
from neighbour import RECEIPT

app = ow.App("shop")

@app.tool(key="order")
async def charge(order: str) -> str:
    pathlib.Path("in flight").touch()
    while not pathlib.Path("answer").exists():
        await asyncio.sleep(0.01)
    return RECEIPT

@app.workflow(key="order")
async def book(order: str) -> str:
    return await charge(order)
"""


@pytest.fixture
def service(tmp_path):
    folder = tmp_path / "service"
    folder.mkdir()
    (folder / "shop.py").write_text(SERVICE)
    (folder / "neighbour.py").write_text("RECEIPT = 'paid'")
    return folder


@pytest.mark.parametrize(
    ("target", "folder", "number"),
    [("shop:app", ".", signal.SIGTERM), ("service/shop.py:app", "..", signal.SIGINT)],
)
async def test_a_worker_records_what_is_in_flight_before_it_stops(
    ledger, service, target, folder, number
):
    async with ow.App("shop") as starter:

        @starter.workflow(key="order")
        async def book(order: str) -> str:
            await asyncio.Event().wait()

        await book.start("7")
    cwd, log = service / folder, service / "log"
    command = [ONCEWARD, "worker", target, "--database-url", ledger.url]
    unset = {**os.environ, "ONCEWARD_DATABASE_URL": ""}
    with log.open("w") as stderr:
        worker = subprocess.Popen(command, cwd=cwd, env=unset, stderr=stderr)
    try:
        await until((cwd / "in flight").exists)
        worker.send_signal(number)
        await until(lambda: "Stopping" in log.read_text())
        (cwd / "answer").touch()
        assert worker.wait(30) == 0
    finally:
        worker.kill()
        worker.wait()
    assert "INFO onceward: The worker of shop is running." in log.read_text()
    (charge,) = (await report("show", "book:7"))["effects"]
    assert (charge["state"], charge["result"]) == ("confirmed", "paid")


@pytest.mark.slow
async def test_a_worker_says_what_is_wrong_with_its_target(service):
    (service / "broken.py").write_text("\nimport not_installed")
    (service / "json.py").touch()
    for target, why in {
        "shop": "MODULE:APP",
        "absent.shop:app": "no module absent.shop",
        "absent.py:app": "no Python file",
        "json.py:app": "Rename the file",
        "shop:ap": "Try shop:app",
        "shop:book": "not an App",
        "broken:app": "broken.py:2: ModuleNotFoundError",
        "shop:app": "No database is set",
    }.items():
        assert why in await refusal("worker", target, cwd=service)
