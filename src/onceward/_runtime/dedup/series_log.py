"""One server's series as this process has read it, with the effects that it names."""

import contextlib
from collections.abc import Callable, Iterable, Mapping

from ..._core.dedup import admission, doubts, series
from ..._core.dedup.series import Arrival, Series, SeriesEntry, Sighting
from ..._core.effect.key import Key
from ..._core.effect.state import Effect
from ..._core.records.identity import digest
from ..._core.records.types import Now, Record
from ..effect.dispatch import Dispatcher
from ..store import Store
from ..stream import Draft, Stream
from . import named_effects
from .named_effects import Overtaken

Change = Callable[
    [Series, Now], Mapping[str, SeriesEntry]
]  # gives the entries that are to be replaced


class SeriesLog:
    def __init__(self, store: Store, dispatcher: Dispatcher, name: str) -> None:
        self.stream: Stream[Series] = store.named(name)
        self.keys: dict[str, Stream[Key]] = {}
        self.passed: set[str] = set()  # the receipts that are yet to be recorded
        self._store = store
        self._dispatcher = dispatcher

    @property
    def state(self) -> Series:
        return self.stream.state

    def effect(self, id: str) -> Effect:
        return self.keys[id].state[id]

    def known(self, ids: Iterable[str]) -> dict[str, Effect] | None:
        """None if one is yet to be read."""
        return named_effects.known(self._store, self.keys, ids)

    async def catch_up(self) -> None:
        await self._store.follow(self.stream, series.REMEMBERED + 1)

    async def flush(self) -> None:
        """Waits for this process's own writes to it, which a read could overtake."""
        if self.stream.queue is not None:
            await self._store.change([self.stream], lambda _: None, fenced=False)

    async def read(self, new: Arrival | None, again: bool) -> Sighting:
        """Loads the effects that bear on a new write. Unless `again`, memory may serve."""
        if again or self.stream.fault or not self.stream.head.log_id:
            await self.catch_up()
        state = self.state
        ids = admission.concerned(state, new) if new else state.writes
        keys = {id: self._store.key(id) for id in ids}
        behind = [
            key
            for id, key in keys.items()
            if again or key.fault or not (effect := key.state.find(id)) or self._may_move(effect)
        ]
        if behind:
            await self._store.refresh(behind)
        await named_effects.require_all(self._store, keys)
        self.keys = {id: key for id, key in self.keys.items() if id in self.state.writes} | keys
        over = (id for id in state.writes if keys[id].state[id].resolved)
        return Sighting(state.count, frozenset(over))

    def _may_move(self, effect: Effect) -> bool:
        """Whether it can have got an outcome that this process has not seen."""
        ours = effect.state == "sending" and self._dispatcher.awaits_reply(effect)
        return not (effect.resolved or ours)

    async def enter(self, effect_id: str, entry: SeriesEntry) -> None:
        """For a write that is about to go out, and was not entered with its intent."""

        def decide(draft: Draft) -> None:
            if (effects := self.known(self.state.writes)) is None:
                raise Overtaken()
            draft.add(self.stream, doubts.written(self.state, effects, effect_id, entry, draft.now))

        while True:
            await self.read(None, again=True)
            with contextlib.suppress(Overtaken):
                return await self._store.change([self.stream], decide)

    async def amend(self, change: Change) -> None:
        """Records what a client has or has not been told."""

        def decide(draft: Draft) -> None:
            state = self.state
            new = {id: e for id, e in change(state, draft.now).items() if e != state.find(id)}
            if new:
                back = {id: entry for id, entry in new.items() if id not in state.writes}
                draft.add(
                    self.stream, state.record(next(iter(new)), {**back, **state.writes, **new})
                )

        await self._store.change([self.stream], decide, fenced=False)

    async def note(self, make: Callable[[Series], Record]) -> None:
        """Records what concerns no one write."""

        def decide(draft: Draft) -> None:
            draft.add(self.stream, make(self.state))

        await self.catch_up()
        await self._store.change([self.stream], decide, fenced=False)

    async def shelve(self) -> None:
        """Keeps the series short, and forgets no write in doubt: each call has a shelf."""
        effects = self.known(self.state.writes)
        for id in doubts.to_shelve(self.state, effects, self._store.lease.now()) if effects else ():
            if entry := self.state.writes.get(id):
                await self._shelve(id, self._shelf(entry))

    async def _shelve(self, id: str, shelf: Stream[Series]) -> None:
        def decide(draft: Draft) -> None:
            rest = dict(self.state.writes)
            if entry := rest.pop(id, None):
                draft.add(shelf, shelf.state.record(id, {**shelf.state.writes, id: entry}))
                draft.add(self.stream, self.state.record(id, rest, shelved=self.state.shelved + 1))

        await self._store.change([self.stream, shelf], decide, fenced=False)

    async def unshelve(self, new: SeriesEntry) -> set[str]:
        """Brings back what was put aside for this very call."""

        def decide(draft: Draft) -> None:
            if back := shelf.state.writes:
                id = next(iter(back))
                draft.add(self.stream, self.state.record(id, {**self.state.writes, **back}))
                draft.add(shelf, shelf.state.record(id, {}))

        await self._store.refresh([shelf := self._shelf(new)])
        if ids := set(shelf.state.writes):
            await self._store.change([self.stream, shelf], decide, fenced=False)
        return ids

    def _shelf(self, entry: SeriesEntry) -> Stream[Series]:
        return self._store.named(f"series:shelf:{digest(self.stream.name, entry.fingerprint)}")
