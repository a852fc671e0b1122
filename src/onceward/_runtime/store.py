"""Streams as this process knows them, and the one way in which they change."""

import asyncio
import contextlib
import logging
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Sequence
from operator import attrgetter
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from .._core.dedup import decided
from .._core.dedup.call_bindings import CONVERSATION, CallBindings
from .._core.dedup.open_blocks import OPEN_BLOCKS, OpenBlocks
from .._core.dedup.series import Series
from .._core.dedup.servers import SERVERS, Servers
from .._core.effect.key import Key
from .._core.errors import Error, Held, Unavailable
from .._core.isolation.resource import Resource
from .._core.messaging.message import Forgotten, Lane, Message, message_stream, post
from .._core.messaging.producer import Producer
from .._core.records.envelope import VAULT_AWAY, VAULT_REFUSES
from .._core.records.identity import effect_stream, is_workflow
from .._core.records.plain import Plain
from .._core.records.restated import LATEST
from .._core.records.types import Head, Impossible, Part, Tail, Write
from .._core.safety import holds
from .._core.safety.brakes import BRAKES, Brakes
from .._core.safety.erasure import ERASURE, Erasure
from .._core.safety.holds import ABANDONED
from .._core.workflow.schedule import SCHEDULE, Schedule
from .._core.workflow.state import Workflow
from .._tasks import Tasks, settle
from .lease import Lease
from .ports import Ledger
from .stream import Draft, S, Stream, row_of
from .wakeups import Wakeups
from .watching import Watching

log = logging.getLogger("onceward")

T = TypeVar("T")

_name = attrgetter("name")
_KINDS = {
    BRAKES: Brakes,
    "resource": Resource,
    "message": Message,
    "lane": Lane,
    "producer": Producer,
    "series": Series,
    CONVERSATION: CallBindings,
    OPEN_BLOCKS: OpenBlocks,
    SERVERS: Servers,
    "forgotten": Forgotten,
    ERASURE: Erasure,
    SCHEDULE: Schedule,
}


class Untrusted(Held):
    """A stream has a bad seal or a missing record."""

    def __init__(self, stream: "Stream[Any]", fault: str) -> None:
        error = holds.as_error(holds.of_fault(fault, "", (), 0), None)
        super().__init__(str(error), reason=error.reason, kind=error.kind)
        self.stream = stream
        self.fault = fault


class _Moved(Exception):
    """The database no longer has the footing that a write was decided on."""


class NotAtOnce(Exception):
    """Nothing was written, since that would have taken a wait or a second decision."""


class Store:
    def __init__(self, ledger: Ledger, lease: Lease, tasks: Tasks) -> None:
        self.ledger = ledger
        self.lease = lease
        self.listeners: list[Callable[[Write, Draft], None]] = []  # of what has become durable
        self._streams: WeakValueDictionary[str, Stream[Any]] = WeakValueDictionary()
        self.wakeups = Wakeups(tasks)
        self._watch = Watching(self.read, self.wakeups, tasks)
        self._unanswered: dict[Draft, None] = {}
        self.brakes: Stream[Brakes] = self.named(BRAKES)
        self.footing = ""  # the one that was last vetted, when `brakes` were read too
        self.quarantine_seen = 0.0
        self.vet: Callable[[str], Awaitable[None]] | None = None

    @property
    def writing(self) -> bool:
        return any(stream.queue is not None for stream in self._streams.values())

    def key(self, effect_id: str) -> Stream[Key]:
        """The stream of an effect. Any id that starts with its key's digest will do."""
        return self._stream(effect_stream(effect_id), Key)

    def workflow(self, name: str) -> Stream[Workflow]:
        return self._stream(name, Workflow)

    def named(self, name: str) -> Stream[Any]:
        if is_workflow(name):
            return self.workflow(name)
        if empty := _KINDS.get(name[: name.rfind(":") + 1]) or _KINDS.get(name.partition(":")[0]):
            return self._stream(name, empty)
        return self.key(name.removeprefix("effect:"))

    def _stream(self, name: str, empty: Callable[[], Any]) -> Stream[Any]:
        stream = self._streams.get(name)
        if stream is None:
            stream = self._streams[name] = Stream(name, empty())
        return stream

    async def change(
        self,
        streams: Sequence[Stream[Any]],
        decide: Callable[[Draft], T],
        *,
        fenced: bool = True,
        sends: bool = False,
    ) -> T:
        """Makes what `decide` drafts durable, and returns its answer.

        `decide` first sees what this process remembers, which saves a read. The write holds only
        if no stream that it adds to has moved on; otherwise it decides again. An answer or an
        error that comes with no write is likewise given only on streams that were just read.

        A write that is `fenced`, or that `sends` under another's lease, also holds only on the
        footing that was vetted, so `decide` can rely on `brakes`.
        """
        vet = self.vet if fenced or sends else None
        while True:
            footing = self.footing
            if not vet or footing == self.lease.footing:
                try:
                    return await self._change(streams, decide, fenced, vet and footing)
                except _Moved:
                    if not vet:
                        raise
            await vet(footing)  # with no stream's turn taken, since it may write to any

    async def change_at_once(
        self, streams: Sequence[Stream[Any]], decide: Callable[[Draft], T]
    ) -> T:
        """One try at a fenced `change` that writes, on what this process remembers."""
        lease, footing = self.lease, self.vet and self.footing
        if not lease.holds(lease.epoch) or (self.vet and footing != lease.footing):
            raise NotAtOnce
        streams = list(dict.fromkeys(streams))
        for stream in streams:
            if stream.queue is not None or stream.fault:
                raise NotAtOnce
        for stream in streams:
            stream.queue = ()
        try:
            answer = decide(draft := Draft(lease.now(), lease.epoch))
            self._notify_paused(draft)
            if await self._append(draft, True, footing):
                raise NotAtOnce
            return answer
        except Error:
            raise NotAtOnce from None
        finally:
            for stream in streams:
                _pass_turn(stream)

    async def _append(self, draft: Draft, fenced: bool, footing: str | None) -> str | None:
        """Why it was left out, if it was."""
        self._unanswered[draft] = None
        try:
            heads = await self.ledger.append(write := draft.write(fenced, footing))
        finally:
            del self._unanswered[draft]
        if isinstance(heads, str):
            return heads
        _advance(draft, heads)
        for listener in self.listeners:
            listener(write, draft)
        return None

    async def _change(
        self,
        streams: Sequence[Stream[Any]],
        decide: Callable[[Draft], T],
        fenced: bool,
        footing: str | None,
    ) -> T:
        lease, fresh = self.lease, False
        # One change at a time for each stream, so that this process never races with itself.
        if len(streams) > 1:
            streams = sorted(streams, key=_name)
        taken = 0
        try:
            for stream in streams:
                if stream.queue is None:
                    stream.queue = ()
                else:
                    stream.queue = queue = stream.queue or deque()
                    queue.append(asyncio.Future())
                    await queue[-1]
                taken += 1
                fresh = fresh or stream.fault is not None
            if fresh:
                await self.refresh(streams)
            while True:
                if fenced and not lease.holds(lease.epoch):
                    await lease.held()
                draft = Draft(lease.now(), lease.epoch)
                try:
                    answer = decide(draft)
                    self._notify_paused(draft)
                except Error:
                    if fresh:
                        raise
                    draft.states.clear()
                if draft.states:
                    before = [stream.head for stream in draft.states]
                    if not (verdict := await self._append(draft, fenced, footing)):
                        return answer
                    await self._catch_up(draft, before, verdict)
                elif fresh:
                    return answer
                else:
                    await self.refresh(streams)
                fresh = True
        finally:
            for stream in streams[:taken]:
                _pass_turn(stream)

    def _notify_paused(self, draft: Draft) -> None:
        """Whatever write ends a hold also tells the conversations that have paused on it."""
        for key, state in [i for i in draft.states.items() if type(i[1]) is Key and i[1].paused]:
            records = (record for records in draft.records.values() for record in records)
            by = next((r.body.get("by") for r in records if r.kind == "aborting"), None)
            for conversation, id in state.paused:
                if verdict := decided.verdict(key.state[id], state[id]):
                    self.notify(draft, key, conversation, id, verdict, by or decided.BY_PROOF)

    def notify(
        self, draft: Draft, key: Stream[Key], conversation: str, id: str, verdict: str, by: str
    ) -> None:
        """Adds a notice for the conversation. Nobody else can know its id, so it takes no turn."""
        state = draft.state(key)
        letter = decided.letter(state.app, conversation, state[id], verdict, by, key.head.log_id)
        stream = self.named(message_stream(name := letter.id(self.ledger.id)))
        draft.add(stream, post(name, draft.state(stream), None, letter)[0])
        draft.add(key, decided.end_pause(state, conversation, id))

    async def _catch_up(self, draft: Draft, before: list[Head], verdict: str) -> None:
        if verdict == "moved":
            self.lease.hurry()
            raise _Moved
        if verdict == "fenced":
            self.lease.forfeit(draft.epoch)
        await self.refresh(draft.states)
        if verdict == "conflict" and [stream.head for stream in draft.states] == before:
            raise Unavailable("The ledger refused a write, yet has nothing newer to show.")

    async def read(self, streams: Iterable[Stream[Any]]) -> None:
        """Like `refresh`, for those who look at each stream's `fault` themselves."""
        with contextlib.suppress(Untrusted):
            await self.refresh(streams)

    async def refresh(self, streams: Iterable[Stream[Any]]) -> None:
        """Reads what is new. Raises `Untrusted` if a stream fails verification."""
        asked = dict.fromkeys(streams)
        heads: dict[Stream[Any], Head] = {}
        more = [stream for stream in asked if stream.fault != ABANDONED]
        while more:
            heads = {stream: stream.head for stream in (*heads, *more)}
            tails = await self.ledger.read({stream.name: self._start(stream) for stream in heads})
            # A read can overtake the reply to our own write, and must not show only a part of it.
            moved = {stream for stream in heads if tails[stream.name].facts}
            writes = (d.states for d in self._unanswered if not moved.isdisjoint(d.states))
            others = (stream for streams in writes for stream in streams if stream not in heads)
            more = [stream for stream in others if stream.fault != ABANDONED]
        for stream in heads:
            self._absorb(stream, tails[stream.name])
        faults = [await self.distrust(s, s.fault) for s in asked if s.fault]
        if faults:
            raise faults[0]

    def _start(self, stream: Stream[Any]) -> Head:
        """Where to read from."""
        is_unread = not stream.head.log_id and type(stream.state) in (Key, Resource)
        return LATEST if is_unread else stream.head

    async def abandon_faulty(self) -> None:
        """Reads all that it remembers, and forgets what the ledger no longer bears out.

        Whoever still holds such a stream finds it untrusted for good. Others start afresh.
        """
        streams = [stream for stream in self._streams.values() if stream.head.log_id]
        tails = await self.ledger.read({stream.name: stream.head for stream in streams})
        for stream in streams:
            self._absorb(stream, tails[stream.name])
            if stream.fault:
                stream.fault = ABANDONED
                stream.notify()
                if self._streams.get(stream.name) is stream:
                    del self._streams[stream.name]
        self.brakes = self.named(BRAKES)

    async def follow(self, stream: Stream[Any], last: int = 1) -> None:
        """Reads what is new or, of a stream that it has not read yet, only the last records."""
        await (self.refresh([stream]) if stream.head.log_id else self.skim(stream, last))

    async def skim(self, stream: Stream[Any], last: int = 1) -> None:
        """Reads only the last records. Each seal vouches for its place and for the seal before."""
        start = await self.ledger.before_last(stream.name, last)
        tail = (await self.ledger.read({stream.name: start}))[stream.name]
        if tail.fault:
            raise await self.distrust(stream, tail.fault)
        if tail.facts and not stream.head.log_id:
            self._absorb(stream, tail)

    def _absorb(self, stream: Stream[Any], tail: Tail) -> None:
        if stream.fault == ABANDONED:
            return
        stream.fault = tail.fault
        new = tail.head.log_id - stream.head.log_id
        if facts := tail.facts[max(len(tail.facts) - new, 0) :]:
            state = stream.state.copy()
            try:
                for fact in facts:
                    state.apply(fact)
            except Impossible as error:
                stream.fault = f"{stream.name} holds {error}"
            except (LookupError, TypeError, ValueError) as error:
                stream.fault = f"{stream.name} holds what this version cannot read ({error!r})"
            else:
                stream.state, stream.head = state, tail.head
                self.lease.passed(facts[-1].at)
                stream.notify()

    async def distrust(self, stream: Stream[Any], fault: str) -> Untrusted:
        """Marks a stream as held in the index, to be tried again in case it is repaired."""
        if stream.fault == ABANDONED:
            return Untrusted(stream, ABANDONED)
        stream.fault = fault
        stream.notify()
        log.error("Held: %s.", fault)
        retry = self.lease.now().earliest + self.lease.seconds
        await self.ledger.postpone(stream.name, retry, fault)
        return Untrusted(stream, fault)

    async def reindex(self, stream: Stream[Any]) -> None:
        """Writes a stream's row anew from its records."""
        if stream.head.log_id and stream.fault != ABANDONED:
            state = stream.state
            part = Part(stream.name, stream.head, [], row_of(state, self.lease.now()))
            if isinstance(state, Key):
                began = next(iter(state.effects.values())).created
            elif isinstance(state, Plain):
                began = state.created
            elif isinstance(state, Workflow):
                began = state.waits.untaken[0].at if state.phase == "new" else state.begun
            else:
                began = state.changed
            await self.ledger.append(Write([part], [], began, self.lease.epoch, False))

    def changed(self, stream: Stream[Any], timeout: float) -> Awaitable[None]:
        """Waits until the stream moves on, here or in another process, or the time is up."""
        return self._watch.changed(stream, timeout)


def trusted(streams: Sequence[Stream[S]], otherwise: str) -> list[Stream[S]]:
    """Those with no fault. The vault's says nothing of a stream, which others may yet work on."""
    for stream in streams:
        if stream.fault and stream.fault.startswith((VAULT_AWAY, VAULT_REFUSES)):
            raise Unavailable(f"{otherwise}: {stream.fault}.")
    return [stream for stream in streams if not stream.fault]


def _advance(draft: Draft, heads: list[Head]) -> None:
    for (stream, state), head in zip(draft.states.items(), heads, strict=True):
        if head[0] > stream.head[0]:  # unless a read has overtaken the write's reply
            stream.state, stream.head = state, head
            if stream.watchers:
                stream.notify()


def _pass_turn(stream: Stream[Any]) -> None:
    if stream.queue:
        settle(stream.queue.popleft(), None)
    else:
        stream.queue = None
