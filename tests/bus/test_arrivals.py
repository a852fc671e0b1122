# ruff: noqa: F811
"""Strangers flood a real server, and real messages that cannot be verified yet are still kept."""

import asyncio
import itertools

import pytest
from support import hooks, shared_site
from support.shared_site import envelope, fill_strangers_room, outcome, plain_http
from support.site import serving
from support.vault import moving, vault  # noqa: F401
from support.vault import site as vault_site  # noqa: F401
from support.waiting import until

from onceward._bus.arrivals import STRANGERS
from onceward._core.messaging import wire

running, site = shared_site.running, shared_site.site

OFFICE, FULL = "192.0.2.7", (503, "arrivals_full")
NEW_SECRET = "what GitHub has been given already"


def rooms(ledger):
    return dict(ledger.sql("SELECT room, count(*) FROM onceward.arrivals GROUP BY 1"))


def messages(ledger):
    return ledger.sql("SELECT count(*) FROM onceward.streams WHERE stream LIKE 'message:%%'")[0][0]


async def deliver(http, delivery, address):
    headers = delivery["headers"] | {"X-Forwarded-For": address}
    url = f"/v1/webhooks/{delivery['url']}"
    return await http.post(url, content=delivery["content"], headers=headers)


async def flood(http):
    """Forgeries under a real source's name, each from another address, until no more are held."""
    for number in range(30):
        forged = hooks.github({"forged": number}, secret="a guess")
        if outcome(await deliver(http, forged, f"203.0.113.{number}")) == FULL:
            return
    pytest.fail("the room never filled up")


async def test_a_full_room_keeps_out_neither_a_known_producer_nor_one_to_be_admitted(site):
    east, late = site.add("east"), site.early("late")
    first = envelope(east, site.inbox, "1", kind="ordered", session_epoch=5)
    second = east.seal(first._replace(effect_id="2", log_id=2), east.seal(first).payload_digest)
    hello = east.seal(envelope(east, site.inbox, "hello"))
    assert (await site.post(hello, address=OFFICE)).status_code == 200
    site.fill_strangers_room(free=10)
    assert (await site.post(hello, address="203.0.113.1")).status_code == 200  # only a replay

    for name in east, late:
        forged = [envelope(name, site.inbox, str(number)) for number in range(12)]
        answers = await asyncio.gather(*map(site.post, forged))
        assert FULL in map(outcome, answers)
    assert outcome(await site.post(second, address="203.0.113.1")) == FULL

    assert (await site.post(second, address=OFFICE)).status_code == 202
    early = wire.dump(late.seal(envelope(late, site.inbox, "early")))
    for spelling in early, early + b" ", early + b"\n":
        assert (await site.post(spelling)).status_code == 202
    assert rooms(site.ledger) == {"strangers": STRANGERS.most, "familiar": 1, "signed": 1}

    site.add("late")
    assert (await site.post(east.seal(first))).status_code == 200
    await until(lambda: rooms(site.ledger) == {"strangers": STRANGERS.most})
    assert messages(site.ledger) == 4


async def test_one_address_leaves_room_for_the_next(site):
    east = site.add("east")
    large = (envelope(east, site.inbox, str(n), "x" * 1_000_000) for n in itertools.count())
    answers = [await site.post(next(large), address="203.0.113.200") for _ in range(9)]

    # Encrypted, each takes a third more.
    assert [outcome(answer) for answer in answers] == [(202, None)] * 7 + [FULL] * 2
    assert (await site.post(next(large), address="198.51.100.1")).status_code == 202


async def test_github_is_not_lost_to_a_flood_while_its_secret_is_changed(
    ledger, tmp_path, monkeypatch
):
    options = "--behind-proxy", "127.0.0.1", "--webhooks", hooks.configure(tmp_path, monkeypatch)
    with serving(ledger, *options) as server:
        async with plain_http(server.url) as http:
            assert (await deliver(http, hooks.github({"n": 1}), OFFICE)).status_code == 200
            fill_strangers_room(ledger, free=10)
            await flood(http)

            reply = await deliver(http, hooks.github({"n": 2}, secret=NEW_SECRET), "192.0.2.99")
            assert "held as arrival-" in reply.text

            # Nor does a flood from its own address, as behind a proxy that names none.
            forged = (hooks.github({"forged": n}, secret="a guess") for n in range(90))
            *_, real = await asyncio.gather(
                *(deliver(http, one, OFFICE) for one in (*forged, hooks.github({"n": 3})))
            )
            assert real.status_code == 200

    monkeypatch.setenv("HOOK_GITHUB", NEW_SECRET)
    with serving(ledger, *options):
        await until(lambda: messages(ledger) == 3)


@pytest.mark.slow
async def test_a_signed_webhook_is_kept_while_the_vault_is_away(
    vault_site, ledger, tmp_path, monkeypatch
):
    options = "--behind-proxy", "127.0.0.1", "--webhooks", hooks.configure(tmp_path, monkeypatch)
    with serving(ledger, *options) as server:
        async with plain_http(server.url) as http:
            assert (await deliver(http, hooks.github({"n": 1}), OFFICE)).status_code == 200
            fill_strangers_room(ledger, free=10)
            await flood(http)
            vault_site.vault.seal()

            for body, id in itertools.product(({"n": 2}, {"n": 1}), "abc"):
                reply = await deliver(http, hooks.github(body, id=id), "203.0.113.1")
                assert reply.status_code == 503
            assert rooms(ledger) == {"strangers": STRANGERS.most, "signed": 1}

            vault_site.vault.unseal()
            await until(lambda: messages(ledger) == 2 and "signed" not in rooms(ledger))
