"""Messages that arrive over HTTP: what is recorded, what is held, and what is refused."""

import asyncio
import json

import pytest
from support import shared_site
from support.shared_site import envelope, outcome
from support.waiting import reaches, until

import onceward as ow
from onceward._core.messaging import wire

PAY = {"cents": 900}

running, site = shared_site.running, shared_site.site


@pytest.fixture
def east(site):
    return site.add("east")


@pytest.fixture
async def shop(site):
    """An app whose handler keeps what it has seen."""
    async with ow.App("shop", lease=2) as app:
        app.seen = []

        @app.inbox(site.inbox)
        async def handle(message, tx):
            app.seen.append(message)

        yield app


def ordered(site, credential, key, epoch, after=None):
    place = {"session_epoch": epoch, "log_id": after.log_id + 1 if after else 1}
    unsealed = envelope(credential, site.inbox, key, PAY, "ordered", **place)
    return credential.seal(unsealed, after and after.payload_digest)


async def test_a_message_is_handled_once_however_often_it_is_sent(site, east, shop):
    client = site.client(east)
    receipts = await asyncio.gather(*(client.send(site.inbox, PAY, key=k) for k in (7, "7", "7")))
    await reaches(shop, receipts[0].id, "done")

    assert {receipt.id for receipt in receipts} == {(await client.send(site.inbox, PAY, key=7)).id}
    assert [(m.producer, m.key, m.payload) for m in shop.seen] == [
        (f"remote:{east.producer}", "7", PAY)
    ]
    assert east.verifies(wire.parse(receipts[0].envelope.encode()), receipts[0].message_seal)
    assert [await client.status(site.inbox, key=key) for key in (7, 8)] == ["done", "absent"]
    assert await site.client(site.add("west")).status(site.inbox, key=7) == "absent"
    with pytest.raises(ow.Conflict, match="another payload"):
        await client.send(site.inbox, {"cents": 901}, key=7)


@pytest.mark.parametrize("kind", ["plain", "first of a session", "later in a session"])
async def test_no_change_in_flight_reaches_a_handler(site, shop, kind):
    other_inbox = site.name("other")
    east, west = (site.producers("add", n, [site.inbox, other_inbox], []) for n in ("east", "west"))
    real = east.seal(envelope(east, site.inbox, "7", PAY))
    if kind != "plain":
        real = ordered(site, east, "7", 5)
    if kind == "later in a session":
        first = ordered(site, east, "6", 5)
        assert (await site.post(first)).status_code == 200
        real = ordered(site, east, "7", 5, first)
    seal = real.payload_digest
    changes = {
        "event_id": ["another"],
        "effect_id": ["6", "8"],
        "log_id": [real.log_id - 1, real.log_id + 1],
        "producer_id": [west.producer, "nobody"],
        "schema_version": [0, 2],
        "session_epoch": [4, 6],
        "destination": [other_inbox],
        "route_status": ["ordered" if kind == "plain" else "message", "receipt", "claim"],
        "issued_at": [real.issued_at + 1],
        "payload_digest": ["", seal[:-1] + "01"[seal[-1] == "0"], "v2" + seal[2:], seal.upper()],
        "payload": [b'{"cents": 901}', b'{"cents":900}'],
    }
    assert tuple(changes) == real._fields
    count = "SELECT count(*) FROM onceward.log WHERE route_status IN ('sent', 'queued')"

    async def nothing_gets_in():
        before = site.ledger.sql(count)
        for name, values in changes.items():
            for value in values:
                response = await site.post(real._replace(**{name: value}))
                assert outcome(response) in ((202, None), (400, "invalid"), (409, "fenced")), name
        site.ledger.sql("UPDATE onceward.arrivals SET due_at = 'epoch', reason = 'unchecked'")
        await until(lambda: "unchecked" not in site.held)
        assert site.ledger.sql(count) == before

    await nothing_gets_in()
    receipt = wire.parse((await site.post(real)).content)
    await reaches(shop, json.loads(receipt.payload)["id"], "done")
    await nothing_gets_in()

    assert east.verifies(receipt, seal)
    keys = ["6", "7"] if kind == "later in a session" else ["7"]
    assert [(m.key, m.payload) for m in shop.seen] == [(key, PAY) for key in keys]


async def test_a_forgery_does_not_take_the_place_of_the_real_message(site, east, shop):
    forger = east._replace(key=bytes(32))
    with pytest.raises(ow.Held, match="its seal does not match") as forged:
        await site.client(forger).send(site.inbox, {"cents": 1}, key="7")

    await reaches(shop, (await site.client(east).send(site.inbox, PAY, key="7")).id, "done")

    assert [message.payload for message in shop.seen] == [PAY]
    (hold,) = await shop.holds()
    assert (hold.effect_id, hold.kind) == (forged.value.effect_id, forged.value.kind)


async def test_what_cannot_be_verified_is_held_with_its_reason(site, east, shop):
    gone, old = site.add("gone"), site.add("old")
    site.producers("revoke", "gone")
    site.producers("rotate", "old")
    site.producers("retire", "old")
    cases = {
        "its producer is unknown": east._replace(producer="nobody"),
        "its producer's key of version 1 is revoked": gone,
        "its producer's key of version 1 is retired": old,
        "its producer has no key of version 2": east._replace(key_version=2),
        "its seal does not match": east._replace(ledger="another site"),
    }
    bodies = {why: who.seal(envelope(who, site.inbox, "7", PAY)) for why, who in cases.items()}
    bodies["it has no seal"] = envelope(east, site.inbox, "7", PAY)
    bodies["its schema version 2 is unknown here"] = east.seal(
        envelope(east, site.inbox, "7", PAY, schema_version=2)
    )

    for why, body in bodies.items():
        response = await site.post(body)
        assert (response.status_code, response.json()["reason"]) == (202, why)

    assert sorted(site.held) == sorted(bodies)
    assert len(await shop.holds()) == len(bodies) and not site.recorded


async def test_a_held_message_is_released_once_it_can_be_verified(site, east, shop):
    first = ordered(site, east, "1", 5)
    assert (await site.post(ordered(site, east, "2", 5, first))).status_code == 202
    assert site.held == ["the message before it in its session has not arrived"]

    assert (await site.post(first)).status_code == 200

    await until(lambda: len(shop.seen) == 2 and not site.held)
    assert [message.key for message in shop.seen] == ["1", "2"]


async def test_a_message_from_a_producer_that_is_added_later_is_released(site, shop):
    early = site.early("late")
    client = site.client(early)
    for _ in range(2):
        with pytest.raises(ow.Held, match="producer is unknown"):
            await client.send(site.inbox, PAY, key="7")
    assert len(site.held) == 1

    assert site.add("late") == early

    await until(lambda: shop.seen and not site.held)
    assert (await client.send(site.inbox, PAY, key="7")).id == shop.seen[0].id


async def test_a_held_message_that_a_later_session_has_delivered_is_no_hold(site, east):
    lost = ordered(site, east, "1", 5)
    for key in ("2", "never sent again"):
        assert (await site.post(ordered(site, east, key, 5, lost))).status_code == 202

    assert (await site.post(ordered(site, east, "2", 6))).status_code == 200

    await until(lambda: site.held == ["Its session has moved on, or a later one has replaced it"])
    assert list(site.recorded) == ["2"]


async def test_a_later_session_fences_an_earlier_one(site, east, shop):
    old, new = site.client(east), site.client(east)
    await old.send(site.inbox, PAY, key="1", ordered=True)
    await new.send(site.inbox, PAY, key="1", ordered=True)
    await new.send(site.inbox, PAY, key="2", ordered=True)

    for _ in range(2):
        with pytest.raises(ow.Conflict, match="session"):
            await old.send(site.inbox, PAY, key="stale", ordered=True)
    assert outcome(await site.post(ordered(site, east, "stale", 5))) == (409, "fenced")
    old.begin_session(site.inbox)
    await asyncio.gather(*(old.send(site.inbox, PAY, key=key, ordered=True) for key in "345"))

    await until(lambda: len(shop.seen) == 5)
    assert [message.key for message in shop.seen] == list("12345")


async def test_a_place_in_a_session_is_filled_once(site, east):
    first = ordered(site, east, "1", 5)
    second = ordered(site, east, "2", 5, first)
    for body in (first, first, second, first, second):
        assert (await site.post(body)).status_code == 200

    for body in (ordered(site, east, "x", 5), ordered(site, east, "x", 5, first)):
        assert outcome(await site.post(body)) == (409, "fenced")
    assert sorted(site.recorded) == ["1", "2"]


async def test_a_producer_can_neither_pose_as_another_nor_send_anywhere(site, east):
    west = site.add("west", sends=False)

    with pytest.raises(ow.Refused, match="may not send"):
        await site.client(west).send(site.inbox, PAY, key="7")
    with pytest.raises(ow.Held, match="seal does not match"):
        await site.client(west._replace(producer=east.producer)).send(site.inbox, PAY, key="7")

    assert not site.recorded


async def test_a_client_follows_a_rotation_in_mid_session(site, east):
    client = site.client(east)
    await client.send(site.inbox, PAY, key="1", ordered=True)

    site.file(site.producers("rotate", "east"))
    site.producers("retire", "east")
    receipt = await client.send(site.inbox, PAY, key="2", ordered=True)

    assert json.loads(receipt.envelope)["payload_digest"].startswith("v2:")


async def test_junk_is_bounded_and_blocks_no_real_message(site, east):
    client = site.client(east, patience=0)
    most = site.fill_strangers_room(free=50)

    async def flood(count):
        junk = (envelope(east, site.inbox, str(number), PAY) for number in range(count))
        return {outcome(await site.post(body)) for body in junk}

    async def real():
        for key in range(10):
            sealed = east.seal(envelope(east, site.inbox, f"real {key}", PAY))
            assert (await site.post(sealed)).status_code == 200

    *answers, _ = await asyncio.gather(*(flood(12) for _ in range(5)), real())
    await client.send(site.inbox, PAY, key="after")

    assert set().union(*answers) == {(202, None), (503, "arrivals_full")}
    assert len(site.held) == most and len(site.recorded) == 11


@pytest.mark.parametrize(
    ("payload", "cause"),
    [
        (b"{", "not usable JSON"),
        (b'{"a":1,"a":2}', "'a' appears twice"),
        (b"NaN", "JSON has no NaN"),
        (b"0.1000000000000000000001", "would be rounded"),
        (b'"\\ud800"', "lone surrogate"),
        (b"[" * 65 + b"]" * 65, "nested deeper"),
        (b"[" * 100_000, "nested deeper"),
    ],
    ids=["cut", "twice", "NaN", "digits", "surrogate", "deep", "very deep"],
)
async def test_a_sealed_payload_that_is_unusable_is_refused(site, east, payload, cause):
    response = await site.post(east.seal(envelope(east, site.inbox, "7")._replace(payload=payload)))

    assert outcome(response) == (400, "invalid") and cause in response.json()["message"]
    assert not site.recorded and not site.held


async def test_odd_values_arrive_as_they_left(site):
    client = site.client(site.add("east", reads=True))
    deep = json.loads("[" * 63 + "]" * 63)
    payload = {"text": "\0'\"\\\u2028😀%s", "big": 10**40, "tiny": 5e-324, "deep": deep, "": None}

    await client.send(site.inbox, payload, key="'; -- \n%s😀")

    (claim,) = await client.claim(site.inbox)
    assert (claim.key, claim.payload) == ("'; -- \n%s😀", payload)


async def test_what_is_too_large_is_refused_before_it_has_all_been_sent(site, east):
    host, port = site.http.base_url.host, site.http.base_url.port
    chunk = b"10000\r\n" + b" " * 0x10000 + b"\r\n"
    declared = b"Content-Length: 1000000000\r\n\r\n"
    unending = b"Transfer-Encoding: chunked\r\n\r\n" + chunk * 64 + b"1\r\n \r\n"
    for rest in (declared, unending):
        reader, writer = await asyncio.open_connection(host, port)
        writer.write(b"POST /v1/messages HTTP/1.1\r\nHost: site\r\n" + rest)
        answer = await reader.read()
        writer.close()
        assert answer.startswith(b"HTTP/1.1 413") and b'"too_large"' in answer

    large = envelope(east, site.inbox, "7", "x" * (wire.MAX_PAYLOAD - 1))
    assert outcome(await site.post(east.seal(large))) == (413, "too_large")


async def test_it_serves_its_description_and_no_page(site):
    assert "/v1/messages" in (await site.http.get("/openapi.json")).json()["paths"]
    for path in ("/docs", "/redoc", "/v1/messages/"):
        assert outcome(await site.http.get(path)) == (404, "not_found")
    assert outcome(await site.http.get("/v1/messages")) == (405, "method_not_allowed")


async def test_one_address_cannot_take_all_the_room_for_large_bodies(site, east):
    head = f"POST /v1/messages HTTP/1.1\r\nHost: x\r\nContent-Length: {wire.MAX_BODY}\r\n"
    unfinished = f"{head}X-Forwarded-For: 10.9.9.9\r\n\r\n".encode() + bytes(wire.MAX_BODY - 1)
    port = site.http.base_url.port
    connections = [await asyncio.open_connection("127.0.0.1", port) for _ in range(17)]
    answers = [asyncio.create_task(reader.readline()) for reader, _ in connections]
    try:
        for _, writer in connections:
            writer.write(unfinished)

        assert b" 503 " in await next(asyncio.as_completed(answers))
        assert await site.client(east, patience=0).send(site.inbox, "x" * 900_000, key=7)
    finally:
        for _, writer in connections:
            writer.transport.abort()
        await asyncio.wait(answers)
