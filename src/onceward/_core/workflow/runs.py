"""The runs of a workflow. Its state holds only the last, since a retry begins afresh."""

from collections.abc import Iterable

from ..records.types import Fact
from .state import Workflow


def split(facts: Iterable[Fact]) -> list[list[Fact]]:
    """The records of each run, oldest first."""
    runs: list[list[Fact]] = []
    for fact in facts:
        if not runs or fact.record.kind == "begun":
            runs.append([])
        runs[-1].append(fact)
    return runs


def earlier(facts: Iterable[Fact], number: int) -> list[Workflow]:
    """Each run before the one with this number, as it ended. A prune leaves only the last run."""
    workflow, runs = Workflow(), []
    for fact in facts:
        if fact.record.kind == "begun" and workflow.number:
            runs.append(workflow.copy())
        if fact.record.kind == "begun" and workflow.number + 1 >= number:
            break
        workflow.apply(fact)
    return runs


def placed(nested: list[Workflow], outer: list[Workflow]) -> list[tuple[Workflow, str] | None]:
    """For each run of a nested workflow with this parent: the parent's run, and its part in that.

    One run of the parent can begin it several times, each after the last was discarded.
    """
    left = {
        run.number: (run, [name for name, part in run.parts.all.items() if part.id == nested[0].id])
        for run in outer
    }
    found: list[tuple[Workflow, str] | None] = []
    for run in reversed(nested):
        parent, names = left.get(run.parent_run, (run, []))
        found.append((parent, names.pop()) if names else None)
    return found[::-1]
