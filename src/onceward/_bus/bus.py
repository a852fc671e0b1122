"""Sends messages, claims them, and records what became of them."""

import asyncio
import contextlib
import logging
from collections import deque
from collections.abc import Iterable
from typing import Any, NamedTuple

from .._core.errors import Error
from .._core.messaging import message as rules
from .._core.messaging.message import Letter, Link, Message, Said, message_stream
from .._core.messaging.producer import Producer, behind, producer_stream
from .._core.records.identity import stream_called
from .._core.records.plain import BUS
from .._core.records.types import Fact, Head, Json, Part, Record, Write
from .._ledger.postgres import Postgres
from .._logs import detail
from .._runtime.store import Store
from .._runtime.stream import Draft, Stream
from .._tasks import Tasks

log = logging.getLogger("onceward")

NEVER = 2**31 - 1
REAP_PAUSE = 0.25


class Claim(NamedTuple):
    """A verified message. Whatever is recorded for it holds only while both of these stand."""

    message: Message
    head: Head
    epoch: int
    lost: int = 0  # how many claims before it ran out with no word

    @property
    def stream(self) -> str:
        return message_stream(self.message.id)


class Bus:
    def __init__(self, ledger: Postgres, store: Store, tasks: Tasks) -> None:
        self.ledger = ledger
        self.index = ledger.bus
        self.store = store
        self.lease = store.lease
        self.tasks = tasks
        self._recent: deque[Stream[Any]] = deque(maxlen=256)  # kept, to be spared a read

    def message(self, id: str) -> Stream[Message]:
        return self.store.named(message_stream(id))

    def producer(self, name: str) -> Stream[Producer]:
        return self._kept(self.store.named(producer_stream(name)))

    async def lane(self, letter: Letter, store: Store | None = None) -> Stream[rules.Lane]:
        lane = (store or self.store).named(letter.lane)
        if not lane.head.log_id:
            await (store or self.store).skim(lane)
        return lane if store else self._kept(lane)

    def _kept(self, stream: Stream[Any]) -> Stream[Any]:
        if stream not in self._recent:
            self._recent.append(stream)
        return stream

    async def send(self, letter: Letter, link: Link | None = None, own: Store | None = None) -> str:
        """Gives the message's id. `own` is a store that writes in somebody's transaction."""
        store, id = own or self.store, letter.id(self.ledger.id)
        stream = store.named(message_stream(id))
        lanes = [await self.lane(letter, own)] if letter.ordered else []

        def decide(draft: Draft) -> None:
            lane = draft.state(lanes[0]) if lanes else None
            sent, queued = rules.post(id, draft.state(stream), lane, letter, link)
            draft.add(stream, sent)
            if queued:
                draft.add(lanes[0], queued)

        # Somebody's snapshot may show a lease as over that has been renewed since.
        await store.change([stream, *lanes], decide, fenced=letter.ordered and not own)
        self.announce(letter.destination)
        return id

    def announce(self, destination: str) -> None:
        self.store.wakeups.wake(BUS + destination)

    async def keep_reaping(self) -> None:
        """For a process that has no worker's sweep to do it."""
        while True:
            try:
                with contextlib.suppress(Error):
                    await self.index.reap()
            except Exception:
                log.exception("Expired claims could not be freed, and will be tried again.")
            await asyncio.sleep(REAP_PAUSE)

    async def claim(
        self, destination: str, claimer: int | str, seconds: float, most: int, wary: bool = True
    ) -> list[Claim]:
        """Claims for a lease of this worker's, or for a new lease of the named remote producer.

        What cannot be handled is held instead. If `wary`, so is what keeps losing its claims.
        """
        suspect = rules.SUSPECT if wary else NEVER
        rows = await self.index.claim(destination, claimer, seconds, most, suspect)
        streams = [self.store.named(name) for name, _, _ in rows]
        obstacles, claims = await self.obstacles(streams), []
        put_off: dict[float | None, list[str]] = {}
        for stream, (_, lost, epoch) in zip(streams, rows, strict=True):
            message = stream.state
            if stream in obstacles:
                # Only a decision ends a revocation's hold, and that writes the row anew.
                again = None if obstacles[stream][0] == "revoked" else self.lease.seconds
                put_off.setdefault(again, []).append(stream.name)
            elif not self._is_due(message, destination):
                await self.store.reindex(stream)
            elif wary and lost >= rules.MOST_LOST:
                note = f"{lost} workers in a row died or fell silent while they had it"
                await self.fail(Claim(message, stream.head, epoch), note, tries=1)
            else:
                claims.append(Claim(message, stream.head, epoch, lost))
        for again, names in put_off.items():
            await self.index.put_off(names, rows[0][2], again)
        if put_off:
            self.announce(destination)  # sound ones may be behind them
        return claims

    def _is_due(self, message: Any, destination: str) -> bool:
        """The index is not taken at its word."""
        if not isinstance(message, Message) or message.state != "waiting":
            return False
        return message.queue == destination

    async def obstacles(self, streams: Iterable[Stream[Any]]) -> dict[Stream[Any], tuple[str, str]]:
        """Reads the streams. For each message that no handler may see, a kind of hold and why."""
        if not (streams := list(streams)):
            return {}
        await self.store.read(streams)
        waiting = [s for s in streams if isinstance(s.state, Message) and not s.state.finished]
        before = {s: self.message(s.state.after) for s in waiting if s.state.after}
        senders = {
            s: self.producer(name) for s in waiting if (name := behind(s.state.letter.producer))
        }
        if before or senders:
            await self.store.read([*before.values(), *senders.values()])
        # A person can finish a message out of turn, so that it says nothing of the one before it.
        while further := {
            s: self.message(e.state.after)
            for s, e in before.items()
            if e.state.finished and e.state.decided_by and e.state.after and not e.fault
        }:
            await self.store.read(further.values())
            before |= further
        found = {}
        for stream in streams:
            earlier, sender = before.get(stream), senders.get(stream)
            if fault := next((s.fault for s in (stream, earlier, sender) if s and s.fault), None):
                found[stream] = "bad_seal", fault
            elif sender and (why := _objection(sender.state, stream.state)):
                found[stream] = "revoked", why
            elif earlier and not earlier.state.finished:
                found[stream] = "behind", f"{rules.message_id(earlier.name)} comes before it"
        return found

    def ending(self, claim: Claim, record: Record) -> Write:
        """A write that only the claim's own lease can make, and only as the next record."""
        now, after = self.lease.now().earliest, claim.message.copy()
        after.apply(Fact(record, now, claim.epoch))
        part = Part(claim.stream, claim.head, [record], after.row())
        wakes = [*map(stream_called, after.woken(claim.message))]
        return Write([part], wakes, now, claim.epoch, fenced=True)

    async def let_out(self, claim: Claim) -> Claim | None:
        """Comes before a message is handed to anybody outside. None if the claim is lost."""
        if (record := rules.leaving(claim.message)) is None:
            return claim
        write, after = self.ending(claim, record), claim.message.copy()
        kept = [part._replace(row=part.row._replace(owner=claim.epoch)) for part in write.parts]
        if isinstance(heads := await self.store.ledger.append(write._replace(parts=kept)), str):
            return None
        after.apply(Fact(record, write.at, claim.epoch))
        return claim._replace(message=after, head=heads[0])

    async def complete(
        self, claim: Claim, receipt: Json = None, own: Store | None = None, said: Said | None = None
    ) -> bool:
        """False if the claim is lost, when the transaction of `own` must be rolled back."""
        record = rules.done(claim.message, receipt, said)
        ledger = (own or self.store).ledger
        return not isinstance(await ledger.append(self.ending(claim, record)), str)

    async def discard(self, claim: Claim) -> None:
        """For an ask that the site which had it has discarded."""
        await self.store.ledger.append(self.ending(claim, rules.discarded_there(claim.message)))

    async def fail(self, claim: Claim, note: str, tries: int) -> bool:
        record = rules.failed(claim.message, note, tries, self.lease.now())
        if isinstance(await self.store.ledger.append(self.ending(claim, record)), str):
            return False
        then = "is held" if record.body["retry_at"] is None else "will be tried again"
        id, to = claim.message.id, claim.message.letter.destination
        log.warning("The message %s to %s failed, and %s%s", id, to, then, detail(note, id))
        return True


def _objection(producer: Producer, message: Message) -> str | None:
    if 0 < producer.revoked_at < message.retried_at:
        return None  # a person has let it through since
    return producer.objection(producer.version_of(message), accepted=True)
