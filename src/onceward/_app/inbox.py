"""Inboxes: running a handler in the transaction that marks its message done."""

import asyncio
import inspect
import logging
import threading
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from datetime import datetime
from typing import TYPE_CHECKING, Any, TypeVar

from pydantic_core import from_json, to_json

from .._bus.session import BusSession, Errand
from .._core.errors import Error, Invalid, Unavailable
from .._core.messaging import wire
from .._core.messaging.message import Said
from .._core.safety.holds import moment
from .._core.workflow.failures import kind_of
from .._tasks import settle, within
from .declare.signature import is_async
from .execute.calling import Do, Script, play, play_async
from .execute.executors import Job
from .execute.handler_pool import HandlerPool
from .execute.runner import Runner, serving
from .owner import Owner
from .scope import InHandler, scope, scope_for
from .transaction import through

if TYPE_CHECKING:
    from .._bus.bus import Bus, Claim
    from .._bus.consumer import Recipient

log = logging.getLogger("onceward")

T = TypeVar("T")

RETRY_PAUSE = 0.5
DEADLOCK = "40P01"


@dataclass(frozen=True, slots=True)
class Message:
    """A verified message, as its handler gets it."""

    id: str
    producer: str
    """The app that sent it. One from outside starts with `remote:` or `webhook:`."""
    destination: str
    key: str
    payload: Any
    """JSON values."""
    sent_at: datetime
    """When this ledger took it in."""


class _Lost(Exception):
    """Nothing was done that the handler is to blame for."""


class Inbox:
    def __init__(
        self,
        app: Owner,
        function: Callable[..., Any],
        concurrency: int,
        tries: int,
        timeout: float,
    ) -> None:
        self.app = app
        self.function = function
        self.is_async = is_async(function)
        self.timeout = timeout
        self.takes_tx = is_function_of(function, 2)
        if not (self.takes_tx or is_function_of(function, 1)):
            raise Invalid("A handler must be a function of (message, tx), or of (message).")
        for name, value in {"concurrency": concurrency, "tries": tries}.items():
            if type(value) is not int or not 0 < value <= 1000:
                raise Invalid(f"{name} must be a whole number from 1 to 1,000.")
        if not 0.001 <= timeout <= 86400:
            raise Invalid("A handler's timeout must lie between a millisecond and a day.")
        self._limits = concurrency, tries, timeout

    def recipient(self, lender: HandlerPool) -> "Recipient":
        from .._bus.consumer import Failure, Recipient

        async def deliver(bus: "Bus", claim: "Claim") -> Awaitable[object] | None:
            handling = Handling(self, serving.host, claim, lender)
            if not await within(self.timeout, handling.ended):
                handling.job.cancel()
                note = f"TimeoutError: the handler took more than {self.timeout:g} seconds"
                await bus.fail(claim, note, self._limits[1])
                await handling.ended  # a thread runs on, and keeps its place meanwhile
                return None
            committed, error = handling.ended.result()
            if _is_blameless(error):
                log.warning("%s will be tried again: %r", claim.message.id, error)
                await asyncio.sleep(RETRY_PAUSE)
                return bus.index.give_back([claim.stream], claim.epoch)
            if error:
                raise Failure(f"{kind_of(error)}: {error}".removesuffix(": "))
            return None if committed else bus.complete(claim, said=handling.said)

        return Recipient(deliver, *self._limits)


class Handling:
    """One try at one message. It opens a transaction when the handler first needs one."""

    def __init__(self, inbox: Inbox, host: Runner, claim: "Claim", lender: HandlerPool) -> None:
        self.inbox = inbox
        self.host = host
        self.claim = claim
        self.tx: Any = None
        self.said: Said | None = None
        self.ended: asyncio.Future[tuple[bool, BaseException | None]] = asyncio.Future()
        self._lender = lender
        self._joining: Any = asyncio.Lock() if inbox.is_async else threading.Lock()
        self._over = False
        self.job = Job(
            lambda: (play_async if inbox.is_async else play)(self._script()),
            lambda *ending: host.mailbox.post(settle, self.ended, ending),
            repeatable=True,
        )
        host.places.start(self.job, inbox.is_async, None)

    def _script(self) -> Script[bool]:
        """Whether it has marked the message done, in a transaction."""
        scope.set(InHandler(self))
        try:
            yield from self._call()
            if self._joining.locked():
                raise Invalid(
                    "The handler returned while a send or a start was under way. Await it."
                )
            if self.tx:
                yield from self._commit()
            return self.tx is not None
        except BaseException:
            if self.tx:
                yield Do(self.tx.close)  # which rolls back, whatever state it is in
            raise

    def _call(self) -> Script[None]:
        stored, inbox = self.claim.message, self.inbox
        producer, destination, key, payload, *_ = stored.letter
        payload = from_json(to_json(payload))  # the handler may change its own copy
        message = Message(stored.id, producer, destination, key, payload, moment(stored.created))
        try:
            if inbox.takes_tx:
                yield from self._open()
            value = yield Do(lambda: inbox.function(*(message, self.tx)[: 1 + inbox.takes_tx]))
        except asyncio.CancelledError as error:
            if self.job.task and self.job.task.cancelling():
                raise
            raise Error("the handler raised CancelledError") from error
        finally:
            self._over = True
        if inspect.iscoroutine(value):
            value.close()
            raise Invalid("The handler returned a coroutine. Declare it with async def.")
        if stored.letter.asks:  # a reply that cannot be kept fails the try, and nothing commits
            self.said = Said(inbox.app._replies.store(value))
            if stored.letter.origin:
                wire.require_reply(self.said.result)

    def join(self, errand: Errand[T]) -> Script[T]:
        """Runs work in the handler's transaction. Its tasks and threads take turns."""
        yield Do(self._joining.acquire)
        try:
            if not (self.tx or self._over):
                yield from self._open()
                if self._over:
                    yield Do(self.tx.close)
            if self._over:
                raise Invalid(
                    "The handler that this was called from has ended, and its tx with it."
                )
            return (yield from through(self.tx, errand))
        finally:
            self._joining.release()

    def _open(self) -> Script[None]:
        try:
            self.tx, self._block = yield from self._lender.begin()
        except Unavailable as error:
            raise _Lost(str(error)) from error

    def _commit(self) -> Script[None]:
        yield from self._lender.unguard(self.tx)
        try:
            completing = BusSession(self.host).completing(self.claim, self.said)
            done = yield from through(self.tx, completing)
        except Unavailable as error:
            raise _Lost(str(error)) from error
        if not done:
            raise _Lost("its claim had run out")
        yield from self._lender.commit(self.tx, self._block)


def handling_of(app: object, what: str, is_async: bool, tx: Any) -> Handling | None:
    """The handler whose transaction a message or a workflow's start joins."""
    inside = scope_for(what)
    if not isinstance(inside, InHandler):
        return None
    handling: Handling = inside.handling
    if handling.inbox.app is not app:
        raise Invalid(f"{what} belongs to another app than the handler that it is in.")
    if tx is not None and tx is not handling.tx:
        raise Invalid(f"In a handler, {what} joins the handler's own tx, and no other.")
    if is_async != handling.inbox.is_async:
        kind = "an async" if is_async else "a plain"
        raise Invalid(f"{what} can join the transaction of {kind} handler only.")
    return handling


def _is_blameless(error: BaseException | None) -> bool:
    """Its process is ending, its claim or database is gone, or it gave way in a deadlock."""
    ending = isinstance(error, _Lost | asyncio.CancelledError | KeyboardInterrupt)
    return ending or getattr(error, "sqlstate", None) == DEADLOCK


def is_function_of(function: Callable[..., Any], count: int) -> bool:
    try:
        inspect.signature(function).bind(*range(count))
    except TypeError:
        return False
    return not (inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function))
