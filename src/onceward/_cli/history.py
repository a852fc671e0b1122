"""`check` judges a history, and `export` writes our side of one."""

import collections
import contextlib
import enum
import json
import sys
from array import array
from collections.abc import Callable
from typing import IO, Annotated, Any, NoReturn

import typer

from .._lab import checker
from .._lab.checker import ANOMALIES, PROFILES, Event, Finding, Malformed, Report
from .._ops.ledger import LedgerSession
from . import ledger, terminal
from .options import AsJson, DatabaseUrl, OnlyApp
from .terminal import count, say

commands = typer.Typer()

MOST_SHOWN = 5  # findings of each anomaly, and names of residue, in text
MOST_LISTED = 20  # of a list in a finding's event: one abort may be shown in each of many findings

Profile = enum.StrEnum("Profile", {name: name for name in PROFILES})  # type: ignore[misc]

_STYLES = {"found": "red", "none": "green", "cannot tell": "yellow", "not judged": "dim"}
_JUDGED_UNDER = {"A5": "speculation-safe", "A7": "externally-mediated"}
_DECLARED_BY = {"A2": "required", "A6": "depend", "A7": "resource"}


class Lines:
    """The events of some files, and where each was written."""

    def __init__(self) -> None:
        self.events: list[Event] = []
        self._files: list[str] = []
        self._numbers = array("Q")

    def read(self, path: str, progress: Callable[[str], None]) -> None:
        from .._lab.checker import reader

        name = "stdin" if path == "-" else path
        try:
            with _opened(path) as file:
                for number, event in reader.read(file):
                    self.events.append(event)
                    self._files.append(name)
                    self._numbers.append(number)
                    if not len(self.events) % 10_000:
                        progress(f"Read {count(len(self.events), 'event')}")
        except reader.BadLine as error:
            _refuse(f"{name}:{error.number}: {error.cause}")
        except OSError as error:
            _refuse(f"Cannot read {name}: {error.strerror}")

    def origin(self, place: int) -> tuple[str, int]:
        return self._files[place], self._numbers[place]


def _opened(path: str) -> contextlib.AbstractContextManager[IO[bytes]]:
    return contextlib.nullcontext(sys.stdin.buffer) if path == "-" else open(path, "rb")


def _refuse(message: str) -> NoReturn:
    terminal.note(f"Error: {message}.")
    raise typer.Exit(2)


@commands.command()
def check(
    files: Annotated[
        list[str],
        typer.Argument(metavar="HISTORY...", help="JSONL files of one history; - is stdin."),
    ],
    profiles: Annotated[
        list[Profile] | None,
        typer.Option("--profile", help="Hold every workflow to this profile. Repeat it for more."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Judge a history of effects for the anomalies A1 to A8.

    Exits with 1 if it finds one, and with 2 if the history is malformed or empty.

    The text shows five findings of each anomaly.

    JSON: verdicts, counts, cannot_tell, residue, the numbers of effects, workflows and events, and
    all findings, each with its events and their file and line. In those events a list is cut to 20
    items, and a field such as residue_left_out counts the rest.
    """
    lines = Lines()
    with terminal.progress() as progress:
        for path in dict.fromkeys(files):
            before = len(lines.events)
            lines.read(path, progress)
            if len(lines.events) == before and len(files) > 1:
                terminal.note(f"Warning: {path} holds no event.")
        progress(f"Judging {count(len(lines.events), 'event')}")
        try:
            report = checker.check(lines.events, *profiles or ())
        except Malformed as error:
            name, number = lines.origin(error.place)
            _refuse(f"{name}:{number}: {error.cause}")
    if not (report.effects or report.findings):
        _refuse("The history names no effect, so there is nothing to judge")
    if as_json:
        kinds = collections.Counter(event["event"] for event in lines.events)
        findings = [_document(finding, lines) for finding in report.findings]
        terminal.emit({**report._asdict(), "findings": findings, "events": dict(kinds)})
    else:
        _print_findings(report, lines)
        _print_verdicts(report, lines)
    if report.findings:
        raise typer.Exit(1)


def _document(finding: Finding, lines: Lines) -> dict[str, Any]:
    document = finding._asdict()
    origins = map(lines.origin, document.pop("places"))
    document["events"] = [
        {"file": name, "line": number, **_trimmed(event)}
        for (name, number), event in zip(origins, finding.events, strict=True)
    ]
    return document


def _trimmed(event: Event) -> dict[str, Any]:
    shown = dict(event)
    for field, value in event.items():
        if isinstance(value, list) and len(value) > MOST_LISTED:
            shown[field], shown[f"{field}_left_out"] = value[:MOST_LISTED], len(value) - MOST_LISTED
    return shown


def _print_findings(report: Report, lines: Lines) -> None:
    for anomaly in ANOMALIES:
        findings = [finding for finding in report.findings if finding.anomaly == anomaly]
        for finding in findings[:MOST_SHOWN]:
            say((f"{anomaly}  ", "red"), finding.message)
            for place, event in zip(finding.places, finding.events, strict=True):
                name, number = lines.origin(place)
                say(
                    (f"    {name}:{number}  ", "dim"),
                    json.dumps(_trimmed(event), ensure_ascii=False),
                )
            say()
        if len(findings) > MOST_SHOWN:
            say((f"{anomaly}  ", "red"), f"{len(findings) - MOST_SHOWN:,} more; --json lists all.")
            say()


def _print_verdicts(report: Report, lines: Lines) -> None:
    named = {"resource" if event.get("resource") else event["event"] for event in lines.events}
    rows: list[list[terminal.Span]] = []
    for anomaly, verdict in report.verdicts.items():
        found, unsure = report.counts[anomaly], report.cannot_tell[anomaly]
        words = [f"found {found:,}"] if found else []
        words += [f"cannot tell for {unsure:,}"] if unsure else []
        text = ", ".join(words) or verdict
        if verdict == "not judged":
            text += f" without {_JUDGED_UNDER[anomaly]}"
        elif verdict == "none" and (field := _DECLARED_BY.get(anomaly)) and field not in named:
            text += f" (the history has no `{field}`)"
        rows.append([anomaly, ANOMALIES[anomaly], (text, _STYLES[verdict])])
    terminal.table(["", "Anomaly", "Verdict"], rows)
    say()
    if report.residue:
        more = len(report.residue) - MOST_SHOWN
        names = ", ".join(report.residue[:MOST_SHOWN]) + (f" and {more:,} more" if more > 0 else "")
        say(("Reported as residue: ", "yellow"), names)
    total = len(report.findings)
    say(
        f"Checked {count(len(lines.events), 'event')} of {count(report.effects, 'effect')} and "
        f"{count(report.workflows, 'workflow')}: {count(total, 'finding')}."
    )
    if any(report.cannot_tell.values()):
        terminal.prose(
            "This history does not settle every case. That takes both the runtime's events and "
            "the providers' own records, with a `witness` line for each tool."
        )


@commands.command()
def export(app: OnlyApp = None, database_url: DatabaseUrl = None) -> None:
    """Write the ledger's side of a history to stdout, for `onceward check`.

    It holds what the ledger had when the export began. A stream with a bad seal is left out and
    named on stderr, and the exit status is then 1.

    A workflow is named APP:ID, and its second run APP#2:ID. Nested workflows and branches appear
    under their outermost workflow. A call outside any workflow is APP:EFFECT_ID, and is decided
    when it is made. An operation is APP:TOOL:KEY, with a digest in place of a key of over 200
    characters.

    It writes profile for what a workflow requires, provisional for reservations, resource and
    commute from the tools' contracts, depend for a committed workflow, and react for each recorded
    reaction.
    """
    events = streams = faults = pruned = 0
    with ledger.operator(database_url) as host, terminal.progress() as progress:
        session, after = LedgerSession(host), ""
        now = session.now().wait()
        while chapter := session.history(after, app, now).wait():
            sys.stdout.writelines(terminal.to_json(event) + "\n" for event in chapter.events)
            for _, fault in chapter.faults:
                terminal.note(f"Left out: {fault}")
            events += len(chapter.events)
            streams += chapter.streams
            faults += len(chapter.faults)
            pruned += chapter.pruned
            progress(f"Exported {count(events, 'event')}")
            after = chapter.last
    sys.stdout.flush()
    terminal.note(f"Exported {count(events, 'event')} from {count(streams, 'stream')}.")
    if pruned:
        terminal.note(f"The history lacks what was pruned from {count(pruned, 'stream')}.")
    if faults:
        terminal.note(f"The history lacks {count(faults, 'stream')}. Run `onceward verify`.")
        raise typer.Exit(1)
