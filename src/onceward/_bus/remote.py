"""What a remote producer may ask about messages: each method answers one verified request."""

import asyncio
from typing import Annotated, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic_core import to_json

from .._core.errors import Invalid
from .._core.messaging import message as rules
from .._core.messaging import reply, wire
from .._core.messaging.message import Letter, Message, Said, checked_destination, checked_key
from .._core.messaging.producer import REMOTE, Producer
from .._core.messaging.wire import LARGEST_NUMBER
from .._core.records.identity import shorten
from .._core.records.types import Head, Json
from .admin import MessageAdmin
from .bus import Bus, Claim
from .intake import Forbidden

MOST_CLAIMED = 100
# A reply is sealed in one piece, and a vault takes only so much at a time.
MOST_BYTES = 700_000  # unless it holds a single message
LARGEST = 3_000_000
LONGEST_LEASE = 3600

Seconds = Annotated[float, Field(ge=1, le=LONGEST_LEASE)]
Lease = Annotated[int, Field(ge=1, le=LARGEST_NUMBER)]


class _Shape(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


M = TypeVar("M", bound=_Shape)


class Claiming(_Shape):
    most: Annotated[int, Field(ge=1, le=MOST_CLAIMED)] = 1
    seconds: Seconds = 30


class Renewal(_Shape):
    lease: Lease
    seconds: Seconds = 30


class _Ending(_Shape):
    id: Annotated[str, Field(pattern=r"^msg-[0-9a-f]{32}$")]
    lease: Lease


class Completion(_Ending):
    reply: str = "null"


class Failure(_Ending):
    note: str = "its consumer gave no reason"
    tries: Annotated[int, Field(ge=1, le=1000)] = 10


class Lookup(_Shape):
    key: str | int


class Collection(_Shape):
    keys: Annotated[list[str | int], Field(min_length=1, max_length=wire.MOST_KEYS)]


class Remote:
    def __init__(self, bus: Bus) -> None:
        self._bus = bus

    async def claim(self, producer: Producer, destination: str, payload: Json) -> Json:
        bus, holder = self._bus, _holder(producer, destination)
        asked = _read(Claiming, payload)
        claims = await bus.claim(destination, holder, asked.seconds, asked.most)
        handed: list[tuple[Claim, Json]] = []
        surplus, room = [], MOST_BYTES
        for claim in claims:
            entry = _claimed(claim)
            if (size := len(to_json(entry))) > LARGEST:
                await bus.fail(claim, "it is too large to be claimed over HTTP", tries=1)
            elif (room := room - size) < 0 and handed:
                surplus.append(claim.stream)
            else:
                handed.append((claim, entry))
        if surplus:
            await bus.index.give_back(surplus, claims[0].epoch)
        kept = await asyncio.gather(*(bus.let_out(claim) for claim, _ in handed))
        messages = [entry for (_, entry), claim in zip(handed, kept, strict=True) if claim]
        return {"lease": claims[0].epoch if messages else None, "messages": messages}

    async def renew(self, producer: Producer, destination: str, payload: Json) -> Json:
        holder, asked = _holder(producer, destination), _read(Renewal, payload)
        return {"renewed": await self._bus.index.renew_lease(asked.lease, holder, asked.seconds)}

    async def complete(self, producer: Producer, destination: str, payload: Json) -> Json:
        holder, asked = _holder(producer, destination), _read(Completion, payload)
        said = Said(wire.value_of(asked.reply.encode()))
        wire.require_reply(said.result)
        claim = await self._standing(asked, destination, holder)
        done = claim is not None and await self._bus.complete(claim, said=said)
        return {"recorded": done or await self._has(asked, "done")}

    async def fail(self, producer: Producer, destination: str, payload: Json) -> Json:
        holder, asked = _holder(producer, destination), _read(Failure, payload)
        claim = await self._standing(asked, destination, holder)
        failed = claim is not None and await self._bus.fail(
            claim, shorten(asked.note, 500), asked.tries
        )
        return {"recorded": failed or await self._has(asked, "failed")}

    async def status(self, producer: Producer, destination: str, payload: Json) -> Json:
        """Of its own message, since the id derives from its name. Why it is held is not told."""
        key = checked_key(_read(Lookup, payload).key, rules.LONGEST_RELAYED_KEY)
        letter = Letter(REMOTE + producer.name, checked_destination(destination), key, None)
        id = letter.id(self._bus.ledger.id)
        try:
            return {"id": id, "state": (await MessageAdmin(self._bus).status(id)).state}
        except Invalid:
            return {"id": id, "state": "absent"}

    async def replies(self, producer: Producer, destination: str, payload: Json) -> Json:
        """To its own asks, likewise. Those for which there is no room are left out."""
        bus, address = self._bus, (REMOTE + producer.name, checked_destination(destination))
        keys = (checked_key(k, rules.LONGEST_RELAYED_KEY) for k in _read(Collection, payload).keys)
        asks = {key: bus.message(Letter(*address, key, None).id(bus.ledger.id)) for key in keys}
        await bus.store.read(asks.values())
        found: list[Json] = []
        room = MOST_BYTES
        for key, ask in asks.items():
            entry = {"key": key} | ({"state": "held"} if ask.fault else _reply_to(ask.state))
            if (size := len(to_json(entry))) <= room or not found:
                found.append(entry)
                room -= size
        return {"replies": found}

    async def _standing(self, asked: _Ending, destination: str, holder: str) -> Claim | None:
        """The claim, if it is this holder's. The write that ends it checks that the lease lives."""
        stream = self._bus.message(asked.id)
        await self._bus.store.refresh([stream])
        claim = Claim(stream.state, stream.head, asked.lease)
        if claim.message.letter.destination != destination:
            raise Invalid(f"{destination} has no message with the id {asked.id}.")
        owned = await self._bus.index.is_claimed_by(stream.name, asked.lease, holder)
        return claim if owned and claim.message.state == "waiting" else None

    async def _has(self, asked: _Ending, kind: str) -> bool:
        """Whether that lease has written such a record, as when the first reply was lost."""
        name = rules.message_stream(asked.id)
        facts = (await self._bus.ledger.read({name: Head()}))[name].facts
        return any((fact.record.kind, fact.epoch) == (kind, asked.lease) for fact in facts)


def _holder(producer: Producer, destination: str) -> str:
    """A lease is bound to its inbox too, so that a right that is taken away ends its renewals."""
    if checked_destination(destination) not in producer.reads:
        raise Forbidden(f"{producer.name} may not read {destination}.")
    return f"{producer.name}:{destination}"


def _claimed(claim: Claim) -> Json:
    message = claim.message
    return {
        "id": message.id,
        "producer": message.letter.producer,
        "key": message.letter.key,
        "failures": message.failures,
        "asks": message.letter.asks,
        "payload": to_json(message.letter.payload).decode(),
    }


def _reply_to(ask: Message) -> dict[str, Json]:
    if not ask.finished:
        return {"state": "absent" if ask.state == "new" else ask.shown_state}
    if (said := reply.outcome(ask)) is None:
        return {"state": "discarded"}
    if said.lacking:
        return {"state": "done", "lacking": said.lacking}
    try:
        wire.require_reply(said.result)  # a hosted app of the producer's may have asked
    except Invalid:
        return {"state": "done", "lacking": "it does not fit the wire format"}
    return {"state": "done", "reply": to_json(said.result).decode()}


def _read(shape: type[M], payload: Json) -> M:
    try:
        return shape.model_validate(payload)
    except ValidationError as error:
        first = error.errors()[0]
        place = shorten(".".join(map(str, first["loc"][:1])), 60) or "payload"
        raise Invalid(f"The request's {place} is wrong: {first['msg']}.") from None
