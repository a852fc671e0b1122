"""`list`, `show` and `holds`: where things stand."""

from dataclasses import asdict
from enum import StrEnum
from typing import Annotated

import typer

from .._core.holds import moment
from .._core.message import is_on_bus
from .._runtime.accounts import Accounts
from . import documents, ledger, messages, pages, terminal
from .options import AsJson, DatabaseUrl, OnlyApp, WhichApp

commands = typer.Typer()

MOST_LISTED = 1_000_000

Limit = Annotated[int, typer.Option(metavar="N", min=1, max=MOST_LISTED, help="At most this many.")]


class State(StrEnum):
    open = "open"
    held = "held"
    committing = "committing"
    committed = "committed"
    aborting = "aborting"
    aborted = "aborted"
    residue = "residue"


@commands.command("list")
def list_(
    state: Annotated[
        State | None, typer.Option("--state", metavar="STATE", help=f"One of {', '.join(State)}.")
    ] = None,
    app: OnlyApp = None,
    limit: Limit = 50,
    database_url: DatabaseUrl = None,
    as_json: AsJson = False,
) -> None:
    """List workflows and calls outside any, newest first."""
    with ledger.operator(database_url) as host:
        found = host.wait(lambda _: host.ledger.listing(app, state and state.value, limit + 1))
    rows = [(app, id, state, moment(started)) for app, id, state, started in found[:limit]]
    if as_json:
        terminal.emit([dict(zip(("app", "id", "state", "started"), r, strict=True)) for r in rows])
    elif rows:
        terminal.table(
            ("STARTED", "STATE", "APP", "ID"),
            [(terminal.when(at), terminal.state(state), app, id) for app, id, state, at in rows],
        )
    else:
        terminal.say("Nothing to list.")
    if len(found) > limit:
        terminal.note(f"These are the newest {limit:,}. For more, raise --limit.")


@commands.command()
def show(
    id: Annotated[str, typer.Argument(metavar="ID", help="A workflow, an effect or a message.")],
    app: WhichApp = None,
    database_url: DatabaseUrl = None,
    as_json: AsJson = False,
) -> None:
    """Show all that is known of a workflow, an effect or a message."""
    if is_on_bus(id):
        raise typer.Exit(0 if messages.show(id, database_url, as_json) else 1)
    with ledger.operator(database_url) as host:
        account = host.wait(lambda worker: Accounts(worker, host.ledger).of(id, app))
    document = documents.account(account)
    (terminal.emit if as_json else pages.account)(document)
    if account.faults:
        raise typer.Exit(1)


@commands.command()
def holds(
    app: OnlyApp = None,
    limit: Limit = 100,
    database_url: DatabaseUrl = None,
    as_json: AsJson = False,
) -> None:
    """List what waits for proof or for a person, and residue, oldest first."""
    from .._console.inbox_items import Reader

    with ledger.operator(database_url) as host:
        held = host.wait(lambda worker: Reader(worker, host.bus).oldest(app, limit + 1))
    found = [asdict(hold) for hold in sorted(held[:limit], key=lambda hold: hold.since)]
    if as_json:
        terminal.emit(found)
    else:
        for hold in found:
            pages.hold(hold)
            if hold["kind"] == "approval":
                pages.note("in full", f"`onceward show {hold['effect_id']}`")
            terminal.say()
        terminal.say(f"{terminal.count(len(found), 'hold')}." if found else "Nothing is held.")
    if len(held) > limit:
        terminal.note(f"These are the oldest {limit:,}. For more, raise --limit.")
