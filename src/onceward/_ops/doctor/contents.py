"""Whether the ledger, the key and the workers' code belong together."""

import contextlib
from collections.abc import AsyncIterator

from ... import _settings
from ..._core.messaging.producer import REMOTE
from ..._core.records.envelope import Keyring, fingerprint
from ..._ledger import keys as ledger_keys
from ..._ledger import schema
from ..._ledger.keys.transit import Transit
from ..._ledger.seals import FileSeals, require_same
from ..._ledger.vault_key import VaultKey, require_no_vault
from ..._ledger.vault_seals import VaultSeals
from .visit import Finding, Findings, Visit


async def version(visit: Visit) -> Findings:
    await schema.check(visit)
    yield Finding("ok", f"Version {schema.VERSION}, as this Onceward needs.")


async def keys(visit: Visit) -> Findings:
    async with verifier(visit) as seals:
        if isinstance(seals, VaultSeals):
            yield Finding("ok", f"The ledger accepts {_settings.vault()}. It can seal and verify.")
        if seals.keyring:
            path, newest = _settings.key_path(), max(ledger_keys.load(_settings.key_path()))
            yield Finding("ok", f"The ledger accepts {path}, whose newest version is {newest}.")


@contextlib.asynccontextmanager
async def verifier(visit: Visit) -> AsyncIterator[FileSeals | VaultSeals]:
    """Checks the keys as a worker's start does, but makes no new version known to the ledger."""
    ((ledger_id,),) = await visit.ask("identity")
    if not (vault := _settings.vault()):
        await require_no_vault(visit)
        yield FileSeals(ledger_id, "", await _keyring(visit))
        return
    with contextlib.closing(Transit(vault)) as transit:
        key = VaultKey(transit, visit)
        await key.open(enrol=False)
        await key.require_ours()
        keyring = await _keyring(visit) if await visit.ask("keys") else None
        yield VaultSeals(ledger_id, "", key, visit, keyring)


async def _keyring(visit: Visit) -> Keyring:
    known, path = dict(await visit.ask("keys")), _settings.key_path()
    secrets = ledger_keys.load(path)
    require_same(known, {number: fingerprint(secret) for number, secret in secrets.items()}, path)
    return Keyring(secrets)


async def code(visit: Visit) -> Findings:
    rows = await visit.ask("doctor_codeless", remote=REMOTE)
    for app, needed, held, due, queued, workers in rows:
        counts = f"{held:,} held, {due:,} due" + (f", {queued:,} queued" if queued else "")
        what = f"the {needed.replace(':', ' ', 1)} of {app}" if needed else app
        why = "no worker has its code" if workers else f"no worker of {app} is running"
        yield Finding(
            "fault",
            f"Work waits for {what} ({counts}), and {why}.",
            "Run `onceward worker MODULE:APP` with code that has it. If it was renamed, give it "
            "its old name with name=.",
        )
    if not rows:
        yield Finding("ok", "No hold or due work waits for code that no worker has.")
