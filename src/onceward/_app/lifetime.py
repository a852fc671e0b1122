"""The part of an app that starts its worker on first use, and stops it."""

import asyncio
import atexit
import multiprocessing.util
import os
import sys
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from contextvars import Context
from typing import TYPE_CHECKING, Any, Self, cast

from .._runtime.ports import Code, Scheduled
from .._runtime.session import Session
from . import tool, workflow
from .declare.cells import Cell, replaced
from .declare.version import Version
from .execute import (
    django_hooks,
    idleness,
    loop_hooks,
    process_hooks,
    sigterm,
    thread_hooks,
    unawaited,
)
from .inbox import Inbox
from .scope import InHandler, scope

if TYPE_CHECKING:
    from .._ops.monitoring.health import Health
    from .._ops.monitoring.metrics import Meter
    from .host import Host

# Set by `onceward.testing` and by a replay, to keep their code from every app's own worker.
stand_in: "Callable[[Any], Host | None] | None" = None


class Lifetime:
    def __init__(self, name: str, url: str | None, embedded: bool, lease: float) -> None:
        self.name = name
        self._url = url
        self._embedded = embedded
        self._lease = lease
        self._tools: dict[str, tool.Declared] = {}
        self._workflows: dict[str, workflow.Declared] = {}
        self._schedules: dict[str, Scheduled] = {}
        self._inboxes: dict[str, Inbox] = {}
        self._version = Version()
        self._steps_with_secrets: set[str] = set()
        self._lock = threading.Lock()
        self._running: Host | None = None
        self._health: Health | None = None  # of the latest worker, also while that drains
        self._entries = 0
        self._meters: list[Meter] = []
        self._cell = Cell.here()
        self._is_replaced = False
        _apps.add(self)
        django_hooks.install()

    def why_not_ready(self) -> str | None:
        """None while its worker can take work. It answers at once, and starts nothing."""
        return self._health.why_not_ready() if self._health else "The worker is not running."

    def export_metrics(self, registry: Any = None) -> None:
        """Adds its metrics to a Prometheus registry, by default that of the process."""
        from .._ops.monitoring.metrics import meter_of

        with self._lock:
            if (meter := meter_of(registry)) not in self._meters:
                self._meters.append(meter)
                meter.watch(self.name, lambda: self._health)
                if self._running:
                    self._running.listen(meter)

    def _host(self) -> "Host":
        """The running worker, started if need be."""
        if isinstance(inside := scope.get(), InHandler) and inside.handling.inbox.app is self:
            # Also while that waits for its handlers, to stop.
            return cast("Host", inside.handling.host)
        if stand_in and (host := stand_in(self)):
            return host
        host = self._running
        if host is None or host.failure:
            # Imported late, so that declaring tools does not load the database driver.
            from .host import Host

            with self._lock:
                host = self._running
                if self._is_replaced:
                    raise replaced(f"The app {self.name}")
                if host is None or host.failure:
                    host = Host(
                        self.name,
                        self._url,
                        self._embedded,
                        self._lease,
                        self._code(),
                        inboxes=self._inboxes,
                    )
                    self._running, self._health = host, host.health
                    _stop_at_exit(host)
                    sigterm.drain_first(host)
                    for meter in self._meters:
                        host.listen(meter)
        return host

    def _replace_earlier_apps(self) -> None:
        """An app that a cell has made before must not take work with the code that it had."""
        for app in list(_apps):
            if app.name == self.name and self._cell.replaces(app._cell):
                app._is_replaced = True
                app._retire()

    def _restart(self) -> None:
        """Code that a cell has replaced takes over as in a deploy."""
        if (old := self._retire()) and not old.failure:
            places = self._host().places
            places.plain, places.home = old.places.plain, old.places.home

    def _retire(self) -> "Host | None":
        """It does not wait, since the calls in flight may be running on this thread's loop."""
        with self._lock:
            host, self._running = self._running, None
        if host:
            host.stop()
        return host

    def _code(self) -> Code:
        steps = self._steps_with_secrets
        return Code(self._tools, self._workflows, self._version, steps, self._schedules)

    def _session(self) -> Session:
        return Session(self._host())

    def _enter(self) -> "Host":
        host = stand_in(self) if stand_in else None  # first, so that a refusal counts no entry
        with self._lock:
            self._entries += 1
        return host or self._host()

    def _leave(self) -> "Future[None] | None":
        with self._lock:
            self._entries -= 1
            if self._entries > 0 or self._running is None:
                return None
            host, self._running = self._running, None
        return host.stop()

    async def __aenter__(self) -> Self:
        host = self._enter()
        try:
            host.places.home = host.places.home or host.places.mailbox()
            await Session(host).started()
        except BaseException:
            self._leave()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        if stopped := self._leave():
            await asyncio.wrap_future(stopped)
            sigterm.release()
        if ending := sigterm.ending():
            await asyncio.wrap_future(ending)

    def __enter__(self) -> Self:
        host = self._enter()
        host.places.plain = True
        try:
            Session(host).started().wait()
        except BaseException:
            self._leave()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        if stopped := self._leave():
            stopped.result()
            sigterm.release()
        sigterm.await_end()


_apps: weakref.WeakSet[Lifetime] = weakref.WeakSet()
_started: set["Host"] = set()  # until they have ended
_inherited: list["Host"] = []


def _stop_at_exit(host: "Host") -> None:
    """The children of multiprocessing and of Celery end without running `atexit`."""
    if not _started and multiprocessing.parent_process():
        multiprocessing.util.Finalize(None, _stop_all, exitpriority=100)
    if celery := sys.modules.get("celery.signals"):
        celery.worker_process_shutdown.connect(_stop_all)
    _started.add(host)
    # In the caller's context, the callback would keep its workflow in memory.
    Context().run(host.ended.add_done_callback, lambda _: _started.discard(host))


@atexit.register
def _stop_all(**_: object) -> None:
    for stopped in [host.stop() for host in _started.copy()]:
        stopped.result()


def _forget_all() -> None:
    """A forked child has none of its parent's threads, and must leave its connections alone."""
    for app in _apps:  # also one that another thread was just starting, under its lock
        app._running, app._lock, app._entries = None, threading.Lock(), 0
        app._health = None
    _inherited.extend(_started)
    _started.clear()


os.register_at_fork(after_in_child=_forget_all)

# On import, since a tenant travels with threads before any worker has started.
thread_hooks.install()
process_hooks.install()
loop_hooks.install()
idleness.install()
unawaited.install()
