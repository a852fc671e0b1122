"""Keeps the streams of much-shared keys in memory between the workflows that use them."""

import asyncio
from contextvars import Context

from ..._core.effect.key import Key
from ..stream import Stream

MANY = 16  # sharers, each of whom has added a record that would be read again
KEPT_FOR = 60.0  # and no longer: a worker would take it for a loss if a prune forgot the key


class SharedKeys:
    def __init__(self) -> None:
        self._kept: dict[Stream[Key], asyncio.TimerHandle] = {}

    def joined(self, stream: Stream[Key]) -> None:
        """A workflow has just recorded its share in the key's latest effect."""
        if (effect := stream.state.latest) and len(effect.members) >= MANY:
            if timer := self._kept.get(stream):
                timer.cancel()
            self._kept[stream] = asyncio.get_running_loop().call_later(
                KEPT_FOR, self._kept.pop, stream, context=Context()
            )
