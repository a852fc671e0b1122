"""The requests that one piece of an agent's code makes, each served by a task of its own.

JavaScript has no tasks by which to tell concurrent branches apart. So a workflow is given its
answers in the order of its requests, and every run of it makes them in the same order.
"""

import asyncio
import itertools
import logging
import weakref
from collections.abc import Awaitable, Callable, Collection
from contextlib import nullcontext
from contextvars import Context, ContextVar
from dataclasses import dataclass, field

from .._app import tenants
from .._app.scope import InWorkflow, Strand, continued, scope
from .._core.errors import Error, Invalid, Unavailable
from .._core.records.types import Json
from .._core.workflow.failures import Thrown
from . import reports
from .outbox import Outbox
from .shapes import Request

log = logging.getLogger("onceward")

_ONLY_WAIT = {"sleep", "receive", "result"}
_MAY_LAST = {*_ONLY_WAIT, "ask", "workflow"}  # so that no other answer waits for theirs


@dataclass(eq=False)
class Pending:
    """A request that has no answer yet, or whose answer waits for its turn."""

    request: Request
    scope: "Scope"
    strand: Strand
    task: "asyncio.Task[None]" = field(init=False)
    inner: "Scope | None" = None  # of the nested workflow or the step that it runs
    answer: dict[str, Json] | None = None
    more: dict[str, Json] = field(default_factory=dict)  # for its answer
    # Each tells one of its commands that the answer has not been seen.
    leaving: list[Callable[[], object]] = field(default_factory=list)


serving: ContextVar[Pending] = ContextVar("onceward remote request")


def being_served() -> Pending | None:
    """That of the running task, which may also have inherited the context of another."""
    pending = serving.get(None)
    is_own = pending and asyncio._get_running_loop() and pending.task is asyncio.current_task()
    return pending if is_own else None


class Scope:
    """That of an order's code. With no `outer`, that of whatever the agent does by itself."""

    def __init__(self, outbox: Outbox, context: Context, outer: "Scope | None" = None) -> None:
        inside = context.get(scope)
        self.inside = inside if isinstance(inside, InWorkflow) else None
        self.pending: dict[int, Pending] = {}
        self.answered = 0
        self._outbox, self._context, self._outer = outbox, context, outer
        self._in_order: dict[int, None] = {}  # the requests whose answers wait for each other
        self._leaving: dict[int, list[Callable[[], object]]] = {}
        self._errors: dict[int, Exception] = {}
        self._unwaited: set[int] = set()  # those of them that ended a mere wait
        self._free: dict[int | None, Strand] = {}  # by the answer that each has had last

    def start(self, request: Request, work: Callable[[], Awaitable[Json]]) -> Pending:
        """The first request after an answer goes on with its strand. Any other begins one."""
        pending = Pending(request, self, self._free.pop(request.after, Strand()))
        is_alone = not self.pending or request.op in _MAY_LAST
        self.pending[request.id] = pending
        if self.inside:
            self._leaving[request.id] = pending.leaving
            if request.op not in _MAY_LAST:
                self._in_order[request.id] = None
        serve = self._serve(pending, is_alone, work)
        pending.task = asyncio.create_task(serve, context=self._context.copy())
        pending.task.add_done_callback(lambda _: self._pass_on(request.id))
        return pending

    async def _serve(
        self, pending: Pending, is_alone: bool, work: Callable[[], Awaitable[Json]]
    ) -> None:
        request = pending.request
        serving.set(pending)
        continued.set(pending.strand if self.inside else None)
        if self.inside:
            own = weakref.ref(pending.strand) if is_alone else None
            scope.set(self.inside._replace(strand=own))
        try:
            tenants.ambient.set(None)
            with nullcontext() if request.tenant is None else tenants.tenant(request.tenant):
                pending.answer = {"value": await work()}
        except Exception as raised:
            error = raised
            if not isinstance(error, Error | Thrown | ExceptionGroup | TimeoutError):
                log.exception("A remote app's request has failed.")
                error = Unavailable("The site failed, so the outcome is unknown. Its log says why.")
            if self._outer:
                self._errors[request.id] = error
                self._unwaited |= {request.id} if request.op in _ONLY_WAIT else set()
            pending.answer = {"error": reports.told(error)}

    def _pass_on(self, id: int) -> None:
        """That request has ended, or nobody waits for it any more."""
        if id not in self._in_order:
            self._answer(id)
        for first in list(itertools.takewhile(self._has_ended, self._in_order)):
            del self._in_order[first]
            self._answer(first)

    def _has_ended(self, id: int) -> bool:
        return id not in self.pending or self.pending[id].task.done()

    def _answer(self, id: int) -> None:
        if not (pending := self.pending.pop(id, None)) or pending.answer is None:
            return
        if self.inside:
            self._free[id] = pending.strand
        try:
            self._outbox.put({"op": "answer", "id": id, **pending.answer, **pending.more})
        except Invalid as error:
            self._outbox.put({"op": "answer", "id": id, "error": reports.told(error)})
        counted: Scope | None = self
        while counted:
            counted.answered, counted = counted.answered + 1, counted._outer

    def error_of(self, id: int) -> Exception | None:
        return self._errors.get(id) or (self._outer and self._outer.error_of(id)) or None

    def only_waits(self, strands: Collection[object]) -> bool:
        """Whether each of its requests is made by one of these, which can do nothing meanwhile."""
        running = (pending for pending in self.pending.values() if not pending.task.done())
        return bool(self.inside) and all(
            one.inner.only_waits(strands) if one.inner else one.strand in strands for one in running
        )

    async def conclude(self, unseen: Collection[int]) -> None:
        """For code that has returned. Raises the error of a request that it has not looked at."""
        left = dict(self.pending)
        for pending in left.values():
            if pending.request.op in _ONLY_WAIT:
                pending.task.cancel()
        if left:
            await asyncio.wait([pending.task for pending in left.values()])
        if failed := ({*unseen, *left} & self._errors.keys()) - self._unwaited:
            raise self._errors[min(failed)]

    def close(self) -> None:
        left, self.pending = self.pending, {}
        for pending in left.values():
            pending.task.cancel()

    def cancel(self, id: int) -> None:
        """Its answer may be on its way. A signal is then put back, and a refusal is not caught."""
        for leave in self._leaving.pop(id, ()):
            leave()
        if pending := self.pending.pop(id, None):
            pending.task.cancel()
            self._pass_on(id)
