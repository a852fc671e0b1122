"""Killed servers, lost replies and late requests. Effects are counted in the tool's own tables."""

import asyncio
import contextlib
import json
import os
import runpy
import socket
import subprocess
import sys
from collections import Counter

import httpx
import psycopg
import pytest
from mcp import Client
from support import gateways, kit_server
from support.kit_callers import acts, calling, sql
from support.kit_callers import protocol as protocol
from support.kit_callers import url as url
from support.link import Link
from support.paths import ROOT
from support.proxy import LOSSES, Fault, Proxy, Seeded
from support.waiting import until

import onceward as ow

EXAMPLE = ROOT / "examples/kit"
WAITING = "SELECT pid FROM pg_locks WHERE relation = 'sales'::regclass AND NOT granted"


async def test_a_lost_commit_proves_nothing_either_way(protocol, url, cluster):
    async with Link(cluster) as link:
        served = await asyncio.to_thread(
            kit_server.build, protocol, link.instead_of(url), wait=0.05
        )
        served._front.barrier._keep = (
            asyncio.Event().wait
        )  # a sweep's COMMIT would spring the traps
        async with calling(served) as c:
            link.lose_reply("COMMIT\0", "closed")
            assert (await c.send("add_note", "lost", text="a"))[0] == "unknown"
            assert (await c.find("add_note", "void", "lost"))[0] == "confirmed"

            late = link.delay("COMMIT\0")
            assert (await c.send("hold_seat", "late", seat="b"))[0] == "unknown"
            assert (await c.find("hold_seat", "void", "late"))[0] == "pending"
            assert (await c.send("hold_seat", "late", seat="b"))[0] == "unknown"
            await late.release()
            assert (await c.send("hold_seat", "late", seat="b"))[0] == "confirmed"

            link.lose_reply("COMMIT\0", "closed")
            assert (await c.find("add_note", "void", "unsure"))[0] == "unknown"

            link.sever()
            assert (await c.send("add_note", "away", text="c"))[0] == "not_sent"
            assert (await c.find("add_note", "lookup", "lost"))[0] == "unknown"
            link.restore()
            assert (await c.send("add_note", "away", text="c"))[0] == "confirmed"
    assert acts(url) == ["add_note", "hold_seat", "add_note"]


class BoxOffice:
    """The example's server, which can be killed and started again on its port."""

    def __init__(self, url, port):
        self.env, self.port = {**os.environ, "BOX_OFFICE_DATABASE_URL": url}, port

    async def start(self):
        command = [sys.executable, EXAMPLE / "box_office.py", "http", str(self.port)]
        self.process = subprocess.Popen(command, env=self.env, stdout=subprocess.DEVNULL)

        async def answers():
            assert self.process.poll() is None
            with contextlib.suppress(httpx.TransportError):
                async with httpx.AsyncClient(trust_env=False) as http:
                    return await http.get(f"http://127.0.0.1:{self.port}/.well-known/onceward")

        await until(answers, 60)

    def kill(self):
        self.process.kill()
        self.process.wait()


async def test_the_examples_agency_is_never_held(ledger, url, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    monkeypatch.setenv("BOX_OFFICE_TOKEN", "a token")
    monkeypatch.setenv("BOX_OFFICE_TIMEOUT", "1")
    office, agency = BoxOffice(url, port), runpy.run_path(str(EXAMPLE / "agency.py"))
    seeded = Seeded(
        6, lambda exchange: exchange.body if b"order" in exchange.body else None, rate=0.5
    )
    undos = iter(LOSSES)

    def voids():
        return [e for e in proxy.exchanges[stuck_from:] if e.target.endswith("void")]

    def plan(exchange):
        if b"stuck/" in exchange.body:  # until the agency voids its key, and takes a new one
            return None if voids() else Fault.DROP_REQUEST
        return next(undos, None) if "undo" in exchange.target else seeded(exchange)

    async def book(group, parties):
        with contextlib.suppress(ow.Aborted):
            await agency["book"](group, parties)
        return (await agency["app"].status(f"book:{group}")).state

    try:
        await office.start()
        async with Proxy(plan, lag=1.5) as proxy, agency["app"]:
            monkeypatch.setenv("BOX_OFFICE_URL", f"http://127.0.0.1:{await proxy.http(port)}")
            with psycopg.connect(url) as blocker:
                blocker.execute("LOCK sales")
                groups = {f"g{n}": [2, 30 if n % 3 == 0 else 4] for n in range(12)}
                booking = asyncio.gather(*(book(*group) for group in groups.items()))
                await until(lambda: sql(url, WAITING))
                office.kill()
            await office.start()
            assert Counter(await booking) == {"committed": 8, "aborted": 4}

            stuck_from = len(proxy.exchanges)
            assert await book("stuck", [1]) == "committed"
            await until(lambda: proxy.idle)
            monkeypatch.setenv("BOX_OFFICE_URL", f"http://127.0.0.1:{port}")
            monkeypatch.delenv("BOX_OFFICE_TIMEOUT")
            voided = {"Idempotency-Key": json.loads(voids()[0].body)["key"]}
            late = await agency["post"]("/sales", {"order": "stuck/0", "seats": 1}, voided)
            assert late.json()["onceward"] == "voided"
            assert await agency["app"].holds() == []
    finally:
        office.kill()

    assert {exchange.fault for exchange in proxy.exchanges} >= set(LOSSES)
    expected = [("stuck/0", 0)]
    for group, (_, second) in groups.items():
        expected += [(f"{group}/0", 1)] if second == 30 else [(f"{group}/0", 0), (f"{group}/1", 0)]
    assert sorted(sql(url, "SELECT reference, refunds FROM sales")) == sorted(expected)


def test_the_docs_show_the_client_that_is_tested():
    docs = (ROOT / "docs/kit.md").read_text().partition("### Calling it from Onceward")[2]
    shown = docs.partition("```python\n")[2].partition("```")[0]
    assert "@app.tool" in shown and shown in (EXAMPLE / "agency.py").read_text()


async def test_nothing_is_held_behind_the_gateway(ledger, url, tmp_path):
    server = gateways.fixture("kit_server", "mcp", url)
    gateway = gateways.over_stdio("--workflows", "--", *server, env={"KIT_FAULTS": str(tmp_path)})

    async with Client(gateway) as client:

        async def call(tool, fault=None, **arguments):
            if fault:
                (tmp_path / fault).touch()
            result = await client.session.call_tool(tool, arguments)
            assert not (fault and (tmp_path / fault).exists()), "the server was not killed"
            return result

        async def begin():
            return (await call("onceward_begin")).structured_content["workflow"]

        async def end(how, workflow, fault):
            return (await call(f"onceward_{how}", fault, workflow=workflow)).meta["onceward/state"]

        names = {tool.name for tool in (await client.list_tools()).tools}
        assert {n for n in names if "onceward" not in n} == {"add_note", "hold_seat", "count"}

        for fault in ("in add_note", "after add_note"):
            result = await call("add_note", fault, text=fault)
            ((id,),) = sql(url, "SELECT id FROM notes WHERE text = %s", [fault])
            assert not result.is_error, result
            assert result.structured_content == {"id": id, "text": fault}
            assert json.loads(result.content[0].text) == result.structured_content
        refused = await call("add_note", "after add_note", text="refuse")
        assert refused.is_error and refused.content[0].text == "That note is not allowed."

        for how, fault, state in [
            ("commit", "after hold_seat_confirm", "committed"),
            ("abort", "after add_note_undo", "aborted"),
        ]:
            workflow = await begin()
            for tool, arguments in (("add_note", {"text": how}), ("hold_seat", {"seat": how})):
                result = await call(tool, **arguments, onceward_workflow=workflow)
                assert not result.is_error, result
            assert (await call("add_note", text="crash", onceward_workflow=workflow)).is_error
            assert await end(how, workflow, fault) == state
        assert (await call("count")).structured_content == {"notes": 3, "held": 0, "sold": 1}

    assert acts(url) == [
        *("add_note", "add_note"),
        *("add_note", "hold_seat", "sell_seat"),
        *("add_note", "hold_seat", "free_seat", "remove_note"),
    ]
    async with ow.App("mcp") as operator:
        assert await operator.holds() == []


@pytest.mark.slow
async def test_the_example_is_an_mcp_server_too(ledger, url):
    command = [sys.executable, EXAMPLE / "box_office.py", "mcp"]
    async with Client(
        gateways.over_stdio("--", *command, env={"BOX_OFFICE_DATABASE_URL": url})
    ) as c:
        for _ in range(2):
            assert (await c.call_tool("sell", {"order": "7", "seats": 2})).structured_content == {
                "sale": 1
            }
        assert (await c.call_tool("sold", {})).structured_content == {"result": 2}
