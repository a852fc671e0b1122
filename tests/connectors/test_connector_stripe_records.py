# ruff: noqa: F811
"""Reconciling with Stripe's lists and its export, on the stand-in."""

import itertools
import re
import shlex
import time

import pytest
from support.commands import run
from support.listings import QUICK, disputes, listed
from support.scripted_http import HOWTO, held
from support.stripe_shop import CARD, bank, sdk, selling, sold_out  # noqa: F401
from support.stripe_stand_in import DAY, without_keys
from support.waiting import reaches, until

import onceward as ow
from onceward.connectors import _stripe_api
from onceward.connectors.stripe import Stripe

ALL = ("stripe.pay", "stripe.pay:undo", "stripe.authorize", "stripe.refund")
_numbers = itertools.count()


@pytest.fixture
def payments(app, bank):
    return Stripe(app, sdk(bank.port), reconcile_every=QUICK)


def add(bank, like, **changes):
    id = f"{like[:2]}_x{next(_numbers)}"
    bank.records[id] = bank.records[like] | {"id": id, **changes}


async def test_ordinary_life_is_no_dispute(app, ledger, bank, payments):
    with pytest.raises(ow.Refused):
        await payments.pay("declined", 900, "eur", "cus_1", "pm_declined")
    for tenant in ("east", "west"):
        with ow.tenant(tenant):
            payment = await payments.pay("7", *CARD)
    await payments.refund("case-1", payment, 400)
    for status in ("canceled", "processing", "requires_action"):
        add(bank, payment, status=status)
    bank.records[await payments.pay("edited", *CARD)]["metadata"] = {}

    @app.workflow(key="order")
    async def sell(order: str) -> None:
        hold = await payments.authorize(order, *CARD)
        await payments.pay(order, *CARD)
        if order == "lapsed":
            bank.records[hold]["status"] = "canceled"
        elif order == "cancelled":
            sold_out(hold)

    await sell("captured")
    for order in ("lapsed", "cancelled"):
        with pytest.raises(ow.Aborted):
            await sell(order)

    await listed(ledger, *ALL)
    assert await app.holds() == []


async def test_a_hold_that_is_too_short_is_not_confirmed(app, ledger, bank):
    payments = Stripe(app, sdk(bank.port), wait=0.2, reconcile_every=QUICK)
    bank.hold_for, bank.script = DAY, [None, *["rate limit"] * 500]
    await held(selling(app, payments.authorize)("7"))

    for _ in range(3):  # one that meets a new attempt concludes nothing anyway
        await listed(ledger, "stripe.authorize")

    assert bank.records["pi_0"]["status"] == "requires_capture"
    bank.script.clear()
    await reaches(app, "sell:7", "aborted", timeout=90)


async def test_a_duplicate_is_found_among_pages_while_payments_arrive(app, ledger, bank, payments):
    await payments.pay("7", *CARD)
    for _ in range(100):
        add(bank, "pi_0", metadata={})
    bank.after_page = lambda: add(bank, "pi_0", metadata={})
    await listed(ledger, "stripe.pay")
    assert await app.holds() == []

    add(bank, "pi_0")

    [reason] = (await until(lambda: disputes(app))).values()
    assert "more than once" in reason


async def test_a_refund_that_has_failed_since_is_disputed_once(app, ledger, bank, payments):
    bank.records[await payments.refund("case-1", "pi_9")]["status"] = "failed"

    [effect_id] = await until(lambda: disputes(app))
    await app.resolve(effect_id, happened=True, by="operator")

    await listed(ledger, "stripe.refund")
    assert await app.holds() == []


async def test_a_busy_account_is_read_in_part(app, ledger, bank, payments, monkeypatch, caplog):
    monkeypatch.setattr(_stripe_api, "MOST_PAGES", 1)
    await payments.pay("7", *CARD)
    for _ in range(100):
        add(bank, "pi_0", metadata={})
    newest = await payments.pay("8", *CARD)
    add(bank, newest)

    await listed(ledger, "stripe.pay")

    assert [*await disputes(app)] == [bank.records[newest]["metadata"]["onceward_effect"]]
    assert "stripe.pay has too many records" in caplog.text


async def test_a_listing_rules_no_attempt_out(app, ledger, bank):
    payments = without_keys(settles_in=0)(app, sdk(bank.port), wait=0.2, reconcile_every=QUICK)
    read = bank._read
    bank._read = lambda request: None if "customer" in request.query else read(request)
    bank.script = ["500 before"]
    await held(payments.pay("7", *CARD))

    await listed(ledger, "stripe.pay")

    assert len(bank.writes) == 1


async def test_it_is_on_by_default_and_can_be_turned_off(app, ledger, bank):
    Stripe(app, sdk(bank.port), name="off", reconcile_every=None)
    await Stripe(app, sdk(bank.port)).pay("7", *CARD)
    with pytest.raises(ow.Invalid, match="more than zero"):
        Stripe(ow.App("other"), sdk(bank.port), reconcile_every=0)

    def due():
        found = dict(ledger.sql("SELECT tool, due_at FROM onceward.listings"))
        return found.keys() >= {*ALL} and found

    found = await until(due)
    assert found.keys() == {*ALL} and found["stripe.pay"].timestamp() > time.time() + 400


async def test_the_howtos_command_clears_holds(app, bank, tmp_path):
    payments = Stripe(app, sdk(bank.port), wait=0.2)
    bank.script, bank.readable = ["500 after"] * 500, False
    ids = [(await held(payments.pay(order, *CARD))).effect_id for order in "78"]
    export = tmp_path / "unified_payments.csv"
    export.write_text(
        "id,Created date (UTC),Amount,Status,PaymentIntent ID,onceward_effect (metadata)\n"
        f"ch_1,2026-03-01 09:00:00,9.00,Paid,pi_7,{ids[0]}\n"
        f"ch_2,2026-03-01 09:00:01,9.00,Failed,pi_8,{ids[1]}\n"
    )
    command = re.search(r"\$ onceward (.*?)```", (HOWTO / "stripe.md").read_text(), re.S)[1]
    verb, name, *options = shlex.split(command.replace("\\\n", ""))

    async def is_applied():  # an effect that is being sent again just then is left out
        await run(verb, str(tmp_path / name), *options, "--apply", "--by", "operator")
        return (await app.status(ids[0])).state == "committed"

    await until(is_applied, 90)
    assert (await app.status(ids[0])).result == "pi_7"
    assert (await app.status(ids[1])).state != "committed"
