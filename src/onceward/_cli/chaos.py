"""`chaos`: real workers and a real PostgreSQL put through faults, and then checked."""

import signal
import time
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from .._core.errors import Misconfigured
from . import terminal
from .options import AsJson
from .terminal import Span, count, prose, say

if TYPE_CHECKING:
    from .._lab.chaos.judge import Result

commands = typer.Typer()

MOST_SHOWN = 3  # problems of one cycle, in text
PROGRESS_PAUSE = 10.0


class Part(StrEnum):
    WORKFLOWS = "workflows"
    WAITS = "waits"
    RESTORES = "restores"
    REMOTE = "remote"
    GATEWAY = "gateway"
    ADAPTER = "adapter"


@commands.command()
def chaos(
    cycles: Annotated[int, typer.Option(min=1, metavar="N", help="Seven cover every fault.")] = 7,
    seed: Annotated[
        int, typer.Option(metavar="N", help="Of the first cycle. Each next one adds 1.")
    ] = 1,
    jobs: Annotated[
        int, typer.Option(min=1, max=64, metavar="N", help="Cycles to run at a time.")
    ] = 2,
    only: Annotated[
        list[Part] | None, typer.Option(help="Run just this part. It can be repeated.")
    ] = None,
    typescript: Annotated[
        Path | None,
        typer.Option(metavar="FOLDER", help="The built TypeScript package, for remote agents."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Put workers and a database of its own through faults, and check what happened.

    Exits with 1 on an anomaly, a lost record, a broken limit, or work that ended wrongly.

    Two jobs for each core keep it busy. Runs with nearby seeds overlap. The parts remote, gateway
    and adapter need the extras server, mcp and pydantic-ai, and are skipped without them.
    """
    from .._lab.chaos import parts
    from .._lab.chaos.run import run

    for part, why in parts.lacking().items():
        if part in (only or ()):
            raise Misconfigured(f"The part {part} cannot be run, since {why}.")
    package = parts.typescript(typescript)
    # Unwinds like Ctrl-C, so that the temporary folder goes too.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    terminal.note(f"Running {count(cycles, 'cycle')} from seed {seed}.")
    chosen = [str(part) for part in only or Part]
    report = run(cycles, seed, jobs, _Progress(cycles).add, chosen, typescript=package)
    if as_json:
        terminal.emit(report)
    else:
        _print(report)
    if not report["ok"]:
        raise typer.Exit(1)


class _Progress:
    def __init__(self, cycles: int) -> None:
        self._cycles = cycles
        self._done = self._failed = 0
        self._shown = time.monotonic()

    def add(self, result: "Result") -> None:
        self._done += 1
        if result.problems:
            self._failed += 1
            terminal.note(f"Seed {result.seed} failed, see {result.kept}: {result.problems[0]}")
        if time.monotonic() - self._shown > PROGRESS_PAUSE:
            self._shown = time.monotonic()
            terminal.note(f"{self._done:,} of {self._cycles:,} cycles, {self._failed:,} failed.")


def _table(title: str, rows: dict[str, dict[str, Any]], *columns: str) -> None:
    heading = [title, *(column.replace("_", " ").capitalize() for column in columns)]
    lines = [
        [name.replace("black_box", "black box"), *(_cell(numbers[c]) for c in columns)]
        for name, numbers in rows.items()
    ]
    terminal.table(heading, lines)
    say()


def _cell(number: float | None) -> str:
    if isinstance(number, float):
        return f"{number:.0%}"
    return "" if number is None else f"{number:,}"


def _print(report: dict[str, Any]) -> None:
    if Part.WORKFLOWS in report["parts"]:
        _print_tables(report)
    if Part.WAITS in report["parts"]:
        _print_waits(report["waits"])
    if Part.RESTORES in report["parts"]:
        counted = ("injected", "effects_forgotten", "quarantines", "held", "duplicates")
        _table("Restore", report["restores"], *counted)
    if Part.REMOTE in report["parts"]:
        _print_remote(report["remote"])
    if doors := {name: row for name, row in report["models"]["doors"].items() if row["writes"]}:
        faults = {name: {"injected": n} for name, n in report["models"]["faults"].items()}
        _table("Fault that a model met", faults, "injected")
        _table("Door", doors, "writes", "made", "share_held", "share_in_doubt", "share_turned_back")
    if Part.WORKFLOWS in report["parts"]:
        _print_verdict(report)
    else:
        say(f"{count(report['cycles'], 'cycle')} in {report['seconds']:,.0f} seconds.")
    if Part.WAITS in report["parts"]:
        _print_verdict_on_waits(report["waits"])
    if Part.REMOTE in report["parts"]:
        _print_verdict_on_remote(report["remote"])
    if (why := report["no_power_cuts_because"]) and {Part.WORKFLOWS, Part.WAITS} & {
        *report["parts"]
    }:
        prose(f"No power cut was made, and the database was killed instead: {why}.")
    if doors:
        names = ("duplicates", "false_successes", "never_sent")
        totals = {
            name.replace("_", " "): sum(row[name] for row in doors.values()) for name in names
        }
        say("Models' writes: ", *(_number(name, n) for name, n in totals.items()))
    for part, why in report["skipped"].items():
        prose(f"The part {part} was skipped, since {why}.")
    _print_failures(report)


def _number(label: str, value: int) -> Span:
    return f"{label} {value:,}  ", "bold red" if value else "green"


def _print_tables(report: dict[str, Any]) -> None:
    providers, bus = report["providers"], report["bus"]
    faults = {
        name: numbers | {"in_a_handler": bus["handlers_struck"].get(name)}
        for name, numbers in report["faults"].items()
    }
    _table("Fault", faults, "injected", "in_flight", "in_a_handler")
    ends = ("workflows", "committed", "refused", "held", "stuck", "wrongly_aborted")
    _table("Provider", providers, *ends)
    held = {kind: numbers["held_as"] for kind, numbers in providers.items()}
    _table("Held as", held, "unknown", "half_applied", "key_expired", "disputed")
    counted = ("injected", "duplicates", "seen", "listable", "flagged")
    _table("Broken contract", report["broken_contracts"], *counted)
    _table("Scene", report["scenes"], *("aborted" if end == "refused" else end for end in ends))
    _table("Feature", {name: {"times": n} for name, n in report["features"].items()}, "times")
    _table("Mishap", report["mishaps"], "struck", "held", "share_held", "committed", "aborted")
    _table("Message", bus["messages"], "sent", "applied")
    _table("Fault of the bus", {f: {"injected": n} for f, n in bus["faults"].items()}, "injected")


def _print_verdict(report: dict[str, Any]) -> None:
    say(
        f"{count(report['cycles'], 'cycle')}, {count(report['workflows'], 'workflow')} and "
        f"{count(report['effects'], 'effect')} in {report['seconds']:,.0f} seconds."
    )
    anomalies = report["anomalies"]
    shown = [name for name in anomalies if name in report["anomalies_exercised"] or anomalies[name]]
    say("Anomalies: ", *(_number(name, anomalies[name]) for name in shown))
    if others := [name for name in anomalies if name not in shown]:
        say(f"Not exercised by this run: {', '.join(others)}.")
    say("Cases judged: ", *(f"{name} {cases:,}  " for name, cases in report["cases"].items()))
    for title, part in (("Violations: ", report), ("Messages: ", report["bus"])):
        say(title, *(_number(name.replace("_", " "), n) for name, n in part["violations"].items()))
    say(
        f"Of {count(report['acknowledged'], 'acknowledged record')}: ",
        _number("lost", report["lost"]),
        _number("bad seals", report["bad_seals"]),
    )
    hooks = report["hooks"]
    say(
        f"Of {count(hooks['disputes'], 'dispute')} that listings opened: ",
        _number("with no cause", hooks["needless_disputes"]),
    )
    say(
        f"Half-applied batches that had a hook: {hooks['half_applied']:,}  ",
        _number("needed a person", hooks["needed_a_person"]),
    )
    if total := (black_box := report["providers"]["black_box"])["workflows"]:
        say(f"Held on the black box: {black_box['held'] / total:.0%} of its sagas.")
    say(f"Held as crashed through no fault of their own: {report['bystanders_held']:,}.")
    say(f"Requests dropped as too late for their contract: {report['dropped']:,}.")


def _print_waits(waits: dict[str, Any]) -> None:
    _table("Fault among waits", waits["faults"], "injected", "in_flight")
    _table("Workflow that", waits["workflows"], "committed", "aborted", "stuck", "wrongly_ended")
    _table("Among waits", {name: {"times": n} for name, n in waits["judged"].items()}, "times")
    _table("Limit", waits["limits"], "requests", "at_limit", "excused", "exceeded")


def _print_verdict_on_waits(waits: dict[str, Any]) -> None:
    found = waits["violations"] | {
        "limit_exceeded": sum(row["exceeded"] for row in waits["limits"].values()),
        "stuck": sum(row["stuck"] for row in waits["workflows"].values()),
        "anomalies": sum(waits["anomalies"].values()),
        "lost_records": waits["lost"],
        "bad_seals": waits["bad_seals"],
    }
    say("Waits: ", *(_number(name.replace("_", " "), n) for name, n in found.items()))


def _print_remote(remote: dict[str, Any]) -> None:
    _table("Fault among remote agents", remote["faults"], "injected", "in_flight")
    ends = ("work", "committed", "refused", "abandoned", "held", "share_held")
    sorts = {name.replace("_", " "): numbers for name, numbers in remote["sorts"].items()}
    _table("Remote work", sorts, *ends)
    _table("Remote work at", remote["providers"], *ends)


def _print_verdict_on_remote(remote: dict[str, Any]) -> None:
    def total(name: str) -> int:
        return sum(row[name] for row in remote["sorts"].values())

    found = {"duplicates": remote["anomalies"]["A1"], **remote["violations"]} | {
        "anomalies": sum(remote["anomalies"].values()),
        **{name: total(name) for name in ("stuck", "wrongly_aborted")},
        "lost_records": remote["lost"],
        "bad_seals": remote["bad_seals"],
    }
    held = f"held {total('held') / max(total('work'), 1):.0%}  "
    say("Remote: ", held, *(_number(name.replace("_", " "), n) for name, n in found.items()))
    python, typescript = (count(remote["agents"][n], "cycle") for n in ("python", "typescript"))
    say(f"Remote agents were in Python in {python}, and in TypeScript in {typescript}.")


def _print_failures(report: dict[str, Any]) -> None:
    for failure in report["failures"]:
        say()
        say((f"Seed {failure['seed']} failed.", "bold red"), f" Its files are in {failure['kept']}")
        for problem in failure["problems"][:MOST_SHOWN]:
            prose(problem, "  ")
        if (more := len(failure["problems"]) - MOST_SHOWN) > 0:
            say(f"  {more:,} more; --json lists all.")
        say("  Run it again: ", (failure["again"], "bold"))
