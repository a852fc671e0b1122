"""Against localstripe, which ignores keys: only the lookups stand between a loss and a double."""

import asyncio
import re
from collections import Counter

import pytest
import stripe
from support.listings import QUICK, disputes, listed
from support.proxy import LOSSES, Proxy
from support.services import DECLINED_CARD, GOOD_CARD, STRIPE_KEY, localstripe
from support.stripe_stand_in import without_keys
from support.waiting import until

import onceward as ow
from onceward.connectors.stripe import Stripe

STORIES = {
    "paid": ("succeeded", 0),
    "refunded in part": ("succeeded", 400),
    "undone": ("succeeded", 900),
    "captured": ("succeeded", 0),
    "cancelled": ("canceled", 0),
    "declined": ("requires_payment_method", 0),
}


async def test_every_write_meets_every_loss_and_happens_once(app, monkeypatch):
    monkeypatch.setattr(stripe, "enable_telemetry", False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    faults, hit = {fault.name: fault for fault in LOSSES}, set()

    def plan(exchange):
        write = (exchange.target, exchange.body)
        if exchange.verb == "POST" and write not in hit:
            hit.add(write)
            return faults[exchange.client]

    async with localstripe() as local, Proxy(plan, lag=0.2) as proxy:
        tools = {}
        for name in faults:
            client = stripe.StripeClient(
                STRIPE_KEY,
                base_addresses={"api": f"http://127.0.0.1:{await proxy.http(local.port, name)}"},
                http_client=stripe.RequestsClient(timeout=1),
            )
            tools[name] = without_keys(settles_in=3)(app, client, name=name)

        @app.workflow(key="customer")
        async def sell(customer: str, card: str, story: str, fault: str) -> None:
            payments = tools[fault]
            tool = payments.authorize if story in ("captured", "cancelled") else payments.pay
            payment = await tool(customer, 900, "eur", customer, card)
            if story == "refunded in part":
                await payments.refund(customer, payment, 400)
            if story in ("undone", "cancelled"):
                raise ValueError("sold out")

        sales = []
        for fault in faults:
            for story in STORIES:
                customer = await local.customer(DECLINED_CARD if story == "declined" else GOOD_CARD)
                card = (await local.http.get(f"customers/{customer}")).json()["default_source"]
                sales.append((customer, card, story, fault))
        ends = await asyncio.gather(*(sell(*sale) for sale in sales), return_exceptions=True)
        await until(lambda: proxy.idle)
        intents, refunds = await local.records("payment_intents"), await local.records("refunds")

    assert len(hit) == sum(bool(e.fault) for e in proxy.exchanges) == 10 * len(LOSSES)
    refunded = Counter()
    for refund in refunds:
        refunded[refund["payment_intent"]] += refund["amount"]
    for (customer, _, story, _), end in zip(sales, ends, strict=True):
        own = [(i["status"], refunded[i["id"]]) for i in intents if i["customer"] == customer]
        assert own == [STORIES[story]], story
        if story in ("undone", "cancelled", "declined"):
            assert isinstance(end, ow.Aborted) and not end.residue, end
        else:
            assert end is None


class Unfiltered(stripe.RequestsClient):
    """Unlike Stripe, localstripe answers 500 to a list of refunds by their time."""

    def request(self, method, url, *rest):
        return super().request(method, re.sub(r"(?<=refunds\?)created[^&]*&", "", url), *rest)


async def test_a_second_record_of_each_kind_is_flagged(app, ledger, monkeypatch):
    monkeypatch.setattr(stripe, "enable_telemetry", False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    async with localstripe() as local:
        address = {"api": f"http://127.0.0.1:{local.port}"}
        client = stripe.StripeClient(STRIPE_KEY, base_addresses=address, http_client=Unfiltered())
        payments = Stripe(app, client, reconcile_every=QUICK)
        customer = await local.customer(GOOD_CARD)
        card = (await local.http.get(f"customers/{customer}")).json()["default_source"]
        sale = {"amount": 900, "currency": "eur", "customer": customer, "payment_method": card}

        @app.workflow(key="keep")
        async def sell(keep: bool) -> None:
            await payments.authorize(str(keep), **sale)
            payment = await payments.pay(str(keep), **sale)
            if not keep:
                raise ValueError("sold out")
            await payments.refund("case-1", payment, 400)

        await sell(True)
        with pytest.raises(ow.Aborted):
            await sell(False)
        await listed(ledger, "stripe.pay", "stripe.pay:undo", "stripe.authorize", "stripe.refund")
        assert await app.holds() == []

        hold, payment, *_ = await local.records("payment_intents")
        refunds = await local.records("refunds")
        for intent, more in ((hold, {"capture_method": "manual"}), (payment, {})):
            more |= {"confirm": True, "metadata": intent["metadata"]}
            client.v1.payment_intents.create(sale | more)
        for refund in refunds:
            client.v1.refunds.create({n: refund[n] for n in ("payment_intent", "metadata")})
        doubled = {record["metadata"]["onceward_effect"] for record in (hold, payment, *refunds)}

        await listed(ledger, "stripe.pay", "stripe.pay:undo", "stripe.authorize", "stripe.refund")
        found = await disputes(app)
    assert found.keys() == doubled and len(doubled) == 4
    assert all("more than once" in reason for reason in found.values())
