"""One customer comes through every door, and is looked for in all that Onceward has written."""

import asyncio
import base64
import contextlib
import json
import logging
import subprocess

import httpx
import psycopg
import pytest
from mcp import Client as McpClient
from support import gateways, hooks
from support.agents.with_pydantic_ai import Driver
from support.console import visiting
from support.pruning import command, prune, report  # noqa: F401
from support.shop import held
from support.site import add_producer, operating
from support.stored import everything_readable
from support.waiting import reaches, until

import onceward as ow
from onceward import _settings
from onceward.client import Client

TELLTALE = "qzxqzx"
WHO = f"{TELLTALE}@example.com"
DOORS = (
    *("argument", "secret", "result", "error", "step", "signal", "block", "transaction"),
    *("message", "handler", "decision", "console", "export", "webhook", "producer", "remote"),
    *("gateway", "adapter"),
)


def by(door):
    assert door in DOORS
    return f"{WHO} came by the {door}"


def spellings():
    """As text, in hex, and in base64 wherever it starts."""
    word = (TELLTALE + "@example").encode()
    return [TELLTALE, TELLTALE.encode().hex()] + [
        base64.b64encode(b"\0" * shift + word).decode()[4:-4] for shift in range(3)
    ]


class Shop:
    def __init__(self, app):
        self.acts = acts = []

        @app.tool(key="email", secret="card", resource="account:{email}", concurrency=2)
        async def charge(email: str, note: str, card: str) -> str:
            acts.append("charge")
            return by("result")

        @app.tool(key="text", wait=0)
        async def mail(text: str) -> str:
            acts.append("mail")
            raise ConnectionError(by("error"))

        @mail.records(every=1)
        async def listed(since):
            raise ValueError(by("error"))
            yield

        @app.step
        async def recall() -> str:
            return by("step")

        @app.workflow(key="email")
        async def book(email: str, note: str) -> str:
            await recall()
            await app.receive("reply")
            return await charge(email, note, by("secret"))

        @app.tool(key="text")
        async def note(text: str) -> None:
            acts.append("note")

        @app.workflow(key="text")
        async def file(text: str) -> None:
            await note(text)

        failed = set()

        @app.inbox("events")
        async def handle(message):
            if message.id not in failed:
                failed.add(message.id)
                raise ValueError(by("handler"))

        self.book, self.mail, self.note, self.file = book, mail, note, file


async def use_the_library(app, shop, ledger, folder):
    with ow.tenant(WHO):
        id = await shop.book.start(WHO, by("argument"))
        await app.signal(id, "reply", by("signal"), key=WHO)
        await app.result(id)
    async with app.begin(f"chat with {WHO}"):
        await shop.note(by("block"))
    async with await psycopg.AsyncConnection.connect(ledger.url) as tx:
        id = await shop.file.start(by("transaction"), tx=tx)
    await app.result(id)
    await reaches(app, await app.send("events", by("message"), key=WHO, ordered=True), "done")

    hold = await held(shop.mail(f"First to {WHO}"))
    await command("resolve", hold.effect_id, "--happened", "--result", json.dumps(by("decision")))
    await held(shop.mail(f"Second to {WHO}"))
    (export := folder / "sent.csv").write_text(f"Text,Result\nSecond to {WHO},{by('export')}\n")
    columns = ("--key", "Text", "--result", "Result")
    await command("reconcile", export, "--tool", "mail", *columns, "--apply")


async def use_the_server(app, shop, ledger, folder, url):
    async with httpx.AsyncClient(base_url=f"{url}/v1/webhooks/", trust_env=False) as http:
        reply = await http.post(**hooks.standard({"text": by("webhook")}, id=TELLTALE))
        await reaches(app, reply.json()["id"], "done")
    with operating(ledger) as host:
        credential = await asyncio.to_thread(add_producer, host, folder / "p.json", "p", ["events"])
    async with Client(url, credential) as client:
        receipt = await client.send("events", by("producer"), key=WHO, ordered=True)
        await reaches(app, receipt.id, "done")
        await client.effect("call", lambda id: asyncio.sleep(0, by("remote")), key=WHO)
    async with visiting(url) as console:
        visitor = await console.client()
        id = await shop.book.start("a friend", "")
        await reaches(app, id, "waiting")
        form = {"id": id, "app": "shop", "name": "reply", "key": WHO}
        await visitor.submit("/workflow/signal", **form, payload=json.dumps(by("console")))
        await app.result(id, timeout=30)


async def use_the_agents(app, folder):
    journal = gateways.Journal(folder)
    server = gateways.fixture("gateway_server")
    with gateways.over_http(folder / "gateway.log", "--", *server, env=journal.env) as gateway:
        async with McpClient(gateway.url) as client:
            meta = {"onceward/key": WHO}
            assert not (await client.call_tool("touch", {"uri": by("gateway")}, meta=meta)).is_error

    def greet(text: str) -> str:
        return text

    script = [[("greet", {"text": by("adapter")}, None)]]
    await Driver(app, [greet], script, {"greet": {}}).say("Hello", conversation=WHO)


@contextlib.contextmanager
def serving(ledger, sources, log):
    line = [gateways.ONCEWARD, "serve", "--port", "0", "--webhooks", sources]
    with (
        log.open("w") as errors,
        subprocess.Popen(line, stdout=subprocess.PIPE, stderr=errors, text=True) as process,
    ):
        try:
            yield process.stdout.readline().split()[-1]
        finally:
            process.terminate()


def all_written(ledger, folder, caplog):
    dump = subprocess.check_output([ledger.cluster.bindir / "pg_dump", ledger.owner_url])
    files = [*folder.glob("*.log"), *folder.rglob("*.jsonl"), *_settings.home().rglob("*.mark")]
    written = {file.name: file.read_text() for file in (*files, ledger.cluster.log)}
    ours = [vars(record) for record in caplog.records if record.name.startswith("onceward")]
    return written | {"the dump": dump.decode(), "the log": str(ours)}


def assert_nowhere(written):
    for place, text in written.items():
        for spelling in spellings():
            at = text.find(spelling)
            assert at < 0, f"{place} has {spelling}: {text[max(at - 300, 0) : at + 100]}"


@pytest.mark.timeout(240)
async def test_they_are_in_no_dump_archive_or_log_and_after_an_erasure_not_for_the_keys_holder(
    ledger,
    prune,  # noqa: F811
    tmp_path,
    caplog,
    monkeypatch,
):
    caplog.set_level(logging.INFO, "onceward")
    shop = Shop(app := ow.App("shop"))
    with serving(ledger, hooks.configure(tmp_path, monkeypatch), tmp_path / "serve.log") as url:
        async with app:
            await use_the_library(app, shop, ledger, tmp_path)
            await use_the_server(app, shop, ledger, tmp_path, url)
            await use_the_agents(app, tmp_path)
            await until(lambda: "were not listed" in caplog.text)
            assert (await report("find", WHO, "--wait"))["matches"]
    await command("checkpoint", tmp_path / "checkpoint.jsonl")

    readable = everything_readable(ledger)
    assert [door for door in DOORS if by(door) not in readable] == []
    assert_nowhere(all_written(ledger, tmp_path, caplog))
    archive = prune.folder / (await prune())["archive"]
    assert by("argument") in everything_readable(ledger, archive)
    assert_nowhere(all_written(ledger, tmp_path, caplog))

    erasing = ("--archive", archive, "--database-url", ledger.owner_url, "--apply")
    await command("erase", WHO, *erasing)
    assert_nowhere({"what the key opens": everything_readable(ledger, archive)})
    await command("verify", "--checkpoint", tmp_path / "checkpoint.jsonl")
    await command("verify", "--archive", archive)
    acts = list(shop.acts)
    async with app:
        with ow.tenant(WHO), pytest.raises(ow.Error, match="it was erased"):
            await shop.book(WHO, by("argument"))
        with pytest.raises(ow.Error, match="it was erased"):
            await shop.mail(f"First to {WHO}")
    assert shop.acts == acts
