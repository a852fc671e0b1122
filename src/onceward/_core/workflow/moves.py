"""What the rule for a commit can tell its driver to do."""

from dataclasses import dataclass

from ..isolation.read_set import Dependency
from ..records.types import Json
from .state import Staged, WorkflowHold


@dataclass
class AwaitOutcomes:
    """Wait until no effect is in flight, and read everything anew."""


@dataclass
class ReadAnew:
    """Its circle has moved since the outlook was read."""


@dataclass
class ReadOthers:
    """Read the workflows that this one depends on, and decide again with the outlook."""


@dataclass
class ReadKeys:
    """Read these keys, and decide again."""

    names: list[str]


@dataclass
class AwaitOther:
    """Wait until another workflow has ended, or has had its turn in their circle."""

    dependency: Dependency


@dataclass
class Uphold:
    """Record that all which it depends on has survived."""


@dataclass
class AskApproval:
    """Record these effects without sending them, so that a person can decide on them."""

    items: dict[str, Staged]


@dataclass
class AwaitApproval:
    effect_id: str


@dataclass
class Release:
    """Send one effect, and see it through to its outcome."""

    slot: str
    item: Staged
    send_by: float | None = None  # after which a reservation would be too near its end


@dataclass
class Hold:
    """Suspend the workflow until a person decides."""

    hold: WorkflowHold


@dataclass
class Abort:
    cause: Json


@dataclass
class BackOut:
    """Abort, unless a partner in its circle has gone ahead meanwhile."""

    cause: Json


@dataclass
class Commit:
    """Record the commit, together with that of its partners."""


Read = ReadAnew | ReadOthers | ReadKeys
Wait = AwaitOutcomes | AwaitOther | AwaitApproval
Move = Read | Wait | Uphold | AskApproval | Release | Hold | Abort | BackOut | Commit
