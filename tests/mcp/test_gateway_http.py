"""One gateway over HTTP, in front of several servers and shared by several clients."""

import asyncio
import contextlib
import json
import os
import ssl
import subprocess
import sys
from types import SimpleNamespace

import httpx
import httpx2
import mcp_types as types
import pytest
from mcp import MCPError
from mcp.client.streamable_http import streamable_http_client
from support import gateways
from support.gateways import NEW, OLD, Journal, Person, fixture, said
from support.programs import need
from support.waiting import until

pytestmark = pytest.mark.filterwarnings("ignore::mcp.MCPDeprecationWarning")

SERVER = fixture("gateway_server")
TOKENS = {"ann": "a" * 20, "bob": "b" * 20}
HELLO = {
    "jsonrpc": "2.0",
    "id": 1,
    "method": "initialize",
    "params": {
        "protocolVersion": "2025-11-25",
        "capabilities": {},
        "clientInfo": {"name": "test", "version": "1"},
    },
}
# As reads, so that two clients' calls are at the server at once.
AT_ONCE = {"READS": "work interview"}


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gateway")
    journal = Journal(folder)
    home = {"ONCEWARD_HOME": str(folder / "home"), "ONCEWARD_DATABASE_URL": "", "SECRET": "kept"}
    (folder / "tokens.json").write_text(json.dumps(TOKENS))

    def child(name, *args, **env):
        env |= {**gateways.PYTHON_PATH, **journal.env, "NAME": name}
        return {"command": SERVER[0], "args": [*SERVER[1:], *args], "env": env}

    env = {**journal.env, "NAME": "web", **AT_ONCE}
    with gateways.listening([*SERVER, "--http", "0", "--old"], folder / "web.log", env) as web:
        servers = {
            "missing": {"command": str(folder / "nothing")},
            "old": child("old", "--old", **AT_ONCE),
            "new": child("new"),
            "web": {"type": "http", "url": web.url},
        }
        options = ("--config", gateways.config_file(folder, servers))
        options += ("--tokens", folder / "tokens.json")
        with gateways.over_http(folder / "gateway.log", *options, env=home) as gateway:
            yield SimpleNamespace(url=gateway.url, journal=journal)
    assert gateway.returncode == 0
    assert "Traceback" not in (folder / "gateway.log").read_text()


def bearer(name):
    return {"Authorization": f"Bearer {TOKENS[name]}"}


@contextlib.asynccontextmanager
async def joined(site, person):
    async with (
        httpx2.AsyncClient(headers=bearer(person.name), timeout=None) as http,
        person.client(streamable_http_client(site.url, http_client=http)) as client,
    ):
        await client.list_tools()  # which tells it what to put in headers
        yield client


def post(url, headers, body=HELLO, **options):
    headers = {"Accept": "application/json, text/event-stream", **headers}
    return httpx.post(url, json=body, headers=headers, timeout=60, **options)


@pytest.mark.parametrize("mode", [OLD, NEW])
async def test_names_and_resources_lead_to_their_servers(site, mode):
    async with joined(site, Person("ann", mode)) as client:

        async def all_up():
            names = [tool.name for tool in (await client.list_tools()).tools]
            return {"old__echo", "new__echo", "web__echo", "onceward_status"} <= set(names)

        await until(all_up)
        prompts = [prompt.name for prompt in (await client.list_prompts()).prompts]
        assert prompts == ["old__hello", "new__hello", "web__hello"]
        assert len((await client.list_resources()).resources) == 3
        for name in ("old", "new", "web"):
            assert said(await client.call_tool(f"{name}__echo"))["server"] == name
            prompt = await client.get_prompt(f"{name}__hello")
            assert prompt.messages[0].content.text == f"hello from {name}"
            for uri in (f"doc://{name}", f"row://{name}/7", f"unlisted://{name}"):
                assert (await client.read_resource(uri)).contents[0].text == name
            ref = types.PromptReference(name=f"{name}__hello")
            completed = await client.complete(ref, {"name": "x", "value": ""})
            assert completed.completion.values == [name]
        assert site.journal.count("read old row://web/7") == 0

        assert "SECRET" not in said(await client.call_tool("new__echo"))["env"]
        down = await client.call_tool("missing__echo")
        assert down.is_error and "No such file" in down.content[0].text
        with pytest.raises(MCPError, match="Unknown tool: echo"):
            await client.call_tool("echo")


async def both_at_once(site, people, tool, tmp_path):
    """Neither call goes on until the other is at the server."""
    go, called = tmp_path / "go", f"called {tool.partition('__')[2]}"
    before = site.journal.count(called)
    async with joined(site, people[0]) as first, joined(site, people[1]) as second:
        calls = [
            client.call_tool(
                tool, {"label": person.name, "until": str(go)}, progress_callback=person.on_progress
            )
            for person, client in zip(people, (first, second), strict=True)
        ]
        results = asyncio.gather(*calls, return_exceptions=True)
        await until(lambda: site.journal.count(called) == before + 2)
        go.touch()
        return await results


@pytest.mark.parametrize("server", ["old", "web"])
async def test_progress_reaches_only_its_own_client(site, tmp_path, server):
    # Both clients choose the same progress token.
    people = Person("ann", OLD), Person("bob", OLD)
    await both_at_once(site, people, f"{server}__work", tmp_path)
    for person in people:
        assert person.progress == [(step, person.name) for step in (1, 2, 3)]
        assert all(entry.startswith(person.name) for entry in person.logs)


async def test_a_question_on_a_calls_own_stream_reaches_its_client(site, tmp_path):
    people = Person("ann", OLD), Person("bob", NEW)
    results = await both_at_once(site, people, "web__interview", tmp_path)
    for person, result in zip(people, results, strict=True):
        assert said(result) == [person.name, f"{person.name}'s model"]
        assert person.asked == [person.name]


async def test_a_question_that_may_be_another_clients_is_refused(site, tmp_path):
    ann, bob = Person("ann", OLD), Person("bob", NEW)
    async with joined(site, ann) as first, joined(site, bob) as second:
        assert said(await second.call_tool("old__interview", {"label": "alone"}))[0] == "bob"

        before, go = site.journal.count("called work"), tmp_path / "go"
        other = asyncio.create_task(first.call_tool("old__work", {"label": "w", "until": str(go)}))
        await until(lambda: site.journal.count("called work") > before)
        with pytest.raises(MCPError, match="cannot tell which client"):
            await second.call_tool("old__interview", {"label": "in company"})
        go.touch()
        await other
    assert (ann.asked, bob.asked) == ([], ["alone"])


async def test_an_abandoned_call_counts_until_the_server_is_started_anew(site):
    ann, bob = Person("ann", OLD), Person("bob", NEW)
    async with joined(site, ann) as first, joined(site, bob) as second:
        before = site.journal.count("called linger")
        other = asyncio.create_task(first.call_tool("old__linger", {}))
        await until(lambda: site.journal.count("called linger") > before)
        cancelled = site.journal.count("cancelled")
        other.cancel()
        await until(lambda: site.journal.count("cancelled") > cancelled)
        with pytest.raises(MCPError, match="cannot tell which client"):
            await second.call_tool("old__interview", {"label": "too soon"})
        assert said(await second.call_tool("old__interview", {"label": "anew"}))[0] == "bob"
    assert (ann.asked, bob.asked) == ([], ["anew"])


async def test_only_its_own_client_can_resume_a_parked_call_and_only_once(site):
    async def round_of(client, **answers):
        return await client.session.call_tool(
            "web__interview", {"label": "parked"}, allow_input_required=True, **answers
        )

    async with joined(site, Person("ann", NEW)) as ann, joined(site, Person("bob", NEW)) as bob:
        asked = await round_of(ann)
        answer = types.ElicitResult(action="accept", content={"name": "x"})
        answers = {
            "request_state": asked.request_state,
            "input_responses": dict.fromkeys(asked.input_requests, answer),
        }
        with pytest.raises(MCPError, match="No call waits"):
            await round_of(bob, **answers)
        (question,) = (await round_of(ann, **answers)).input_requests.values()
        assert question.method == "sampling/createMessage"
        with pytest.raises(MCPError, match="No call waits"):
            await round_of(ann, **answers)


@pytest.mark.parametrize("mode", [OLD, NEW])
async def test_a_write_goes_on_when_its_client_has_left(site, tmp_path, mode):
    go, before = tmp_path / "go", site.journal.count("called work")
    arguments = {"label": f"left-{mode}", "until": str(go)}
    async with joined(site, Person("ann", mode)) as client:
        call = asyncio.create_task(client.call_tool("new__work", arguments))
        await until(lambda: site.journal.count("called work") > before)
        call.cancel()
    go.touch()
    async with joined(site, Person("ann", mode)) as client:
        assert not (await client.call_tool("new__work", arguments)).is_error
    assert site.journal.count("called work") == before + 1
    assert site.journal.count(f"worked left-{mode}") == 1


def test_strangers_web_pages_and_huge_bodies_are_turned_away(site):
    ann = bearer("ann")
    assert post(site.url, {}).status_code == 401
    assert post(site.url, {"Authorization": "Bearer " + "c" * 20}).status_code == 401
    assert post(site.url, {**ann, "Host": "pages.example"}).status_code == 421
    assert post(site.url, {**ann, "Origin": "https://pages.example"}).status_code == 403
    assert post(site.url, ann, {**HELLO, "padding": "x" * (4 << 20)}).status_code == 413
    assert post(site.url + "x", ann).status_code == 404

    session = {"mcp-session-id": post(site.url, ann).headers["mcp-session-id"]}
    ping = {"jsonrpc": "2.0", "id": 2, "method": "ping"}
    assert post(site.url, bearer("bob") | session, ping).status_code == 404
    assert post(site.url, ann | session, ping).status_code == 200


def test_it_serves_tls_with_a_token_from_the_environment(ledger, tmp_path):
    cert, key = tmp_path / "cert.pem", tmp_path / "key.pem"
    request = "req -x509 -newkey ed25519 -nodes -subj /CN=x -addext subjectAltName=IP:127.0.0.1"
    command = [need("openssl"), *request.split(), "-out", cert, "-keyout", key]
    subprocess.run(command, check=True, capture_output=True)
    options = ("--tls-cert", cert, "--tls-key", key, "--", sys.executable, "-c", "")
    env = {"ONCEWARD_MCP_TOKEN": TOKENS["ann"]}
    with gateways.over_http(tmp_path / "log", *options, env=env) as gateway:
        trust = ssl.create_default_context(cafile=cert)
        assert gateway.url.startswith("https://")
        assert post(gateway.url, bearer("bob"), verify=trust).status_code == 401
        assert "onceward" in post(gateway.url, bearer("ann"), verify=trust).text


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as another user")
@pytest.mark.parametrize("host", ["127.0.0.1", "::1"])
def test_with_no_token_only_its_own_user_is_served(ledger, tmp_path, host):
    def status(user):
        command = [need("curl"), "-q", "-s", "-g", "--noproxy", "*", "-o", os.devnull]
        command += ["-w", "%{http_code}", "--json", json.dumps(HELLO), gateway.url]
        command += ["-H", "accept: application/json, text/event-stream"]
        return subprocess.check_output(command, user=user, cwd="/", text=True)

    options = ("--host", host, "--", *SERVER)
    with gateways.over_http(tmp_path / "log", *options, env=Journal(tmp_path).env) as gateway:
        assert [status(user) for user in (0, 65534, 0)] == ["200", "403", "200"]
