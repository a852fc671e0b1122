"""Keeps the code of tests away from every app's own ledger."""

import contextlib
import threading
from collections.abc import Iterator
from contextvars import ContextVar
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary, WeakSet

from .._app import lifetime
from .._app.app import App
from .._core.errors import Invalid

if TYPE_CHECKING:
    from ._stand_in import StandIn

RIG_THREADS = "onceward-rig"  # how the names of a rig's own threads begin


owner: ContextVar["StandIn | None"] = ContextVar("onceward_trial", default=None)


class Guard:
    """That of one run of trials."""

    def __init__(self) -> None:
        self.host: StandIn | None = None
        self.refusal: Invalid | None = None  # kept, since whoever was refused may swallow it


guards: dict[App, Guard] = {}
_born_in_trials: WeakKeyDictionary[App, WeakSet[threading.Thread]] = WeakKeyDictionary()


@contextlib.contextmanager
def guarding(app: App) -> Iterator[None]:
    guard, before = Guard(), set(threading.enumerate())
    lifetime.stand_in = _route
    if guards.setdefault(app, guard) is not guard:
        raise Invalid(f"Another rig is running trials of the app {app.name}. Run one at a time.")
    try:
        yield
    finally:
        # In this order, so that those threads are never unguarded.
        _born_in_trials.setdefault(app, WeakSet()).update(set(threading.enumerate()) - before)
        del guards[app]


class _Diversion:
    """Leads each app that is used to a private ledger, whatever URL it was made with."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._own_urls: dict[App, str | None] = {}
        self._lock = threading.Lock()

    def admit(self, app: App) -> None:
        with self._lock:
            if app in self._own_urls:
                return
            if app._running and not app._running.failure:
                raise Invalid(
                    f"The app {app.name} was already running on another ledger when the test's "
                    "private one was opened. Nothing was sent. Open the ledger first, and use the "
                    "app elsewhere only inside `with app:`, which stops it again."
                )
            self._own_urls[app], app._url = app._url, self._url

    def end(self) -> None:
        """Stops the workers that no `with` has stopped, which would outlive their database."""
        for app in list(self._own_urls):
            if host := app._running:
                host.stop().result()
                app._running = None
        for app, url in self._own_urls.items():
            app._url = url


_diversions: dict[None, _Diversion] = {}  # at most one


@contextlib.contextmanager
def diverting(url: str) -> Iterator[None]:
    diversion = _Diversion(url)
    lifetime.stand_in = _route
    if _diversions.setdefault(None, diversion) is not diversion:
        raise Invalid("A private ledger is open already. A process can have one at a time.")
    try:
        yield
    finally:
        try:
            diversion.end()
        finally:
            _diversions.clear()


def _route(app: App) -> "StandIn | None":
    """Code that a trial started stays with its worker for good, even if it outlives the trial."""
    running = guards.copy()
    if host := owner.get():
        if host.app is app:
            return host
        raise _refusal(
            [guard for tested, guard in running.items() if tested is host.app],
            f"A trial of the app {host.app.name} used another app, {app.name}, which would run on "
            "its real ledger. Nothing was sent. Pass the app that the scenario uses.",
        )
    if app in running and (host := running[app].host):
        return host
    thread = threading.current_thread()
    if running:
        # Threads and executors lose the context, so any caller may be a trial's.
        raise _refusal(
            list(running.values()),
            f"The thread {thread.name} used the app {app.name} during a trial of "
            f"{', '.join(tested.name for tested in running)}, and would run on its real ledger. "
            "Nothing was sent. Pass the app that the scenario uses, and use no other meanwhile.",
        )
    if diversion := _diversions.get(None):
        diversion.admit(app)
        return None
    # A pool's thread may since have been given other work, which opening the app vouches for.
    is_open = app._entries > 0 and app._running
    if thread.name.startswith(RIG_THREADS) or (
        thread in _born_in_trials.get(app, ()) and not is_open
    ):
        raise Invalid(
            f"The thread {thread.name} is left over from a trial, and would run the app {app.name} "
            "on its real ledger. Nothing was sent. Have the scenario wait for its threads. If the "
            "real ledger is meant, use a new thread, or open the app first with `with app:`."
        )
    return None


def _refusal(failing: list[Guard], message: str) -> Invalid:
    for guard in failing:
        guard.refusal = guard.refusal or Invalid(message)
    return Invalid(message)
