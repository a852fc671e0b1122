"""`onceward census --registry`. The registry and all its servers are the test's, on loopback."""

import contextlib
import csv
import json
import signal
import sqlite3
import ssl
import subprocess
import threading
from ipaddress import ip_address, ip_network
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import httpx2
import pytest
from support import listers
from support.commands import ONCEWARD
from support.in_process import refusal, report, run
from support.listers import HARMLESS, Web, lists, saved, status, tool
from support.programs import need
from support.waiting import until

from onceward._lab.audit import registry as registries
from onceward._lab.audit import web as wire
from onceward._lab.audit.addresses import permitted

TOOLS = [tool("look", readOnlyHint=True), tool("odd", readOnlyHint="yes")]
OURS = ("--allow", "127.0.0.1")
LIST = "/v0.1/servers"


@pytest.fixture
def web(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with Web() as web:
        yield web


@pytest.fixture
def hub():
    with Web() as hub:
        yield hub


def entry(name, url=None, **official):
    remotes = [{"type": "streamable-http", "url": url}] if url else []
    meta = {"io.modelcontextprotocol.registry/official": official}
    return {"server": {"name": name, "remotes": remotes}, "_meta": meta}


def paged(entries):
    """Three to a page."""

    def route(request):
        start = int(parse_qs(urlsplit(request.path).query).get("cursor", ["0"])[0])
        more = {"nextCursor": str(start + 3)} if start + 3 < len(entries) else {}
        page = {"servers": entries[start : start + 3], "metadata": more}
        request.respond(200, [json.dumps(page).encode()])

    return route


def census(hub, entries):
    hub.add(LIST, paged(entries))
    return "census", "--registry", hub.url


def healthy(web, count):
    return [entry(f"s{n}", web.add(f"/{n}", lists(TOOLS))) for n in range(count)]


def outcomes(found):
    names = ("reached", "failed", "timed_out", "refused", "pending")
    assert found["servers"] == sum(found[name] for name in names)
    return {name: found[name] for name in names if found[name]}


def test_each_remote_server_is_asked_once_at_its_latest_version(hub, web):
    never = web.add("/never", lists(TOOLS))
    entries = [
        entry("a", never, isLatest=False),
        entry("a", web.add("/a", lists(TOOLS, "new")), isLatest=True),
        entry("b", web.add("/b", lists(TOOLS * 2))),
        entry("a", never, isLatest=False),
        entry("empty", web.add("/empty", lists([]))),
        entry("locked", web.add("/locked", status(401))),
        entry("template", web.url + "/{tenant}"),
        entry("file", "file:tools.json"),
        entry("package"),
        entry("gone", never, status="deleted"),
        {"server": {"name": 7}},
        None,
    ]

    found = report(*census(hub, entries), *OURS, "--csv", "out.csv")

    assert outcomes(found) == {"reached": 3, "failed": 3}
    assert (found["tools"], found["any_hint"], found["malformed"], found["empty"]) == (6, 3, 3, 1)
    assert found["registry"] == {"entries": 12, "unreadable": 2, "no_remote": 2}
    assert (web.listings("/a"), web.listings("/never")) == (1, 0)
    assert web.methods <= HARMLESS
    rows = csv.DictReader(Path("out.csv").read_text("utf-8-sig").splitlines())
    assert "HTTP 401" in {row["server"]: row["why"] for row in rows}["locked"]
    snapshot = saved(Path("snapshot.json"), entries)
    assert report("census", "--registry", snapshot, *OURS) == found


def test_a_silent_server_times_out_and_is_asked_again_only_on_request(hub, web):
    entries = [*healthy(web, 1), entry("slow", web.add("/slow", listers.silent))]
    command = (*census(hub, entries), *OURS, "--state", "state")
    run(*command, "--limit", 1)

    assert "2 servers: 1 reached, 1 timed out." in run(*command, "--timeout", 0.5).stdout
    web.add("/slow", lists(TOOLS))
    assert outcomes(report(*command)) == {"reached": 1, "timed_out": 1}
    assert outcomes(report(*command, "--retry")) == {"reached": 2}
    assert web.listings("/0") == 1


def test_as_many_are_asked_at_once_as_it_is_told(hub, web):
    together, inside, counts = threading.Barrier(3, timeout=20), set(), []

    def route(request):
        if request.message.get("method") == "server/discover":
            inside.add(request.path)
            counts.append(len(inside))
            together.wait()
        else:
            inside.discard(request.path)
        lists(TOOLS, "new")(request)

    entries = [entry(f"s{n}", web.add(f"/{n}", route)) for n in range(9)]

    assert outcomes(report(*census(hub, entries), *OURS, "--concurrency", 3)) == {"reached": 9}
    assert max(counts) == 3


async def test_a_killed_census_goes_on_without_asking_anyone_twice(hub, web):
    entries = healthy(web, 5)
    web.add("/3", listers.silent)
    command = [ONCEWARD, *census(hub, entries), *OURS, "--state", "state", "--concurrency", "1"]
    with subprocess.Popen(command) as first:
        try:
            await until(lambda: any(request.path == "/3" for request in web.requests), 90)
            assert "another census is using it" in refusal(*command[1:])
        finally:
            first.kill()
    web.add("/3", lists(TOOLS))

    found = json.loads(subprocess.check_output([*command, "--json"]))

    assert (outcomes(found), found["tools"]) == ({"reached": 5}, 10)
    assert [web.listings(f"/{n}") for n in range(5)] == [1] * 5
    assert len(hub.requests) == 2


async def test_ctrl_c_stops_it_and_counts_against_no_server(hub, web):
    snapshot = saved(Path("snapshot.json"), healthy(web, 2000))
    command = ["census", "--registry", snapshot, *OURS, "--state", "state"]
    with subprocess.Popen([ONCEWARD, *command], stderr=subprocess.PIPE) as running:
        await until(lambda: len(web.requests) > 200, 90)
        running.send_signal(signal.SIGINT)
        assert b"Traceback" not in running.communicate()[1]
        assert running.returncode == 130

    found = json.loads(subprocess.check_output([ONCEWARD, *command, "--limit", "0", "--json"]))

    assert outcomes(found).keys() == {"reached", "pending"}
    assert found["pending"] > 1000


def test_a_registry_that_fails_midway_is_read_on_from_there(hub, web):
    entries = healthy(web, 5)
    command = (*census(hub, entries), *OURS, "--state", "state")
    hub.add(LIST, lambda r: (status(503) if "cursor" in r.path else paged(entries))(r))

    assert "HTTP 503" in refusal(*command)
    hub.add(LIST, paged(entries))

    assert outcomes(report(*command, "--limit", 2)) == {"reached": 2, "pending": 3}
    assert ["cursor" in request.path for request in hub.requests] == [False, True, True]


def test_a_registry_is_bounded(hub, web, monkeypatch):
    command = census(hub, [entry("package")] * 30)
    monkeypatch.setattr(registries, "MOST_PAGES", 5)
    assert "limit of 5 pages" in refusal(*command)
    monkeypatch.setattr(registries, "MOST_ENTRIES", 7)
    assert "limit of 7 entries" in refusal(*command)
    circle = json.dumps({"servers": [], "metadata": {"nextCursor": "again"}}).encode()
    hub.add(LIST, lambda request: request.respond(200, [circle]))
    assert "repeats" in refusal(*command)
    hub.add(LIST, listers.flood("application/json"))
    assert "16,777,216 bytes" in refusal(*command)
    hub.add(LIST, listers.silent)
    assert "within 0.3 s" in refusal(*command, "--timeout", 0.3)


def test_a_state_file_of_anything_else_is_left_alone(hub, web):
    command = census(hub, [])
    run(*command, "--state", "state")
    Path("notes").write_text("my notes\n" * 100)
    with contextlib.closing(sqlite3.connect("other")) as other:
        other.execute("CREATE TABLE mine (x)")
    before = [Path(name).read_bytes() for name in ("notes", "other")]

    assert "another registry" in refusal("census", "--registry", web.url, "--state", "state")
    assert "not a database" in refusal(*command, "--state", "notes")
    assert "not the state of a census" in refusal(*command, "--state", "other")
    assert [Path(name).read_bytes() for name in ("notes", "other")] == before


def test_loopback_is_refused_by_default_however_it_is_written(hub, web):
    web.add("/", lists(TOOLS))
    hosts = ("127.0.0.1", "localhost", "[::ffff:127.0.0.1]")
    entries = [entry(host, f"http://{host}:{web.port}/") for host in hosts]

    assert outcomes(report(*census(hub, entries), exits=1)) == {"refused": 3}
    assert web.connections == 0


def test_no_redirect_or_proxy_leads_to_another_address(hub, web, monkeypatch):
    with Web("127.0.0.2") as inner:
        monkeypatch.setenv("http_proxy", inner.url)
        monkeypatch.setenv("no_proxy", "")
        away = status(307, location=inner.add("/", lists(TOOLS)))
        entries = [*healthy(web, 1), entry("away", web.add("/away", away)), entry("in", inner.url)]
        command = (*census(hub, entries), *OURS)

        assert outcomes(report(*command)) == {"reached": 1, "failed": 1, "refused": 1}
        hub.add(LIST, away)
        assert "not followed" in refusal(*command)
        assert inner.connections == 0


def answering(monkeypatch, *answers):
    """The name server.test has these answers in turn, with no real lookup."""
    turns = iter(answers)

    async def resolve(host):
        return [*map(ip_address, next(turns, answers[-1]) if host == "server.test" else [host])]

    monkeypatch.setattr(wire, "resolve", resolve)


def test_it_connects_to_the_address_that_it_checked(hub, web, monkeypatch):
    answering(monkeypatch, ["127.0.0.2", "127.0.0.1"], ["127.0.0.2"])
    web.add("/mcp/", lists(TOOLS))
    web.add("/mcp", status(307, location="/mcp/"))
    command = (*census(hub, [entry("named", f"http://server.test:{web.port}/mcp")]), *OURS)
    with Web("127.0.0.2", web.port) as inner:
        assert outcomes(report(*command)) == {"reached": 1}
        assert outcomes(report(*command, exits=1)) == {"refused": 1}
        assert inner.connections == 0
    assert {request.headers["Host"] for request in web.requests} == {f"server.test:{web.port}"}


def test_a_certificate_is_checked_against_the_name_in_the_url(hub, web, monkeypatch):
    options = "req -x509 -newkey ed25519 -nodes -keyout key -out cert -subj /CN=server.test"
    names = ("-addext", "subjectAltName=DNS:server.test")
    subprocess.run([need("openssl"), *options.split(), *names], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain("cert", "key")
    monkeypatch.setenv("SSL_CERT_FILE", "cert")
    monkeypatch.setattr(wire, "_tls", httpx2.create_ssl_context)
    answering(monkeypatch, ["127.0.0.1"])
    with Web(tls=tls) as secure:
        secure.add("/", lists(TOOLS))
        entries = [entry(h, f"https://{h}:{secure.port}/") for h in ("server.test", "127.0.0.1")]

        run(*census(hub, entries), *OURS, "--csv", "out.csv")

    rows = {row[0]: row for row in csv.reader(Path("out.csv").read_text("utf-8-sig").splitlines())}
    assert rows["server.test"][1] == "reached"
    assert "certificate" in rows["127.0.0.1"][-1]


def test_which_addresses_are_public():
    """A pure function: nothing here is looked up or connected to."""
    private = """0.0.0.0 10.1.2.3 100.64.0.1 127.8.8.8 169.254.169.254 172.16.0.1 192.168.1.1
        192.0.0.192 168.63.129.16 198.18.0.1 224.0.0.1 240.0.0.1 255.255.255.255 :: ::1 fe80::1
        fec0::1 fd00::1 ff0e::1 ::ffff:10.0.0.1 ::10.0.0.1 64:ff9b::10.0.0.1
        2002:a00:1::1 2001::1"""
    public = ["8.8.8.8", "172.32.0.1", "2606:4700::1", "64:ff9b::8.8.8.8"]
    addresses = [*private.split(), *public]

    assert [a for a in addresses if permitted(ip_address(a), [])] == public
    allowed = [ip_network("10.0.0.0/8")]
    assert [a for a in addresses if permitted(ip_address(a), allowed)] == ["10.1.2.3", *public]
