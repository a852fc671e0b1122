"""What the running code is inside of: a workflow, a step, a tool or a handler."""

import asyncio
import contextlib
import threading
import weakref
from collections.abc import Callable
from contextvars import ContextVar, Token
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from .._core.errors import Invalid
from .._core.records.identity import canonical, digest, plain
from .._core.records.types import Json
from .._runtime.ports import Caller
from .._runtime.session import WorkflowSession

if TYPE_CHECKING:
    from .._core.workflow.frame import Frame


@dataclass(frozen=True, slots=True, weakref_slot=True)
class Attempt:
    """The call that a tool, or one of its hooks, is making or asking about."""

    effect_id: str
    """The id to give the provider, as an idempotency key or as a marker to look up."""
    number: int
    """Counts from 1."""
    key: str | None
    tenant: str | None = None
    """Whose effect it is."""
    _sends: bool = field(default=True, repr=False, compare=False)  # False in a hook that only asks
    _dropped: list[str] = field(default_factory=list, repr=False, compare=False)  # unawaited calls
    # Gives the key of the next call with no key that is made inside it.
    _next_key: Callable[[str], str] | None = field(default=None, repr=False, compare=False)
    # Whether it is sent for a caller outside any workflow, so that a refusal undoes nothing.
    _is_lone: bool = field(default=True, repr=False, compare=False)


class InWorkflow(NamedTuple):
    app: object
    session: WorkflowSession
    strand: object  # the task or thread that this scope belongs to
    branch: str = ""  # tells that strand from its siblings; empty for the workflow's own
    frame: "Frame | None" = None  # the nested workflow or the branch that it is in

    def caller(self) -> Caller:
        caller = Caller()
        caller.frame, caller.strand = self.frame, strand()
        return caller

    def entering(self, frame: "Frame | None") -> "InWorkflow":
        return self._replace(strand=strand(), branch="", frame=frame)


@dataclass(slots=True)
class Outcome:
    """That of work on another thread. A refusal in it counts as caught only once this is seen."""

    seen: bool = False


class Strand:
    """One piece of work on a thread.

    A pool may run a job on the thread of the job that submitted it, or on another. Were threads the
    strands, that chance would decide whether it is a new branch, and a re-run could decide anew.
    """

    def __init__(self, outcome: Outcome | None = None) -> None:
        self._outcome = outcome or Outcome()
        self._failed = False

    def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        outer, _working.strand = _working.strand, self
        try:
            return function(*args, **kwargs)
        except BaseException:
            self._failed = True
            raise
        finally:
            _working.strand = outer

    @property
    def _log_traceback(self) -> bool:
        """Whether it ended in an error that nobody has looked at, named as a task names that."""
        return self._failed and not self._outcome.seen


class _Working(threading.local):
    strand: Strand | None = None


_working = _Working()


# For a task that stands in for a remote agent's code: the strand of that code which it continues.
continued: ContextVar[Strand | None] = ContextVar("onceward strand", default=None)


def strand() -> "weakref.ref[Any]":
    """Weak, since a task owns the context in which this is kept."""
    loop = asyncio._get_running_loop()
    task = loop and (continued.get() or asyncio.current_task(loop))
    return weakref.ref(task or _working.strand or threading.current_thread())


def branch_out(inside: InWorkflow, name: str, args: dict[str, Json]) -> object | None:
    """The calling task or thread, unless it is the workflow's own. It is named by its first call.

    Concurrent branches get to their steps in another order on a re-run. Without a name, two that
    call one step alike, say for a new id, would swap their values.
    """
    here = strand()
    if inside.strand is not here:
        branch = digest(inside.branch, name, canonical(plain(args)))
        scope.set(inside._replace(strand=here, branch=branch))
    elif not inside.branch:
        return None
    return here()


class InStep(NamedTuple):
    name: str
    within: InWorkflow | None = None  # the workflow that its reads count for
    slot: str = ""


class InHandler(NamedTuple):
    handling: Any  # the inbox's `Handling`


scope: ContextVar[InWorkflow | InStep | InHandler | Attempt | None] = ContextVar(
    "onceward", default=None
)


class Detour(NamedTuple):
    """Takes the effects that an agent's tool asks for through its conversation."""

    app: object
    within: object  # the scope that it holds for, so not for what those effects call in turn
    call: Callable[..., Any]  # a script that takes the tool, and its args and kwargs
    only_reads: bool


detour: ContextVar[Detour | None] = ContextVar("onceward detour", default=None)

# Set where the scope may be out of reach: in a thread that can outlive it, or in a child process.
# It is given the name of what is being called, and raises `Invalid` to refuse that.
guard: ContextVar[Callable[[str], None] | None] = ContextVar("onceward guard", default=None)


def restore(token: Token[Any]) -> None:
    """Undoes a `set`, unless this is another context, whose value is none of its business.

    The garbage collector closes an abandoned coroutine in the midst of whatever code is running.
    A web framework, too, may leave a `with` in another context than it entered.
    """
    with contextlib.suppress(ValueError):
        token.var.reset(token)


def current() -> Attempt:
    """The attempt that the calling tool, lookup, void or undo belongs to."""
    attempt = scope.get()
    if not isinstance(attempt, Attempt):
        raise Invalid("current() works only inside a tool, or a lookup, void or undo of one.")
    return attempt


def scope_for(what: str) -> InWorkflow | InStep | InHandler | Attempt | None:
    if check := guard.get():
        check(what)
    return scope.get()


def workflow_of(app: object, what: str) -> InWorkflow | None:
    """The workflow that an effect asked for here belongs to."""
    inside = scope_for(what)
    if isinstance(inside, InStep):
        raise Invalid(
            f"{what} was called inside the step {inside.name}, which a re-run skips. "
            "Call it from the workflow itself."
        )
    if isinstance(inside, InHandler):
        raise _in_handler(what)
    if not isinstance(inside, InWorkflow):
        return None
    if inside.app is not app:
        raise Invalid(f"{what} belongs to another app than the workflow {inside.session.id}.")
    return inside


def require_outside(what: str) -> None:
    """An abort of the outer workflow would not undo one that runs apart from it."""
    inside = scope_for(what)
    if isinstance(inside, InHandler):
        raise _in_handler(what)
    if isinstance(inside, InWorkflow | InStep):
        raise Invalid(
            f"{what} cannot be begun apart from the workflow that it is in. Call a workflow "
            "function instead, which then runs as a part of it."
        )


def require_inside(app: object, what: str) -> InWorkflow:
    if inside := workflow_of(app, what):
        return inside
    raise Invalid(f"{what} works only inside a workflow.")


def _in_handler(what: str) -> Invalid:
    return Invalid(
        f"{what} was called inside a handler, whose rollback could not take it back. Start a "
        "workflow for it with .start(), which joins the handler's transaction."
    )
