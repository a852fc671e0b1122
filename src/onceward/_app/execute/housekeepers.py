"""The long-lived threads and tasks of libraries that are known to send no request of a tool's.

A call may happen to start one. It would otherwise keep that call's scope, and keep the call from
ever ending. Nothing else tells such a helper from a request in flight: a daemon can be either.
"""

import asyncio
import threading
from typing import Any

# How the full name of the thread's class or target, or of the task's coroutine, begins.
_KNOWN = (
    "anyio._backends._asyncio.WorkerThread",  # its jobs are tracked one by one
    "logging.handlers.QueueListener.",
    "opentelemetry.sdk.",
    "psycopg_pool.",
    "tqdm._monitor.",
)


def has_thread(thread: threading.Thread) -> bool:
    code: Any = getattr(thread, "_target", None) or type(thread)
    return _is_known(getattr(code, "__module__", ""), code)


def has_task(task: "asyncio.Task[Any]") -> bool:
    frame = getattr(task.get_coro(), "cr_frame", None)
    return frame is not None and _is_known(frame.f_globals.get("__name__"), task.get_coro())


def _is_known(module: str | None, code: object) -> bool:
    return f"{module}.{getattr(code, '__qualname__', '')}".startswith(_KNOWN)
