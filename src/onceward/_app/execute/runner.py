"""The host of a worker, as the user's code needs it."""

import threading
from concurrent.futures import Future
from typing import Protocol

from ..._bus.session import BusHost
from .executors import Executors
from .mailbox import Mailbox


class Runner(BusHost, Protocol):
    places: Executors
    mailbox: Mailbox
    ended: Future[None]

    @property
    def stopping(self) -> bool: ...

    def stop(self) -> Future[None]: ...


class _Serving(threading.local):
    """On a runtime's own thread, its host. The app's may be a later one, or none, by then."""

    host: Runner


serving = _Serving()
