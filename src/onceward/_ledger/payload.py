"""A record's body as the bytes that are sealed and stored. Nothing else reads or writes those.

They are the key's name, a colon, and in base64 a nonce and what AES-256-GCM-SIV makes of the body's
JSON. That mode stays safe if a nonce comes twice, as after a fork or a machine's snapshot.
"""

import itertools
import secrets
from binascii import a2b_base64, b2a_base64
from collections.abc import Mapping

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCMSIV
from pydantic_core import from_json, to_json

from .._core.records.types import Json

NONCE = 12
LONGEST_NAME = 10


class Payloads:
    """Encrypts with one key, and decrypts with any that it was given. Any thread can use it."""

    def __init__(self, keys: Mapping[str, bytes]) -> None:
        self._ciphers: dict[bytes, AESGCMSIV] = {}
        self._current: tuple[bytes, AESGCMSIV] | None = None
        # Random for each process and then counted, which takes no system call each.
        self._nonces = itertools.count(secrets.randbits(8 * NONCE - 1))
        for name, key in keys.items():
            self.use(name, key)

    def add(self, name: str, key: bytes) -> None:
        self._ciphers[name.encode()] = AESGCMSIV(key)

    def use(self, name: str, key: bytes) -> None:
        """Encrypts with this key from now on."""
        self.add(name, key)
        self._current = f"{name}:".encode(), self._ciphers[name.encode()]

    def encode(self, body: Mapping[str, Json]) -> bytes:
        return self.encrypted(to_json(body))

    def encrypted(self, data: bytes) -> bytes:
        if self._current is None:
            raise LookupError("there is no key to encrypt with")
        name, cipher = self._current
        nonce = next(self._nonces).to_bytes(NONCE)
        return name + b2a_base64(nonce + cipher.encrypt(nonce, data, None), newline=False)

    def decode(self, payload: bytes) -> dict[str, Json]:
        """Raises `ValueError`. The first release stored plain JSON."""
        body: dict[str, Json] = from_json(self.decrypted(payload))
        return body

    def decrypted(self, payload: bytes) -> bytes:
        if payload.startswith(b"{"):
            return payload
        name, _, text = payload.partition(b":")
        if (cipher := self._ciphers.get(name)) is None:
            raise ValueError("its key is not at hand")
        data = a2b_base64(text)
        try:
            return cipher.decrypt(data[:NONCE], data[NONCE:], None)
        except InvalidTag:
            raise ValueError("it is not what its key has encrypted") from None

    def or_as_it_is(self, stored: bytes) -> bytes:
        """For what is not sealed, and which the first release stored in any form."""
        try:
            return self.decrypted(stored)
        except ValueError:
            return stored

    def lacks_key_of(self, payload: bytes) -> bool:
        name = payload[: LONGEST_NAME + 1].partition(b":")[0]
        return not (payload.startswith(b"{") or name in self._ciphers)
