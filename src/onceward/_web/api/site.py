"""The one way from a request to the ledger, past the limits of size, time and rate."""

import asyncio
import ipaddress
from collections import Counter
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from typing import TypeVar

from starlette.requests import ClientDisconnect, Request
from uvicorn.server import ServerState

from ..._app.host import Host
from ..._bus import arrivals
from ..._bus.rates import Rates, Turn
from ..._bus.senders import Senders
from ..._core.errors import Error, Invalid, Unavailable
from ..._core.messaging.wire import MAX_BODY, TooLarge
from ..._ops.server import ServerSession
from ..._runtime.ports import Caller
from ..._runtime.session import Work
from ..._runtime.session.commands import Commands, command
from .problems import Away, TooSlow

T = TypeVar("T")
Route = Callable[[bytes, Turn], Awaitable[T]]

BODY_TIMEOUT = 30.0
SMALL_BODY = 64 << 10
MOST_BUFFERED = 128 << 20  # of all larger bodies together
MOST_OF_ONE = MOST_BUFFERED // 2  # so that one address cannot keep out all others


class _Remote(Caller):
    def turn_away(self, why: str) -> Error:
        super().turn_away(why)
        return Away()


class Site(Commands):
    """The host of the console's sessions. It waits until `host` has started."""

    def __init__(self, host: Host, rate: float) -> None:
        super().__init__(host)
        self.host = host
        self.effects = ServerSession(host).effects().wait()
        self.url, self.bus, self.within = host.url, host.bus, host.within
        self.wait, self.tell, self.post, self.answer = host.wait, host.tell, host.post, host.answer
        self.rechecks: dict[str, arrivals.Recheck] = {}  # by the kind of arrival
        self.parts: list[AbstractAsyncContextManager[None]] = []  # that run on the server's loop
        self.connections = ServerState()  # the server ends them all, also those of a part's port
        self._rates = Rates(rate)
        self._senders = Senders(self.bus)
        self._buffered = 0
        self._shares: Counter[str] = Counter()

    async def ask(self, work: Work[T], caller: Caller | None = None) -> T:
        """Runs a command, unless the ledger is away."""
        self._require_ledger()
        return await self.host.ask(work, caller or _Remote())

    def _require_ledger(self) -> None:
        if self.host.ledger.failure:
            raise Away()  # or requests would pile up behind it

    async def serve(
        self,
        request: Request,
        work: Route[T],
        holds: bool = False,
        is_signed: Callable[[bytes], bool] = lambda _: False,
    ) -> T:
        """Reads the body, and runs `work` with it on the runtime's loop.

        Work that `holds` what it cannot record is run even while the ledger takes no writes.
        """
        body, counted, address = bytearray(), 0, address_of(request)
        _require_size(int(request.headers.get("content-length", 0)))
        try:
            async with asyncio.timeout(BODY_TIMEOUT):
                async for chunk in request.stream():
                    _require_size(len(body) + len(chunk))
                    body += chunk
                    if len(body) > SMALL_BODY:
                        self._count(address, len(body) - counted)
                        counted = len(body)
                        if self._buffered > MOST_BUFFERED or self._shares[address] > MOST_OF_ONE:
                            raise Unavailable("Too many large requests are under way.")
            if not holds:
                self._require_ledger()
            whole = bytes(body)
            return await self._answer(_Remote(), address, is_signed(whole), work, whole)
        except TimeoutError:
            raise TooSlow(f"The body did not arrive within {BODY_TIMEOUT:g} seconds.") from None
        except ClientDisconnect:
            raise Invalid("The body was cut short.") from None
        finally:
            self._count(address, -counted)

    @command
    async def _answer(
        self, _: object, by: Caller, address: str, is_signed: bool, work: Route[T], body: bytes
    ) -> T:
        async with self._rates.turn(address, is_signed) as turn:
            answer = await work(body, turn)
        if turn.sender:
            await self._senders.note(turn.sender, address)
        return answer

    def _count(self, address: str, size: int) -> None:
        self._buffered += size
        self._shares[address] += size
        if not self._shares[address]:
            del self._shares[address]


def _require_size(size: int) -> None:
    if size > MAX_BODY:
        raise TooLarge(f"The body is larger than the limit of {MAX_BODY:,} bytes.")


def address_of(request: Request) -> str:
    """One party commonly has a whole /64 of IPv6."""
    try:
        address = ipaddress.ip_address(request.client.host if request.client else "")
    except ValueError:
        return ""
    if isinstance(address, ipaddress.IPv6Address):
        return str(address.ipv4_mapped or address.packed[:8].hex())
    return str(address)
