"""The records, ids and seals of typical scenarios, so that a redesign changes none by accident.

After a change that is meant, rewrite the file with `ONCEWARD_TEST_REPIN=1`, and read its diff.
"""

import contextlib
import hmac
import json
import os
from base64 import b64decode
from hashlib import sha256
from pathlib import Path

import pytest
from cryptography.hazmat.primitives.ciphers.aead import AESGCMSIV
from support.shop import Provider, held, tool
from support.waiting import reaches

import onceward as ow
from onceward._ledger import keys

PINNED = Path(__file__).with_name("pinned")
LEDGER_ID = "00000000-0000-4000-8000-000000000001"
# Fields that hold a time, name a claim or quote the test's own lines. Only their presence counts.
VARYING = {"until", "ended", "began", "deadline", "resume_at", "run", "code", "traceback"}


def booking(app, *steps, gives_up=False):
    @app.step
    async def price(order: str) -> int:
        return 900

    @app.workflow(key="order")
    async def book(order: str) -> int:
        cents = await price(order)
        for step in steps:
            await step(order, cents)
        if gives_up:
            raise ValueError("no table")
        return cents

    return book


def undoable(app, name):
    return tool(app, name, Provider(), undo=Provider())


async def a_call_and_its_repeat(app):
    charge = tool(app, "charge", Provider())
    await charge("7", 900)
    await charge("7", 900)


async def three_effects(app):
    await booking(app, *(undoable(app, name) for name in ("reserve", "charge", "ship")))("7")


async def an_abort(app):
    with pytest.raises(ow.Aborted):
        await booking(app, undoable(app, "reserve"), undoable(app, "charge"), gives_up=True)("7")


async def a_refusal_with_residue(app):
    charge = tool(app, "charge", Provider(ow.Refused("declined")))
    with pytest.raises(ow.Aborted):
        await booking(app, tool(app, "mail", Provider()), charge)("7")


async def a_staged_effect(app):
    await booking(app, tool(app, "mail", Provider()).on_commit, undoable(app, "charge"))("7")


async def a_lost_reply_that_is_repeated(app):
    bank = Provider("lose_reply", dedupes=True)
    await booking(app, tool(app, "charge", bank, dedupes_for=3600))("7")


async def a_lost_reply_that_is_looked_up(app):
    await booking(app, tool(app, "charge", Provider("lose_reply"), lookup=True))("7")


async def a_lost_request_that_is_voided(app):
    await booking(app, tool(app, "charge", Provider("lose_request"), void=True))("7")


async def a_hold_and_a_persons_word(app):
    hold = await held(booking(app, tool(app, "mail", Provider("lose_reply"), wait=0))("7"))
    await app.resolve(hold.effect_id, happened=True, result={"receipt": 1}, by="operator")
    await reaches(app, "book:7", "committed")


async def an_approval(app):
    hold = await held(booking(app, tool(app, "pay", Provider(), approval=True))("7"))
    await app.approve(hold.effect_id, by="operator")
    await reaches(app, "book:7", "committed")


async def a_block(app):
    charge = undoable(app, "charge")
    async with app.begin("chat"):
        await charge("7", 900)


async def a_nested_workflow_that_is_discarded(app):
    book = booking(app, undoable(app, "charge"), gives_up=True)

    @app.workflow(key="order")
    async def trip(order: str) -> None:
        with contextlib.suppress(ow.Aborted):
            await book(order)

    await trip("7")


SCENARIOS = [
    a_call_and_its_repeat,
    three_effects,
    an_abort,
    a_refusal_with_residue,
    a_staged_effect,
    a_lost_reply_that_is_repeated,
    a_lost_reply_that_is_looked_up,
    a_lost_request_that_is_voided,
    a_hold_and_a_persons_word,
    an_approval,
    a_block,
    a_nested_workflow_that_is_discarded,
]


def steady(value):
    if isinstance(value, dict):
        return {name: "*" if name in VARYING else steady(value[name]) for name in sorted(value)}
    if isinstance(value, str) and value.startswith("\0call "):
        return "a call"
    return value


def lines(ledger):
    """Each stream's records. Names, seals and ciphers are worked out from the format alone."""
    secret, seal, streams = keys.load(ledger.key_file)[1], "", {}
    rows = ledger.raw_sql(
        "SELECT event_id::text, effect_id, log_id, producer_id, schema_version, session_epoch,"
        " destination, route_status, (extract(epoch FROM issued_at) * 1000000)::bigint,"
        " payload_digest, payload FROM onceward.log"
        " WHERE destination LIKE ANY (ARRAY['effect:%', 'workflow:%']) ORDER BY destination, log_id"
    )
    for *fields, stored, payload in rows:
        _, effect_id, number, producer, _, _, stream, kind, _ = fields
        key = hmac.digest(secret, f"producer:{producer}".encode(), "sha256")
        sealed = "".join(
            f"{field}\0" for field in ("v1", seal if number > 1 else LEDGER_ID, *fields)
        )
        seal = "v1:" + hmac.digest(key, sealed.encode() + payload, "sha256").hex()
        assert seal == stored
        name, _, text = payload.partition(b":")
        data, cipher = b64decode(text), AESGCMSIV(hmac.digest(secret, b"payload", "sha256"))
        body = json.loads(cipher.decrypt(data[:12], data[12:], None))
        assert name == b"v1"
        if number == 1 and stream.startswith("workflow:"):
            assert stream == f"workflow:shop#{sha256(body['id'].encode()).hexdigest()[:32]}"
            stream = f"workflow:shop:{body['id']}"
        if number == 1:
            streams[stream] = records = []
        records.append(f"  {kind} {effect_id or '-'} {json.dumps(steady(body))}")
    return [line for stream in sorted(streams) for line in (stream, *streams[stream])]


@pytest.mark.parametrize("scenario", SCENARIOS, ids=lambda scenario: scenario.__name__)
async def test_a_scenario_writes_what_it_always_has(ledger, scenario):
    ledger.sql("UPDATE onceward.ledger SET id = %s", [LEDGER_ID])
    async with ow.App("shop", lease=60) as app:
        await scenario(app)

    written, file = lines(ledger), PINNED / f"{scenario.__name__}.txt"
    if os.environ.get("ONCEWARD_TEST_REPIN"):
        file.write_text("\n".join(written) + "\n")
    assert written == file.read_text().splitlines()
