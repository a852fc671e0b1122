"""`audit`: what an MCP server promises of its tools, without calling any."""

from collections import Counter
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from .._core.dedup.retry_report import RETRIES, Exposure
from .._core.errors import Error
from .._core.isolation.guarantees import BY_HOLDING, EXCLUDED, NOT_EXCLUDED
from .._core.isolation.profiles import ANOMALIES
from .._core.records.identity import shorten
from . import terminal
from .options import AsJson
from .servers import COMMAND, HEADER, WithCommand, prepare
from .terminal import count, prose, say

if TYPE_CHECKING:
    from .._lab.audit.listing import Listing
    from .._lab.audit.verdicts import Audited, Report

commands = typer.Typer()

HINT_HEADINGS = ("Read", "Destr", "Idem", "Open")

_HINTS: dict[str, terminal.Span] = {"omitted": ("-", "dim"), "malformed": ("bad", "red")}
_VERDICTS = {
    EXCLUDED: ("yes", "green"),
    BY_HOLDING: ("hold", "yellow"),
    NOT_EXCLUDED: ("no", "red"),
}


def _seconds(value: float) -> float:
    if not 0 < value <= 3600:
        raise typer.BadParameter("it must be more than 0, and at most 3600.")
    return value


Timeout = Annotated[
    float, typer.Option(metavar="SECONDS", callback=_seconds, help="For all of one server's list.")
]


@commands.command(cls=WithCommand)
def audit(
    context: typer.Context,
    source: Annotated[
        str | None,
        typer.Argument(
            metavar="FILE | URL | -- COMMAND...", help="A saved tools/list, or a server to ask."
        ),
    ] = None,
    contracts: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="A contract file, or the name of a shipped one."),
    ] = None,
    starter: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write a new contract file to start from.")
    ] = None,
    require: Annotated[
        list[str] | None,
        typer.Option(metavar="A1,...", help="Fail unless every tool excludes these outright."),
    ] = None,
    header: Annotated[
        list[str] | None, typer.Option(metavar="'NAME: VALUE'", help="Sent to the URL.")
    ] = None,
    timeout: Timeout = 30,
    schema: Annotated[
        bool, typer.Option("--schema", help="Print the JSON Schema of a contract file.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Show the hints of an MCP server's tools, and which of A1 to A8 each can exclude.

    Never calls a tool, and needs no database. Exits with 1 on a malformed hint, a contradiction,
    a contract that does not fit, or a tool that falls short of --require.

    A FILE holds a list of tools, a result of tools/list, or the reply around one. A URL is a server
    on Streamable HTTP or SSE. A COMMAND is one on stdio, and runs with your environment. Revisions
    from 2024-11-05 to 2026-07-28 work. It reads at most 10,000 tools, 16 MiB, 100 levels of nesting
    and 1,000 pages. It uses no proxy, no OAuth and no compression.

    A hint that is null counts as omitted. The gateway's ordering of one server's writes does not
    count towards A7, and A8 is excluded for a tool with no undo. The table of retries takes the
    gateway's own replay window to be above 0. A call with _meta["onceward/key"] is of the kind key,
    whatever its tool's is. A call in another workflow counts as a rewording at most, and a staged
    call with no key repeats only what was staged last.

    \b
    Faults:
      malformed      a hint that is no boolean, is misspelt or is outside
                     annotations; no inputSchema
      contradiction  read-only and destructive at once; a published contract that
                     disagrees with the hints
      misfit         a contract that is unreadable, has drifted from its pin, or
                     names a missing tool or argument
      duplicate      two tools with one name
      unlisted       a contract in your file for a tool that the server lacks
      partial        a file that has a nextCursor
    Warnings:
      malformed      a misspelt hint beside the right one
      contradiction  your file disagrees with the hints
      override       your file differs from the published contract
      refuted        a property that a probe has refuted
      suspect        a read-only hint on a name such as delete_user

    --starter leaves out a tool that publishes an unreadable contract, is listed twice, or has a
    name over 128 characters.

    JSON: source (a URL has no query or credentials), ok, faults, warnings, unmet (the tools that
    fall short of --require), findings (kind, message, fault) and tools. A tool has name, pin,
    hints, annotations, read_only, contract_source, contract, kind, findings, anomalies (for A1 to
    A8: verdict, basis, causes, rests_on) and retries_sent. That is true or false for each row of
    the table of retries: unknown, error, missed, missed_later, cut_off, success, overtaken, late,
    reworded_unknown, reworded_error, reworded_missed, reworded_success, insisted and other_tool.
    """
    prepare("audit")
    from .._contracts.files import load
    from .._contracts.format import ContractFile
    from .._lab.audit import starter as starters
    from .._lab.audit import verdicts
    from .._lab.audit.listing import shown

    command: list[str] = context.meta[COMMAND]
    if sum((source is not None, bool(command), schema)) != 1:
        context.fail("Give one of FILE, URL, -- COMMAND and --schema.")
    if schema:
        dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
        terminal.emit(dialect | ContractFile.model_json_schema())
        return
    required = _anomalies(require or [])
    written = {} if contracts is None else load(contracts).tools
    name = command[0] if source is None else shown(source)
    report = verdicts.audit(_listing(source, command, name, header or [], timeout), written)
    left_out = starters.write(starter, report, written) if starter else []
    document = _document(name, report, required)
    if as_json:
        terminal.emit(document)
    else:
        _print_table(report)
        _print_retries(report)
        _print_gaps(report)
        _print_findings(report, document)
    for line in (*left_out, *([f"Wrote {starter}."] if starter else [])):
        terminal.note(line)
    if not document["ok"]:
        raise typer.Exit(1)


def _anomalies(given: list[str]) -> list[str]:
    names = {name.strip().upper() for text in given for name in text.split(",")}
    if names - ANOMALIES.keys():
        raise typer.BadParameter("it takes A1 to A8, as in A1,A4.", param_hint="--require")
    return sorted(names)


def _listing(
    source: str | None, command: list[str], name: str, headers: list[str], timeout: float
) -> "Listing":
    from .._lab.audit.listing import from_file, is_url

    pairs = [(found[1], found[2]) for found in map(HEADER.fullmatch, headers) if found]
    if len(pairs) < len(headers) or (headers and not is_url(source or "")):
        raise typer.BadParameter("it takes 'Name: value', for a URL.", param_hint="--header")
    if source is not None and not is_url(source):
        return from_file(Path(source))
    import asyncio

    from .._lab.audit.asking import from_command, from_url
    from .._lab.audit.bounds import Unreached

    try:
        return asyncio.run(
            from_url(source, timeout, headers=pairs) if source else from_command(command, timeout)
        )
    except Unreached as fault:
        raise Error(f"{name} did not list its tools: {fault}.") from None


def _document(name: str, report: "Report", required: list[str]) -> dict[str, Any]:
    found = [*report.findings, *(finding for tool in report.tools for finding in tool.findings)]
    faults = sum(finding.fault for finding in found)
    unmet = {
        anomaly: short
        for anomaly in required
        if (short := [t.name for t in report.tools if t.anomalies[anomaly].verdict != EXCLUDED])
    }
    return {
        "source": name,
        "ok": not (faults or unmet),
        "faults": faults,
        "warnings": len(found) - faults,
        "unmet": unmet,
        "findings": [asdict(finding) for finding in report.findings],
        "tools": [_tool(tool) for tool in report.tools],
    }


def _tool(tool: "Audited") -> dict[str, Any]:
    stated = tool.choice.source in ("file", "server", "shipped")
    contract = tool.choice.contract.model_dump(mode="json", exclude_defaults=True)
    return {
        "name": tool.name,
        "pin": tool.pin,
        "hints": tool.hints.named,
        "annotations": tool.definition.get("annotations"),
        "read_only": tool.read_only,
        "contract_source": tool.choice.source,
        "contract": contract if stated else None,
        "kind": tool.exposure.kind,
        "retries_sent": {name: name in tool.exposure.sent for name in RETRIES},
        "findings": [asdict(finding) for finding in tool.findings],
        "anomalies": {
            name: {
                "verdict": guarantee.verdict,
                "basis": guarantee.basis,
                "causes": [dict(vars(cause)) for cause in guarantee.causes],
                "rests_on": [dict(vars(ground)) for ground in guarantee.rests_on],
            }
            for name, guarantee in tool.anomalies.items()
        },
    }


def hint_cell(state: str) -> terminal.Span:
    return _HINTS.get(state, state)


def _print_table(report: "Report") -> None:
    rows: list[list[terminal.Span]] = [
        [
            shorten(tool.name, 128),
            *map(hint_cell, tool.hints),
            ("misfit", "red") if tool.choice.misfit else tool.choice.source,
            _kind(tool.exposure),
            *(_VERDICTS[guarantee.verdict] for guarantee in tool.anomalies.values()),
        ]
        for tool in report.tools
    ]
    terminal.table(["Tool", *HINT_HEADINGS, "Contract", "Kind", *ANOMALIES], rows)
    say(("Hints: read-only, destructive, idempotent, open-world. - omitted, bad malformed.", "dim"))
    say(("Behind Onceward: yes excluded, hold excluded by holding, no not excluded.", "dim"))


def _kind(exposure: Exposure) -> str:
    return exposure.kind + ("" if exposure.has_window else "/0")


def _print_retries(report: "Report") -> None:
    writes = (tool.exposure for tool in report.tools if tool.exposure.kind != "read")
    kinds = {_kind(exposure): exposure.sent for exposure in writes}
    if kinds:
        say()
        rows: list[list[terminal.Span]] = [
            [retry.when, *(("sent", "red") if name in sent else "-" for sent in kinds.values())]
            for name, retry in RETRIES.items()
        ]
        terminal.table(["A retry, outside workflows", *kinds], rows)
        say(("sent: it reaches the server again. - it does not. /0: replay_window is 0.", "dim"))
    if any(tool.read_only for tool in report.tools):
        say(("Every retry of a read is sent, so one that does write is not guarded.", "dim"))


def _print_gaps(report: "Report") -> None:
    for anomaly, meaning in ANOMALIES.items():
        gaps = Counter(
            (guarantee.verdict, guarantee.causes[0].missing)
            for tool in report.tools
            if (guarantee := tool.anomalies[anomaly]).causes
        )
        if gaps:
            say()
            say((f"{anomaly}  {meaning}", "bold"))
        for (verdict, missing), tools in gaps.items():
            prose(f"{verdict.capitalize()} for {count(tools, 'tool')}. Missing: {missing}.", "    ")


def _print_findings(report: "Report", document: dict[str, Any]) -> None:
    found = [("The list", finding) for finding in report.findings]
    found += [(shorten(t.name), finding) for t in report.tools for finding in t.findings]
    say()
    for subject, finding in sorted(found, key=lambda pair: not pair[1].fault):
        prose(f"{subject}: {finding.message}.", "Fault    " if finding.fault else "Warning  ")
    for anomaly, tools in document["unmet"].items():
        prose(f"{anomaly} is not excluded outright for {', '.join(tools)}.", "Unmet    ")
    totals = (count(document[f"{noun}s"], noun) for noun in ("fault", "warning"))
    say(f"{count(len(report.tools), 'tool')}, {', '.join(totals)}.")
