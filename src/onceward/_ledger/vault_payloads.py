"""The keys that encrypt the payloads of a ledger in a vault.

Each is the vault's HMAC of a fixed text under one version, so it needs no right beyond sealing. A
vault makes no HMAC under a version below its `min_encryption_version`. So the ledger also keeps
the older keys, encrypted under a newer one.
"""

import asyncio
import contextlib

import psycopg

from .._core.errors import Misconfigured, Unavailable
from .connection import Line
from .keys.transit import Mac
from .payload import Payloads
from .sql import SQL
from .vault_key import VaultKey

PREFIX = "t"

_PURPOSE = b"payload"  # all that is sealed is a SHA-256, so of another length


class VaultPayloads:
    def __init__(self, key: VaultKey, line: Line, payloads: Payloads) -> None:
        self._key, self._line, self._payloads = key, line, payloads
        self._keys: dict[int, bytes] = {}
        self._used = 0  # the version that encrypts
        self._turn = asyncio.Lock()

    async def encrypt_under(self, least: int) -> None:
        """Makes a version the one in use, from `least` on. Like a seal, it waits for the vault."""
        if self._used >= least:
            return
        async with self._turn:
            if self._used < least:
                # As a seal, since that comes with proof that the key is this ledger's.
                (mac,) = await self._key.seal([_PURPOSE])
                self._use(mac)
                with contextlib.suppress(Unavailable, Misconfigured):  # the next start does it
                    await self._wrap(await self.fetch())

    async def open(self, enrolled: bool) -> None:
        """A ledger that has not moved to the vault yet goes on with its key file's key."""
        if enrolled:
            self._use(await self._key.derive(_PURPOSE, 0))
            await self._wrap(await self.fetch())

    def _use(self, mac: Mac) -> None:
        self._used, self._keys[mac.version] = mac
        self._payloads.use(f"{PREFIX}{mac.version}", mac.mac)

    async def fetch(self) -> set[int]:
        """Gets every key that can be had. Gives the versions that the one in use has wrapped."""
        wrapped, covered = await self._sql("wrapped_keys", {}), set[int]()
        for version, _ in sorted(await self._sql("vault_keys", {}), reverse=True):
            if version not in self._keys:
                self._add(*await self._key.derive(_PURPOSE, version))
            for text in (text for under, text in wrapped if under == version):
                with contextlib.suppress(ValueError):  # then the vault is asked for them
                    older = {int(v): key for v, key in self._payloads.decode(text.encode()).items()}
                    for number, key in older.items():
                        self._add(number, bytes.fromhex(key))
                    covered.update(older if version == self._used else ())
        return covered

    def _add(self, version: int, key: bytes) -> None:
        if version not in self._keys:
            self._keys[version] = key
            self._payloads.add(f"{PREFIX}{version}", key)

    async def _wrap(self, covered: set[int]) -> None:
        older = {v: key for v, key in self._keys.items() if v < self._used and v not in covered}
        if older:
            text = self._payloads.encode({str(v): key.hex() for v, key in older.items()}).decode()
            await self._sql("add_wrapped_keys", {"version": self._used, "keys": text})

    async def _sql(self, name: str, values: dict[str, object]) -> list[tuple[int, str]]:
        try:
            return await self._line.once(SQL[name], values)
        except psycopg.Error as error:
            raise Unavailable(f"The ledger's keys cannot be read: {error}") from error
