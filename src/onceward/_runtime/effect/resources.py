"""Resources as this process knows them. Any worker can move one on: that takes no code."""

import asyncio
import math

from ..._core.effect import sharing, steps
from ..._core.effect.key import Key
from ..._core.isolation.resource import CALL, Claim, Resource
from ..._core.records import on_effect, restated
from ..._core.records.identity import Request, resource_stream
from ..._core.records.types import Record
from ..._tasks import Tasks
from ..store import Store
from ..stream import Draft, Stream
from .dispatch import Dispatcher

REMEMBERED = 1000  # resources, which would otherwise take a read for each use
LONGEST_LOOK = 2.0


class Resources:
    def __init__(self, app: str, store: Store, dispatcher: Dispatcher) -> None:
        self._app = app
        self._store = store
        self._dispatcher = dispatcher
        self._recent: dict[str, Stream[Resource]] = {}
        self._tidying: dict[Stream[Resource], asyncio.Task[float]] = {}
        self._to_tidy: dict[Stream[Resource], asyncio.Task[float]] = {}  # once that is over
        self.tasks = Tasks()

    def stream(self, name: str) -> Stream[Resource]:
        stream = self._recent.pop(name, None) or self._store.named(resource_stream(self._app, name))
        self._recent[name] = stream
        if len(self._recent) > REMEMBERED:
            del self._recent[next(iter(self._recent))]
        return stream

    def add(self, draft: Draft, stream: Stream[Resource], record: Record) -> None:
        """Adds a record, and after it a restatement if one is due.

        That is also when it tidies a group's claims, which would pile up while nobody waits.
        """
        draft.add(stream, record)
        if (resource := draft.state(stream)).is_due_to_restate():
            draft.add(stream, restated.record(resource.stored(), self._store.ledger.id))
            self.tasks.spawn(self.tidy(stream))

    def queued(self, name: str, party: str, group: str | None, began: float) -> Record:
        body = {"app": self._app, "resource": name, "by": party, "group": group, "began": began}
        return Record("queued", "", body)

    def queue_call(self, draft: Draft, request: Request, joining: Record) -> Record:
        """Queues a call outside any workflow. Its effect is parked unless it is first in line."""
        name, party = request.resource or "", CALL + joining.effect_id
        stream = self.stream(name)
        if party not in draft.state(stream).holders:
            queued = self.queued(name, party, request.contract.commutes, draft.now.earliest)
            self.add(draft, stream, queued)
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

        Returns the earliest time at which another of those is known to end. All who ask while
        the resource is being tidied share the next round.
        """
        if not stream.state.lingering:
            return math.inf
        if stream not in self._to_tidy:
            self._to_tidy[stream] = self.tasks.spawn(self._tidy_next(stream))
        return await asyncio.shield(self._to_tidy[stream])

    async def _tidy_next(self, stream: Stream[Resource]) -> float:
        if under_way := self._tidying.get(stream):
            await asyncio.wait([under_way])
        self._tidying[stream] = self._to_tidy.pop(stream)
        try:
            return await self._tidy(stream)
        finally:
            del self._tidying[stream]

    async def _tidy(self, stream: Stream[Resource]) -> float:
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
                ends = [self._move_on(draft, stream, *claim, keys) for claim in claims]
                return None if draft.states else min(ends)

            clear = await self._store.change([stream, *set(keys.values())], decide, fenced=False)
            for key in keys.values():
                if key.local and key.state.busy:
                    self._dispatcher.drive(key)
            if clear is not None:
                return clear
        return math.inf

    def _move_on(
        self,
        draft: Draft,
        stream: Stream[Resource],
        party: str,
        claim: Claim,
        keys: dict[str, Stream[Key]],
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
            self.add(draft, stream, Record("ended", "", {"by": party, "lingers": []}))
        return clear
