"""`signal`: a person's signal to a workflow, sealed with a name."""

from typing import Annotated

import typer

from .._core.records.identity import normal_text
from .._ops.ledger import LedgerSession
from .._ops.session import OperatorSession
from . import ledger, terminal, typed
from .options import AsJson, By, DatabaseUrl, WhichApp, decider

commands = typer.Typer()


@commands.command()
def signal(
    id: Annotated[str, typer.Argument(metavar="WORKFLOW_ID", help="Such as follow_up:7.")],
    name: Annotated[str, typer.Argument(metavar="NAME", help="As in the workflow's receive().")],
    payload: Annotated[
        str | None,
        typer.Argument(metavar="[PAYLOAD]", help="JSON; - reads stdin. By default null."),
    ] = None,
    key: Annotated[
        str | None, typer.Option(metavar="TEXT", help="A repeat with this key sends nothing.")
    ] = None,
    early: Annotated[
        bool,
        typer.Option("--early", help="Keep it for a workflow that has not begun. Needs --app."),
    ] = False,
    by: By = None,
    app: WhichApp = None,
    database_url: DatabaseUrl = None,
    as_json: AsJson = False,
) -> None:
    """Send a signal to a workflow.

    It is kept until the workflow receives it. The payload arrives as plain JSON values, so text
    needs double quotes, as in '"yes"'. Put -- before one that is a negative number. It is refused
    if it has NaN, an infinity or a repeated key, is over 1 MiB, or is nested deeper than 64 levels.

    JSON: id, app, decision, by, name, and repeat, which is true if nothing was sent.
    """
    value = None if payload is None else typed.value("The payload", payload)
    sender = decider(by)
    with ledger.operator(database_url) as host:
        is_new = OperatorSession(host, app).signal(id, name, value, key, sender, early=early).wait()
        app_of = LedgerSession(host).app_of
        app = app_of(id, app).wait() or app_of(normal_text(id), None).wait()
    if as_json:
        outcome = {"id": id, "app": app, "decision": "signal", "by": sender}
        terminal.emit(outcome | {"name": name, "repeat": not is_new})
    elif is_new:
        terminal.say(f"Recorded for {sender}: the signal {name} is kept until {id} receives it.")
    else:
        terminal.say(f"{id} was already sent the signal {name} with this key. Nothing was sent.")
