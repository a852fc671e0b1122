"""The holds that are a workflow's own, as the errors that suspend its run."""

from __future__ import annotations

from collections.abc import Collection

from ..effect.state import Effect
from ..errors import Held
from ..safety import holds
from .mishap import Mishap
from .state import Workflow, WorkflowHold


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
