"""Keeps a workflow from workers whose code is older than the version that it began under."""

from ..._core.workflow.held import MishapHold
from ..._core.workflow.mishap import Mishap
from ..._core.workflow.state import Workflow
from ..ports import Code

LONGEST_DEPLOY = 600.0  # for which it is left to newer workers, before it is held


def lacking(code: Code, workflow: Workflow) -> tuple[str, int] | None:
    """A function of it that this code has only an older version of, with the version needed."""
    if workflow.phase != "open" or (workflow.version == 1 and not workflow.parts.all):
        return None
    newer = ((name, v) for name, v in workflow.versions if v > 1 and name in code.workflows)
    return next(((n, v) for n, v in newer if n and code.workflows[n].version < v), None)


def is_for_others(code: Code, workflow: Workflow, now: float) -> bool:
    """False once no newer worker has come for it, as after a rollback."""
    if not lacking(code, workflow) or workflow.mishap:
        return False
    return now < max(workflow.wakes_at, workflow.changed) + LONGEST_DEPLOY


def require(code: Code, workflow: Workflow) -> None:
    if needed := lacking(code, workflow):
        reason = (
            f"The workflow {workflow.id} began under version {needed[1]} of {needed[0]}, and only "
            "workers with an older one have come for it. Nothing was undone."
        )
        raise MishapHold(workflow, Mishap("bug", reason))
