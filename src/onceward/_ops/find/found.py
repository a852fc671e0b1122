"""What a search gives."""

from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from ..._core.workflow.awaited import Signal, Wait


@dataclass(frozen=True, slots=True)
class Match:
    """A workflow or an effect, as its verified records tell it. Secrets are masked."""

    kind: str
    """Either workflow or effect."""
    app: str
    id: str
    state: str
    started: datetime
    tool: str | None
    """For a workflow, the name of its function."""
    key: str | None
    tenant: str | None
    args: Any = field(hash=False)
    workflow_ids: tuple[str, ...] = ()
    """The workflows that it is a part of."""
    matched: tuple[str, ...] = ()
    """Where it has the value, such as `key` or `result.card.id`."""
    waits: tuple[Wait, ...] = ()
    signals: tuple[Signal, ...] = ()
    """Those that it has not taken."""
    version: int | None = None
    """Of a workflow function, when this work began."""


@dataclass(frozen=True, slots=True)
class Found:
    """The newest matches, and all that they may lack. Each count stops at 10,000."""

    matches: tuple[Match, ...]
    more: bool = False
    """Whether there are more matches than the limit."""
    unsearched: int = 0
    """Workflows and keys that are not in the index yet, and were too many to read."""
    unverified: int = 0
    """Those that could not be searched, as a record does not verify."""
    partial: int = 0
    """Those with more values than the index takes, of which the rest were not searched."""

    @property
    def complete(self) -> bool:
        """Whether there can be no other match."""
        return not (self.more or self.unsearched or self.unverified or self.partial)
