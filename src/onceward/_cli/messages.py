"""`drop-arrivals`, and what `show` does with the id of a message."""

from dataclasses import asdict
from typing import Annotated

import typer

from .._core.records.identity import canonical, shorten
from .._core.safety.holds import moment
from .._ops.ledger import LedgerSession
from .._ops.session import OperatorSession
from . import documents, ledger, pages, terminal
from .documents import Document
from .options import AsJson, DatabaseUrl

commands = typer.Typer()


@commands.command()
def drop_arrivals(
    producer: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Only what claims this one, such as remote:partner."),
    ] = None,
    database_url: DatabaseUrl = None,
    as_json: AsJson = False,
) -> None:
    """Delete the held messages from outside that cannot be verified.

    Nothing is recorded of them. No sender was given a receipt, so a real one still has its message,
    though GitHub does not send again by itself. JSON: dropped.
    """
    with ledger.operator(database_url) as host:
        dropped = OperatorSession(host).drop_arrivals(producer).wait()
    if as_json:
        terminal.emit({"dropped": dropped})
    else:
        terminal.say(f"Dropped {terminal.count(dropped, 'arrival')}.")


def show(id: str, url: str | None, as_json: bool) -> bool:
    """Whether its records verify."""
    document = _document(id, url)
    if as_json:
        terminal.emit(document)
    else:
        terminal.say(f"message {id}  ", terminal.state(document["state"]))
        for name in ("producer", "destination", "key", "last_failure", "decided_by"):
            if document.get(name):
                pages.note(name.replace("_", " "), document[name])
        if "payload" in document:
            pages.note("sent", terminal.when(document["sent_at"]))
            pages.note("payload", shorten(canonical(document["payload"]), 2000))
            pages.pruned(document["pruned"])
            pages.events([e for e in document["events"] if e["record"] != "sent"], every=True)
        for hold in document["holds"]:
            terminal.prose(f"{hold['reason']} {hold['action']}", "Held: ")
    return all(hold["kind"] != "bad_seal" for hold in document["holds"])


def _document(id: str, url: str | None) -> Document:
    with ledger.operator(url) as host:
        status, message, events, _ = LedgerSession(host).message(id).wait()
    found: Document = {"kind": "message", "id": id, "state": status.state}
    if message:
        producer, destination, key, payload, ordered, *_ = message.letter
        found |= {"producer": producer, "destination": destination, "key": key}
        found |= {"payload": payload, "ordered": ordered, "sent_at": moment(message.created)}
        found |= {"last_failure": status.cause, "receipt": message.receipt}
        found |= {"decided_by": message.decided_by, "pruned": documents.pruned(message.pruned)}
        found["events"] = documents.events(events)
    return found | {"holds": [asdict(hold) for hold in status.holds]}
