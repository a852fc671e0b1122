"""A server's part in its site's pairs: it listens for the others, and relays to them.

They get a port of their own, with no console and no routes but those that a relay needs.
"""

import asyncio
import contextlib
import logging
import ssl
from collections.abc import AsyncIterator, Iterator

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse

from ..._bus.rates import Turn
from ..._bus.sites import Sites, Standing
from ..._core.errors import Error, Invalid
from ..._core.messaging import wire
from ..._core.messaging.pair import Address, Greeting, secret_in
from ..._core.records.types import Json
from ..relay import handshake, tls
from ..relay.pairs import Relays
from . import endpoints, running
from .site import Site

log = logging.getLogger("onceward.relay")

PAUSE = 1.0
LARGEST = 16 << 10


def build(site: Site, sites: Sites) -> FastAPI:
    api = endpoints.for_relays(site)

    async def admit(body: bytes, turn: Turn) -> Json:
        wire.require_size(body, LARGEST)
        asked = wire.value_of(body)
        token, guest = secret_in(asked, "token"), Greeting.read(asked.get("guest"))
        return {"secret": (await sites.admit(asked.get("name"), token, guest)).secret.hex()}

    @api.post("/v1/pair")
    async def pair(request: Request) -> Response:
        return JSONResponse(await site.serve(request, admit))

    return api


class Pairs:
    """`listen` takes the place of the addresses that the other sites were given."""

    def __init__(self, site: Site, listen: Address | None) -> None:
        self._sites, self._relays, self._listen = Sites(site), Relays(site.host), listen
        self._config = running.configured(build(site, self._sites), None, None)
        self._connections = site.connections
        self._contexts: dict[str, ssl.SSLContext] = {}  # by the name in each certificate
        self._certified: set[tuple[str, int]] = set()
        self._listeners: dict[Address, asyncio.Server] = {}
        self._handshakes: dict[str, asyncio.Task[None]] = {}
        self._troubles: dict[str, str] = {}

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """A part of the site."""
        self._config.load()
        keeping = asyncio.create_task(self._keep())
        try:
            yield
        finally:
            keeping.cancel()
            await asyncio.wait([keeping])
            for task in self._handshakes.values():
                task.cancel()
            for listener in self._listeners.values():
                listener.close()

    async def _keep(self) -> None:
        while True:
            with self._noting("The pairs cannot be read"):
                await self._follow(await self._sites.all())
            await asyncio.sleep(PAUSE)

    async def _follow(self, all: list[Standing]) -> None:
        await self._relays.keep_only([site for site in all if site.state == "paired"])
        for site in all:
            with self._noting(f"The pair with {site.name} cannot be served"):
                await self._certify(site)
                if site.state == "paired" and not self._relays.has(site):
                    await self._relays.start(site, await self._sites.far(site))
            if site.state == "accepting" and site.name not in self._handshakes:
                self._handshakes[site.name] = asyncio.create_task(self._conclude(site))
        # For an expired invitation too, so that whoever comes with it is told so.
        reached = (site for site in all if site.state not in ("ended", "refused"))
        wanted = {self._listen or Address.read(site.pair.address) for site in reached}
        for address in self._listeners.keys() - wanted:
            self._listeners.pop(address).close()
        for address in wanted - self._listeners.keys():
            with self._noting(f"Other sites cannot reach this server at {address}"):
                self._listeners[address] = await self._open(address)
                log.info("Listening for other sites on %s.", address)

    async def _certify(self, site: Standing) -> None:
        """Earlier pairs keep their certificates, so that their sites can be given a refusal."""
        for version in range(site.pair.version, 0, -1):
            if (site.name, version) not in self._certified:
                identity = await self._sites.identity(site.name, version)
                self._contexts[identity.name] = tls.showing(identity)
                self._certified.add((site.name, version))

    async def _conclude(self, site: Standing) -> None:
        try:
            with self._noting(f"The pairing with {site.name} is not finished"):
                if (after := await handshake.conclude(self._sites, site)).state == "refused":
                    log.error("%s has refused the pairing: %s", site.name, after.pair.why)
        finally:
            del self._handshakes[site.name]

    async def _open(self, address: Address) -> asyncio.Server:
        def connection() -> asyncio.Protocol:
            return running.Connection(self._config, self._connections, {})

        context = tls.choosing(self._contexts)
        try:
            return await asyncio.get_running_loop().create_server(
                connection, *address, ssl=context, ssl_handshake_timeout=running.HEAD_TIMEOUT
            )
        except (OSError, UnicodeError) as error:
            raise Invalid(
                f"{error}. If that is the address of a router or a proxy, name this host's own "
                "with --sites-listen."
            ) from None

    @contextlib.contextmanager
    def _noting(self, what: str) -> Iterator[None]:
        """It is tried again in a moment, so each trouble is logged once."""
        try:
            yield
        except Exception as error:
            if self._troubles.get(what) != str(error):
                trace = None if isinstance(error, Error) else error
                log.warning("%s yet. %s", what, error, exc_info=trace)
            self._troubles[what] = str(error)
        else:
            self._troubles.pop(what, None)
