"""All that the ledger knows of one message, for a person to read."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from .._core import events
from .._core.events import Event
from .._core.messaging.message import Message, is_message_id
from .._core.records.identity import plain
from .._core.safety import secrets
from .._core.safety.holds import Hold
from .._core.safety.secrets import Secrets
from .._runtime.admin.accounts import tails_of
from .._runtime.admin.nearby_secrets import Nearby
from .._runtime.admin.status_queries import Status
from .._runtime.effect.stream_names import Names
from .._runtime.store import Store
from .._runtime.stream import Stream
from . import built_in
from .admin import MessageAdmin
from .bus import Bus


class Account(NamedTuple):
    status: Status
    message: Message | None  # unless none of its records verifies
    events: list[Event]
    fault: str | None


class Masked(NamedTuple):
    message: Message | None
    holds: list[Hold]
    hidden: Secrets


async def of(bus: Bus, id: str) -> Account:
    """Also takes the id of an arrival."""
    if not is_message_id(id):
        return Account(await MessageAdmin(bus).status(id), None, [], None)
    stream = bus.message(id)  # kept, so that the status leaves it read
    status = await MessageAdmin(bus).status(id)
    ((message, holds, hidden),) = (await masked(bus.store, {stream: list(status.holds)})).values()
    (tail,) = (await tails_of(bus.store, [stream])).values()
    status = replace(status, cause=status.cause and hidden.text(status.cause), holds=tuple(holds))
    return Account(status, message, events.of_message(tail.facts, hidden), tail.fault)


async def masked(store: Store, held: Mapping[Stream[Any], list[Hold]]) -> dict[Stream[Any], Masked]:
    """Each stream's message and holds, without the secrets of the workflow that sent it."""
    messages = {s: s.state for s in held if isinstance(s.state, Message) and s.state.id}
    keys = {
        stream: store.key(
            Names(message.letter.producer, store).of(built_in.message_request(message.letter))
        )
        for stream, message in messages.items()
    }
    await store.read(keys.values())
    nearby = Nearby(store)
    await nearby.read(key.state for key in keys.values())
    found = {stream: Masked(None, holds, secrets.NONE) for stream, holds in held.items()}
    for stream, key in keys.items():
        hidden = secrets.of(*(await nearby.informed(key.state)).effects.values())
        twin, letter = messages[stream].copy(), messages[stream].letter
        twin.letter = letter._replace(payload=hidden.value(plain(letter.payload)), origin=None)
        twin.note = hidden.text(twin.note)
        holds = [replace(hold, reason=hidden.text(hold.reason)) for hold in held[stream]]
        found[stream] = Masked(twin, holds, hidden)
    return found
