"""`versions`: which versions of each workflow function are still needed."""

import re
from typing import Annotated

import typer

from .._core.errors import Error
from .._core.records.identity import shorten
from .._core.safety.holds import moment
from . import ledger, terminal
from .documents import Document
from .options import AsJson, DatabaseUrl, OnlyApp

commands = typer.Typer()

NAMELESS = "(no name)"


@commands.command()
def versions(
    at_least: Annotated[
        list[str] | None,
        typer.Option(
            metavar="FUNCTION=N",
            help="Exit with 1 if an older version of it is needed. Repeatable.",
        ),
    ] = None,
    app: OnlyApp = None,
    database_url: DatabaseUrl = None,
    as_json: AsJson = False,
) -> None:
    """Count the unfinished workflows that need each version of each function.

    A workflow counts for its own function, and for each that it has called as a nested one. Those
    with no key that were called before Onceward had versions have no name on record, so --at-least
    takes them for version 1 of any function. It also exits with 1 if a record cannot be trusted.

    JSON: versions (app, function, version, workflows, oldest, since), where function is null if
    there is no name, and unread, the streams that cannot be trusted.
    """
    from .._ops.versions import VersionSession

    floors = [_floor(text) for text in at_least or ()]
    with ledger.operator(database_url) as host:
        needs, unread = VersionSession(host).census(app).wait()
    rows = [
        key._asdict() | {"workflows": n.workflows, "oldest": n.oldest, "since": moment(n.since)}
        for key, n in needs.items()
    ]
    rows.sort(key=lambda row: (row["app"], not row["function"], row["function"], row["version"]))
    if as_json:
        terminal.emit({"versions": rows, "unread": unread})
    else:
        _table(rows)
    if unread:
        raise Error(
            f"The records of {terminal.count(len(unread), 'workflow')} cannot be trusted, and are "
            f"not counted. The first is {unread[0]}. Run `onceward verify`."
        )
    if unmet := [why for floor in floors for why in _unmet(*floor, rows)]:
        raise Error(" ".join(unmet))


def _floor(text: str) -> tuple[str, int]:
    if not (found := re.fullmatch(r"([^=\s]+)=([1-9][0-9]{0,9})", text)):
        raise typer.BadParameter(
            f"--at-least takes a function and a version, as in follow_up=2, not {shorten(text)!r}."
        )
    return found[1], int(found[2])


def _unmet(function: str, version: int, rows: list[Document]) -> list[str]:
    if not any(row["function"] == function for row in rows):
        terminal.note(f"No unfinished workflow has a function named {function}.")
    return [
        f"Version {row['version']} of {function} {'is' if row['function'] else 'may be'} needed "
        f"by {terminal.count(row['workflows'], 'workflow')} of {row['app']}, such as "
        f"{row['oldest']}."
        for row in rows
        if row["function"] in (function, None) and row["version"] < version
    ]


def _table(rows: list[Document]) -> None:
    if not rows:
        return terminal.say("No workflow function is unfinished.")
    terminal.table(
        ("APP", "FUNCTION", "VERSION", "WORKFLOWS", "SINCE", "OLDEST"),
        [
            (
                *(row["app"], row["function"] or NAMELESS, str(row["version"])),
                *(f"{row['workflows']:,}", terminal.when(row["since"]), row["oldest"]),
            )
            for row in rows
        ],
    )
    if not all(row["function"] for row in rows):
        terminal.prose(
            f"{NAMELESS} stands for nested workflows with no key that were called before Onceward "
            "had versions. Their functions are not on record, and each is at version 1."
        )
