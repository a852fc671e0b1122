"""Listens, keeps the ledger tidy meanwhile, and stops cleanly."""

import asyncio
import contextlib
import ipaddress
import signal
import socket
import ssl
from collections.abc import Callable
from pathlib import Path
from types import FrameType
from typing import NamedTuple

import uvicorn
from fastapi import FastAPI
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

from ..._core.errors import Invalid, Misconfigured
from ..._ops.server import ServerSession
from .site import Site

GRACE = 10
MOST_CONNECTIONS = 1000
HEAD_TIMEOUT = 10.0


class Connection(H11Protocol):
    """uvicorn waits for a request's head for ever, so silent peers would use up all places."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._watch = self.loop.call_later(HEAD_TIMEOUT, self._look, None)

    def connection_lost(self, exc: Exception | None) -> None:
        self._watch.cancel()
        super().connection_lost(exc)

    def _look(self, idle_after: object) -> None:
        """`idle_after` is the request that had already been answered at the last look."""
        idle = self.cycle is None or self.cycle.response_complete
        if idle and self.cycle is idle_after:
            self.transport.abort()
        else:
            self._watch = self.loop.call_later(HEAD_TIMEOUT, self._look, idle and self.cycle)


class Tls(NamedTuple):
    cert: Path
    key: Path | None
    client_ca: Path | None

    def check(self) -> None:
        """Before anything starts, and with the name of the file at fault."""

        def no_password() -> str:
            raise Misconfigured("The TLS key is encrypted. Give one that needs no password.")

        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        files = f"the certificate {self.cert} with the key {self.key or self.cert}"
        try:
            context.load_cert_chain(self.cert, self.key, no_password)
            if self.client_ca:
                files = f"the client CA {self.client_ca}"
                context.load_verify_locations(self.client_ca)
        except OSError as error:
            raise Misconfigured(f"TLS cannot use {files}: {error.strerror}.") from None


def bound(host: str, port: int, protected: bool) -> socket.socket:
    """A listening socket. The address that is judged is the one that is bound."""
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        if not protected and not ipaddress.ip_address(address[0]).is_loopback:
            raise Invalid(
                f"{host} is not a loopback address, and seals hide nothing. Give --tls-cert and "
                "--tls-key, or --behind-proxy if a proxy in front ends TLS."
            )
        listener = socket.create_server(address, family=family, backlog=2048)
    except (OSError, UnicodeError) as error:
        raise Misconfigured(f"Cannot listen on {host} port {port}: {error}.") from None
    # Without the protocol's number, asyncio leaves Nagle's delay on.
    return socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP, listener.detach())


def configured(
    app: ASGIApp, tls: Tls | None, proxy: str | None, grace: int | None = None
) -> uvicorn.Config:
    client_ca = tls.client_ca if tls else None
    return uvicorn.Config(
        app,
        http=Connection,
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        server_header=False,
        proxy_headers=proxy is not None,
        forwarded_allow_ips=proxy or "",
        limit_concurrency=MOST_CONNECTIONS,
        timeout_graceful_shutdown=grace,
        ssl_certfile=tls.cert if tls else None,
        ssl_keyfile=tls.key if tls else None,
        ssl_ca_certs=str(client_ca) if client_ca else None,
        ssl_cert_reqs=ssl.CERT_REQUIRED if client_ca else ssl.CERT_NONE,
    )


def url_of(listener: socket.socket, tls: Tls | None) -> str:
    host, port = listener.getsockname()[:2]
    return f"{'https' if tls else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"


def run(
    site: Site,
    api: FastAPI,
    listener: socket.socket,
    tls: Tls | None,
    proxy: str | None,
    ready: Callable[[str], None],
) -> None:
    """Serves until SIGINT or SIGTERM, and then answers the requests that are under way.

    The site's `parts` are entered before the first request, and left before that wait.
    """

    class Server(uvicorn.Server):
        def handle_exit(self, sig: int, frame: FrameType | None) -> None:
            site.host.health.draining = True
            super().handle_exit(sig, frame)

        async def startup(self, sockets: list[socket.socket] | None = None) -> None:
            for part in site.parts:
                await parts.enter_async_context(part)
            await super().startup(sockets)

        async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
            await parts.aclose()
            await super().shutdown(sockets)

    parts = contextlib.AsyncExitStack()
    server = Server(configured(api, tls, proxy, GRACE))
    server.server_state = site.connections
    # uvicorn raises the signal again when it has stopped, which must not end the process.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, server.handle_exit)

    ServerSession(site.host).keep_tidy(site.rechecks).wait()
    ready(url_of(listener, tls))
    server.run([listener])
