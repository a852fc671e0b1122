"""Keeps a workflow from workers whose code is older than the version that it began under."""

from collections.abc import Callable
from typing import NamedTuple

from ..._core.workflow.held import MishapHold
from ..._core.workflow.mishap import Mishap
from ..._core.workflow.state import Workflow
from ..ports import Code

LONGEST_DEPLOY = 600.0  # for which it is left to newer workers, before it is held
GIVES_WAY = 0.6  # for which it takes no work of that function, so that another sweep is first
FORGOTTEN_AFTER = 120.0
MOST_REMEMBERED = 10_000


def lacking(code: Code, workflow: Workflow) -> tuple[str, int] | None:
    """A function of it that this code has only an older version of, with the version needed."""
    if workflow.phase != "open" or (workflow.version == 1 and not workflow.parts.all):
        return None
    newer = ((name, v) for name, v in workflow.versions if v > 1 and name in code.workflows)
    return next(((n, v) for n, v in newer if n and code.workflows[n].version < v), None)


class _Seen(NamedTuple):
    first: float
    last: float


class NewerWork:
    """Remembers since when each has been due, as a wake-up leaves no record."""

    def __init__(self, code: Code, elapsed: Callable[[], float]) -> None:
        self._code, self._elapsed = code, elapsed
        self._seen: dict[tuple[str, float], _Seen] = {}  # the one seen longest ago comes first
        self._until: dict[str, float] = {}  # by the code that the index has for a function

    def give_way(self, workflow: Workflow) -> None:
        self._until[f"workflow:{workflow.name}"] = self._elapsed() + GIVES_WAY

    def spared(self, codes: list[str]) -> list[str]:
        """Without those for which it is giving way."""
        return [code for code in codes if self._until.get(code, 0.0) <= self._elapsed()]

    def is_for_others(self, workflow: Workflow) -> bool:
        """For one that is due. False once no newer worker has come for it, as after a rollback."""
        if not lacking(self._code, workflow):
            return False
        now, work = self._elapsed(), (workflow.id, workflow.changed)
        first = self._seen.pop(work, _Seen(now, now)).first
        while self._seen and self._seen[old := next(iter(self._seen))].last < now - FORGOTTEN_AFTER:
            del self._seen[old]
        if len(self._seen) < MOST_REMEMBERED:
            self._seen[work] = _Seen(first, now)
        return now < first + LONGEST_DEPLOY


def require(code: Code, workflow: Workflow) -> None:
    if needed := lacking(code, workflow):
        reason = (
            f"The workflow {workflow.id} began under version {needed[1]} of {needed[0]}, and only "
            "workers with an older one have come for it. Nothing was undone."
        )
        raise MishapHold(workflow, Mishap("bug", reason))
