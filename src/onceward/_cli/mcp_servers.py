"""`servers`: the MCP servers that gateways have fronted, and a person's word on which are one."""

from typing import Annotated

import typer

from .._core.dedup.servers import Servers
from .._core.records.identity import checked_name
from .._core.safety.holds import moment
from .._ops.session import OperatorSession
from . import ledger, terminal
from .documents import Document
from .options import AsJson, By, DatabaseUrl, decider

commands = typer.Typer()

Pair = tuple[str, str] | None


@commands.command("servers")
def list_servers(
    same: Annotated[
        Pair,
        typer.Option(metavar="ONE OTHER", help="They are one server, as after a new token."),
    ] = None,
    different: Annotated[
        Pair, typer.Option(metavar="ONE OTHER", help="They are two servers, or two accounts.")
    ] = None,
    app: Annotated[str, typer.Option(metavar="NAME", help="The gateway's app.")] = "mcp",
    by: By = None,
    database_url: DatabaseUrl = None,
    as_json: AsJson = False,
) -> None:
    """List the MCP servers that the ledger knows, or say whether two of them are one.

    JSON: app and servers (server, first_seen, same, may_be).
    """
    if same and different:
        raise typer.BadParameter("give either --same or --different.")
    checked_name("an app", app)

    with ledger.operator(database_url) as host:
        operator = OperatorSession(host)
        if pair := same or different:
            operator.compare_servers(app, *pair, bool(same), decider(by)).wait()
        known = operator.servers(app).wait()
    listed = [_described(known, server) for server in known.programs]
    if as_json:
        return terminal.emit({"app": app, "servers": listed})
    if not listed:
        return terminal.say(f"No gateway of the app {app} has fronted a server.")
    rows = [
        (s["server"], terminal.when(s["first_seen"]), " ".join(s["same"]), " ".join(s["may_be"]))
        for s in listed
    ]
    terminal.table(("Server", "First seen", "Is also", "May be"), rows)


def _described(known: Servers, server: str) -> Document:
    kin = [other for other in known.kin(server) if other in known.programs]
    return {
        "server": server,
        "first_seen": moment(known.seen_at[server]),
        "same": [other for other in kin if known.kinship(server, other) == "same"],
        "may_be": [other for other in kin if known.kinship(server, other) == "maybe"],
    }
