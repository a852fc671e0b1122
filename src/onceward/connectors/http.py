"""Requests on httpx for a tool of your own, with each outcome read as what it proves."""

import re
import time
from collections.abc import Callable, Collection
from typing import Any, ClassVar, Generic, TypeVar

import httpx

from .. import PENDING, Invalid, NotSent
from .._core.errors import OwnPause
from ..client._link import retry_after
from ._exchange import Exchange, Rejected, Unknown
from ._setup_faults import not_carried_out

__all__ = ["HTTP", "AsyncHTTP"]

_C = TypeVar("_C", httpx.Client, httpx.AsyncClient)
_Read = Callable[[httpx.Response], Any]

_READS = ("GET", "HEAD", "OPTIONS")
# What HTTP itself says of a status. Any that is missing here proves nothing.
_BY_SPECIFICATION = {
    **dict.fromkeys((200, 201, 203, 204, 205, 206), "confirmed"),
    202: "pending",
    401: "no_access",
    412: "refused",
    # Not 408, which a framework's time limit gives while the handler runs on.
    **dict.fromkeys((421, 425), "not_sent"),
}


def _body(response: httpx.Response) -> Any:
    if not response.content:
        return None
    kind = response.headers.get("content-type", "").partition(";")[0].strip().lower()
    return response.json() if kind.endswith(("/json", "+json")) else response.text


def _meanings(**named: Collection[int]) -> dict[int, str]:
    meanings: dict[int, str] = {}
    for meaning, statuses in named.items():
        if not isinstance(statuses, Collection) or not all(
            isinstance(status, int) and 200 <= status <= 599 for status in statuses
        ):
            raise Invalid(f"{meaning} must list statuses from 200 to 599, not {statuses!r}.")
        for status in statuses:
            if meanings.setdefault(status, meaning) != meaning:
                raise Invalid(f"{status} cannot be both {meanings[status]} and {meaning}.")
    return _BY_SPECIFICATION | meanings


class _Service(Generic[_C]):
    _takes: ClassVar[type]

    def __init__(
        self,
        client: _C,
        *,
        key_header: str | None = "Idempotency-Key",
        quoted: bool = False,
        confirmed: Collection[int] = (),
        refused: Collection[int] = (),
        stored: Collection[int] = (),
        not_sent: Collection[int] = (),
        reason: Callable[[httpx.Response], object] | None = None,
    ) -> None:
        """Writes carry the effect id in `key_header`: `quoted` for the IETF draft, else plain.

        The four lists name the statuses that the service says prove more than HTTP does. `reason`
        picks the words of a failed reply that may be stored and shown.
        """
        if not isinstance(client, self._takes):
            raise Invalid(
                f"{type(self).__name__} takes an httpx.{self._takes.__name__}, "
                f"not {type(client).__name__}."
            )
        if isinstance(client.auth, httpx.DigestAuth):
            raise Invalid("Digest auth sends a request twice, so no failure would prove anything.")
        if key_header is not None and not re.fullmatch(r"[\w-]+", key_header, re.ASCII):
            raise Invalid(f"key_header must be the name of a header, not {key_header!r}.")
        self._client: _C = client
        self._key_header = key_header
        self._quoted = quoted
        self._reason = reason
        self._meanings = _meanings(
            confirmed=confirmed, refused=refused, stored=stored, not_sent=not_sent
        )
        self._paused: dict[bytes, float] = {}

    def _begin(
        self, method: str, url: httpx.URL | str, options: dict[str, Any]
    ) -> tuple[Exchange, httpx.Request]:
        exchange = Exchange(self._client)
        request = exchange.prepare(method, url, options)
        if (left := self._paused.get(request.url.netloc, 0) - time.monotonic()) > 0:
            why = f"{request.url.host} asked for a pause"
            raise exchange.alone(OwnPause(why, retry_after=left))
        if request.method not in _READS:
            exchange.claim()
            if self._key_header and exchange.attempt._sends:
                key = exchange.attempt.effect_id
                request.headers[self._key_header] = f'"{key}"' if self._quoted else key
        return exchange, request

    def _end(self, exchange: Exchange, response: httpx.Response, read: _Read) -> Any:
        meaning, pause = self._meaning(response)
        if meaning == "confirmed":
            return read(response)
        if meaning == "pending":
            return PENDING
        if pause and response.status_code in (403, 429, 503):
            # The runtime hears of a pause only with NotSent, and only for that one tool.
            self._paused[response.request.url.netloc] = time.monotonic() + pause
        why = f"a {exchange.name} got {response.status_code}{self._words(response)}"
        if meaning == "not_sent":
            # A client with no base URL may serve many hosts, of which only this one has asked.
            is_only = response.request.url.netloc == self._client.base_url.netloc
            kind = NotSent if is_only else OwnPause
            raise exchange.answered(kind(why, retry_after=pause), response)
        if meaning == "no_access":
            raise exchange.answered(not_carried_out(why), response)
        if meaning in ("refused", "stored"):
            # The answer to a read, or to a hook, is no recorded outcome of the effect.
            writes = response.request.method not in _READS and exchange.attempt._sends
            stored = meaning == "stored" and writes
            raise exchange.answered(Rejected(why, response.status_code, stored), response)
        raise Unknown(why)

    def _meaning(self, response: httpx.Response) -> tuple[str | None, float]:
        """What the reply proves, and the pause that it asks for."""
        return self._meanings.get(response.status_code), retry_after(response)

    def _words(self, response: httpx.Response) -> str:
        try:
            words = self._reason and self._reason(response)
        except (ValueError, LookupError, TypeError, AttributeError):
            return ""  # an error page of another shape proves what its status does
        return f": {words}" if words else ""


class HTTP(_Service[httpx.Client]):
    """A service as plain tools call it."""

    _takes = httpx.Client

    def request(
        self, method: str, url: httpx.URL | str, *, read: _Read = _body, **options: Any
    ) -> Any:
        """What the tool should return: the reply's body, or what `read` makes of it, or `PENDING`.

        The options are those of httpx's `build_request`.
        """
        exchange, request = self._begin(method, url, options)
        try:
            response = self._client.send(request, follow_redirects=False)
        except httpx.HTTPError as error:
            raise exchange.broken(error) from None
        return self._end(exchange, response, read)


class AsyncHTTP(_Service[httpx.AsyncClient]):
    """A service as async tools call it."""

    _takes = httpx.AsyncClient

    async def request(
        self, method: str, url: httpx.URL | str, *, read: _Read = _body, **options: Any
    ) -> Any:
        """As `HTTP.request`."""
        exchange, request = self._begin(method, url, options)
        try:
            response = await self._client.send(request, follow_redirects=False)
        except httpx.HTTPError as error:
            raise exchange.broken(error) from None
        return self._end(exchange, response, read)
