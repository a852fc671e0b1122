"""Judges a trial by the provider's own records and each workflow's final outcome."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from bench.engines.contenders import ONCEWARD, Contender
from bench.engines.scenario import ACTIONS, KINDS, kind_of, tool
from bench.engines.trial import Trial
from onceward._lab.chaos.plan import Call
from onceward._lab.chaos.provider import operation
from onceward._lab.checker import check

# A3 is about what a runtime had seen when it undid something, which the engines do not record.
ANOMALIES = ("A1", "A2", "A4")


@dataclass(frozen=True)
class Row:
    """One kind of provider. The anomalies count workflows; `faults` and `killed` count sends."""

    workflows: int
    committed: int
    aborted: int
    held: int
    anomalies: dict[str, int]
    faults: dict[str, int]
    killed: int


def judge(trial: Trial) -> dict[str, Row]:
    sends = [call for call in trial.records.calls if call.verb == "send"]
    order_of = {call.id: call.order for call in sends}
    affected: dict[str, set[str]] = {anomaly: set() for anomaly in ANOMALIES}
    world = trial.records.events
    report = check([*world, *_undos(world), *_decisions(trial.outcomes)])
    if open_ := [anomaly for anomaly in ANOMALIES if report.verdicts[anomaly] == "cannot tell"]:
        raise RuntimeError(f"the checker cannot tell {', '.join(open_)} from this history")
    for finding in report.findings:
        if finding.anomaly in affected:
            orders = (order_of[effect] for effect in finding.effects)
            affected[finding.anomaly].update(finding.workflows, orders)

    def row(kind: str) -> Row:
        ended = Counter(how for order, how in trial.outcomes.items() if kind_of(order) == kind)
        calls = [call for call in sends if kind_of(call.order) == kind]
        return Row(
            workflows=ended.total(),
            committed=ended["committed"],
            aborted=ended["aborted"],
            held=ended["held"],
            anomalies={
                anomaly: sum(kind_of(order) == kind for order in orders)
                for anomaly, orders in affected.items()
            },
            faults=dict(Counter(call.fault for call in calls if call.fault)),
            killed=sum(_cut_short(call, trial.kills) for call in calls),
        )

    return {kind: row(kind) for kind in KINDS}


def misses(contender: Contender, rows: dict[str, Row]) -> Iterator[str]:
    if not any(row.faults for row in rows.values()):
        yield f"{contender.name}: no fault hit a send"
    if not any(row.killed for row in rows.values()):
        yield f"{contender.name}: no kill hit a send in flight"
    if contender is ONCEWARD:
        for kind, row in rows.items():
            for anomaly, count in row.anomalies.items():
                if count:
                    yield f"{contender.name}: {anomaly} in {count} workflows, {kind} provider"


def _undos(world: list[dict[str, Any]]) -> Iterator[dict[str, object]]:
    """Marks the undos, which would otherwise look like effects that no workflow asked for."""
    happened = {event["instance"]: event for event in world if event["event"] == "externalize"}
    for event in happened.values():
        if receipt := event["operation"].partition("#")[2]:
            undone = happened[int(receipt)]["effect"]
            yield {
                "event": "compensate",
                "at": event["at"],
                "effect": undone,
                "by": event["effect"],
            }


def _decisions(outcomes: dict[str, str]) -> Iterator[dict[str, object]]:
    for order, outcome in outcomes.items():
        # The checker wants a time on every line, but these anomalies do not depend on it.
        about = {"at": 0.0, "workflow": order}
        for action in ACTIONS:
            name = tool(kind_of(order), action)
            event = "required" if outcome == "committed" else "ask"
            yield {"event": event, **about, "tool": name, "operation": operation(name, order)}
        if outcome != "held":
            yield {"event": "commit" if outcome == "committed" else "abort", **about}


def _cut_short(call: Call, kills: dict[int, float]) -> bool:
    """Whether the provider had the request, and had not answered it, when its sender died."""
    killed = kills.get(call.pid)
    return killed is not None and call.arrived <= killed <= (call.ended or killed)
