"""Whether the ledger, the key and the workers' code belong together."""

from .. import _keys, _settings
from .._core.envelope import fingerprint
from .._core.producer import REMOTE
from .._keys.transit import Transit
from .._ledger import schema
from .._ledger.seals import require_same
from .._ledger.vault_key import VaultKey, require_no_vault
from .visit import Finding, Findings, Visit


async def version(visit: Visit) -> Findings:
    await schema.check(visit)
    yield Finding("ok", f"Version {schema.VERSION}, as this Onceward needs.")


async def keys(visit: Visit) -> Findings:
    """As at a worker's start, except that no new version becomes known to the ledger."""
    path, vault = _settings.key_path(), _settings.vault()
    if vault:
        transit = Transit(vault)
        try:
            key = VaultKey(transit, visit)
            await key.open(enrol=False)
            await key.require_ours()
        finally:
            transit.close()
        yield Finding("ok", f"The ledger accepts {vault}, and this token can seal and verify.")
    else:
        await require_no_vault(visit)
    known = dict(await visit.ask("keys"))
    if known or not vault:
        ours = {number: fingerprint(secret) for number, secret in _keys.load(path).items()}
        require_same(known, ours, path)
        fits = "is this ledger's" if known else "is sound, and the ledger has no key yet"
        yield Finding("ok", f"The key file {path} {fits}. Its newest version is {max(ours)}.")


async def code(visit: Visit) -> Findings:
    rows = await visit.ask("doctor_codeless", remote=REMOTE)
    for app, needed, held, due, workers in rows:
        what = f"the {needed.replace(':', ' ', 1)} of {app}" if needed else app
        why = "no worker has its code" if workers else f"no worker of {app} is running"
        yield Finding(
            "fault",
            f"Work waits for {what} ({held:,} held, {due:,} due), and {why}.",
            "Run `onceward worker MODULE:APP` with code that has it. If it was renamed, give it "
            "its old name with name=.",
        )
    if not rows:
        yield Finding("ok", "No hold or due work waits for code that no worker has.")
