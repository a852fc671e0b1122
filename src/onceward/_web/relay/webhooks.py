"""Posts messages as Standard Webhooks. A 2xx is no sealed receipt, so they end as `done`."""

import asyncio
import contextlib
import json
import ssl
from collections.abc import Awaitable, Sequence

import httpx

from ..._bus.bus import Bus, Claim
from ..._bus.consumer import Failure, Recipient
from ..._bus.webhooks.config import key_from
from ..._bus.webhooks.schemes import SCHEMES, Delivery
from ..._core.messaging.message import Message
from ...client._link import checked_url, http_client, retry_after
from .forwarding import is_still_due
from .pace import Pace, Setback
from .running import Outlet

CONCURRENCY = 8
TRIES = 300  # about a day
MOST_READ = 64 << 10
READ_FOR = 1.0

GONE = 410
OVERLOADED = (429, 502, 503, 504)


def outlet(
    url: str,
    secret_names: Sequence[str],
    tls: ssl.SSLContext | None,
    plaintext: bool,
    tries: int | None,
    timeout: float,
) -> Outlet:
    keys = [key_from(name, "standard") for name in dict.fromkeys(secret_names)]
    target = checked_url(url, plaintext, query=True)
    http, pace = http_client(target, tls), Pace()
    deliver = _Poster(http, target, keys, pace, timeout).deliver
    recipient = Recipient(deliver, CONCURRENCY, tries or TRIES, timeout, wary=False)
    return Outlet(recipient, http.aclose, pace.interrupted.set)


class _Poster:
    """Nothing that it records quotes the URL or a reply's body, where a secret could stand."""

    def __init__(
        self, http: httpx.AsyncClient, url: httpx.URL, keys: list[bytes], pace: Pace, timeout: float
    ) -> None:
        self._http, self._url, self._keys = http, url, keys
        self._pace, self._timeout = pace, timeout

    async def deliver(self, bus: Bus, claim: Claim) -> Awaitable[object]:
        try:
            async with self._pace.turn():
                if self._pace.interrupted.is_set() or not await is_still_due(bus, claim):
                    return bus.index.give_back([claim.stream], claim.epoch)
                reply = await self._post(claim.message, int(bus.lease.now().earliest))
                told = f"the reply HTTP {reply.status_code}"
                is_final = reply.is_success or reply.status_code == GONE
                wait = 0.0 if is_final else retry_after(reply)
                if wait or reply.status_code in OVERLOADED:
                    raise Setback(told, wait)
        except Setback as setback:
            raise Failure(str(setback)) from None
        if reply.is_success:
            return bus.complete(claim)
        if reply.status_code == GONE:
            return bus.fail(claim, f"{told}, by which the receiver asks for no more", tries=1)
        redirects = 300 <= reply.status_code < 400
        raise Failure(f"{told}, a redirect, which is never followed" if redirects else told)

    async def _post(self, message: Message, now: int) -> httpx.Response:
        text = json.dumps(message.letter.payload, ensure_ascii=False, separators=(",", ":"))
        delivery = Delivery(text.encode(), [], str(now), message.id)
        signatures = (SCHEMES["standard"].sign(key, delivery) for key in self._keys)
        headers = {
            "webhook-id": delivery.id,
            "webhook-timestamp": delivery.timestamp,
            "webhook-signature": " ".join(signatures),
        }
        request = self._http.build_request(
            "POST", self._url, content=delivery.body, headers=headers
        )
        try:
            async with asyncio.timeout(self._timeout):
                reply = await self._http.send(request, stream=True)
        except TimeoutError:
            raise Setback(f"no reply within {self._timeout:g} seconds") from None
        except (httpx.HTTPError, OSError) as error:
            why = str(error) if isinstance(error, httpx.ConnectError) else ""
            raise Setback(f"no reply ({why or type(error).__name__})") from None
        await _discard_body(reply)
        return reply


async def _discard_body(reply: httpx.Response) -> None:
    """The status is the answer. A short body is read only so that the connection can be kept."""
    size = 0
    with contextlib.suppress(httpx.HTTPError, OSError):
        async with contextlib.aclosing(reply), asyncio.timeout(READ_FOR):
            async for chunk in reply.aiter_raw():
                if (size := size + len(chunk)) > MOST_READ:
                    break
