"""The workflows that a gateway's client has begun, so that any gateway knows of them."""

from typing import ClassVar

from ..records.plain import Changes, Plain
from ..records.types import Fact, Json

WORKFLOW = "onceward_workflow"  # the argument that puts a call in a workflow
OPEN_BLOCKS = "series:open:"  # starts the name of such a stream


class OpenBlocks(Plain):
    """Its last record has them all. Some may have ended since."""

    ids: tuple[str, ...] = ()

    def _on_listed(self, body: dict[str, Json], fact: Fact) -> None:
        self.ids = tuple(body["ids"])

    CHANGES: ClassVar[Changes] = {"listed": _on_listed}
