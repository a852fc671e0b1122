"""Runs a relay on a host that has no code of a user's."""

from collections.abc import Awaitable, Callable, Iterable
from typing import NamedTuple

from ..._app.host import Host
from ..._bus.bus import Bus
from ..._bus.consumer import Consumer, Recipient
from ..._bus.session import BusCommands
from ..._runtime.session.commands import command


class Outlet(NamedTuple):
    """Where messages go. `interrupt` ends the waits of deliveries when the relay is to stop."""

    recipient: Recipient
    close: Callable[[], Awaitable[None]]
    interrupt: Callable[[], None] = lambda: None


class _Consumer(Consumer):
    def __init__(self, bus: Bus, destination: str, outlet: Outlet) -> None:
        super().__init__(bus, destination, outlet.recipient)
        self._interrupt = outlet.interrupt

    async def drain(self) -> None:
        self._interrupt()
        await super().drain()


class Relay(BusCommands):
    _host: Host

    @command
    async def start(self, _: object, destinations: Iterable[str], outlet: Outlet) -> None:
        """It goes on until the host stops."""
        for destination in dict.fromkeys(destinations):
            self._host.consumers[destination] = _Consumer(self._bus, destination, outlet)
        self._bus.tasks.spawn(_reap_until_stopped(self._bus, outlet))


async def _reap_until_stopped(bus: Bus, outlet: Outlet) -> None:
    try:
        await bus.keep_reaping()
    finally:
        await outlet.close()
