"""`sites`: pairs this ledger with another, so that `onceward serve` relays between them."""

import asyncio
import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from .._core.errors import Conflict, Invalid, Unavailable
from .._core.messaging.pair import Address, Invitation
from .._core.safety.holds import moment
from . import ledger, terminal
from .documents import Document
from .options import AsJson, By, DatabaseUrl, decider, duration, new_secret_file, secret_file

if TYPE_CHECKING:
    from .._bus.sites import Standing

LARGEST = 1 << 20
LONGEST = 30 * 86400

commands = typer.Typer()
sites = typer.Typer(no_args_is_help=True, help="Pair this site with others, and end pairs.")
commands.add_typer(sites, name="sites")

Name = Annotated[str, typer.Argument(metavar="NAME", help="What this site calls the other.")]
At = Annotated[
    str,
    typer.Option(metavar="HOST[:PORT]", help="Where the other reaches this one. The port is 8472."),
]
Receive = Annotated[
    list[str] | None,
    typer.Option(metavar="DESTINATION", help="The other site may send there. Repeatable."),
]
Forward = Annotated[
    list[str] | None,
    typer.Option(metavar="DESTINATION", help="Its messages go to the other site. Repeatable."),
]


@sites.command()
def invite(
    name: Name,
    at: At,
    output: Annotated[Path, typer.Option(metavar="FILE", help="A new file for the invitation.")],
    receive: Receive = None,
    forward: Forward = None,
    expires_in: Annotated[str, typer.Option(metavar="AGE", help="Such as 30m or 7d.")] = "1d",
    by: By = None,
    database_url: DatabaseUrl = None,
    as_json: AsJson = False,
) -> None:
    """Write an invitation that one other site can accept.

    It takes the place of any under that name which has not been accepted. JSON: name, path and
    expires.
    """
    from .._bus.sites import Sites, Terms

    terms = Terms(name, Address.read(at), receive or (), forward or (), decider(by))
    if not 0 < (span := duration("--expires-in", expires_in)) <= LONGEST:
        raise Invalid("--expires-in must be more than 0s, and at most 30d.")
    with new_secret_file(output) as file, ledger.operator(database_url) as host:
        invitation = Sites(host).invite(terms, span).wait()
        file.write(json.dumps(invitation.written(), indent=2) + "\n")
    expires = moment(invitation.expires)
    if as_json:
        terminal.emit({"name": name, "path": str(output), "expires": expires})
    else:
        terminal.say(f"Wrote the invitation of {name} to {output}")
        terminal.prose(
            f"Whoever accepts it first, before {terminal.when(expires)}, becomes {name}. So hand "
            "it to that site alone, for `onceward sites accept`. Then run `onceward serve` at both."
        )


@sites.command()
def accept(
    name: Name,
    at: At,
    invitation: Annotated[
        Path,
        typer.Option(metavar="FILE", callback=secret_file, help="The invitation, or - for stdin."),
    ],
    receive: Receive = None,
    forward: Forward = None,
    by: By = None,
    database_url: DatabaseUrl = None,
    as_json: AsJson = False,
) -> None:
    """Accept another site's invitation.

    Give with --receive what that site forwards, and with --forward what it receives. If it does not
    answer now, `onceward serve` finishes the pairing once it does. JSON: as for `list`.
    """
    from .._bus.sites import Sites, Terms
    from .._web.relay import handshake

    terms = Terms(name, Address.read(at), receive or (), forward or (), decider(by))
    read, silence = _read(invitation), None
    with ledger.operator(database_url) as host:
        site = (session := Sites(host)).accept(terms, read).wait()
        try:
            site = asyncio.run(handshake.conclude(session, site))
        except Unavailable as error:
            silence = str(error)
    if site.state == "refused":
        raise Conflict(f"{name} refuses the pairing. {site.pair.why}")
    if as_json:
        terminal.emit(_document(site))
    elif silence:
        terminal.say(f"Accepted the invitation of {name}.")
        terminal.prose(f"{silence} The pairing is finished once `onceward serve` runs at both.")
    else:
        terminal.say(f"Paired with {name}. `onceward serve` at both sites does the relaying.")


@sites.command("list")
def list_(database_url: DatabaseUrl = None, as_json: AsJson = False) -> None:
    """List the sites: invited, expired, accepting, paired, refused or ended.

    JSON: an array of name, state, address, at, receives, forwards and reason.
    """
    from .._bus.sites import Sites

    with ledger.operator(database_url) as host:
        found = [*map(_document, Sites(host).all().wait())]
    if as_json:
        terminal.emit(found)
    elif found:
        _table(found)
    else:
        terminal.say("There are no other sites.")


@sites.command()
def end(
    name: Name, by: By = None, database_url: DatabaseUrl = None, as_json: AsJson = False
) -> None:
    """End a pair, or withdraw an invitation.

    That site's key is revoked, as by `producers revoke`, and nothing more is forwarded to it.
    Messages for it stay in the ledger. JSON: as for `list`.
    """
    from .._bus.sites import Sites

    who = decider(by)
    with ledger.operator(database_url) as host:
        document = _document(Sites(host).end(name, who).wait())
    if as_json:
        terminal.emit(document)
    else:
        _table([document])


def _read(path: Path) -> Invitation:
    try:
        with sys.stdin.buffer if str(path) == "-" else path.open("rb") as file:
            return Invitation.read(file.read(LARGEST))
    except OSError as error:
        raise Invalid(f"The invitation {path} cannot be read: {error.strerror}.") from None
    except Invalid as error:
        raise Invalid(f"The invitation {path} cannot be used. {error}") from None


def _document(site: "Standing") -> Document:
    name, state, pair, receives = site
    where = {"address": pair.peer and pair.peer.address, "at": pair.address}
    routes = {"receives": [*receives], "forwards": [*pair.forwards]}
    return {"name": name, "state": state, **where, **routes, "reason": pair.why or None}


def _table(found: list[Document]) -> None:
    rows = [
        (
            *(one["name"], one["state"], one["address"] or ""),
            *(", ".join(one["receives"]), ", ".join(one["forwards"])),
        )
        for one in found
    ]
    terminal.table(("NAME", "STATE", "ADDRESS", "RECEIVES", "FORWARDS"), rows)
    for one in found:
        if one["reason"]:
            terminal.prose(one["reason"], f"{one['name']}: ")
