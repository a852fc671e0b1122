"""`quarantine` and `resume`: what keeps effects from being sent across the whole ledger."""

from datetime import UTC, datetime
from typing import Annotated, Any

import typer

from .._core.errors import Invalid
from .._core.records.identity import checked_name, shorten
from .._core.safety.brakes import Brakes
from .._core.safety.holds import moment
from .._ops.brakes import BrakeSession
from . import ledger, terminal
from .options import AsJson, By, DatabaseUrl, WhichApp, decider

commands = typer.Typer()
quarantine = typer.Typer(
    no_args_is_help=True, help="Keep a restored ledger from sending what it has forgotten."
)
commands.add_typer(quarantine, name="quarantine")


@quarantine.command()
def status(database_url: DatabaseUrl = None, as_json: AsJson = False) -> None:
    """Say whether the ledger is in quarantine, and which tools are paused. Exits with 1 if any.

    JSON: quarantine (cause, by, lost_since, began, released_tools), which can be null, and paused
    (app, tool, since, trial_at).
    """
    with ledger.operator(database_url) as host:
        brakes = BrakeSession(host).brakes().wait()
    _report(brakes, as_json)
    raise typer.Exit(1 if brakes.quarantine or brakes.paused else 0)


@quarantine.command()
def begin(
    since: Annotated[
        str | None,
        typer.Option(
            metavar="TIME",
            help="When the backup was taken, as in 2027-01-31T04:00Z, if workers have run since.",
        ),
    ] = None,
    reason: Annotated[str, typer.Option(metavar="TEXT")] = "a backup was restored",
    by: By = None,
    database_url: DatabaseUrl = None,
    as_json: AsJson = False,
) -> None:
    """Declare that the ledger may have lost records."""
    name, time = decider(by), None if since is None else _time(since)
    with ledger.operator(database_url) as host:
        BrakeSession(host).impose(name, shorten(reason, 500), time).wait()
        _report(BrakeSession(host).brakes().wait(), as_json)


@quarantine.command()
def release(
    tool: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Only this tool. Can be repeated.")
    ] = None,
    nothing_lost: Annotated[
        bool, typer.Option("--nothing-lost", help="Also let the effects go that it holds by now.")
    ] = False,
    by: By = None,
    database_url: DatabaseUrl = None,
    as_json: AsJson = False,
) -> None:
    """Take keys that the ledger has not seen to be new again.

    JSON: as for status, with the number of effects cleared.
    """
    name, tools = decider(by), [checked_name("a tool", one) for one in tool or ()]
    with ledger.operator(database_url) as host:
        cleared = BrakeSession(host).release(name, tools, nothing_lost).wait()
        _report(BrakeSession(host).brakes().wait(), as_json, cleared=cleared)
    if nothing_lost and not as_json:
        terminal.say(f"Cleared {terminal.count(cleared, 'held effect')}.")
    elif not as_json:
        terminal.say("Work that has begun by now still needs a lookup or a decision.")


@commands.command()
def resume(
    tool: Annotated[str, typer.Argument(metavar="TOOL")],
    app: WhichApp = None,
    by: By = None,
    database_url: DatabaseUrl = None,
) -> None:
    """Let a tool send again that was paused after unknown outcomes."""
    name = decider(by)
    with ledger.operator(database_url) as host:
        session = BrakeSession(host)
        apps = [app] if app else [a for a, one in session.brakes().wait().paused if one == tool]
        if len(apps) != 1:
            why = f"paused in {', '.join(apps)}. Name one with --app" if apps else "not paused"
            raise Invalid(f"The tool {shorten(tool)!r} is {why}.")
        session.resume(apps[0], tool, name).wait()
    terminal.say(f"Resumed {tool}.")


def _time(text: str) -> float:
    try:
        time = datetime.fromisoformat(text.strip())
    except ValueError:
        raise Invalid(f"--since takes a time like 2027-01-31T04:00Z, not {text!r}.") from None
    if time.tzinfo is None:
        raise Invalid("--since needs a time zone, such as Z or +02:00.")
    return max(time.astimezone(UTC).timestamp(), 0.0)


def _report(brakes: Brakes, as_json: bool, **more: Any) -> None:
    held = brakes.quarantine
    paused = [
        {"app": app, "tool": tool, "since": moment(pause.since), "trial_at": moment(pause.trial_at)}
        for (app, tool), pause in sorted(brakes.paused.items())
    ]
    if as_json:
        about = held and {
            "cause": held.cause,
            "by": held.by,
            "lost_since": moment(held.since),
            "began": moment(held.began),
            "released_tools": held.released,
        }
        return terminal.emit({"quarantine": about, "paused": paused, **more})
    if held:
        times = [terminal.when(moment(time)) for time in (held.since, held.began)]
        terminal.prose(f"The ledger is in quarantine: {held.cause.removesuffix('.')}.")
        terminal.prose(f"Records from between {times[0]} and {times[1]} may be lost.")
        if held.released:
            terminal.prose(f"Released: {', '.join(held.released)}.")
    else:
        terminal.say("The ledger is not in quarantine.")
    for (app, tool), pause in sorted(brakes.paused.items()):
        terminal.say(f"{tool} of {app} is paused since {terminal.when(moment(pause.since))}.")
