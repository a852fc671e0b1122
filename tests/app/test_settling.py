"""A verified webhook as proof of an effect's outcome."""

import asyncio
import itertools
import json
import subprocess
import sys

import httpx
import pytest
from support import hooks
from support.commands import spoil
from support.deploys import hold_of
from support.shop import Provider, held, tool
from support.site import serving
from support.stored import stream_of
from support.waiting import reaches, until

import onceward as ow
from onceward._bus.producers import Producers
from onceward._core.messaging.message import Letter, Origin
from onceward._core.records.envelope import VAULT_AWAY
from onceward._ledger.postgres import Postgres
from onceward._runtime.effect import disputes

RECEIPT = {"receipt": 1}


def command(ledger, *words, input=None):
    line = [sys.executable, "-m", "onceward", *words]
    done = subprocess.run(line, env=ledger.env, input=input, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


_keys = itertools.count()


async def arrive(app, payload, destination="events"):
    """Records a message as the server does once it has verified it."""
    letter = Letter("webhook:psp", destination, str(next(_keys)), payload, origin=Origin("signed"))
    host = app._host()
    return await host.ask(lambda _: host.bus.send(letter))


@pytest.fixture
def tell(app):
    """Has a handler settle an id, and gives what that returned."""
    answers = {}

    @app.inbox("events", tries=1)
    async def handle(message):
        answers[message.id] = await app.settle(message.payload.pop("id"), **message.payload)

    async def tell(id, **outcome):
        message = await arrive(app, {"id": id, **outcome})
        status = await reaches(app, message, "done", "held")
        return status.cause or answers[message]

    return tell


def booking(app, charge):
    @app.workflow(key="order")
    async def book(order: str) -> dict:
        return await charge(order)

    return book


async def test_a_held_charge_commits_when_its_webhook_arrives(app, ledger, tmp_path, monkeypatch):
    bank = Provider("lose_reply")
    book = booking(app, tool(app, "charge", bank))

    @app.inbox("events")
    async def handle(message):
        charge = message.payload["data"]["object"]
        await app.settle(charge["metadata"].get("effect"), result={"receipt": charge["id"]})

    await held(book("7"))
    assert (await app.status("book:7")).state == "held"
    ((id, _),) = bank.done
    event = {"id": "evt_1", "data": {"object": {"id": "ch_1", "metadata": {"effect": id}}}}
    with serving(ledger, "--webhooks", hooks.configure(tmp_path, monkeypatch)) as server:
        async with httpx.AsyncClient(
            base_url=f"{server.url}/v1/webhooks/", trust_env=False
        ) as http:
            message = (await http.post(**hooks.from_stripe(event))).json()["id"]

    status = await reaches(app, "book:7", "committed")
    assert (status.result, bank.requests, await app.holds()) == ({"receipt": "ch_1"}, [id], [])
    assert f"by webhook:stripe in {message}" in " ".join(command(ledger, "show", id).split())
    history = command(ledger, "export")
    proofs = [e for e in map(json.loads, history.splitlines()) if e.get("source") == message]
    assert [(e["effect"], e["outcome"]) for e in proofs] == [(id, "confirmed")]
    world = json.dumps({"event": "externalize", "effect": id, "at": proofs[0]["at"] - 60})
    assert "0 findings" in command(ledger, "check", "-", input=f"{history}{world}\n")


async def test_a_refusal_aborts_the_held_workflow(app, tell):
    bank = Provider("lose_request")
    await held(booking(app, tool(app, "charge", bank))("7"))

    assert await tell(bank.requests[0], refused="card declined") is True

    assert "card declined" in (await reaches(app, "book:7", "aborted")).cause
    assert len(bank.requests) == 1


async def test_an_effect_that_nobody_wants_is_undone_and_its_undo_settled(app, tell):
    bank, refunds = Provider("lose_reply"), Provider("lose_reply")
    await held(booking(app, tool(app, "charge", bank, undo=refunds))("7"))
    await app.abort("book:7", by="Operator")

    await tell(bank.requests[0], result=RECEIPT)
    await until(lambda: refunds.done)
    await tell(refunds.requests[0], result={"refund": 1})

    await reaches(app, "book:7", "aborted")
    assert refunds.acts == [("charge", "7", RECEIPT)]


async def test_it_may_overtake_the_reply_and_come_again(app, ledger, tell):
    ids, answer = [], asyncio.Event()

    @app.tool(key="order")
    async def charge(order: str) -> dict:
        ids.append(ow.current().effect_id)
        await answer.wait()
        raise TimeoutError

    call = asyncio.create_task(booking(app, charge)("7"))
    (id,) = await until(lambda: ids)
    assert await asyncio.gather(*(tell(id, result=RECEIPT) for _ in range(3))) == [True] * 3
    answer.set()

    assert await call == RECEIPT
    assert await tell(f" {id.upper()}\n", result={"receipt": "later"}) is True
    assert await charge("7") == RECEIPT
    reports = "SELECT count(*) FROM onceward.log WHERE route_status = 'reported'"
    assert ledger.sql(reports) == [(1,)]


async def test_an_id_that_is_not_ours_changes_nothing(app, ledger, tell):
    ours, theirs = Provider("lose_reply"), Provider("lose_reply")
    await held(tool(app, "charge", ours)("7"))
    async with ow.App("other") as other:
        await held(tool(other, "charge", theirs)("7"))
    (id,) = ours.requests
    strange = [None, 7, "", "ch_1", "0" * 32 + "-1", id + "u", id + "-r1", id + "0", id + "-r0"]

    answers = await asyncio.gather(*(tell(s, result=RECEIPT) for s in strange + theirs.requests))

    assert answers == [False] * 10
    assert ledger.sql("SELECT 1 FROM onceward.log WHERE route_status = 'reported'") == []


async def test_it_disputes_a_persons_word_after_a_second_send(app, tell):
    bank = Provider("delay")
    await held(booking(app, tool(app, "charge", bank))("7"))
    id = bank.requests[0]
    await app.resolve(id, happened=False, by="Operator")
    await reaches(app, "book:7", "committed")
    await tell(id, result=RECEIPT)
    assert await app.holds() == []

    bank.land()
    await tell(id, result={"receipt": 2})

    (hold,) = await app.holds()
    assert (hold.effect_id, hold.kind, bank.acts) == (id, "disputed", ["7", "7"])


async def test_a_round_is_known_by_the_id_that_the_provider_saw(app, tell):
    bank = Provider("lose_request", "lose_reply")
    charge = tool(app, "charge", bank)
    await held(charge("7"))
    await tell(bank.requests[0], refused="declined")
    await tell(bank.requests[0], result=RECEIPT)
    await app.resolve(bank.requests[0], happened=False, by="Operator")
    await until(lambda: bank.done)

    assert bank.requests[1].endswith("-r1") and await tell(bank.requests[1], result=RECEIPT)

    assert await charge("7") == RECEIPT


async def test_a_result_is_read_as_a_lookups_would_be(app, tell):
    bank = Provider("lose_reply")
    charge = tool(app, "charge", bank)
    charge.classify(lambda result: ow.PENDING if "pending" in result else None)
    id = (await held(charge("7"))).effect_id

    assert await tell(id, result={"pending": True}) is True
    assert "could mean either" in await tell(id, result=None)
    assert "either result=" in await tell(id)
    assert "either result=" in await tell(id, result=RECEIPT, refused="no")

    assert (await app.status(id)).state == "held"


async def test_it_stands_or_falls_with_a_plain_handler(app):
    bank, works = Provider("lose_reply"), []
    await held(booking(app, tool(app, "charge", bank))("7"))

    @app.inbox("plain", tries=1)
    def handle(message, tx):
        assert app.settle_sync(bank.requests[0], result=RECEIPT)
        works[0]

    message = await arrive(app, {}, "plain")
    assert "IndexError" in (await reaches(app, message, "held")).cause
    assert (await app.status("book:7")).state == "held"
    works.append(True)
    await app.resolve(message, happened=False, by="Operator")

    assert (await reaches(app, "book:7", "committed")).result == RECEIPT


async def test_only_a_webhook_is_proof(app, tell):
    bank = Provider("lose_reply")
    id = (await held(tool(app, "charge", bank)("7"))).effect_id

    with pytest.raises(ow.Invalid, match="handler of a webhook"):
        await app.settle(id, result=RECEIPT)
    own = await app.send("events", {"id": id, "result": RECEIPT})

    assert "handler of a webhook" in (await reaches(app, own, "held")).cause
    assert (await app.status(id)).state == "held"


async def test_a_remote_producers_word_is_no_proof(app, tell):
    bank = Provider("lose_reply")
    id = (await held(tool(app, "charge", bank)("7"))).effect_id
    host, origin = app._host(), Origin("sealed", 1)
    await Producers(host).add("east", ["events"], [], "Operator")
    letter = Letter("remote:east", "events", "1", {"id": id, "refused": "no"}, origin=origin)

    message = await host.ask(lambda _: host.bus.send(letter))

    assert "webhook" in ((await reaches(app, message, "held", "done")).cause or "")
    assert (await app.status(id)).state == "held"


async def test_a_result_is_not_taken_where_its_classifier_is_missing(app):
    bank = Provider("lose_reply")
    charge = tool(app, "charge", bank)
    charge.classify(lambda result: ow.PENDING if "pending" in result else None)
    id = (await held(charge("7"))).effect_id

    async with ow.App(app.name, lease=2) as bare:

        @bare.inbox("events", tries=1)
        async def handle(message):
            await bare.settle(id, **message.payload)

        message = await arrive(bare, {"result": {"pending": True}})
        assert "declare" in ((await reaches(app, message, "held", "done")).cause or "")
        assert (await app.status(id)).state == "held"

        await arrive(bare, {"refused": "declined"})
        await reaches(app, id, "aborted")


@pytest.mark.parametrize("then", ["commits", "stages", "sends"])
async def test_a_live_run_sees_a_dispute_that_another_worker_has_recorded(app, tell, then):
    bank, parcels, go_on = Provider(), Provider(), asyncio.Event()
    tool(app, "charge", Provider())
    other = ow.App("shop", lease=2)
    charge, ship = tool(other, "charge", bank), tool(other, "ship", parcels)
    charged = []

    @other.workflow(key="order")
    async def book(order: str):
        charged.append(await charge(order))
        await go_on.wait()
        if then != "commits":
            await (ship if then == "sends" else ship.on_commit)(order)

    async with other:
        booking = asyncio.create_task(held(book("7")))
        await until(lambda: charged)
        assert await tell(bank.requests[0], refused="card declined") is True
        go_on.set()

        assert (await booking).kind == "disputed"
        assert parcels.requests == []


async def test_no_dispute_is_recorded_without_its_notice_while_the_vault_is_away(app, monkeypatch):
    bank, go_on, charged = Provider(), asyncio.Event(), []
    tool(app, "charge", Provider())
    other = ow.App("shop", lease=2)
    charge, read, away = tool(other, "charge", bank), Postgres.read, [VAULT_AWAY]

    async def read_with_outage(ledger, heads):
        tails = await read(ledger, heads)
        if away and (name := stream_of("book:7")) in heads and not heads[name].log_id:
            tails[name] = tails[name]._replace(facts=[], head=heads[name], fault=away.pop())
        return tails

    @app.inbox("events")
    async def events(message, tx):
        await app.settle(message.payload, refused="card declined")

    @other.workflow(key="order")
    async def book(order: str):
        charged.append(await charge(order))
        await go_on.wait()

    async with other:
        booking = asyncio.create_task(held(book("7")))
        await until(lambda: charged)
        monkeypatch.setattr(Postgres, "read", read_with_outage)
        await arrive(app, bank.requests[0])
        await until(app.holds)
        go_on.set()

        assert ((await booking).kind, away) == ("disputed", [])


async def test_a_lookups_dispute_outlasts_an_outage_of_the_vault(app, monkeypatch):
    bank, asked, answer = Provider("lose_reply"), asyncio.Event(), asyncio.Event()
    charge, trusted, away = tool(app, "charge", bank, wait=0), disputes.trusted, [True]

    def with_outage(streams, otherwise):
        if away and away.pop():
            raise ow.Unavailable(VAULT_AWAY)
        return trusted(streams, otherwise)

    @charge.lookup
    async def find():
        asked.set()
        await answer.wait()
        return bank.find()

    monkeypatch.setattr(disputes, "trusted", with_outage)
    error = await held(booking(app, charge)("7"))
    await asked.wait()
    async with ow.App("shop") as operator:
        await operator.resolve(error.effect_id, happened=False, by="Operator")
    answer.set()

    await hold_of(app, "disputed")
    assert (bank.acts, away) == (["7"], [])


async def test_one_workflows_bad_seal_keeps_no_dispute_from_the_others(app, tell, ledger):
    bank, parcels, go_on = Provider(), Provider(), asyncio.Event()
    tool(app, "charge", Provider())
    other = ow.App("shop", lease=2)
    charge, ship = tool(other, "charge", bank), tool(other, "ship", parcels)
    charged = []

    @other.workflow(key="name")
    async def book(name: str):
        charged.append(await charge("7"))
        if name == "sound":
            await go_on.wait()
            await ship("7")

    async with other:
        await book("spoilt")
        booking = asyncio.create_task(held(book("sound")))
        await until(lambda: len(charged) == 2)
        spoil(ledger, stream_of("book:spoilt"), 1)
        assert await tell(bank.requests[0], refused="card declined") is True
        go_on.set()

        assert (await booking).kind == "disputed"
        assert parcels.requests == []
