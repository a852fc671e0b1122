"""Seals and verifies records through a vault, which sees their SHA-256 and nothing else."""

import hashlib
import re
from collections.abc import Sequence
from typing import Any

from .._core.errors import Misconfigured, Unavailable
from .._core.records.envelope import (
    MISMATCH,
    VAULT_AWAY,
    VAULT_REFUSES,
    Envelope,
    Fields,
    Keyring,
    sealed_bytes,
)
from .._core.records.pruned import PRUNED
from .._core.records.types import Head, Tail, Write
from .connection import Line
from .keys.transit import Mac, Verdict
from .payload import Payloads
from .seals import Envelopes, Sealer, Stretch, blame, follow, forerunner
from .vault_key import VaultKey
from .vault_payloads import PREFIX, VaultPayloads

_SEAL = re.compile(PREFIX + r"([1-9][0-9]{0,8}):([0-9a-f]{64})")


def is_vaults(seal: str) -> bool:
    return seal.startswith(PREFIX)


class VaultSeals:
    """`keyring` only verifies what was sealed before the ledger moved to the vault."""

    def __init__(
        self, ledger_id: str, producer: str, key: VaultKey, line: Line, keyring: Keyring | None
    ) -> None:
        self.keyring = keyring
        self._ledger_id = ledger_id
        self._key = key
        self.payloads = Payloads(keyring.payload_keys() if keyring else {})
        self.payload_keys = VaultPayloads(key, line, self.payloads)
        self._newest = 1  # of the versions that have sealed here
        self._unsealed = Envelopes(ledger_id, producer, self.payloads, lambda *_: "")

    def adopt(self, keyring: Keyring) -> None:
        self.keyring = keyring
        for name, key in keyring.payload_keys().items():
            self.payloads.add(name, key)

    async def prepare(self, write: Write, tag: int) -> Sealer:
        """A seal covers the one before, so each round takes the next record of every stream."""
        if any(part.records for part in write.parts):
            await self.payload_keys.encrypt_under(self._newest)
        chains: dict[str, list[tuple[Any, ...]]] = {}
        last = {}
        for stream, after, records, _ in write.parts:
            chains[stream] = self._unsealed.seal(write, stream, after, records, tag)
            last[stream] = after.seal
        for place in range(max(map(len, chains.values()), default=0)):
            due = {stream: chain[place] for stream, chain in chains.items() if place < len(chain)}
            texts = [self._text(e[1:10], e[11], last[stream]) for stream, e in due.items()]
            for (stream, e), mac in zip(due.items(), await self._key.seal(texts), strict=True):
                last[stream] = f"{PREFIX}{mac.version}:{mac.mac.hex()}"
                chains[stream][place] = (*e[:10], last[stream], e[11])
                self._newest = max(self._newest, mac.version)
        return lambda _, stream, *__: chains[stream]

    async def verify(self, stretches: Sequence[Stretch]) -> list[Tail]:
        """Every record is stored with its seal, so one round serves whole chains."""
        payloads, unfetched = self.payloads, ""
        if any(self._is_locked(e) for stretch in stretches for e in stretch.envelopes):
            try:
                await self.payload_keys.fetch()
            except (Unavailable, Misconfigured) as error:
                unfetched = str(error).removesuffix(".")
        # By all that a verdict is about: a database can show two records for one place.
        asked: dict[tuple[Envelope, str], tuple[bytes, Mac]] = {}
        behind_vault: dict[Envelope, str] = {}  # whatever a remainder claims to follow
        for _, head, envelopes, _ in stretches:
            for envelope in envelopes:
                previous = forerunner(envelope, head, payloads).seal
                if seal := _SEAL.fullmatch(envelope.payload_digest):
                    text = self._text(envelope[:9], envelope.payload, previous)
                    asked[envelope, previous] = text, Mac(int(seal[1]), bytes.fromhex(seal[2]))
                elif is_vaults(head.seal):
                    behind_vault[envelope] = head.seal
                head = Head(envelope.log_id, envelope.payload_digest)
        try:
            verdicts = await self._key.verify(list(asked.values()))
        except (Unavailable, Misconfigured) as error:
            verdicts = [Verdict(False, str(error).removesuffix("."))] * len(asked)
        found = dict(zip(asked, verdicts, strict=True))

        def fault_in(envelope: Envelope, previous: str) -> str | None:
            if verdict := found.get((envelope, previous)):
                # A remainder that cannot be read does not tell which seal it follows.
                is_open = verdict.valid or (envelope.route_status == PRUNED and not verdict.error)
                if is_open and self._is_locked(envelope):
                    return _locked(envelope, unfetched)
                return _fault(envelope, verdict)
            fault = self._fault_by_file(envelope, behind_vault.get(envelope, previous))
            return fault and blame(envelope, fault)

        return [follow(stretch, fault_in, self._ledger_id, payloads) for stretch in stretches]

    def _is_locked(self, envelope: Envelope) -> bool:
        is_ours = envelope.payload.startswith(PREFIX.encode())
        return is_ours and self.payloads.lacks_key_of(envelope.payload)

    def _fault_by_file(self, envelope: Envelope, previous: str) -> str | None:
        if self.keyring is None or is_vaults(envelope.payload_digest):
            return "its seal is not one of the vault's"
        if is_vaults(previous):
            return "its seal is the key file's, though the vault has sealed the record before it"
        return self.keyring.fault(envelope, previous or self._ledger_id)

    def _text(self, fields: Fields, payload: bytes, previous: str) -> bytes:
        # With no version in it, since the vault chooses that.
        text = sealed_bytes(PREFIX, previous or self._ledger_id, fields, payload)
        return hashlib.sha256(text).digest()


def _locked(envelope: Envelope, error: str) -> str:
    if error:
        return f"{VAULT_AWAY} {blame(envelope, error)}"
    why = (
        "it is encrypted under a version below the min_encryption_version. Lower that, run "
        "`onceward verify`, and raise it again"
    )
    return f"{VAULT_REFUSES} {blame(envelope, why)}"


def _fault(envelope: Envelope, verdict: Verdict) -> str | None:
    if verdict.valid:
        return None
    version = envelope.payload_digest.partition(":")[0]
    if verdict.too_new:
        return blame(envelope, f"its seal names the key {version!r}, which the vault lacks")
    if verdict.too_old:
        why = f"its key {version!r} is below the min_decryption_version"
        return f"{VAULT_REFUSES} {blame(envelope, why)}"
    if verdict.error:
        return f"{VAULT_AWAY} {blame(envelope, verdict.error)}"
    return blame(envelope, MISMATCH)
