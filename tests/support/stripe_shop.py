"""A shop that sells through the Stripe connector, against the stand-in."""

import pytest
import stripe

from support.scripted_http import serving
from support.stripe_stand_in import KEY, StandIn

CARD = (900, "eur", "cus_1", "pm_good")


@pytest.fixture
def bank(monkeypatch):
    monkeypatch.setattr(stripe, "enable_telemetry", False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    bank = StandIn()
    with serving(bank) as bank.port:
        yield bank
        bank.finish.set()


def sdk(port, key=KEY, **options):
    address = {"api": f"http://127.0.0.1:{port}"}
    return stripe.StripeClient(key, base_addresses=address, max_network_retries=5, **options)


def selling(app, tool, then=lambda payment: None):
    @app.workflow(key="order")
    async def sell(order: str) -> str:
        payment = await tool(order, *CARD)
        then(payment)
        return payment

    return sell


def sold_out(payment):
    raise ValueError("sold out")
