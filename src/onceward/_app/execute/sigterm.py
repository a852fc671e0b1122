"""Where SIGTERM would end the process at once, it first lets the workers drain."""

import atexit
import os
import signal
import threading
from concurrent.futures import Future, wait
from contextvars import Context

from ..._tasks import start_thread
from .runner import Runner

_hosts: set[Runner] = set()
_ending: Future[None] | None = None


def drain_first(host: Runner) -> None:
    """A handler that the program or its server has set is left alone."""
    _hosts.add(host)
    # In the caller's context, the callback would keep its workflow in memory.
    Context().run(host.ended.add_done_callback, lambda _: _hosts.discard(host))
    if _ending:
        host.stop()
    elif _in_main_thread() and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
        signal.signal(signal.SIGTERM, _handle)


def release() -> None:
    """Gives the signal back once no worker is left."""
    if _in_main_thread() and _is_ours() and all(host.ended.done() for host in _hosts.copy()):
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def ending() -> Future[None] | None:
    """After SIGTERM, something to wait for until the process ends. It is never done."""
    return _ending


@atexit.register
def await_end() -> None:
    """Keeps a program that was told to end from going on, or from ending in another way."""
    if _ending:
        _ending.result()


def _handle(*_: object) -> None:
    """It must not wait, since tools in flight may be running on this thread's loop."""
    global _ending
    if not _is_ours():
        return  # a later handler passes the signal on, and ends the process in its own way
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    _ending = Future()
    _ending.set_running_or_notify_cancel()
    start_thread("onceward-sigterm", _drain_and_end)


def _drain_and_end() -> None:
    wait([host.stop() for host in _hosts.copy()])
    os.kill(os.getpid(), signal.SIGTERM)
    os._exit(128 + signal.SIGTERM)  # a container's first process is spared that signal


def _is_ours() -> bool:
    return signal.getsignal(signal.SIGTERM) is _handle


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _forget() -> None:
    global _ending
    _ending = None
    _hosts.clear()
    release()


os.register_at_fork(after_in_child=_forget)
