"""The one way from a door into the runtime.

The library, the gateway and the adapters say what they want through a session, and import nothing
else of the runtime but its ports. A session's methods give commands, which any thread can run.
"""

from ..admin.status_queries import Status
from ..workflow.parts import EnteredPart
from ..workflow.run import Run
from ..workflow.staging import Unreleased
from .commands import Command, Host, Work
from .workflows import Session, WorkflowSession

__all__ = [
    "Command",
    "EnteredPart",
    "Host",
    "Run",
    "Session",
    "Status",
    "Unreleased",
    "Work",
    "WorkflowSession",
]
