"""The one way from a door into the runtime.

Every door says what it wants through a session, and imports nothing else of the runtime but its
ports. A session's methods give commands, which any thread can run.
"""

from ..admin.seen import Changed, Seen
from ..admin.status_queries import Status
from ..workflow.parts import EnteredPart
from ..workflow.run import Run
from ..workflow.staging import Unreleased
from ..workflow.waits import Wanted
from .commands import Command, Host, Work
from .workflows import Session, WorkflowSession

__all__ = [
    "Changed",
    "Command",
    "EnteredPart",
    "Host",
    "Run",
    "Seen",
    "Session",
    "Status",
    "Unreleased",
    "Wanted",
    "Work",
    "WorkflowSession",
]
