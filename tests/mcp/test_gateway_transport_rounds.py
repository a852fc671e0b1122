"""Writes that ask for input or report progress. Each is one attempt, however long it takes."""

import asyncio
import itertools
import threading

import mcp_types as types
import pytest
from mcp import Client, MCPError
from support.gateways import NEW, OLD, Person
from support.mcp_serving import form
from support.raw_mcp import Raw, Server, done, fronting, latest, serving, words
from support.waiting import until

from onceward._mcp.gateway import rounds
from onceward._runtime.effect import invoke

pytestmark = pytest.mark.filterwarnings("ignore::mcp.MCPDeprecationWarning")

TIMEOUT = 1.0
QUICK = {"wait": 0.1}
ANSWER = types.ElicitResult(action="accept", content={"name": "ann"})


class Shop(Server):
    """`charge` acts, and then asks. `deploy` reports progress until it is let go."""

    def __init__(self):
        super().__init__(charge=self.charge, deploy=self.deploy, note=self.note)
        self.acts, self.go, self.last_round = [], threading.Event(), None

    def charge(self, params, progress):
        if params.get("requestState") == "charged":
            self.acts.append("receipt")
            return self.last_round or done(params["inputResponses"]["to"]["content"]["name"])
        self.acts.append("charge")
        asks = {"requestState": "charged", "inputRequests": {"to": form("Receipt to?")}}
        return {"resultType": "input_required", **asks}

    def deploy(self, params, progress):
        for beat in itertools.count():
            if beat < params["arguments"].get("beats", beat + 1):
                progress(beat)
            if self.go.wait(0.05):
                self.acts.append("deploy")
                return done("deployed")

    def note(self, params, progress):
        self.acts.append(params["arguments"]["text"])
        return done("noted")


@pytest.fixture
def shop():
    yield (shop := Shop())
    shop.go.set()


def records(ledger, kind):
    return ledger.sql("SELECT count(*) FROM onceward.log WHERE route_status = %s", [kind])[0][0]


def one_round(client, state=None, order=7, **answers):
    return client.session.call_tool(
        "charge",
        {"order": order},
        allow_input_required=True,
        request_state=state,
        input_responses=answers or None,
    )


@pytest.mark.parametrize("mode", [OLD, NEW])
@pytest.mark.parametrize("terms", [{}, {"key": ["order"]}], ids=["no key", "business key"])
async def test_the_rounds_of_a_write_are_one_effect(ledger, shop, mode, terms):
    async with (
        serving(ledger, shop, {"charge": terms}) as gateway,
        Person("ann", mode).client(gateway) as client,
    ):
        assert words(await client.call_tool("charge", {"order": 7})) == "ann"
        await client.call_tool("charge", {"order": 7})
        assert await latest(client) == "confirmed"
    assert shop.acts == ["charge", "receipt"]
    assert records(ledger, "intent") == 1


@pytest.mark.parametrize("mode", [OLD, NEW])
async def test_a_round_that_cannot_be_finished_may_have_acted(ledger, shop, mode):
    async with serving(ledger, shop) as gateway, Client(gateway, mode=mode) as client:
        result = await client.call_tool("charge", {"order": 7})
        assert result.is_error and "never finished" in words(result)
        assert await latest(client) == "uncertain"
        assert (await client.call_tool("charge", {"order": 7})).is_error
    assert shop.acts == ["charge"]


async def test_a_key_whose_round_was_never_finished_is_held(ledger, shop):
    contracts = {"charge": {"key": ["order"], **QUICK}}
    async with serving(ledger, shop, contracts) as gateway, Client(gateway) as client:
        for _ in range(2):
            result = await client.call_tool("charge", {"order": 7})
            assert result.meta["onceward/state"] == "held"
    assert shop.acts == ["charge"]


async def test_a_fresh_call_is_asked_again_and_not_sent(ledger, shop):
    async with serving(ledger, shop) as gateway, Person("ann", NEW).client(gateway) as client:
        await one_round(client)
        asked = await one_round(client)
        assert list(asked.input_requests) == ["to"]
        with pytest.raises(MCPError, match="No call waits"):
            await one_round(client, asked.request_state, order=8, to=ANSWER)
        asked = await one_round(client, asked.request_state, other=ANSWER)
        assert shop.acts == ["charge"]
        assert words(await one_round(client, asked.request_state, to=ANSWER)) == "ann"
    assert shop.acts == ["charge", "receipt"]


async def test_other_writes_go_ahead_while_a_client_is_asked(ledger, shop):
    async with serving(ledger, shop) as gateway, Person("ann", NEW).client(gateway) as client:
        asked = await one_round(client)
        await asyncio.wait_for(client.call_tool("note", {"text": "a"}), 30)
        assert words(await one_round(client, asked.request_state, to=ANSWER)) == "ann"
    assert shop.acts == ["charge", "a", "receipt"]


async def test_a_client_that_never_comes_back_leaves_an_uncertain_write(ledger, shop, monkeypatch):
    async def ended():
        return await latest(client) == "uncertain"

    monkeypatch.setattr(rounds, "PATIENCE", 0.2)
    async with serving(ledger, shop) as gateway, Person("ann", NEW).client(gateway) as client:
        asked = await one_round(client)
        await until(ended)
        with pytest.raises(MCPError, match="may have happened"):
            await one_round(client, asked.request_state, to=ANSWER)
    assert shop.acts == ["charge"]


async def test_a_later_round_that_is_turned_away_proves_nothing(ledger, shop):
    shop.last_round = Raw(401, b"")
    async with serving(ledger, shop) as gateway, Person("ann", NEW).client(gateway) as client:
        assert (await client.call_tool("charge", {"order": 7})).is_error
        assert await latest(client) == "uncertain"


async def test_a_gateway_that_has_lost_its_lease_sends_no_further_round(ledger, shop):
    async with (
        serving(ledger, shop, {"charge": QUICK}) as gateway,
        Person("ann", NEW).client(gateway) as client,
    ):
        asked = await one_round(client)
        ledger.sql("UPDATE onceward.leases SET ended = true")
        assert (await one_round(client, asked.request_state, to=ANSWER)).is_error
    assert shop.acts == ["charge"]


async def test_a_person_may_take_longer_than_the_timeout(ledger, shop):
    async with (
        serving(ledger, shop, {"charge": QUICK}, TIMEOUT) as gateway,
        Person("ann", NEW).client(gateway) as client,
    ):
        asked = await one_round(client)
        await until(lambda: records(ledger, "extended") >= 3)
        assert await latest(client) == "sending"
        assert words(await one_round(client, asked.request_state, to=ANSWER)) == "ann"


async def test_progress_extends_a_write_for_all_who_wait(ledger, shop):
    """No client gives a progress token. The second gateway knows only what the ledger says."""
    contracts = {"deploy": QUICK}
    with shop.listening() as url:
        async with (
            fronting(ledger, url, contracts, TIMEOUT, lease=2) as first,
            fronting(ledger, url, contracts, TIMEOUT, lease=2) as second,
            Client(first) as client,
            Client(second) as other,
        ):
            calls = [asyncio.create_task(client.call_tool("deploy", {}))]
            await until(lambda: shop.bodies)
            calls.append(asyncio.create_task(other.call_tool("deploy", {})))
            for text in "abc":
                calls.append(asyncio.create_task(client.call_tool("note", {"text": text})))
                await latest(client)
            await until(
                lambda: records(ledger, "extended") >= 4 or any(call.done() for call in calls)
            )
            assert shop.acts == []
            shop.go.set()
            results = await asyncio.gather(*calls)
    assert [result.content[0].text for result in results] == ["deployed"] * 2 + ["noted"] * 3
    assert shop.acts == ["deploy", "a", "b", "c"]


@pytest.mark.parametrize("arguments", [{}, {"beats": 3}], ids=["endless", "stopping"])
async def test_progress_does_not_keep_others_waiting_for_ever(ledger, shop, monkeypatch, arguments):
    if not arguments:
        monkeypatch.setattr(invoke, "LONGEST", 1.5 * TIMEOUT)
    contracts = {"deploy": QUICK}
    async with serving(ledger, shop, contracts, TIMEOUT) as gateway, Client(gateway) as client:
        held = await client.call_tool("deploy", arguments)
        assert held.meta["onceward/state"] == "held" and "of its last progress" in words(held)
        assert words(await client.call_tool("note", {"text": "a"})) == "noted"
        shop.go.set()
        await until(lambda: shop.acts == ["a", "deploy"])
