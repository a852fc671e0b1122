"""The keys of remote producers, none of which is kept in the database."""

import functools
import hmac
from collections.abc import Awaitable, Callable
from typing import Protocol

from .._core.errors import Misconfigured, Unavailable
from .._core.records.envelope import Keyring
from .._core.records.identity import digest
from .keys.rounds import Rounds
from .keys.transit import Mac, Transit


class ProducerKeys(Protocol):
    """Both raise `Unavailable` if the key cannot be used just now."""

    async def issue(self, producer: str, version: int) -> bytes:
        """The key to hand to the producer."""

    async def mac(self, producer: str, version: int, text: bytes) -> bytes: ...


class DerivedKeys:
    """Each derives from the key file."""

    def __init__(self, ledger_id: str, keyring: Keyring) -> None:
        self._ledger_id = ledger_id
        self._keyring = keyring

    async def issue(self, producer: str, version: int) -> bytes:
        return self._keyring.remote_key(self._ledger_id, producer, version)

    async def mac(self, producer: str, version: int, text: bytes) -> bytes:
        return hmac.digest(await self.issue(producer, version), text, "sha256")


class TransitKeys:
    """Each producer has a transit key, whose versions are those that the ledger has on record."""

    def __init__(self, ledger_id: str, transit: Transit) -> None:
        self._ledger_id = ledger_id
        self._transit = transit
        self._rounds: dict[tuple[str, int], Rounds[bytes, Mac]] = {}

    def _name(self, producer: str) -> str:
        """A producer's own name could hold a slash, and so lead to another path of the vault."""
        return f"{self._transit.vault.key}-producer-{digest(self._ledger_id, producer)}"

    async def issue(self, producer: str, version: int) -> bytes:
        name = self._name(producer)
        await self._transit.create(name, exportable=True)
        while (await self._transit.newest(name) or 0) < version:
            await self._transit.rotate(name)
        return await self._transit.export(name, version)

    async def mac(self, producer: str, version: int, text: bytes) -> bytes:
        if (rounds := self._rounds.get((producer, version))) is None:
            request = functools.partial(self._transit.macs, self._name(producer), version=version)
            rounds = self._rounds[producer, version] = Rounds(request, len)
        try:
            return (await rounds.ask([text]))[0].mac
        except Misconfigured as error:
            raise Unavailable(str(error)) from error


class MovedKeys:
    """New keys are the vault's. Those that were handed out before go on deriving from the file."""

    def __init__(
        self,
        old: ProducerKeys,
        new: ProducerKeys,
        is_old: Callable[[str, int], Awaitable[bool]],
    ) -> None:
        self._old = old
        self._new = new
        self._is_old = is_old
        self._known: dict[tuple[str, int], ProducerKeys] = {}

    async def issue(self, producer: str, version: int) -> bytes:
        return await self._new.issue(producer, version)

    async def mac(self, producer: str, version: int, text: bytes) -> bytes:
        if (keys := self._known.get((producer, version))) is None:
            keys = self._old if await self._is_old(producer, version) else self._new
            self._known[producer, version] = keys
        return await keys.mac(producer, version, text)
