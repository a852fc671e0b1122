"""A name that matches no tool stops the start, or keeps calls from going out unguarded."""

import json
import os
import subprocess

import pytest
from mcp import Client, MCPError
from support import gateway_server, gateways

from onceward._contracts.pins import pin
from onceward._core.errors import NotSent
from onceward._mcp.client.transports import Lost
from onceward._mcp.client.upstream import Upstream
from onceward._mcp.config import loading
from onceward._mcp.gateway.catalog import Catalog
from onceward._mcp.gateway.clients import Audience
from onceward._mcp.gateway.declared import Declared, Start

TYPO = {"onceward": {"contracts": {"format": 1, "tools": {"Work": {"approval": True}}}}}


@pytest.fixture
def journal(tmp_path):
    return gateways.Journal(tmp_path)


@pytest.fixture
def shop(journal):
    command, *args = gateways.fixture("gateway_server")
    return {"command": command, "args": args, "env": gateways.PYTHON_PATH | journal.env}


@pytest.fixture
async def declared(tmp_path):
    made = []

    def declared(server):
        (entry,), _ = loading.from_file(gateways.config_file(tmp_path, {"shop": server}))
        start = Start()
        made.append(Declared(entry, Audience(shared=True), start.refuse))
        return made[-1], start.refused

    yield declared
    for server in made:
        await server.stop()


def test_a_misspelt_contract_stops_the_start(ledger, tmp_path, shop):
    path = gateways.config_file(tmp_path, {"shop": shop | TYPO})
    hello = {"protocolVersion": "2025-06-18", "capabilities": {}}
    hello["clientInfo"] = {"name": "editor", "version": "1"}
    with subprocess.Popen(
        [gateways.ONCEWARD, "mcp", "--config", path],
        **dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE),
        env=os.environ,
        text=True,
    ) as gateway:
        request = {"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": hello}
        print(json.dumps(request), file=gateway.stdin, flush=True)
        assert gateway.wait() == 1
        why = "names 'Work', which is none of its tools. Did you mean 'work'?"
        assert why in gateway.stderr.read().splitlines()[-1]


async def test_a_server_that_comes_up_late_gets_no_call(ledger, tmp_path, shop, journal):
    late = tmp_path / "up"
    script = f'until [ -e "{late}" ]; do sleep 0.05; done; exec "$@"'
    slow = {"command": "sh", "args": ["-c", script, "sh", shop["command"], *shop["args"]]}
    path = gateways.config_file(tmp_path, {"good": shop, "slow": shop | slow | TYPO})
    async with Client(gateways.over_stdio("--config", path)) as client:

        async def call(tool):
            request = gateways.types.CallToolRequestParams(name=tool, arguments={"label": "a"})
            request = gateways.types.CallToolRequest(params=request)
            return await client.session.send_request(request, gateways.types.CallToolResult)

        assert not (await call("good__echo")).is_error
        late.touch()
        refused = await call("slow__work")
        assert refused.is_error and "Did you mean 'work'?" in refused.content[0].text
        assert not (await call("good__echo")).is_error
    assert journal.count("called work") == 0


async def test_a_filter_is_checked_against_all_tools(declared, shop):
    server, refused = declared(shop | TYPO | {"includeTools": ["work"], "excludeTools": ["dye"]})
    with pytest.raises(NotSent):
        await server.ready()
    assert "excludeTools names 'dye'" in refused.result() and "'Work'" in refused.result()
    assert not server.listed


async def test_a_tool_that_appears_while_a_named_one_is_gone_is_withheld(declared, monkeypatch):
    async def pages(self, *_):
        return [{"name": name} for name in names], 60

    async def listed():
        tools, _ = await server.pages("tools/list", "tools", "name")
        return [tool["name"] for tool in tools]

    monkeypatch.setattr(Upstream, "pages", pages)
    server, refused = declared({"command": "any", "excludeTools": ["drop"]})
    for names, shown in [  # noqa: B007
        (["get", "drop"], ["get", "drop"]),
        (["get", "drop_all"], ["get"]),
        (["get", "drop_all"], ["get"]),
        (["get", "drop", "put"], ["get", "drop", "put"]),
    ]:
        assert await listed() == shown
    assert not refused.done()


async def test_a_clients_timeouts_and_required_are_enforced(declared, shop):
    server, _ = declared(shop | {"tool_timeout_sec": 0.2})
    await server.ready()
    with pytest.raises(Lost, match=r"timeout of 0\.2 seconds"):
        await server.call("linger", {}, {})

    mute = {"command": "sh", "args": ["-c", "cat >/dev/null"]}
    server, refused = declared(mute | {"startup_timeout_sec": 0.2, "required": True})
    with pytest.raises(NotSent, match="did not answer in time"):
        await server.ready()
    assert "it is required" in refused.result()


async def test_a_resource_of_two_servers_is_read_from_neither(declared, shop):
    class NoTools:
        own_tools = list

    servers = [declared(shop | {"onceward": {"id": name}})[0] for name in "ab"]
    for server in servers:
        server.entry = server.entry._replace(prefix=server.entry.name)
        await server.ready()
    for uri in ("doc://one", "row://one/7"):
        with pytest.raises(MCPError, match="is a resource of a and b"):
            await Catalog(servers, NoTools()).holders(uri)


async def test_a_misspelt_argument_stops_the_start(declared, shop):
    terms = {"pin": pin(gateway_server.definition("work")), "id_argument": "lable"}
    server, refused = declared(
        shop | {"onceward": {"contracts": {"format": 1, "tools": {"work": terms}}}}
    )
    await server.ready()
    assert "names lable" in refused.result() and "Did you mean 'label'?" in refused.result()
