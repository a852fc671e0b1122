"""Runs a relay on a host that has no code of a user's."""

from collections.abc import Awaitable, Callable, Iterable
from typing import NamedTuple

from ..._app.host import Host
from ..._bus.bus import Bus, Claim
from ..._bus.consumer import Consumer, Recipient
from ..._bus.session import BusCommands
from ..._core.messaging.message import REPLIES
from ..._runtime.session.commands import command


class Outlet(NamedTuple):
    """Where messages go. `interrupt` ends the waits of deliveries when the relay is to stop."""

    recipient: Recipient
    close: Callable[[], Awaitable[None]]
    interrupt: Callable[[], None] = lambda: None
    replies: Recipient | None = None  # takes the asks that have gone out, until they are answered


class _Consumer(Consumer):
    def __init__(self, bus: Bus, queue: str, recipient: Recipient, outlet: Outlet) -> None:
        super().__init__(bus, queue, recipient)
        self._interrupt = outlet.interrupt

    async def drain(self) -> None:
        self._interrupt()
        await super().drain()


def consumers(bus: Bus, destinations: Iterable[str], outlet: Outlet) -> dict[str, Consumer]:
    """They start at once."""

    async def deliver(bus: Bus, claim: Claim) -> Awaitable[object] | None:
        kept = await bus.let_out(claim)
        return await outlet.recipient.deliver(bus, kept) if kept else None

    queues = dict.fromkeys(destinations, outlet.recipient._replace(deliver=deliver))
    if outlet.replies:
        queues |= {REPLIES + destination: outlet.replies for destination in queues}
    return {queue: _Consumer(bus, queue, recipient, outlet) for queue, recipient in queues.items()}


class Relay(BusCommands):
    _host: Host

    @command
    async def start(self, _: object, destinations: Iterable[str], outlet: Outlet) -> None:
        """It goes on until the host stops."""
        self._host.consumers.update(consumers(self._bus, destinations, outlet))
        self._bus.tasks.spawn(_reap_until_stopped(self._bus, outlet))


async def _reap_until_stopped(bus: Bus, outlet: Outlet) -> None:
    try:
        await bus.keep_reaping()
    finally:
        await outlet.close()
