"""How a request gets from a caller's thread to the runtime's loop, and its answer back."""

import functools
from collections.abc import Awaitable, Callable, Generator
from typing import Any, Concatenate, Generic, ParamSpec, Protocol, TypeVar

from ..ports import Caller
from ..worker import Worker

P = ParamSpec("P")
T = TypeVar("T")
Work = Callable[[Worker], Awaitable[T]]


class Host(Protocol):
    """Runs a worker on a loop of its own."""

    def ask(self, work: Work[T], caller: Caller | None = None) -> Awaitable[T]: ...

    def wait(self, work: Work[T], caller: Caller | None = None) -> T: ...

    def tell(self, work: Work[Any]) -> None: ...

    def answer(self, caller: Caller, value: Any) -> None:
        """Lets a caller go on before its work has ended. Any thread may call this."""

    def post(self, callback: Callable[..., object], *args: Any) -> object:
        """Calls a plain function on that loop."""


class Command(Generic[T]):
    """Does nothing until it is awaited, waited for or told. Once begun, it cannot be cancelled."""

    __slots__ = ("_caller", "_host", "_work")

    def __init__(self, host: Host, work: Work[T], caller: Caller | None = None) -> None:
        self._host, self._work, self._caller = host, work, caller

    def __await__(self) -> Generator[Any, None, T]:
        return self._host.ask(self._work, self._caller).__await__()

    def wait(self) -> T:
        """For a plain caller."""
        return self._host.wait(self._work, self._caller)

    def tell(self) -> None:
        """For a caller that will not wait."""
        self._host.tell(self._work)


class Commands:
    """A set of commands for one host."""

    def __init__(self, host: Host) -> None:
        self._host = host

    def _in_order(self, work: Work[T]) -> Work[T]:
        """Has the work wait for whatever must come before it."""
        return work


S = TypeVar("S", bound=Commands)


def command(
    method: Callable[Concatenate[S, Worker, P], Awaitable[T]],
) -> Callable[Concatenate[S, P], Command[T]]:
    """Has a method give a command, whose body runs on the runtime's loop and is given the worker.

    The first of its arguments that is a `Caller` is the one who waits for it.
    """

    @functools.wraps(method)
    def make(self: S, /, *args: P.args, **kwargs: P.kwargs) -> Command[T]:
        caller = next((arg for arg in args if isinstance(arg, Caller)), None)
        work = self._in_order(lambda worker: method(self, worker, *args, **kwargs))
        return Command(self._host, work, caller)

    return make
