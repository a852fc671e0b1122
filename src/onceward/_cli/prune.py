"""`prune`: moves finished work from the ledger to an archive."""

import contextlib
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from .._core.errors import Invalid
from . import ledger, terminal
from .options import AsJson, DatabaseUrl, duration
from .terminal import count, say

if TYPE_CHECKING:
    from .._ops.prune.run import Totals

commands = typer.Typer()

# A worker that has reconnected looks for its latest writes, and takes their absence for a restore.
YOUNGEST = 60

_REASONS = {
    "recent": "changed too recently",
    "unfinished": "open, waiting or held",
    "needed": "needed by work that stays",
    "residue": "with residue that nobody has accepted",
    "unsettled": "with an attempt that may still land",
    "too_long": "with too many generations",
    "bad_seal": "with a bad seal or a missing record: run `onceward verify`",
}


@commands.command()
def prune(
    older_than: Annotated[
        str,
        typer.Option(metavar="AGE", help="Only what has not changed for this long, such as 30d."),
    ],
    folder: Annotated[
        Path | None,
        typer.Argument(metavar="FOLDER", help="Where to add the archive, as a new file."),
    ] = None,
    forget_after: Annotated[
        str | None,
        typer.Option(
            metavar="AGE", help="Also forget keys and ids this old, so that a repeat acts again."
        ),
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only count.")] = False,
    database_url: DatabaseUrl = None,
    as_json: AsJson = False,
) -> None:
    """Move finished work to an archive, and keep what refuses a duplicate.

    Needs the role of the database's owner. Exits with 1 if it meets a bad seal.

    An age is a number with s, m, h or d, and at least a minute. A resource's records go once it
    has been left alone for five minutes, whatever the age. --dry-run needs no folder.

    JSON: dry_run, archive (its path, or null), records, pruned and forgotten (workflows, keys,
    messages), resources (that were pruned), leases (ended ones that were removed), and left. That
    counts the streams that stay, by reason: recent, unfinished, needed, residue, unsettled,
    too_long and bad_seal. Like calls with no key, outside any workflow, count as generations of
    one key.
    """
    from .._ops.prune import run

    age = _age("--older-than", older_than)
    forget = None if forget_after is None else _age("--forget-after", forget_after)
    if forget is not None and forget < age:
        raise Invalid("--forget-after cannot be less than --older-than.")
    if folder is None and not dry_run:
        raise Invalid("Name the folder that the archive is to go in, or pass --dry-run.")
    if folder and not folder.is_dir():
        raise Invalid(f"{folder} is not a folder. Name one that exists, for the archive to go in.")
    with contextlib.ExitStack() as stack:
        host = stack.enter_context(ledger.operator(ledger.owner(stack, database_url)))
        progress = stack.enter_context(terminal.progress())
        totals = run.prune(host, None if dry_run else folder, age, forget, progress, _announce)
    if as_json:
        terminal.emit(asdict(totals))
    else:
        _print(totals, forget is not None)
    if "bad_seal" in totals.left:
        raise typer.Exit(1)


def _announce(archive: Path) -> None:
    """Or the archive of a prune that stops early could be taken for a useless half."""
    terminal.note(f"Wrote and verified {archive}. Keep it, even if this prune stops early.")


def _age(option: str, text: str) -> float:
    if (age := duration(option, text)) < YOUNGEST:
        raise Invalid(
            f"{option} must be at least a minute: a worker would take the absence of what it has "
            "just written for a restore."
        )
    return age


def _some(counts: dict[str, int]) -> str:
    *others, last = (count(n, noun.removesuffix("s")) for noun, n in counts.items())
    return f"{', '.join(others)} and {last}"


def _print(totals: "Totals", forgetting: bool) -> None:
    pruned, forgot, removed = "Pruned", "Forgot", "Removed"
    if totals.dry_run:
        pruned, forgot, removed = "Would prune", "Would forget", "Would remove"
    streams = totals.pruned | ({"resources": totals.resources} if totals.resources else {})
    say(f"{pruned} {_some(streams)}: {count(totals.records, 'record')}.")
    if forgetting:
        say(f"{forgot} {_some(totals.forgotten)}.")
    if totals.leases:
        say(f"{removed} {count(totals.leases, 'ended lease')}.")
    for why, number in totals.left.items():
        say(f"Left {count(number, 'stream')} {_REASONS[why]}.")
    if totals.archive:
        say(f"Archive: {totals.archive}")
        terminal.prose("It is the only copy: keep it safe, and with it the ledger's key.")
