"""Pauses a tool whose outcomes keep coming back unknown, and resumes it when one is known."""

import contextlib
import logging

from ..._core.effect.key import Key
from ..._core.effect.state import Effect
from ..._core.errors import Conflict, Held, Unavailable
from ..._core.records import on_effect
from ..._core.records.types import Now
from ..._core.safety import brakes
from ..._core.safety.brakes import Pause
from ..store import Store
from ..stream import Draft, Stream

log = logging.getLogger("onceward")

LONGEST_SLEEP = 30.0  # of an effect that waits for its tool, in case it misses being woken


class CircuitBreaker:
    """Each process counts for itself. A pause, once recorded, binds them all."""

    def __init__(self, store: Store) -> None:
        self.unknowns: dict[tuple[str, str], int] = {}  # effects in a row, by app and tool
        self._store = store

    async def count(self, key: Key, effect: Effect, seen: str) -> None:
        """Takes what a call or a lookup has just shown of the effect."""
        with contextlib.suppress(Held, Unavailable):  # the outcome is durable all the same
            await self._count(key, effect, seen)

    async def _count(self, key: Key, effect: Effect, seen: str) -> None:
        tool, most = (key.app, effect.contract.tool), effect.contract.pause_after
        paused = tool in self._store.brakes.state.paused
        if seen in ("confirmed", "refused"):
            self.unknowns.pop(tool, None)
            if paused:
                await self.resume(*tool, None)
        elif seen == "unknown" and most and len(effect.doubts) == 1 and not paused:
            self.unknowns[tool] = self.unknowns.get(tool, 0) + 1
            if self.unknowns[tool] >= most:
                await self._pause(*tool, self.unknowns.pop(tool))

    async def _pause(self, app: str, tool: str, unknowns: int) -> None:
        stream = self._store.brakes

        def decide(draft: Draft) -> bool:
            if new := (app, tool) not in draft.state(stream).paused:
                pause = Pause(draft.now.earliest, unknowns, 0.0)
                draft.add(stream, brakes.paused(app, tool, pause, draft.now))
            return new

        if await self._store.change([stream], decide, fenced=False):
            message = "%s is paused: the outcomes of %d effects in a row are unknown."
            log.warning(message, tool, unknowns, extra={"tool": tool})

    async def resume(self, app: str, tool: str, by: str | None) -> None:
        """`by` is a person, or None where the provider has answered again."""
        stream = self._store.brakes

        def decide(draft: Draft) -> bool:
            if paused := (app, tool) in draft.state(stream).paused:
                draft.add(stream, brakes.resumed(app, tool, by))
            elif by:
                raise Conflict(f"The tool {tool} of {app} is not paused.")
            return paused

        if await self._store.change([stream], decide, fenced=False):
            log.info("%s is no longer paused.", tool, extra={"tool": tool})
            await self._store.ledger.wake_deferred(app)

    def holds_back(self, app: str, effect: Effect, now: Now) -> bool:
        pause = self._store.brakes.state.paused.get((app, effect.contract.tool))
        return pause is not None and not effect.doubts and pause.trial_at > now.earliest

    def admit(self, draft: Draft, stream: Stream[Key], effect: Effect) -> float | None:
        """None if the effect may be sent, perhaps as the trial. Else when to ask again.

        A repeat of an attempt that is in doubt always may: it is what brings the proof.
        """
        app, contract = draft.state(stream).app, effect.contract
        pause = draft.state(self._store.brakes).paused.get((app, contract.tool))
        if pause is None or effect.doubts:
            return None
        if pause.trial_at <= draft.now.earliest:
            going_on = brakes.paused(app, contract.tool, pause, draft.now, contract.timeout)
            draft.add(self._store.brakes, going_on)
            return None
        if not effect.deferred:
            draft.add(stream, on_effect.DEFERRED(effect.id, {}))
        return min(pause.trial_at, draft.now.earliest + LONGEST_SLEEP)
