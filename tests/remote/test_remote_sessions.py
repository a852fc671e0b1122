"""What only a remote app can meet: its network, its site, other producers, and its own limits."""

import asyncio
import contextlib
import json
import re
import uuid

import pytest
from support.doors import REMOTE_DOORS, Failed, Site, open_shop, shared_site
from support.proxy import Fault, Proxy
from support.site import add_producer, operating, serving
from support.waiting import until

import onceward as ow
from onceward._bus.producers import Producers
from onceward.client import App, Client


@pytest.fixture(scope="module")
def site(cluster, tmp_path_factory):
    with shared_site(cluster, tmp_path_factory) as site:
        yield site


@pytest.fixture(params=REMOTE_DOORS)
async def shop(request, site, tmp_path):
    async with open_shop(request.param, site, tmp_path) as shop:
        yield shop


@pytest.fixture
def credentials(site, tmp_path):
    def add(**rights):
        name = f"p{uuid.uuid4().hex[:8]}"
        return name, add_producer(site.host, tmp_path / name, name, **rights)

    return add


@contextlib.asynccontextmanager
async def behind_proxy(shop):
    async with Proxy() as proxy:
        port = await proxy.http(int(shop.site.url.rpartition(":")[2]))
        yield proxy, await shop.agent(ONCEWARD_URL=f"http://127.0.0.1:{port}")


def sessions(shop):
    """How many are alive."""
    return shop.site.ledger.raw_sql(
        "SELECT count(*) FROM onceward.leases WHERE app = %s AND expires_at > now()", [shop.app]
    )[0][0]


class Raw:
    """An agent that says whatever it likes."""

    def __init__(self, client):
        self.client, self.session, self.told, self.heard = client, uuid.uuid4().hex, 0, 0
        self.messages = []

    async def post(self, route, **payload):
        return (await self.client._request(route, {"session": self.session, **payload}))[0]

    async def open(self, *declarations, lease=30):
        await self.post("open", app="shop", lease=lease, declarations=list(declarations))
        return self

    async def tell(self, **message):
        self.told += 1
        return await self.post("tell", first=self.told, messages=[message], heard=self.heard)

    async def next(self):
        while not self.messages:
            self.messages += (await self.post("listen", heard=self.heard))["messages"]
            self.heard += len(self.messages)
        return self.messages.pop(0)

    async def ask(self, op, **fields):
        await self.tell(op=op, id=self.told + 1, **fields)
        return await self.next()


OBSERVED = "SELECT 1 FROM onceward.streams WHERE app = %s AND state = 'committed'"
MAIL = {"kind": "tool", "name": "mail", "key": True, "options": {"wait": 0.1}}
SEVEN = {"name": "mail", "args": {}, "key": [7]}


async def test_an_answer_that_is_lost_with_its_session_is_no_second_effect(shop):
    async with behind_proxy(shop) as (proxy, agent):
        stalled = shop.provider.stall_reply("tip")
        first = agent("tip", order="7")
        await stalled.reached()
        proxy.plan = lambda _: Fault.DROP_REPLY
        await stalled.open()
        await until(lambda: shop.site.ledger.sql(OBSERVED, [shop.app]))
        proxy.plan = lambda _: Fault.DROP_REQUEST
        await until(lambda: not sessions(shop))
        proxy.plan = lambda _: None
        assert await first == {"receipt": 1}
        assert await agent("tip", order="7") == {"receipt": 2}


async def test_a_call_that_never_reached_its_dead_agent_is_not_held(shop):
    agent = await shop.agent()
    with pytest.raises(Failed, match=r"^Held"):
        await agent("pay", order="7", cents=500)
    id = await agent.hold("approval")
    await agent.kill()
    await shop.operator.approve(id, "ada", {}, None)
    await until(lambda: not sessions(shop))
    assert await (await shop.agent())("pay", order="7", cents=500) == {"receipt": 1}
    assert shop.provider.acts == ["pay 7-500"]


async def test_an_outcome_outlives_the_server(shop):
    with serving(shop.site.ledger) as server:
        agent = await shop.agent(ONCEWARD_URL=server.url)
        stalled = shop.provider.stall_reply("mail")
        await agent("start", workflow="book", order="7")
        await stalled.reached()
        server.terminate()
        assert await asyncio.to_thread(server.wait) == 0
    await stalled.open()
    with contextlib.ExitStack() as stack:
        again = serving(shop.site.ledger, "--port", server.url.rpartition(":")[2])
        await asyncio.to_thread(stack.enter_context, again)
        assert await agent("result", id="book:7") == {"receipt": 1}
    assert shop.provider.acts == ["charge 7", "reserve 7", "mail 7"]


@pytest.mark.parametrize("door", REMOTE_DOORS)
async def test_an_outcome_outlives_a_crash_of_the_database(
    door, private_ledger, tmp_path, tmp_path_factory
):
    ledger = private_ledger
    with operating(ledger) as host, serving(ledger) as server:
        async with open_shop(
            door, Site(ledger, host, server.url, tmp_path_factory), tmp_path
        ) as shop:
            agent, stalled = await shop.agent(), shop.provider.stall_reply("tip")
            first = agent("tip", order="7")
            await stalled.reached()
            await asyncio.to_thread(ledger.cluster.kill)
            await stalled.open()
            await until(lambda: host.ledger.failure)
            await asyncio.to_thread(ledger.cluster.start)
            try:
                assert await first == {"receipt": 1}
            except Failed as failed:  # the outage has outlasted its wait
                assert str(failed).startswith("Held")
                await until(lambda: ledger.sql(OBSERVED, [shop.app]))
                assert await agent("tip", order="7") == {"receipt": 1}
            assert await agent("book", order="7") == {"receipt": 2}
    assert shop.provider.acts == ["tip 7", "charge 7", "reserve 7", "mail 7"]


async def test_producers_share_nothing_whatever_they_call_their_apps(site, credentials):
    sent = []

    def shop(whose):
        app = App("shop", url=site.url, credential=credentials()[1])

        @app.tool(key="order", wait=0.1)
        async def mail(order: str):
            sent.append(whose)
            raise ConnectionError

        @app.workflow(key="order")
        async def book(order: str):
            pass

        app.mail, app.book = mail, book
        return app

    async with shop("ours") as ours, shop("theirs") as theirs:
        with pytest.raises(ow.Held) as held:
            await theirs.mail("7")
        id = await theirs.book.start("7")
        assert await ours.holds() == []
        for other in (id, held.value.effect_id):
            with pytest.raises(ow.Invalid, match="There is no"):
                await ours.status(other)
        with pytest.raises(ow.Held):
            await ours.mail("7")
    assert sent == ["theirs", "ours"]


async def test_a_session_is_its_producers_alone(site, credentials):
    async with Client(site.url, credentials()[1]) as one, Client(site.url, credentials()[1]) as two:
        owner, other = await Raw(one).open(MAIL), await Raw(two).open(MAIL)
        order = await owner.ask("call", **SEVEN)
        await other.tell(op="late", attempt=order["attempt"], value="forged")
        await other.ask("holds")
        other.session = owner.session
        assert "gone" in await other.tell(op="done", order=order["order"], value="forged")
        await owner.tell(op="done", order=order["order"], value="real")
        assert (await owner.next())["value"] == "real"


async def test_an_agent_cannot_end_its_own_hold(site, credentials):
    async with Client(site.url, credentials()[1]) as client:
        agent = await Raw(client).open(MAIL)
        order = await agent.ask("call", **SEVEN)
        await agent.tell(op="done", order=order["order"], error={"types": ["Error"]})
        id = (await agent.next())["error"]["effect_id"]
        await agent.tell(op="done", order=order["order"], value=1)
        await agent.tell(op="late", attempt=order["attempt"], value=1)
        await agent.tell(op="late", attempt=order["attempt"], error={"verdict": "not_sent"})
        for op in ("resolve", "approve", "abort"):
            assert "knows no op" in (await agent.ask(op, effect_id=id))["error"]["message"]
        assert (await agent.ask("call", **SEVEN))["error"]["type"] == "Held"


async def test_an_order_says_how_long_it_may_wait_to_start(site, credentials):
    async with Client(site.url, credentials()[1]) as client:
        agent = await Raw(client).open(MAIL, lease=2)
        await agent.tell(op="call", id=1, **SEVEN)
        first = (await agent.post("listen"))["messages"][0]

        async def again():
            return (await agent.post("listen"))["messages"][0]["start_within"] < 0

        assert first["start_within"] < 1 + 2 / 3  # half a lease from its intent
        await until(again)


async def test_a_signal_whose_answer_crosses_a_cancel_is_put_back(site, credentials):
    async with Client(site.url, credentials()[1]) as client:
        agent = await Raw(client).open({"kind": "workflow", "name": "wait", "key": True})
        await agent.ask("signal", workflow_id="wait:7", name="go", payload="only")
        await agent.tell(op="workflow", id=100, name="wait", key=[7])
        inside = {"in": (await agent.next())["order"], "name": "go"}

        async def answer(id):
            await agent.tell(op="receive", id=id, **inside)
            while (message := await agent.next())["op"] == "probe":
                await agent.tell(op="probed", probe=message["probe"], idle=False)
            return message["value"]

        assert await answer(101) == "only"
        await agent.tell(op="cancel", id=101)
        assert await answer(102) == "only"


async def test_rights_bound_its_messages_and_a_revocation_holds_them(site, credentials):
    name, credential = credentials(sends_to=["billing"])
    app = App("shop", url=site.url, credential=credential)
    async with app:
        with pytest.raises(ow.Invalid, match="may not send to payroll"):
            await app.send("payroll", 1)
        with pytest.raises(ow.Invalid, match="may not send to payroll"):
            await app.ask("payroll", 1)
        await app.send("billing", 1)
        await Producers(site.host).revoke(name, "ada")
        with pytest.raises(ow.Misconfigured, match="revoked"):
            await app.holds()
    assert (await Producers(site.host).leftovers(name)).messages == {"billing": 1}

    reader = App("shop", url=site.url, credential=credentials()[1])
    reader.inbox("billing")(_handle)
    with pytest.raises(ow.Refused, match="may not read billing"):
        await reader.__aenter__()


async def _handle(message):
    pass


@pytest.mark.parametrize(
    ("declaration", "cause"),
    [
        ({"kind": "shell", "name": "x"}, "kind must be"),
        ({"kind": "tool", "name": "onceward:send"}, "The name of a tool"),
        ({"kind": "tool", "name": "x", "options": {"dedupe_for": 1}}, "cannot have the option"),
        ({"kind": "tool", "name": "x", "options": {"timeout": "1"}}, "must be seconds"),
        ({"kind": "tool", "name": "x", "options": {"timeout": 1e6}}, "3600 seconds at most"),
        ({"kind": "tool", "name": "x", "options": {"retained_for": 1}}, "no lookup"),
        ({"kind": "tool", "name": "x", "hooks": ["records"]}, "hooks.0 is wrong"),
        ({"kind": "tool", "name": "x", "cancel": {}}, "needs expires_in"),
        ({"kind": "workflow", "name": "x", "schedule": "often"}, "no cron expression"),
        ({"kind": "workflow", "name": "x", "require": ["speed"]}, "The profiles are"),
    ],
)
async def test_a_wrong_declaration_is_refused(site, credentials, declaration, cause):
    async with Client(site.url, credentials()[1]) as client:
        with pytest.raises(ow.Invalid, match=re.escape(cause)):
            await Raw(client).open(declaration)


async def test_a_wrong_request_is_answered_and_the_session_goes_on(site, credentials):
    wrong = [
        ("call", {"name": "post"}, "no tool named"),
        ("call", {"name": "mail"}, "needs a key"),
        ("call", SEVEN | {"key": [None]}, "is empty"),
        ("call", SEVEN | {"key": []}, "is empty"),
        ("call", SEVEN | {"args": []}, "args is wrong"),
        ("call", SEVEN | {"args": {"text": "x" * 600_000}}, "larger than"),
        ("call", SEVEN | {"tenant": {}}, "A tenant must be"),
        ("call", SEVEN | {"in": 99}, "has ended"),
        ("stage", SEVEN, "outside any workflow"),
        ("sleep", {"seconds": 1}, "only inside a workflow"),
        ("status", {"workflow_id": ""}, "id must be"),
    ]
    async with Client(site.url, credentials()[1]) as client:
        agent = await Raw(client).open(MAIL)
        for op, fields, cause in wrong:
            error = (await agent.ask(op, **fields))["error"]
            assert (error["type"], cause in error["message"]) == ("Invalid", True), error
        assert (await agent.ask("holds"))["value"] == []


async def test_agents_cost_no_connections_of_their_own(site, credentials):
    def connections():
        query = "SELECT count(*) FROM pg_stat_activity WHERE datname = current_database()"
        return site.ledger.raw_sql(query)[0][0]

    async with Client(site.url, credentials()[1]) as client:
        agents = [await Raw(client).open() for _ in range(20)]
        assert [(await agent.ask("holds"))["value"] for agent in agents] == [[]] * 20
        assert connections() < 20
        for agent in agents:
            await agent.tell(op="close")


async def test_a_secret_is_stored_for_its_tool_and_shown_to_nobody(site, credentials):
    app, given = App("shop", url=site.url, credential=credentials()[1]), []

    @app.tool(key="order", secret="card", wait=0.1)
    async def charge(order: str, card: str):
        given.append(card)
        raise ConnectionError(f"no way to charge {card}")

    async with app:
        with pytest.raises(ow.Held) as held:
            await charge("7", "4242424242424242")
        (hold,) = await app.holds()
    assert given == ["4242424242424242"]
    assert "no way to charge" in hold.reason
    assert "4242" not in json.dumps([str(held.value), hold.reason, hold.args])
