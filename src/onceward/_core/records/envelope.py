"""The envelope and its seal."""

import hmac
from collections.abc import Mapping
from typing import NamedTuple

SCHEMA_VERSION = 1

# The first nine fields of an envelope.
Fields = tuple[str, str, int, str, int, int, str, str, int]
_SEALED = "%s\0" * 11

MISMATCH = "its seal does not match"
# How faults begin that say nothing against the record. No stream's name begins so.
VAULT_AWAY = "the vault cannot verify"
VAULT_REFUSES = "the vault no longer verifies"


class Envelope(NamedTuple):
    """Ten fields and the bytes that were sealed. `issued_at` counts microseconds since 1970."""

    event_id: str
    effect_id: str
    log_id: int
    producer_id: str
    schema_version: int
    session_epoch: int
    destination: str
    route_status: str
    issued_at: int
    payload_digest: str
    payload: bytes


class Keyring:
    """Seals with the newest key, and verifies with any. Each producer gets a key of its own."""

    def __init__(self, secrets: Mapping[int, bytes]) -> None:
        self._secrets = {f"v{version}": secret for version, secret in secrets.items()}
        self._newest = f"v{max(secrets)}"
        self._first = secrets[min(secrets)]
        self._derived: dict[tuple[str, str], hmac.HMAC] = {}

    def seal(self, fields: Fields, payload: bytes, previous: str) -> str:
        """The `payload_digest` for an envelope that follows the seal `previous`."""
        return self._digest(self._newest, fields, payload, previous)

    def fault(self, envelope: Envelope, previous: str) -> str | None:
        """Why this envelope cannot be acted on, or None if it can."""
        version = envelope.payload_digest.partition(":")[0]
        if version not in self._secrets:
            return f"its seal names the key {version[:20]!r}, which the key file lacks"
        expected = self._digest(version, envelope[:9], envelope.payload, previous)
        if not hmac.compare_digest(expected.encode(), envelope.payload_digest.encode()):
            return MISMATCH
        return None

    def _digest(self, version: str, fields: Fields, payload: bytes, previous: str) -> str:
        producer = fields[3]
        keyed = self._derived.get((version, producer))
        if keyed is None:
            key = _derive(self._secrets[version], f"producer:{producer}")
            keyed = self._derived[version, producer] = hmac.new(key, digestmod="sha256")
        mac = keyed.copy()  # `hmac.digest` would hand the interpreter to another thread each time
        mac.update(sealed_bytes(version, previous, fields, payload))
        return f"{version}:{mac.hexdigest()}"

    def remote_key(self, ledger_id: str, producer: str, version: int) -> bytes:
        """From the first secret, so that rotating the ledger's key changes no producer's."""
        return _derive(self._first, f"remote:{ledger_id}:{version}:{producer}")

    def payload_keys(self) -> dict[str, bytes]:
        """By name, the newest last."""
        names = sorted(self._secrets, key=lambda name: int(name[1:]))
        return {name: _derive(self._secrets[name], "payload") for name in names}

    def search_key(self, ledger_id: str) -> bytes:
        """From the first secret too, so that the search index outlasts a rotation."""
        return _derive(self._first, f"search:{ledger_id}")


def sealed_bytes(version: str, previous: str, fields: Fields, payload: bytes) -> bytes:
    # No field can hold a NUL, as PostgreSQL's text cannot, so the boundaries are unambiguous.
    return (_SEALED % (version, previous, *fields)).encode() + payload


def fingerprint(secret: bytes) -> str:
    """Lets a ledger recognise a key without being able to seal with it."""
    return _derive(secret, "fingerprint").hex()


def _derive(secret: bytes, purpose: str) -> bytes:
    return hmac.digest(secret, purpose.encode(), "sha256")
