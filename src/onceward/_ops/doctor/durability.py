"""Whether a commit survives a power cut, and the loss of its server."""

import re

from ..._core.errors import Misconfigured
from ..._ledger.connection import check_server
from .visit import Finding, Findings, Visit, refusal

_NUMBERED = re.compile(r"\s*(?:any\s+|first\s+)?(\d+)\s*\((.*)\)\s*", re.IGNORECASE | re.DOTALL)
_NAME = re.compile(r'"((?:[^"]|"")*)"|([^\s,]+)')

_SYNCHRONOUS = "name it in synchronous_standby_names"
_COMMIT_ON = "Set synchronous_commit=on, for the server and for this role and database."


async def settings(visit: Visit) -> Findings:
    values, is_neon, found = await visit.settings(), await _is_neon(visit), []
    try:
        check_server(*(await visit.ask("server"))[0])
    except Misconfigured as error:
        found.append(refusal(error, "Use another server."))
    for (table,) in await visit.ask("doctor_unlogged"):
        text = f"The table onceward.{table} is unlogged: a crash empties it, and no standby has it."
        found.append(Finding("fault", text, f"ALTER TABLE onceward.{table} SET LOGGED"))
    if values["full_page_writes"] == "off" and not is_neon:
        text = "full_page_writes is off, so a power cut can leave pages half written."
        fix = "Set full_page_writes=on, unless the file system never tears a page."
        found.append(Finding("warning", text, fix))
    if (commit := values["synchronous_commit"]) in ("off", "local"):
        text = f"synchronous_commit is {commit}. Only the ledger's own writes override that."
        found.append(Finding("warning", text, _COMMIT_ON))
    keeps = "has Neon's storage keep each commit" if is_neon else "flushes each commit to disk"
    well = f"PostgreSQL {values['server_version'].split()[0]} {keeps}."
    for finding in found or [Finding("ok", well)]:
        yield finding


async def _is_neon(visit: Visit) -> bool:
    ((_, _, commits_reach),) = await visit.ask("server")
    return bool(commits_reach == "neon")


async def replication(visit: Visit) -> Findings:
    values, standbys = await visit.settings(), await visit.ask("doctor_standbys")
    if await _is_neon(visit):
        yield Finding("ok", "Synchronous, to Neon's safekeepers.")
    elif values["synchronous_standby_names"].strip():
        async for finding in _synchronous(values, standbys):
            yield finding
    elif standbys:
        yield Finding(
            "warning",
            f"Asynchronous, to {', '.join(name for name, _, _ in standbys)}. A promotion can lose "
            "the records of effects that were sent, so it puts the ledger in quarantine.",
            f"To fail over with no loss, choose a standby and {_SYNCHRONOUS}.",
        )
    else:
        yield Finding(
            "warning",
            "None. If this server is lost, so is all that happened since its last backup.",
            f"Add a standby, and {_SYNCHRONOUS}.",
        )


async def _synchronous(values: dict[str, str], standbys: list[tuple[str, str, str]]) -> Findings:
    setting, commit = values["synchronous_standby_names"], values["synchronous_commit"]
    needed, names = _wanted(setting)
    hidden = any(state is None for _, state, _ in standbys)
    serving = [
        name
        for name, state, role in standbys
        if names & {"*", name.lower()}
        and (state is None or (state == "streaming" and role in ("sync", "quorum")))
    ]
    if len(serving) < needed:
        yield Finding(
            "fault",
            f"A synchronous standby is missing: synchronous_standby_names is {setting}, and "
            f"{len(serving)} of the {needed} needed can confirm a commit. Nothing is sent until "
            "they all can.",
            "Start the standby, with one of those names as its application_name. To go on "
            "without its protection, empty synchronous_standby_names.",
        )
    elif commit == "remote_write":
        text = "synchronous_commit is remote_write, so the standby confirms before it has flushed."
        yield Finding("warning", text, _COMMIT_ON)
    else:
        yield Finding("ok", f"Synchronous, to {', '.join(serving)}.")
    if hidden:
        yield Finding(
            "unseen",
            "This role sees that a standby is connected, but not whether it has caught up.",
            "Ask as a role that has pg_read_all_stats.",
        )


def _wanted(setting: str) -> tuple[int, set[str]]:
    """How many standbys must confirm, and of which names, whose case does not count."""
    numbered = _NUMBERED.fullmatch(setting)
    needed, listed = (int(numbered[1]), numbered[2]) if numbered else (1, setting)
    return needed, {(plain or q.replace('""', '"')).lower() for q, plain in _NAME.findall(listed)}


async def slots(visit: Visit) -> Findings:
    well, is_neon = True, await _is_neon(visit)
    for name, active, status, size in await visit.ask("doctor_slots"):
        if is_neon and name == "wal_proposer_slot":
            continue  # Neon's own, which must never be dropped
        drop = f"SELECT pg_drop_replication_slot('{name}')"
        fix = f"Let its reader catch up or, if that is gone for good: {drop}"
        if status == "lost":
            text = f"The slot {name} has lost WAL that its reader needs."
            yield Finding("warning", text, f"Build its reader anew, after: {drop}")
        elif status != "reserved":
            text = f"The slot {name} pins {size} of WAL, beyond max_wal_size. It can fill the disk."
            yield Finding("fault", text, fix)
        elif not active:
            yield Finding("warning", f"Nothing reads the slot {name}. It pins {size} of WAL.", fix)
        else:
            continue
        well = False
    if well:
        yield Finding("ok", "No replication slot pins old WAL.")
