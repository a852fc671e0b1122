"""`erase`: takes one person's values out of finished work."""

import contextlib
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from .._core.errors import Invalid
from . import ledger, terminal
from .options import AsJson, By, DatabaseUrl, decider
from .terminal import count, say

if TYPE_CHECKING:
    from .._ops.erase.run import Item, Report

commands = typer.Typer()

_REASONS = {
    "unfinished": "it is open, waiting or held",
    "needed": "open work needs it",
    "recent": "it has just changed",
    "residue": "nobody has accepted its residue",
    "unsettled": "an attempt is still under way",
    "too_long": "it has too many generations",
    "bad_seal": "it does not verify",
    "unverified": "it is an unverified arrival",
    "kept": "such a stream is never erased",
}


@commands.command()
def erase(
    text: Annotated[
        str, typer.Argument(metavar="TEXT", help="What stands for the person, such as an address.")
    ],
    archive: Annotated[
        list[Path] | None,
        typer.Option(metavar="PATH", help="An archive, or a folder of them. May be repeated."),
    ] = None,
    apply: Annotated[bool, typer.Option("--apply", help="Erase it. There is no way back.")] = False,
    by: By = None,
    database_url: DatabaseUrl = None,
    as_json: AsJson = False,
) -> None:
    """Remove one person's values from finished work, and keep what refuses a duplicate.

    Without --apply it only shows. Needs the role of the database's owner. With --apply, it exits
    with 1 if something that has the text is left.

    JSON: applied, erasure (the stream that records it, or null), erased and left (arrays of kind,
    id, app, tool, whole and why), archives (for each file, the streams that go from it),
    other_archives (that the ledger knows of), longer_words (up to five that have the text as a
    part, and stay), and unreadable (the number of workflows and messages that do not verify).
    """
    from .._ops.erase import run
    from .._ops.prune.archive import SUFFIX

    files = list(dict.fromkeys(file for path in archive or () for file in _files(path, SUFFIX)))
    name = decider(by) if apply else None
    with contextlib.ExitStack() as stack:
        host = stack.enter_context(ledger.operator(ledger.owner(stack, database_url)))
        report = run.erase(host, text, files, name, stack.enter_context(terminal.progress()))
    if as_json:
        terminal.emit(asdict(report))
    else:
        _print(report)
    if apply and report.left:
        raise typer.Exit(1)


def _files(path: Path, suffix: str) -> list[Path]:
    """Behind any link, or the file that it points to would keep the values."""
    files = sorted(path.glob(f"[!.]*{suffix}")) if path.is_dir() else [path]
    if not files:
        raise Invalid(f"The folder {path} has no archive. Nothing was erased.")
    return [file.resolve() for file in files]


def _table(items: list["Item"], last: str) -> None:
    rows = [
        (
            *(item.kind, item.app or "-", item.tool or "-", item.id),
            _REASONS[item.why] if item.why else "all its values" if item.whole else "a mention",
        )
        for item in items
    ]
    terminal.table(("KIND", "APP", "TOOL", "ID", last), rows)


def _print(report: "Report") -> None:
    did = "Erased" if report.applied else "Would erase"
    if report.erased:
        _table(report.erased, "ERASED" if report.applied else "TO ERASE")
    say(f"{did} from {count(len(report.erased), 'stream')} of the ledger.")
    for file, streams in report.archives.items():
        say(f"{did} {count(streams, 'stream')} from {file}.")
    if report.left:
        _table(report.left, "LEFT, SINCE")
        say(f"Left {len(report.left):,}. Run this again once that work has ended.")
    if words := report.longer_words:
        terminal.prose(
            f"These only have the text as a part, and were not looked for: {', '.join(words)}. "
            "If one is the same person's, erase that too."
        )
    if names := report.other_archives:
        some = ", ".join(names[:3]) + (", and more" if len(names) > 3 else "")
        terminal.prose(f"Not searched: {count(len(names), 'archive')} ({some}). Add --archive.")
    if report.unreadable:
        say(f"Not searched in full: {report.unreadable:,} that `onceward verify` names.")
    if report.erasure:
        say(f"It is on record as {report.erasure}.")
    elif report.erased or any(report.archives.values()):
        say("Nothing was changed. To erase it for good, add --apply.")
