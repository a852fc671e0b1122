"""How each kind of provider signs a delivery, and what of it can therefore be believed."""

import base64
import hashlib
import hmac
import re
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import NamedTuple
from urllib.parse import unquote_to_bytes

from ..._core.errors import Invalid, Misconfigured
from ..._core.messaging import wire
from ..._core.messaging.message import LONGEST_KEY
from ..._core.records.types import Json
from ..._extras import install_command
from ..arrivals import Unverified

_TIME = re.compile(r"[1-9][0-9]{0,10}")
_KEY = re.compile(rf"[!-~]{{1,{LONGEST_KEY}}}")


class Delivery(NamedTuple):
    """One request, cut down to what its scheme gives a meaning. None of it is verified."""

    body: bytes
    signatures: list[str]
    timestamp: str = ""
    id: str = ""
    event: str = ""

    @property
    def time(self) -> int | None:
        return int(self.timestamp) if _TIME.fullmatch(self.timestamp) else None


class Scheme:
    def key_of(self, secret: str) -> bytes:
        """Raises `ValueError` with a clause that quotes nothing of the secret."""
        raise NotImplementedError

    def read(self, headers: Mapping[str, str], body: bytes) -> Delivery:
        raise NotImplementedError

    def sign(self, key: bytes, delivery: Delivery) -> str:
        raise NotImplementedError

    def open(self, delivery: Delivery) -> tuple[str, Json]:
        """The key and the payload of a verified delivery. The key rests only on what is signed."""
        raise NotImplementedError

    def verify(self, keys: tuple[bytes, ...], delivery: Delivery) -> None:
        if not delivery.signatures:
            raise Unverified("it has no signature")
        given = [signature.encode() for signature in delivery.signatures]
        expected = [self.sign(key, delivery).encode() for key in keys]
        if not any(hmac.compare_digest(one, other) for one in expected for other in given):
            raise Unverified("its signature matches none of the source's secrets")


class Standard(Scheme):
    """The library only signs here, since its `verify` goes by this machine's clock."""

    def key_of(self, secret: str) -> bytes:
        try:
            import standardwebhooks  # noqa: F401
        except ImportError:
            raise Misconfigured(
                f"Standard Webhooks need an extra: {install_command('server')}"
            ) from None
        text = secret.strip().removeprefix("whsec_").rstrip("=")
        try:
            return base64.b64decode(text + "=" * (-len(text) % 4), validate=True)
        except ValueError:
            raise ValueError("is not base64, with or without whsec_ before it") from None

    def read(self, headers: Mapping[str, str], body: bytes) -> Delivery:
        signatures = headers.get("webhook-signature", "").split()
        return Delivery(
            body, signatures, headers.get("webhook-timestamp", ""), headers.get("webhook-id", "")
        )

    def sign(self, key: bytes, delivery: Delivery) -> str:
        from standardwebhooks import Webhook

        # With a dot in the id, the same signed bytes could be cut into another id, time and body.
        if not _KEY.fullmatch(delivery.id) or "." in delivery.id:
            raise Unverified(
                f"its webhook-id is not 1 to {LONGEST_KEY} visible ASCII characters with no dot"
            )
        time = datetime.fromtimestamp(_signed_time(delivery), UTC)
        return Webhook(key).sign(delivery.id, time, delivery.body)

    def open(self, delivery: Delivery) -> tuple[str, Json]:
        return delivery.id, _value(delivery.body)


class Stripe(Scheme):
    def key_of(self, secret: str) -> bytes:
        if not secret.strip().startswith("whsec_"):
            raise ValueError("does not start with whsec_, as an endpoint's signing secret does")
        return secret.strip().encode() if secret.strip() != "whsec_" else b""

    def read(self, headers: Mapping[str, str], body: bytes) -> Delivery:
        # Its other items can show a part of the secret, so they are not kept.
        items = [
            item.strip().partition("=") for item in headers.get("stripe-signature", "").split(",")
        ]
        times = (value for name, _, value in items if name == "t")
        return Delivery(body, [value for name, _, value in items if name == "v1"], next(times, ""))

    def sign(self, key: bytes, delivery: Delivery) -> str:
        return hmac.digest(key, b"%d.%b" % (_signed_time(delivery), delivery.body), "sha256").hex()

    def open(self, delivery: Delivery) -> tuple[str, Json]:
        event = _value(delivery.body)
        id = event.get("id") if isinstance(event, dict) else None
        return id if isinstance(id, str) and _KEY.fullmatch(id) else _digest(delivery), event


class GitHub(Scheme):
    """Only the body is signed: no time, no id, no event's name and no content type."""

    def key_of(self, secret: str) -> bytes:
        return secret.strip("\r\n").encode()

    def read(self, headers: Mapping[str, str], body: bytes) -> Delivery:
        signatures = headers.get("x-hub-signature-256", "").split()
        id, event = (headers.get(f"x-github-{name}", "") for name in ("delivery", "event"))
        return Delivery(body, signatures, "", id, event)

    def sign(self, key: bytes, delivery: Delivery) -> str:
        return "sha256=" + hmac.digest(key, delivery.body, "sha256").hex()

    def open(self, delivery: Delivery) -> tuple[str, Json]:
        body = delivery.body
        if body.startswith(b"payload="):
            body = unquote_to_bytes(body.removeprefix(b"payload=").replace(b"+", b" "))
        return _digest(delivery), _value(body)

    @staticmethod
    def name_event(events: tuple[str, ...], claimed: str, body: Json) -> Json:
        """The secret vouches for a name only where the webhook that holds it sends no other."""
        if isinstance(body, dict) and {"zen", "hook_id"} <= body.keys():
            return {"event": "ping", "claimed_event": "ping", "body": body}
        if claimed not in events:
            raise Unverified(f"its event {claimed[:60]!r} is not among the source's events")
        event = claimed if len(events) == 1 else None
        return {"event": event, "claimed_event": claimed, "body": body}


SCHEMES: dict[str, Scheme] = {"standard": Standard(), "stripe": Stripe(), "github": GitHub()}


def _signed_time(delivery: Delivery) -> int:
    if delivery.time is None:
        raise Unverified("it has no timestamp in whole seconds")
    return delivery.time


def _digest(delivery: Delivery) -> str:
    return "sha256:" + hashlib.sha256(delivery.body).hexdigest()


def _value(body: bytes) -> Json:
    """A provider cannot be asked for another body, so none is turned away for its form."""
    try:
        text = body.decode("utf-8-sig")
    except UnicodeError:
        return {"base64": base64.b64encode(body).decode()}
    try:
        return wire.value_of(text.encode(), keep_digits=True)
    except Invalid:
        return text
