"""Judges one cycle from what was gathered. Its numbers add up across cycles.

The proxy notes each record that the database acknowledges to a worker. After recovery each must be
in the ledger under the same seal, every id that the provider saw must have its attempt there, and
every seal must verify.
"""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from ..._core.history import workflow_name
from ..._core.records.identity import effect_id_in, effect_stream
from ..._runtime.session import Status
from ..checker import Finding, check
from . import terms
from .appends import Written
from .blows import Dealt
from .outcomes import FAILURES, Truth, flagged
from .plan import OVERDUE

Event = dict[str, Any]


@dataclass
class Evidence:
    """`log` has the ledger's rows after recovery, and `events` its side of the history."""

    statuses: dict[str, Status]
    events: list[Event]
    log: list[Event] = field(default_factory=list)
    bad_seals: list[str] = field(default_factory=list)

    def story(self, workflow_id: str) -> str:
        if (status := self.statuses.get(workflow_id)) is None:
            return "never begun"
        return " ".join([status.state, status.cause or "", *(h.reason for h in status.holds)])


@dataclass
class Result:
    """A name in `counts` is a path in the report. A cycle with `problems` has failed."""

    seed: int
    counts: Counter[str] = field(default_factory=Counter)
    problems: list[str] = field(default_factory=list)
    kept: str | None = None

    def add(self, *path: str, by: int = 1) -> None:
        self.counts["/".join(path)] += by

    def fail(self, problem: str, *path: str) -> None:
        self.add(*path)
        self.problems.append(problem)


def history(
    truth: Truth, evidence: Evidence, clock_offset: float, app: str = terms.APP
) -> list[Event]:
    """Both sides, and what the harness knows that each workflow needs."""
    world: list[Event] = truth.records.events
    lines = [e | {"at": e["at"] + clock_offset} if "at" in e else e for e in world]
    for order in truth.script.orders:
        about = {
            "event": "required",
            "at": 0,
            "workflow": workflow_name(app, order.workflow_id),
        }
        lines += [about | {"operation": order.operation(step)} for step in order.steps]
    return lines + evidence.events


def anomalies(result: Result, truth: Truth, events: list[Event]) -> None:
    report = check(events)
    for finding in report.findings:
        if not _is_breach(truth, finding):
            result.fail(f"{finding.anomaly}: {finding.message}", "anomalies", finding.anomaly)
    for anomaly, unsure in report.cannot_tell.items():
        if unsure:
            result.problems.append(f"The history leaves {unsure} cases of {anomaly} open.")
    result.add("effects", by=len({e["instance"] for e in events if e["event"] == "externalize"}))


def _is_breach(truth: Truth, finding: Finding) -> bool:
    """One request broke the contract, which explains one copy too many and nothing else."""
    for name in truth.breaches:
        copies = truth.copies(name)
        if len(copies) == 2 and {*finding.effects} == {copy["effect"] for copy in copies}:
            # To the checker, a batch is not whole while half of a second copy stands beside it.
            with_half = copies[0]["partial"] != copies[1]["partial"]
            return finding.anomaly == "A1" or (finding.anomaly == "A2" and with_half)
    return False


def workflows(result: Result, truth: Truth, evidence: Evidence) -> None:
    for order in truth.script.orders:
        status = evidence.statuses.get(order.workflow_id)
        outcome = truth.outcome(order, status)
        if outcome in FAILURES:
            problem = f"{order.workflow_id} is {outcome}: {evidence.story(order.workflow_id)}"
            result.fail(problem, "providers", order.kind, outcome)
        else:
            result.add("providers", order.kind, outcome)
        for name in truth.breaches_of(order):
            row = "broken_contracts", truth.breaches[name].how
            seen, listable = truth.seen_duplicate(name), truth.listable_duplicate(name)
            result.add(*row, "injected")
            result.add(*row, "duplicates", by=len(truth.copies(name)) > 1)
            result.add(*row, "seen", by=seen)
            result.add(*row, "listable", by=listable)
            result.add(*row, "flagged", by=(seen or listable) and flagged(name, order, status))
        for name in truth.unflagged(order, status):
            how = "A worker saw" if truth.seen_duplicate(name) else "The provider lists"
            result.problems.append(f"{how} the duplicate of {name}, and none is held.")


def losses(result: Result, truth: Truth, evidence: Evidence, acknowledged: set[Written]) -> None:
    result.add("acknowledged", by=len(acknowledged))
    kept = {(row["destination"], row["log_id"], row["payload_digest"]) for row in evidence.log}
    missing = sorted(record for record in acknowledged if record[:3] not in kept)
    for stream, log_id, _, kind in missing:
        result.fail(f"Record {log_id} of {stream} ({kind}) was acknowledged, and is gone.", "lost")
    # What the wire has already shown to be gone is not counted twice.
    counted = {record.stream for record in missing}
    known = {event["effect"] for event in evidence.events if event["event"] == "attempt"}
    for id in {effect_id_in(call.id) or call.id for call in truth.records.calls} - known:
        if effect_stream(id) not in counted:
            result.fail(f"The provider was sent {id}, and the ledger has no such attempt.", "lost")
    for fault in evidence.bad_seals:
        result.fail(fault, "bad_seals")


def faults(result: Result, truth: Truth, dealt: list[Dealt]) -> None:
    calls = truth.records.calls
    for blow in dealt:
        result.add("faults", blow.blow, "injected")
        result.add("faults", blow.blow, "in_flight", by=blow.hit(calls))
    for call in calls:
        result.add("dropped", by=call.dropped)
        if call.fault and call.fault != OVERDUE:
            # An outage also hits lookups and voids, and a dropped send never meets its fault.
            hit = call.verb == "send" and not call.dropped
            result.add("faults", call.fault, "injected")
            result.add("faults", call.fault, "in_flight", by=hit)
