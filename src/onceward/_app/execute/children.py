"""What a child process is told of the scope that gave it work.

A workflow's run, a handler's transaction and a call's keys live in one process. A child cannot
join them, and what it sent on a worker of its own would escape them, so its calls are refused.
"""

from collections.abc import Callable
from contextvars import copy_context
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, NoReturn

from ..._core.errors import Invalid
from ..scope import Attempt, InHandler, InStep, InWorkflow, detour, guard, scope
from . import handover, orphan_threads


@dataclass(frozen=True)
class _Refusal:
    parent: str

    def __call__(self, what: str) -> NoReturn:
        raise Invalid(
            f"{what} was called in a child process of {self.parent}, which another process cannot "
            "join. Nothing was sent. Return a value from the child and make the call in the "
            "parent, or use threads."
        )


class Heritage(NamedTuple):
    """All of it can be pickled."""

    refusal: _Refusal | None
    attempt: Attempt | None  # so that `current()` works in the child
    values: dict[str, Any]

    @classmethod
    def here(cls) -> "Heritage":
        inside = scope.get()
        attempt = replace(inside, _next_key=None) if isinstance(inside, Attempt) else None
        values = {name: variable.get(None) for name, variable in handover.carried.items()}
        return cls(_refusal(inside), attempt, values)

    def enter(self) -> None:
        for name, value in self.values.items():
            if variable := handover.carried.get(name):
                variable.set(value)
        if self.refusal:
            nothing: Any = None  # the guard refuses before any of these is read
            scope.set(self.attempt or InWorkflow(nothing, nothing, nothing))
            guard.set(self.refusal)
            detour.set(None)
            orphan_threads.of_call.set(None)

    def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Runs one job in a pool's worker, which keeps nothing of it."""
        context = copy_context()
        context.run(self.enter)
        return context.run(function, *args, **kwargs)


class OnArrival(NamedTuple):
    """Enters a heritage in the process that unpickles it."""

    heritage: Heritage

    def __reduce__(self) -> tuple[Any, ...]:
        return Heritage.enter, (self.heritage,)


def _refusal(inside: InWorkflow | InStep | InHandler | Attempt | None) -> _Refusal | None:
    if isinstance(inherited := guard.get(), _Refusal):
        return inherited
    match inside:
        case None:
            return None
        case Attempt():
            return _Refusal(f"the call of effect {inside.effect_id}")
        case InStep():
            return _Refusal(f"the step {inside.name}")
        case InHandler():
            return _Refusal("a handler")
    return _Refusal(f"the workflow {inside.session.id}" if inside.session else "a workflow")
