"""The support desk through kills, a deploy and a week of skipped time, counted at its providers."""

import asyncio
import base64
import contextlib
import os
import re
import shutil
from datetime import timedelta
from types import SimpleNamespace

import httpx
import psutil
import pytest
from support.paths import ROOT
from support.running import running
from support.waiting import reaches, until

import onceward as ow

EXAMPLE = ROOT / "examples" / "support"
READY = re.compile(r"(?:Listening|running) on (http://\S+)\s")
SHOPS = ("acme", "globex")
HOUR, DAY = timedelta(hours=1), timedelta(days=1)


def changed(folder):
    """A copy of the example, with the change that its README shows."""
    shutil.copytree(EXAMPLE, folder, ignore=shutil.ignore_patterns("__pycache__"))
    code = (folder / "tickets.py").read_text()
    for diff in re.findall(r"```diff\n(.*?)```", (EXAMPLE / "README.md").read_text(), re.S):
        lines = diff.splitlines(keepends=True)
        old, new = ("".join(line[1:] for line in lines if line[0] != gone) for gone in "+-")
        assert code.count(old) == 1
        code = code.replace(old, new)
    (folder / "tickets.py").write_text(code)
    return folder


class Desk:
    """The example's processes."""

    def __init__(self, ledger, stack, http):
        self.ledger, self.stack, self.http = ledger, stack, http
        secret = "whsec_" + base64.b64encode(os.urandom(32)).decode()
        self.env = os.environ | {"WEBHOOK_SECRET": secret, "OTEL_SDK_DISABLED": "true"}
        self.env |= {"PYDANTIC_AI_NO_VERSION_CHECK": "1"}
        self.workers = {}  # each with its URL, oldest first
        self.ahead = timedelta(0)

    async def start(self, folder, *line):
        line = ("-m", *line, "--port", 0)
        process = self.stack.enter_context(running(SimpleNamespace(env=self.env), folder, *line))
        await until(lambda: READY.search(process.output) or process.poll() is not None, 120)
        assert process.poll() is None, process.output
        return process, READY.search(process.output)[1]

    async def open(self, folder):
        _, server = await self.start(folder, "onceward", "serve", "--webhooks", "webhooks.toml")
        self.env["WEBHOOK_URL"] = f"{server}/v1/webhooks/mail"
        _, self.env["PROVIDERS_URL"] = await self.start(folder, "uvicorn", "providers:api")
        await asyncio.gather(self.add_worker(folder), self.add_worker(folder))

    async def add_worker(self, folder):
        process, url = await self.start(folder, "uvicorn", "web:api")
        self.workers[process] = url

    async def providers(self, method, path, **body):
        reply = await self.http.request(method, self.env["PROVIDERS_URL"] + path, json=body)
        return reply.raise_for_status().json()

    async def made(self, kind, *fields):
        records = (await self.providers("GET", "/records"))[kind]
        return sorted(tuple(record[field] for field in fields) for record in records)

    async def has_mailed(self, count):
        async def arrived():
            return len(await self.made("mails")) >= count

        await until(arrived)
        assert len(await self.made("mails")) == count

    async def ticket(self, worker, shop, number, text):
        url = f"{list(self.workers.values())[worker]}/{shop}/tickets/{number}"
        return await self.http.put(url, json={"customer": "a@example.com", "text": text})

    async def reply(self, id, shop, ticket, text):
        sent = await self.providers("PUT", f"/replies/{id}", shop=shop, ticket=ticket, text=text)
        assert sent == {"delivered": True}

    async def skip(self, duration):
        self.ahead += duration
        await self.providers("PATCH", "/controls", ahead=self.ahead.total_seconds())
        self.ledger.skip(duration)

    def kill(self, worker):
        del self.workers[worker]
        worker.kill()
        worker.wait()

    @contextlib.asynccontextmanager
    async def killing_at(self, kind):
        """Kills the worker that sends the next of these, once the provider has carried it out."""

        async def hung():
            return (await self.providers("PATCH", "/controls"))["hung_port"]

        await self.providers("PATCH", "/controls", hang=kind, hung_port=0)
        yield
        port = await until(hung)
        (sender,) = (w for w in self.workers if port in ports_of(w))
        self.kill(sender)


def ports_of(process):
    own = psutil.Process(process.pid)
    connections = getattr(own, "net_connections", None) or own.connections
    return {connection.laddr.port for connection in connections("tcp")}


@pytest.fixture
async def desk(onceward_ledger):
    async with httpx.AsyncClient(trust_env=False, timeout=30) as http:
        with contextlib.ExitStack() as stack:
            yield Desk(onceward_ledger, stack, http)


@pytest.mark.slow
@pytest.mark.timeout(400)
async def test_each_effect_happens_once_for_each_shop(desk, tmp_path):
    operator = ow.App("support")  # with no code, as the console has none
    old, new = shutil.copytree(EXAMPLE, tmp_path / "old"), changed(tmp_path / "new")
    await desk.open(old)

    async def all_reach(state, *numbers):
        for id in (f"handle@{shop}:{number}" for shop in SHOPS for number in numbers):
            await reaches(operator, id, state)

    async def approvals():
        found = {h.tenant: h.effect_id for h in await operator.holds() if h.kind == "approval"}
        return len(found) == 2 and found

    async def has_reported():
        day = f"{desk.ledger.now() - 9 * HOUR:%Y-%m-%d}"
        return (day,) in await desk.made("posts", "day")

    async def have_closed():
        """It may skip again, since a ticket whose mail is queued shows as waiting too."""
        await desk.skip(4 * DAY)
        ids = (f"handle@{shop}:{number}" for shop in SHOPS for number in (1, 2, 3))
        return {(await operator.status(id)).state for id in ids} == {"committed"}

    async def nothing_is_held():
        return not await operator.holds()

    # Both shops have the same ticket and order numbers, and each request is made twice.
    for shop in SHOPS:
        for worker in (0, 1):
            assert (await desk.ticket(worker, shop, 1, "Order 1 is broken")).status_code == 202
            assert (await desk.ticket(worker, shop, 2, "Where is my parcel?")).status_code == 202
    assert (await desk.ticket(0, "acme", 2, "Something else")).status_code == 409
    refunds = await until(approvals)
    await all_reach("waiting", 2)
    assert await desk.made("refunds") == []

    # A worker dies during a refund, and one with the new code takes its place.
    async with desk.killing_at("refunds"):
        await operator.approve(refunds["acme"], by="finance")
    await desk.add_worker(new)
    await desk.skip(timedelta(minutes=1))
    await operator.approve(refunds["globex"], by="finance")
    await desk.has_mailed(4)
    await all_reach("waiting", 1)

    # Beside the old worker, new tickets take the new path. The quota lets one of four mails out.
    for shop in SHOPS:
        assert (await desk.ticket(-1, shop, 3, "Where is my parcel?")).status_code == 202
    await desk.has_mailed(5)
    await all_reach("waiting", 3)
    async with desk.killing_at("mails"):
        await desk.skip(HOUR)
    await desk.add_worker(new)
    await desk.skip(HOUR)
    await desk.has_mailed(8)

    await desk.reply("first", "acme", 2, "Where is it now?")
    await desk.reply("first", "acme", 2, "Where is it now?")
    await desk.reply("second", "globex", 1, "Thanks!")
    await desk.has_mailed(9)
    assert await operator.result("handle@globex:1", timeout=30) == "solved"
    await reaches(operator, "handle@acme:1", "waiting")
    await all_reach("waiting", 2, 3)

    # The oldest worker dies while all tickets wait. From here on, only the new code runs.
    desk.kill(next(iter(desk.workers)))
    await desk.add_worker(new)
    await desk.skip(2 * DAY)
    await until(has_reported)
    await desk.has_mailed(9)
    await desk.skip(DAY)
    await until(has_reported)
    await desk.has_mailed(14)
    await reaches(operator, "handle@acme:1", "waiting")
    await all_reach("waiting", 2, 3)

    await desk.reply("first", "acme", 2, "Where is it now?")
    await desk.reply("third", "acme", 3, "Thanks!")
    assert await operator.result("handle@acme:3", timeout=30) == "solved"
    await until(have_closed)
    await until(has_reported)

    assert await desk.made("refunds", "shop", "order", "cents") == [
        ("acme", 1, 4900),
        ("globex", 1, 1500),
    ]
    expected = {
        ("acme", 1): ("no reply", ["Answer 1", "Follow-up 1"]),
        ("acme", 2): ("no reply", ["Answer 1", "Answer 2", "Follow-up 2"]),
        ("acme", 3): ("solved", ["Received", "Answer 1", "Follow-up 1"]),
        ("globex", 1): ("solved", ["Answer 1"]),
        ("globex", 2): ("no reply", ["Answer 1", "Follow-up 1"]),
        ("globex", 3): ("no reply", ["Received", "Answer 1", "Follow-up 1"]),
    }
    mails = [(*ticket, subject) for ticket, (_, sent) in expected.items() for subject in sent]
    assert await desk.made("mails", "shop", "ticket", "subject") == sorted(mails)
    url = next(iter(desk.workers.values()))
    for (shop, number), (result, _) in expected.items():
        shown = await desk.http.get(f"{url}/{shop}/tickets/{number}")
        assert shown.json() == {"state": "committed", "result": result}
    assert (await desk.http.get(f"{url}/acme/tickets/4")).status_code == 404
    days = await desk.made("posts", "day")
    assert len(days) == len(set(days)) >= 3
    assert await desk.made("over_quota") == []
    await until(nothing_is_held)
