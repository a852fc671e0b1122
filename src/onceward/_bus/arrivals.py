"""Holds what came from outside and cannot be verified, within fixed bounds, and tries it again.

Nothing that is held is ever dropped to make room. There are three rooms, by what is known of the
sender, and somebody with neither a credential nor a real sender's address enters only the last.
"""

import asyncio
import hashlib
import logging
from collections.abc import Awaitable, Callable, Mapping

from .._core.errors import Error, Held
from .._core.messaging.message import message_stream
from .._core.records.identity import shorten
from .._ledger.bus import Arrival, Room
from . import senders
from .bus import Bus
from .rates import Turn

log = logging.getLogger("onceward")

SIGNED = Room("signed", 4000, 128 << 20)  # its signature is good. A share for each producer.
FAMILIAR = Room("familiar", 1000, 128 << 20)  # from where its producer has sent before. The same.
STRANGERS = Room("strangers", 1000, 32 << 20)  # a share for each address
PAUSE = 0.5
PAGE = 20

# Takes in the bytes that were held, or raises an `Error` that says why not.
Recheck = Callable[[bytes], Awaitable[object]]


class Unverified(Error):
    """Its text says why, as a clause. The producer and the destination are only claimed."""

    signed_as = ""  # the id of the message that it would be, if its signature is good

    def __init__(self, why: str, producer: str = "", destination: str = "") -> None:
        super().__init__(why)
        self.producer, self.destination = shorten(producer, 140), shorten(destination, 140)

    @property
    def told(self) -> str:
        """As much of it as its sender, who may be anybody, is to know."""
        return shorten(str(self).removesuffix("."), 500)


class CannotVerify(Unverified):
    """The fault lies at this site, as when its vault is away."""

    told = "the site cannot verify it just now"


class Delayed(Held):
    """It is held through a fault of this site's, so its sender may soon try again."""


class Full(Error):
    """There is no room to hold it, so its sender must keep it."""


async def hold(bus: Bus, kind: str, body: bytes, why: Unverified, turn: Turn) -> Held:
    """What to tell its sender. Raises `Full` or `RateLimited` past the bounds."""
    # Whoever has seen a signed message can replay it, and vary the bytes that are not signed.
    if why.signed_as and not await bus.ledger.indexed([message_stream(why.signed_as)]):
        room, share, name = SIGNED, why.producer, b"\1" + why.signed_as.encode()
    else:
        turn.unverified()
        room, share, name = FAMILIAR, why.producer, b"\0" + body
        if not await senders.is_familiar(bus, why.producer, turn.address):
            room, share = STRANGERS, senders.place(bus, "", turn.address)
    id = "arrival-" + hashlib.sha256(kind.encode() + name).hexdigest()[:32]
    reason = shorten(str(why).removesuffix("."), 500)
    arrival = Arrival(id, kind, why.producer, why.destination, reason)
    if not (held := await bus.index.hold_arrival(arrival, body, room, share)):
        raise Full(f"It cannot be verified ({why.told}), and no more can be held. Send it later.")
    if room is SIGNED and held == "new":
        turn.served()
    told = f"It is held, and has not been delivered: {why.told}."
    kind_of_hold = Delayed if isinstance(why, CannotVerify) else Held
    return kind_of_hold(told, reason=why.told, kind="unverified_message", effect_id=id)


async def keep_rechecking(bus: Bus, rechecks: Mapping[str, Recheck]) -> None:
    """An arrival leaves only once it is in the ledger, where a repeat of it changes nothing."""
    while True:
        due = []
        try:
            due = await bus.index.due_arrivals(rechecks, PAGE)
            for id, kind, body in due:
                await _recheck(bus, id, body, rechecks[kind])
        except Error as error:
            log.info("%s", error)
        except Exception:
            log.exception("Held arrivals could not be checked, and will be tried again.")
        await asyncio.sleep(0 if len(due) == PAGE else PAUSE)


async def _recheck(bus: Bus, id: str, body: bytes, recheck: Recheck) -> None:
    try:
        await recheck(body)
    except Error as error:
        await bus.index.explain_arrival(id, shorten(str(error).removesuffix("."), 500))
    else:
        await bus.index.drop_arrivals([id])
