"""Reconciles by an export that a person brings: first what it would do, and then that."""

import asyncio
from collections import Counter
from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple

from .._bus.session import BusCommands
from .._core.errors import Invalid
from .._core.reconcile.findings import SETTLING, Comparison, Finding, Period, Report
from .._core.records.identity import shorten
from .._core.records.types import Json
from .._core.safety import secrets
from .._core.safety.authorship import require_name
from .._files.export import Export, Spelling
from .._runtime.admin import reconcile
from .._runtime.admin.reconcile import Reading, Subject
from .._runtime.session.commands import command
from .._runtime.worker import Worker
from .values import schemas

__all__ = ["Exports", "Plan", "Scope", "Subject", "described"]

ALL_TENANTS = "*"


class Scope(NamedTuple):
    """What the export is of."""

    tool: str
    app: str | None = None
    tenant: str | None = None
    arguments: Sequence[str] = ()  # that its key columns hold, if not the key or the id
    complete_from: str | None = None
    complete_until: str | None = None
    saved: float | None = None  # when the file was last written, if that is known
    received: float | None = None  # when it was uploaded, by the ledger's clock


class Plan(NamedTuple):
    subject: Subject
    source: str
    period: Period | None
    report: Report
    reading: Reading
    notes: list[str]  # what the operator should know before applying it


class Exports(BusCommands):
    @command
    async def plan(self, worker: Worker, export: Export, scope: Scope) -> Plan:
        """Changes nothing. Raises `Invalid` where the export cannot be what it is said to be.

        What goes through every row runs on a thread, since this loop also renews the lease.
        """
        if scope.arguments and len(scope.arguments) != len(export.columns.key):
            raise Invalid(
                f"Give one {export.spell('argument', 'NAME')} for each of the key's columns."
            )
        ledger = self._ledger
        await worker.lease.held()
        period = _period(scope, scope.received or worker.lease.now().latest)
        if period and export.has_more:
            raise Invalid(f"{export.name} says that it has more pages, so it is not complete.")
        subject = _subject(await self._subjects(worker, scope.app), scope, export.spell)
        comparison = await asyncio.to_thread(Comparison, export.rows, period, scope.arguments)
        reading = Reading(worker, subject)
        names: set[str] = set()
        tenants: Counter[str | None] = Counter()
        pruned = 0
        async for effect in reading.effects(await ledger.tools.streams(subject.app, subject.tool)):
            tenants[effect.tenant] += 1
            if scope.tenant in (None, ALL_TENANTS, effect.tenant or ""):
                names.add(comparison.add(effect))
                pruned += bool(effect.pruned)
        names.discard("")
        by_id = not period and await asyncio.to_thread(
            all, (r.sent for r in export.rows if r.value)
        )
        _require_tenant(scope, tenants, by_id, export.spell)
        if scope.arguments and not names:
            raise Invalid(
                f"No effect of {scope.tool} has the argument {', '.join(scope.arguments)}."
            )
        await asyncio.to_thread(export.require_best_column, names)
        report = await asyncio.to_thread(comparison.report)
        if report.incomplete:
            raise Invalid(
                f"{export.name} cannot be complete for that period: {report.incomplete}. Check the "
                "file, the column and the period, or leave the period out. Nothing was recorded."
            )
        types = await schemas.of_tool(ledger.tool_types.read, subject.app, subject.tool)
        schema = (types.undo or schemas.ToolTypes()).result if subject.undos else types.result
        typed = await asyncio.to_thread(list, (_typed(found, schema) for found in report.findings))
        report, notes = report._replace(findings=typed), []
        bare = sum(not found.rows[0].result for found in report.of("happened"))
        if bare and schema and not schemas.is_nothing(schema):
            column = export.spell("result", "COLUMN")
            notes.append(
                f"{scope.tool} returns {schemas.in_words(schema)}, and {bare:,} of these rows give "
                f"no result. Work that uses one waits until {column} gives it."
            )
        if export.ignored and report.of("not_happened"):
            notes.append(
                "Ignored rows count as absent, so what failed is sent again like the rest."
            )
        if reading.untrusted:
            notes.append(f"Left out for a bad seal: {shorten(', '.join(reading.untrusted))}.")
        if pruned and scope.arguments:
            notes.append(
                f"Pruned effects keep only their short arguments, and there are {pruned:,}."
            )
        return Plan(subject, export.name, period, report, reading, notes)

    @command
    async def apply(self, worker: Worker, plan: Plan, by: str) -> list[Finding]:
        """Records each finding apart. Gives those whose effect has changed since the plan."""
        require_name(by)

        async def record(finding: Finding) -> None:
            if finding.kind not in SETTLING:
                return await reconcile.dispute(worker, finding, plan.source, by)
            id, result = finding.effect.id, [r for row in finding.rows for r in row.result]
            happened, seen = finding.kind != "not_happened", plan.reading.seen[id]
            await worker.decisions.resolve(
                plan.subject.app, id, happened, result, by, seen, plan.source
            )

        return await reconcile.record_each(plan.report.findings, record)

    async def _subjects(self, worker: Worker, of: str | None) -> list[tuple[str, Subject]]:
        """The tools and undos of that app, or of all, each by its name."""
        tools = [found for found in await self._ledger.tools.tools() if of in (None, found[0])]
        newest = {Subject(app, tool): worker.store.named(stream) for app, tool, stream in tools}
        await worker.store.read(newest.values())
        named = [(subject.tool, subject) for subject in newest]
        for subject, stream in newest.items():
            if (effect := stream.state.latest) and effect.contract.undo:
                named.append((effect.contract.undo.tool, subject._replace(undos=True)))
        return named

    subjects = command(_subjects)

    @command
    async def now(self, worker: Worker) -> float:
        """The ledger's time at the earliest, for `Scope.received`."""
        return worker.lease.now().earliest


def _typed(found: Finding, schema: schemas.Schema) -> Finding:
    """With its row's result as the tool's type has it, or else raises `Invalid`."""
    if not (schema and found.kind in SETTLING and found.rows and (row := found.rows[0]).result):
        return found
    what = f"The result on {row.place}"
    result = () if schemas.is_nothing(schema) else (schemas.from_cells(what, schema, *row.result),)
    return found._replace(rows=[row._replace(result=result)])


def described(found: Finding) -> dict[str, Json]:
    """What a person may see of it."""
    effect, hidden = found.effect, secrets.of(found.effect)
    return {
        "kind": found.kind,
        "effect_id": effect.id,
        "key": effect.key,
        "tenant": effect.tenant,
        "rows": [row.place for row in found.rows],
        "result": next((hidden.value(r) for row in found.rows for r in row.result), None),
        "why": hidden.text(found.why),
    }


def _period(scope: Scope, now: float) -> Period | None:
    """It ends no later than the file was saved, so an old file says nothing of newer attempts."""
    if scope.complete_from is None and scope.complete_until is None:
        return None
    if scope.complete_from is None or scope.complete_until is None:
        raise Invalid("A period needs both its start and its end.")
    start, end = _instant(scope.complete_from), _instant(scope.complete_until)
    if scope.saved is None and end > now:
        raise Invalid(f"The period ends at {scope.complete_until}, after the export was made.")
    if (end := min(end, scope.saved or now, now)) <= start:
        raise Invalid("The period must start before it ends, and before the file was saved.")
    return Period(start, end)


def _instant(text: str) -> float:
    try:
        if (instant := datetime.fromisoformat(text.strip())).tzinfo:
            return instant.timestamp()
    except ValueError:
        pass
    raise Invalid(
        f"{shorten(text)!r} is no time with a zone, such as 2026-03-01T09:00Z or "
        "2026-03-01T10:00+01:00."
    )


def _subject(named: list[tuple[str, Subject]], scope: Scope, spell: Spelling) -> Subject:
    found = [subject for name, subject in named if name == scope.tool]
    found = [subject for subject in found if not subject.undos] or found
    if not found:
        known = shorten(", ".join(sorted({name for name, _ in named})), 600) or "none"
        raise Invalid(f"No effect is of a tool named {scope.tool!r}. There are: {known}.")
    if len(apps := sorted({subject.app for subject in found})) > 1:
        how = spell("app", "NAME")
        raise Invalid(f"The apps {', '.join(apps)} all have {scope.tool}. Choose one with {how}.")
    if len(found) > 1:
        raise Invalid(f"{scope.tool} undoes several tools. Give each one's undo a name of its own.")
    return found[0]


def _require_tenant(
    scope: Scope, tenants: Counter[str | None], by_id: bool, spell: Spelling
) -> None:
    """One tenant's export would otherwise confirm, or rule out, the effects of another."""
    if scope.tenant is None and len(tenants) > 1 and not by_id:
        raise Invalid(
            f"{scope.tool} has effects of {len(tenants):,} tenants. Say whose export this is with "
            f"{spell('tenant', 'NAME')}, or with {spell('tenant', ALL_TENANTS)} that it has those "
            "of all."
        )
    if scope.tenant not in (None, ALL_TENANTS) and (scope.tenant or None) not in tenants:
        raise Invalid(f"{scope.tool} has no effect of the tenant {scope.tenant!r}.")
