"""Servers that turn a call away, forget a session, break the rules or will not stop."""

import asyncio
import json
import os
import signal
import subprocess
import sys
from types import SimpleNamespace
from urllib.parse import urlsplit

import psutil
import pytest
from support import gateways
from support.gateways import NEW, OLD, Journal, Person, http_server, program, reached
from support.waiting import until

from onceward import NotSent, Refused
from onceward._mcp.client.transports import Lost
from onceward._mcp.config.loading import Endpoint
from onceward._mcp.gateway import rounds

pytestmark = pytest.mark.filterwarnings("ignore::mcp.MCPDeprecationWarning")

WRITE = {"onceward/key": "k"}
# An old server that answers a call with its argument `raw`, in which ID stands for the call's id.
PARROT = """
import json, sys
for line in sys.stdin:
    asked = json.loads(line)
    if asked["method"] == "tools/call":
        given = asked["params"]["arguments"]
        print(given["raw"].replace("ID", str(asked["id"])) * given.get("times", 1), flush=True)
    elif "id" in asked:
        result = {"protocolVersion": "2025-11-25", "capabilities": {}, "tools": []}
        print(json.dumps({"jsonrpc": "2.0", "id": asked["id"], "result": result}), flush=True)
"""


@pytest.fixture
def journal(tmp_path):
    return Journal(tmp_path)


def error(id, message):
    return f'{{"jsonrpc": "2.0", "id": {id}, "error": {{"code": -32001, "message": "{message}"}}}}'


def a_client():
    return SimpleNamespace(session=object(), progress_token=None, channel=None)


@pytest.mark.parametrize("kind", ["--http", "--sse"])
async def test_only_a_response_that_proves_it_is_a_refusal(tmp_path, journal, kind):
    trouble, sse = tmp_path / "trouble", kind == "--sse"
    outcomes = dict.fromkeys(("401", "412", "421", "425"), Refused)
    outcomes |= dict.fromkeys(("400", "403", "404", "408", "409", "429", "503"), Lost)
    outcomes[f"401 {error('null', 'Unauthorized')}"] = Refused
    outcomes[f"404 {error('null', 'Session not found')}"] = Lost if sse else Refused
    outcomes["404 session not found"] = Lost if sse else Refused
    outcomes[f"400 {error('ID', 'Bad Request: Server not initialized')}"] = Lost if sse else Refused
    outcomes |= {f"{status} {error('ID', 'From its tool')}": Lost for status in (401, 408)}
    with http_server(tmp_path, journal, kind, 0, "--old") as process:
        async with reached(Endpoint(process.url, {}, sse)) as server:
            for sent, (response, outcome) in enumerate(outcomes.items(), 1):
                trouble.write_text(response)
                with pytest.raises(outcome):
                    await server.call("echo", {}, WRITE, a_client())
                assert journal.count("troubled echo") == sent

            trouble.write_text("401")
            for meta, asker in ((WRITE, None), ({}, a_client())):  # an undo, and a read
                with pytest.raises(NotSent, match="HTTP 401"):
                    await server.call("echo", {}, meta, asker)
            if not sse:
                trouble.write_text(f"404 {error('ID', 'Session not found')}")
                assert "error" in await server.call("echo", {}, WRITE, a_client())
                trouble.write_text("200 " + " " * (65 << 20))
                with pytest.raises(Lost, match="over the limit"):
                    await server.call("echo", {}, {})


@pytest.mark.parametrize("mode", [OLD, NEW])
async def test_the_model_may_repeat_a_write_that_was_turned_away(ledger, tmp_path, journal, mode):
    trouble = tmp_path / "trouble"
    with http_server(tmp_path, journal, "--http", 0) as process:
        web = {"url": process.url + "?key=sesame", "headers": {"X-Secret": "sesame"}}
        gateway = gateways.over_stdio("--config", gateways.config_file(tmp_path, {"shop": web}))
        async with Person("ann", mode).client(gateway) as client:
            await client.list_tools()
            for label, meta in (("plain", None), ("keyed", {"onceward/key": "k"})):
                trouble.write_text("401")
                result = await client.call_tool("work", {"label": label}, meta=meta)
                text = result.content[0].text
                assert result.is_error and result.meta["onceward/state"] == "refused"
                assert "HTTP 401" in text and "It did not happen." in text and "sesame" not in text
                assert "HTTP 401" in (await client.call_tool("echo")).content[0].text
                trouble.unlink()
                assert not (await client.call_tool("work", {"label": label}, meta=meta)).is_error
                assert journal.count(f"worked {label}") == 1
            assert journal.count("troubled work") == 2


async def test_a_session_that_ended_while_idle_costs_no_call(tmp_path, journal):
    with http_server(tmp_path, journal, "--http", 0, "--old") as process:
        async with reached(Endpoint(process.url, {}, False)) as server:
            await server.ready()
            await server.call("grow", {"name": "new", "quietly": True}, {})
            (tmp_path / "forget").touch()
            server._expires = 0.0
            await server.ready()
            assert "new" in server.listed

            (tmp_path / "forget").touch()
            with pytest.raises(Refused, match="session had ended"):
                await server.call("echo", {}, WRITE, a_client())
            assert journal.count("called echo") == 0
            assert "content" in await server.call("echo", {}, WRITE, a_client())


async def test_a_list_is_not_trusted_once_its_stream_of_notices_breaks(tmp_path, journal):
    with http_server(tmp_path, journal, "--http", 0) as process:
        async with reached(Endpoint(process.url, {}, False)) as server:
            await server.ready()
            process.kill()
            await until(lambda: not server.link._acknowledged)
            with pytest.raises(NotSent):
                await server.ready()


async def test_a_greeting_finds_the_trailing_slash_and_no_argument_breaks_the_link(
    tmp_path, journal
):
    with http_server(tmp_path, journal, "--http", 0, "--old") as process:
        url = urlsplit(process.url)._replace(path="/moved").geturl()
        async with reached(Endpoint(url, {}, False)) as server:
            assert "content" in await server.call("echo", {"a": float("nan")}, {})
            assert journal.count("called echo") == 1


async def test_a_round_that_asks_for_nothing_is_not_sent_again():
    sent, bare = [], {"resultType": "input_required"}

    async def request(*args):
        sent.append(args)
        return bare

    assert await rounds.request(request, None, a_client()) == bare
    assert len(sent) == 1


async def test_odd_replies_on_stdio_leave_no_call_waiting(journal):
    def answered(result, **more):
        raw = f'{{"jsonrpc": "2.0", "id": ID, "result": {result}}}'
        return asyncio.wait_for(server.call("say", {"raw": raw, **more}, {}), 20)

    async with reached(program([sys.executable, "-c", PARROT], journal)) as server:
        assert await answered('{"content": [], "error": null}') == {"content": []}
        assert (await answered('{"half": "\\ud83d"}'))["half"] == "\ufffd"
        with pytest.raises(Lost):
            await answered("null")
        with pytest.raises(Lost):
            await answered("0" * 1024, times=64 << 10)
        assert await answered("{}") == {}


@pytest.mark.parametrize("ending", ["SIGHUP", "SIGKILL", "SIGINT SIGTERM"])
async def test_a_stubborn_server_does_not_outlive_the_gateway(ledger, tmp_path, ending):
    pids = tmp_path / "pids"
    announce = f"echo $$ $! > {pids}.new; mv {pids}.new {pids}"
    script = f'trap "" TERM; read request; sleep 90 & {announce}; wait'  # once it has been started
    command = [gateways.ONCEWARD, "mcp", "--", "sh", "-c", script]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as gateway:
        await until(pids.exists)
        server = [psutil.Process(int(pid)) for pid in pids.read_text().split()]
        try:
            for name in ending.split():
                gateway.send_signal(getattr(signal, name))
            assert (gateway.wait(30) == 0) == (ending == "SIGHUP")
            await until(lambda: all(map(has_ended, server)))
        finally:
            if not all(map(has_ended, server)):
                os.killpg(server[0].pid, signal.SIGKILL)


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


async def test_a_tool_that_the_config_switches_off_is_not_there(ledger, tmp_path, journal):
    command, *args = gateways.fixture("gateway_server")
    (tmp_path / ".env").write_text(f"JOURNAL='{journal.path}'\nNAME=filed\n")
    shop = {"command": command, "args": args, "env": gateways.PYTHON_PATH, "envFile": ".env"}
    config = gateways.config_file(tmp_path, {"shop": shop | {"disabledTools": ["die"]}})
    async with Person("ann", OLD).client(gateways.over_stdio("--config", config)) as client:
        assert "die" not in [tool.name for tool in (await client.list_tools()).tools]
        with pytest.raises(Exception, match="Unknown tool: die"):
            await client.call_tool("die")
        assert json.loads((await client.call_tool("echo")).content[0].text)["server"] == "filed"
