"""Stripe's requests, and what each answer proves."""

import re
from collections.abc import Callable, Iterator
from datetime import datetime
from typing import Any

import stripe

from .. import ABSENT, PARTIAL, PENDING, Invalid, Listed, NotSent, Refused, current
from ._exchange import Unknown
from ._records import MOST_PAGES, TooMany
from ._setup_faults import not_carried_out

MARK = "onceward_effect"
PAGES = 10

Record = dict[str, Any]

_ONCE: stripe.RequestOptions = {"max_network_retries": 0}
# Of urllib3 and of httpx, by name: the SDK runs on whichever is installed.
_NEVER_LEFT = {"ConnectTimeoutError", "ConnectError", "ConnectTimeout", "PoolTimeout"}
_CREDENTIAL = re.compile(r"\b[sr]k_\S+|\S+_secret_\S+")


class _Unread(Unknown):
    def __init__(self, error: stripe.StripeError) -> None:
        super().__init__(_words(error))
        self.status = error.http_status


class Api:
    def __init__(self, client: stripe.StripeClient, expires_in: float) -> None:
        if _session_retries(client):
            raise Invalid("Turn off the retries of the client's session: they hide what was sent.")
        self._intents: Any = client.v1.payment_intents
        self._refunds: Any = client.v1.refunds
        self._expires_in = expires_in

    def pay(self, params: Record) -> Any:
        return outcome(self._create(self._intents, params | {"confirm": True, "off_session": True}))

    def authorize(self, params: Record) -> Any:
        manual = {"confirm": True, "off_session": True, "capture_method": "manual"}
        intent = self._create(self._intents, params | manual)
        if not self._lapses_early(intent):
            return outcome(intent)
        try:
            _write(self._intents.cancel, intent["id"], suffix="-release")
        except (Refused, NotSent) as error:
            raise Unknown(f"{intent['id']} lapses too soon, and still stands: {error}") from None
        raise Refused(
            f"{intent['id']} would lapse before expires_in, so it was released", stored=True
        )

    def refund(self, params: Record) -> Any:
        return outcome(self._create(self._refunds, params))

    def find_payment(self, customer: str) -> Any:
        intent = _find(self._intents, "customer", customer)
        if intent is None:
            return ABSENT
        return PENDING if self._lapses_early(intent) else outcome(intent)

    def find_refund(self, payment: str) -> Any:
        refund = _find(self._refunds, "payment_intent", payment)
        return ABSENT if refund is None else outcome(refund)

    def end(self, intent: str, goal: str) -> Any:
        """Captures or cancels. The clock or a person may have done so already."""
        call = self._intents.capture if goal == "succeeded" else self._intents.cancel
        try:
            record, _ = _write(call, intent)
        except Refused as refusal:
            try:
                record = _read(self._intents.retrieve, intent)
            except _Unread as unread:
                raise refusal if unread.status == 404 else unread from None
            if _ended(record, goal) is ABSENT:
                raise
        ended = _ended(record, goal)
        return PENDING if ended is ABSENT else ended

    def find_end(self, intent: str, goal: str) -> Any:
        return _ended(_read(self._intents.retrieve, intent), goal)

    def payments(self, since: datetime) -> Iterator[Listed]:
        for id, intent in _made(self._intents, since):
            if intent.get("capture_method") != "manual":
                yield Listed(id, _result(intent))

    def holds(self, since: datetime) -> Iterator[Listed]:
        """A cancelled one says nothing: it may have stood, or been released as too short."""
        for id, intent in _made(self._intents, since, expand=["data.latest_charge"]):
            if intent.get("capture_method") == "manual":
                unclear = intent["status"] == "canceled" or self._lapses_early(intent)
                yield Listed(id, PENDING if unclear else _result(intent))

    def refunds(self, since: datetime) -> Iterator[Listed]:
        return (Listed(id, _result(refund)) for id, refund in _made(self._refunds, since))

    def has(self, record: Record) -> bool:
        """Whether it is in this client's account and mode. Another can have the same effect id."""
        service = self._refunds if record["object"] == "refund" else self._intents
        try:
            _read(service.retrieve, record["id"])
        except _Unread as unread:
            if unread.status != 404:
                raise
            return False
        return True

    def _create(self, service: Any, params: Record) -> Record:
        marked = params | {"metadata": {MARK: current().effect_id}}
        record, replayed = _write(service.create, marked)
        # A replay shows the record as it was then, and it may have failed or lapsed since.
        return _read(service.retrieve, record["id"]) if replayed else record

    def _lapses_early(self, intent: Record) -> bool:
        if intent["status"] != "requires_capture":
            return False
        if not isinstance(intent.get("latest_charge"), dict):
            intent = _read(self._intents.retrieve, intent["id"], {"expand": ["latest_charge"]})
        details = (intent.get("latest_charge") or {}).get("payment_method_details") or {}
        until = (details.get(details.get("type")) or {}).get("capture_before")
        return bool(until and until - intent["created"] < self._expires_in)


def _session_retries(client: stripe.StripeClient) -> bool:
    """Of a session of requests, the only kind whose retries can repeat a request that has left."""
    session = getattr(client._requestor._client, "_session", None)
    adapters = getattr(session, "adapters", {}).values()
    return any(each.max_retries.total != 0 for each in adapters if hasattr(each, "max_retries"))


def outcome(record: Record) -> Any:
    """Of a payment or a refund. Whatever may yet succeed is pending."""
    status, error = record["status"], record.get("last_payment_error")
    if status in ("succeeded", "requires_capture"):
        return record["id"]
    if status in ("failed", "canceled") or (status == "requires_payment_method" and error):
        why = (error or {}).get("message") or record.get("failure_reason") or status
        raise Refused(f"{record['id']}: {why}", stored=True)
    return PENDING


def _result(record: Record) -> Any:
    try:
        return outcome(record)
    except Refused as refusal:
        return refusal


def _ended(intent: Record, goal: str) -> Any:
    status = intent["status"]
    if status == goal:
        short = status == "succeeded" and intent.get("amount_received") not in (
            None,
            intent["amount"],
        )
        return PARTIAL if short else intent["id"]
    if status == "canceled":
        raise Refused(f"{intent['id']} was cancelled, or has lapsed", stored=True)
    if status == "succeeded":
        # Not a refusal, after which the hold would count as gone once its time is up.
        raise Unknown(f"{intent['id']} was captured, so only a refund can give the money back")
    return ABSENT if status == "requires_capture" else PENDING


def _write(call: Callable[..., Any], subject: Any, suffix: str = "") -> tuple[Record, bool]:
    """The record, and whether it is the saved answer to an earlier request."""
    try:
        made = call(subject, options=_ONCE | {"idempotency_key": current().effect_id + suffix})
    except stripe.StripeError as error:
        raise _proved_by(error) from None
    return made.to_dict(), _is_replay(made.last_response.headers)


def _read(call: Callable[..., Any], *args: Any) -> Record:
    """A read that fails says nothing of the effect."""
    try:
        record: Record = call(*args, options=_ONCE).to_dict()
    except stripe.StripeError as error:
        raise _Unread(error) from None
    return record


def _proved_by(error: stripe.StripeError) -> Exception:
    why = _words(error)
    if isinstance(error, stripe.APIConnectionError):
        return NotSent(why) if _never_left(error.__cause__) else Unknown(why)
    if isinstance(error, stripe.RateLimitError):
        return NotSent(why, retry_after=1)
    if isinstance(error, stripe.CardError):
        return Refused(why, stored=True)  # a decline comes from execution, so it is always saved
    no_access = isinstance(error, stripe.AuthenticationError | stripe.PermissionError)
    if no_access and not _is_replay(error.headers):
        return not_carried_out(why)
    if no_access or isinstance(error, stripe.InvalidRequestError):
        return Refused(why, stored=_is_replay(error.headers))
    return Unknown(why)


def _never_left(cause: BaseException | None) -> bool:
    if cause and cause.args:
        cause = getattr(cause.args[0], "reason", cause)  # requests wraps urllib3's error twice
    return any(kind.__name__ in _NEVER_LEFT for kind in type(cause).__mro__)


def _is_replay(headers: Any) -> bool:
    return any(
        (name.lower(), value) == ("idempotent-replayed", "true") for name, value in headers.items()
    )


def _words(error: stripe.StripeError) -> str:
    """Stripe's own errors quote parts of the key, and those of HTTP libraries whole headers."""
    if error.http_status is None:
        return f"the request to Stripe ended in {type(error.__cause__ or error).__name__}"
    said = error.user_message if error.error and error.http_status not in (401, 403) else None
    text = f"Stripe answered {error.http_status}" + (f": {said}" if said else "")
    return _CREDENTIAL.sub("…", text)


def _find(service: Any, field: str, value: str) -> Record | None:
    """In a list, since the search index lags by up to an hour."""
    try:
        records = _listed(service, {field: value}, PAGES)
        return next((record for record in records if _mark(record) == current().effect_id), None)
    except TooMany:
        raise Unknown(f"it is not in the first {PAGES} pages, and there are more") from None


def _made(service: Any, since: datetime, **params: Any) -> Iterator[tuple[str, Record]]:
    """The records that effects have made since then, the newest first, each after the id sent."""
    records = _listed(service, {"created": {"gte": int(since.timestamp())}, **params}, MOST_PAGES)
    return ((id, record) for record in records if (id := _mark(record)))


def _mark(record: Record) -> str | None:
    return (record.get("metadata") or {}).get(MARK)


def _listed(service: Any, params: Record, pages: int) -> Iterator[Record]:
    """Page by page, since the SDK's own paging brings its retries back.

    A page starts after a record, so one that is made meanwhile moves no other.
    """
    after: Record = {}
    for _ in range(pages):
        try:
            page = _read(service.list, params | after | {"limit": 100})
        except _Unread as unread:
            if after or not params or unread.status != 400:
                raise
            params = {}  # localstripe has no such filter, and the whole list proves as much
            continue
        yield from page["data"]
        if not page["has_more"]:
            return
        after = {"starting_after": page["data"][-1]["id"]}
    raise TooMany
