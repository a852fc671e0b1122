"""Side effects that happen once, or are held until there is proof.

Importing this package wraps some methods, so that threads, tasks and processes belong to the work
that starts them. Outside Onceward's scopes and any tenant, each calls the original with the same
arguments.

- threading: `Thread.start`.
- concurrent.futures: `submit` of both executors, and `add_done_callback`, `result` and `exception`
  of `Future`.
- multiprocessing: `Process.start`, a pool's constructor and the methods that give it work, and
  `get` and `successful` of its results.
- warnings: the warning for a coroutine that was never awaited.
- subprocess: the constructor of `Popen`.
- asyncio: `BaseEventLoop.call_soon_threadsafe`, and entering and leaving a `Timeout`.
- anyio, if it is installed, once a worker starts: `run_sync_in_worker_thread` of its asyncio
  backend.
"""

from ._app.app import App
from ._app.block import Block
from ._app.checks import Earlier, Flow, Staged
from ._app.declare.tool_types import Tool
from ._app.inbox import Message
from ._app.records_hook import Listed
from ._app.replies import ABSENT, PARTIAL, PENDING
from ._app.scope import Attempt, current
from ._app.tenants import SHARED, tenant
from ._app.workflow import Workflow
from ._app.workspace import Snapshot, Workspace
from ._core.dedup.decided import Decision
from ._core.errors import (
    Aborted,
    Conflict,
    Error,
    Held,
    Invalid,
    Misconfigured,
    NotSent,
    Refused,
    Stale,
    Unavailable,
    Unsafe,
)
from ._core.safety.holds import Hold
from ._core.workflow.awaited import Signal, Wait
from ._core.workflow.flow import Change
from ._core.workflow.schedule import Cron
from ._ops.find.found import Found, Match
from ._runtime.admin.status_queries import Status

__all__ = [
    "ABSENT",
    "PARTIAL",
    "PENDING",
    "SHARED",
    "Aborted",
    "App",
    "Attempt",
    "Block",
    "Change",
    "Conflict",
    "Cron",
    "Decision",
    "Earlier",
    "Error",
    "Flow",
    "Found",
    "Held",
    "Hold",
    "Invalid",
    "Listed",
    "Match",
    "Message",
    "Misconfigured",
    "NotSent",
    "Refused",
    "Signal",
    "Snapshot",
    "Staged",
    "Stale",
    "Status",
    "Tool",
    "Unavailable",
    "Unsafe",
    "Wait",
    "Workflow",
    "Workspace",
    "current",
    "tenant",
]
