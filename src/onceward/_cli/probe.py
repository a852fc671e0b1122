"""`probe`: tests contracts against a sandbox, with real effects."""

import os
import re
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from .._core.errors import Error, Invalid
from . import terminal
from .options import AsJson
from .servers import COMMAND, HEADER, WithCommand, prepare
from .terminal import count, prose, say

if TYPE_CHECKING:
    from .._contracts.format import ContractFile
    from .._lab.probe.plan import Plan
    from .._lab.probe.run import Report
    from .._lab.probe.sandbox import Sandbox

commands = typer.Typer()

_VARIABLE = re.compile(r"\$\{(\w+)\}")
_STYLES = {"established": "green", "refuted": "red", "not tested": "yellow"}
_SHORTEST_SECRET = 8  # hiding less would garble the evidence


@commands.command(cls=WithCommand)
def probe(
    context: typer.Context,
    plan: Annotated[
        Path,
        typer.Argument(
            metavar="PLAN [-- COMMAND...]", help="Sample calls, and how to observe their effects."
        ),
    ],
    mcp: Annotated[
        str | None, typer.Option(metavar="URL", help="The sandbox is this MCP server.")
    ] = None,
    http: Annotated[
        str | None, typer.Option(metavar="URL", help="The sandbox is this plain HTTP service.")
    ] = None,
    contracts: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="A contract file, or the name of a shipped one."),
    ] = None,
    mark: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Record the verdicts in this contract file.")
    ] = None,
    header: Annotated[
        list[str] | None,
        typer.Option(metavar="'NAME: VALUE'", help="Sent to the URL. ${NAME} reads a variable."),
    ] = None,
    max_calls: Annotated[
        int, typer.Option(min=1, metavar="N", help="Stop after this many calls.")
    ] = 5000,
    as_json: AsJson = False,
) -> None:
    """Test contracts against a sandbox. This causes real effects there, and leaves them.

    Name the sandbox with --mcp URL, --http URL or -- COMMAND. Needs no database. Exits with 1 if
    a property is refuted, or the run was cut short.

    --contracts goes before what the sandbox publishes. A COMMAND gets your environment, without the
    ONCEWARD_ variables.

    --mark replaces its file atomically, and keeps all else in it. A new file starts as a copy of
    --contracts, and a published contract is copied in when it gets a verdict. A file that has
    another contract for a probed tool is refused before any call. A refuted property is tested
    again each time. undo is refuted if any of its own properties is, and expires_in stands for
    confirm and cancel.

    JSON: ok, calls and findings (tool, property, verdict, evidence, cannot_show).
    """
    prepare("probe")
    import asyncio

    from .._contracts.files import load, read_json, validated
    from .._lab.probe.plan import Plan

    command: list[str] = context.meta[COMMAND]
    if sum((mcp is not None, http is not None, bool(command))) != 1:
        context.fail("Name one sandbox: --mcp URL, --http URL or -- COMMAND.")
    if header and command:
        context.fail("--header is for a URL.")
    headers, secrets = _headers(header or [])
    planned = validated(Plan, read_json(plan), str(plan))
    written = None if contracts is None else load(contracts)
    sandbox = _sandbox(planned, command, mcp, http, headers)
    try:
        with terminal.progress() as announce:
            report, unmarked = asyncio.run(
                _carry_out(planned, sandbox, written, mark, max_calls, announce)
            )
    except Invalid as error:
        raise Invalid(_hidden(str(error), secrets)) from None
    report = report._replace(
        findings=[f._replace(evidence=_hidden(f.evidence, secrets)) for f in report.findings]
    )
    (_emit if as_json else _print)(report)
    if unmarked:
        raise unmarked
    if report.stopped:
        raise Error(f"The run was cut short, as {_hidden(report.stopped, secrets)}.")
    if not report.ok:
        raise typer.Exit(1)


def _headers(given: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    """And the values that came from the environment. No message repeats a header."""
    secrets = []

    def variable(found: re.Match[str]) -> str:
        if not (value := os.environ.get(found[1], "").strip()):
            raise Invalid(f"--header reads the variable {found[1]}, which is not set.")
        secrets.append(value)
        return value

    headers = {}
    for text in given:
        if not (found := HEADER.fullmatch(_VARIABLE.sub(variable, text))):
            raise typer.BadParameter("it takes 'Name: value', in ASCII.", param_hint="--header")
        if found[1].lower() in ("idempotency-key", "host", "content-length"):
            raise typer.BadParameter(f"the probe sets {found[1]} itself.", param_hint="--header")
        headers[found[1]] = found[2]
    return headers, [secret for secret in secrets if len(secret) >= _SHORTEST_SECRET]


def _hidden(text: str, secrets: Sequence[str]) -> str:
    """A service may repeat a credential in its error."""
    for secret in secrets:
        text = text.replace(secret, "***")
    return text


def _sandbox(
    plan: "Plan", command: list[str], mcp: str | None, http: str | None, headers: dict[str, str]
) -> AbstractAsyncContextManager["Sandbox"]:
    from .._lab.probe.sandbox import checked_url

    if http is not None:
        from .._lab.probe import over_http

        return over_http.connect(checked_url(http), headers, plan)
    if plan.operations or plan.tools:
        raise Invalid("A plan's operations and tools are for --http. For MCP, use --contracts.")
    from .._lab.probe import over_mcp

    return over_mcp.start(command) if mcp is None else over_mcp.connect(checked_url(mcp), headers)


async def _carry_out(
    plan: "Plan",
    opening: AbstractAsyncContextManager["Sandbox"],
    written: "ContractFile | None",
    mark: Path | None,
    most: int,
    announce: Callable[[str], None],
) -> tuple["Report", Invalid | None]:
    """And why the verdicts were not recorded, which must not cost the report."""
    from .._lab.probe import run
    from .._lab.probe.marks import Marks

    async with opening as sandbox:
        contracts = run.declared(sandbox, written.tools if written else {})
        run.require_fit(plan, sandbox, contracts)
        probed = {name: contracts[name].contract for name in plan.probes}
        marks = mark and Marks(mark, written, probed, sandbox.listed)
        report = await run.run(plan, sandbox, contracts, most, announce)
    try:
        if marks:
            marks.write(report.findings)
    except Invalid as error:
        return report, error
    return report, None


def _emit(report: "Report") -> None:
    findings = [f._asdict() | {"cannot_show": f.cannot_show()} for f in report.findings]
    terminal.emit({"ok": report.ok, "calls": report.calls, "findings": findings})


def _print(report: "Report") -> None:
    terminal.table(
        ("Tool", "Property", "Verdict", "Evidence"),
        [
            (f.tool, f.property, (f.verdict, _STYLES[f.verdict]), f.evidence)
            for f in report.findings
        ],
    )
    limits = {
        f.property.rpartition(".")[2]: limit
        for f in report.findings
        if f.verdict == "established" and (limit := f.cannot_show())
    }
    if limits:
        say()
        say(("A probe cannot show", "bold"))
    for name, limit in limits.items():
        prose(limit, f"  {name:<13}")
    verdicts = Counter[str](f.verdict for f in report.findings)
    say()
    say(", ".join(f"{verdicts[v]} {v}" for v in _STYLES), f", in {count(report.calls, 'call')}.")
