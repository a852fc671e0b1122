"""Keeps a server's relays in step with the pairs that its ledger has on record."""

import asyncio
import logging
from typing import NamedTuple

from ..._app.host import Host
from ..._bus.consumer import Consumer
from ..._bus.session import BusCommands
from ..._bus.sites import Standing
from ..._core.messaging.pair import Greeting
from ..._core.messaging.wire import Credential
from ..._runtime.session.commands import command
from ...client import Client
from . import forwarding, tls
from .running import Outlet, consumers

log = logging.getLogger("onceward.relay")

TIMEOUT = 10.0


class _Running(NamedTuple):
    outlet: Outlet
    consumers: dict[str, Consumer]


class Relays(BusCommands):
    """One for each paired site."""

    _host: Host

    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self._running: dict[tuple[str, int], _Running] = {}

    def has(self, site: Standing) -> bool:
        return (site.name, site.pair.version) in self._running

    @command
    async def start(self, _: object, site: Standing, far: Greeting) -> None:
        if self._host.health.draining or self.has(site):
            return
        peer, names = far.peer, site.pair.forwards
        credential = Credential(peer.producer, peer.ledger, peer.key_version, far.secret)
        trust = tls.pinned(peer.certificate)
        client = Client(f"https://{peer.address}", credential, tls=trust, patience=0)
        outlet = forwarding.outlet(client, None, TIMEOUT)
        started = consumers(self._bus, names, outlet)
        self._running[site.name, site.pair.version] = _Running(outlet, started)
        self._host.consumers |= {f"{site.name}:{queue}": one for queue, one in started.items()}
        log.info("Paired with %s. Forwarding %s.", site.name, ", ".join(names) or "nothing")

    @command
    async def keep_only(self, _: object, sites: list[Standing]) -> None:
        for name, version in self._running.keys() - {(s.name, s.pair.version) for s in sites}:
            outlet, started = self._running[name, version]
            await asyncio.gather(*(consumer.drain() for consumer in started.values()))
            del self._running[name, version]
            for queue in started:
                self._host.consumers.pop(f"{name}:{queue}", None)
            await outlet.close()
            log.info("Nothing is forwarded to %s any more.", name)
