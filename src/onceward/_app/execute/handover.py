"""What goes with work that is handed to another thread or process, and what must stay behind."""

import functools
from collections.abc import Callable
from contextvars import Context, ContextVar, copy_context
from typing import Any, TypeVar

from ..scope import detour, guard, scope
from . import orphan_threads

T = TypeVar("T")

carried: dict[str, ContextVar[Any]] = {}
_OURS: tuple[ContextVar[Any], ...] = (scope, detour, guard, orphan_threads.of_call)


def carry(variable: ContextVar[T]) -> ContextVar[T]:
    """Makes a variable travel with work as the scope does, also outside any workflow.

    None stands for no value. Any other must be picklable, since it goes to child processes too.
    """
    carried[variable.name] = variable
    return variable


def is_due() -> bool:
    """Whether there is anything to hand over. If not, threads and pools are left as they are."""
    return scope.get() is not None or any(v.get(None) is not None for v in carried.values())


def detached() -> Context:
    """The current context with nothing of Onceward's, for starting what will serve everyone."""
    context = copy_context()
    for variable in (*_OURS, *carried.values()):
        if context.get(variable) is not None:
            context.run(variable.set, None)
    return context


def wrap(owner: type, name: str, replacement: Callable[..., Any]) -> None:
    """Has calls of a method go to `replacement` wherever there is something to hand over.

    That is given the original method first, and then the object and the arguments.
    """
    original = getattr(owner, name)

    @functools.wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        if is_due():
            return replacement(original, *args, **kwargs)
        return original(*args, **kwargs)

    setattr(owner, name, method)
