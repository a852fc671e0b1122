"""How the gateway reaches servers, and what passes between them and a client on stdio."""

import asyncio
import json
import os
import signal
import subprocess
import sys
from urllib.parse import urlsplit

import mcp_types as types
import psutil
import pytest
from mcp import Client, MCPError
from mcp.shared.subscriptions import ResourceUpdated, ToolsListChanged
from pydantic import RootModel
from support import gateways, official
from support.gateway_server import GARBLED, ODD
from support.gateways import NEW, OLD, Journal, Person, fixture, http_server, program, reached, said
from support.waiting import until

from onceward import NotSent
from onceward._mcp.client.transports import Lost
from onceward._mcp.config.loading import Endpoint

pytestmark = pytest.mark.filterwarnings("ignore::mcp.MCPDeprecationWarning")

SERVER = fixture("gateway_server")


@pytest.fixture
def journal(tmp_path):
    return Journal(tmp_path)


async def test_a_dead_server_is_restarted_and_its_own_errors_are_replies(journal):
    async with reached(program(SERVER, journal)) as server:
        await server.ready()
        assert len(server.listed) == 9  # three pages
        for code in (types.CONNECTION_CLOSED, types.PARSE_ERROR, types.REQUEST_TIMEOUT):
            error = {"code": code, "message": "Its own."}
            reply = await server.call("fail", error, {})
            assert reply == {"error": {**error, "data": {"why": "asked to"}}}

        await server.call("grow", {"name": "new"}, {})
        await until(lambda: lists(server, "new"))
        with pytest.raises(Lost, match="shop gave no reply"):
            await server.call("die", {}, {})
        assert not await lists(server, "new")
        assert "content" in await server.call("echo", {}, {})
        assert journal.count("called die") == 1


async def lists(server, tool):
    await server.ready()
    return tool in server.listed


async def test_a_list_is_kept_until_it_expires(journal):
    async with reached(program(SERVER, journal, TTL="1")) as server:
        await server.ready()
        before = server.listed
        await server.call("grow", {"name": "new", "quietly": True}, {})
        await until(lambda: lists(server, "new"))
        assert "new" not in before


async def test_a_server_that_cannot_start_is_tried_again_after_ever_longer_pauses(journal):
    async with reached(program(["sh", "-c", 'echo started >> "$JOURNAL"'], journal)) as server:
        pauses = []
        for _ in range(2):
            with pytest.raises(NotSent, match="shop failed to start") as failed:
                await server.ready()
            starts = journal.count("started")
            with pytest.raises(NotSent):
                await server.call("echo", {}, {})
            assert journal.count("started") == starts > 0
            pauses.append(failed.value.retry_after)
            await asyncio.sleep(pauses[-1])
        assert pauses[1] == 2 * pauses[0]


async def test_an_old_server_that_dies_of_the_probe_is_greeted_in_the_old_way(journal):
    picky = 'read -r line; case $line in *discover*) exit 1;; esac; { echo "$line"; cat; } | "$@"'
    async with reached(program(["sh", "-c", picky, "sh", *SERVER], journal)) as server:
        assert await lists(server, "echo")


@pytest.mark.parametrize("era", [[], ["--old"]], ids=["new", "old"])
async def test_over_http_only_the_servers_own_error_is_a_reply(tmp_path, journal, era):
    with http_server(tmp_path, journal, "--http", 0, *era) as process:
        async with reached(Endpoint(process.url, {"X-Secret": "sesame"}, False)) as server:
            assert "content" in await server.call("work", {"label": "in a héader"}, {})
            for how in GARBLED:
                if how == "400 with an error":
                    reply = await server.call("garble", {"how": how}, {})
                    assert reply == {"error": {"code": -32603, "message": "Its own."}}
                else:
                    with pytest.raises(Lost):
                        await server.call("garble", {"how": how}, {})
                assert journal.count(f"garbled {how} sesame") == 1

            process.wait()
            with pytest.raises(NotSent):
                await server.call("echo", {}, {})


@pytest.mark.parametrize("kind", ["--http", "--sse"])
async def test_a_session_that_the_server_forgets_is_opened_anew(tmp_path, journal, kind):
    with http_server(tmp_path, journal, kind, 0, "--old") as first:
        async with reached(Endpoint(first.url, {}, kind == "--sse")) as server:
            await server.watch("doc://one")
            with pytest.raises(Lost):
                await server.call("die", {}, {})
            first.wait()
            with http_server(tmp_path, journal, kind, urlsplit(first.url).port, "--old") as second:
                await until(lambda: not server.link.usable)
                assert str(second.pid) in str(await server.call("echo", {}, {}))
                assert journal.count("resources/subscribe doc://one") == 2
                assert journal.count("called die") == 1
                second.kill()


@pytest.mark.parametrize(
    ("mode", "era"),
    [(OLD, "old"), (OLD, "new"), (NEW, "old"), (NEW, "new")],
    ids=["old to old", "old to new", "new to old", "new to new"],
)
async def test_everything_passes_between_any_client_and_any_server(ledger, journal, mode, era):
    person = Person("ann", mode)
    only = [] if (mode, era) == (NEW, "new") else [f"--{era}"]
    gateway = gateways.over_stdio("--", *SERVER, *only, env=journal.env)
    async with person.client(gateway) as client:
        assert client.instructions == "Handle with care."
        request = types.ListToolsRequest()
        tools = (await client.session.send_request(request, RootModel)).root["tools"]
        assert tools[0].items() >= {"name": "echo", **ODD}.items()
        assert [tool["name"] for tool in tools].count("onceward_status") == 1
        assert "pid" not in (await client.call_tool("onceward_status")).content[0].text

        seen = said(await client.call_tool("echo", {"a": None}, meta={"vendor/trace": 7}))
        assert seen["params"]["arguments"] == {"a": None}
        assert seen["params"]["_meta"]["vendor/trace"] == 7
        assert (types.PROTOCOL_VERSION_META_KEY in seen["params"]["_meta"]) == (era == "new")
        assert not [name for name in seen["env"] if name.startswith("ONCEWARD_")]

        if mode == OLD:
            await client.send_ping()
            await client.set_logging_level("info")
        await client.call_tool("work", {"label": "w"}, progress_callback=person.on_progress)
        await until(lambda: person.logs)
        assert (person.progress, person.logs) == ([(1, "w"), (2, "w"), (3, "w")], ["w"])

        assert said(await client.call_tool("interview", {"label": "i"})) == ["ann", "ann's model"]
        assert (person.asked, journal.count("interviewed i")) == (["i"], 1)

        with pytest.raises(MCPError) as refused:
            await client.call_tool("fail", {"code": -32000, "message": "Its own."})
        assert (refused.value.code, refused.value.data) == (-32000, {"why": "asked to"})

        assert (await client.read_resource("row://one/7")).contents[0].text == "one"
        assert (await client.get_prompt("hello")).messages[0].content.text == "hello from one"
        await changes_are_announced(person, client)

        reading = asyncio.create_task(client.call_tool("linger"))
        await until(lambda: journal.count("called linger"))
        reading.cancel()
        await until(lambda: journal.count("cancelled"))
    await until(lambda: not psutil.pid_exists(seen["pid"]))


async def changes_are_announced(person, client):
    async def change():
        await client.call_tool("touch", {"uri": "doc://other"})
        await client.call_tool("touch", {"uri": "doc://one"})
        await client.call_tool("grow", {"name": "new"})

    if person.mode == OLD:
        await client.subscribe_resource("doc://one")
        await change()
        await until(lambda: {"resources/updated", "tools/list_changed"} <= set(person.notices))
        assert person.notices.count("resources/updated") == 1
    else:
        wanted = {"tools_list_changed": True, "resource_subscriptions": ["doc://one"]}
        async with client.listen(**wanted) as events:
            await change()
            heard = {await anext(events), await anext(events)}
        assert heard == {ResourceUpdated("doc://one"), ToolsListChanged()}
    assert "new" in [tool.name for tool in (await client.list_tools()).tools]


@pytest.mark.parametrize("mode", [OLD, NEW])
async def test_the_filesystem_server_takes_the_clients_roots(ledger, tmp_path, mode):
    given, root = tmp_path / "given", tmp_path / "root"
    given.mkdir()
    root.mkdir()

    async def roots(context):
        return types.ListRootsResult(roots=[types.Root(uri=root.as_uri())])

    async def folders():
        return (await client.call_tool("list_allowed_directories")).content[0].text.split("\n")[1:]

    async def rooted():
        return await folders() == [str(root)]

    def servers():
        return [p for p in psutil.Process().children(True) if p.cmdline()[:1] == ["node"]]

    gateway = gateways.over_stdio("--", *official.filesystem(given))
    async with Client(gateway, mode=mode, list_roots_callback=roots) as client:
        await until(rooted)
        (server,) = [p for p in servers() if str(given) in p.cmdline()]
        server.kill()
        await until(lambda: not server.is_running())
        await until(rooted)
        root = given
        if mode == OLD:
            await client.send_roots_list_changed()
        await until(rooted)


@pytest.mark.parametrize("ending", ["end of input", "SIGTERM"])
async def test_a_write_under_way_ends_before_its_server_is_stopped(
    ledger, tmp_path, journal, ending
):
    meta = {types.PROTOCOL_VERSION_META_KEY: "2026-07-28", types.CLIENT_CAPABILITIES_META_KEY: {}}
    go = tmp_path / "go"
    params = {"name": "work", "arguments": {"label": "w", "until": str(go)}, "_meta": meta}
    call = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
    noisy = ["sh", "-c", 'echo "not JSON"; exec "$@"', "sh", *SERVER]
    with subprocess.Popen(
        [gateways.ONCEWARD, "mcp", "--", *noisy],
        env={**os.environ, **gateways.PYTHON_PATH, **journal.env},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as gateway:
        try:
            print("junk", json.dumps(call), sep="\r\n", file=gateway.stdin, flush=True)
            await until(lambda: journal.count("called work"))
            if ending == "SIGTERM":
                gateway.send_signal(signal.SIGTERM)
            else:
                gateway.stdin.close()
            with pytest.raises(subprocess.TimeoutExpired):
                gateway.wait(0.5)
        finally:
            go.touch()
        assert gateway.wait(30) == 0
        (reply,) = map(json.loads, gateway.stdout)
        assert "Traceback" not in gateway.stderr.read()
    assert ("result" in reply) == (ending == "SIGTERM")
    assert journal.count("worked w") == 1
    listing = [sys.executable, "-m", "onceward", "list", "--json"]
    assert [row["state"] for row in json.loads(subprocess.check_output(listing))] == ["committed"]
