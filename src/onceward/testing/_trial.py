"""One run of a scenario under one fault, as the test sees it."""

import asyncio
from typing import TYPE_CHECKING, Any

from .._app.admin import _NO_RESULT
from .._core.errors import Aborted, Error, Invalid
from .._core.safety.holds import Hold
from .._runtime.admin.status_queries import Status
from ._fault_names import CLEAN, Fault, name_of

if TYPE_CHECKING:
    from ._course import Course


class Trial:
    """A scenario that has met one fault at one step, and has come to rest. `Rig.run` makes it."""

    status: Status
    """That of the last outermost workflow begun or, with none, of the last call outside any."""
    holds: tuple[Hold, ...]
    """Everything that waits for proof or for a person, oldest first."""

    def __init__(self, fault: Fault | None, step: str | None, course: "Course") -> None:
        self.fault = fault
        """None in the clean trial."""
        self.step = step
        """The name of a tool or of an undo; `charge#2` for the second effect of `charge`."""
        self._course: Course | None = course
        self._loop = asyncio._get_running_loop()
        self._settle(course)

    def __repr__(self) -> str:
        return f"<Trial {self.name}, {self.state}>"

    @property
    def name(self) -> str:
        """What `only=` takes: `clean`, or the fault and the step, as in `reply_lost:charge`."""
        return name_of(self.fault, self.step)

    @property
    def state(self) -> str:
        return self.status.state

    @property
    def result(self) -> Any:
        """As JSON values, from the ledger."""
        return self.status.result

    def resolve(self, effect_id: str, *, happened: bool, result: Any = _NO_RESULT) -> None:
        """Decides on a hold as a person would, and returns once the trial is at rest again."""
        course = self._course
        if course is None:
            raise Invalid(f"The trial {self.name} is over. Resolve its holds inside the check.")
        if asyncio._get_running_loop() not in (None, self._loop):
            raise Invalid("In an async check, use `await trial.resolve_async(...)`.")
        host = course.host
        host.places.finish(host.app.resolve(effect_id, happened=happened, result=result, by="test"))
        self._settle(course)

    async def resolve_async(
        self, effect_id: str, *, happened: bool, result: Any = _NO_RESULT
    ) -> None:
        """The same for an async check."""
        await asyncio.to_thread(self.resolve, effect_id, happened=happened, result=result)

    def _settle(self, course: "Course") -> None:
        status, self.holds = course.settle()
        error = course.error
        if status is None:
            raise no_effects(error, self.holds, None) from error
        self.status = status
        # A block raises its own exception when it aborts. Any other is a mistake in the test.
        aborting = status.cause and isinstance(error, Exception)
        explained = isinstance(error, Error) or (aborting and not isinstance(error, AssertionError))
        if error and (isinstance(error, Invalid) or not explained):
            raise error


def no_effects(
    error: BaseException | None, holds: tuple[Hold, ...], state: str | None
) -> AssertionError:
    why = f"It raised {error!r}." if error else "Have it call a workflow or a tool of this app."
    if any(hold.kind == "approval" for hold in holds):
        why = "It waits for an approval. Pass approver= to give one."
    elif state == "waiting":
        why = "It waits for a signal. Pass signaller= to send one."
    elif isinstance(error, Aborted):
        why += f" If that is what you are testing, pass only={CLEAN!r}."
    return AssertionError(f"The scenario sent no effect, so there is nothing to test. {why}")
