"""`producers`: who may use the HTTP API, under which key, and for what."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer

from .._core.messaging.producer import REMOTE, Producer
from .._core.messaging.wire import Credential
from .._runtime.session import Command
from . import ledger, terminal
from .documents import Document
from .options import AsJson, By, DatabaseUrl, decider, new_secret_file

if TYPE_CHECKING:
    from .._bus.producers import Producers

T = TypeVar("T")

commands = typer.Typer()
producers = typer.Typer(no_args_is_help=True, help="Admit remote producers, and manage their keys.")
commands.add_typer(producers, name="producers")

Name = Annotated[str, typer.Argument(metavar="NAME", help="The producer.")]
Output = Annotated[Path, typer.Option(metavar="FILE", help="A new file for its credential.")]
SendTo = Annotated[
    list[str] | None, typer.Option(metavar="DESTINATION", help="It may send there. Repeatable.")
]
Read = Annotated[
    list[str] | None, typer.Option(metavar="DESTINATION", help="It may claim there. Repeatable.")
]


@producers.command()
def add(
    name: Name,
    output: Output,
    send_to: SendTo = None,
    read: Read = None,
    by: By = None,
    database_url: DatabaseUrl = None,
    as_json: AsJson = False,
) -> None:
    """Admit a producer, and write its credential."""
    who = decider(by)
    _issue(database_url, output, as_json, lambda p: p.add(name, send_to or (), read or (), who))


@producers.command()
def rotate(
    name: Name,
    output: Output,
    by: By = None,
    database_url: DatabaseUrl = None,
    as_json: AsJson = False,
) -> None:
    """Give it a new key. Older ones work until `retire`.

    This also brings a revoked producer back, under the new key alone.
    """
    who = decider(by)
    _issue(database_url, output, as_json, lambda p: p.rotate(name, who))


@producers.command()
def allow(
    name: Name,
    send_to: SendTo = None,
    read: Read = None,
    by: By = None,
    database_url: DatabaseUrl = None,
    as_json: AsJson = False,
) -> None:
    """Replace its rights with these."""
    who = decider(by)
    _report(_run(database_url, lambda p: p.allow(name, send_to or (), read or (), who)), as_json)


@producers.command()
def retire(
    name: Name, by: By = None, database_url: DatabaseUrl = None, as_json: AsJson = False
) -> None:
    """Accept only its newest key from now on.

    Its messages that already wait are still handled.
    """
    who = decider(by)
    _report(_run(database_url, lambda p: p.retire(name, who)), as_json)


@producers.command()
def revoke(
    name: Name, by: By = None, database_url: DatabaseUrl = None, as_json: AsJson = False
) -> None:
    """Accept none of its keys, and hold its messages that still wait.

    `discard` then clears those away.
    """
    who = decider(by)
    _report(_run(database_url, lambda p: p.revoke(name, who)), as_json)


@producers.command()
def discard(
    name: Name,
    apply: Annotated[bool, typer.Option("--apply", help="Discard them. Else only show.")] = False,
    by: By = None,
    database_url: DatabaseUrl = None,
    as_json: AsJson = False,
) -> None:
    """Discard a revoked producer's waiting and held messages, and its arrivals.

    What it has sent under a later key stays. JSON: name, applied, messages (a count for each
    destination), arrivals and unverified.
    """
    name = name.removeprefix(REMOTE)
    who = decider(by) if apply else ""
    left = _run(database_url, lambda p: p.discard(name, who) if apply else p.leftovers(name))
    if as_json:
        terminal.emit({"name": name, "applied": apply, **left._asdict()})
        return
    if left.messages:
        rows = [(to, f"{number:,}") for to, number in sorted(left.messages.items())]
        terminal.table(("DESTINATION", "MESSAGES"), rows)
    messages = terminal.count(left.messages.total(), "message")
    what = f"{messages} and {terminal.count(left.arrivals, 'arrival')} of {name}"
    if not (left.messages or left.arrivals):
        terminal.say(f"{name} has left nothing to discard.")
    elif apply:
        terminal.say(f"Recorded for {who}: discarded {what}.")
    else:
        terminal.say(f"Nothing was recorded. With --apply, this discards {what}.")
    if left.unverified:
        terminal.prose(
            f"Left out for a bad seal: {terminal.count(left.unverified, 'message')}. "
            "`onceward verify` says more."
        )


@producers.command("list")
def list_(database_url: DatabaseUrl = None, as_json: AsJson = False) -> None:
    """List the producers, with their rights.

    JSON: an array of name, key_versions, sends_to and reads.
    """
    found = _run(database_url, lambda p: p.all())
    if as_json:
        terminal.emit([_document(producer) for producer in found])
    elif found:
        _table(found)
    else:
        terminal.say("There are no producers.")


def _run(url: str | None, work: "Callable[[Producers], Command[T]]") -> T:
    from .._bus.producers import Producers

    with ledger.operator(url) as host:
        return work(Producers(host)).wait()


def _issue(
    url: str | None,
    output: Path,
    as_json: bool,
    work: "Callable[[Producers], Command[Credential]]",
) -> None:
    with new_secret_file(output) as file:
        credential = _run(url, work)
        file.write(json.dumps(credential.written(), indent=2) + "\n")
    name, version = credential.producer, credential.key_version
    if as_json:
        terminal.emit({"name": name, "key_version": version, "path": str(output)})
    else:
        terminal.say(f"Wrote key version {version} of {name} to {output}")
        terminal.prose("Hand it to that producer alone, and keep it out of any project's folder.")


def _document(producer: Producer) -> Document:
    versions = [v for v in range(1, producer.newest + 1) if not producer.objection(v)]
    rights = {"sends_to": list(producer.sends_to), "reads": list(producer.reads)}
    return {"name": producer.name, "key_versions": versions, **rights}


def _report(producer: Producer, as_json: bool) -> None:
    if as_json:
        terminal.emit(_document(producer))
    else:
        _table([producer])


def _table(found: list[Producer]) -> None:
    rows = [
        (
            document["name"],
            ", ".join(map(str, document["key_versions"])) or "revoked",
            ", ".join(document["sends_to"]),
            ", ".join(document["reads"]),
        )
        for document in map(_document, found)
    ]
    terminal.table(("NAME", "KEYS", "SENDS TO", "READS"), rows)
