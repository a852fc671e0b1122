"""Verifies what remote producers send, and answers under their own keys."""

import contextlib
import uuid
from collections.abc import Iterator

from .._core.errors import Error, Invalid
from .._core.messaging import wire
from .._core.messaging.message import (
    LONGEST_RELAYED_KEY,
    Fenced,
    Letter,
    Link,
    Origin,
    checked_destination,
    checked_key,
)
from .._core.messaging.producer import REMOTE, Producer
from .._core.records.envelope import Envelope
from .._core.records.identity import checked_name, digest, same
from .._core.records.types import Json
from .._ledger.producer_keys import DerivedKeys
from . import arrivals
from .arrivals import CannotVerify, Unverified
from .bus import Bus
from .rates import UNLIMITED, Turn

KIND = "envelope"
FRESH_FOR = 300.0  # how far a request's time of issue may lie from the database's clock


class Forbidden(Error):
    """The producer is who it says, and may not do this."""


class Replayed(Error):
    def __init__(self) -> None:
        super().__init__("This request has been served. Seal a new one, with a new event_id.")


class Untimely(Error):
    """The request is too old, or too new, to tell whether it has been served."""


class Intake:
    def __init__(self, bus: Bus) -> None:
        self._bus = bus

    async def receive(self, body: bytes, turn: Turn = UNLIMITED) -> Envelope:
        """The receipt for a message that is now in the ledger. Raises `Held` if it is put aside."""
        try:
            envelope = await self.admit(body, turn)
        except Unverified as why:
            if why.signed_as:
                turn.verified(why.producer)
            raise await arrivals.hold(self._bus, KIND, body, why, turn) from None
        id = _letter(envelope).id(self._bus.ledger.id)
        return await self.answer(envelope, {"id": id}, wire.RECEIPT)

    async def admit(self, body: bytes, turn: Turn = UNLIMITED) -> Envelope:
        """Verifies a message and records it. A repeat changes nothing, so it needs no nonce."""
        try:
            envelope = wire.parse(body)
        except wire.UnknownSchema as error:
            claimed = error.producer and REMOTE + error.producer
            raise Unverified(str(error), claimed, error.destination) from None
        letter, link = _letter(envelope), None
        first = self._bus.ledger.id
        if failure := self._bus.ledger.failure:  # to wait for it would let messages pile up
            raise _cannot_verify(envelope, failure)
        try:
            producer, previous = await self._producer(envelope), first
        except Unverified as why:
            why.signed_as = letter.id(first) if await self._is_early(envelope) else ""
            raise
        if letter.ordered:
            last = await self._last_link(envelope, letter)
            place = envelope.session_epoch, envelope.log_id
            if place <= last[:2] and await self._is_recorded(envelope, letter):
                return envelope
            previous = _previous(envelope, last) if envelope.log_id > 1 else first
            link = Link(*place, envelope.payload_digest, previous)
        await self._verify(envelope, previous)
        turn.verified(letter.producer)
        if letter.destination not in producer.sends_to:
            raise Forbidden(f"{producer.name} may not send to {letter.destination}.")
        origin = Origin(wire.dump(envelope).decode(), wire.key_version(envelope))
        letter = letter._replace(payload=wire.value_of(envelope.payload), origin=origin)
        stream, began = self._bus.message(letter.id(first)), self._bus.lease.now().earliest
        await self._bus.send(letter, link)
        if stream.state.created >= began:
            turn.served()
        return envelope

    async def _is_early(self, envelope: Envelope) -> bool:
        """Whether it is sealed with a key that is not on record yet, as after a restore.

        A vault is not asked, since a stranger can make up any number of names.
        """
        version, known = wire.key_version(envelope) or 0, self._bus.producer(envelope.producer_id)
        if not isinstance(self._bus.ledger.producer_keys, DerivedKeys):
            return False
        if known.fault or version <= known.state.newest:
            return False
        return wire.same_seal(await self._sealed(envelope, version, self._bus.ledger.id), envelope)

    async def recheck(self, body: bytes) -> None:
        """Its sender may since have got the same message through, in a later session."""
        try:
            await self.admit(body)
        except Fenced:
            envelope = wire.parse(body)
            stream = self._bus.message(_letter(envelope).id(self._bus.ledger.id))
            await self._bus.store.refresh([stream])
            payloads = stream.state.letter.payload, wire.value_of(envelope.payload)
            if stream.state.state == "new" or not same(*payloads):
                raise

    async def _is_recorded(self, envelope: Envelope, letter: Letter) -> bool:
        """Whether these very bytes were verified before, upon a seal that the lane has left."""
        stream = self._bus.message(letter.id(self._bus.ledger.id))
        with _verifying(envelope):
            await self._bus.store.read([stream])
        origin = None if stream.fault else stream.state.letter.origin
        return origin is not None and same(origin.original, wire.dump(envelope).decode())

    async def _last_link(self, envelope: Envelope, letter: Letter) -> Link:
        with _verifying(envelope):
            lane = await self._bus.lane(letter)
            await self._bus.store.refresh([lane])
        return lane.state.link

    async def request(self, body: bytes, operation: str, turn: Turn) -> tuple[Envelope, Producer]:
        """Verifies a request, which passes once. Unlike a message, it is never held."""
        envelope, producer = await self.verified(body, operation, turn)
        nonce, until = digest(producer.name, envelope.event_id), envelope.issued_at / 1e6
        if not await self._bus.index.spend_nonce(nonce, until + 2 * FRESH_FOR):
            raise Replayed
        turn.served()
        return envelope, producer

    async def verified(self, body: bytes, operation: str, turn: Turn) -> tuple[Envelope, Producer]:
        """The same for a caller that tells a replay by itself."""
        try:
            envelope = wire.parse(body)
        except wire.UnknownSchema as error:
            raise Invalid(f"The request cannot be read: {error}.") from None
        if (envelope.route_status, envelope.log_id) != (operation, 1):
            raise Invalid(f"This request must have the route_status {operation!r} and log_id 1.")
        producer = await self._producer(envelope)
        await self._verify(envelope, self._bus.ledger.id)
        issued, now = envelope.issued_at / 1e6, self._bus.lease.now()
        if abs(issued - now.latest) > FRESH_FOR:
            raise Untimely(
                f"The request was issued more than {FRESH_FOR:g} seconds from this site's time. "
                "Check your clock, and seal it anew."
            )
        turn.verified(REMOTE + producer.name)
        if operation == "open" and producer.pair:
            raise Forbidden(f"{producer.name} is a paired site, which may not run a remote app.")
        return envelope, producer

    async def answer(self, to: Envelope, payload: Json, kind: str = wire.REPLY) -> Envelope:
        now = int(self._bus.lease.now().earliest * 1e6)
        envelope = wire.answer(to, kind, payload, str(uuid.uuid4()), now)
        return await self._sealed(envelope, wire.key_version(to) or 0, to.payload_digest)

    async def _sealed(self, envelope: Envelope, version: int, previous: str) -> Envelope:
        text = wire.to_seal(envelope, version, previous)
        mac = await self._bus.ledger.producer_keys.mac(envelope.producer_id, version, text)
        return wire.with_seal(envelope, version, mac)

    async def _producer(self, envelope: Envelope) -> Producer:
        """Read anew each time, so that a revocation counts at once."""
        if (version := wire.key_version(envelope)) is None:
            raise _unverified(envelope, "it has no seal")
        stream = self._bus.producer(envelope.producer_id)
        with _verifying(envelope):
            await self._bus.store.refresh([stream])
        if why := stream.state.objection(version):
            raise _unverified(envelope, why)
        return stream.state

    async def _verify(self, envelope: Envelope, previous: str) -> None:
        with _verifying(envelope):
            expected = await self._sealed(envelope, wire.key_version(envelope) or 0, previous)
        if not wire.same_seal(expected, envelope):
            raise _unverified(envelope, "its seal does not match")


def _previous(envelope: Envelope, last: Link) -> str:
    """The seal that an ordered message must follow."""
    place = envelope.session_epoch, envelope.log_id
    if place > (last.epoch, last.log_id + 1):
        raise _unverified(envelope, "the message before it in its session has not arrived")
    if place < last[:2]:  # nothing is verified yet, so where the lane stands is not told
        raise Fenced("Its session has moved on, or a later one has replaced it.")
    return last.previous if place == last[:2] else last.seal


def _letter(envelope: Envelope) -> Letter:
    """Without its payload, which is not read before it is verified."""
    ordered, asks = envelope.route_status == wire.ORDERED, envelope.route_status == wire.ASK
    if not (ordered or asks) and envelope.route_status != wire.MESSAGE:
        raise Invalid(
            f"A message's route_status must be {wire.MESSAGE!r}, {wire.ORDERED!r} or {wire.ASK!r}."
        )
    if envelope.log_id != 1 and not (ordered and 1 < envelope.log_id < wire.LARGEST_NUMBER):
        raise Invalid("A message's log_id must be 1, or if it is ordered, count from 1.")
    checked_name("a producer", envelope.producer_id)
    key = checked_key(envelope.effect_id, LONGEST_RELAYED_KEY)
    destination = checked_destination(envelope.destination)
    return Letter(REMOTE + envelope.producer_id, destination, key, None, ordered, asks=asks)


def _unverified(envelope: Envelope, why: str) -> Unverified:
    return Unverified(why, REMOTE + envelope.producer_id, envelope.destination)


@contextlib.contextmanager
def _verifying(envelope: Envelope) -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise _cannot_verify(envelope, error) from error


def _cannot_verify(envelope: Envelope, error: Error) -> CannotVerify:
    why = f"it cannot be verified just now: {getattr(error, 'fault', error)}"
    return CannotVerify(why, REMOTE + envelope.producer_id, envelope.destination)
