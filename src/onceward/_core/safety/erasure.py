"""The record of an erasure: who asked for it, and which streams it took. Never for what text."""

from typing import ClassVar

from ..records.plain import Changes, Plain
from ..records.types import Fact, Json

ERASURE = "erasure:"  # starts the name of such a stream


class Erasure(Plain):
    by = ""
    streams: tuple[str, ...] = ()  # that it is to empty
    is_done = False

    def _on_erasing(self, body: dict[str, Json], fact: Fact) -> None:
        self.by, self.streams = body["by"], tuple(body["streams"])

    def _on_erased(self, body: dict[str, Json], fact: Fact) -> None:
        self.is_done = True

    CHANGES: ClassVar[Changes] = {"erasing": _on_erasing, "erased": _on_erased}
