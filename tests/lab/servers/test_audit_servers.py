"""`onceward audit` of running servers, which record what they are asked."""

import json
import socket
import subprocess
import sys
import threading

import psutil
import pytest
import uvicorn
from mcp.server.mcpserver import MCPServer
from mcp_types import ToolAnnotations
from support import commands, listers, official
from support.in_process import refusal, report
from support.listers import HARMLESS, Web, lists, saved, status, tool
from support.programs import need

from onceward._mcp.client import link

TOOLS = [
    tool("odd", readOnlyHint="yes", cost=None),
    tool("pay", {"dedupes_for": 86400}),
    {"name": "bare", "annotations": 7},
    tool("look", readOnlyHint=True),
    tool("last", destructiveHint=False),
]


@pytest.fixture
def web():
    with Web() as web:
        yield web


@pytest.fixture
def from_file(tmp_path):
    return report("audit", saved(tmp_path / "tools.json", TOOLS), exits=1)["tools"]


def asked(log):
    pids, methods = zip(*map(str.split, log.read_text().splitlines()), strict=True)
    assert not any(psutil.pid_exists(int(pid)) for pid in pids)
    return methods


@pytest.mark.parametrize("manner", ["old", "new", "brittle"])
def test_a_command_gives_its_raw_pages_and_no_tool_is_called(manner, tmp_path, from_file):
    command, log = listers.command(tmp_path, TOOLS, manner)

    assert report("audit", "--", *command, exits=1)["tools"] == from_file
    assert set(asked(log)) <= HARMLESS
    assert asked(log).count("tools/list") == 3
    assert ("initialize" in asked(log)) == (manner != "new")


@pytest.mark.parametrize("manner", ["old", "new"])
def test_a_url_gives_its_raw_pages_and_no_tool_is_called(manner, web, from_file):
    web.add("/mcp/", lists(TOOLS, manner))
    url = web.add("/mcp", status(307, location="/mcp/"))

    found = report("audit", f"{url}?key=secret", "--header", "Authorization: Bearer t", exits=1)

    assert (found["tools"], found["source"]) == (from_file, url)
    assert web.methods <= HARMLESS
    assert {request.headers["Authorization"] for request in web.requests} == {"Bearer t"}


@pytest.mark.parametrize(("app", "path"), [("streamable_http_app", "mcp"), ("sse_app", "sse")])
def test_a_server_of_the_sdk_on_either_http_transport(app, path):
    shop, calls = MCPServer("shop", log_level="CRITICAL"), []

    @shop.tool(annotations=ToolAnnotations(read_only_hint=True))
    def look() -> None:
        calls.append("look")

    server = uvicorn.Server(uvicorn.Config(getattr(shop, app)(), log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            found = report("audit", f"http://127.0.0.1:{listener.getsockname()[1]}/{path}")
        finally:
            server.should_exit = True
            thread.join()

    assert [(t["name"], t["read_only"]) for t in found["tools"]] == [("look", True)]
    assert calls == []


async def test_the_official_filesystem_server_from_a_real_process(tmp_path):
    done = await commands.run("audit", "--", *official.filesystem(tmp_path))

    (row,) = (line.split() for line in done.stdout.splitlines() if line.startswith("edit_file"))
    assert row[1:8] == ["false", "true", "false", "false", "shipped", "closed-world", "no"]
    assert done.stderr == ""


@pytest.mark.parametrize("name", ["filesystem", "memory", "git"])
def test_a_shipped_contract_fits_its_server(name, tmp_path):
    subprocess.run([need("git"), "init", "-q", tmp_path], check=True)
    command = getattr(official, name)(tmp_path / "graph" if name == "memory" else tmp_path)

    found = report("audit", "--contracts", name, "--", *command)

    assert "file" in {t["contract_source"] for t in found["tools"]}


def test_a_server_that_offers_no_tools_has_none(web):
    assert report("audit", web.add("/", lists([], "toolless")))["tools"] == []


@pytest.mark.parametrize(
    ("route", "cause"),
    [
        (status(401), "HTTP 401"),
        (status(404), "HTTP 404"),
        (status(200, content_type="text/html"), "text/html"),
        (lists([], "circular"), "nextCursor repeats"),
        (lists([], "endless"), "limit of 20 pages"),
        (lists([{"title": "nameless"}]), "no name for tool 1"),
        (listers.flood("application/json"), "limit of 16,777,216 bytes"),
        (listers.flood("text/event-stream"), "limit of 16,777,216 bytes"),
        (listers.compressed, "compressed"),
        (lambda request: request.wfile.write(b"hello\r\n\r\n"), "RemoteProtocolError"),
    ],
)
def test_a_url_that_misbehaves_gets_its_cause(route, cause, web, monkeypatch):
    monkeypatch.setattr(link, "MOST_PAGES", 20)

    message = refusal("audit", web.add("/mcp", route) + "?key=secret")

    assert cause in message
    assert "secret" not in message


@pytest.mark.parametrize("route", [listers.silent, listers.drip])
def test_the_timeout_covers_the_whole_answer(route, web):
    assert "within 0.3 s" in refusal("audit", web.add("/", route), "--timeout", 0.3)


def test_a_redirect_to_another_origin_is_not_followed(web):
    with Web() as other:
        url = web.add("/", status(307, location=other.add("/", lists(TOOLS))))

        assert "not followed" in refusal("audit", url, "--header", "Authorization: Bearer t")
        assert other.connections == 0


@pytest.mark.parametrize(
    ("manner", "timeout", "cause"), [("flood", 60, "16,777,216 bytes"), ("silent", 3, "within 3 s")]
)
def test_a_command_that_misbehaves_is_ended(manner, timeout, cause, tmp_path):
    command, log = listers.command(tmp_path, TOOLS, manner)

    assert cause in refusal("audit", "--timeout", timeout, "--", *command)
    assert set(asked(log)) <= HARMLESS


@pytest.mark.parametrize(("depth", "cause"), [(120, "100 levels"), (300, "recursion limit")])
def test_a_list_that_is_nested_too_deeply_is_refused(depth, cause, tmp_path):
    command, _ = listers.command(tmp_path, [tool("t", deep=json.loads("[" * depth + "]" * depth))])

    assert cause in refusal("audit", "--", *command)


def test_a_command_that_is_missing_or_exits_gets_its_cause(tmp_path):
    assert "cannot be started" in refusal("audit", "--", tmp_path / "absent")
    assert "set a token" in refusal("audit", "--", sys.executable, "-c", "exit('set a token')")


def test_a_command_is_not_told_where_the_ledger_is(monkeypatch):
    monkeypatch.setenv("ONCEWARD_DATABASE_URL", "postgresql://user:secret@/ledger")
    monkeypatch.setenv("SHOP_TOKEN", "its-own")
    script = "import os; exit(str([os.getenv('ONCEWARD_DATABASE_URL'), os.getenv('SHOP_TOKEN')]))"

    assert "[None, 'its-own']" in refusal("audit", "--", sys.executable, "-c", script)


async def test_the_sdk_prints_nothing_of_a_broken_answer(web):
    url = web.add("/", lambda request: request.respond(200, [commands.HOSTILE.encode()]))

    assert (await commands.refusal("audit", url)).isprintable()


@pytest.mark.parametrize("command", ["audit", "census"])
def test_the_missing_extra_is_named(command):
    script = "import sys; sys.modules['mcp'] = None; from onceward._cli import main; main()"

    done = subprocess.run([sys.executable, "-c", script, command, "f"], capture_output=True)

    assert (done.returncode, b" 'mcp<" in done.stderr) == (1, True)
