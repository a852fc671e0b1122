"""A write while its request is under way, as the half that speaks MCP sees it."""

from contextvars import ContextVar
from typing import Protocol


class Ongoing(Protocol):
    def note_progress(self) -> None:
        """The server is still at work, so the timeout starts again."""

    def note_rejection(self) -> None:
        """The reply, an error, provably came before the tool ran."""

    async def pause(self) -> None:
        """The client is being asked. Meanwhile the timeout rests, and other writes go ahead."""

    async def resume(self) -> None:
        """Returns once another round may leave. Raises an `Error` if none may."""


# Set around a write's `Send`, which passes through the gate as a plain function.
ongoing: ContextVar[Ongoing | None] = ContextVar("ongoing", default=None)
