"""A write gets exactly the arguments that were given, or is not sent."""

import contextlib
import json
import subprocess
from decimal import Decimal

import httpx
import mcp_types as types
import pytest
from mcp import Client
from support import gateways
from support.raw_mcp import Raw, Server, done, serving, words

from onceward._contracts import exact
from onceward._mcp import wire

META = {types.PROTOCOL_VERSION_META_KEY: "2026-07-28", types.CLIENT_CAPABILITIES_META_KEY: {}}
HEADERS = {
    "accept": "application/json, text/event-stream",
    "content-type": "application/json",
    "mcp-protocol-version": "2026-07-28",
    "mcp-method": "tools/call",
    "mcp-name": "put",
}
LOSSY = {
    b'"caf\xe9"': exact.NOT_UTF8,
    rb'"\ud83d"': exact.HALF_PAIR,
    rb'{"\udc00": 1}': exact.HALF_PAIR,
    b"0.1234567890123456789": exact.NUMBER,
    b"9007199254740993.0": exact.NUMBER,
    b"1e400": exact.NUMBER,
    b"1e-400": exact.NUMBER,
    b"1e99999999999999999999999": exact.NUMBER,
    b"NaN": exact.NUMBER,
    b'{"to": "ann", "to": "bob"}': exact.TWICE,
}
EXACT = [
    '"café \ufffd \u2028 😀 e\u0301"'.encode(),
    rb'"\ud83d\ude00 \\ud83d \u0000\r\n"',
    b"[123456789012345678901234567890, -9007199254740993]",
    b"[19.90, 1e22, 5e-324, 0.30000000000000004]",
    b'{"b": null, "a": {"": []}}',
]


def call(value):
    params = b'{"name": "put", "arguments": {"value": %b}, "_meta": %b}'
    params %= (value, json.dumps(META).encode())
    return b'{"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": %b}' % params


@contextlib.contextmanager
def door(kind, config, folder):
    """Gives what sends a message's bytes, and returns the reply."""
    if kind == "http":
        with gateways.over_http(folder / "log", "--config", config) as gateway:
            yield lambda raw: httpx.post(
                gateway.url, content=iter([raw[:40], raw[40:]]), headers=HEADERS, timeout=60
            ).json()
        return

    def exchange(raw):
        gateway.stdin.write(raw + b"\n")
        gateway.stdin.flush()
        return json.loads(gateway.stdout.readline())

    command = [gateways.ONCEWARD, "mcp", "--config", config]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as gateway:
        yield exchange


@pytest.mark.parametrize("kind", ["stdio", "http"])
def test_arguments_pass_exactly_or_not_at_all(ledger, tmp_path, kind):
    server = Server(put=lambda *_: done("put"))
    with (
        server.listening() as url,
        door(kind, gateways.config_file(tmp_path, {"shop": {"url": url}}), tmp_path) as exchange,
    ):
        for value, flaw in LOSSY.items():
            assert flaw in exchange(call(value))["error"]["message"]
        assert server.bodies == []
        for value in EXACT:
            assert exchange(call(value))["result"]["content"][0]["text"] == "put"
            got = json.loads(server.bodies.pop(), parse_float=Decimal)["params"]["arguments"]
            assert got == {"value": json.loads(value, parse_float=Decimal)}


def test_an_answer_that_cannot_be_kept_is_not_passed_to_the_server():
    answer = b'{"jsonrpc": "2.0", "id": 3, "result": {"content": {"to": "caf\xe9"}}}'
    passed = json.loads(wire.from_client(answer))
    assert "result" not in passed and exact.NOT_UTF8 in passed["error"]["message"]


def replying(data, kind="application/json"):
    result = b'{"resultType": "complete", "content": [],\n"structuredContent": {"v": %b}}' % data
    body = b'{"jsonrpc": "2.0", "id": ID, "result": %b}' % result
    if kind == "text/event-stream":
        body = b": hello\r\n\r\ndata: %b\r\n\r\n" % body.replace(b"\n", b"\r\ndata: ")
    return Raw(200, body, {"content-type": kind})


@pytest.mark.parametrize("kind", ["application/json", "text/event-stream"])
async def test_a_client_is_told_when_a_reply_is_not_exact(ledger, kind):
    replies = []
    server = Server(get=lambda *_: replies.pop())
    async with serving(ledger, server) as gateway, Client(gateway) as client:
        for value, flaw in LOSSY.items():
            replies.append(replying(value, kind))
            assert flaw in words(await client.call_tool("get"))
        for value in EXACT:
            replies.append(replying(value, kind))
            result = await client.call_tool("get")
            assert (result.content, result.structured_content) == ([], {"v": json.loads(value)})


@pytest.mark.parametrize(
    ("reply", "undone_with"),
    [
        (replying(b'{"id": "caf\xe9"}'), None),
        (replying(b'{"id": 0.1234567890123456789}'), None),
        (replying(b'{"id": "a", "id": "b"}'), None),
        (done('{"v": {"id": 0.1234567890123456789}}'), None),
        (replying(b'{"id": "a", "note": "caf\xe9", "rate": 0.1234567890123456789}'), "a"),
        (replying(b'{"id": 19.90}'), 19.9),
    ],
)
async def test_an_undo_gets_no_changed_value(ledger, reply, undone_with):
    undos = []

    def remove(params, progress):
        undos.append(params["arguments"]["id"])
        return done("removed")

    server = Server(put=lambda *_: reply, remove=remove)
    contracts = {"put": {"undo": {"tool": "remove", "arguments": {"id": "result.json.v.id"}}}}
    async with (
        serving(ledger, server, contracts, workflows=True) as gateway,
        Client(gateway) as client,
    ):
        id = (await client.call_tool("onceward_begin")).structured_content["workflow"]
        assert not (await client.call_tool("put", {"onceward_workflow": id})).is_error
        aborted = await client.call_tool("onceward_abort", {"workflow": id})
    assert undos == ([undone_with] if undone_with else [])
    assert ("not known exactly" in words(aborted)) == (undone_with is None)


async def test_a_lookup_whose_text_was_lost_proves_no_absence(ledger):
    server = Server(put=lambda *_: Raw(502, b""), get=lambda *_: replying(b'["caf\xe9"]'))
    listed = "contains(reply.json.v, args.name)"
    lookup = {"tool": "get", "arguments": {}, "found": listed, "absent": f"!({listed})"}
    contracts = {"put": {"lookup": lookup, "settles_in": 0.01, "wait": 1}}
    async with serving(ledger, server, contracts) as gateway, Client(gateway) as client:
        held = await client.call_tool("put", {"name": "café"})
    assert held.meta["onceward/state"] == "held"
    names = [json.loads(body)["params"]["name"] for body in server.bodies]
    assert names.count("put") == 1 and "get" in names
