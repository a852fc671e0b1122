"""The runs of a workflow. Its state holds only the last, since a retry begins afresh."""

from collections.abc import Iterable

from .records import Fact
from .workflow import Workflow


def split(facts: Iterable[Fact]) -> list[list[Fact]]:
    """The records of each run, oldest first."""
    runs: list[list[Fact]] = []
    for fact in facts:
        if not runs or fact.record.kind == "begun":
            runs.append([])
        runs[-1].append(fact)
    return runs


def earlier(facts: Iterable[Fact], number: int) -> list[Workflow]:
    """Each run before the one with this number, as it ended. A prune leaves none of them."""
    workflow, runs = Workflow(), []
    for fact in facts:
        if fact.record.kind == "begun" and workflow.number:
            runs.append(workflow.copy())
        if fact.record.kind == "begun" and workflow.number + 1 >= number:
            break
        workflow.apply(fact)
    return runs
