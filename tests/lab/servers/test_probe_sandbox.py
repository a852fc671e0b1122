"""Where the probe's calls may go, what they look like, and what bad input gets."""

import json
import sys
import threading
from urllib.parse import parse_qsl

import pytest
from support import liar
from support.liar import ITEM, PROBES, books, serving
from support.probing import probe, save  # noqa: F401

# ruff: noqa: F811

ORDER = {"order": PROBES["order"]}
TAG = {"tag": PROBES["tag"]}


def on(path, answer):
    return lambda request: answer if request.path == path else None


def sent(server, start):
    return [request for request in server.requests if request[1].startswith(start)]


def test_the_sandbox_is_named_on_the_command_line_and_only_once(probe):
    with serving() as server:
        unnamed = probe(ORDER)
        twice = probe(ORDER, "--http", server.url, "--mcp", server.url)
        in_file = probe(ORDER, "--http", server.url, url=server.url)

    assert (unnamed.status, twice.status) == (2, 2) and "Name one sandbox" in unnamed.err
    assert "at url: there is no such setting" in in_file.err and not server.requests


@pytest.mark.parametrize("way", ["--http", "--mcp"])
def test_no_redirect_is_followed_and_no_proxy_is_used(probe, monkeypatch, way):
    with serving() as elsewhere:
        for name in ("http_proxy", "HTTP_PROXY", "ALL_PROXY"):
            monkeypatch.setenv(name, elsewhere.url)
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        for location in (elsewhere.url + "/order", "/moved"):
            with serving(meddle=lambda _, to=location: (307, {}, {"Location": to})) as server:
                ran = probe(ORDER, way, server.url)

            assert ran.status == 1 and "307 is a redirect, which is not followed" in ran.err
            assert server.requests and not sent(server, "/moved") and not elsewhere.requests


@pytest.mark.parametrize(
    ("answer", "why"),
    [("hang up", "RemoteProtocolError"), ((303, {}, {"Location": "/tag"}), "303 is a redirect")],
)
def test_nothing_follows_a_call_that_got_no_answer(probe, answer, why):
    with serving(meddle=on("/order", answer)) as server:
        ran = probe(PROBES, "--http", server.url)

    assert sent(server, "/order") == server.requests[-1:]
    assert ran.status == 1 and ran.having("not tested") == set(ran.findings)
    assert why in ran.evidence("tag idempotent") and "cut short" in ran.err


def test_a_silent_service_is_given_the_contracts_timeout(probe):
    over = threading.Event()

    def stall(request):
        return over.wait(60) and "hang up" if request.path == "/books" else None

    with serving(meddle=stall) as server:
        ran = probe(TAG, "--http", server.url, tools={"tag": {"idempotent": True, "timeout": 0.1}})
        over.set()

    assert ran.status == 1 and "took over 0.1 seconds" in ran.err


def test_a_server_that_dies_is_not_started_again(probe):
    ran = probe(PROBES, "--", sys.executable, liar.__file__, "dies")

    assert ran.status == 1 and "a call of order got no answer" in ran.err
    assert json.loads(ran.out)["calls"] == 2 and not ran.having("established")


def test_the_number_of_calls_is_bounded(probe):
    with serving() as server:
        ran = probe(ORDER, "--http", server.url, "--max-calls", 15)

    assert len(server.shop.calls) == 15 and ran.having("established") == {"order observation"}
    assert ran.status == 1 and "limit of 15 calls" in ran.err


def test_a_reply_past_the_limit_is_refused(probe):
    with serving(meddle=on("/books", (200, "x" * (17 << 20)))) as server:
        server.handle_error = lambda *_: None  # the probe hangs up on it
        ran = probe(TAG, "--http", server.url)

    assert ran.status == 1 and "larger than the limit of 16,777,216 bytes" in ran.err


def test_arguments_fill_the_path_and_then_the_query_or_the_body(probe):
    arguments = {"to": "../a b?#", "n": 7, "ok": True, "meta": {"k": "é&"}, "ids": [1, 2]}
    operations = {
        name: {"method": method, "path": f"/{name}/{{to}}", "body": body}
        for name, method, body in [
            ("q", "DELETE", "json"),
            ("f", "PUT", "form"),
            ("j", "POST", "json"),
        ]
    }
    setup = [{"tool": name, "arguments": arguments} for name in operations]

    def meddle(request):
        return (200, {}) if request.path.startswith("/v1/") else None

    with serving(meddle=meddle) as server:
        operations |= {name: {"method": "GET", "path": "/x"} for name in ("tag", "books")}
        plan, tools = {"tag": TAG["tag"] | {"setup": setup}}, {"tag": {"idempotent": True}}
        probe(plan, "--http", server.url + "/v1/", operations=operations, tools=tools)

    [query], [form], [document] = (sent(server, f"/v1/{name}/..%2Fa%20b%3F%23") for name in "qfj")
    pairs = [("n", "7"), ("ok", "true"), ("meta[k]", "é&"), ("ids", "1"), ("ids", "2")]
    assert parse_qsl(query[1].partition("?")[2]) == parse_qsl(form[3].decode()) == pairs
    assert json.loads(document[3]) | {"to": "../a b?#"} == arguments and b"to" not in document[3]
    assert (query[0], query[3], form[0]) == ("DELETE", b"", "PUT")


@pytest.mark.parametrize("value", ["..", "", None, ["a"]])
def test_an_argument_cannot_change_which_path_is_called(probe, value):
    operations = {"tag": {"method": "POST", "path": "/tag/{item}"}}
    with serving() as server:
        plan = {"tag": TAG["tag"] | {"arguments": {"item": value}}}
        ran = probe(plan, "--http", server.url, operations=operations)

    assert "needs a text or a number for item" in ran.evidence("tag idempotent")
    assert {request[1] for request in server.requests} == {"/.well-known/onceward", "/books"}


@pytest.mark.parametrize("path", ["http://127.0.0.1/x", "//127.0.0.1/x", "@x/", "/../x", "/%2e%2e"])
def test_a_published_path_cannot_leave_the_origin(probe, path):
    published = liar.description()
    published["operations"]["order"]["path"] = path
    with serving(meddle=on("/.well-known/onceward", (200, published))) as server:
        ran = probe(ORDER, "--http", server.url)

    assert "at operations.order.path: it must be a path" in ran.err and len(server.requests) == 1


def test_a_credential_comes_from_the_environment_and_is_not_shown(probe, monkeypatch):
    monkeypatch.setenv("SHOP_TOKEN", "sk_very_secret")

    def meddle(request):
        return (401, request.headers["Authorization"]) if request.path == "/tag" else None

    with serving(meddle=meddle) as server:
        ran = probe(TAG, "--http", server.url, "--header", "Authorization: Bearer ${SHOP_TOKEN}")

    assert {request[2]["Authorization"] for request in server.requests} == {"Bearer sk_very_secret"}
    assert "Bearer ***" in ran.evidence("tag idempotent") and "secret" not in ran.out + ran.err


@pytest.mark.parametrize(
    ("arguments", "why"),
    [
        (["--header", "A: ${NO_SUCH_VARIABLE}"], "NO_SUCH_VARIABLE, which is not set"),
        (["--header", "A: secret\r\nB: c"], "it takes 'Name: value'"),
        (["--header", "idempotency-key: secret"], "sets idempotency-key itself"),
        (["--http", "http://me:secret@127.0.0.1:{port}"], "Use --header"),
        (["--http", "127.0.0.1:{port}"], "must be http:// or https://"),
        (["--http", "http://127.0.0.1:{port}/?secret"], "has no query"),
        (["--contracts", "nonesuch"], "no file, nor one of the shipped"),
    ],
)
def test_bad_options_send_nothing(probe, arguments, why):
    with serving() as server:
        arguments = [word.replace("{port}", str(server.server_port)) for word in arguments]
        ran = probe(ORDER, "--http", server.url, *arguments)

    assert ran.status and why in ran.err and "secret" not in ran.err and not server.requests


@pytest.mark.parametrize(
    ("plan", "why"),
    [
        ({}, "at probes: Dictionary should have at least 1 item"),
        ({"order": {"arguments": ITEM}}, "at probes.order: a write needs observe"),
        (
            {"order": {"observe": books("net[")}},
            "at probes.order.observe.value: it is not JMESPath",
        ),
        ({"order": {"observe": books("net") | {"value": "`1`"}}}, "it must look at reply"),
        ({"books": {"observe": books("net")}}, "cannot be observed by calling books itself"),
        ({"price": {"beside": "order"}}, "which is no write of this plan"),
        (ORDER | {"price": {"beside": "order", "lag": 1}}, "a read has no lag"),
        (ORDER | {"ordre": PROBES["order"]}, "calls ordre, which the sandbox lacks"),
        (ORDER | {"price": PROBES["order"]}, "price is read_only, so its probe needs beside"),
    ],
)
def test_a_bad_plan_causes_no_effect(probe, plan, why):
    with serving() as server:
        ran = probe(plan, "--http", server.url)

    assert ran.status == 1 and why in ran.err and not server.shop.calls


def test_a_tool_with_nothing_to_test_is_not_called(probe):
    with serving() as server:
        ran = probe({"refund": PROBES["order"]}, "--http", server.url)

    assert "promises anything" in ran.evidence("refund contract") and not server.shop.calls
    assert ran.evidence("order lookup") == "the plan has no probe for it"


def test_a_command_that_is_no_server_is_one_message(probe, tmp_path):
    missing = probe(ORDER, "--", tmp_path / "nothing")
    script = "import os, sys; sys.exit('\\x1b[2J' + os.environ.get('ONCEWARD_HOME', 'unset'))"
    failing = probe(ORDER, "--", sys.executable, "-c", script)

    assert missing.status == failing.status == 1 and "No such file" in missing.err
    assert failing.err.endswith("It wrote: \\x1b[2Junset\n") and failing.err.count("\n") == 1


def test_the_table_keeps_a_services_words_as_text(probe):
    def meddle(request):
        if request.path == "/reserve":
            request.wfile.write(b"HTTP/1.1 400 No\r\nContent-Length: 13\r\n\r\n\x1b[2J[red]\nno!")
            return "hang up"

    with serving("tag piles up", meddle) as server:
        ran = probe(TAG | {"reserve": PROBES["reserve"]}, "--http", server.url, table=True)

    lines = [" ".join(line.split()) for line in ran.out.splitlines()]
    assert lines[0] == "Tool Property Verdict Evidence" and "A probe cannot show" in lines
    assert lines[2].startswith("tag idempotent refuted a repeat under the same id took effect")
    assert "\\x1b[2J[red]\\nno!" in lines[3] and "\x1b" not in ran.out
    assert ran.status == 1 and lines[-1].startswith("1 established, 1 refuted, ")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_plan_saved_on_windows_is_read_alike(probe, tmp_path, encoding):
    text = json.dumps({"format": 1, "probes": TAG}, indent=2)
    (plan := tmp_path / "windows.json").write_text(text, encoding, newline="\r\n")
    with serving() as server:
        assert "tag idempotent" in probe(plan, "--http", server.url).having("established")
