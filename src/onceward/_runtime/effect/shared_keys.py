"""Keeps the streams of much-shared keys in memory between their uses, and restates them."""

import asyncio
from contextvars import Context

from ..._core.effect import sharers
from ..._core.effect.key import Key
from ..._core.records.identity import workflow_stream
from ..._tasks import Tasks
from ..store import Store
from ..stream import Draft, Stream

MANY = 16  # sharers, each of whom has added a record that would be read again
KEPT_FOR = 60.0  # and no longer: a worker would take it for a loss if a prune forgot the key
READ_AT_ONCE = 50  # workflows: the loop does nothing else while it verifies them


class SharedKeys:
    def __init__(self, store: Store, tasks: Tasks) -> None:
        self._store, self._tasks = store, tasks
        self._kept: dict[Stream[Key], asyncio.TimerHandle] = {}
        self.restating: set[Stream[Key]] = set()

    def joined(self, stream: Stream[Key]) -> None:
        """A workflow has just recorded its share in the key's latest effect."""
        if not (effect := stream.state.latest):
            return
        if len(effect.members) >= MANY:
            if timer := self._kept.get(stream):
                timer.cancel()
            self._kept[stream] = asyncio.get_running_loop().call_later(
                KEPT_FOR, self._kept.pop, stream, context=Context()
            )
        if sharers.is_due(stream.state, stream.head.log_id) and stream not in self.restating:
            self.restating.add(stream)
            task = self._tasks.spawn(self._restate(stream, effect.id))
            task.add_done_callback(lambda _: self.restating.remove(stream))

    async def _restate(self, stream: Stream[Key], effect_id: str) -> None:
        store, quarantine = self._store, self._store.quarantine_seen
        keepers = await self._keepers(stream.state, effect_id)

        def decide(draft: Draft) -> None:
            if store.quarantine_seen == quarantine:  # a restore may have taken a commit back
                key, length = draft.state(stream), stream.head.log_id
                draft.add(stream, sharers.record(key, length, effect_id, keepers, store.ledger.id))

        await store.change([stream], decide)

    async def _keepers(self, key: Key, effect_id: str) -> set[str]:
        ids, keepers = sharers.of_latest(key), set[str]()
        for start in range(0, len(ids) if len(ids) > sharers.LISTED else 0, READ_AT_ONCE):
            page = ids[start : start + READ_AT_ONCE]
            streams = {id: self._store.workflow(workflow_stream(key.app, id)) for id in page}
            await self._store.read(streams.values())
            sound = ((id, one.state) for id, one in streams.items() if not one.fault)
            keepers |= {id for id, state in sound if sharers.keeps_for_good(state, effect_id)}
        return keepers
