"""Tells the inviting site that its invitation is accepted, and takes its key or its refusal."""

import asyncio
import json

import httpx

from ..._bus.sites import Sites, Standing
from ..._core.errors import Invalid, Unavailable
from ..._core.messaging.pair import secret_in
from ...client._link import http_client
from . import tls

TIMEOUT = 10.0
LARGEST = 64 << 10
REFUSALS = (400, 403, 409)


async def conclude(sites: Sites, site: Standing) -> Standing:
    """Raises `Unavailable` if there is no answer. It can be repeated, from any process."""
    host, guest = await sites.acceptance(site)
    asked = {"name": host.peer.producer, "token": host.secret.hex(), "guest": guest.written()}
    address, body = host.peer.address, bytearray()
    try:
        async with (
            asyncio.timeout(TIMEOUT),
            http_client(httpx.URL(f"https://{address}"), tls.pinned(host.peer.certificate)) as http,
            http.stream("POST", "/v1/pair", json=asked) as response,
        ):
            async for chunk in response.aiter_raw():
                if len(body := body + chunk) > LARGEST:
                    break
        # It has no seal, but only the site with the invitation's certificate can have sent it.
        told = json.loads(body)
        if response.status_code in REFUSALS:
            answer: bytes | str = str(told["message"])
        else:
            answer = secret_in(response.raise_for_status() and told, "secret")
    except (httpx.HTTPError, OSError, Invalid, ValueError, LookupError, TypeError) as error:
        why = str(error).partition("\n")[0] or type(error).__name__
        raise Unavailable(f"{site.name} does not answer at {address}: {why}.") from None
    return await sites.conclude(site, answer)
