"""`checkpoint`: seals where every stream stands, for keeping outside the database."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from .._core.errors import Error, Invalid
from .._ops.ledger import LedgerSession
from . import ledger, terminal
from .options import AsJson, DatabaseUrl
from .terminal import count, say

if TYPE_CHECKING:
    from .._app.host import Host
    from .._ledger.checkpoint import Checkpoint

commands = typer.Typer()

COMPARED = 1000  # heads at a time


@commands.command()
def checkpoint(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="Where to write it.")],
    database_url: DatabaseUrl = None,
    as_json: AsJson = False,
) -> None:
    """Verify the ledger, and write the end of every stream to a sealed file.

    An earlier checkpoint in FILE is replaced only if the ledger still holds all of it.

    It writes nothing, and exits with 1, on a bad record or if FILE is something else. The file
    changes in one step, and is bound to this ledger's id.

    JSON: path, ledger, streams and records.
    """
    from .._ledger.checkpoint import STREAM, writing

    with contextlib.ExitStack() as stack:
        host = stack.enter_context(ledger.operator(database_url))
        progress = stack.enter_context(terminal.progress())
        session = LedgerSession(host)
        at = session.now().wait()
        earlier = _earlier(stack, host, file)
        with writing(file, host.ledger.id) as draft:
            for page in session.pages(reindex=False):
                for _, fault in page.faults:
                    raise Error(f"Nothing was written: {fault}. Run `onceward verify`.")
                draft.add(page.heads)
                progress(f"Verified {count(draft.streams, 'stream')}")
            for _, fault in losses(host, earlier) if earlier else ():
                raise Error(
                    f"{file} was kept, since it shows a loss: {fault}. Run `onceward verify` with "
                    "it as --checkpoint."
                )
            draft.seal(session.seal_apart(STREAM, draft.record, at).wait())
    if as_json:
        totals = {"streams": draft.streams, "records": draft.records}
        terminal.emit({"path": str(file), "ledger": draft.ledger_id, **totals})
    else:
        say(f"Sealed {count(draft.records, 'record')} in {count(draft.streams, 'stream')}: {file}")
        terminal.prose("Keep it where those who can write to the database cannot.")


def _earlier(stack: contextlib.ExitStack, host: "Host", file: Path) -> "Checkpoint | None":
    """Replacing it unread would destroy the evidence of a loss, or some other file."""
    if not os.path.exists(file):
        return None
    if not file.is_file():
        raise Invalid(f"{file} is not a file, so no checkpoint can replace it.")
    try:
        return stack.enter_context(verified(host, file))
    except Invalid as error:
        raise Invalid(f"{error} It was left as it is: move it away, or name another.") from error


@contextlib.contextmanager
def verified(host: "Host", file: Path) -> Iterator["Checkpoint"]:
    from .._ledger.checkpoint import reading

    with reading(file) as found:
        tail = LedgerSession(host).verify_apart(found.envelope).wait()
        found.require_sealed(host.ledger.id, tail)
        yield found


def losses(host: "Host", checkpoint: "Checkpoint") -> Iterator[tuple[str, str]]:
    from .._ops.prune.losses import since

    return since(host, checkpoint.pages(COMPARED))
