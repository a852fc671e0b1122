"""What a declared tool looks like to a type checker."""

from collections.abc import Callable, Coroutine, Sequence
from datetime import timedelta
from typing import Any, ParamSpec, Protocol, TypeAlias, TypedDict, TypeVar, Unpack, overload

from ..tenants import TenantSpec
from .signature import KeySpec

P = ParamSpec("P")
R_co = TypeVar("R_co", covariant=True)
F = TypeVar("F", bound=Callable[..., Any])
Code: TypeAlias = Callable[..., Any]
Duration: TypeAlias = float | timedelta
Rate: TypeAlias = float | tuple[int, Duration]


class UndoOptions(TypedDict, total=False):
    name: str
    timeout: Duration
    wait: Duration
    dedupes_for: Duration | None
    idempotent: bool
    settles_in: Duration | None
    pause_after: int | None
    concurrency: int | None
    rate: Rate | None
    tenant_concurrency: int | None
    tenant_rate: Rate | None


class ToolOptions(UndoOptions, total=False):
    key: KeySpec
    tenant: TenantSpec
    omit: str | Sequence[str]
    secret: str | Sequence[str]
    read_only: bool
    expires_in: Duration | None
    resource: str | Callable[..., str] | None
    commutes: str | None
    visible: bool
    approval: bool | Callable[..., bool]


class RecordsOptions(TypedDict, total=False):
    every: Duration
    looks_back: Duration


class Hooks(Protocol):
    """How to learn what became of an attempt. A tool has these, and so has its undo."""

    @overload
    def lookup(self, function: F, /) -> F: ...
    @overload
    def lookup(self, *, retained_for: Duration | None = None) -> Callable[[F], F]: ...

    def void(self, function: F, /) -> F:
        """Returns the result if the effect happened; else bars its id and returns `ABSENT`."""

    def complete(self, function: F, /) -> F:
        """Carries out only what is missing of a partial effect, and returns the whole result."""

    @overload
    def records(self, function: F, /) -> F: ...
    @overload
    def records(self, **options: Unpack[RecordsOptions]) -> Callable[[F], F]: ...

    def classify(self, function: F, /) -> F:
        """Reads a result: raises `Refused` or `NotSent`, returns `PENDING`, `PARTIAL` or None."""


class UndoHooks(Hooks, Protocol):
    def verify(self, function: F, /) -> F:
        """Returns whether the effect is really gone, once its undo has been carried out."""


class Tool(Hooks, Protocol[P, R_co]):
    """A function whose effect happens once. It keeps its name, signature and docstring."""

    __name__: str

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R_co: ...

    def __get__(self, instance: object, owner: type | None = None, /) -> Callable[..., R_co]: ...

    @overload
    def on_commit(
        self: "Tool[P, Coroutine[Any, Any, Any]]", *args: P.args, **kwargs: P.kwargs
    ) -> Coroutine[Any, Any, Any]: ...
    @overload
    def on_commit(self, *args: P.args, **kwargs: P.kwargs) -> Any: ...

    def quote(self, function: F, /) -> F:
        """A dry run, which changes nothing. `on_commit` returns its answer, and checks see it."""

    @overload
    def undo(self, function: Code, /) -> UndoHooks: ...
    @overload
    def undo(self, **options: Unpack[UndoOptions]) -> Callable[[Code], UndoHooks]: ...

    @overload
    def cancel(self, function: Code, /) -> UndoHooks: ...
    @overload
    def cancel(self, **options: Unpack[UndoOptions]) -> Callable[[Code], UndoHooks]: ...

    @overload
    def confirm(self, function: Code, /) -> Hooks: ...
    @overload
    def confirm(self, **options: Unpack[UndoOptions]) -> Callable[[Code], Hooks]: ...
