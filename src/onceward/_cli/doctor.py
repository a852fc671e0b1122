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
    """Check the server, roles, keys and workers, and say how to mend each fault."""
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
