"""Where messages stand, and a person's word on them."""

from collections.abc import Collection, Sequence
from typing import Any

from .._core.errors import Invalid
from .._core.messaging import message as rules
from .._core.messaging.message import Message, is_arrival_id, is_message_id, message_id
from .._core.records.identity import shorten
from .._core.safety import holds
from .._core.safety.authorship import require_name
from .._core.safety.holds import Hold
from .._ledger.bus import Arrival
from .._runtime.admin.seen import Seen, decide_on
from .._runtime.admin.status_queries import PAGE, Status
from .._runtime.stream import Draft, Stream
from .bus import Bus
from .revoked import Revoked


class MessageAdmin:
    def __init__(self, bus: Bus) -> None:
        self._bus = bus

    async def holds(self, destinations: Collection[str] | None) -> list[Hold]:
        """Those of these destinations; with None, all that the bus has."""
        bus, found = self._bus, []
        rows = await bus.index.held(destinations)
        for start in range(0, len(rows), PAGE):
            page = {bus.store.named(name): since for name, since in rows[start : start + PAGE]}
            obstacles = await bus.obstacles(page)
            found += [_hold(s, obstacles.get(s), since) for s, since in page.items()]
        for arrival in await bus.index.arrivals():
            if destinations is None or arrival.destination in destinations:
                found.append(of_arrival(arrival))
        return [hold for hold in found if hold]

    async def holds_of(self, names: Sequence[str]) -> dict[Stream[Any], list[Hold]]:
        """Reads these streams, and gives the holds of each."""
        streams = [self._bus.store.named(name) for name in names]
        obstacles, now = await self._bus.obstacles(streams), self._bus.lease.now().earliest
        found = {
            s: _hold(s, obstacles.get(s), getattr(s.state, "changed", 0) or now) for s in streams
        }
        return {stream: [hold] if hold else [] for stream, hold in found.items()}

    async def status(self, id: str) -> Status:
        if is_arrival_id(id):
            return Status(id, "held", holds=(of_arrival(await self._arrival(id)),))
        stream = self._bus.message(id)
        obstacle = (await self._bus.obstacles([stream])).get(stream)
        if not (stream.head.log_id or stream.fault):
            raise _no_such(id)
        message = stream.state
        obstacle = None if obstacle and obstacle[0] == "behind" else obstacle
        if hold := _hold(stream, obstacle, message.changed or self._bus.lease.now().earliest):
            return Status(id, "held", cause=message.note or None, holds=(hold,))
        return Status(id, message.shown_state, message.receipt, message.note or None)

    async def is_open(self, id: str) -> bool:
        """Whether there is such a message, and it could still be discarded."""
        if is_arrival_id(id):
            return any(arrival.id == id for arrival in await self._bus.index.arrivals())
        await self._bus.store.refresh([stream := self._bus.message(id)])
        return stream.state.state != "new" and not stream.state.finished

    async def resolve(self, id: str, happened: bool, by: str, seen: Seen | None = None) -> None:
        """Its work has been done by other means; or it is to be tried again."""
        if not isinstance(happened, bool):
            raise Invalid(f"happened must be True or False, not {shorten(repr(happened))}.")
        if is_arrival_id(id):
            hold = of_arrival(await self._arrival(id))
            raise Invalid(f"No word can stand in for a seal. {hold.action}")
        await self._record(id, "done" if happened else "retried", by, seen)

    async def discard(self, id: str, by: str, seen: Seen | None = None) -> None:
        if is_message_id(id):
            return await self._record(id, "discarded", by, seen)
        require_name(by)
        revoked = await Revoked.named(self._bus, (await self._arrival(id)).producer)
        if not await (revoked.drop([id], by) if revoked else self._bus.index.drop_arrivals([id])):
            raise _no_such(id)

    async def drop_arrivals(self, producer: str | None) -> int:
        """Deletes all that cannot be verified, or what claims to be from that producer."""
        arrivals = await self._bus.index.arrivals()
        ids = [arrival.id for arrival in arrivals if producer in (None, arrival.producer)]
        return await self._bus.index.drop_arrivals(ids)

    async def _record(self, id: str, kind: str, by: str, seen: Seen | None) -> None:
        require_name(by)
        stream = self._bus.message(id)

        def decide(draft: Draft) -> None:
            if draft.state(stream).state == "new":
                raise _no_such(id)
            draft.add(stream, rules.decided(draft.state(stream), kind, by))

        await decide_on(seen, self._bus.store, [stream], decide)
        self._bus.announce(stream.state.letter.destination)

    async def _arrival(self, id: str) -> Arrival:
        for arrival in await self._bus.index.arrivals():
            if arrival.id == id:
                return arrival
        raise _no_such(id)


def _no_such(id: str) -> Invalid:
    return Invalid(f"There is no message with the id {shorten(id)!r}.")


def _hold(stream: Stream[Any], obstacle: tuple[str, str] | None, since: float) -> Hold | None:
    message, id = stream.state, message_id(stream.name)
    kind, why = obstacle or ("failing", "")
    if kind == "bad_seal":
        return holds.of_fault(why, id if isinstance(message, Message) else "", (), since)
    if not isinstance(message, Message) or not (obstacle or message.state == "held"):
        return None
    command = f"`onceward resolve {id}"
    action = f"An operator has it tried with {command} --not-happened`, or drops it with --abort."
    if kind == "behind":
        action = "It goes on once that one is done. `onceward verify --reindex` mends the index."
    why = why or f"it has used its tries, the last with {message.note.removesuffix('.')}"
    reason = f"{rules.describe(message)} is held: {why}."
    return Hold(id, kind, message.letter.destination, reason, action, (), holds.moment(since))


def of_arrival(arrival: Arrival) -> Hold:
    claims = f" that claims to be from {arrival.producer!r}" if arrival.producer else ""
    reason = f"A message{claims} is held, and no handler has seen it: {arrival.reason}."
    action = (
        "It is released by itself once it can be verified. An operator drops it with "
        f"`onceward resolve {arrival.id} --abort`."
    )
    since = holds.moment(arrival.since)
    return Hold(arrival.id, "unverified_message", arrival.destination, reason, action, (), since)
