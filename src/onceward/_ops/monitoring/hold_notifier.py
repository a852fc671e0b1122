"""Finds the holds that are new, however they began, and records a notice of each."""

import asyncio
import contextlib
import logging
import math
from collections.abc import Collection
from typing import Any

from ..._bus import admin
from ..._bus.bus import Bus
from ..._core.effect import steps
from ..._core.effect.key import Key
from ..._core.errors import Conflict, Error
from ..._core.records.envelope import VAULT_AWAY
from ..._core.records.plain import BUS
from ..._core.records.types import Now
from ..._core.safety.holds import Hold
from ..._ledger.bus import indexed_apps
from ..._runtime.admin.status_queries import StatusQueries
from ..._runtime.store import Store
from ..._runtime.stream import Stream
from ..._runtime.worker import Worker
from . import notices

log = logging.getLogger("onceward")

PAUSE = 0.5
BATCH = 100


class HoldNotifier:
    """Of one app and its `inboxes`, or with no app, of the whole ledger.

    A stream is marked only after its notices are durable, and a notice's key makes a second one
    the same message. So any number of these can run, and die.
    """

    def __init__(
        self, worker: Worker, bus: Bus, app: str | None = None, inboxes: Collection[str] = ()
    ) -> None:
        self._worker, self._bus = worker, bus
        self._app, self._inboxes = app, inboxes
        self._arrivals: set[str] = set()  # the keys of those that have their notice

    async def keep(self) -> None:
        while not self._worker.dispatcher.stopping:
            more = False
            try:
                more = await self._of_streams()
                await self._of_arrivals()
            except Error as error:
                log.info("%s", error)
            except Exception:
                log.exception("Looking for new holds failed, and will be tried again.")
            await asyncio.sleep(0 if more else PAUSE)

    async def _of_streams(self) -> bool:
        """Whether more may be due."""
        bus, apps = self._bus, indexed_apps(self._app, self._inboxes)
        taken, mark = await bus.index.unnoticed(apps, bus.lease.seconds, BATCH)
        if not taken:
            return False
        # A notice that cannot be delivered is a hold too, but a notice of that would be no luckier.
        names = [name for name, app in taken.items() if not _is_of_notices(app)]
        of_apps = [name for name in names if not taken[name].startswith(BUS)]
        await self._record_losses(of_apps)
        began, found = bus.lease.now(), await self._holds(of_apps, set(names) - set(of_apps))

        again, sends = dict.fromkeys(taken, math.inf), []
        for stream, holds in found.items():
            again[stream.name] = self._next_look(stream, began)
            app = None if taken[stream.name].startswith(BUS) else taken[stream.name]
            sends += [
                self._send(notices.key(stream.name, stream.state, hold), app, hold)
                for hold in holds
                if _is_news(stream, hold)
            ]
        await asyncio.gather(*sends)
        await bus.index.noticed(apps, again, mark)
        return len(taken) >= BATCH

    async def _record_losses(self, names: list[str]) -> None:
        """So that a hold has a beginning on record, even if no worker of its app is left."""
        store, dispatcher = self._worker.store, self._worker.dispatcher
        await store.read(streams := [store.named(name) for name in names])
        keys = [stream for stream in streams if isinstance(stream.state, Key) and not stream.fault]
        await asyncio.gather(*map(dispatcher.record_losses, keys))

    async def _holds(self, of_apps: list[str], of_bus: set[str]) -> dict[Stream[Any], list[Hold]]:
        """Read anew, since a writer remembers times more finely than it has sealed them."""
        ledger, tasks = self._bus.ledger, self._bus.tasks
        store = Store(ledger, self._bus.lease, tasks)
        found = await StatusQueries(store, self._worker.dispatcher).holds_of(of_apps)
        return found | await admin.MessageAdmin(Bus(ledger, store, tasks)).holds_of(list(of_bus))

    def _next_look(self, stream: Stream[Any], now: Now) -> float:
        """When time alone may give it a hold that it did not have at `now`."""
        if stream.fault:
            return now.latest + self._bus.lease.seconds if _is_passing(stream) else math.inf
        plan = steps.plan(stream.state, now) if isinstance(stream.state, Key) else ()
        times = (steps.held_at(effect, step) for effect, step in plan)
        return min((at for at in times if at > now.earliest), default=math.inf)

    async def _of_arrivals(self) -> None:
        """They have no stream to mark, but there are never more than a few thousand."""
        if self._app and all(map(notices.is_destination, list(self._inboxes))):
            return
        holds = {
            notices.key(arrival.id, arrival, hold := admin.of_arrival(arrival)): hold
            for arrival in await self._bus.index.arrivals()
            if self._app is None or arrival.destination in self._inboxes
        }
        new = holds.keys() - self._arrivals
        await asyncio.gather(*(self._send(key, None, holds[key]) for key in new))
        self._arrivals = set(holds)

    async def _send(self, key: str, app: str | None, hold: Hold) -> None:
        letter = notices.letter(notices.destination(self._app), key, app, hold)
        # Its words may have changed since its notice, as they do with each lookup.
        with contextlib.suppress(Conflict):
            await self._bus.send(letter)


def _is_of_notices(app: str) -> bool:
    return app.startswith(BUS) and notices.is_destination(app.removeprefix(BUS))


def _is_passing(stream: Stream[Any]) -> bool:
    return bool(stream.fault and stream.fault.startswith(VAULT_AWAY))


def _is_news(stream: Stream[Any], hold: Hold) -> bool:
    """Neither a vault that is away nor a retry in flight is a hold of its own."""
    if stream.fault or not isinstance(stream.state, Key):
        return not _is_passing(stream)
    effect = stream.state.find(hold.effect_id)
    return not (effect and effect.state == "sending")
