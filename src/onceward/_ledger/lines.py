"""A worker's connections."""

from typing import NamedTuple, Self

from .channel import Channel
from .connection import Line

SHORTEST_TIMEOUT = 5.0


class Lines(NamedTuple):
    """Four, so that neither a commit nor a read can delay the lease's renewal.

    The channel makes a fifth, but only to listen for wake-ups.
    """

    writes: Line
    aside: Line
    reads: Line
    leases: Line
    channel: Channel

    @classmethod
    def own(cls, url: str, lease: float) -> Self:
        writes, aside, reads, notices = (Line(url, max(lease, SHORTEST_TIMEOUT)) for _ in range(4))
        return cls(writes, aside, reads, Line(url, max(lease / 3, 1.0)), Channel(notices, aside))

    def sever(self) -> None:
        for line in (*self[:4], self.channel.line):
            line.sever()

    async def close(self) -> None:
        for line in (*self[:4], self.channel.line):
            await line.close()
