"""HTTP within bounds, and only to an address that has been checked."""

import functools
import socket
from collections.abc import AsyncIterator, Sequence
from importlib.metadata import version
from ipaddress import ip_address

import anyio
import httpx2

from ..._core.records.identity import shorten
from .addresses import Address, Network, permitted
from .bounds import Barred, Bounds, Unreached, cause

_CONNECT = 10.0  # for each address of a host

_tls = functools.cache(httpx2.create_ssl_context)
own_version = functools.cache(lambda: version("onceward"))


def checked_url(text: str) -> httpx2.URL:
    try:
        url = httpx2.URL(text)
        is_sound = url.scheme in ("http", "https") and url.host and 0 < (url.port or 80) < 65536
    except (httpx2.InvalidURL, ValueError):
        is_sound = False
    if not is_sound:
        raise Unreached("its address is no http or https URL")
    return url


async def resolve(host: str) -> list[Address]:
    try:
        return [ip_address(host)]
    except ValueError:
        found = await anyio.getaddrinfo(host, None, type=socket.SOCK_STREAM)
        return [ip_address(entry[4][0]) for entry in found]


class Wire(httpx2.AsyncBaseTransport):
    """With `allowed`, it connects only to public addresses and to those networks."""

    def __init__(self, bounds: Bounds, allowed: Sequence[Network] | None) -> None:
        self._bounds, self._allowed = bounds, allowed
        self._inner = httpx2.AsyncHTTPTransport(verify=_tls())
        self._hosts: dict[str, list[Address]] = {}
        self.status = 0  # of the last POST

    def client(self, headers: Sequence[tuple[str, str]] = ()) -> httpx2.AsyncClient:
        client = httpx2.AsyncClient(
            transport=self,
            headers={"User-Agent": f"onceward/{own_version()}", "Accept-Encoding": "identity"},
            timeout=httpx2.Timeout(None, connect=_CONNECT),
            trust_env=False,  # a proxy would look the host up again
            max_redirects=5,
        )
        client.headers.update(headers)
        return client

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        response = await self._send(request)
        if request.method == "POST":
            self.status = response.status_code
        if response.headers.get("content-encoding", "identity").lower() != "identity":
            await response.aclose()
            self._bounds.stop(Unreached("it compressed its answer unasked, which hides its size"))
        response.stream = _Counted(response.stream, self._bounds)  # type: ignore[arg-type]
        return response

    async def _send(self, request: httpx2.Request) -> httpx2.Response:
        host = request.url.raw_host.decode("ascii")
        if host not in self._hosts:
            self._hosts[host] = await self._addresses(host)
        for address in self._hosts[host]:
            # The Host header and the certificate's name stay those of the URL.
            pinned = httpx2.Request(
                request.method,
                request.url.copy_with(host=str(address)),
                headers=request.headers,
                stream=request.stream,
                extensions={**request.extensions, "sni_hostname": host},
            )
            try:
                response = await self._inner.handle_async_request(pinned)
            except (httpx2.ConnectError, httpx2.ConnectTimeout) as error:
                why = cause(error)
            else:
                self._hosts[host] = [address]
                return response
        self._bounds.stop(Unreached(f"no connection could be made: {why}"))

    async def _addresses(self, host: str) -> list[Address]:
        try:
            found = await resolve(host)
        except (OSError, UnicodeError) as error:
            self._bounds.stop(Unreached(f"{shorten(host)} cannot be looked up: {cause(error)}"))
        if self._allowed is None:
            return found
        if not (sound := [address for address in found if permitted(address, self._allowed)]):
            self._bounds.stop(Barred(f"{found[0]} is not a public address"))
        return sound

    async def aclose(self) -> None:
        with anyio.CancelScope(shield=True):
            await self._inner.aclose()


class _Counted(httpx2.AsyncByteStream):
    def __init__(self, stream: httpx2.AsyncByteStream, bounds: Bounds) -> None:
        self._stream, self._bounds = stream, bounds

    async def __aiter__(self) -> AsyncIterator[bytes]:
        async for chunk in self._stream:
            self._bounds.receive(chunk)
            yield chunk

    async def aclose(self) -> None:
        await self._stream.aclose()
