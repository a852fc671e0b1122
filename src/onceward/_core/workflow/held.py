"""The holds that are a workflow's own, as the errors that suspend its run."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from pathlib import Path

from ..effect.state import Effect
from ..errors import Held, Stale
from ..records.identity import shorten
from ..safety import holds
from .flow import Change
from .mishap import STALE, Mishap
from .state import Workflow, WorkflowHold
from .workspace import within_limit

LONGEST_DIFF = 4000  # in a hold
HOW_TO_MEND = (
    "Lines that conflict stand between markers. Of any other file, the workspace's own version is "
    "beside it, under a name that ends in .onceward-conflict, and that must go."
)


class WorkflowHeld(Held):
    """A hold of the workflow's own."""

    def __init__(self, workflow: Workflow, own_hold: WorkflowHold, effect: Effect) -> None:
        error = holds.as_error(holds.of_own_hold(workflow, own_hold, effect), workflow.id)
        super().__init__(str(error), reason=error.reason, kind=own_hold.kind, effect_id=effect.id)
        self.workflow_id = workflow.id
        self.own_hold = own_hold


class MishapHold(Held):
    """A hold for a mishap. The steps in `forget` are to be tried again when it is run again.

    What was asked for only because they failed is in `let_go`, and need not be asked for again.
    """

    def __init__(
        self,
        workflow: Workflow,
        mishap: Mishap,
        forget: Collection[str] = (),
        let_go: Collection[str] = (),
    ) -> None:
        error = holds.as_error(holds.of_mishap(workflow, mishap), workflow.id)
        super().__init__(str(error), reason=error.reason, kind=mishap.kind, workflow_id=workflow.id)
        self.mishap = mishap
        self.forget = forget
        self.let_go = let_go


class StaleWorkspace(Stale, MishapHold):
    """A commit that waits until these `paths` are mended in the `copy`."""

    def __init__(
        self,
        workflow: Workflow,
        folder: str,
        copy: Path,
        paths: Sequence[str],
        theirs: Sequence[Change],
        masked: Callable[[str], str],
    ) -> None:
        reason = (
            f"The workflow {workflow.id} has not committed, as others have changed {folder} where "
            f"it has too. Both versions are now in its workspace, {copy}: "
            f"{shorten(', '.join(paths), 500)}. {HOW_TO_MEND}"
        )
        shown = masked(within_limit(theirs, LONGEST_DIFF))
        MishapHold.__init__(self, workflow, Mishap(STALE, masked(reason), traceback=shown))
        self.folder, self.paths = folder, paths
        self.files, self.diff = tuple(copy / path for path in paths), within_limit(theirs)
