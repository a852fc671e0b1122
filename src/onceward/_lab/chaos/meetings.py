"""Lets two workflows wait for each other, so that they overlap however fast the host is."""

import asyncio
import time


class Meetings:
    """`met` has the places at which the second came while the first still waited."""

    def __init__(self) -> None:
        self.met: list[str] = []
        self._first: dict[str, tuple[str, float, asyncio.Future[None]]] = {}

    async def attend(self, place: str, who: str, patience: float) -> None:
        """Patience counts from the first arrival, so a workflow that runs again waits no longer."""
        now = time.monotonic()
        first, leaves, joined = self._first.setdefault(
            place, (who, now + patience, asyncio.Future())
        )
        if joined.done():
            return
        if who == first:
            await asyncio.wait([joined], timeout=max(leaves - now, 0))
            return
        joined.set_result(None)
        if now < leaves:
            self.met.append(place)
