"""The client against a site that misbehaves, and the file that it takes its key from."""

import asyncio
import contextlib
import json
import re
import subprocess
import sys
import time

import pytest
from support.site import saved

import onceward as ow
from onceward._core.messaging import wire
from onceward.client import Client, _effect

CREDENTIAL = wire.Credential("east", "a-ledger", 1, bytes(range(32)))
URL = "http://127.0.0.1:1"


@pytest.fixture
def file(tmp_path):
    return saved(CREDENTIAL, tmp_path / "east.json")


def sealed(request, payload=None, kind="receipt", credential=CREDENTIAL, upon=None):
    answer = wire.answer(request, kind, payload or {"id": "msg-1"}, "an-event", 0)
    return 200, wire.dump(credential.seal(answer, upon or request.payload_digest))


@contextlib.asynccontextmanager
async def pretending(file, *answers, **options):
    """A client, and the requests that reach a site which answers with these, and then properly."""
    requests, answers = [], list(answers)

    async def serve(reader, writer):
        head = await reader.readuntil(b"\r\n\r\n")
        length = int(re.search(rb"(?i)content-length: (\d+)", head)[1])
        requests.append(request := wire.parse(await reader.readexactly(length)))
        status, body, *headers = (answers.pop(0) if answers else sealed)(request)
        lines = [f"HTTP/1.1 {status} ", "Connection: close", *headers, "", ""]
        writer.write("\r\n".join(lines).encode() + body)
        writer.close()

    async with await asyncio.start_server(serve, "127.0.0.1", 0) as server:
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        async with Client(url, file, **options) as client:
            yield client, requests


def away(request):
    return 503, b""


NO_RECEIPTS = {
    "another key": lambda r: sealed(r, credential=CREDENTIAL._replace(key=bytes(32))),
    "another message's": lambda r: sealed(r, upon="v1:" + "0" * 64),
    "changed": lambda r: (200, sealed(r)[1].replace(b"msg-1", b"msg-2")),
    "a reply": lambda r: sealed(r, kind="reply"),
    "its own message": lambda r: (200, wire.dump(r)),
    "a page": lambda r: (200, b"<html>"),
    "a bare 202": lambda r: (202, b"[]"),
    "an unknown code": lambda r: (418, b'{"error": "teapot", "message": 1}'),
    "endless": lambda r: (200, sealed(r)[1] + b" " * wire.MAX_REPLY),
}


@pytest.mark.parametrize("answer", NO_RECEIPTS.values(), ids=NO_RECEIPTS)
async def test_only_a_verified_receipt_counts(file, answer):
    async with pretending(file, answer, patience=0) as (client, requests):
        with pytest.raises(ow.Unavailable, match="outcome is unknown"):
            await client.send("billing", 1, key="7")

        assert (await client.send("billing", 1, key="7")).id == "msg-1"
        assert requests[0] == requests[1]


async def test_it_follows_no_redirect(file):
    async with pretending(file, lambda _: (307, b"", "Location: /elsewhere")) as (client, requests):
        with pytest.raises(ow.Misconfigured, match="redirects"):
            await client.send("billing", 1, key="7")

    assert len(requests) == 1


async def test_a_proxys_own_refusal_of_a_size_is_final(file):
    async with pretending(file, lambda _: (413, b"<html>")) as (client, _):
        with pytest.raises(ow.Invalid, match="too large"):
            await client.send("billing", 1, key="7")


async def test_it_waits_as_long_as_it_is_told_to_or_gives_up(file):
    times = []

    def later(when):
        return lambda _: times.append(time.monotonic()) or (429, b"", f"Retry-After: {when}")

    async with pretending(file, later(1), later("Fri, 01 Jan 2100 00:00:00 GMT")) as (client, _):
        with pytest.raises(ow.Unavailable, match="HTTP 429"):
            await client.send("billing", 1, key="7")

    assert len(times) == 2 and times[1] - times[0] >= 1


async def test_it_waits_out_a_hold_only_if_that_is_the_sites_fault(file):
    held = 202, b'{"arrival": "arrival-1", "reason": "why"}'
    async with pretending(file, lambda _: held, lambda _: (*held, "Retry-After: 0")) as (client, _):
        with pytest.raises(ow.Held):
            await client.send("billing", 1, key="7")

        assert await client.send("billing", 1, key="7")


async def test_a_place_in_doubt_is_never_sealed_twice(file):
    async with pretending(file, away, sealed, away, away, patience=0) as (client, requests):
        client.begin_session("billing", 10)
        for key in "aabbcd":
            with contextlib.suppress(ow.Unavailable):
                await client.send("billing", 1, key=key, ordered=True)

    places = [(r.effect_id, r.session_epoch, r.log_id) for r in requests]
    assert places == [("a", 10, 1)] * 2 + [("b", 10, 2), ("b", 11, 1), ("c", 12, 1), ("d", 12, 2)]
    assert requests[0] == requests[1]


async def test_leave_that_comes_late_is_not_used(file, monkeypatch):
    clock, calls = [0], []
    elapsed = _effect.elapsed
    monkeypatch.setattr(_effect, "elapsed", lambda: elapsed() + clock[0])

    def leave(request):
        clock[0] += 6
        terms = {"effect_id": "e", "attempt": 1, "send_as": "e", "start_within": 5}
        return sealed(request, {"state": "send", **terms}, "reply")

    async with pretending(file, leave, away, patience=0) as (client, requests):
        with pytest.raises(ow.Held, match="not recorded yet"):
            await client.effect("charge", calls.append, key=7)

    assert not calls and json.loads(requests[1].payload)["seen"] == "not_sent"


@pytest.mark.parametrize(
    "payload", [float("nan"), object(), "\ud800", "x" * (1 << 20)], ids=lambda v: type(v).__name__
)
async def test_a_bad_payload_is_not_sent(file, payload):
    async with pretending(file) as (client, requests):
        with pytest.raises(ow.Invalid, match="payload"):
            await client.send("billing", payload, key="7")

    assert not requests


@pytest.mark.parametrize("wrong", [{"timeout": None}, {"args": [1]}, {"key": ["7"]}], ids=str)
async def test_a_bad_effect_is_not_begun(file, wrong):
    async with pretending(file) as (client, requests):
        with pytest.raises(ow.Invalid, match=next(iter(wrong))):
            await client.effect("charge", asyncio.sleep, **{"key": 7} | wrong)

    assert not requests


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
async def test_a_credential_as_windows_saves_it(file, encoding):
    file.write_bytes(
        json.dumps(CREDENTIAL.written(), indent=2).replace("\n", "\r\n").encode(encoding)
    )

    async with pretending(file) as (client, _):
        assert await client.send("billing", 1, key="7")


def test_a_bad_credential_is_refused_and_not_quoted(file):
    good = file.read_text()
    for text, cause in [
        (good[:-1], "JSON object"),
        (good.replace('1f"', '1g"'), "64 hexadecimal"),
        (good.replace('"a-ledger"', '"\\ud800"'), '"ledger"'),
        (good.replace('"key_version": 1', '"key_version": 0'), '"key_version"'),
    ]:
        file.write_text(text)
        with pytest.raises(ow.Misconfigured, match=cause) as refusal:
            Client(URL, file)
        assert "000102" not in str(refusal.value)
    file.chmod(0o640)
    for path, cause in [(file, "chmod 600"), (file.parent, "not a file"), ("none", "No such file")]:
        with pytest.raises(ow.Misconfigured, match=cause):
            Client(URL, path)


@pytest.mark.parametrize(
    "url", ["site.invalid:80", "ftp://site.invalid", "https://a:secret@", "http://site.invalid"]
)
def test_an_unusable_or_unprotected_url_is_refused(file, url):
    with pytest.raises(ow.Invalid, match=r"must look like|Use https") as refusal:
        Client(url, file)

    assert "secret" not in str(refusal.value)


def test_it_needs_no_extra():
    code = "import sys, onceward.client; sys.exit(bool({'fastapi', 'uvicorn'} & {*sys.modules}))"

    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
