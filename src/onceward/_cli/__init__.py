"""The command line. A command imports what it needs when it runs, so that `--help` is quick."""

import io
import sys
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from .._core.errors import Error
from . import (
    audit,
    brakes,
    census,
    chaos,
    checkpoint,
    decide,
    demo,
    dev,
    doctor,
    erase,
    explain,
    find,
    go_on,
    history,
    mcp,
    mcp_servers,
    messages,
    operators,
    probe,
    producers,
    prune,
    reap,
    reconcile,
    relay,
    replay,
    report,
    serve,
    setup,
    signals,
    sites,
    terminal,
    trying,
    verify,
    versions,
    worker,
)

# The sections of `--help`, by who uses a command.
GROUPS = {
    "Develop": ("demo", "dev", "explain", "list", "show", "find"),
    "Try an agent": ("try", "stage"),
    "Deploy": ("replay", "versions"),
    "Decide on held work": (
        *("holds", "resolve", "approve", "deny", "continue", "reconcile"),
        *("signal", "react", "resume", "servers"),
    ),
    "Run": ("worker", "serve", "mcp", "relay", "reap"),
    "Administer the ledger": (
        *("migrate", "keys", "doctor", "operators", "producers", "sites", "verify"),
        *("checkpoint", "prune", "erase", "quarantine", "drop-arrivals"),
    ),
    "Judge and try out": ("audit", "census", "probe", "chaos", "check", "export"),
}


class _Grouped(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        for title, names in GROUPS.items():
            rows = [(name, self.commands[name].get_short_help_str(200)) for name in names]
            with formatter.section(title):
                formatter.write_dl(rows)


cli = typer.Typer(
    cls=_Grouped,
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for group in (
    *(demo, dev, setup, worker, report, find, decide, reconcile, go_on, verify, checkpoint),
    *(explain, history, chaos),
    *(replay, versions, signals, trying),
    *(doctor, brakes, prune, erase),
    *(serve, operators, producers, sites, relay, reap, messages),
    *(mcp, mcp_servers, audit, census, probe),
):
    cli.add_typer(group.commands)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        terminal.say(f"onceward {version('onceward')}")
        raise typer.Exit


@cli.callback()
def _root(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Side effects that happen once, or are held until there is proof.

    Start with `onceward demo`.
    """


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        cli(prog_name="onceward")
    except Error as error:
        terminal.note(f"Error: {error}")
        sys.exit(1)
