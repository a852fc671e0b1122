"""Runs the code that the site orders, each piece in a task of its own."""

import asyncio
from collections.abc import Awaitable, Callable
from contextvars import Context, ContextVar
from dataclasses import dataclass, field
from typing import Any

from ..._app import tenants
from ..._app.execute import idleness
from ..._app.execute.orphan_threads import OrphanThreads, of_call
from ..._app.scope import InWorkflow, scope, strand
from ..._core.errors import NotSent, Refused, Unavailable
from ..._core.records.types import Json
from ..._core.workflow.failures import Unusable
from . import errors
from .session import Session

Code = Callable[["Order"], Awaitable[dict[str, Json]]]  # gives the fields of the order's `done`

POLL = 0.02


@dataclass(eq=False)
class Run:
    """What a workflow's own order shares with those of its parts, in the place of its session."""

    id: str
    is_over: bool = False
    jobs: set[object] = field(default_factory=set)  # its threads and timeouts
    waiting: list[object] = field(default_factory=list)  # its tasks that wait for an answer
    fault: str | None = None  # it asks for nothing more, and ends as a bug whatever its code does

    def note_dropped_call(self, frame: object, what: str) -> None:
        self.fault = self.fault or what


@dataclass(eq=False)
class Order:
    app: object
    session: Session
    fields: Json
    asked_at: float  # when the `listen` that brought it left
    run: Run | None = None
    outer: "Order | None" = None  # whose code has asked for it
    task: "asyncio.Task[None]" = field(init=False)
    is_over: bool = False
    is_aborted: bool = False
    raised: BaseException | None = None
    after: int | None = None  # the request whose answer its code has had last
    # For each request that has ended in an error: the task that met it, and that error.
    failed: dict[int, tuple[Any, BaseException]] = field(default_factory=dict)

    def start(self, code: Code, context: Context, end: Callable[["Order", Json], None]) -> None:
        self.task = asyncio.create_task(self._carry_out(code, end), context=context)

    async def _carry_out(self, code: Code, end: Callable[["Order", Json], None]) -> None:
        op = self.fields["op"]
        within.set(self)
        tenants.ambient.set(self.fields["tenant"])
        scope.set(self.inside())
        of_call.set(stragglers := OrphanThreads() if op == "tool" else None)
        try:
            told = await code(self)
        except (GeneratorExit, KeyboardInterrupt, SystemExit):
            raise
        except BaseException as error:
            self.raised, told = error, {"error": errors.report(error, op, self._origin)}
        if self.run and self.run.fault:
            told = {"error": errors.bug(self.run.fault)}
        if stragglers and not await self._outlast(stragglers):
            return
        end(self, told | {"unseen": self.unseen()})

    async def _outlast(self, stragglers: OrphanThreads) -> bool:
        """A failed call may send until all that it started has ended. False if its loop ends."""
        of_call.set(None)
        if self.raised and self.fields["hook"] in ("send", "complete"):
            stragglers.wait(lambda: None, only_jobs=isinstance(self.raised, Refused | NotSent))
            while not stragglers.ended:
                is_cancelled = isinstance(self.raised, asyncio.CancelledError)
                if is_cancelled and self.task.cancelling() > self.is_aborted:
                    return False
                await asyncio.sleep(POLL)
                stragglers.poll()
        stragglers.ended = True
        return True

    @property
    def is_repeatable(self) -> bool:
        """Then its code is cancelled when it is over. That of a block is its caller's own."""
        return self.fields["op"] not in ("tool", "block")

    def require_open(self) -> None:
        if self.is_over and self.is_repeatable:
            raise asyncio.CancelledError("This run is over. The work goes on in another.")
        if self.is_over:
            what = "call" if self.fields["op"] == "tool" else "block"
            raise Unavailable(f"The {what} that asks for this is over, so nothing was sent.")

    def abort(self) -> None:
        if not (self.raised or self.is_aborted):
            self.is_aborted = self.task.cancel()

    def inside(self) -> InWorkflow | None:
        """So that its threads and timeouts are noticed, and no local app's tool is called in it."""
        return InWorkflow(self.app, self.run, strand()) if self.run else None  # type: ignore[arg-type]

    def unseen(self) -> list[int]:
        tasks = ((id, task) for id, (task, _) in self.failed.items())
        return [id for id, task in tasks if getattr(task, "_log_traceback", False)]

    def _origin(self, error: BaseException) -> int | None:
        ids = [id for id, (_, met) in self.failed.items() if met is error]
        return ids[-1] if ids else self.outer._origin(error) if self.outer else None

    def probe(self, probe: idleness.Probe, answer: Callable[[bool], object]) -> None:
        if run := self.run:
            question = idleness.Question(run, self.task, run.waiting, answer)
            probe.ask(question._replace(answer=lambda idle: answer(idle and not run.jobs)))
        else:
            answer(False)


within: ContextVar[Order | None] = ContextVar("onceward order", default=None)


def order_of(app: object) -> Order | None:
    """The one whose code is running here, if it is that app's. Raises if it is over."""
    order = within.get()
    if order is None or order.app is not app:
        return None
    order.require_open()
    return order


def unusable(why: str) -> Unusable:
    """For what the site has, and this code cannot read. A run must not go on without it."""
    if (order := within.get()) and order.run:
        order.run.fault = order.run.fault or why
    return Unusable(why)
