"""`reconcile`: compares a provider's export with the ledger, and clears holds by it."""

from pathlib import Path
from typing import Annotated

import typer

from .._app import exports
from .._app.exports import Plan
from .._core.reconcile import words
from .._core.reconcile.findings import DISPUTES, KINDS, Finding
from .._core.reconcile.matching import Row
from .._core.safety import holds
from .._files import read_bytes, table
from .._files.export import Columns, Export
from . import ledger, terminal
from .documents import Document
from .options import AsJson, By, DatabaseUrl, OnlyApp, decider

commands = typer.Typer()

MOST_SHOWN = 10


def _several(metavar: str, text: str) -> typer.models.OptionInfo:
    option: typer.models.OptionInfo = typer.Option(metavar=metavar, help=text)
    return option


@commands.command()
def reconcile(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="The export: CSV, xlsx or JSON.")],
    tool: Annotated[str, typer.Option(metavar="NAME", help="The tool, or undo, that it is of.")],
    key: Annotated[
        list[str],
        _several(
            "COLUMN", "It holds the key or the id sent. Repeat it for a key of several parts."
        ),
    ],
    argument: Annotated[
        list[str] | None, _several("NAME", "The column holds this argument instead.")
    ] = None,
    result: Annotated[
        list[str] | None,
        _several(
            "COLUMN", "It holds the result. Or FIELD=COLUMN for each field, or * for the row."
        ),
    ] = None,
    where: Annotated[
        list[str] | None, _several("COLUMN=VALUE", "Only such rows were carried out.")
    ] = None,
    ignore: Annotated[
        list[str] | None,
        _several("COLUMN=VALUE", "Such rows failed for good, and count as absent."),
    ] = None,
    complete_from: Annotated[
        str | None,
        typer.Option(metavar="TIME", help="From then on it lacks nothing, as 2026-03-01T09:00Z."),
    ] = None,
    complete_until: Annotated[
        str | None, typer.Option(metavar="TIME", help="The end of that period.")
    ] = None,
    tenant: Annotated[
        str | None, typer.Option(metavar="NAME", help="Whose export it is, or * for all tenants'.")
    ] = None,
    apply: Annotated[bool, typer.Option("--apply", help="Record it. Otherwise only show.")] = False,
    by: By = None,
    app: OnlyApp = None,
    database_url: DatabaseUrl = None,
    as_json: AsJson = False,
) -> None:
    """Compare a provider's export with the ledger, and clear holds by it.

    A CSV file is in UTF-8, UTF-16 or Windows-1252, with commas, semicolons, tabs or bars. Its
    header is the first of 50 lines that has the key's column, and every cell is text. Of an xlsx
    file, the one sheet with that column is read. JSON is a list of objects, a page around such a
    list, or JSON lines, and a nested field is a column such as metadata.order.

    Give the parts of a key in the order of the tool's key. --argument takes a name such as
    order.number, but no secret one. Results are read as the tool's return type. A row that fails
    --where leaves its effect as it is. --tenant is required if the tool has several tenants, unless
    rows hold ids and no period is given.

    A file is refused if it is cut off, if a spreadsheet has rounded its long numbers, or if another
    column names more than twice as many effects as the key's. If both 70 and 0070 are keys and no
    row has a leading zero, both are unclear.

    An effect that has changed since it was compared is left out. The text shows ten effects of each
    finding, and the rows that no effect explains. Exits with 0 whatever it finds.

    JSON: app, applied, complete (from, until), counts, findings (kind, effect_id, key, tenant,
    rows, result, why), unexplained (place, value), changed and notes.
    """
    columns = Columns(key, result or (), where or (), ignore or ())
    export = Export(read_bytes(file, table.LARGEST), file.name, columns)
    period = complete_from, complete_until, file.stat().st_mtime
    scope = exports.Scope(tool, app, tenant, argument or (), *period)
    name = decider(by) if apply else None
    with ledger.operator(database_url) as host:
        session = exports.Exports(host)
        plan = session.plan(export, scope).wait()
        changed = [] if name is None else session.apply(plan, name).wait()
    if as_json:
        return terminal.emit(_document(plan, changed, name))
    _show(plan, len(export.rows), export.ignored)
    _conclude(plan, changed, name)


def _document(plan: Plan, changed: list[Finding], by: str | None) -> Document:
    period = plan.period and [holds.moment(time) for time in plan.period]
    return {
        "app": plan.subject.app,
        "applied": by is not None,
        "complete": period and {"from": period[0], "until": period[1]},
        "counts": {kind: len(plan.report.of(kind)) for kind in KINDS},
        "findings": [
            exports.described(found) for found in plan.report.findings if found.kind != "agrees"
        ],
        "unexplained": [{"place": r.place, "value": r.value} for r in plan.report.unexplained],
        "changed": [found.effect.id for found in changed],
        "notes": plan.notes,
    }


def _show(plan: Plan, rows: int, ignored: int) -> None:
    skipped = f", and {ignored:,} ignored" if ignored else ""
    terminal.say(f"{plan.source} has {terminal.count(rows, 'row')}{skipped}.")
    if plan.period:
        start, end = (terminal.when(holds.moment(time)) for time in plan.period)
        terminal.say(f"It is taken to be complete from {start} until {end}.")
    for kind in KINDS:
        if found := plan.report.of(kind):
            lines = (
                []
                if kind == "agrees"
                else [_line(exports.described(f)) for f in found[:MOST_SHOWN]]
            )
            _section(words.HEADINGS[kind], len(found), lines)
    if strays := plan.report.unexplained:
        _section(words.UNEXPLAINED, len(strays), [_stray(row) for row in strays[:MOST_SHOWN]])
    for note in plan.notes:
        terminal.say()
        terminal.prose(note)


def _section(heading: tuple[str, str], count: int, lines: list[str]) -> None:
    terminal.say()
    terminal.say((f"{heading[0]}: {count:,}", "bold"))
    terminal.prose(heading[1], "  ")
    for line in lines:
        terminal.say("  ", line)
    if 0 < len(lines) < count:
        terminal.say(f"  and {count - len(lines):,} more, which --json lists")


def _line(found: Document) -> str:
    result = "" if found["result"] is None else f"result {terminal.to_json(found['result'])[:80]}"
    about = [found["why"]] if found["why"] else [*found["rows"], result]
    return "  ".join(filter(None, (found["effect_id"], found["key"], found["tenant"], *about)))


def _stray(row: Row) -> str:
    return f"{row.place}  {row.value or '(empty)'}"


def _conclude(plan: Plan, changed: list[Finding], by: str | None) -> None:
    news = sum(found.is_news for found in plan.report.findings)
    terminal.say()
    if not news:
        terminal.say("There is nothing to record.")
    elif by is None:
        terminal.say(
            f"Nothing was recorded. With --apply, {terminal.count(news, 'effect')} change."
        )
    else:
        recorded = terminal.count(news - len(changed), "effect")
        terminal.prose(f"Recorded for {by}: {recorded}. The workers of {plan.subject.app} go on.")
    if changed:
        left = terminal.count(len(changed), "effect")
        terminal.prose(f"Left out, having changed meanwhile: {left}. Run this again for those.")
    if by is not None and plan.report.of(*DISPUTES):
        terminal.prose("`onceward holds` lists the disputes, which wait for a person.")
