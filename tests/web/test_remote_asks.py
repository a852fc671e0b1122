"""Asks over HTTP: from a client, to a remote consumer, and through `onceward relay`."""

import asyncio
import contextlib
import dataclasses

import pytest
from support.ledgers import ROLE, Ledger, new_database
from support.pruning import prune  # noqa: F401
from support.site import add_producer, operating, serving
from support.stored import everything_readable
from support.waiting import reaches, until

import onceward as ow
from onceward._app.host import Host
from onceward._ledger import schema
from onceward._web.relay import forwarding, running
from onceward.client import Client


@pytest.fixture
def admit(ledger, tmp_path):
    with serving(ledger) as server, operating(ledger) as host:

        def admit(name, patience=30):
            if not (file := tmp_path / name).exists():
                add_producer(host, file, name, ["billing"], ["jobs"])
            return Client(server.url, file, patience=patience)

        yield admit


@pytest.fixture
async def near(ledger):
    """An app on another ledger."""
    other = Ledger(ledger.cluster, new_database(ledger.cluster), ledger.key_file)
    schema.migrate(other.owner_url, ROLE)
    async with ow.App("till", database_url=other.url) as app:
        app.url = other.url
        yield app


@contextlib.asynccontextmanager
async def relaying(app, client):
    host = Host("relay", app.url, False, 10, None)
    try:
        await running.Relay(host).start(["billing"], forwarding.outlet(client, 1, 10))
        yield
    finally:
        await asyncio.wrap_future(host.stop())


async def pending(asker, key):
    with pytest.raises(TimeoutError, match="outcome is unknown") as raised:
        await asker.ask("billing", None, key=key, timeout=0.5)
    return raised.value.effect_id


def ids(ledger):
    rows = ledger.sql("SELECT effect_id FROM onceward.log WHERE route_status = 'sent'")
    return [id for (id,) in rows]


async def test_a_client_gets_its_own_replies_and_no_others(app, admit):
    handled = []

    async with admit("ada") as ada, admit("bob") as bob:
        await pending(ada, 0)

        @app.inbox("billing")
        def handle(message):
            handled.append(message.key)
            return [message.producer, message.key, "x" * 300_000 * (int(message.key) < 5)]

        for _ in range(2):
            replies = await asyncio.gather(*(ada.ask("billing", None, key=n) for n in range(120)))
            assert [reply[:2] for reply in replies] == [["remote:ada", f"{n}"] for n in range(120)]
        assert len(handled) == 120
        assert (await bob._replies.look("billing", "7")).state == "absent"
        assert await bob.ask("billing", None, key=7) == ["remote:bob", "7", ""]

        await ada.send("billing", None, key=200)
        with pytest.raises(ow.Conflict, match="first sent with send"):
            await ada.ask("billing", None, key=200)
        with pytest.raises(ow.Refused, match="may not send"):
            await ada.ask("payroll", None, key=1)


async def test_a_reply_that_could_not_travel_commits_nothing(ledger, admit):
    async with ow.App("shop", max_bytes=4 << 20) as app, admit("ada") as ada:
        app.inbox("billing", tries=1)(lambda message: "x" * (2 << 20))
        asking = asyncio.create_task(ada.ask("billing", None, key=1))

        (hold,) = await until(app.holds)
        assert "cannot go to a remote producer" in hold.reason
        await app.abort(hold.effect_id, by="ops")
        with pytest.raises(ow.Refused, match="discarded"):
            await asking


async def test_a_remote_consumer_replies_once_and_only_to_an_ask(app, ledger, admit):
    async with admit("ada") as ada:
        asking = asyncio.create_task(app.ask("jobs", 1))
        (ask,) = await until(lambda: ada.claim("jobs"))
        with pytest.raises(ow.Invalid, match="The reply cannot be written"):
            await ada.complete(ask, object())
        assert await ada.complete(ask, {"n": 2**70}) and await ada.complete(ask, "another")
        assert await asking == {"n": 2**70}

        await app.send("jobs", 1)
        (plain,) = await ada.claim("jobs")
        assert (ask.asks, plain.asks) == (True, False)
        assert await ada.complete(dataclasses.replace(plain, asks=True), "unwanted")
    assert "unwanted" not in everything_readable(ledger)


async def test_an_ask_outlives_its_relay_and_ends_as_it_did_at_the_far_site(
    app, ledger, near, admit
):
    async with relaying(near, admit("till", 0)):
        here, there = {}, {}
        for key in ("answered", "done", "discarded", "dropped"):
            await reaches(near, here.setdefault(key, await pending(near, key)), "delivered")
            (there[key],) = {*ids(ledger)} - {*there.values()}
    await app.resolve(there["done"], happened=True, by="ops")
    await app.abort(there["discarded"], by="ops")
    await near.abort(here["dropped"], by="ops")
    app.inbox("billing")(lambda message: message.key)

    async with relaying(near, admit("till", 0)):
        assert await near.ask("billing", None, key="answered") == "till|answered"
        with pytest.raises(ow.Error, match="a person marked it done"):
            await near.ask("billing", None, key="done")
        with pytest.raises(ow.Refused, match="discarded"):
            await near.ask("billing", None, key="discarded")
    with pytest.raises(ow.Error, match="may have handled it") as raised:
        await near.ask("billing", None, key="dropped")
    assert not isinstance(raised.value, ow.Refused)
    assert (await near.status(here["answered"])).state == "done"


async def may_have_been_handled(asker, destination):
    with pytest.raises(ow.Error, match="may have handled it") as raised:
        await asker.ask(destination, None, key=7)
    return not isinstance(raised.value, ow.Refused)


async def test_an_ask_whose_receipt_was_lost_is_not_refused_when_it_is_dropped(app, near, admit):
    handled, client = [], admit("till", 0)
    app.inbox("billing")(handled.append)
    put = client._put

    async def with_no_receipt(*args):
        await put(*args)
        raise ow.Unavailable("The connection was lost.")

    client._put = with_no_receipt
    async with relaying(near, client):
        id = await pending(near, 7)
        await until(lambda: handled)
        await near.abort(id, by="ops")

    assert await may_have_been_handled(near, "billing")


async def test_nor_is_one_that_a_remote_consumer_has_had_even_after_a_prune(app, admit, prune):  # noqa: F811
    with pytest.raises(TimeoutError):
        await app.ask("jobs", None, key=7, timeout=0)
    async with admit("ada") as ada:
        (ask,) = await ada.claim("jobs")
        assert await ada.claim("jobs") == []
        await app.abort(ask.id, by="ops")

    assert await may_have_been_handled(app, "jobs")
    await prune()
    assert await may_have_been_handled(app, "jobs")


async def test_an_ask_that_the_far_site_lacks_is_held_until_a_person_has_it_sent(app, near, admit):
    async with relaying(near, admit("first", 0)):
        await reaches(near, id := await pending(near, 7), "delivered")

    app.inbox("billing")(lambda message: message.producer)
    async with relaying(near, admit("second", 0)):  # for which the far site has no such ask
        assert "no longer has it" in (await reaches(near, id, "held")).holds[0].reason
        await near.resolve(id, happened=False, by="ops")
        assert await near.ask("billing", None, key=7) == "remote:second"
