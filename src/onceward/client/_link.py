"""Posts a sealed envelope, and believes only an answer that is sealed upon it."""

import asyncio
import ipaddress
import json
import random
import ssl
import time
import uuid
from collections.abc import Awaitable, Callable
from email.utils import parsedate_to_datetime
from typing import NamedTuple, TypeVar

import httpx

from .._core.backoff import Backoff
from .._core.errors import Conflict, Error, Held, Invalid, Misconfigured, Refused, Unavailable
from .._core.messaging import wire
from .._core.messaging.message import Fenced
from .._core.records.envelope import SCHEMA_VERSION, Envelope
from .._core.records.identity import shorten
from .._core.records.types import Json

T = TypeVar("T")

TIMEOUT = 30.0
BACKOFF = Backoff(0.1, 5.0)
LONGEST_RETRY_AFTER = 3600
CONNECTIONS = 16

_FINAL: dict[str, type[Error]] = {
    "invalid": Invalid,
    "too_large": Invalid,
    "forbidden": Refused,
    "conflict": Conflict,
    "fenced": Fenced,
    "unverified": Misconfigured,
    "untimely": Misconfigured,
    "not_found": Misconfigured,
}


class Unanswered(Unavailable):
    """It may or may not have been served."""

    def __init__(self, message: str = "", retry_after: float = 0.0) -> None:
        super().__init__(message)
        self.retry_after = retry_after


class Delayed(Held):
    """The site holds it through a fault of its own, and has said when to try again."""

    retry_after = 0.0


class Sealed(NamedTuple):
    envelope: Envelope
    credential: wire.Credential


def seal(
    credential: wire.Credential,
    route_status: str,
    destination: str,
    key: str,
    content: bytes,
    epoch: int = 0,
    after: Envelope | None = None,
) -> Sealed:
    envelope = Envelope(
        event_id=str(uuid.uuid4()),
        effect_id=key,
        log_id=after.log_id + 1 if after else 1,
        producer_id=credential.producer,
        schema_version=SCHEMA_VERSION,
        session_epoch=epoch,
        destination=destination,
        route_status=route_status,
        issued_at=microseconds(),
        payload_digest="",
        payload=content,
    )
    return Sealed(credential.seal(envelope, after.payload_digest if after else None), credential)


def microseconds() -> int:
    return time.time_ns() // 1000


class Link:
    def __init__(
        self, url: str, tls: ssl.SSLContext | None, plaintext: bool, patience: float
    ) -> None:
        base = checked_url(url, plaintext)
        self.site = base.netloc.decode()
        self._patience = patience
        self._places = asyncio.Semaphore(CONNECTIONS)
        self._http = http_client(base, tls)

    async def close(self) -> None:
        await self._http.aclose()

    async def patiently(self, attempt: Callable[[], Awaitable[T]]) -> T:
        give_up, failures = time.monotonic() + self._patience, 0
        while True:
            try:
                return await attempt()
            except (Unanswered, Delayed) as error:
                failures += 1
                wait = error.retry_after + BACKOFF.after(failures) * random.uniform(0.5, 1)
                if time.monotonic() + wait > give_up:
                    raise
            await asyncio.sleep(wait)

    async def post(
        self, path: str, sealed: Sealed, kind: str, headers: dict[str, str] | None = None
    ) -> Envelope:
        response, body = await self._exchange(path, wire.dump(sealed.envelope), headers)
        if response.status_code != 200:
            raise self._problem(response, body)
        try:
            answer = wire.parse(body, wire.MAX_REPLY)
        except Error:
            raise self._unanswered("its answer is no envelope") from None
        genuine = sealed.credential.verifies(answer, sealed.envelope.payload_digest)
        if not genuine or answer.route_status != kind:
            raise self._unanswered("the seal of its answer does not match")
        return answer

    async def _exchange(
        self, path: str, content: bytes, headers: dict[str, str] | None
    ) -> tuple[httpx.Response, bytes]:
        body = bytearray()
        try:
            async with (
                self._places,
                asyncio.timeout(TIMEOUT),
                self._http.stream("POST", path, content=content, headers=headers) as response,
            ):
                async for chunk in response.aiter_raw():
                    body += chunk
                    if len(body) > wire.MAX_REPLY:
                        raise self._unanswered("its answer is too large")
        except (httpx.HTTPError, OSError) as error:
            raise self._unanswered(str(error) or type(error).__name__) from error
        return response, bytes(body)

    def _problem(self, response: httpx.Response, body: bytes) -> Error:
        """Nothing here is sealed, so none of it is ever taken for a delivery."""
        status, told = response.status_code, _texts(body)
        message = told.get("message", "")
        if status == 202 and "arrival" in told:
            reason, id = told.get("reason", ""), told["arrival"]
            advice = "Keep it, and send it again under the same key."
            held = (Delayed if "retry-after" in response.headers else Held)(
                f"{message} {advice}", reason=reason, kind="unverified_message", effect_id=id
            )
            if isinstance(held, Delayed):
                held.retry_after = retry_after(response)
            return held
        if 400 <= status < 500 and (kind := _FINAL.get(told.get("error", ""))):
            # With no id, a tool that lets `Refused` through would be taken as refused itself.
            return kind(message, effect_id="" if kind is Refused else None)
        if status == 413:
            return Invalid(f"{self.site}, or a proxy in front of it, refuses it as too large.")
        if 300 <= status < 400:
            return Misconfigured(f"{self.site} redirects, which is never followed. Check the URL.")
        return self._unanswered(f"HTTP {status}. {message}", retry_after(response))

    def _unanswered(self, why: str, retry_after: float = 0.0) -> Unanswered:
        return Unanswered(
            f"No sealed answer came from {self.site}: {why.rstrip('. ')}. The outcome is unknown. "
            "A repeat under the same key is safe.",
            retry_after,
        )


def _texts(body: bytes) -> dict[str, str]:
    try:
        told: Json = json.loads(body)
        return {name: shorten(text, 2000) for name, text in told.items() if isinstance(text, str)}
    except (ValueError, RecursionError, AttributeError):
        return {}


def retry_after(response: httpx.Response) -> float:
    text = response.headers.get("retry-after", "").strip()
    try:
        seconds = (
            int(text) if text.isdigit() else parsedate_to_datetime(text).timestamp() - time.time()
        )
    except (ValueError, OverflowError):
        return 0.0
    return min(max(seconds, 0.0), LONGEST_RETRY_AFTER)


def http_client(base: httpx.URL, tls: ssl.SSLContext | None) -> httpx.AsyncClient:
    """It has no time limit: put one around each whole exchange."""
    secure = base.scheme == "https"
    return httpx.AsyncClient(
        base_url=base.copy_with(query=None),
        # Loading the usual authorities is slow, and plain HTTP has no use for them.
        verify=tls or secure or ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT),
        trust_env=secure,  # a proxy from the environment must not see plain text
        follow_redirects=False,
        timeout=None,
        limits=httpx.Limits(keepalive_expiry=2),
        headers={"Content-Type": "application/json", "Accept-Encoding": "identity"},
    )


def checked_url(url: str, plaintext: bool, query: bool = False) -> httpx.URL:
    """Its errors do not quote the URL, which may hold a password."""
    try:
        base = httpx.URL(url.strip())
        usable = base.scheme in ("http", "https") and base.host and 0 <= (base.port or 0) < 65536
    except (httpx.InvalidURL, UnicodeError):
        usable = False
    if not usable or base.fragment:
        raise Invalid("The URL must look like https://HOST:PORT/PATH.")
    if base.query and not query:
        raise Invalid("The URL of a site takes no query.")
    if base.scheme == "http" and not plaintext and not _is_loopback(base.host):
        raise Invalid(
            f"{base.host} is not a loopback address, and seals hide nothing. Use https, or allow "
            "plaintext if the network between is private."
        )
    return base


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
