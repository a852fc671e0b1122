"""Payments, refunds and card holds on Stripe's SDK."""

import asyncio
from collections.abc import Callable
from datetime import timedelta
from typing import Any, ClassVar

from .. import PENDING, App, Invalid, Message, Misconfigured, Refused, Tool
from .._core.effect.contract import seconds
from .._extras import install_command
from ._kinds import of_kind
from ._records import declare_records

try:
    import stripe
except ModuleNotFoundError as error:
    raise Misconfigured(
        f"onceward.connectors.stripe needs an extra: {install_command('stripe')}"
    ) from error

from ._stripe_api import MARK, Api, outcome

__all__ = ["Stripe"]

_DAY = 86400


class Stripe:
    """Declares the tools `pay`, `refund` and `authorize`, which are async unless `blocking`."""

    pay: Tool[..., Any]
    refund: Tool[..., Any]
    authorize: Tool[..., Any]

    # There is no `settles_in`, since Stripe may complete a request long after its 500.
    _contract: ClassVar[dict[str, float]] = {"dedupes_for": _DAY}

    def __init__(
        self,
        app: App,
        client: stripe.StripeClient,
        *,
        name: str = "stripe",
        blocking: bool = False,
        timeout: float | timedelta = 90,
        wait: float | timedelta = 60,
        approval: bool | Callable[..., bool] = False,
        expires_in: float | timedelta = 2 * _DAY,
        reconcile_every: float | timedelta | None = 600,
    ) -> None:
        """`expires_in` is how long a card hold is relied on.

        `reconcile_every` is how often recent records are listed to find duplicates. None is never.
        """
        if not isinstance(client, stripe.StripeClient):
            raise Invalid(f"{name} takes a stripe.StripeClient, not {type(client).__name__}.")
        self._app = app
        api = self._api = Api(client, seconds("expires_in", expires_in))
        terms: dict[str, Any] = {"timeout": timeout, "wait": wait, **self._contract}

        def declare(function: Callable[..., Any], **options: Any) -> Tool[..., Any]:
            options["name"] = f"{name}.{function.__name__}"
            tool = of_kind(function, options["name"], blocking)
            declared: Tool[..., Any] = app.tool(tool, approval=approval, **terms, **options)
            return declared

        def pay(order: str, amount: int, currency: str, customer: str, payment_method: str) -> str:
            """Charge a customer's saved payment method, once per order. Returns the payment's id.

            The amount is in the currency's smallest unit, such as cents.
            """
            return _id(api.pay(_payment(amount, currency, customer, payment_method)))

        def authorize(
            order: str, amount: int, currency: str, customer: str, payment_method: str
        ) -> str:
            """Hold an amount on a saved card, to be captured on commit. Returns the payment's id.

            The amount is in the currency's smallest unit, such as cents.
            """
            return _id(api.authorize(_payment(amount, currency, customer, payment_method)))

        def refund(key: str, payment: str, amount: int | None = None) -> str:
            """Refund part of a payment, or all that is left, once per key. Returns the refund's id.

            The key names the occasion, such as a return's or a ticket's id.
            """
            part = {} if amount is None else {"amount": amount}
            return _id(api.refund({"payment_intent": payment, **part}))

        self.pay = declare(pay, key=_payment_key)
        self.pay.lookup(lambda customer: api.find_payment(customer))
        undo = self.pay.undo(name=f"{name}.pay.refund", **terms)(
            lambda result: api.refund({"payment_intent": result})
        )
        undo.lookup(lambda result: api.find_refund(result))

        self.refund = declare(refund, key=_refund_key)
        self.refund.lookup(lambda payment: api.find_refund(payment))

        self.authorize = declare(authorize, key=_payment_key, expires_in=expires_in)
        self.authorize.lookup(lambda customer: api.find_payment(customer))
        capture = self.authorize.confirm(name=f"{name}.authorize.capture", **terms)(
            lambda result: api.end(result, "succeeded")
        )
        capture.lookup(lambda result: api.find_end(result, "succeeded"))
        cancel = self.authorize.cancel(name=f"{name}.authorize.cancel", **terms)(
            lambda result: api.end(result, "canceled")
        )
        cancel.lookup(lambda result: api.find_end(result, "canceled"))

        every = reconcile_every
        declare_records(self.pay, lambda since, _: api.payments(since), every)
        declare_records(self.authorize, lambda since, _: api.holds(since), every)
        declare_records(self.refund, lambda since, _: api.refunds(since), every)
        declare_records(self.pay, lambda since, _: api.refunds(since), every, undos=True)

    async def settle(self, message: Message) -> bool:
        """Passes on what a webhook proves. False if it is no outcome of this app's effects.

        It goes by the effect id in the metadata, and first reads the payment or refund with your
        client, so that an event of another account or mode settles nothing.
        """
        effect_id, report = await asyncio.to_thread(self._own_report, message.payload)
        return bool(report) and await self._app.settle(effect_id, **report)

    def settle_sync(self, message: Message) -> bool:
        """As `settle`, for a plain handler."""
        effect_id, report = self._own_report(message.payload)
        return bool(report) and self._app.settle_sync(effect_id, **report)

    def _own_report(self, event: Any) -> tuple[str | None, dict[str, Any]]:
        effect_id, report = _report(event)
        return effect_id, report if report and self._api.has(event["data"]["object"]) else {}


def _id(found: Any) -> str:
    """A tool is annotated with its result, though it may answer that there is none yet."""
    return found  # type: ignore[no-any-return]


def _payment(amount: int, currency: str, customer: str, method: str) -> dict[str, Any]:
    return {"amount": amount, "currency": currency, "customer": customer, "payment_method": method}


def _payment_key(order: str, amount: int, currency: str, customer: str, payment_method: str) -> str:
    _check(amount, currency=currency, customer=customer, payment_method=payment_method)
    if amount is None:
        raise Invalid("amount must be given.")
    return order


def _refund_key(key: str, payment: str, amount: int | None) -> str:
    _check(amount, payment=payment)
    return key


def _check(amount: object, **texts: object) -> None:
    """The SDK leaves out what is empty, and Stripe then takes a default, such as a full refund."""
    if amount is not None and (type(amount) is not int or amount < 1):
        raise Invalid(f"amount must be a whole number above zero, not {amount!r:.80}.")
    for name, text in texts.items():
        if not (isinstance(text, str) and text):
            raise Invalid(f"{name} must be text that is not empty.")


def _report(event: Any) -> tuple[str | None, dict[str, Any]]:
    try:
        record = event["data"]["object"]
        kind, status, effect_id = record["object"], record["status"], record["metadata"][MARK]
    except (KeyError, TypeError):
        return None, {}
    # A charge inherits its payment's metadata. And a hold's later states are those of its capture
    # or cancel, so of a hold only the decline speaks for the effect that the metadata names.
    is_hold = record.get("capture_method") == "manual" and status != "requires_payment_method"
    if kind not in ("payment_intent", "refund") or is_hold:
        return None, {}
    try:
        result = outcome(record)
    except Refused as refusal:
        return effect_id, {"refused": refusal.reason}
    return effect_id, {} if result is PENDING else {"result": result}
