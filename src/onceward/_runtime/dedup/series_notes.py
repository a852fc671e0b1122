"""Records what a gateway's clients have heard of their writes, and what they have missed.

A gateway can die on either side of a reply. So what would make a call join a stale success is
noted before the reply leaves, and what would let a call through is noted only after.
"""

import asyncio
import contextlib
import functools
from collections.abc import Collection, Coroutine, Sequence
from typing import Any

from ..._core.dedup import dedup, doubts, receipts, series
from ..._core.dedup.dedup import Stopped
from ..._core.dedup.series import Arrival, Series, SeriesEntry
from ..._core.effect.state import Effect
from ..._core.errors import Held, NotSent
from ..._core.records.identity import Request
from ..._core.records.types import Now
from ..._tasks import Tasks
from ..ports import Call
from ..store import Store
from .series_log import Change, SeriesLog

RECEIPT_IN = 0.05  # for so long a receipt waits for the next write, to share its commit


class Write(Call):
    """One that is identified by its fingerprint gets a key that no other write has."""

    is_repeat = True
    overtaken = False  # other writes have begun since the one that it repeats
    unreachable: NotSent | None = None  # its server is away, so it can only be a repeat
    sighting: "asyncio.Task[None] | None" = None
    log: SeriesLog | None = None  # where its effect is entered, once it has one
    bound_to = ""  # that effect
    told_of: Sequence[str] = ()  # the effects for which it was turned back
    offered_at = 0.0  # when the ledger last had its own reply down as given
    lacked = False  # until then, its client was known not to have the outcome
    noted = False  # that its client has missed the outcome
    # To note once its reply has left. In place of a change, an effect id stands for its receipt.
    receipt: tuple[SeriesLog, Change | str] | None = None

    def __init__(self, request: Request, live: object, arrival: Arrival) -> None:
        super().__init__(request, live)
        self.arrival = arrival
        self.shelved: dict[SeriesLog, int] = {}  # the count at which it looked at its shelf

    @property
    def entry(self) -> SeriesEntry:
        return self.arrival.entry


class Notes:
    def __init__(self, store: Store, tasks: Tasks) -> None:
        self._store = store
        self._tasks = tasks
        self._underway: dict[asyncio.Task[None], str | None] = {}  # each with its client
        self._leaving: dict[
            tuple[str, SeriesLog], float
        ] = {}  # when, or 0 once that is being noted

    def underway(self, client: str | None) -> list[asyncio.Task[None]]:
        return [task for task, whose in self._underway.items() if whose == client]

    async def durable(self, client: str | None) -> None:
        """A call is judged only once this gateway's notes on its client are in the ledger."""
        while notes := self.underway(client):
            await asyncio.wait(notes)

    def _begin(self, client: str | None, note: Coroutine[Any, Any, None]) -> None:
        self._underway[task := self._tasks.spawn(note)] = client
        task.add_done_callback(self._underway.pop)

    async def answering(self, write: Write, own: SeriesLog, effect: Effect) -> None:
        """Before a call is given its effect's outcome."""
        log, id = write.log or own, effect.id
        if write.gone:
            return self.missed(write, own)
        if not effect.resolved:
            return None
        entry = log.state.writes.get(id)
        if write.is_repeat or (entry and receipts.missed_by(entry, effect)):
            await self._offer(write, log, effect)
        elif dedup.stands(effect):
            write.receipt = (log, id)
        return None

    async def _offer(self, write: Write, log: SeriesLog, effect: Effect) -> None:
        id, client = effect.id, write.entry.client or ""

        def before(state: Series, now: Now) -> dict[str, SeriesEntry]:
            entry = state.writes.get(id)
            if not entry or write.gone:
                return {}
            write.lacked = client in receipts.missed_by(entry, effect) or not _may_have(
                entry, write
            )
            new = receipts.offered(entry, effect, client, now, self._store.lease.epoch)
            if new is not entry or (client == entry.client and series.NOBODY in entry.unheard):
                write.receipt, write.offered_at = (log, after), new.heard_at
                new = new._replace(retried=entry.retried or write.is_repeat)
            return {id: receipts.joined(new, write.entry) if write.bound_to else new}

        def after(state: Series, now: Now) -> dict[str, SeriesEntry]:
            if not (entry := state.writes.get(id)):
                return {}
            if (new := receipts.received(entry, client, now)).heard_at != entry.heard_at:
                write.offered_at = new.heard_at
            return {id: new}

        await self.durable(client)
        await log.amend(before)

    async def stopping(self, write: Write, log: SeriesLog, stop: Stopped) -> None:
        """Before a call is told why it was not sent."""
        if stop.earlier and stop.action == "decline":
            await self._offer(write, log, stop.earlier)
        client = write.entry.client or ""
        if not (stop.earlier and stop.action in ("tell", "warn")):
            return
        named, epoch = [stop.earlier, *stop.others], self._store.lease.epoch

        def before(state: Series, now: Now) -> dict[str, SeriesEntry]:
            known = (e for e in named if e.id in state.writes and dedup.stands(e))
            return {
                e.id: receipts.offered(state.writes[e.id], e, client, now, epoch) for e in known
            }

        def after(state: Series, now: Now) -> dict[str, SeriesEntry]:
            known = (effect.id for effect in named if effect.id in state.writes)
            return {id: receipts.told(state.writes[id], write.entry) for id in known}

        await log.amend(before)
        write.log, write.receipt, write.told_of = log, (log, after), [e.id for e in named]

    def passed(self, write: Write) -> None:
        """Its reply has left."""
        if write.receipt is None or write.noted:
            return
        log, receipt = write.receipt
        if not isinstance(receipt, str):
            return self._begin(write.entry.client, log.amend(receipt))
        if not log.passed:
            self._tasks.spawn(self._keep_receipts(log))
        log.passed.add(receipt)

    async def _keep_receipts(self, log: SeriesLog) -> None:
        while log.passed:
            ids = set(log.passed)
            await asyncio.sleep(RECEIPT_IN)
            await self._record_receipts(log, ids)

    async def _record_receipts(self, log: SeriesLog, ids: set[str]) -> None:
        def change(state: Series, now: Now) -> dict[str, SeriesEntry]:
            due = ids & log.passed
            return {id: e._replace(passed=True) for id, e in state.writes.items() if id in due}

        if not all(entry.passed for id, entry in log.state.writes.items() if id in ids):
            with contextlib.suppress(Held):
                await log.amend(change)
        log.passed -= ids

    def missed(self, write: Write, own: SeriesLog) -> None:
        """Its client never got the outcome, so the same call again is to get that."""
        log, id, client = write.log or own, write.bound_to, write.entry.client or ""

        def change(state: Series, now: Now) -> dict[str, SeriesEntry]:
            if entry := state.find(id):
                since = max(write.offered_at, write.arrival.at.earliest)
                # Whoever misses a replay may have had the outcome before, and go on to new work.
                unsure = write.is_repeat and _may_have(entry, write) and not write.lacked
                return {id: receipts.missed(entry, series.NOBODY if unsure else client, since)}
            told = (other for other in write.told_of if other in state.writes)
            return {other: receipts.untold(state.writes[other], write.entry) for other in told}

        async def note() -> None:
            await log.amend(change)
            if not log.state.find(id):
                self.left(client, own)

        if write.noted:  # a second note could follow the answer to its retry
            return
        write.noted = True
        if id or write.told_of:
            log.passed.discard(id)
            self._begin(client, note())
        else:
            self.left(client, own)

    def left(self, client: str, log: SeriesLog) -> None:
        """It has no outcome for a call that has no entry. One note serves all that wait for it."""

        async def note() -> None:
            try:
                while at := self._leaving[client, log]:
                    self._leaving[client, log] = 0.0
                    await log.note(functools.partial(doubts.gave_up, client=client, at=at))
            finally:
                del self._leaving[client, log]

        is_first = (client, log) not in self._leaving
        self._leaving[client, log] = self._store.lease.now().earliest
        if is_first:
            self._begin(client, note())

    async def close(self, log: SeriesLog, clients: Collection[str]) -> None:
        """Notes that no call was lost here, which a gateway that is killed cannot."""
        for client in list(self._underway.values()):
            await self.durable(client)
        await self._record_receipts(log, set(log.passed))
        if doubts.closed(log.state, clients):
            await log.amend(lambda state, _: doubts.closed(state, clients))


def _may_have(entry: SeriesEntry, write: Write) -> bool:
    """Whether an earlier call may have given the outcome to this one's client."""
    return write.entry.client == entry.client or series.has_token(entry, write.entry)
