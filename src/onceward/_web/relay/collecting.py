"""Fetches the replies to asks that another site has taken.

The asking site comes for them, so a reply needs no address and no right of its own.
"""

from collections.abc import Awaitable, Callable

from ..._bus.bus import Bus, Claim
from ..._bus.consumer import Failure
from ..._core.messaging.message import Letter
from ..._core.messaging.reply import LOOKS
from ...client import Client
from ...client._replies import Word
from .pace import Pace, Setback, trying


class Collector:
    def __init__(
        self, client: Client, pace: Pace, timeout: float, far_key: Callable[[Letter], str]
    ) -> None:
        self._client, self._pace, self._timeout, self._far_key = client, pace, timeout, far_key

    async def collect(self, bus: Bus, claim: Claim) -> Awaitable[object]:
        try:
            word = await self._look(claim.message.letter)
        except Setback:
            word = None
        if word is None:
            return bus.index.give_back([claim.stream], claim.epoch)
        if word.state == "done":
            return bus.complete(claim, said=word.said)
        if word.state == "discarded":
            return bus.discard(claim)
        if word.state == "absent":
            raise Failure("the far site's word that it no longer has it, as after a restore")
        pause = LOOKS.lasting(bus.lease.now().earliest - claim.message.changed)
        return bus.index.come_back(claim.stream, claim.epoch, pause)

    async def _look(self, letter: Letter) -> Word | None:
        async with self._pace.turn():
            if self._pace.interrupted.is_set():
                return None
            async with trying(self._timeout):
                return await self._client._replies.look(letter.destination, self._far_key(letter))
