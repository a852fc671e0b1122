"""What the runtime needs from outside: a ledger below it, and the user's code beside it."""

from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from datetime import datetime
from typing import Any, NamedTuple, Protocol

from .._core.effect.contract import Contract
from .._core.effect.evidence import Reply
from .._core.effect.limits import PermitRequest
from .._core.effect.state import Effect
from .._core.errors import Error, Held, Unavailable
from .._core.records.identity import Request
from .._core.records.types import Examination, Head, Json, Tail, Write
from .._core.workflow.opening import Opening
from .._core.workflow.outcome import Answer, Ending
from .._core.workflow.schedule import Cron

FIRST_PATIENCE = 3.0


class Superseded(Unavailable):
    """A run has no say any more: another has claimed its workflow, or must."""


class Dismissed(Exception):
    """A run is over, with nothing for its code to handle. That gets a `CancelledError`."""


class Ledger(Protocol):
    """Only `renew`, `end_lease` and `permit` fail when the database is away. Others wait."""

    @property
    def id(self) -> str: ...

    def append(self, write: Write) -> Awaitable[list[Head] | str]:
        """The new end of each part's stream, once durable; or "conflict", "fenced" or "moved"."""

    async def read(self, heads: Mapping[str, Head]) -> dict[str, Tail]: ...

    async def before_last(self, stream: str, last: int) -> Head:
        """Where to read from for so many of the stream's last records. It is not verified."""

    async def renew(self, epoch: int | None, seconds: float) -> tuple[int, float, str] | None:
        """Extends or opens a lease. Gives its epoch, the time and the footing; None if it ended.

        The footing changes with the brakes, and whenever records may have been lost. A ledger
        that cannot lose any leaves it empty, and is never examined.
        """

    async def examine(self, decisive: bool) -> Examination | None:
        """None until the lease has been renewed on the server that answers.

        A process that sends nothing leaves a doubt to those that do, unless it is `decisive`.
        """

    async def adopt(self, examination: Examination) -> bool:
        """Takes the database as it was found, so that the same loss is not found again.

        False if it has changed since.
        """

    async def unfinished(self, after: str, most: int) -> list[str]:
        """The next streams of workflows and keys on which anything is still to be done."""

    async def wake_deferred(self, app: str) -> None:
        """Makes the effects due that wait for a paused tool."""

    async def end_lease(self, epoch: int) -> None: ...

    async def expiry(self, epoch: int) -> float | None:
        """When a lease ended for good; None while it lives."""

    async def sweep(
        self, app: str, codes: Sequence[str], seconds: float, most: int
    ) -> list[tuple[str, str]]:
        """Streams that are due, each with its label."""

    async def sweep_fairly(
        self, app: str, codes: Sequence[str], last: str, seconds: float, most: int
    ) -> list[tuple[str, str]]:
        """Due workflows, each with its function and tenant, alike for all those after `last`."""

    async def permit(self, request: PermitRequest) -> tuple[list[int], float]:
        """The numbers granted, and for how long to ask for no more."""

    async def cool(self, app: str, tool: str, tenant: str, until: float) -> None: ...

    async def backlog(
        self, app: str, tools: Sequence[str]
    ) -> tuple[list[tuple[str, str, float]], list[str]]:
        """Each cooldown's tool, tenant and end; and those of the tools with queued effects."""

    async def dequeue(
        self, app: str, tool: str, last: str | None, served: list[str], seconds: float, most: int
    ) -> list[tuple[str, str]]:
        """Queued effects with their tenants, alike for all after `last` that are not `served`."""

    async def strand(self, app: str, seconds: float) -> None:
        """Gives any worker the queued effects of tools that none has had for so long."""

    async def advertise(self, epoch: int, app: str, codes: Sequence[str]) -> None:
        """Notes on a lease what its worker has the code for. Only reports read that."""

    async def postpone(self, stream: str, due_at: float, fault: str | None) -> None: ...

    async def revisit(self, app: str, codes: Sequence[str]) -> None:
        """Makes holds due that nothing would otherwise look at again."""

    async def retry_mishaps(self, app: str, codes: Sequence[str]) -> None:
        """Makes the holds due that new code may end."""

    async def named(self, start: str) -> list[str]:
        """The streams whose names start so."""

    async def due_after(self, app: str, time: float, after: str, most: int) -> list[str]:
        """The next open workflows for which nothing is due until then."""

    async def held(self, app: str | None) -> list[tuple[str, str | None, float]]:
        """Streams that may have a hold, each with its fault, if any, and a time."""


class Extension(Protocol):
    """Lets an attempt outlast its timeout for as long as it shows that it is alive."""

    def note_progress(self) -> None:
        """Its timeout starts again. Any thread may call this."""

    async def set_idle(self, idle: bool) -> bool:
        """Records that it waits for its caller, or goes on. False if it may send nothing more."""


class Shortcut(Protocol):
    """Hands a result to its caller from the thread where the tool has ended."""

    def claim(self, reply: Reply) -> bool:
        """Whether this reply may take it. Asked before the runtime is told of the reply."""

    def give(self, reply: Reply, value: Any) -> None:
        """Called after the runtime is told, so that the outcome is ahead of what follows it."""


class Order(NamedTuple):
    """One call of a tool or of one of its hooks."""

    hook: str  # send, complete, lookup, void, verify or quote
    sent_id: str
    attempt: int
    key: str | None
    args: dict[str, Json]
    undoes: Answer | None
    live: Any  # the caller's own objects, if it is in this process
    may_start: Callable[[], bool]  # asked once, on the code's own thread, just before it runs
    replaced: Json = None  # the arguments first asked for, if a person has corrected them
    with_intent: bool = False  # this attempt was recorded together with its effect
    untouched: bool = True  # no earlier attempt can have taken effect
    tenant: str | None = None
    extension: Extension | None = None
    shortcut: Shortcut | None = None
    leeway: Callable[[], float] | None = None  # the seconds that are left for it to start in


class Unkept(NamedTuple):
    """Stands for a result that only another process has, since it could not be stored."""

    why: str


Cancel = Callable[[], None]


class ToolCode(Protocol):
    @property
    def contract(self) -> Contract: ...

    @property
    def undo_code(self) -> "ToolCode | None": ...

    def can(self, hook: str, live: Any) -> bool:
        """Whether it has that hook, and everything that the hook takes."""

    def start(self, order: Order, done: Callable[[Reply, Any], None]) -> Cancel:
        """Calls `done` once the call has really ended, with the object returned or raised."""


# Finds out whether code can do nothing while these tasks or threads wait, and calls back.
Probe = Callable[[Collection[object], Callable[[bool], None]], None]


class WorkflowCode(Protocol):
    @property
    def version(self) -> int: ...

    @property
    def needs_thread(self) -> bool: ...

    @property
    def secret(self) -> tuple[str, ...]:
        """The places in its arguments that are never shown."""

    def start(self, run: Any, args: Json, live: Any, done: Callable[[Ending], None]) -> Cancel: ...


class Scheduled(NamedTuple):
    cron: Cron
    opening: Callable[[datetime], Opening]  # of the run for that time


class Code(NamedTuple):
    """What this process can run."""

    tools: Mapping[str, ToolCode]
    workflows: Mapping[str, WorkflowCode]
    version: Callable[[], str] = str  # changes with a deploy; empty if none of it runs here
    steps_with_secrets: Collection[str] = ()
    schedules: Mapping[str, Scheduled] = {}


class Caller:
    """Somebody who waits for the runtime. Their leaving cancels nothing."""

    patience = FIRST_PATIENCE  # how long they wait for a database that is away
    gone = False
    turned_away = False  # they were told that the database is away
    on_gone: Callable[[], None] | None = None
    drafted = False  # a write for them may have reached the ledger
    effect_id: str | None = None  # set once the ledger has their effect
    workflow_id: str | None = None
    reads = False  # they change nothing
    outwaits = False  # they wait for somebody else, with no limit of their own
    frame: Any = None  # the part of a workflow that they are in, if not the workflow itself
    strand: object = None  # the task or thread that they are

    def leave(self) -> None:
        self.gone = True
        if self.on_gone:
            self.on_gone()

    def when_gone(self, callback: Callable[[], None]) -> None:
        """That is at once, if they left while their request was waiting."""
        self.on_gone = callback
        if self.gone:
            callback()

    def turn_away(self, why: str) -> Error:
        """What to tell them instead of keeping them waiting."""
        self.turned_away = True
        self.leave()
        why = why.removesuffix(".")
        if self.effect_id:
            reason = f"{why}. The outcome of effect {self.effect_id} is not recorded yet."
            return Held(
                f"{reason} Do not repeat it in another form: it goes on once a worker has the "
                "database.",
                reason=reason,
                effect_id=self.effect_id,
                workflow_id=self.workflow_id,
            )
        if self.workflow_id:
            return Unavailable(
                f"{why}. Nothing more is sent meanwhile. The workflow {self.workflow_id} has not "
                "failed: come back to it under the same id.",
                workflow_id=self.workflow_id,
            )
        if self.drafted:
            return Unavailable(
                f"{why}. Nothing was sent. The request is withdrawn if this process reaches the "
                "database again; if it ends first, another worker may find it recorded and carry "
                "it out. A repeat under the same key is safe either way."
            )
        return Unavailable(f"{why}. Nothing was sent. Try again later.")


class ExtraWrite(NamedTuple):
    """More for the write that joins an effect. `add` may raise an `Error` to stop that write."""

    stream: Any
    add: Callable[[Any, Any, Effect, bool], None]  # the draft, its key, and whether it is new


class Call(Caller):
    """A caller who asks for an effect."""

    extra: ExtraWrite | None = None
    is_nested = False  # a tool makes it, which has had its own turn and would wait for itself
    branch: Any = None  # the task or thread that asks, unless it is the workflow's own
    # Its answer can be lost on the way. So with no key, it counts as missed until `Session.heard`.
    is_distant = False
    member = ""  # the name under which it does
    answer_early: Callable[[Caller, Answer], None] | None = None  # any thread may call it

    def __init__(self, request: Request, live: Any) -> None:
        self.request = request
        self.live = live

    @property
    def overlooked(self) -> bool:
        """Whether its task ended in an error that nobody has looked at."""
        return bool(getattr(self.branch, "_log_traceback", False))
