"""Side effects that happen once, or are held until there is proof."""

from ._app.app import App
from ._app.block import Block
from ._app.checks import Staged
from ._app.declare.tool_types import Tool
from ._app.inbox import Message
from ._app.records_hook import Listed
from ._app.replies import ABSENT, PARTIAL, PENDING
from ._app.scope import Attempt, current
from ._app.tenants import SHARED, tenant
from ._app.workflow import Workflow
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
    "Conflict",
    "Decision",
    "Error",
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
    "Staged",
    "Stale",
    "Status",
    "Tool",
    "Unavailable",
    "Unsafe",
    "Workflow",
    "current",
    "tenant",
]
