"""What an engine's integration does with a block: try an activity in it, and end it."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from .._app.app import App
from .._app.execute.calling import Script
from .._app.scope import InWorkflow, restore, scope, strand
from .._core.errors import Aborted, Conflict, Invalid, Refused, Stale, Unsafe
from .._core.workflow import failures
from .._core.workflow.mishap import KINDS
from .._runtime.session.engines import ActivitySession, EngineSession, Execution, Failure, Rerun

# A retry would only be given the same answer again.
FINAL = (Refused, Conflict, Stale, Unsafe, Aborted, Invalid)

WATCH_EVERY = 10.0  # seconds between two looks for workflows that have closed unnoticed


def mishap_in(error: BaseException) -> str | None:
    """The kind of hold for an exception that has left an activity, unless it was on purpose."""
    return {"bug": "bug", "passing": "failing"}.get(failures.nature_in_step(error))


class Attempt:
    """One try at an activity or a step.

    `patience` gives the seconds for which a call may wait before it is held instead.
    """

    def __init__(
        self,
        app: App,
        execution: Execution,
        step: str,
        patience: Callable[[], float] = lambda: math.inf,
        rerun: Rerun | None = None,
    ) -> None:
        self._app = app
        self._session = ActivitySession(app._host, execution, step, patience, rerun)

    @property
    def has_called(self) -> bool:
        return self._session.has_called

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """Code that went on past a `Held` lacks an outcome, so it ends in that `Held`."""
        token = scope.set(InWorkflow(self._app, self._session, strand()))
        try:
            yield
        except Exception:
            if self._session.held_by is None:
                raise
        finally:
            scope.reset(token)
        if self._session.held_by:
            raise self._session.held_by

    def shortfall(self) -> Script[str | None]:
        """For a try that has raised on purpose: that is no decision if earlier ones got further."""
        return "bug" if (yield self._session.has_fallen_short()) else None


def end(app: App, execution: Execution, failure: Failure | None) -> Script[str]:
    told: str = yield EngineSession(app._host()).end(execution, failure)
    return told


def stands(app: App, workflow_id: str | None, effect_id: str | None) -> Script[bool]:
    """Whether the ledger still lists a hold on that effect or, with none, a mishap."""
    if not workflow_id:
        return False
    status = yield app._session().status(workflow_id)
    return any(h.effect_id == effect_id if effect_id else h.kind in KINDS for h in status.holds)


@contextlib.contextmanager
def barred(where: str) -> Iterator[None]:
    """Refuses calls that would otherwise go out as if they were in no workflow."""

    def refuse(_: object) -> NoReturn:
        raise Invalid(f"Nothing was sent: Onceward cannot be called {where}.")

    kind: Any = type("Barred", (InWorkflow,), {"app": property(refuse)})
    token = scope.set(kind(None, None, None))
    try:
        yield
    finally:
        restore(token)
