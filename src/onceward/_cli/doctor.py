"""`doctor`: what is unsafe or stuck about a ledger, and how to mend it."""

import contextlib

import typer

from .. import _settings
from .._core.errors import Misconfigured
from . import ledger, terminal
from .options import AsJson, DatabaseUrl
from .terminal import count

commands = typer.Typer()

_STYLES = {"ok": "green", "unseen": "dim", "warning": "yellow", "fault": "red"}


@commands.command()
def doctor(database_url: DatabaseUrl = None, as_json: AsJson = False) -> None:
    """Check the server, roles, keys and workers, and say how to mend each fault.

    Run it with a worker's URL and key. Exits with 1 on a fault, but not on a warning. What its role
    may not look at is reported as unseen.

    \b
    durability   fsync, full_page_writes or synchronous_commit turned down, a
                 server on macOS that does not really flush, and unlogged tables
    replication  no standby, an asynchronous one, or a synchronous one that is
                 missing; to see its lag, the role needs pg_read_all_stats
    slots        a replication slot that pins old WAL
    vacuum       autovacuum off, or blocked for 1,000 transactions
    roles        a runtime role that could rewrite the log or the schema
    tls          a connection in the clear, or a server's name that is not checked
    pooler       one that allows no transaction
    schema       a version that is too old or too new, and missing grants
    keys         a key that is missing, open to others, or not this ledger's
    code         holds and due work that no running worker has the code for
    witness      one that cannot be written or reached, or that is new to a
                 ledger which other hosts use
    brakes       a quarantine, a restore that will cause one, and paused tools
    listings     a records hook that is an hour overdue, or has failed for an
                 hour; the cause is only in the workers' logs, since it may quote
                 a secret

    JSON: ok and findings (check, level, text, fix).
    """
    import asyncio

    from .._ops.doctor import examine

    with contextlib.ExitStack() as stack:
        found = asyncio.run(examine(ledger.chosen(database_url) or _embedded_url(stack)))
    levels = [finding.level for _, finding in found]
    if as_json:
        findings = [{"check": check, **finding._asdict()} for check, finding in found]
        terminal.emit({"ok": "fault" not in levels, "findings": findings})
    else:
        for check, (level, text, fix) in found:
            terminal.say((f"{level:9}", _STYLES[level]), (f"{check:13}", "bold"), text)
            if fix:
                terminal.say((f"{'':9}{'fix':13}", "dim"), fix)
        faults, warnings = (count(levels.count(level), level) for level in ("fault", "warning"))
        terminal.say(f"{faults}, {warnings}.")
    if "fault" in levels:
        raise typer.Exit(1)


def _embedded_url(stack: contextlib.ExitStack) -> str:
    """Unlike other commands, this one neither makes nor migrates the embedded database."""
    from .._app.connect import RUNTIME_ROLE
    from .._ledger.embedded import acquire, exists

    if not exists(home := _settings.home()):
        raise Misconfigured(
            f"There is no ledger in {home} yet. To check another, set ONCEWARD_DATABASE_URL."
        )
    return stack.enter_context(acquire(home)).url(RUNTIME_ROLE)
