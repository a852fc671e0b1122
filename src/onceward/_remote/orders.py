"""Has an agent run a piece of its code, and gives what that has returned or thrown."""

import asyncio
import contextlib
import itertools
from collections.abc import Callable
from contextvars import Context, copy_context
from typing import Any, NamedTuple, NoReturn

from .._app import tenants
from .._app.execute.idleness import Question
from .._core.effect.no_result import NoResult
from .._core.errors import NotSent
from .._core.records.identity import shorten
from .._core.records.types import Json
from .._runtime.ports import Unkept
from .._tasks import elapsed, settle
from . import reports
from .outbox import Outbox, Outgoing
from .scopes import Scope, being_served
from .shapes import Done, Ended, Probed

_UNDELIVERED = "its agent was not there to be given the call"


class _Given(NamedTuple):
    message: Outgoing
    scope: Scope
    done: "asyncio.Future[Done | None]"  # None if the session has ended


class Orders:
    def __init__(self, outbox: Outbox) -> None:
        self.root = Scope(outbox, Context())
        self._outbox = outbox
        self._given: dict[int, _Given] = {}
        self._runs: dict[object, int] = {}  # by the session of each
        self._probes: dict[int, Callable[[bool], None]] = {}
        self._numbers = itertools.count(1)
        self._is_over = False
        self._is_released = asyncio.Event()

    def scope(self, order: int | None) -> Scope | None:
        given = self._given.get(order or 0)
        return self.root if order is None else given.scope if given else None

    def scopes(self) -> list[Scope]:
        return [self.root, *(given.scope for given in self._given.values())]

    async def run(self, op: str, **fields: Json) -> tuple[Any, Done]:
        """For code that can be run again. If this is cancelled, the order is dropped."""
        number, given = self._give(op, fields, None)
        try:
            await asyncio.wait([given.done])
            done = given.done.result() or await self._outlast_worker()
            return await _outcome(given.scope, done), done
        finally:
            if not (given.done.done() or self._outbox.withdraw(given.message)):
                self._outbox.put({"op": "drop", "order": number})
            self._forget(number)

    async def call(self, leeway: float | None, **fields: Json) -> Any:
        """For a tool or a hook. That has ended only when its agent says so, or never got it."""
        number, given = self._give("tool", fields, None if leeway is None else elapsed() + leeway)
        try:
            while not given.done.done():
                try:
                    await asyncio.wait([given.done], timeout=leeway)
                except asyncio.CancelledError:
                    self._outbox.put({"op": "abort", "order": number})
                leeway = None
                if self._outbox.withdraw(given.message):
                    break
            if not given.message.has_left:
                raise NotSent(_UNDELIVERED)
            return await _outcome(given.scope, given.done.result() or await self._outlast_worker())
        finally:
            self._forget(number)

    async def _outlast_worker(self) -> NoReturn:
        """The code may still be running, so its worker must end without an outcome, as if dead."""
        while not self._is_released.is_set():
            with contextlib.suppress(asyncio.CancelledError):
                await self._is_released.wait()
        raise asyncio.CancelledError

    def _give(self, op: str, fields: dict[str, Json], start_by: float | None) -> tuple[int, _Given]:
        number, pending = next(self._numbers), being_served()
        scope = Scope(self._outbox, copy_context(), pending.scope if pending else self.root)
        fields |= {"op": op, "order": number, "tenant": tenants.ambient.get()}
        message = self._outbox.put(
            fields | ({"for": pending.request.id} if pending else {}), start_by
        )
        if pending:
            pending.inner = scope
        elif scope.inside:
            self._runs[scope.inside.session] = number
        given = self._given[number] = _Given(message, scope, asyncio.Future())
        if self._is_over:
            settle(given.done, None)
        return number, given

    def _forget(self, number: int) -> None:
        scope, pending = self._given.pop(number).scope, being_served()
        scope.close()
        if pending and pending.inner is scope:
            pending.inner = None
        if scope.inside and self._runs.get(scope.inside.session) == number:
            del self._runs[scope.inside.session]

    def end(self, done: Done) -> None:
        if (given := self._given.get(done.order)) and given.message.has_left:
            settle(given.done, done)

    def probe(self, question: Question) -> None:
        """The agent's reply comes after all the requests that earlier answers have led to."""
        number = self._runs.get(question.session, 0)
        given = self._given.get(number)
        if self._is_over or not (given and given.scope.only_waits(question.waiting)):
            question.answer(False)
            return
        scope, answered, probe = given.scope, given.scope.answered, next(self._numbers)

        def reply(idle: bool) -> None:
            is_still = scope.answered == answered and number in self._given
            question.answer(idle and is_still and scope.only_waits(question.waiting))

        self._probes[probe] = reply
        self._outbox.put({"op": "probe", "probe": probe, "order": number})

    def probed(self, probed: Probed) -> None:
        if reply := self._probes.pop(probed.probe, None):
            reply(probed.idle)

    def close(self) -> None:
        """The agent is given nothing more, so the calls that have not left were not sent."""
        self._is_over = True
        for given in self._given.values():
            settle(given.done, None)

    def release(self) -> None:
        """Ends all that still waits, once the worker has ended."""
        self._is_released.set()
        for scope in self.scopes():
            scope.close()


async def _outcome(scope: Scope, done: Done) -> Any:
    value = value_of(done, scope.error_of)
    await scope.conclude(done.unseen)
    return value


def value_of(ended: Ended, earlier: Callable[[int], Exception | None]) -> Any:
    """Raises what it reports."""
    if ended.error:
        raise reports.raised(ended.error, earlier)
    if ended.unstorable is not None:
        return Unkept(shorten(ended.unstorable, 300) or "it is not JSON")
    return NoResult(ended.special) if ended.special else ended.value
