"""`find`: work by any of its values."""

from dataclasses import asdict
from typing import Annotated

import typer

from .._core.errors import Invalid
from .._ops.find.found import Match
from . import ledger, terminal
from .options import AsJson, DatabaseUrl, OnlyApp
from .pages import MOST_WAITS
from .report import brief, fields

commands = typer.Typer()


@commands.command()
def find(
    text: Annotated[
        str | None, typer.Argument(metavar="TEXT", help="A value, such as an order number.")
    ] = None,
    app: OnlyApp = None,
    limit: Annotated[int, typer.Option(metavar="N", min=1, help="At most this many.")] = 50,
    wait: Annotated[
        bool, typer.Option("--wait", help="First index all that is not, however long it takes.")
    ] = False,
    rebuild: Annotated[
        bool, typer.Option("--rebuild", help="First index everything anew.")
    ] = False,
    database_url: DatabaseUrl = None,
    as_json: AsJson = False,
) -> None:
    """Find work by its id, key, tenant or conversation, or a value in its data or signals.

    With --wait or --rebuild, TEXT can be left out. A rebuild can be stopped, and workers finish it.
    Put -- before a text that begins with a hyphen.

    JSON: matches, more, complete, unsearched, unverified and partial. A match has kind, app, id,
    state, started, tool, key, tenant, args, workflow_ids, matched, waits, signals and version.
    """
    from .._ops.find.finder import Finder, caveats

    if text is None and not (wait or rebuild):
        raise Invalid("Give the value to find, as in `onceward find 1042`.")
    with ledger.operator(database_url) as host:
        finder = Finder(host)
        if wait or rebuild:
            with terminal.progress() as show:
                finder.index(rebuild, lambda done: show(f"Indexing ({done:,} streams)")).wait()
        if text is None:
            return terminal.note("The search index is up to date.")
        found = finder.find(text, app, limit).wait()
    if as_json:
        terminal.emit({**asdict(found), "complete": found.complete})
    else:
        for match in found.matches:
            _show(match)
        count = len(found.matches)
        terminal.say(f"{count:,} found." if count else "Nothing found. Only a whole value matches.")
    if found.more:
        terminal.note(f"These are the newest {limit:,}. For more, raise --limit.")
    for caveat in caveats(found):
        terminal.note(caveat)


def _show(match: Match) -> None:
    name = f"workflow {match.id}" if match.kind == "workflow" else f"{match.tool}  {match.id}"
    terminal.say((name, "bold"), "  ", terminal.state(match.state))
    known = (
        ("found in", ", ".join(match.matched)),
        ("app", match.app),
        ("started", terminal.when(match.started)),
        ("key", match.key),
        ("tenant", match.tenant),
        ("arguments", brief(match.args)),
        *(("waits for", str(wait)) for wait in match.waits[:MOST_WAITS]),
        *(("part of", id) for id in match.workflow_ids),
    )
    fields(known)
    terminal.say()
