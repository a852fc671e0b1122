"""Which answers prove that a server never ran its tool."""

import json
import sys

import pytest
from mcp import Client, MCPError
from support import official
from support.gateways import Journal, program
from support.mcp_serving import text
from support.raw_mcp import Raw, Server, done, fronting, latest, serving, words
from support.waiting import until

from onceward._mcp.client import rejections

SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}}
INVALID = "Input validation error: 'x' is not of type 'integer'"
ON_THE_PYTHON_SDK = """
from mcp.server.mcpserver import MCPServer
server = MCPServer("shop", log_level="CRITICAL")

@server.tool()
def add(n: int) -> int:
    return "which fails the check of its output"

@server.tool()
def drop() -> None:
    server.remove_tool("drop")

server.run()
"""


def challenge(status, error):
    return Raw(status, b"{}", {"www-authenticate": f'Bearer error="{error}", scope="pay"'})


def rpc_error(message, status=200, **headers):
    error = json.dumps({"code": -32602, "message": message}).encode()
    body = b'{"jsonrpc": "2.0", "id": ID, "error": %b}' % error
    return Raw(status, body, {"content-type": "application/json", **headers})


def erred(words):
    return done(words) | {"isError": True}


@pytest.mark.parametrize(
    ("reply", "n", "state"),
    [
        (challenge(403, "insufficient_scope"), 1, "refused"),
        (challenge(403, "other"), 1, "unknown"),
        (Raw(408, b'{"message": "Request Timeout"}'), 1, "unknown"),
        (Raw(413, b"Request body too large", {"content-type": "text/plain"}), 1, "refused"),
        (erred(INVALID), "x", "refused"),
        (rpc_error(INVALID), "x", "refused"),
        (erred(INVALID), 1, "uncertain"),  # from a server that the tool has called
        (rpc_error("The card was charged, but n is odd."), "x", "uncertain"),
        (rpc_error("Unknown tool: add"), 1, "uncertain"),  # it still lists it
    ],
)
async def test_only_what_came_before_the_tool_is_a_refusal(ledger, reply, n, state):
    def add(params, progress):
        return reply

    add.schema = SCHEMA
    contracts = {"add": {"wait": 0.1}}
    async with serving(ledger, Server(add=add), contracts) as gateway, Client(gateway) as client:
        try:
            assert (await client.call_tool("add", {"n": n})).is_error
        except MCPError as error:
            assert error.message.encode() in reply.body
        assert await latest(client) == state


async def test_the_python_sdk_checks_arguments_before_and_output_after(ledger, tmp_path):
    source = program([sys.executable, "-c", ON_THE_PYTHON_SDK], Journal(tmp_path))
    async with fronting(ledger, source) as gateway, Client(gateway) as client:
        assert "validation error" in words(await client.call_tool("add", {"n": "x"}))
        assert await latest(client) == "refused"
        assert (await client.call_tool("add", {"n": "5"})).is_error  # which it takes for 5
        assert await latest(client) == "uncertain"
        await client.call_tool("drop")
        assert words(await client.call_tool("drop", {"again": True})) == "Unknown tool: drop"
        assert await latest(client) == "refused"


async def test_a_key_stays_free_when_the_typescript_sdk_rejects_the_arguments(ledger, tmp_path):
    source, file = program(official.filesystem(tmp_path), Journal(tmp_path)), tmp_path / "note"
    async with fronting(ledger, source) as gateway, Client(gateway) as client:
        for content in (7, "seven"):
            arguments = {"path": str(file), "content": content}
            result = await client.call_tool("write_file", arguments, meta={"onceward/key": "k"})
            assert ("Input validation error" in words(result)) == (content == 7)
    assert file.read_text() == "seven"


def test_a_schema_that_cannot_be_used_proves_nothing(tmp_path):
    (tmp_path / "schema.json").write_text(json.dumps(SCHEMA))
    reply = text(INVALID) | {"isError": True}
    assert rejections.rejects_arguments(reply, "add", {"n": "x"}, SCHEMA)
    for schema in (None, {"type": 7}, {"$ref": (tmp_path / "schema.json").as_uri()}):
        assert not rejections.rejects_arguments(reply, "add", {"n": "x"}, schema)


@pytest.mark.parametrize("sequel", ["undo", "confirm", "cancel"])
async def test_a_401_does_not_end_what_follows_a_write(ledger, sequel):
    answers = [Raw(401, b""), rpc_error("Expired.", 401, **{"www-authenticate": "Bearer"})]
    acts = []

    def follow(params, progress):
        if answers:
            return answers.pop()
        acts.append(params["arguments"]["as"])
        return done("done")

    server = Server(book=lambda *_: done("booked"), follow=follow)
    names = ["undo"] if sequel == "undo" else ["confirm", "cancel"]
    terms = {name: {"tool": "follow", "arguments": {"as": f"'{name}'"}} for name in names}
    terms |= {} if sequel == "undo" else {"expires_in": 600}
    async with (
        serving(ledger, server, {"book": terms}, workflows=True) as gateway,
        Client(gateway) as client,
    ):
        id = (await client.call_tool("onceward_begin")).structured_content["workflow"]
        await client.call_tool("book", {"onceward_workflow": id})
        ending = "onceward_commit" if sequel == "confirm" else "onceward_abort"
        assert not (await client.call_tool(ending, {"workflow": id})).is_error
        await until(lambda: acts)
    assert (acts, answers) == ([sequel], [])
