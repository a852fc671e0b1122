"""Stripe's documented behaviour, with the real SDK and a stand-in."""

import asyncio
import copy
import importlib
import itertools
import socket
import sys

import pytest
import requests
import stripe
from support.scripted_http import held, howto, ledger_text
from support.stripe_shop import CARD, sdk, selling, sold_out
from support.stripe_shop import bank as bank
from support.stripe_stand_in import DAY, KEY, without_keys
from support.waiting import reaches, until

import onceward as ow
from onceward._core.messaging.message import Letter, Origin
from onceward.connectors.stripe import Stripe

_events = itertools.count()


@pytest.fixture
def payments(app, bank):
    return Stripe(app, sdk(bank.port))


@pytest.fixture
def impatient(app, bank):
    """Its callers get `Held` at once."""
    return Stripe(app, sdk(bank.port), wait=0.2)


async def webhook(app, record):
    letter = Letter(
        "webhook:stripe",
        "payments",
        f"evt_{next(_events)}",
        {"data": {"object": copy.deepcopy(record)}},
        origin=Origin("signed"),
    )
    host = app._host()
    await reaches(app, await host.ask(lambda _: host.bus.send(letter)), "done")


async def test_a_lost_reply_is_replayed_under_the_effect_id(payments, bank):
    bank.script, bank.readable = ["lose reply"], False
    paying = asyncio.create_task(payments.pay("7", *CARD))
    await until(lambda: len(bank.writes) > 1)
    bank.readable = True

    assert await paying == await payments.pay("7", *CARD) == "pi_0"
    [intent] = bank.all("payment_intent")
    assert {key for _, key in bank.writes} == {intent["metadata"]["onceward_effect"]}


@pytest.mark.parametrize("fate", ["lose reply", "500 after"])
async def test_the_lookup_finds_it_and_the_sdk_retries_nothing(payments, bank, fate):
    bank.script = [fate]
    assert await payments.pay("7", *CARD) == "pi_0"
    assert len(bank.writes) == 1
    assert [(read.path, read.query["customer"]) for read in bank.reads] == [
        ("/v1/payment_intents", "cus_1")
    ]


async def test_a_saved_500_is_held_until_stripe_rolls_it_forward(app, impatient, bank):
    bank.script = ["500 before"]
    hold = await held(impatient.pay("7", *CARD))
    await until(lambda: len(bank.writes) > 2)
    assert ({key for _, key in bank.writes}, bank.records) == ({hold.effect_id}, {})

    bank.execute(bank.interrupted)

    assert (await reaches(app, hold.effect_id, "committed")).result == "pi_0"
    assert len(bank.records) == 1


async def test_a_clash_with_the_first_request_is_no_failure(payments, bank):
    bank.script = ["slow"]
    paying = asyncio.create_task(payments.pay("7", *CARD))
    await until(lambda: len(bank.writes) > 2)
    assert not paying.done()
    bank.finish.set()
    assert (await paying, len(bank.records)) == ("pi_0", 1)


@pytest.mark.parametrize("readable", [True, False])
async def test_a_decline_whose_reply_was_lost_is_a_refusal(payments, bank, readable):
    bank.script, bank.readable = ["lose reply"], readable
    with pytest.raises(ow.Refused, match="declined"):
        await payments.pay("7", 900, "eur", "cus_1", "pm_declined")

    assert await payments.pay("7", *CARD) == "pi_1"
    assert bank.writes[0][1] != bank.writes[-1][1]


async def test_only_a_saved_400_speaks_for_an_earlier_attempt(payments, bank):
    bank.script = ["lose reply"]
    with pytest.raises(ow.Refused, match="No such payment_intent"):
        await payments.refund("case-1", "pi_missing")

    bank.script, bank.readable = ["lose reply", "invalid", "other arguments", "rate limit"], False
    paying = asyncio.create_task(payments.pay("7", *CARD))
    await until(lambda: not bank.script)
    bank.readable = True
    assert (await paying, len(bank.records)) == ("pi_0", 1)


async def test_a_closed_port_and_a_rate_limit_are_not_sent(app, bank, impatient):
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        away = Stripe(app, sdk(bound.getsockname()[1]), name="away", wait=0.2)
        assert (await held(away.pay("7", *CARD))).kind == "unsent"
    bank.script = ["rate limit"] * 50
    assert (await held(impatient.pay("7", *CARD))).kind == "unsent"


@pytest.mark.parametrize("status", ["processing", "requires_action"])
@pytest.mark.parametrize(("end", "state"), [("succeeded", "committed"), ("canceled", "aborted")])
async def test_a_payment_under_way_is_held_until_it_ends(app, impatient, bank, status, end, state):
    bank.script = [status]
    await held(selling(app, impatient.pay)("7"))
    bank.records["pi_0"]["status"] = end
    await reaches(app, "sell:7", state)
    assert len(bank.records) == 1


@pytest.mark.parametrize(("end", "state"), [("succeeded", "aborted"), ("failed", "residue")])
async def test_an_abort_is_not_over_while_its_refund_is_pending(app, impatient, bank, end, state):
    bank.script = [None, "pending"]
    await held(selling(app, impatient.pay, sold_out)("7"))
    await until(lambda: bank.all("refund"))
    assert (await app.status("sell:7")).state not in ("aborted", "residue")

    bank.records["re_1"]["status"] = end

    await reaches(app, "sell:7", state)
    assert [refund["payment_intent"] for refund in bank.all("refund")] == ["pi_0"]


@pytest.mark.parametrize("as_undo", [False, True])
async def test_a_refund_that_fails_later_is_disputed(app, payments, bank, as_undo):
    app.inbox("payments")(lambda message: payments.settle_sync(message))
    if as_undo:
        with pytest.raises(ow.Aborted):
            await selling(app, payments.pay, sold_out)("7")
    else:
        await payments.refund("case-1", await payments.pay("7", *CARD), 400)
        assert bank.records["re_1"]["amount"] == "400"
    refund = bank.records["re_1"]
    await webhook(app, refund)
    assert await app.holds() == []

    await webhook(app, refund | {"status": "failed", "failure_reason": "lost_or_stolen_card"})

    [hold] = await app.holds()
    assert (hold.kind, hold.effect_id) == ("disputed", refund["metadata"]["onceward_effect"])


async def test_a_webhook_settles_what_no_lookup_can(app, impatient, bank):
    app.inbox("payments")(lambda message: impatient.settle_sync(message))
    bank.script, bank.lists = ["500 after"], False
    hold = await held(impatient.pay("7", *CARD))
    intent = bank.records["pi_0"]
    foreign = intent | {"id": "pi_of_another_account_or_mode"}
    for other in ({}, foreign, intent | {"object": "charge"}, intent | {"status": "processing"}):
        await webhook(app, other)
    assert (await app.status(hold.effect_id)).state == "held"

    await webhook(app, intent)

    assert (await reaches(app, hold.effect_id, "committed")).result == "pi_0"


@pytest.mark.parametrize("fate", [None, "lose reply", "500 after"])
async def test_a_hold_is_captured_on_commit_and_cancelled_on_abort(app, payments, bank, fate):
    app.inbox("payments")(lambda message: payments.settle_sync(message))
    sell = selling(app, payments.authorize, lambda id: id == "pi_1" and sold_out(id))
    bank.script = [fate] * 4

    await sell("7")
    with pytest.raises(ow.Aborted) as caught:
        await sell("8")

    assert not caught.value.residue
    assert [intent["status"] for intent in bank.records.values()] == ["succeeded", "canceled"]
    assert len({key for _, key in bank.writes}) == len(bank.writes) == 4
    await webhook(app, bank.records["pi_1"])
    assert await app.holds() == []


async def test_a_hold_that_lapsed_aborts_with_no_residue(app, payments, bank):
    sell = selling(app, payments.authorize, lambda id: bank.records[id].update(status="canceled"))
    with pytest.raises(ow.Aborted) as caught:
        await sell("7")
    assert not caught.value.residue


@pytest.mark.parametrize("script", [[], ["lose reply"], [None, "lose reply"], [None, "rate limit"]])
async def test_a_hold_shorter_than_the_contract_is_released(app, payments, bank, script):
    bank.hold_for, bank.script = DAY, list(script)
    with pytest.raises(ow.Aborted):
        await selling(app, payments.authorize)("7")
    assert [intent["status"] for intent in bank.records.values()] == ["canceled"]


@pytest.mark.parametrize(("others", "state"), [(250, "committed"), (1000, "held")])
async def test_the_lookup_is_paged_and_bounded(app, bank, others, state):
    payments = without_keys(settles_in=0)(app, sdk(bank.port), wait=0.2)
    bank.script, bank.readable = ["lose reply"], False
    hold = await held(payments.pay("7", *CARD))
    await until(lambda: bank.records)
    alike = bank.records["pi_0"] | {"metadata": {}}
    bank.records |= {f"pi_x{n}": alike | {"id": f"pi_x{n}"} for n in range(others)}
    bank.reads.clear()
    bank.readable = True

    if state == "held":
        await until(lambda: len(bank.reads) > 12)
    await reaches(app, hold.effect_id, state)
    assert len(bank.writes) == 1


async def test_no_key_reaches_the_ledger(app, ledger, bank):
    wrong = Stripe(app, sdk(bank.port, "wrong-hush"), blocking=True)
    with pytest.raises(ow.Refused, match="401"):
        await asyncio.to_thread(wrong.pay, "7", *CARD)
    broken = Stripe(app, sdk(bank.port, "broken\nhush"), name="broken", wait=0.2)
    await held(broken.pay("7", *CARD))
    await until(lambda: "InvalidHeader" in ledger_text(ledger))
    assert "hush" not in ledger_text(ledger)


async def test_the_client_must_be_stripes_and_must_not_retry(app, bank):
    """Of a session's tries only the last is seen, whose 429 would pass for a payment not made."""
    with pytest.raises(ow.Invalid, match="StripeClient"):
        Stripe(app, KEY)
    client = sdk(bank.port, http_client=stripe.RequestsClient(session=(own := requests.Session())))
    Stripe(app, client)
    own.mount("http://", requests.adapters.HTTPAdapter(max_retries=2))
    with pytest.raises(ow.Invalid, match="retries"):
        Stripe(app, client, name="retrying")


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "stripe", None)
    monkeypatch.delitem(sys.modules, "onceward.connectors.stripe")
    with pytest.raises(ow.Misconfigured, match="pip install 'stripe<"):
        importlib.import_module("onceward.connectors.stripe")


async def test_a_refund_can_wait_for_approval(app, bank):
    payments = Stripe(app, sdk(bank.port), wait=0.2, approval=lambda amount: amount is None)
    payment = await payments.pay("7", *CARD)
    assert (await held(payments.refund("case-1", payment))).kind == "approval"
    assert bank.all("refund") == []


async def test_the_howto(ledger, bank, monkeypatch):
    monkeypatch.setenv("STRIPE_KEY", KEY)
    client = sdk(bank.port)
    monkeypatch.setattr(stripe.StripeClient, "__init__", lambda s, _: vars(s).update(vars(client)))
    page = howto("stripe")
    async with page["app"] as app:
        assert await page["sell"]("7", "cus_1", "pm_good") == "pi_0"
        await page["payments"].refund("case-1", "pi_0")
        await webhook(app, bank.records["re_1"] | {"status": "failed"})
        assert [hold.kind for hold in await app.holds()] == ["disputed"]
    assert bank.records["pi_0"]["status"] == "succeeded"


async def test_a_hold_that_someone_captured_keeps_its_abort_open(app, bank):
    """A refused cancel would count as gone once the hold's time is up, with the money taken."""
    payments = Stripe(app, sdk(bank.port), wait=0.2, expires_in=1)

    def capture_by_hand(payment):
        bank.records[payment]["status"] = "succeeded"
        sold_out(payment)

    with pytest.raises(ow.Held):
        await selling(app, payments.authorize, capture_by_hand)("7")
    await until(lambda: len(bank.writes) > 2)

    async def named():
        return [hold for hold in await app.holds() if "pi_0 was captured" in hold.reason]

    await until(named)
    assert (await app.status("sell:7")).state != "aborted"


async def test_a_capture_that_someone_made_first_is_no_refusal_while_reads_fail(
    app, payments, bank
):
    def capture_by_hand(payment):
        bank.records[payment]["status"], bank.readable = "succeeded", False

    sale = asyncio.create_task(selling(app, payments.authorize, capture_by_hand)("7"))
    await until(lambda: len(bank.writes) > 2)
    bank.readable = True

    assert await sale == "pi_0"


async def test_no_argument_can_drop_out_of_a_request(payments, bank):
    """The SDK leaves out what is empty, and a refund with no amount is of everything."""
    payment = await payments.pay("7", *CARD)
    for amount in ([], {}, "", 0, -1, 9.5, True):
        with pytest.raises(ow.Invalid, match="amount"):
            await payments.refund("case-1", payment, amount)
    for place, nothing in itertools.product(range(4), (None, "", {})):
        with pytest.raises(ow.Invalid, match="must be"):
            await payments.pay("8", *CARD[:place], nothing, *CARD[place + 1 :])
    assert len(bank.writes) == 1


@pytest.mark.parametrize("status", [401, 403])
async def test_a_key_that_is_turned_away_ends_no_refund_capture_or_cancel(
    app, payments, bank, status
):
    @app.workflow(key="order")
    async def sell(order: str) -> None:
        bank.script = [None, status]
        payment = await (payments.pay if order == "refund" else payments.authorize)(order, *CARD)
        if order != "capture":
            sold_out(payment)

    await sell("capture")
    for order in ("cancel", "refund"):
        with pytest.raises(ow.Aborted) as caught:
            await sell(order)
        assert not caught.value.residue
    statuses = [intent["status"] for intent in bank.all("payment_intent")]
    assert (statuses, len(bank.all("refund"))) == (["succeeded", "canceled", "succeeded"], 1)


async def test_a_408_is_unknown(impatient, bank):
    bank.script = [408] * 50
    assert (await held(impatient.pay("7", *CARD))).kind == "unknown"
