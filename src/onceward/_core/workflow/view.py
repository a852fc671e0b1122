"""A workflow together with its effects: all that the rules for its end look at."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from ..effect.key import Key
from ..effect.state import Effect
from .state import Workflow


class View(Protocol):
    """As last read. Asking it for something reads nothing from the ledger."""

    @property
    def workflow(self) -> Workflow: ...

    def effect(self, effect_id: str, /) -> Effect: ...

    def key_state(self, name: str, /) -> Key:
        """Empty, if nothing of that key has been read."""


class Snapshot(NamedTuple):
    """The view of a workflow in a state that it need not be in yet."""

    workflow: Workflow
    key_state: Callable[[str], Key]

    def effect(self, effect_id: str, /) -> Effect:
        return self.key_state(effect_id[:32])[effect_id]
