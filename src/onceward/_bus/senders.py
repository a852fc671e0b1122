"""From where each producer has sent something verified and new, which no stranger can do.

That says in which room its next message is held, and never stands in for a seal.
"""

import contextlib

from .._core.errors import Error
from .._core.messaging.producer import WEBHOOK
from .._core.records.identity import digest
from .bus import Bus
from .rates import Buckets

MOST_PLACES = 100  # of one producer
NOTED_EVERY = 3600.0


def place(bus: Bus, producer: str, address: str) -> str:
    """A provider sends its webhooks from a pool of addresses, so their IPv4 /24 counts as one."""
    if producer.startswith(WEBHOOK) and "." in address:
        address = address.rpartition(".")[0]
    return digest(bus.ledger.id, address)


async def is_familiar(bus: Bus, producer: str, address: str) -> bool:
    return await bus.index.is_sender(producer, place(bus, producer, address))


class Senders:
    def __init__(self, bus: Bus) -> None:
        self._bus = bus
        self._noted = Buckets(1 / NOTED_EVERY)

    async def note(self, producer: str, address: str) -> None:
        if not self._noted.wait(name := f"{producer} {address}"):
            self._noted.spend(name)
            where = place(self._bus, producer, address)
            with contextlib.suppress(Error):  # its request has been served, and must be told so
                await self._bus.index.note_sender(producer, where, MOST_PLACES)
