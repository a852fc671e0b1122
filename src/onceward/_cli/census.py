"""`census`: how the tools of many MCP servers use their hints."""

import os
from ipaddress import ip_network
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from .._core.errors import Invalid
from . import terminal
from .audit import HINT_HEADINGS, Timeout, hint_cell
from .options import AsJson
from .servers import prepare
from .terminal import count, prose, say

if TYPE_CHECKING:
    from .._lab.audit.addresses import Network
    from .._lab.audit.figures import Server

commands = typer.Typer()


@commands.command()
def census(
    context: typer.Context,
    files: Annotated[
        list[Path] | None,
        typer.Argument(metavar="[FILE]...", help="A saved tools/list for each server."),
    ] = None,
    registry: Annotated[
        str | None,
        typer.Option(
            metavar="URL | FILE", help="Ask the remote servers of this registry, or its snapshot."
        ),
    ] = None,
    state: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Keep progress here, and go on from it.")
    ] = None,
    limit: Annotated[
        int | None, typer.Option(metavar="N", min=0, help="Ask at most this many in this run.")
    ] = None,
    retry: Annotated[
        bool, typer.Option("--retry", help="Ask again those that were not reached.")
    ] = False,
    concurrency: Annotated[
        int, typer.Option(metavar="N", min=1, max=64, help="Servers to ask at once.")
    ] = 16,
    timeout: Timeout = 30,
    allow: Annotated[
        list[str] | None,
        typer.Option(metavar="NETWORK", help="Also ask servers in this private network."),
    ] = None,
    csv: Annotated[Path | None, typer.Option(metavar="FILE", help="Write a row per tool.")] = None,
    chart: Annotated[Path | None, typer.Option(metavar="FILE", help="Write an SVG chart.")] = None,
    as_json: AsJson = False,
) -> None:
    """Count how MCP tools use their four hints, in saved lists or across a registry.

    Never calls a tool, and needs no database. Exits with 1 if servers were asked and none was
    reached.

    A registry's URL is paged through at /v0.1/servers, for up to 5,000 pages of 16 MiB and 500,000
    entries. A snapshot is a list of entries, bare or under "servers", of up to 256 MiB. --limit 0
    only reads the registry. For a new snapshot, name a new --state. Each server has the limits of
    `onceward audit`.

    The CSV has a row for each tool, and for each server with no tools or no answer. Text that a
    spreadsheet would take for a formula gets a ' before it. --csv and --chart replace existing
    files.

    \b
    JSON, where a share is from 0 to 1, or null with nothing to divide by:
      servers          the sum of reached, failed, timed_out, refused (a private
                       address) and pending (not yet asked)
      empty            servers that were reached, and have no tools
      tools, any_hint, all_hints, no_hints, malformed
                       counts of tools
      median_tools     over servers that have any
      signatures       how many distinct ones occur
      top_signatures   the ten commonest: hints, tools and share
      top_three_share  what the first three cover
      destructive_hint shares of all tools: present; applicable (present, and
                       readOnlyHint is not true); true (applicable, and true)
      median_dominant_share
                       the share of a server's tools with its commonest
                       signature, at the median of servers with any hint
      differentiating_share
                       of servers with any hint and several tools, those with
                       several signatures
      kinds            tools by the kind that hints and names alone give them
      registry         entries, unreadable and no_remote; null for files
    """
    prepare("census")
    from .._lab.audit import exports
    from .._lab.audit.figures import summary

    if bool(files) == bool(registry):
        context.fail("Give either files or --registry.")
    if files and (state or retry or allow or limit is not None):
        context.fail("--state, --limit, --retry and --allow go with --registry.")
    if retry and not state:
        context.fail("--retry needs the --state of an earlier run.")
    _check_outputs([path for path in (state, csv, chart) if path], files or [Path(registry or "")])
    counts = None
    if registry:
        import asyncio

        from .._lab.audit.registry import Plan, survey
        from .._lab.audit.state import opened

        plan = Plan(registry, _networks(allow or []), timeout, concurrency, limit)
        with opened(state, plan.identity) as kept, terminal.progress() as progress:
            if retry:
                kept.retry()
            asyncio.run(survey(plan, kept, progress))
            servers, counts = kept.servers(), kept.counts()
    else:
        servers = _saved(files or [])
    found: dict[str, Any] = summary(servers) | {"registry": counts}
    if csv:
        _write(csv, exports.spreadsheet(servers, terminal.inert))
    if chart:
        _write(chart, exports.chart(found))
    (terminal.emit if as_json else _print)(found)
    if found["refused"]:
        terminal.note("To ask servers at private addresses, name their network with --allow.")
    if not found["reached"] and found["servers"] > found["pending"]:
        raise typer.Exit(1)


def _networks(texts: list[str]) -> list["Network"]:
    try:
        return [ip_network(text) for text in texts]
    except ValueError as error:
        raise typer.BadParameter(f"{error}.", param_hint="--allow") from None


def _check_outputs(outputs: list[Path], inputs: list[Path]) -> None:
    """Before a run that may take an hour."""
    taken = set(map(os.path.realpath, inputs))
    for path in outputs:
        if (real := os.path.realpath(path)) in taken:
            raise Invalid(f"{path} is named twice, and would be overwritten.")
        if os.path.isdir(real) or not os.path.isdir(os.path.dirname(real)):
            raise Invalid(f"{path} cannot be written: it is a folder, or its folder is missing.")
        taken.add(real)


def _saved(files: list[Path]) -> list["Server"]:
    from .._lab.audit.figures import Server
    from .._lab.audit.listing import from_file

    servers = []
    for path in {os.path.realpath(path): path for path in files}.values():
        listing = from_file(path)
        if listing.partial:
            terminal.note(f"{path} has a nextCursor, so some of its tools may be missing.")
        servers.append(Server.reached(str(path), listing))
    return servers


def _write(path: Path, data: bytes) -> None:
    try:
        path.write_bytes(data)
    except OSError as error:
        raise Invalid(f"{path} cannot be written: {error.strerror}.") from None


def _print(found: dict[str, Any]) -> None:
    from .._lab.audit.exports import shares
    from .._lab.audit.figures import OUTCOMES

    if registry := found["registry"]:
        prose(
            f"Registry entries: {registry['entries']:,}, of which {registry['unreadable']:,} "
            f"unreadable. Servers with no remote address: {registry['no_remote']:,}."
        )
    outcomes = (f"{found[name]:,} {name.replace('_', ' ')}" for name in OUTCOMES if found[name])
    prose(f"{count(found['servers'], 'server')}: {', '.join(outcomes) or 'none to ask'}.")
    if not found["tools"]:
        say("No tools.")
        return
    prose(
        f"{count(found['tools'], 'tool')}, {found['median_tools']:g} per server at the median. "
        f"{found['malformed']:,} with a malformed hint."
    )
    say()
    terminal.table(
        ("Tools with", "Count", "Share"),
        [
            (label, f"{round(share * found['tools']):,}", f"{share:.1%}")
            for label, share in shares(found).items()
        ],
    )
    say()
    terminal.table(
        (*HINT_HEADINGS, "Count", "Share"),
        [
            (*map(hint_cell, top["hints"].values()), f"{top['tools']:,}", f"{top['share']:.1%}")
            for top in found["top_signatures"]
        ],
    )
    say()
    prose(
        f"Signatures: {found['signatures']} of 81. "
        f"The top three cover {found['top_three_share']:.1%} of the tools."
    )
    if (share := found["median_dominant_share"]) is not None:
        prose(f"Median share of the dominant signature, in servers with any hint: {share:.1%}.")
    if (share := found["differentiating_share"]) is not None:
        prose(f"Of those with several tools, {share:.1%} use more than one signature.")
    kinds = ", ".join(f"{number:,} {kind}" for kind, number in found["kinds"].items())
    prose(f"By hints and names alone, the gateway takes them for: {kinds}.")
