"""`continue`: a person's word that work which a mishap holds may go on, for one or for many."""

import enum
from typing import Annotated

import typer

from .._core.errors import Conflict, Error, Invalid
from .._core.workflow import mishap
from .._ops.ledger import LedgerSession
from .._ops.session import OperatorSession
from . import ledger, terminal
from .documents import Document
from .options import AsJson, By, DatabaseUrl, OnlyApp, decider

commands = typer.Typer()

Kind = enum.StrEnum("Kind", mishap.KINDS)  # type: ignore[misc]


@commands.command("continue")
def go_on(
    ids: Annotated[
        list[str] | None, typer.Argument(metavar="[ID]...", help="Workflows, or effects.")
    ] = None,
    every: Annotated[
        Kind | None,
        typer.Option(
            "--all", metavar="KIND", help=f"All holds of one kind: {', '.join(mishap.KINDS)}."
        ),
    ] = None,
    only: Annotated[
        Kind | None, typer.Option(metavar="KIND", help="Only if it is still held as this kind.")
    ] = None,
    by: By = None,
    app: OnlyApp = None,
    database_url: DatabaseUrl = None,
    as_json: AsJson = False,
) -> None:
    """Let work go on that a bug, a deploy or a crash has held.

    Read a diverged hold first, since it says what will then be sent or undone. Each is decided
    apart. Exits with 1 if one was refused.

    JSON: decision, by and items (id, app, refusal).
    """
    if bool(ids) == bool(every):
        raise typer.BadParameter("give either ids, or --all with a kind of hold.")
    name = decider(by)
    outcomes: list[Document] = []
    with ledger.operator(database_url) as host:
        held = OperatorSession(host, app).held_for(every).wait() if every else []
        for owner, id in [*held, *((app, id) for id in dict.fromkeys(ids or ()))]:
            refusal = None
            try:
                owner = LedgerSession(host).app_of(id, owner).wait()
                OperatorSession(host, owner).go_on(id, name, every or only).wait()
            except (Conflict, Invalid) as error:
                refusal = str(error)
            outcomes.append({"id": id, "app": owner, "refusal": refusal})
    if as_json:
        terminal.emit({"decision": "continue", "by": name, "items": outcomes})
    elif not outcomes:
        terminal.say(f"There is no hold of the kind {every}.")
    for outcome in () if as_json else outcomes:
        terminal.say(outcome["refusal"] or f"Recorded for {name}: {outcome['id']} goes on.")
    if refused := sum(bool(outcome["refusal"]) for outcome in outcomes):
        raise Error(f"Nothing was recorded for {refused} of {len(outcomes)}.")
