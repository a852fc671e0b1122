"""Serves clients over streamable HTTP, at /mcp."""

import asyncio
import contextlib
import hashlib
import ipaddress
import os
import re
import socket
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import uvicorn
from mcp.server.auth.middleware.bearer_auth import AuthenticatedUser
from mcp.server.auth.provider import AccessToken
from mcp.server.lowlevel.server import Server
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from mcp.server.transport_security import TransportSecuritySettings
from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse
from starlette.types import Message, Receive, Scope, Send

from ..._contracts.files import read_json
from ..._core.errors import Invalid
from ..._core.records.identity import checked_name
from ..._web.api.running import Tls, configured, url_of
from .. import wire
from . import peers

PATH = "/mcp"
TOKEN_VARIABLE = "ONCEWARD_MCP_TOKEN"
LARGEST_BODY = 4 << 20

_TOKEN = re.compile(r"[!-~]{16,512}")


def read_tokens(path: Path | None) -> dict[bytes, str]:
    """Names by the digest of their token. The one from the environment has an empty name."""
    given = read_json(path) if path else {}
    if path and not (given and isinstance(given, dict)):
        raise Invalid(f'{path} must be an object of names and tokens: {{"NAME": "TOKEN"}}.')
    for name in given:
        checked_name("a token", name)
    if TOKEN_VARIABLE in os.environ:
        given[""] = os.environ[TOKEN_VARIABLE]
    names: dict[bytes, str] = {}
    for name, token in given.items():
        which = f"The token of {name} in {path}" if name else f"${TOKEN_VARIABLE}"
        if not isinstance(token, str) or not _TOKEN.fullmatch(token):
            raise Invalid(f"{which} must be 16 to 512 ASCII characters, with no spaces.")
        if names.setdefault(_digest(token), name) != name:
            raise Invalid(f"{which} is also that of {names[_digest(token)]}.")
    return names


def _digest(token: str) -> bytes:
    """Looking a digest up takes a time that says nothing of any token."""
    return hashlib.sha256(token.encode()).digest()


def _inspected(receive: Receive) -> Receive:
    """Gives a body in one piece. One that is too large is left for the SDK to refuse."""

    async def whole() -> Message:
        body = bytearray()
        while (part := await receive())["type"] == "http.request":
            body += part.get("body", b"")
            if len(body) > LARGEST_BODY:
                return {**part, "body": bytes(body)}
            if not part.get("more_body"):
                return {**part, "body": wire.from_client(bytes(body))}
        return part

    return whole


class _Uvicorn(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """The gateway handles them itself, since its writes must end first."""
        yield


class Site:
    def __init__(
        self,
        listener: socket.socket,
        tls: Tls | None,
        proxy: str | None,
        tokens: Mapping[bytes, str],
        ready: Callable[[str], None],
    ) -> None:
        self._listener, self._tls, self._proxy = listener, tls, proxy
        self._tokens, self._ready = tokens, ready
        host = listener.getsockname()[0]
        self._host = f"[{host}]" if ":" in host else host
        self._local = ipaddress.ip_address(host).is_loopback and proxy is None
        if not (self._local or tokens):
            raise Invalid(
                f"Other machines could call the servers' tools. Give --tokens or ${TOKEN_VARIABLE}."
            )
        if not (tokens or peers.TABLES[0].exists()):
            raise Invalid(
                f"Other users could call the servers' tools. Give --tokens or ${TOKEN_VARIABLE}."
            )
        self._peers = peers.Peers()

    def _security(self) -> TransportSecuritySettings:
        """Keeps web pages out. Only on loopback does the gateway know its own name."""
        names = ("localhost", "127.0.0.1", "[::1]", self._host) if self._local else ()
        hosts = [f"{name}{port}" for name in names for port in ("", ":*")]
        origins = [f"{scheme}://{host}" for scheme in ("http", "https") for host in hosts]
        return TransportSecuritySettings(
            allowed_hosts=hosts, allowed_origins=origins, validate_host=self._local
        )

    def _admit(self, scope: Scope) -> bool:
        scheme, _, token = Headers(scope=scope).get("authorization", "").partition(" ")
        name = self._tokens.get(_digest(token.strip())) if scheme.lower() == "bearer" else None
        if name is not None:
            # With this the SDK keeps a session to the token that opened it.
            scope["user"] = AuthenticatedUser(AccessToken(token="", client_id=name, scopes=[]))
        return name is not None

    async def serve(self, server: Server[Any]) -> None:
        """Until it is cancelled."""
        manager = StreamableHTTPSessionManager(
            server,
            security_settings=self._security(),
            max_request_body_size=LARGEST_BODY,
        )

        async def app(scope: Scope, receive: Receive, send: Send) -> None:
            answer: Any = manager.handle_request
            if scope["path"].removesuffix("/") != PATH:
                answer = PlainTextResponse(f"The gateway is at {PATH}.", 404)
            elif self._tokens and not self._admit(scope):
                challenge = {"WWW-Authenticate": "Bearer"}
                answer = PlainTextResponse("It takes a valid bearer token.", 401, challenge)
            elif not (self._tokens or self._peers.is_ours(scope["client"], scope["server"])):
                why = "Without --tokens, the gateway serves only the user that runs it."
                answer = PlainTextResponse(why, 403)
            await answer(scope, _inspected(receive), send)

        web = _Uvicorn(configured(app, self._tls, self._proxy))
        async with manager.run():
            serving = asyncio.create_task(web.serve([self._listener]))
            self._ready(url_of(self._listener, self._tls) + PATH)
            try:
                await asyncio.shield(serving)
            finally:
                # Streams stay open for as long as their clients like, so they are cut.
                web.should_exit = True
                for connection in list(web.server_state.connections):
                    connection.transport.close()
                await asyncio.wait([serving], timeout=1)
