"""Holds what came from outside and cannot be verified, within fixed bounds, and tries it again."""

import asyncio
import hashlib
import logging
from collections.abc import Awaitable, Callable, Mapping

from .._core.errors import Error, Held
from .._core.records.identity import shorten
from .._ledger.bus import Arrival
from .bus import Bus

log = logging.getLogger("onceward")

LIMITS = {"most": 1000, "most_each": 250, "most_bytes": 32 << 20}
PAUSE = 0.5
PAGE = 20

# Takes in the bytes that were held, or raises an `Error` that says why not.
Recheck = Callable[[bytes], Awaitable[object]]


class Unverified(Error):
    """Its text says why, as a clause. The producer and the destination are only claimed."""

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


async def hold(bus: Bus, kind: str, body: bytes, why: Unverified) -> Held:
    """What to tell its sender. Raises `Full` past the bounds."""
    id = "arrival-" + hashlib.sha256(kind.encode() + b"\0" + body).hexdigest()[:32]
    reason = shorten(str(why).removesuffix("."), 500)
    arrival = Arrival(id, kind, why.producer, why.destination, reason)
    if not await bus.index.hold_arrival(arrival, body, LIMITS):
        raise Full(f"It cannot be verified ({why.told}), and no more can be held. Send it later.")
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
