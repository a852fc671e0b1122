"""Turns a delivery into a sealed message, or holds it until it can be verified."""

import base64
import json
import logging
from collections.abc import Mapping

from ..._core.errors import Conflict, Held, Invalid, Unavailable
from ..._core.messaging.message import Letter, Origin
from ..._core.messaging.producer import WEBHOOK
from ..._core.records.types import Json
from ..._tasks import within
from .. import arrivals
from ..arrivals import CannotVerify, Unverified
from ..bus import Bus
from ..rates import UNLIMITED, Turn
from .config import Source
from .schemes import SCHEMES, Delivery, GitHub

log = logging.getLogger("onceward")

KIND = "webhook"
PATIENCE = 5.0  # GitHub waits for ten seconds


class Intake:
    def __init__(self, bus: Bus, sources: Mapping[str, Source]) -> None:
        self._bus = bus
        self._sources = sources

    def is_signed(self, name: str, headers: Mapping[str, str], body: bytes) -> bool:
        source = self._sources[name]
        scheme = SCHEMES[source.scheme]
        try:
            scheme.verify(source.keys, scheme.read(headers, body))
        except Unverified:
            return False
        return True

    async def receive(self, name: str, headers: Mapping[str, str], body: bytes, turn: Turn) -> str:
        """The id of a message that is now durable.

        What is held raises `Unverified` all the same, so that its provider keeps it too.
        """
        source = self._sources[name]
        delivery = SCHEMES[source.scheme].read(headers, body)
        now = self._bus.lease.now().latest
        if delivery.time is not None and abs(delivery.time - now) > source.tolerance:
            raise Invalid(  # and is not held, since no secret could release it
                f"Its timestamp is more than {source.tolerance:g} seconds from this site's time. "
                "Check the sender's clock, and sign it anew."
            )
        try:
            return await self._admit(name, source, delivery, turn)
        except Unverified as error:
            why = type(error)(str(error), WEBHOOK + name, source.destination)
            if isinstance(error, CannotVerify):
                key, _ = SCHEMES[source.scheme].open(delivery)
                letter = Letter(WEBHOOK + name, source.destination, key, None)
                why.signed_as = letter.id(self._bus.ledger.id)
            held = await arrivals.hold(self._bus, KIND, _pack(name, delivery), why, turn)
            raise type(error)(
                f"{str(error).removesuffix('.')}, so it is held as {held.effect_id}"
            ) from None

    async def recheck(self, packed: bytes) -> None:
        """Its time was judged when it arrived."""
        name, delivery = _unpack(packed)
        if name not in self._sources:
            raise Unverified("its source is no longer configured")
        await self._admit(name, self._sources[name], delivery, UNLIMITED)

    async def _admit(self, name: str, source: Source, delivery: Delivery, turn: Turn) -> str:
        scheme = SCHEMES[source.scheme]
        scheme.verify(source.keys, delivery)
        turn.verified(WEBHOOK + name)
        key, payload = scheme.open(delivery)
        if isinstance(scheme, GitHub):
            payload = scheme.name_event(source.events, delivery.event, payload)
        origin = Origin(_original(source.scheme, delivery))
        letter = Letter(WEBHOOK + name, source.destination, key, payload, origin=origin)
        # A write waits for as long as a vault is away, and a provider does not.
        ledger, elapsed = self._bus.ledger, self._bus.lease.elapsed
        recording, give_up = None, elapsed() + PATIENCE
        while not ledger.failure and elapsed() < give_up:
            recording = recording or self._bus.tasks.spawn(self._record(letter, turn))
            if await within(0.25, recording):
                return recording.result()
        raise _cannot_seal(ledger.failure or "the ledger is slow to answer")

    async def _record(self, letter: Letter, turn: Turn) -> str:
        bus = self._bus
        stream = bus.message(id := letter.id(bus.ledger.id))
        began = bus.lease.now().earliest
        try:
            await bus.send(letter)
        except Conflict:
            # Stripe's count of pending webhooks changes, for one. Refused, it would come for days.
            log.warning("A repeat of %s from %s differs. The first stands.", id, letter.producer)
        except (Held, Unavailable) as error:
            raise _cannot_seal(getattr(error, "fault", error)) from error
        else:
            if stream.state.created >= began:
                turn.served()
        return id


def _cannot_seal(why: object) -> CannotVerify:
    return CannotVerify(f"it cannot be sealed just now: {why}")


def _original(scheme: str, delivery: Delivery) -> Json:
    """Enough for whoever has the secret to verify it again."""
    fields = {name: value for name, value in delivery._asdict().items() if value and name != "body"}
    try:
        return {"scheme": scheme, **fields, "body": delivery.body.decode()}
    except UnicodeError:
        return {"scheme": scheme, **fields, "base64": base64.b64encode(delivery.body).decode()}


def _pack(name: str, delivery: Delivery) -> bytes:
    fields = [name, " ".join(delivery.signatures), *delivery[2:]]
    return json.dumps(fields).encode() + b"\n" + delivery.body


def _unpack(packed: bytes) -> tuple[str, Delivery]:
    line, _, body = packed.partition(b"\n")
    try:
        name, signatures, timestamp, id, event = (
            text.encode().decode() for text in json.loads(line)
        )
    except (ValueError, TypeError, AttributeError, RecursionError):
        raise Invalid("what was kept of it has been damaged") from None
    return name, Delivery(body, signatures.split(), timestamp, id, event)
