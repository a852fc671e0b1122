"""The relay on loopback: against a far side that the test plays, and against a real server."""

import asyncio
import contextlib
import dataclasses
import itertools
import json
import re
import subprocess
import sys
import time
from typing import NamedTuple

import pytest
from support.bank import Bank
from support.programs import need
from support.site import add_producer, operating, saved, serving
from support.waiting import reaches, until

import onceward as ow
from onceward._app.host import Host
from onceward._core.messaging import wire
from onceward._core.messaging.message import Letter
from onceward._ledger import schema
from onceward._web.relay import forwarding, pace, running, tls
from onceward.client import Client

RELAY = [sys.executable, "-m", "onceward", "relay"]
CREDENTIAL = wire.Credential("east", "far", 1, bytes(range(32)))
PAY = {"cents": 900}


class Reply(NamedTuple):
    status: int
    body: bytes = b""
    headers: str = ""


def receipt(envelope, credential=CREDENTIAL, kind=wire.RECEIPT):
    answer = wire.answer(envelope, kind, {"id": "msg-far"}, "event", 1)
    return Reply(200, wire.dump(credential.seal(answer, envelope.payload_digest)))


def problem(status, error, headers="", **more):
    body = json.dumps({"error": error, "message": f"It is {error}.", **more}).encode()
    return lambda _: Reply(status, body, headers)


class Far:
    """`answer` makes the reply to an envelope. With None there is none."""

    def __init__(self, credential):
        self.credential, self.answer = credential, receipt
        self.requests, self.times = [], []

    async def serve(self, reader, writer):
        with contextlib.closing(writer), contextlib.suppress(OSError, EOFError):
            head = await reader.readuntil(b"\r\n\r\n")
            length = int(re.search(rb"(?i)content-length: (\d+)", head)[1])
            self.requests.append(envelope := wire.parse(await reader.readexactly(length)))
            self.times.append(time.monotonic())
            if reply := self.answer(envelope):
                fields = f"Connection: close\r\nContent-Length: {len(reply.body)}\r\n"
                head = f"HTTP/1.1 {reply.status} X\r\n{reply.headers}{fields}\r\n"
                writer.write(head.encode() + reply.body)
            await reader.read()

    def has_had(self, count):
        return until(lambda: len(self.requests) >= count)


@pytest.fixture
async def far(tmp_path):
    far = Far(saved(CREDENTIAL, tmp_path / "east.json"))
    async with await asyncio.start_server(far.serve, "127.0.0.1", 0) as server:
        far.url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        yield far


@contextlib.asynccontextmanager
async def relaying(ledger, url, credential, tries=None, timeout=10):
    outlet = forwarding.outlet(Client(url, credential, patience=0), tries, timeout)
    host = Host("relay", ledger.url, False, 10, None)
    try:
        await running.Relay(host).start(["billing"], outlet)
        yield host
    finally:
        await asyncio.wrap_future(host.stop())


def records(ledger, id):
    query = (
        "SELECT route_status FROM onceward.log WHERE effect_id = %s AND destination LIKE 'mes%%'"
    )
    return [kind for (kind,) in ledger.sql(query + " ORDER BY log_id", [id])]


SETBACKS = {
    "no receipt": (lambda _: Reply(200, b'{"ok": true}'), "no envelope"),
    "forged": (lambda e: receipt(e, CREDENTIAL._replace(key=bytes(32))), "does not match"),
    "of another": (lambda e: receipt(e._replace(payload_digest="v1:0")), "does not match"),
    "an echo": (lambda e: Reply(200, wire.dump(e)), "does not match"),
    "a mere reply": (lambda e: receipt(e, kind=wire.REPLY), "does not match"),
    "held": (problem(202, "held", arrival="arrival-0"), "It is held"),
    "5xx": (lambda _: Reply(503), "HTTP 503"),
    "redirect": (lambda _: Reply(307, headers="Location: /else\r\n"), "redirects"),
    "silence": (lambda _: None, "No answer came within"),
}


async def test_only_its_own_sealed_receipt_delivers_a_message(
    app, ledger, far, caplog, monkeypatch
):
    monkeypatch.setattr(pace, "BACKOFF", pace.BACKOFF._replace(longest=0.02))
    monkeypatch.setattr(pace, "QUIET_FOR", 0)
    far.answer = lambda _: None
    id = await app.send("billing", PAY, key="7")
    async with relaying(ledger, far.url, far.credential, tries=1, timeout=0.5):
        for name, (far.answer, why) in SETBACKS.items():
            await far.has_had(len(far.requests) + 2)
            caplog.clear()
            await until(lambda: why in caplog.text)  # noqa: B023
            assert (await app.status(id)).state == "waiting", name
        far.answer = receipt
        stored = (await reaches(app, id, "delivered")).result

    (sent,) = set(far.requests)
    assert (sent.effect_id, json.loads(sent.payload)) == ("shop|7", PAY)
    assert (stored["id"], stored["message_seal"]) == ("msg-far", sent.payload_digest)
    assert CREDENTIAL.verifies(wire.parse(stored["envelope"].encode()), sent.payload_digest)
    assert records(ledger, id) == ["sent", "done"]


async def test_a_quota_holds_back_every_message_and_one_probes(app, ledger, far, caplog):
    far.answer = problem(429, "rate_limited", "Retry-After: 1\r\n")
    async with relaying(ledger, far.url, far.credential, tries=1):
        ids = [await app.send("billing", PAY)]
        await until(lambda: "HTTP 429" in caplog.text)
        ids += [await app.send("billing", PAY) for _ in range(30)]
        await far.has_had(3)
        refused, far.answer = len(far.requests), receipt
        for id in ids:
            await reaches(app, id, "delivered")

    assert all(b - a >= 1 for a, b in itertools.pairwise(far.times[: refused + 1]))
    assert len(far.requests) == refused + len(ids)
    assert caplog.text.count("HTTP 429") == 1


async def test_a_message_that_always_fails_stops_no_other(app, ledger, far):
    far.answer = lambda e: Reply(500) if e.effect_id == "shop|bad" else receipt(e)
    bad = await app.send("billing", PAY, key="bad", ordered=True)
    behind = await app.send("billing", PAY, key="behind", ordered=True)
    async with relaying(ledger, far.url, far.credential):
        await far.has_had(2)
        await reaches(app, await app.send("billing", PAY), "delivered")
        async with ow.App("till") as till:
            other = await till.send("billing", PAY, ordered=True)
        await reaches(app, other, "delivered")

    assert (records(ledger, bad), records(ledger, behind)) == (["sent"], ["sent"])


async def test_messages_that_the_far_site_keeps_holding_do_not_take_every_place(
    app, ledger, far, monkeypatch
):
    monkeypatch.setattr(pace, "BACKOFF", pace.BACKOFF._replace(longest=0.1))
    hold = problem(202, "held", arrival="arrival-0")
    far.answer = lambda e: receipt(e) if e.effect_id == "shop|good" else hold(e)
    held = [await app.send("billing", PAY) for _ in range(2 * forwarding.CONCURRENCY)]
    async with relaying(ledger, far.url, far.credential):
        await far.has_had(forwarding.CONCURRENCY)
        await reaches(app, await app.send("billing", PAY, key="good"), "delivered")

    assert {(await app.status(id)).state for id in held} == {"waiting"}
    assert await app.holds() == []


async def test_what_the_far_site_holds_is_repeated_byte_for_byte(app, ledger, far):
    far.answer = problem(202, "held", arrival="arrival-0")
    async with ow.App("till") as till:
        ids = [await sender.send("billing", PAY, ordered=True) for sender in (app, till)]
    async with relaying(ledger, far.url, far.credential):
        await far.has_had(4)
        assert len(set(far.requests)) == 1
        far.answer = receipt
        for id in ids:
            await reaches(app, id, "delivered")


async def test_a_relay_that_is_fenced_for_good_backs_off_and_says_so(app, ledger, far, caplog):
    far.answer = problem(409, "fenced")
    id = await app.send("billing", PAY, ordered=True)
    async with relaying(ledger, far.url, far.credential, tries=1):
        await far.has_had(5)
        far.answer = receipt
        await reaches(app, id, "delivered")

    assert far.times[4] - far.times[1] >= (1 + 2 + 4) * pace.BACKOFF.first / 2
    assert "a later session" in caplog.text


async def test_a_refusal_ends_in_a_hold_and_drops_nothing(app, ledger, far):
    refusals = {"conflict": 409, "forbidden": 403, "too_large": 413, "invalid": 400}
    far.answer = lambda e: problem(refusals[e.effect_id[5:]], e.effect_id[5:])(e)
    ids = {name: await app.send("billing", PAY, key=name) for name in refusals}
    async with relaying(ledger, far.url, far.credential, tries=2):
        for name, id in ids.items():
            (hold,) = (await reaches(app, id, "held")).holds
            assert f"It is {name}" in hold.reason
            assert records(ledger, id) == ["sent", "failed", "failed"]

        far.answer = receipt
        await app.resolve(ids["forbidden"], happened=False, by="ops")
        await reaches(app, ids["forbidden"], "delivered")


async def test_a_message_that_is_dropped_during_a_partition_stays_here(app, ledger, far):
    far.answer = problem(429, "rate_limited", "Retry-After: 1\r\n")
    dropped = await app.send("billing", PAY, key="dropped", ordered=True)
    kept = await app.send("billing", PAY, key="kept", ordered=True)
    async with relaying(ledger, far.url, far.credential):
        await far.has_had(1)
        await app.abort(dropped, by="ops")
        before, far.answer = len(far.requests), receipt
        await reaches(app, kept, "delivered")

    assert [envelope.effect_id for envelope in far.requests[before:]] == ["shop|kept"]


async def test_a_relay_that_has_lost_its_lease_claims_the_message_anew(app, ledger, far):
    far.answer = lambda _: Reply(503)
    id = await app.send("billing", PAY)
    async with relaying(ledger, far.url, far.credential) as host:
        await far.has_had(1)
        lost = host.bus.lease.epoch
        ledger.sql("UPDATE onceward.leases SET expires_at = now() WHERE epoch = %s", [lost])
        await until(lambda: host.bus.lease.epoch != lost)
        far.answer = receipt
        await reaches(app, id, "delivered")

    done = "SELECT session_epoch FROM onceward.log WHERE route_status = 'done'"
    assert ledger.sql(done) == [(host.bus.lease.epoch,)]


async def test_a_relay_that_stops_does_not_wait_out_a_quota(app, ledger, far):
    far.answer = problem(429, "rate_limited", "Retry-After: 3600\r\n")
    id = await app.send("billing", PAY)
    async with relaying(ledger, far.url, far.credential, timeout=3600):
        await far.has_had(1)

    assert ledger.sql("SELECT owner, lost FROM onceward.streams") == [(None, 0)]
    assert (records(ledger, id), len(far.requests)) == (["sent"], 1)


def test_the_keys_of_two_producers_never_meet():
    pairs = [("a", "b|c"), ("a/b", "c"), ("a", "b/c"), ("remote:a", "c"), ("remote", "a|c")]
    assert len({forwarding.far_key(Letter(p, "d", key, None)) for p, key in pairs}) == len(pairs)
    with pytest.raises(ow.Invalid):
        ow.App("a|b")


@pytest.fixture
def west(ledger, tmp_path):
    """A second ledger, which takes messages for billing from whoever has its `credential`."""
    west = dataclasses.replace(ledger, database=ledger.database + "_west")
    ledger.sql(f"CREATE DATABASE {west.database}")
    schema.migrate(west.owner_url, "onceward_runtime", create_role=True)
    with operating(west) as host:
        west.credential = add_producer(host, tmp_path / "east.json", "east", ["billing"])
    return west


async def test_two_relays_keep_order_though_they_fence_each_other(app, ledger, west):
    bank, receiver = Bank(west), ow.App("books", database_url=west.url)

    @receiver.inbox("billing")
    async def handle(message, tx):
        await bank.book(message, tx)

    with serving(west) as server:
        options = ledger, server.url, west.credential
        async with relaying(*options) as one, relaying(*options) as other, receiver:
            for n in range(40):
                # A relay is the first to hear of what goes through its own host.
                host, letter = (
                    (one, other)[n // 4 % 2],
                    Letter("ab"[n % 2], "billing", str(n), PAY, True),
                )
                id = await host.ask(lambda _: host.bus.send(letter))  # noqa: B023
                if n % 4 == 3:
                    await reaches(app, id, "delivered")
            await until(lambda: len(bank.keys) >= 40)

    for first, producer in enumerate("ab"):
        arrived = [key for key in bank.keys if key.startswith(producer)]
        assert arrived == [f"{producer}|{n}" for n in range(first, 40, 2)]
    lane = west.sql("SELECT payload FROM onceward.log WHERE destination LIKE 'lane:%'")
    assert len({json.loads(payload)["link"][0] for (payload,) in lane}) > 2
    assert ledger.sql("SELECT 1 FROM onceward.log WHERE route_status = 'failed'") == []


def certificate(folder, name):
    """Its own authority, for the loopback address."""
    cert, key = folder / f"{name}.pem", folder / f"{name}.key"
    options = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1"
    names = ["-subj", f"/CN={name}", "-addext", "subjectAltName=IP:127.0.0.1"]
    command = [need("openssl"), *options.split(), *names, "-out", cert, "-keyout", key]
    subprocess.run(command, check=True, capture_output=True)
    return cert, key


async def test_the_command_relays_over_mutual_tls_and_stops_cleanly(app, ledger, west, tmp_path):
    (theirs, their_key), (ours, our_key) = (certificate(tmp_path, name) for name in "ab")
    ca = tmp_path / "saved on windows.pem"
    ca.write_bytes(b"\xef\xbb\xbf" + theirs.read_bytes().replace(b"\n", b"\r\n"))
    id = await app.send("billing", PAY, key="7")
    with serving(
        west, "--tls-cert", theirs, "--tls-key", their_key, "--tls-client-ca", ours
    ) as far:
        options = ["--to", far.url, "--credential", west.credential, "--tls-ca", ca]
        options += ["--tls-cert", ours, "--tls-key", our_key]
        with subprocess.Popen([*RELAY, "billing", *options], stdout=subprocess.PIPE) as relay:
            try:
                assert relay.stdout.readline() == b"Relaying billing.\n"
                stored = (await reaches(app, id, "delivered")).result
            finally:
                relay.terminate()
        stranger = tls.context(far.url, ours, ours, our_key)
        async with Client(far.url, west.credential, tls=stranger, patience=0) as client:
            with pytest.raises(ow.Unavailable, match="CERTIFICATE_VERIFY_FAILED"):
                await client.send("billing", PAY, key="8")

    assert relay.returncode == 0
    assert records(west, stored["id"]) == ["sent"]


@pytest.mark.parametrize(
    ("url", "files", "cause"),
    [
        ("http://localhost", ("ca", None, None), "starts with https"),
        ("https://localhost", (None, None, "key"), "needs --tls-cert"),
        ("https://localhost", ("junk", None, None), "cannot use the CA .*junk"),
        ("https://localhost", (None, "absent", None), "cannot use the certificate .*absent"),
    ],
)
def test_tls_files_that_cannot_be_used_are_named(tmp_path, url, files, cause):
    (tmp_path / "junk").write_text("junk")
    with pytest.raises(ow.Error, match=cause):
        tls.context(url, *(name and tmp_path / name for name in files))


def test_plain_http_to_another_host_is_refused_before_anything_starts(tmp_path):
    credential = saved(CREDENTIAL, tmp_path / "east.json")
    options = ["--to", "http://west.invalid", "--credential", credential]
    nowhere = ["--database-url", f"postgresql:///none?host={tmp_path}"]
    done = subprocess.run([*RELAY, "billing", *options, *nowhere], capture_output=True, text=True)

    assert done.returncode == 1
    assert "not a loopback address" in done.stderr
