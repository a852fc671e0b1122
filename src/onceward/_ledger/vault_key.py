"""The transit key of one ledger, which is used only while it proves to be that ledger's."""

import asyncio
import logging
from collections.abc import Sequence

import psycopg

from .._core.errors import Error, Misconfigured, Unavailable
from .connection import RETRY_PAUSE, Line
from .keys.rounds import Rounds
from .keys.transit import Mac, Transit, Verdict
from .sql import SQL

log = logging.getLogger("onceward")

# Its HMAC is a version's fingerprint. All that is sealed is a SHA-256, so of another length.
_PROBE = b"fingerprint"


class VaultKey:
    def __init__(self, transit: Transit, line: Line) -> None:
        self.failure: Error | None = None  # why writes are waiting
        self._transit = transit
        self._name = transit.vault.key
        self._line = line
        self._enrolled: set[Mac] = set()
        self._sealing = Rounds(self._seal, len)
        self._verifying = Rounds(self._verify, lambda item: len(item[0]))

    async def open(self, enrol: bool) -> None:
        """Refuses another ledger's key, and a token that cannot both seal and verify."""
        try:
            (fingerprint,) = await self._transit.macs(self._name, [_PROBE])
        except Misconfigured as error:
            raise Misconfigured(
                f"{error} ONCEWARD_VAULT_KEY must name the ledger's key. For a new one, run "
                "`onceward keys new`."
            ) from None
        await self._transit.verify(self._name, [(_PROBE, fingerprint)])
        if enrol:
            await self._enrol(fingerprint)

    async def seal(self, texts: Sequence[bytes]) -> list[Mac]:
        """With the newest version. It waits for as long as the vault is away."""
        return await self._sealing.ask(texts)

    async def verify(self, sealed: Sequence[tuple[bytes, Mac]]) -> list[Verdict]:
        return await self._verifying.ask(sealed)

    async def derive(self, purpose: bytes, version: int) -> Mac:
        """A secret under that version, or under the newest if it is 0 or has been retired."""
        await self.require_ours()
        try:
            return (await self._transit.macs(self._name, [purpose], version))[0]
        except Misconfigured as error:
            if not (version and "too old" in str(error)):
                raise
        return (await self._transit.macs(self._name, [purpose]))[0]

    async def _seal(self, texts: list[bytes]) -> list[Mac]:
        while True:
            try:
                # Under a running worker, the name may come to stand for another key.
                fingerprint, *macs = await self._transit.macs(self._name, [_PROBE, *texts])
                await self._enrol(fingerprint)
            except (Unavailable, Misconfigured) as error:
                if self.failure is None:
                    log.info("%s", error)
                self.failure = error
                await asyncio.sleep(RETRY_PAUSE)
            else:
                self.failure = None
                return macs

    async def _verify(self, sealed: list[tuple[bytes, Mac]]) -> list[Verdict]:
        if self.failure:
            # The waiting writes keep trying it, so no read need sit out a timeout of its own.
            raise Unavailable(str(self.failure))
        verdicts = await self._transit.verify(self._name, sealed)
        if not all(verdict.valid for verdict in verdicts):
            # No record is called forged on the word of a wrong key, or one restored from before.
            await self.require_ours()
        return verdicts

    async def _enrol(self, fingerprint: Mac) -> None:
        """Makes a version known to the ledger before anything is sealed with it."""
        if fingerprint in self._enrolled:
            return
        await self.require_ours()
        values = {"version": fingerprint.version, "fingerprint": fingerprint.mac.hex()}
        await self._sql("add_vault_key", values)
        await self.require_ours()  # another process may have been first
        self._enrolled.add(fingerprint)

    async def require_ours(self) -> None:
        if not (rows := await self._sql("vault_keys", {})):
            return
        known = [Mac(version, _bytes(fingerprint)) for version, fingerprint in sorted(rows)]
        verdicts = await self._transit.verify(self._name, [(_PROBE, mac) for mac in known])
        key, fix = self._transit.vault, "Point VAULT_ADDR and ONCEWARD_VAULT_KEY at its own."
        for (version, _), verdict in zip(known, verdicts, strict=True):
            if verdict.too_new:
                raise Misconfigured(
                    f"This ledger needs version {version}, which {key} lacks. {fix}"
                )
            if not (verdict.valid or verdict.too_old):
                raise Misconfigured(
                    f"The wrong key is set: this ledger is not sealed with {key} (version "
                    f"{version} differs). {fix}"
                )
        if not any(verdict.valid for verdict in verdicts):
            raise Misconfigured(
                f"This ledger cannot recognise {key}, which refuses every version that the ledger "
                f"knows. Lower its min_decryption_version to {known[-1].version}, run `onceward "
                "verify`, and raise it again."
            )

    async def _sql(self, name: str, values: dict[str, object]) -> list[tuple[int, str]]:
        try:
            return await self._line.once(SQL[name], values)
        except psycopg.Error as error:
            raise Unavailable(f"The ledger's keys cannot be checked: {error}") from error


def _bytes(fingerprint: str) -> bytes:
    try:
        return bytes.fromhex(fingerprint)
    except ValueError:
        raise Misconfigured("A fingerprint in the table onceward.keys is malformed.") from None


async def require_no_vault(line: Line) -> None:
    if await line.once(SQL["vault_keys"]):
        raise Misconfigured(
            "This ledger is sealed by a vault, and no key file can stand in for that. Set "
            "ONCEWARD_VAULT_KEY, VAULT_ADDR and VAULT_TOKEN."
        )
