"""Providers' webhooks, posted to a real `onceward serve`."""

import asyncio
import base64
import contextlib
import json
from http.client import HTTPConnection
from urllib.parse import urlencode

import httpx
import pytest
import stripe
from support import hooks
from support.hooks import from_stripe, github, standard
from support.site import serving
from support.waiting import reaches, until

EVENT = {"id": "evt_1", "type": "charge.succeeded", "pending_webhooks": 2, "note": "caf\u00e9 \0"}


@pytest.fixture
def sources(ledger, tmp_path, monkeypatch):
    return hooks.configure(tmp_path, monkeypatch)


def client(server):
    return httpx.AsyncClient(base_url=f"{server.url}/v1/webhooks/", trust_env=False, timeout=60)


@pytest.fixture
async def http(ledger, sources):
    with serving(ledger, "--webhooks", sources) as server:
        async with client(server) as http:
            yield http


@pytest.fixture
def seen(app):
    messages = []

    @app.inbox("events")
    async def handle(message):
        messages.append(message)

    return messages


@pytest.fixture
def deliver(app, http, seen):
    """The message that a delivery became, once it has been handled."""

    async def deliver(delivery):
        reply = await http.post(**delivery)
        assert reply.status_code == 200, reply.text
        await reaches(app, id := reply.json()["id"], "done")
        (message,) = [message for message in seen if message.id == id]
        return message

    return deliver


def originals(ledger):
    query = "SELECT payload FROM onceward.log WHERE route_status = 'sent' ORDER BY issued_at"
    return [json.loads(payload)["original"] for (payload,) in ledger.sql(query)]


def changed(delivery, **headers):
    """With these headers set, or left out where they are None."""
    merged = delivery["headers"] | {name.replace("_", "-"): v for name, v in headers.items()}
    return delivery | {"headers": {name: v for name, v in merged.items() if v is not None}}


async def test_each_event_is_one_message_that_keeps_what_was_signed(ledger, http, seen, deliver):
    replies = await asyncio.gather(*(http.post(**standard(EVENT)) for _ in range(5)))
    assert [reply.status_code for reply in replies] == [200] * 5
    assert len(originals(ledger)) == 1  # durable by the time of the reply
    first = await deliver(standard(EVENT, age=200))
    assert (first.producer, first.key, first.payload) == ("webhook:standard", "msg_1", EVENT)

    old = standard(EVENT, "msg_2", hooks.OLD_STANDARD)
    both = f"v1a,other v1,AAAA {old['headers']['Webhook-Signature']}"
    assert (await deliver(changed(old, Webhook_Signature=both))).key == "msg_2"

    paid = from_stripe(EVENT)
    header = paid["headers"]["Stripe-Signature"] + ",v1=00,v0=11,secret=whsec_***ests"
    charge = await deliver(changed(paid, Stripe_Signature=header))
    retry = await deliver(from_stripe(EVENT | {"pending_webhooks": 1}))
    assert (charge.key, charge.payload, retry) == ("evt_1", EVENT, charge)
    assert len(seen) == 3

    kept = originals(ledger)[-1]
    assert kept["body"].encode() == paid["content"] and "whsec" not in str(kept)
    header = f"t={kept['timestamp']},v1={kept['signatures'][0]}"
    assert stripe.WebhookSignature.verify_header(kept["body"], header, hooks.STRIPE)


async def test_nothing_that_github_leaves_unsigned_is_believed(app, http, seen, deliver):
    documented = "sha256=757107ea0eb2509fc211221cce984b8a37570b6d7586c22c46f4379c8b043e17"
    example = github(b"Hello, World!")
    assert example["headers"]["X-Hub-Signature-256"] == documented
    assert (await deliver(example)).payload["body"] == "Hello, World!"

    push = await deliver(github({"ref": "main"}, id="d-2"))
    assert push.payload == {"event": None, "claimed_event": "push", "body": {"ref": "main"}}
    assert await deliver(github({"ref": "main"}, "issues", id="d-3")) == push
    assert (await deliver(github({"ref": "next"}, id="d-3"))).payload["body"] == {"ref": "next"}

    alone = {"secret": hooks.PUSHES, "source": "pushes"}
    body = {"message": "a+b = 100% caf\u00e9 & more"}
    form = github(urlencode({"payload": json.dumps(body, ensure_ascii=False)}).encode(), **alone)
    assert (await http.post(**changed(form, X_GitHub_Event="issues"))).status_code == 401
    assert (await http.post(**changed(form, X_GitHub_Event="ping"))).status_code == 401
    message = await deliver(changed(form, Content_Type="application/json"))
    assert message.payload == {"event": "push", "claimed_event": "push", "body": body}
    ping = await deliver(github({"zen": "Be calm.", "hook_id": 1}, "push", **alone))
    assert ping.payload["event"] == "ping"
    assert len(seen) == 5


async def test_no_signed_body_is_lost_or_rounded(ledger, deliver):
    numbers = b"[12345678901234567890123, 0.1, 1.50, 0.12345678901234567890, 1e999]"
    bodies = {
        numbers: [12345678901234567890123, 0.1, 1.5, "0.12345678901234567890", "1e999"],
        b'\xef\xbb\xbf{"a": 1}\r\n': {"a": 1},
        b"\xff\x00": {"base64": "/wA="},
    }
    texts = ["", "<a>\0</a>", '{"a": 1, "a": 2}', "[NaN]", '"\\ud800"', "[" * 9000 + "]" * 9000]
    bodies |= {text.encode(): text for text in [*texts, "9" * 5000, "x" * (3 << 20)]}

    sent = [standard(body, f"msg_{n}") for n, body in enumerate(bodies)]
    messages = await asyncio.gather(*map(deliver, sent))

    assert [message.payload for message in messages] == list(bodies.values())
    kept = {
        o["body"].encode() if "body" in o else base64.b64decode(o["base64"])
        for o in originals(ledger)
    }
    assert kept == bodies.keys()
    assert (await deliver(from_stripe([1]))).key.startswith("sha256:")


async def test_what_is_not_verified_reaches_no_handler(app, ledger, http, seen, deliver):
    good = standard(EVENT)
    at = int(good["headers"]["Webhook-Timestamp"])
    # The same signed bytes, cut into another id, time and body.
    whole = standard(b"%d.{}" % at)
    longer = f"msg_1.{whole['headers']['Webhook-Timestamp']}"
    recut = changed(whole, Webhook_Id=longer, Webhook_Timestamp=str(at)) | {"content": b"{}"}
    held = [
        recut,
        good | {"content": b"{}"},
        changed(good, Webhook_Id="msg_2"),
        changed(good, Webhook_Timestamp=str(at + 1)),
        changed(good, Webhook_Timestamp="1e99"),
        changed(good, Webhook_Signature=None),
        changed(good, Webhook_Signature=b"v1,\xff"),
        from_stripe(EVENT, "whsec_another"),
        changed(from_stripe(EVENT), Stripe_Signature="t,v1,=="),
        github(EVENT, secret=hooks.PUSHES),
        changed(github(EVENT), X_Hub_Signature_256=None),
    ]
    for delivery in [*held, held[1]]:
        reply = await http.post(**delivery)
        assert (reply.status_code, "held as arrival-" in reply.text) == (401, True)
    for age in (400, -400):
        for delivery in standard(EVENT, age=age), from_stripe(EVENT, age=age):
            reply = await http.post(**delivery)
            assert (reply.status_code, "300 seconds" in reply.text) == (400, True)
    assert (await http.post(**good | {"url": "nobody"})).status_code == 404
    with contextlib.closing(HTTPConnection(http.base_url.netloc.decode())) as large:
        large.request("POST", "/v1/webhooks/standard", headers={"Content-Length": str(5 << 20)})
        assert large.getresponse().status == 413

    assert [hold.kind for hold in await app.holds()] == ["unverified_message"] * len(held)
    assert originals(ledger) == []
    assert (await deliver(good)).payload == EVENT  # no forgery has taken its place
    assert len(seen) == 1


@pytest.mark.slow
async def test_a_hold_ends_once_the_secret_is_right(app, ledger, sources, seen, monkeypatch):
    monkeypatch.setenv("HOOK_STRIPE", "whsec_mistyped")
    with serving(ledger, "--webhooks", sources) as server:
        async with client(server) as http:
            assert (await http.post(**from_stripe(EVENT, age=100))).status_code == 401
    (hold,) = await app.holds()
    assert "webhook:stripe" in hold.reason and "matches none" in hold.reason and not seen

    # Under this tolerance it would be too old by now.
    text = hooks.SOURCES.replace('"HOOK_STRIPE"', '"HOOK_STRIPE"\ntolerance = 50')
    with serving(ledger, "--webhooks", hooks.configure(sources.parent, monkeypatch, text)):

        async def released():
            return seen and not await app.holds()

        await until(released)

    assert [message.payload for message in seen] == [EVENT]
