"""Takes writes to one provider in their turn, and gives a repeat the outcome of the first."""

import asyncio
import contextlib
import functools
from collections.abc import Awaitable, Callable, Iterable

from .._core import series, sharing
from .._core.dedup import Stopped, Verdict
from .._core.effect import Effect
from .._core.errors import Conflict, Error, Held, NotSent, Refused, Unavailable
from .._core.identity import Request, difference, digest
from .._core.key import Key
from .._core.series import Arrival, Callers, Entry, Series, Sighting
from . import asking
from .ports import Call, Rider
from .run import Run
from .store import Draft, Stream
from .worker import Worker

LOOK_AGAIN = 0.25

Named = Callable[[str], Awaitable[list[str]]]  # the streams whose names start so


class Write(Call):
    """One that is identified by its fingerprint gets a key that no other write has."""

    is_repeat = True
    overtaken = False  # other writes have begun since the one that it repeats
    final_errors = False  # its key stands for its tool's error too
    unreachable: NotSent | None = None  # its provider is away, so it can only be a repeat
    sighting: "asyncio.Task[None] | None" = None

    def __init__(self, request: Request, live: object, arrival: Arrival) -> None:
        super().__init__(request, live)
        self.arrival = arrival

    @property
    def entry(self) -> Entry:
        return self.arrival.entry


class _Overtaken(Error):
    """The series has moved on."""


class _Answered(Error):
    """Its key has an outcome, which is not to be replaced by a new generation."""


class Writes:
    def __init__(self, worker: Worker, provider: str, named: Named) -> None:
        self._store = worker.store
        self._effects = worker.effects
        self._tasks = worker.tasks
        self._dispatcher = worker.dispatcher
        self._family = f"series:{digest(worker.app)}:"
        self._named = named
        self._stream: Stream[Series] = self._store.named(self._family + digest(provider))
        self._keys: dict[str, Stream[Key]] = {}
        self._queue = asyncio.Lock()
        self._callers: dict[Write, str] = {}
        self._unheard: dict[str, Entry] = {}

    async def arrive(self, write: Write) -> Effect | None:
        """The outcome of the write that it repeats, if that can be told at once."""
        write.arrival = write.arrival._replace(at=self._store.lease.now().latest)
        action, id = await self._clear(write, wait=False)
        if action == "join":
            return await self._attended(write, self._join(write, id))
        if not write.arrival.saw and (write.entry.workflow or self._queue.locked()):
            # It notes what it may have to wait behind, without losing its place for that.
            write.sighting = self._tasks.spawn(self._read(write, again=True))
        return None

    async def call(self, write: Write, run: Run | None = None) -> Effect:
        """After `arrive`: the effect, once it has any outcome. `run` is a turn of its workflow."""
        if write.arrival.identity == "fingerprint":
            key = f"{write.entry.fingerprint[:12]}-{self._effects.token()}"
            write.request = write.request._replace(key=key)
        return await self._attended(write, self._in_turn(write, run))

    async def note(self, effect_id: str, entry: Entry) -> None:
        """Enters a write that is about to go out, and that has not just come through `call`."""

        def decide(draft: Draft) -> None:
            state = self._stream.state
            if (effects := self._known(state.writes)) is None:
                raise _Overtaken()
            draft.add(self._stream, series.written(state, effects, effect_id, entry, draft.now))

        while True:
            await self._read(None, again=True)
            with contextlib.suppress(_Overtaken):
                return await self._store.change([self._stream], decide)

    async def recent(self, client: str) -> list[str]:
        """A client's writes that are unresolved, and its latest if none has followed that."""
        await self._read(None, again=True)
        writes = self._stream.state.writes.items()
        return [id for id, entry in writes if entry.tool and entry.client in (client, None)]

    def hear(self, effect_id: str) -> None:
        self._unheard.pop(effect_id, None)

    async def _attended(self, write: Write, work: Awaitable[Effect]) -> Effect:
        heard = False
        try:
            effect = await work
            heard = not write.gone
        except Conflict:
            heard = True
            raise
        finally:
            if id := self._callers.pop(write, None):
                self.hear(id)
            if id and not heard:
                self._unheard[id] = write.entry
                if len(self._unheard) > series.REMEMBERED:
                    self.hear(next(iter(self._unheard)))
        sharing.require_as_asked(effect, write.request)
        return effect

    async def _join(self, write: Write, id: str) -> Effect:
        stream = self._store.key(id)
        await self._store.refresh([stream])
        require_same_place(stream.state[id], write.request)
        self._callers[write] = write.effect_id = id
        write.is_repeat, write.patience = True, max(write.patience, write.request.contract.wait)
        write.overtaken = list(self._stream.state.writes)[-1:] != [id]
        return await self._effects.outcome(stream, id, None)

    async def _in_turn(self, write: Write, run: Run | None) -> Effect:
        with contextlib.ExitStack() as place:
            if run is None:  # a workflow may wait for a resource, with others waiting behind it
                await self._queue.acquire()
                place.callback(self._queue.release)
            if write.sighting:
                await write.sighting
            write.rider = Rider(self._stream, functools.partial(self._enter, write, place.close))
            try:
                while (verdict := await self._clear(write, wait=True)).action != "join":
                    with contextlib.suppress(_Overtaken):
                        return await self._ask(write, run)
            except _Answered as answered:
                verdict = Verdict("join", answered.effect_id or "")
            finally:
                write.rider = None
        return await self._join(write, verdict.effect_id)

    async def _ask(self, write: Write, run: Run | None) -> Effect:
        try:
            with contextlib.suppress(Refused):
                await (asking.ask(run, write) if run else self._effects.call(write))
        except Held as held:
            if (
                held.kind == "resource"
                and write.effect_id
                and await self._withdraw(write.effect_id)
            ):
                write.effect_id = None
            raise
        stream = self._store.key(id := write.effect_id or "")
        if stream.state.find(id) is None:
            await self._store.refresh([stream])
        return stream.state[id]

    async def _withdraw(self, id: str) -> bool:
        """Whoever has been told that a write was not sent must not find it sent later."""
        stream = self._store.key(id)

        def decide(draft: Draft) -> bool:
            for record in sharing.out_of_queue(draft.state(stream)[id]):
                draft.add(stream, record)
            return draft.state(stream)[id].state == "dropped"

        return await self._store.change([stream], decide, fenced=False)

    def _enter(
        self,
        write: Write,
        leave_queue: Callable[[], None],
        draft: Draft,
        key: Stream[Key],
        effect: Effect,
        is_new: bool,
    ) -> None:
        """Enters a write in its series, in the same transaction as its intent."""
        self._callers.pop(write, None)
        earlier = key.state.latest if is_new and write.final_errors else None
        if earlier and earlier.erred and not difference(earlier.args, write.request.args, ()):
            raise _Answered(effect_id=earlier.id)
        require_same_place(effect, write.request)
        if is_new:
            state, effects = self._stream.state, self._known(self._stream.state.writes)
            clear = not write.gone and self._admit(write) == Verdict("go")
            if write.unreachable or effects is None or not clear:
                write.drafted = False
                raise write.unreachable or _Overtaken()
            record = series.written(state, effects, effect.id, write.entry, draft.now)
            draft.add(self._stream, record)
        self._callers[write], write.is_repeat = effect.id, not is_new
        self._keys[effect.id] = key  # or the next write would have to read it again
        leave_queue()

    async def _clear(self, write: Write, wait: bool) -> Verdict:
        """Raises `Stopped` if it is not to go out. What is final rests on a state just read."""
        fresh = False
        while True:
            await self._read(write, fresh)
            if write.gone:
                raise Unavailable("Its caller has left, so nothing was sent.")
            verdict = self._admit(write)
            waits = verdict and verdict.action == "wait" and (write.arrival.saw or not wait)
            if verdict is None or not (fresh or waits or verdict.action == "go"):
                fresh = True
                continue
            action, id = verdict
            if action in ("hold", "tell", "full"):
                if action == "tell":
                    self.hear(id)
                raise Stopped(action, self._keys[id].state[id] if id else None)
            if action == "join" and not write.arrival.moved_on:
                await self._look_around(write)
            elif action != "wait" or not wait:
                return verdict
            else:
                if not self._dispatcher.awaits_reply(self._keys[id].state[id]):
                    self._dispatcher.drive(self._keys[id])  # which notices if its worker is gone
                await self._store.changed(self._keys[id], LOOK_AGAIN)
                fresh = False

    async def _look_around(self, write: Write) -> None:
        """What its client has written elsewhere can change what the same call does here."""
        arrival, times = write.arrival, [-1.0]
        for name in await self._named(self._family):
            if name != self._stream.name:
                await self._catch_up(other := self._store.named(name))
                times.append(other.state.latest.get(arrival.entry.client, -1.0))
        write.arrival = arrival._replace(moved_on=max(at for at in times if at < arrival.at))

    async def _catch_up(self, stream: Stream[Series]) -> None:
        await (self._store.refresh([stream]) if stream.head.log_id else self._store.skim(stream))

    async def _read(self, write: Write | None, again: bool) -> None:
        if again or self._stream.fault or not self._stream.head.log_id:
            await self._catch_up(self._stream)
        state = self._stream.state
        ids = series.concerned(state, write.arrival, self._present()) if write else state.writes
        keys = {id: self._store.key(id) for id in ids}
        behind = [
            key
            for id, key in keys.items()
            if again or key.fault or not (effect := key.state.find(id)) or self._may_move(effect)
        ]
        if behind:
            await self._store.refresh(behind)
        for id, key in keys.items():
            if key.state.find(id) is None:
                raise await self._store.distrust(key, f"{key.name} lacks the effect {id}")
            if write and id in self._unheard and series.is_stale(key.state[id], write.arrival):
                self.hear(id)
        if write and again and not write.arrival.saw:
            over = (id for id in state.writes if keys[id].state[id].resolved)
            write.arrival = write.arrival._replace(saw=Sighting(state.count, frozenset(over)))
        needed = {*self._stream.state.writes, *self._callers.values()}
        self._keys = {id: key for id, key in self._keys.items() if id in needed} | keys

    def _may_move(self, effect: Effect) -> bool:
        """Whether it can have got an outcome that this process has not seen."""
        ours = effect.state == "sending" and self._dispatcher.awaits_reply(effect)
        return not (effect.resolved or ours)

    def _known(self, ids: Iterable[str]) -> dict[str, Effect] | None:
        """None if one is yet to be read."""
        found = {}
        for id in ids:
            if (effect := self._keys.setdefault(id, self._store.key(id)).state.find(id)) is None:
                return None
            found[id] = effect
        return found

    def _present(self) -> Callers:
        waiting = {id for write, id in self._callers.items() if not write.gone}
        return Callers(self._store.lease.epoch, waiting, self._unheard)

    def _admit(self, write: Write) -> Verdict | None:
        state, callers = self._stream.state, self._present()
        effects = self._known(series.concerned(state, write.arrival, callers))
        return None if effects is None else series.admit(state, effects, write.arrival, callers)


def require_same_place(effect: Effect, request: Request) -> None:
    """Two providers may go by one name. An outcome at one says nothing of the other."""
    if effect.contract.tool != request.contract.tool:
        raise Conflict(
            f"This looks like a repeat of {sharing.describe(effect)}, which is {effect.state}, but "
            "that went to a server of the same name with another command, folder or environment. "
            "Nothing was sent. An operator gives each server an id of its own (`--id`), and keeps "
            "it when its settings change.",
            effect_id=effect.id,
        )
