"""What a revoked producer has left is discarded in bulk, and nothing of any other's."""

import asyncio

import pytest
from support import shared_site
from support.commands import refusal, report, run
from support.console import visiting
from support.inbox import listed, words
from support.shared_site import envelope
from support.site import serving
from support.waiting import reaches, until

import onceward as ow
from onceward._core.messaging.producer import producer_stream
from onceward._core.records.types import Head
from onceward._web.console.inbox import PAGE_SIZE

running, site = shared_site.running, shared_site.site


@pytest.fixture
async def shop(site):
    async with ow.App("shop", lease=2) as app:
        yield app


async def leave(site, credential, loose):
    """Loose messages, a lane of three, and a forgery. Gives the messages' ids."""
    client = site.client(credential)
    sent = await asyncio.gather(*(client.send(site.inbox, 1, key=f"l{n}") for n in range(loose)))
    sent += [await client.send(site.inbox, 1, key=f"o{n}", ordered=True) for n in range(3)]
    assert (await site.post(envelope(credential, site.inbox, "forged"))).status_code == 202
    return [receipt.id for receipt in sent]


def last_record(running, name):
    _, host, _ = running
    (tail,) = host.wait(lambda _: host.ledger.read({name: Head()})).values()
    return tail.facts[-1].record


def claimed(site):
    return sorted(name for (name,) in site.ledger.sql("SELECT producer FROM onceward.arrivals"))


async def test_the_command_shows_first_and_then_discards(running, site, shop):
    east, west = site.add("east"), site.add("west")
    theirs, others = await leave(site, east, 2), await leave(site, west, 1)
    discard = "producers", "discard", east.producer
    assert "is not revoked" in await refusal(*discard, "--apply")
    site.producers("revoke", "east")

    assert "this discards 5 messages and 1 arrival" in " ".join(
        (await run(*discard)).stdout.split()
    )
    assert len(claimed(site)) == 2 and (await shop.status(theirs[0])).state == "held"
    done = await report(*discard, "--apply", "--by", "ada")

    assert (done["messages"], done["arrivals"]) == ({site.inbox: 5}, 1)
    assert {(await shop.status(id)).state for id in theirs} == {"discarded"}
    assert {(await shop.status(id)).state for id in others} == {"waiting"}
    assert (await report("show", theirs[-1]))["decided_by"] == "ada"
    assert claimed(site) == [f"remote:{west.producer}"]
    kind, _, body = last_record(running, producer_stream(east.producer))
    assert (kind, body["by"], len(body["arrivals"])) == ("dropped", "ada", 1)
    assert "nothing to discard" in (await run(*discard, "--apply")).stdout


async def test_a_producer_that_is_back_keeps_what_it_has_sent_since(site, shop):
    old, seen = site.add("east"), []
    await leave(site, old, 1)
    site.producers("revoke", "east")
    assert (await site.post(old.seal(envelope(old, site.inbox, "late")))).status_code == 202
    new = site.producers("rotate", "east")
    after = await site.client(new).send(site.inbox, 1, key="new", ordered=True)
    early = envelope(new, site.inbox, "early", kind="ordered", log_id=9, session_epoch=2**52)
    assert (await site.post(new.seal(early, "not here yet"))).status_code == 202

    @shop.inbox(site.inbox)
    async def handle(message):
        seen.append(message.key)

    await until(shop.holds)
    done = await report("producers", "discard", f"remote:{old.producer}", "--apply")

    assert (done["messages"], done["arrivals"]) == ({site.inbox: 4}, 1)
    await reaches(shop, after.id, "done")
    assert seen == ["new"] and "the message before it in its session has not arrived" in site.held


async def test_the_console_discards_them_though_no_worker_has_met_them(running, site, shop):
    east, west = site.add("east"), site.add("west")
    theirs, others = await leave(site, east, 102), await leave(site, west, 1)
    site.producers("revoke", "east")
    name = f"remote:{east.producer}"

    with serving(site.ledger) as server:
        async with visiting(server.url) as console:
            ada = await console.client("ada")
            assert not await listed(ada, id=f"remote:{west.producer}")
            assert len(await listed(ada, id=name)) == PAGE_SIZE
            assert f"All that {name} has left" in (await ada.get("/", params={"id": name})).text
            review = await ada.submit("/inbox/bulk", bulk="discard", matching="", id=name)
            assert "106 items" in words(review.text)
            await ada.submit("/inbox/confirm", review=review.url.params["id"])

            async def is_empty():
                return not await listed(ada, id=name)

            await until(is_empty)

    assert {(await shop.status(id)).state for id in theirs} == {"discarded"}
    assert {(await shop.status(id)).state for id in others} == {"waiting"}
    assert claimed(site) == [f"remote:{west.producer}"]
    assert last_record(running, producer_stream(east.producer)).body["by"] == "ada"
