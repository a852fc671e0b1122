"""Envelopes as they travel between a remote producer and a site. See docs/wire-format.md."""

import hmac
import json
import re
from collections.abc import Callable
from decimal import Decimal
from typing import NamedTuple, Self

from pydantic_core import to_json

from .. import strict_json
from ..errors import Error, Invalid
from ..records.envelope import SCHEMA_VERSION, Envelope, sealed_bytes
from ..records.identity import checked_name, shorten
from ..records.types import Json
from .message import LONGEST_RELAYED_KEY

MAX_PAYLOAD = 1 << 20
MAX_VALUE = MAX_PAYLOAD // 2  # of a remote app's, so that it fits into one request
MAX_BODY = 4 << 20  # leaves room for a payload in which everything is escaped
MAX_REPLY = 8 << 20
MAX_DEPTH = 64
LARGEST_NUMBER = 2**53 - 1  # what every language's JSON reads exactly

MESSAGE, ORDERED, ASK, RECEIPT, REPLY = "message", "ordered", "ask", "receipt", "reply"
MOST_KEYS = 100  # whose replies one request asks for

_NUMBERS = ("log_id", "schema_version", "session_epoch", "issued_at")
_MOST_PARTS = 1000  # so that a stranger cannot keep the parser busy
_SEAL = re.compile(r"v([1-9][0-9]{0,8}):([0-9a-f]{64})")
_SOUND = {str: re.compile(r"[^\0\ud800-\udfff]+"), int: re.compile(r"[1-9][0-9]{0,8}")}
_KEY = re.compile(r"[0-9a-fA-F]{64}")


class UnknownSchema(Error):
    """The envelope is of a version whose fields cannot be told from here."""

    def __init__(self, version: int, fields: dict[str, Json]) -> None:
        super().__init__(f"its schema version {version} is unknown here")
        claims = (fields.get("producer_id"), fields.get("destination"))
        self.producer, self.destination = (c if isinstance(c, str) else "" for c in claims)


class TooLarge(Invalid):
    pass


class Credential(NamedTuple):
    """What a site gives a producer. The ledger's id binds its seals to that site."""

    producer: str
    ledger: str
    key_version: int
    key: bytes

    def __repr__(self) -> str:
        return f"<Credential of {self.producer}, key version {self.key_version}>"

    def written(self) -> dict[str, Json]:
        return {"format": 1, **self._asdict(), "key": self.key.hex()}

    @classmethod
    def read(cls, content: bytes) -> Self:
        """Its errors quote nothing of the content."""
        try:
            found = strict_json.loads(content)
        except (ValueError, RecursionError):
            found = None
        if not isinstance(found, dict) or found.get("format") != 1:
            raise Invalid('A credential must be a JSON object with "format": 1, and no name twice.')
        kinds = {"producer": str, "ledger": str, "key_version": int, "key": str}
        for name, kind in kinds.items():
            value = found.get(name)
            if type(value) is not kind or not _SOUND[kind].fullmatch(str(value)):
                raise Invalid(f'The credential has no valid "{name}".')
        if not _KEY.fullmatch(found["key"]):
            raise Invalid("The credential's key is not 64 hexadecimal digits.")
        producer = checked_name("a producer", found["producer"])
        return cls(producer, found["ledger"], found["key_version"], bytes.fromhex(found["key"]))

    def seal(self, envelope: Envelope, previous: str | None = None) -> Envelope:
        """With no `previous` seal, the envelope is the first of its stream."""
        text = to_seal(envelope, self.key_version, previous or self.ledger)
        return with_seal(envelope, self.key_version, hmac.digest(self.key, text, "sha256"))

    def verifies(self, envelope: Envelope, previous: str | None = None) -> bool:
        return same_seal(self.seal(envelope, previous), envelope)


def to_seal(envelope: Envelope, key_version: int, previous: str) -> bytes:
    return sealed_bytes(f"v{key_version}", previous, envelope[:9], envelope.payload)


def with_seal(envelope: Envelope, key_version: int, mac: bytes) -> Envelope:
    return envelope._replace(payload_digest=f"v{key_version}:{mac.hex()}")


def same_seal(one: Envelope, other: Envelope) -> bool:
    return hmac.compare_digest(one.payload_digest.encode(), other.payload_digest.encode())


def key_version(envelope: Envelope) -> int | None:
    """None if it has nothing that looks like a seal."""
    seal = _SEAL.fullmatch(envelope.payload_digest)
    return int(seal[1]) if seal else None


def answer(to: Envelope, kind: str, payload: Json, event_id: str, issued_at: int) -> Envelope:
    """A receipt or a reply, to be sealed upon the seal of what it answers."""
    return to._replace(
        event_id=event_id,
        log_id=to.log_id + 1,
        route_status=kind,
        issued_at=issued_at,
        payload_digest="",
        payload=json.dumps(payload, ensure_ascii=False, separators=(",", ":")).encode(),
    )


def dump(envelope: Envelope) -> bytes:
    fields = envelope._asdict() | {"payload": envelope.payload.decode()}
    return json.dumps(fields, ensure_ascii=False, separators=(",", ":")).encode()


def parse(body: bytes, largest: int = MAX_PAYLOAD) -> Envelope:
    """Raises `Invalid` or `UnknownSchema`. A missing seal is no error here: it is an empty one."""
    _require_few_parts(body)
    fields = _load("An envelope", body, _exact)
    if not isinstance(fields, dict):
        raise Invalid("An envelope must be a JSON object.")
    if (version := _number(fields, "schema_version")) != SCHEMA_VERSION:
        raise UnknownSchema(version, fields)
    if fields.get("payload_digest") is None:
        fields["payload_digest"] = ""
    if strange := fields.keys() - Envelope._fields:
        raise Invalid(f"An envelope has no field {shorten(min(strange), 60)!r}.")
    for name in Envelope._fields[:-1]:
        if name in _NUMBERS:
            fields[name] = _number(fields, name)
        elif not isinstance(v := fields.get(name), str) or shorten(v, LONGEST_RELAYED_KEY) != v:
            raise Invalid(
                f"The field {name} must be text of at most {LONGEST_RELAYED_KEY:,} characters, "
                "with no NUL."
            )
    if not isinstance(fields.get("payload"), str):
        raise Invalid("The payload must be a string that holds JSON.")
    try:
        fields["payload"] = fields["payload"].encode()
    except UnicodeError:
        raise Invalid("The payload holds a lone surrogate.") from None
    require_size(fields["payload"], largest)
    return Envelope(**fields)


def require_size(payload: bytes, largest: int = MAX_PAYLOAD) -> None:
    if len(payload) > largest:
        raise TooLarge(f"The payload is larger than the limit of {largest:,} bytes.")


def require_reply(value: Json) -> None:
    """A reply travels as a payload does."""
    try:
        require_size(content := to_json(value))
        value_of(content)
    except Invalid as error:
        raise Invalid(f"The reply cannot go to a remote producer. {error}") from None


def value_of(payload: bytes, keep_digits: bool = False) -> Json:
    """Refuses JSON that two readers could take for different values.

    With `keep_digits`, a number that would be rounded becomes a string instead.
    """
    value = _load("The payload", payload, _exact_or_text if keep_digits else _exact)
    level = [value]
    for _ in range(MAX_DEPTH):
        inner = (v.values() if type(v) is dict else v for v in level if type(v) in (dict, list))
        level = [part for parts in inner for part in parts]
    if any(type(item) in (dict, list) for item in level):
        raise Invalid(f"The payload is nested deeper than the limit of {MAX_DEPTH} levels.")
    try:
        json.dumps(value, ensure_ascii=False).encode()
    except UnicodeError:
        raise Invalid("The payload holds a lone surrogate.") from None
    return value


def _number(fields: dict[str, Json], name: str) -> int:
    value: Json = fields.get(name)
    if type(value) not in (int, float) or value % 1 or not 0 <= value <= LARGEST_NUMBER:
        raise Invalid(f"The field {name} must be a whole number from 0 to {LARGEST_NUMBER}.")
    return int(value)


def _require_few_parts(body: bytes) -> None:
    """Counts them unparsed: a body of tiny lists would take a second, and fifty times its size."""
    pieces = body.replace(b"\\\\", b"").replace(b'\\"', b"").split(b'"', 4 * _MOST_PARTS)
    between_strings = b"".join(pieces[::2])
    parts = sum(map(between_strings.count, (b",", b"[", b"{")))
    if parts > _MOST_PARTS or len(pieces) > 4 * _MOST_PARTS:
        raise Invalid(f"An envelope must not have more than {_MOST_PARTS:,} parts.")


def _load(what: str, content: bytes, fraction: Callable[[str], Json]) -> Json:
    try:
        return strict_json.loads(content.decode("utf-8-sig"), fraction)
    except RecursionError:
        raise Invalid(f"{what} is nested deeper than the limit of {MAX_DEPTH} levels.") from None
    except (ValueError, ArithmeticError) as error:
        raise Invalid(f"{what} is not usable JSON in UTF-8: {shorten(str(error))}.") from None


def _exact(text: str) -> float:
    number = float(text)
    if repr(number) != text and Decimal(repr(number)) != Decimal(text):
        raise ValueError(f"the number {shorten(text, 40)} would be rounded; send it as a string")
    return number


def _exact_or_text(text: str) -> float | str:
    try:
        return _exact(text)
    except (ValueError, ArithmeticError):
        return text
