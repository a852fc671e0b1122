"""`replay`: tries an app's code on its unfinished workflows, before that code is deployed."""

import contextlib
import json
import os
import sys
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import IO, Annotated

import typer

from .._core.effect.contract import seconds
from .._core.errors import Invalid
from .._core.workflow.replay import FINE, Finding
from . import ledger, logs, pages, target, terminal
from .options import AsJson

commands = typer.Typer()


@commands.command()
def replay(
    app: Annotated[
        str, typer.Argument(metavar="MODULE:APP", help="Such as shop:app or path/to/shop.py:app.")
    ],
    ids: Annotated[
        list[str] | None, typer.Argument(metavar="[ID]...", help="Only these workflows.")
    ] = None,
    timeout: Annotated[
        float, typer.Option(metavar="SECONDS", help="For code that gets no further.")
    ] = 10,
    database_url: Annotated[
        str | None,
        typer.Option(metavar="URL", help="Takes the place of $ONCEWARD_DATABASE_URL for the app."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Name the unfinished workflows that would not go on under this code.

    It imports the app as `onceward worker` does, and runs each workflow's function from the top
    with what was recorded. It writes nothing, and runs no tool, hook, read, step or check, so it is
    safe beside live workers. The function's own code does run, and what it prints goes to stderr.
    Exits with 1 unless all are fine.

    \b
    A verdict is the kind of hold that the workflow would meet, such as diverged,
    unasked, bug, result_lost or stalled, or else:
      aborts     the code would give it up, though its wait has not ended
      gone       the code lacks its function, or an undo or a tool that it needs
      newer      it began under a newer version than the code has
      unchecked  the replay could not follow it to where it stands

    JSON: app, replayed, verdicts (a count for each), and findings for those that are not fine: id,
    verdict, reason, traceback, and already, which is true if it is held in that way now.
    """
    from .._app import replaying
    from .._runtime.session.replay import ReplaySession

    if not seconds("--timeout", timeout):
        raise Invalid("--timeout must be more than zero.")
    if database_url:
        os.environ["ONCEWARD_DATABASE_URL"] = database_url
    out, sys.stdout = sys.stdout, sys.stderr
    logs.nowhere("onceward")
    replaying.begin()
    with tempfile.TemporaryFile("w+") as spool, contextlib.ExitStack() as stack:
        stack.callback(replaying.end)
        loaded = target.load(app)
        with ledger.plain_errors():
            verdicts = _spool(ReplaySession(loaded._host()).findings(ids or (), timeout), spool)
        if as_json:
            _emit(loaded.name, verdicts, spool, out)
        else:
            sys.stdout = out
            _tell(loaded.name, verdicts, (Finding(**json.loads(line)) for line in spool))
    if verdicts.keys() - {FINE}:
        raise typer.Exit(1)


def _spool(findings: Iterator[Finding], spool: IO[str]) -> Counter[str]:
    """There may be too many to keep in memory."""
    verdicts: Counter[str] = Counter()
    with terminal.progress() as show:
        for number, finding in enumerate(findings, 1):
            verdicts[finding.verdict] += 1
            if finding.verdict != FINE:
                spool.write(terminal.to_json(finding._asdict()) + "\n")
            if number % 100 == 0:
                show(f"Replayed {number:,}")
    spool.seek(0)
    return verdicts


def _emit(app: str, verdicts: Counter[str], findings: Iterable[str], out: IO[str]) -> None:
    head = {"app": app, "replayed": verdicts.total(), "verdicts": dict(sorted(verdicts.items()))}
    out.write(terminal.to_json(head).removesuffix("}") + ', "findings": [')
    for number, line in enumerate(findings):
        out.write(f"{',' * bool(number)}\n  {line.rstrip()}")
    out.write("\n]}\n")
    out.flush()


def _tell(app: str, verdicts: Counter[str], findings: Iterable[Finding]) -> None:
    for finding in findings:
        held = ("  (held so already)", "dim") if finding.already else ""
        terminal.say((finding.verdict, "bold yellow"), f"  {finding.id}", held)
        pages.note("why", finding.reason)
        for line in finding.traceback.splitlines():
            terminal.say(f"    {line}")
        terminal.say()
    if not verdicts:
        return terminal.say(f"There is no unfinished workflow of {app} to replay.")
    counts = ", ".join(f"{number:,} {verdict}" for verdict, number in sorted(verdicts.items()))
    terminal.say(f"Replayed {terminal.count(verdicts.total(), 'workflow')} of {app}: {counts}.")
