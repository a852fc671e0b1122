"""Resources as this process knows them. Any worker can move one on: that takes no code."""

import math

from ..._core.effect import sharing, steps
from ..._core.effect.key import Key
from ..._core.isolation.resource import CALL, Claim, Resource
from ..._core.records import on_effect
from ..._core.records.identity import Request, resource_stream
from ..._core.records.types import Record
from ..store import Store
from ..stream import Draft, Stream
from .dispatch import Dispatcher

REMEMBERED = 1000  # resources, whose streams are long and would otherwise be read anew
LONGEST_LOOK = 2.0


class Resources:
    def __init__(self, app: str, store: Store, dispatcher: Dispatcher) -> None:
        self._app = app
        self._store = store
        self._dispatcher = dispatcher
        self._recent: dict[str, Stream[Resource]] = {}

    def stream(self, name: str) -> Stream[Resource]:
        stream = self._recent.pop(name, None) or self._store.named(resource_stream(self._app, name))
        self._recent[name] = stream
        if len(self._recent) > REMEMBERED:
            del self._recent[next(iter(self._recent))]
        return stream

    def queued(self, name: str, party: str, group: str | None, began: float) -> Record:
        body = {"app": self._app, "resource": name, "by": party, "group": group, "began": began}
        return Record("queued", "", body)

    def queue_call(self, draft: Draft, request: Request, joining: Record) -> Record:
        """Queues a call outside any workflow. Its effect is parked unless it is first in line."""
        name, party = request.resource or "", CALL + joining.effect_id
        stream = self.stream(name)
        if party not in draft.state(stream).holders:
            draft.add(
                stream, self.queued(name, party, request.contract.commutes, draft.now.earliest)
            )
        if party not in draft.state(stream).holders:
            return sharing.parked(joining)
        draft.add(stream, Record("wrote", joining.effect_id, {"by": party}))
        return joining

    async def tend(self, stream: Stream[Resource]) -> None:
        """For a resource that the sweep found due."""
        await self._store.refresh([stream])
        clear = await self.tidy(stream)
        if stream.state.row().due_at is None:
            return await self._store.reindex(stream)
        now = self._store.lease.now().earliest
        again = now + min(steps.BACKOFF.lasting(now - stream.state.changed), LONGEST_LOOK)
        await self._store.ledger.postpone(stream.name, min(clear, again), None)

    async def tidy(self, stream: Stream[Resource]) -> float:
        """Starts calls whose turn has come, and ends the claims that only outlasted an effect.

        Returns the earliest time at which another of those is known to end.
        """
        while claims := stream.state.lingering:
            keys = {id: self._store.key(id) for claim in claims.values() for id in claim.lingers}
            head = stream.head
            await self._store.refresh([stream, *keys.values()])
            if stream.head != head:
                continue

            def decide(
                draft: Draft, head: object = head, keys: dict[str, Stream[Key]] = keys
            ) -> float | None:
                if stream.head != head:
                    return None  # the effects must be read after the claims that name them
                claims = stream.state.lingering.items()
                ends = [_move_on(draft, stream, party, claim, keys) for party, claim in claims]
                return None if draft.states else min(ends)

            clear = await self._store.change([stream, *set(keys.values())], decide, fenced=False)
            for key in keys.values():
                if key.local and key.state.busy:
                    self._dispatcher.drive(key)
            if clear is not None:
                return clear
        return math.inf


def _move_on(
    draft: Draft, stream: Stream[Resource], party: str, claim: Claim, keys: dict[str, Stream[Key]]
) -> float:
    times = []
    for id in claim.lingers:
        effect = draft.state(keys[id])[id]
        if party.startswith(CALL):
            calls = [] if effect.resolved else steps.queued_calls(effect)
            for call in calls:
                draft.add(keys[id], on_effect.JOINED(id, {"by": call}))
            if not claim.wrote and (calls or not effect.at_rest):
                draft.add(stream, Record("wrote", id, {"by": party}))
        times.append(steps.frees_resource_at(draft.state(keys[id])[id]))
    clear = max(math.inf if time is None else time for time in times)
    if clear <= draft.now.earliest:
        draft.add(stream, Record("ended", "", {"by": party, "lingers": []}))
    return clear
