"""Takes a gateway's writes to one server in their turn, and gives a repeat what is due to it."""

import contextlib
import functools
import math
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Protocol

from ..._core.dedup import admission, dedup, doubts, receipts, series
from ..._core.dedup.dedup import Stopped, Verdict
from ..._core.dedup.series import Arrival, Elsewhere, Gateway, Series, SeriesEntry
from ..._core.dedup.servers import Kinship
from ..._core.effect import sharing
from ..._core.effect.key import Key
from ..._core.effect.state import Effect
from ..._core.errors import Conflict, Error, Held, Refused, Unavailable
from ..._core.records.identity import digest
from ..._core.records.types import Now
from ..ports import ExtraWrite
from ..stream import Draft, Stream
from ..worker import Worker
from ..workflow import asking
from ..workflow.run import Run
from .line import Line
from .named_effects import Overtaken
from .series_log import SeriesLog
from .series_notes import Notes, Write

LOOK_AGAIN = 0.25


class Server(Protocol):
    """Which earlier writes were, or may have been, for the server that is called."""

    def names(self) -> Sequence[str]:
        """Its own, and then those of the servers that it is or may be."""

    def kinship(self, effect: Effect) -> Kinship: ...

    def require_own(self, effect: Effect) -> None:
        """Raises unless the effect's outcome is this server's."""


class _Answered(Error):
    """Its key has had an error, which is not to be replaced by a new generation."""


class Logs:
    """The series of all of an app's servers, and the callers who wait in this process."""

    def __init__(self, worker: Worker) -> None:
        self.callers: set[Write] = set()
        self.started = worker.store.lease.now().latest
        self.notes = Notes(worker.store, worker.tasks)
        self._worker = worker
        self._family = f"series:{digest(worker.app)}:"
        self._logs: dict[str, SeriesLog] = {}

    def of(self, server: str) -> SeriesLog:
        return self._log(self._family + digest(server))

    def _log(self, name: str) -> SeriesLog:
        if name not in self._logs:
            self._logs[name] = SeriesLog(self._worker.store, self._worker.dispatcher, name)
        return self._logs[name]

    def waiting(self) -> dict[str, bool]:
        present = [write for write in self.callers if not write.gone]
        first = {write.bound_to for write in present if not write.is_repeat}
        return {write.bound_to: write.bound_to in first for write in present}

    async def elsewhere(
        self, own: SeriesLog, new: Arrival, here: Callable[[], Gateway]
    ) -> Elsewhere:
        """What a client has written to other servers can change what the same call does here."""
        client, times = new.entry.client or "", [0.0]
        tasks: list[series.Span] = []
        for log in map(self._log, await self._worker.store.ledger.named(self._family)):
            while log is not own:
                await log.read(None, again=True)
                if (effects := log.known(log.state.writes)) is None:
                    continue
                awaited = receipts.awaited(log.state, effects, here())
                if not any(log.state.writes[id].client == client for id in awaited):
                    times.append(log.state.latest.get(client, 0.0))
                    times += (entry.at for entry in log.state.of_client(client))
                    tasks += doubts.tasks(log.state, effects, new, here())
                    break
                await self._worker.store.changed(log.stream, LOOK_AGAIN)
        return Elsewhere(max(at for at in times if at < new.at.latest), tasks)


class Writes:
    def __init__(self, worker: Worker, logs: Logs, server: Server) -> None:
        self._store = worker.store
        self._effects = worker.effects
        self._tasks = worker.tasks
        self._dispatcher = worker.dispatcher
        self._logs = logs
        self._notes = logs.notes
        self._server = server
        self._line = Line[Write]()
        self._present: set[Write] = set()  # in the line or not
        self._served: set[str] = set()  # the clients that have made or joined a write here
        self.log = logs.of(server.names()[0])

    @contextlib.contextmanager
    def in_line(self, write: Write) -> Iterator[None]:
        """Holds its place from the moment that it comes, however long it takes to judge."""
        if write.entry.workflow is None:  # which may wait for a resource, with others behind it
            self._line.enter(write)
        self._present.add(write)
        try:
            yield
        finally:
            self._present.discard(write)
            self._line.leave(write)

    async def arrive(self, write: Write) -> Effect | None:
        """The outcome of the write that it repeats, if that can be told at once."""
        arrival = write.arrival
        kin = self._server.names()[1:] if arrival.identity != "key" or arrival.contract_key else ()
        for log in map(self._logs.of, kin):
            await log.catch_up()
            action, id = await self._clear(write, log, wait=True)
            write.arrival = arrival
            if action == "join":
                return await self._attended(write, self._join(write, log, id))
            if receipts.cleared(log.state, write.entry):
                await log.amend(lambda state, _: receipts.cleared(state, write.entry))
        # One that is queued may come between, which a repeat that harms nothing should follow.
        if not (self._line.has_anyone_before(write) and arrival.nature.harmless):
            action, id = await self._clear(write, self.log, wait=False)
            if action == "join":
                return await self._attended(write, self._join(write, self.log, id))
        if not write.arrival.saw and (write.entry.workflow or self._line.has_anyone_before(write)):
            # It notes what it may have to wait behind, without losing its place for that.
            write.sighting = self._tasks.spawn(self._read(write, self.log, again=True))
        return None

    async def call(self, write: Write, run: Run | None = None) -> Effect:
        """After `arrive`: the effect, once it has any outcome. `run` is a turn of its workflow."""
        if write.request.key is None:
            key = f"{write.entry.fingerprint[:12]}-{self._effects.token()}"
            write.request = write.request._replace(key=key)
        return await self._attended(write, self._in_turn(write, run))

    async def recent(self, client: str) -> list[str]:
        """A client's writes that are unresolved or in doubt, and the latest if that is its own."""
        await self._notes.durable(client)
        await self.log.read(None, again=True)
        writes = self.log.state.writes.items()
        own = ((id, entry) for id, entry in writes if entry.tool and entry.client in (client, None))
        passed = self.log.passed
        return [
            id for id, e in own if e.unheard or not (e.overtaken and (e.passed or id in passed))
        ]

    async def shown(self, effects: Sequence[Effect], client: str) -> None:
        """Notes that a client has looked these outcomes up."""
        epoch = self._store.lease.epoch

        def change(state: Series, now: Now) -> dict[str, SeriesEntry]:
            known = (e for e in effects if e.resolved and e.id in state.writes)
            return {e.id: receipts.shown(state.writes[e.id], e, client, now, epoch) for e in known}

        await self.log.catch_up()
        await self.log.amend(change)

    async def close(self) -> None:
        await self._notes.close(self.log, self._served)

    async def note_waiting(self, client: str, id: str) -> None:
        """A call of the client's has waited for a person's word on that write, and goes on."""

        def change(state: Series, now: Now) -> dict[str, SeriesEntry]:
            return {id: receipts.missed(e, client, math.inf)} if (e := state.find(id)) else {}

        await self._notes.durable(client)
        for log in map(self._logs.of, self._server.names()):
            await log.amend(change)

    def note_reply(self, write: Write) -> None:
        """Its client has been answered, if only that the database is away."""
        if write.gone:
            self._notes.missed(write, self.log)
        else:
            self._notes.passed(write)

    def note_cancel(self, client: str, write: Write | None) -> None:
        """The client has given a call up, perhaps before it was entered or after its reply."""
        if write:
            self._notes.missed(write, self.log)
        else:
            self._notes.left(client, self.log)

    async def _attended(self, write: Write, work: Awaitable[Effect]) -> Effect:
        try:
            effect = await work
        except BaseException as error:
            if write.bound_to and isinstance(error, Conflict):
                await self._notes.answering(write, self.log, await self._effect(write.bound_to))
            elif isinstance(error, Stopped) and error.action == "decline" and not write.receipt:
                await self._notes.stopping(write, self.log, error)
            elif write.bound_to and isinstance(error, Exception):
                self._notes.missed(write, self.log)
                await self._notes.durable(write.entry.client)
            raise
        else:
            await self._notes.answering(write, self.log, effect)
        finally:
            self._logs.callers.discard(write)
        sharing.require_as_asked(effect, write.request)
        return effect

    def _bind(self, write: Write, log: SeriesLog, id: str) -> None:
        write.log, write.bound_to = log, id
        self._served.add(write.entry.client or "")
        self._logs.callers.add(write)

    def _unbind(self, write: Write) -> None:
        write.bound_to = ""
        self._logs.callers.discard(write)

    async def _join(self, write: Write, log: SeriesLog, id: str) -> Effect:
        stream = self._store.key(id)
        await self._store.refresh([stream])
        self._server.require_own(stream.state[id])
        self._line.leave(write)
        self._bind(write, log, id)
        write.effect_id, write.is_repeat = id, True
        write.patience = max(write.patience, write.request.contract.wait)
        write.overtaken = not (entry := log.state.find(id)) or entry.overtaken
        return await self._effects.outcome(stream, id, None)

    async def _in_turn(self, write: Write, run: Run | None) -> Effect:
        if run is None:
            await self._line.turn(write)
        if write.sighting:
            await write.sighting
        await self.log.shelve()
        write.extra = ExtraWrite(self.log.stream, functools.partial(self._enter, write))
        try:
            while (verdict := await self._clear(write, self.log, wait=True)).action != "join":
                with contextlib.suppress(Overtaken):
                    try:
                        return await self._ask(write, run)
                    except _Answered as answered:
                        await self._require_proof(write, answered.effect_id or "")
        finally:
            write.extra = None
        return await self._join(write, self.log, verdict.effect_id)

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
        return await self._effect(write.effect_id or "")

    async def _effect(self, id: str) -> Effect:
        stream = self._store.key(id)
        if stream.state.find(id) is None:  # a stream is forgotten once nobody holds it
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
        draft: Draft,
        key: Stream[Key],
        effect: Effect,
        is_new: bool,
    ) -> None:
        """Enters a write in its series, in the same transaction as its intent."""
        self._unbind(write)
        log, identity, earlier = self.log, write.arrival.identity, key.state.latest
        if is_new and earlier and earlier.erred and identity != "fingerprint":
            raise _Answered(effect_id=earlier.id)
        self._server.require_own(effect)
        if is_new:
            effects = log.known(log.state.writes)
            clear = not write.gone and self._admit(write, log) == Verdict("go")
            if write.unreachable or effects is None or not clear:
                write.drafted = False
                raise write.unreachable or Overtaken()
            new, here = write.entry._replace(asked=write.arrival.at.earliest), self._here(log)
            draft.add(
                log.stream,
                doubts.written(log.state, effects, effect.id, new, draft.now, log.passed, here),
            )
        elif identity == "again" and dedup.stands(effect):
            entry = log.state.writes.get(effect.id)
            if not (entry and write.entry.client in receipts.missed_by(entry, effect)):
                raise Stopped("decline", effect)
        write.is_repeat = not is_new
        self._bind(write, log, effect.id)
        log.keys[effect.id] = key  # or the next write would have to read it again
        self._line.leave(write)

    async def _clear(self, write: Write, log: SeriesLog, wait: bool) -> Verdict:
        """Raises `Stopped` if it is not to go out. What is final rests on a state just read."""
        fresh = False
        while True:
            await self._notes.durable(write.entry.client)
            await self._read(write, log, fresh)
            if fresh:  # a write leaves the line before its intent is durable
                await log.flush()
            if write.gone:
                raise Unavailable("Its caller has left, so nothing was sent.")
            verdict = self._admit(write, log)
            waits = verdict and verdict.action == "wait" and (write.arrival.saw or not wait)
            if verdict is None or not (fresh or waits or verdict.action == "go"):
                fresh = True
            elif await self._look_around(write, log):
                continue
            elif verdict.action == "doubt":
                await self._require_proof(write, verdict.effect_id)
            elif verdict.action == "decline" and not wait and self._line.is_behind(write):
                return Verdict("wait")  # for a write that may come between
            elif verdict.action not in ("go", "join", "wait"):
                raise await self._stopped(write, log, verdict)
            elif verdict.action != "wait" or not wait:
                return verdict
            else:
                key = log.keys[verdict.effect_id]
                if (effect := key.state[verdict.effect_id]).resolved:  # for its receipt
                    await self._store.changed(log.stream, LOOK_AGAIN)
                else:
                    if not self._dispatcher.awaits_reply(effect):
                        self._dispatcher.drive(key)  # which notices if its worker is gone
                    await self._store.changed(key, LOOK_AGAIN)
                fresh = False

    async def _stopped(self, write: Write, log: SeriesLog, verdict: Verdict) -> Stopped:
        earlier = log.effect(verdict.effect_id) if verdict.effect_id else None
        others: Sequence[Effect] = ()
        if verdict.action in ("tell", "warn"):
            effects = log.known(admission.concerned(log.state, write.arrival)) or {}
            others = admission.objections(log.state, effects, write.arrival, self._here(log))
        elif verdict.action == "hold":
            await self._note_hold(write)
        await self._notes.stopping(write, log, stop := Stopped(verdict.action, earlier, others))
        return stop

    async def _note_hold(self, write: Write) -> None:
        """Its client may run its task again once the earlier write is clear."""
        client = write.entry.client or ""
        beside = any(other.entry.client == client for other in self._present - {write})
        # A note for each hold of a client that polls would push its writes out of memory.
        if beside or not doubts.has_given_up(self.log.state, client, write.arrival.at):
            self._notes.left(client, self.log)
            await self._notes.durable(client)

    async def _require_proof(self, write: Write, id: str) -> None:
        """Returns once a lookup has shown what became of a write that ended in an error."""
        stream = self._store.key(id)
        await self._store.refresh([stream])
        effect = stream.state[id]
        if effect.erred and not write.unreachable and self._server.kinship(effect) == "same":
            with self._line.aside(write):
                effect = await self._dispatcher.inquire(stream, id)
        if effect.erred:
            raise Stopped("doubt", effect)

    async def _look_around(self, write: Write, log: SeriesLog) -> bool:
        """Whether it has just learnt what bears on the repeat of a success."""
        new = write.arrival
        effects = None if new.elsewhere else log.known(admission.concerned(log.state, new))
        same = effects and admission.repeated(log.state, effects, new, self._here(log))
        if not (effects and same and new.window and dedup.stands(effects[same])):
            return False
        elsewhere = await self._logs.elsewhere(log, new, functools.partial(self._here, log))
        write.arrival = write.arrival._replace(elsewhere=elsewhere)
        return True

    async def _read(self, write: Write, log: SeriesLog, again: bool) -> None:
        saw = await log.read(write.arrival, again)
        if again and not write.arrival.saw:
            write.arrival = write.arrival._replace(saw=saw)
        while (count := log.state.shelved) != write.shelved.get(log, 0):
            back = await log.unshelve(write.entry)
            await log.read(write.arrival, False)
            write.shelved[log] = count
            if seen := write.arrival.saw:  # what comes off a shelf was over long before
                write.arrival = write.arrival._replace(saw=seen._replace(over=seen.over | back))

    def _here(self, log: SeriesLog) -> Gateway:
        lease, logs = self._store.lease, self._logs
        times = logs.started, max(logs.started, lease.now().earliest - lease.seconds)
        return Gateway(lease.epoch, *times, logs.waiting(), self._server.kinship, log is self.log)

    def _admit(self, write: Write, log: SeriesLog) -> Verdict | None:
        """None if something is yet to be read."""
        effects = log.known(admission.concerned(log.state, write.arrival))
        if effects is None or log.state.shelved != write.shelved.get(log, 0):
            return None
        if self._notes.underway(write.entry.client):
            write.arrival = write.arrival._replace(elsewhere=None)
            return None
        return admission.admit(log.state, effects, write.arrival, self._here(log))
