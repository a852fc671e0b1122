"""Runs a worker on a thread of its own, so that no user code can stall its lease or its writes."""

import asyncio
import functools
import logging
import os
from collections import ChainMap
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from pathlib import Path
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, TypeVar

from .. import _settings
from .._bus import built_in
from .._bus.bus import Bus
from .._bus.consumer import Consumer
from .._core.errors import Error, Invalid, Unavailable
from .._core.records.types import Write
from .._ledger import witness
from .._ledger.lines import Lines
from .._ledger.postgres import Execute, Postgres
from .._ops.find.indexer import Indexer
from .._ops.monitoring import notices
from .._ops.monitoring.health import Health
from .._ops.monitoring.hold_notifier import HoldNotifier
from .._ops.monitoring.journal import Journal
from .._runtime.ports import Caller, Code
from .._runtime.session import Work
from .._runtime.store import Store
from .._runtime.stream import Draft
from .._runtime.worker import Worker
from .._runtime.workspace.keeper import Keeper
from .._tasks import elapsed, start_thread
from . import connect, listings
from .execute import loop_hooks
from .execute.executors import Executors
from .execute.handler_pool import HandlerPool
from .execute.mailbox import Mailbox
from .execute.runner import serving
from .execute.threads import RuntimeLoop
from .inbox import Inbox
from .values.schema_publisher import Publisher

if TYPE_CHECKING:
    from .._ops.monitoring.metrics import Meter

log = logging.getLogger("onceward")

T = TypeVar("T")
Deliver = Callable[[Any, BaseException | None], object]

WATCH_PAUSE = 0.25
STOPPED = "The app has stopped"


class Host:
    """Starts at once, and stops for good. With no `code` it only serves a person's commands.

    One that `sends` nothing, and lets no producer send, leaves a changed server to those that do.
    """

    url: str
    ledger: Postgres
    bus: Bus
    _lines: Lines | None = None  # another's, to use in place of connections of its own

    def __init__(
        self,
        app: str,
        url: str | None,
        embedded: bool,
        lease: float,
        code: Code | None,
        *,
        inboxes: Mapping[str, Inbox] | None = None,
        places: Executors | None = None,
        loop: asyncio.AbstractEventLoop | None = None,
        sends: bool = True,
        workspaces: Path | None = None,
    ) -> None:
        if code is not None:
            loop_hooks.install_for_anyio()
        self.places = places or Executors()
        self.mailbox = Mailbox(loop or RuntimeLoop())
        self.post = self.mailbox.post
        self.ended: Future[None] = Future()
        self.ended.set_running_or_notify_cancel()
        self.failure: BaseException | None = None
        self._worker: Worker | None = None
        self._stop = asyncio.Event()
        self._stopping = False
        self._tools = {} if code is None else code.tools
        self._inboxes = {} if inboxes is None else inboxes
        self.consumers: dict[str, Consumer] = {}
        self.health = Health(None if code is None else app, self._inboxes)
        self._lenders: list[HandlerPool] = []
        self._early: list[tuple[Work[Any], Caller]] = []
        self._waiting: dict[Caller, tuple[Deliver, float]] = {}
        self._serving: dict[Caller, asyncio.Task[None]] = {}
        self._pid = os.getpid()
        self._sends = sends
        self._workspaces = workspaces or _settings.workspaces()
        start_thread("onceward", self._run, app, url, embedded, lease, code)

    async def ask(self, work: Work[T], caller: Caller | None = None) -> T:
        """Runs `work` on the runtime's loop. Cancelling this does not cancel that."""
        caller, back = caller or Caller(), self.places.mailbox()
        future: asyncio.Future[T] = asyncio.Future(loop=back.loop)
        self._submit(work, caller, functools.partial(_send_back, back, future))
        try:
            return await future
        except asyncio.CancelledError:
            self.mailbox.post(caller.leave)
            raise

    def wait(self, work: Work[T], caller: Caller | None = None) -> T:
        """The same for a plain caller."""
        caller = caller or Caller()
        answers: SimpleQueue[tuple[T, BaseException | None]] = SimpleQueue()
        with self.places.blocking():
            self._submit(work, caller, lambda *answer: answers.put(answer))
            try:
                value, error = answers.get()
            except BaseException:
                self.mailbox.post(caller.leave)
                raise
        try:
            if error is not None:
                raise error
        finally:
            del error  # whose traceback has this frame
        return value

    def tell(self, work: Work[Any]) -> None:
        """The same for a caller that will not wait."""
        self.mailbox.post(self._begin, work, Caller())

    def listen(self, meter: "Meter") -> None:
        """Has its writes counted. The loop runs only once there is a bus."""
        self.mailbox.post(lambda: _listen(self.bus.store, meter.listener(self.bus.lease)))

    def within(self, execute: Execute) -> Store:
        """What a transaction has written may be rolled back, so no other store may remember it."""
        return Store(self.ledger.within(execute), self.bus.lease, self.bus.tasks)

    @property
    def stopping(self) -> bool:
        return self._stopping or (self._stop.is_set() and not self.consumers)

    def stop(self) -> "Future[None]":
        self.health.draining = True
        self.mailbox.post(self._stop.set)
        return self.ended

    def _submit(self, work: Work[Any], caller: Caller, deliver: Deliver) -> None:
        if self._pid != os.getpid():
            raise Invalid(
                "This process was forked from the one that began this work, and has no say in it. "
                "Nothing was sent. Leave it to the parent, and end the child with os._exit()."
            )
        self._waiting[caller] = (deliver, elapsed())
        if not self.mailbox.post(self._begin, work, caller):
            self._dismiss(caller)

    def _begin(self, work: Work[Any], caller: Caller) -> None:
        if self._worker is None:
            self._early.append((work, caller))
        elif self.stopping:
            self._dismiss(caller)
        else:
            self._serving[caller] = asyncio.Task(self._serve(self._worker, work, caller))

    async def _serve(self, worker: Worker, work: Work[Any], caller: Caller) -> None:
        try:
            value = await work(worker)
        except Exception as error:
            self.answer(caller, None, error)
        else:
            self.answer(caller, value, None)
        finally:
            self._serving.pop(caller, None)

    def answer(self, caller: Caller, value: Any, error: BaseException | None = None) -> None:
        if waiting := self._waiting.pop(caller, None):
            waiting[0](value, error)

    def _dismiss(self, caller: Caller) -> None:
        caller.on_gone = None
        self.answer(caller, None, self.failure or caller.turn_away(STOPPED))

    def _run(
        self, app: str, url: str | None, embedded: bool, lease: float, code: Code | None
    ) -> None:
        serving.host = self
        runner = asyncio.Runner(loop_factory=lambda: self.mailbox.loop)
        try:
            runner.get_loop()  # or a runner that never ran would leave the loop open
            with connect.database(url, embedded) as self.url:
                ours: Any = built_in.tools()
                known = Code({}, {})
                if code is not None:
                    tools: Any = code.tools  # which can still be added to
                    known = code._replace(tools=ChainMap(tools, ours))
                worker = self._assemble(app, self.url, lease, known)
                self.bus = Bus(self.ledger, worker.store, worker.tasks)
                for tool in ours.values():
                    tool.worker, tool.bus = worker, self.bus
                worker.effects.keeper = Keeper(self._workspaces, worker.store, worker.tasks, ours)
                _listen(worker.store, Journal(worker.store, worker.tasks).note)
                runner.run(self._main(worker, sweep=code is not None))
        except BaseException as error:
            if isinstance(error, Unavailable):
                error = Caller().turn_away(str(error))
            self.failure = error
        try:
            runner.close()  # only now, since whoever finds the loop closed is given `failure`
        finally:
            self.health.ended = True
            self.places.close()
            for caller in list(self._waiting):
                self._dismiss(caller)
            self.ended.set_result(None)

    def _connect(self, app: str, url: str, lease: float) -> Postgres:
        kept_by = witness.chosen()
        key, vault = _settings.key_source(), _settings.vault()
        return Postgres(url, key, app, lease, vault, kept_by, self._sends, self._lines)

    def _assemble(self, app: str, url: str, lease: float, code: Code) -> Worker:
        self.ledger = self._connect(app, url, lease)
        worker = Worker(app, self.ledger, code, lease, elapsed)
        worker.store.wakeups.channel = self.ledger.channel
        _listen(worker.store, lambda write, _: worker.store.wakeups.pass_on(write))
        return worker

    async def _main(self, worker: Worker, sweep: bool) -> None:
        try:
            await self.ledger.open()
            await worker.start(sweep)
            self._worker = worker
            self.health.start(self.url, self.ledger, worker)
            for work, caller in self._early:
                self._begin(work, caller)
            self._early.clear()
            worker.tasks.spawn(self._watch(worker))
            if sweep:
                self._begin_chores(worker)
            publisher = Publisher(worker.app, self.url, self._tools)
            worker.tasks.spawn(publisher.keep())
            self._open_inboxes(worker)
            await self._stop.wait()
            await self._drain(worker)
            if not self.ledger.failure:
                await publisher.finish()
                if sweep:
                    await self._free_workspaces(worker)
            await self._cancel_all()
            await self.ledger.close()
            await worker.lease.end()
        finally:
            worker.effects.keeper.close()
            await self.ledger.leave()
            for lender in self._lenders:
                lender.close()

    def _begin_chores(self, worker: Worker) -> None:
        worker.tasks.spawn(listings.keep(worker, self.ledger.tools, worker.code.tools))
        worker.tasks.spawn(worker.effects.keeper.keep())
        self.keep_indexing(worker)

    async def _drain(self, worker: Worker) -> None:
        if self.consumers:
            worker.dispatcher.stopping = True  # so that no work is taken while they end
        # Handlers first, since they need the runtime to end their transactions.
        await asyncio.gather(*(consumer.drain() for consumer in self.consumers.values()))
        self._stopping = True
        await worker.drain()

    def keep_indexing(self, worker: Worker) -> None:
        """Fills the search index in the background. To be called on the runtime's loop."""
        worker.tasks.spawn(Indexer(worker, self.ledger).keep())

    async def _free_workspaces(self, worker: Worker) -> None:
        await worker.effects.keeper.tidy_last()

    def _open_inboxes(self, worker: Worker) -> None:
        for destination in self._inboxes.keys() - self.consumers.keys():
            inbox = self._inboxes[destination]
            self._lenders.append(self._pool_for(inbox))
            recipient = inbox.recipient(self._lenders[-1])
            self.consumers[destination] = Consumer(self.bus, destination, recipient)
            if notices.is_destination(destination):
                worker.tasks.spawn(HoldNotifier(worker, self.bus, worker.app, self._inboxes).keep())

    def _pool_for(self, inbox: Inbox) -> HandlerPool:
        return HandlerPool(self.url, inbox.is_async, inbox.timeout)

    async def _cancel_all(self) -> None:
        await asyncio.sleep(0.01)  # callers whose outcome has just been recorded still get it
        while others := asyncio.all_tasks() - {asyncio.current_task()}:
            self.ledger.sever()
            for task in others:
                task.cancel()
            await asyncio.wait(others, timeout=WATCH_PAUSE)

    async def _watch(self, worker: Worker) -> None:
        """Tells callers when the database has been away for longer than they would wait."""
        away_since = None
        while True:
            await asyncio.sleep(WATCH_PAUSE)
            self.health.beat()
            self.places.tidy()
            if not self._stop.is_set():
                self._open_inboxes(worker)
            failure = self.ledger.failure
            if failure is None:
                away_since = None
                continue
            if away_since is None:
                log.warning("Nothing is sent until the ledger is back. %s", failure)
                away_since = elapsed()
            for caller, (_, since) in list(self._waiting.items()):
                if elapsed() - max(since, away_since) > caller.patience:
                    self.answer(caller, None, caller.turn_away(self._excuse(failure)))

    def _excuse(self, failure: Error) -> str:
        return str(failure)


def _listen(store: Store, listener: Callable[[Write, Draft], None]) -> None:
    """A write is durable by then, so its writer must not be told that it has failed."""

    def tell(write: Write, draft: Draft) -> None:
        try:
            listener(write, draft)
        except Exception:
            log.exception("A write could not be logged or counted.")

    store.listeners.append(tell)


def _send_back(back: Mailbox, future: Any, value: Any, error: BaseException | None) -> None:
    if asyncio._get_running_loop() is back.loop:
        _deliver(future, value, error)
    else:
        back.post(_deliver, future, value, error)


def _deliver(future: Any, value: Any, error: BaseException | None) -> None:
    if future.done():
        return
    if error is None:
        future.set_result(value)
    else:
        future.set_exception(error)
