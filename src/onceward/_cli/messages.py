"""`drop-arrivals`, and what `show` and `resolve` do with the id of a message."""

from collections.abc import Awaitable, Callable
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from .._core.messaging.message import is_message_id
from .._core.records.identity import canonical, shorten
from .._core.safety.holds import moment
from . import documents, ledger, pages, terminal
from .documents import Document
from .options import AsJson, DatabaseUrl

if TYPE_CHECKING:
    from .._bus.admin import MessageAdmin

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
    from .._bus.admin import MessageAdmin

    with ledger.operator(database_url) as host:
        dropped = host.wait(lambda _: MessageAdmin(host.bus).drop_arrivals(producer))
    if as_json:
        terminal.emit({"dropped": dropped})
    else:
        terminal.say(f"Dropped {terminal.count(dropped, 'arrival')}.")


def show(id: str, url: str | None, as_json: bool) -> bool:
    """Whether its records verify."""
    document = _after(id, url, None)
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


def resolve(id: str, decision: str, by: str, url: str | None, as_json: bool) -> None:
    def word(desk: "MessageAdmin") -> Awaitable[None]:
        if decision == "abort":
            return desk.discard(id, by)
        return desk.resolve(id, decision == "happened", by)

    state = _after(id, url, word)["state"]
    if as_json:
        terminal.emit({"id": id, "app": None, "decision": decision, "by": by, "state": state})
    else:
        terminal.say(f"Recorded for {by}: the message {id} is {state}.")


def _after(
    id: str, url: str | None, word: "Callable[[MessageAdmin], Awaitable[None]] | None"
) -> Document:
    from .._bus import accounts
    from .._bus.admin import MessageAdmin

    async def look(_: object) -> Document:
        desk, document = MessageAdmin(host.bus), {"kind": "message", "id": id}
        if word:
            await word(desk)
            if not is_message_id(id):
                return {**document, "state": "discarded"}
        status, message, events, _ = await accounts.of(host.bus, id)
        found: Document = {}
        if message:
            producer, destination, key, payload, ordered, _ = message.letter
            found = {"producer": producer, "destination": destination, "key": key}
            found |= {"payload": payload, "ordered": ordered, "sent_at": moment(message.created)}
            found |= {"last_failure": status.cause, "receipt": message.receipt}
            found |= {"decided_by": message.decided_by, "pruned": documents.pruned(message.pruned)}
            found["events"] = documents.events(events)
        holds = [asdict(hold) for hold in status.holds]
        return {**document, "state": status.state, **found, "holds": holds}

    with ledger.operator(url) as host:
        return host.wait(look)
