"""Whether the ledger, the key and the workers' code belong together."""

import contextlib
from collections.abc import AsyncIterator
from pathlib import Path

from ... import _settings
from ..._core.messaging.producer import REMOTE
from ..._core.records.envelope import Keyring, fingerprint
from ..._files import private
from ..._ledger import keys as ledger_keys
from ..._ledger import schema
from ..._ledger.keys.transit import Transit
from ..._ledger.seals import FileSeals
from ..._ledger.vault_key import VaultKey, require_no_vault
from ..._ledger.vault_seals import VaultSeals
from .visit import Finding, Findings, Visit


async def version(visit: Visit) -> Findings:
    if (found := await schema.check(visit)) == schema.VERSION:
        yield Finding("ok", f"Version {found}, as this Onceward needs.")
    else:
        yield Finding("ok", f"Version {found}, which allows this Onceward of {schema.VERSION}.")


async def keys(visit: Visit) -> Findings:
    async with verifier(visit) as seals:
        if isinstance(seals, VaultSeals):
            yield Finding("ok", f"The ledger accepts {_settings.vault()}. It can seal and verify.")
        if seals.keyring:
            newest = max(ledger_keys.load(source := _settings.key_source()))
            yield Finding("ok", f"The ledger accepts {source}, whose newest version is {newest}.")
            if isinstance(source, Path) and _is_for_all(source):
                fix = "As root, give it to the workers' group, and set its mode to 640."
                yield Finding("warning", f"Every user of this host can read {source}.", fix)


def _is_for_all(path: Path) -> bool:
    status = path.stat()
    return bool(status.st_mode & 0o004) and not private.is_mounted(path, status)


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
    known, source = dict(await visit.ask("keys")), _settings.key_source()
    secrets = ledger_keys.load(source)
    ours = {number: fingerprint(secret) for number, secret in secrets.items()}
    ledger_keys.require_same(known, ours, source)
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
