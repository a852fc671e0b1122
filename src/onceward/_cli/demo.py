"""`demo`: the same orders under the same faults, with plain retries and with Onceward."""

import asyncio
import os
import shlex
import shutil
import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from .. import _settings
from .._core.errors import Invalid
from . import ledger, logs, serve, terminal
from .options import AsJson
from .terminal import count, prose, say

if TYPE_CHECKING:
    from .._lab.demo.provider import Entry
    from .._lab.demo.run import Decision, Report

commands = typer.Typer()

_COUNTS = {"booked": "Orders booked", "gave_up": "Orders given up", "held": "Orders held"}
_FAULTS = {
    "duplicates": "Duplicate effects",
    "missing": "Effects missing from a booked order",
    "left_standing": "Effects left standing after giving up",
}


@commands.command()
def demo(
    seed: Annotated[int, typer.Option(metavar="N", help="Decides where the faults fall.")] = 1,
    database_url: Annotated[
        str | None,
        typer.Option(
            metavar="URL", help="The ledger. By default the embedded database, whatever is set."
        ),
    ] = None,
    console: Annotated[
        bool, typer.Option("--console", help="Serve the console with work in it, until Ctrl-C.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Book orders at a faulty provider, with and without Onceward.

    Both sides meet the same lost requests, lost replies, late commits, rate limits and declined
    cards, and a worker that is killed while three charges are unanswered. The plain side tries each
    call three times, with no idempotency key. Exits with 1 if the provider's records show a
    duplicate, a missing effect or one left standing on Onceward's side.

    One mail is held, and the demo prints the command that resolves it. Its workflow ends in the
    next run, which first finishes what earlier runs left open. Each run is an app named
    onceward-demo-XXXXXX, and one runs at a time in a home.

    It ignores $ONCEWARD_VAULT_KEY, $ONCEWARD_DATABASE_URL and, if that is set, that ledger's key.
    --console needs the extras server and embedded, and prints an address, a name and a password.
    """
    if console:
        if database_url or seed != 1:
            raise Invalid("--console has its own ledger and work, so no --database-url or --seed.")
        return _serve_console(as_json)
    from .._lab.demo import faults, run

    settings = _settle_environment(database_url)
    if not as_json:
        prose(
            f"Booking {faults.ORDERS} orders (reserve a table, charge a card, send an email) at a "
            "local provider that loses requests, loses replies and commits late: first with plain "
            "retries, then with Onceward, under the same faults."
        )
        say()
    ledger.chosen(database_url)
    with ledger.plain_errors(), terminal.progress() as passing:
        report = asyncio.run(run.run(seed, database_url, run.Progress(terminal.note, passing)))
    resolving = [_command(settings, decision, database_url) for decision in report.decisions]
    if as_json:
        terminal.emit(_document(report, resolving))
    else:
        _print(report, resolving)
    if not report.onceward.clean:
        raise typer.Exit(1)


def _serve_console(as_json: bool) -> None:
    serve.require_extra("demo --console")
    from .._lab.demo import console

    def ready(url: str, password: str, records: list["Entry"]) -> None:
        mailed = sorted(entry.order for entry in records if entry.action == "email")
        shipped = sorted(entry.order for entry in records if entry.action == "ship")
        if as_json:
            access = {"url": url, "name": console.OPERATOR, "password": password}
            say(terminal.to_json(access | {"mailed": mailed, "shipped": shipped}))
            return
        say()
        say(("  Console   ", "dim"), (url, "bold"))
        say(("  Name      ", "dim"), console.OPERATOR)
        say(("  Password  ", "dim"), password)
        say()
        prose(
            f"The provider's records show mails for the orders {', '.join(mailed)}, and parcels "
            f"for {', '.join(shipped)}. Clear a hold, and a worker finishes its workflow."
        )
        say("Ctrl-C stops the demo and removes its ledger.")

    logs.nowhere("onceward")
    terminal.note("Starting a ledger, a faulty provider and a worker.")
    with ledger.plain_errors():
        console.run(ready)


def _settle_environment(url: str | None) -> dict[str, str]:
    """Returns the settings that another command needs to reach the same ledger."""
    settings = {}
    if not url and _settings.database_url():
        # The key goes with it: it is that of the user's own ledger.
        if os.environ.get("ONCEWARD_KEY"):
            os.environ["ONCEWARD_KEY"] = settings["ONCEWARD_KEY"] = ""
        for name in ("ONCEWARD_DATABASE_URL", "ONCEWARD_KEY_FILE"):
            if name in os.environ:
                os.environ[name] = ""
    if os.environ.get("ONCEWARD_VAULT_KEY"):
        os.environ["ONCEWARD_VAULT_KEY"] = settings["ONCEWARD_VAULT_KEY"] = ""
    if not url and "ONCEWARD_DATABASE_URL" in os.environ:
        settings["ONCEWARD_DATABASE_URL"] = ""
    if os.environ.get("ONCEWARD_HOME"):
        settings["ONCEWARD_HOME"] = str(_settings.home())
    if (key := os.environ.get("ONCEWARD_KEY_FILE")) is not None:
        settings["ONCEWARD_KEY_FILE"] = key and str(_settings.key_path())
    return settings


def _program() -> list[str]:
    """How the user's shell can start this very installation."""
    script = Path(sys.argv[0]).absolute()
    if script.name != "onceward":
        return [sys.executable, "-m", "onceward"]
    found = shutil.which("onceward")
    # `uv run` and `uvx` put the script on a PATH that the user's shell does not have.
    if found and script.resolve() == Path(found).resolve() and "UV" not in os.environ:
        return ["onceward"]
    return [str(script)]


def _command(settings: dict[str, str], decision: "Decision", url: str | None) -> str:
    from psycopg.conninfo import make_conninfo

    from .._ledger.connection import parameters

    words = [*_program(), "resolve", decision.hold.effect_id]
    words.append("--happened" if decision.happened else "--not-happened")
    if url:
        parts = parameters(url)
        if parts.pop("password", None):
            terminal.note("The command below leaves out the password. Give it in $PGPASSWORD.")
            url = make_conninfo("", **parts)
        words += ["--database-url", url]
    prefix = [f"{name}={value and shlex.quote(value)}" for name, value in settings.items()]
    return " ".join([*prefix, shlex.join(words)])


def _document(report: "Report", resolving: list[str]) -> dict[str, object]:
    return {
        "ok": report.onceward.clean,
        "seed": report.seed,
        "app": report.app,
        "plain": asdict(report.plain),
        "onceward": asdict(report.onceward),
        "holds": [
            {**asdict(decision.hold), "happened": decision.happened, "command": command}
            for decision, command in zip(report.decisions, resolving, strict=True)
        ],
    }


def _print(report: "Report", resolving: list[str]) -> None:
    def row(label: str, name: str, fault: bool) -> None:
        numbers = [getattr(side, name) for side in (report.plain, report.onceward)]
        styles = [("bold red" if n else "bold green") if fault else "" for n in numbers]
        say(f"  {label:<42}", *((f"{n:>15}", s) for n, s in zip(numbers, styles, strict=True)))

    say()
    say((f"{'':<44}{'Plain retries':>15}{'Onceward':>15}", "bold"))
    for name, label in _COUNTS.items():
        row(label, name, fault=False)
    say(("In the provider's own records", "bold"))
    for name, label in _FAULTS.items():
        row(label, name, fault=True)
    say()
    prose(
        "Onceward looks a reservation up before it tries again, and repeats a charge only under "
        "the same idempotency key. Mail offers neither, so where it cannot know, it holds."
    )
    say()
    say((f"{count(len(report.decisions), 'hold')} for a person", "bold yellow"))
    for decision, command in zip(report.decisions, resolving, strict=True):
        verdict = "went out" if decision.happened else "did not go out"
        prose(
            f"No reply came to {decision.hold.tool} for {', '.join(decision.hold.workflow_ids)}. "
            f"The provider's records show that it {verdict}. To tell Onceward so, run:"
        )
        say()
        say("  ", (command, "bold"))
