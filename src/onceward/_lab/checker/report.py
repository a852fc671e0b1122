"""Findings and verdicts."""

from collections.abc import Iterable
from typing import NamedTuple

from .history import History
from .model import NEVER, Effect, Event, Workflow

ANOMALIES = {
    "A1": "an operation takes effect twice",
    "A2": "a commit lacks a required effect",
    "A3": "an undo is issued while the outcome is unknown",
    "A4": "an abort leaves an effect standing",
    "A5": "an effect goes out before the decision",
    "A6": "a commit depends on an effect that did not survive",
    "A7": "conflicting effects go out unordered",
    "A8": "an outsider's reaction outlives the undone effect",
}


class Finding(NamedTuple):
    anomaly: str
    message: str
    effects: list[str]
    workflows: list[str]
    events: list[Event]  # the few that show it, in order of time
    places: list[int]  # where each of them was among the given events, from 0


class Report(NamedTuple):
    verdicts: dict[str, str]  # none, found, cannot tell or not judged
    counts: dict[str, int]
    cannot_tell: dict[str, int]  # the cases that the history leaves open
    findings: list[Finding]
    residue: list[str]
    effects: int
    workflows: int


class Tally:
    def __init__(self, history: History) -> None:
        self._history = history
        self._findings: list[Finding] = []
        self._counts = dict.fromkeys(ANOMALIES, 0)
        self.cannot_tell = self._counts.copy()
        self.not_judged: list[str] = []
        self.residue: list[str] = []

    def found(
        self,
        anomaly: str,
        message: str,
        effects: Iterable[Effect],
        ranks: Iterable[int],
        workflows: Iterable[Workflow] | None = None,
    ) -> None:
        effects, history = list(effects), self._history
        if workflows is None:
            workflows = (effect.askers.first for effect in effects if effect.askers)
        shown = sorted(set(ranks) - {NEVER})
        self._counts[anomaly] += 1
        self._findings.append(
            Finding(
                anomaly,
                message,
                [effect.id for effect in effects],
                list(dict.fromkeys(workflow.name for workflow in workflows)),
                [history.events[rank] for rank in shown],
                [history.places[rank] for rank in shown],
            )
        )

    def report(self) -> Report:
        effects, workflows = len(self._history.effects), len(self._history.workflows)
        empty = not (effects or self._history.required)
        verdicts = {
            name: "found" if count else "cannot tell" if empty or self.cannot_tell[name] else "none"
            for name, count in self._counts.items()
        }
        verdicts.update(dict.fromkeys(self.not_judged, "not judged"))
        return Report(
            verdicts,
            self._counts,
            self.cannot_tell,
            self._findings,
            self.residue,
            effects,
            workflows,
        )
