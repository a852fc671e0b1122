"""`Provider` over HTTP on loopback, in a process of its own.

    from onceward._lab.chaos.client import Client, NoReply
    from onceward._lab.chaos.plan import Plan
    from onceward._lab.chaos.provider import Fault, Request, Terms
    from onceward._lab.chaos.server import running

    with running() as provider:             # a Client; other processes use Client(provider.port)
        terms = {"charge": Terms(dedupes_for=3600), "email": Terms()}
        provider.reset(Plan(seed=1, terms=terms, rates={Fault.REPLY_LOST: 0.1}))

        # An Answer, or NoReply. Async code has `asend`, `alookup` and `avoid`.
        provider.send(Request("charge", id="key-1", order="7"), timeout=1)
        provider.lookup("charge", "key-1")

        provider.stall(tool="email", applied=True)   # the next such send gets no reply yet
        call = provider.caught(timeout=10)           # None if no such send came
        os.kill(call.pid, signal.SIGKILL)
        provider.release()

        provider.outage(0.5)                # every request gets a 500 for that long
        records = provider.records()        # .events for the checker, .faults, .calls

A send's fault is a function of the seed, the tool, the order and how many such sends came before,
so that different engines meet the same ones. Questions and voids fail only in an outage.
Wait until `records.quiet_at` for late commits. The process ends with the one that started it.
"""

import asyncio
import contextlib
import math
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any

from pydantic import TypeAdapter
from pydantic_core import from_json, to_json

from .client import Client
from .deals import is_item
from .meetings import Meetings
from .plan import KEY_EXPIRY, OUTAGE, OVERDUE, UNTIL_EXPIRY, Call, Plan, Records
from .provider import Answer, Fault, Request, Rest, Terms, operation
from .world import World

_CODES = {"declined": 402, "barred": 409, "busy": 429, "error": 500, "partial": 207, "absent": 404}

_OTHER_VERBS = (
    *("stall", "caught", "release", "outage", "records"),
    *("read", "stands", "meet", "sign", "listing", "missing"),
)
_TURNED_AWAY = (Fault.REQUEST_LOST, Fault.ERROR_BEFORE, Fault.RATE_LIMIT)


@dataclass
class _Stall:
    tool: str | None
    order: str | None
    pid: int | None
    passes: int | None  # the sends of deals that are yet to go through; None catches others too
    applied: bool
    caught: "asyncio.Future[Call]"

    def catches(self, call: Call) -> bool:
        if self.passes is not None:
            if not is_item(call.order):
                return False
            self.passes -= 1
            if self.passes >= 0:
                return False
        wanted = ((self.tool, call.tool), (self.order, call.order), (self.pid, call.pid))
        return not self.caught.done() and all(a in (None, b) for a, b in wanted)


class _Service:
    """One plan's provider. A reset replaces it, so nothing in flight reaches the next."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._provider = World(plan.terms)
        self._meetings = Meetings()
        self._signed: dict[str, float] = {}
        self._calls: list[Call] = []
        self._sends: Counter[str] = Counter()
        self._forgets: dict[str, float] = {}
        self._to_double = dict(plan.doubled)
        self._to_delay = dict(plan.delayed)
        self._listings = 0
        self._back_at = self._quiet_at = 0.0
        self._stalls: list[_Stall] = []
        self._released = asyncio.Event()

    async def serve(self, verb: str, body: dict[str, Any], gone: asyncio.Future[Any]) -> Any:
        """None if there is to be no reply. `gone` is done once the caller has hung up."""
        request = Request(*body["request"])
        if delay := self._to_delay.pop(operation(request.tool, request.order), 0.0):
            self._quiet_at = max(self._quiet_at, time.monotonic() + delay)
            await asyncio.sleep(delay)
        call = Call(verb, request.tool, request.id, request.order, body["pid"], time.monotonic())
        call.cents, call.began, call.delayed = request.cents, request.began, bool(delay)
        self._calls.append(call)
        gone.add_done_callback(lambda _: _end(call))
        answer: Answer | None
        if call.arrived < self._back_at:
            call.fault, answer = OUTAGE, Answer("error")
        elif verb == "lookup":
            answer = self._provider.lookup(call.arrived, call.tool, call.id)
        elif verb == "void":
            answer = self._provider.void(call.arrived, call.id)
        else:
            answer = await self._send(call, request, body["lands_by"] or math.inf, gone)
        if answer and not gone.done():
            call.status = answer.status
        _end(call)
        return answer

    async def _send(
        self, call: Call, request: Request, lands_by: float, gone: asyncio.Future[Any]
    ) -> Answer | None:
        name = operation(call.tool, call.order)
        self._sends[name] += 1
        call.nth = self._sends[name]
        fault, late_by, silent = self._plan.draw(call.tool, call.order, call.nth)
        call.fault = fault
        if name in self._plan.overdue and call.nth == 1:
            call.fault, fault = OVERDUE, Fault.LATE_COMMIT
            late_by, lands_by = self._plan.overdue[name], math.inf
        elif name in self._plan.expiring and call.nth == 1:
            call.fault, fault, late_by, silent = KEY_EXPIRY, Fault.REPLY_LOST, 0.0, False
            self._forgets[name] = call.arrived + self._plan.terms[call.tool].dedupes_for
        elif call.arrived < self._forgets.get(name, 0.0):
            call.fault = UNTIL_EXPIRY
            return Answer("error")

        stall, released = next((s for s in self._stalls if s.catches(call)), None), self._released
        if stall:
            stall.caught.set_result(call)
        if stall and not stall.applied:
            await released.wait()
        if call.tool in self._plan.takes:
            await asyncio.sleep(self._plan.takes[call.tool])
        now = time.monotonic()
        if now + late_by > lands_by:
            call.dropped, answer = True, None
        else:
            self._quiet_at = max(self._quiet_at, now + late_by)
            halved = self._plan.halves(call.tool, call.order, call.nth)
            answer = self._provider.send(now, request._replace(halved=halved), fault, late_by)
            if name in self._to_double and fault not in _TURNED_AWAY:
                call.doubled, late_by = True, late_by + self._to_double.pop(name)
                self._quiet_at = max(self._quiet_at, now + late_by)
                self._provider.send(now, request, Fault.LATE_COMMIT, late_by)
        if stall:
            await released.wait()
        if answer is None and silent:
            await asyncio.wait([gone])
        return answer

    async def stall(
        self,
        tool: str | None,
        order: str | None,
        pid: int | None,
        passes: int | None,
        applied: bool,
    ) -> bool:
        self._stalls.append(_Stall(tool, order, pid, passes, applied, asyncio.Future()))
        return True

    async def caught(self, timeout: float) -> list[Call]:
        if self._stalls:
            await asyncio.wait([stall.caught for stall in self._stalls], timeout=timeout)
        return [stall.caught.result() for stall in self._stalls if stall.caught.done()]

    async def release(self) -> bool:
        self._released.set()
        self._stalls, self._released = [], asyncio.Event()
        return True

    async def outage(self, seconds: float) -> bool:
        self._back_at = time.monotonic() + seconds
        return True

    async def records(self) -> Records:
        self._provider.land(time.monotonic())
        faults = Counter(str(call.fault) for call in self._calls if call.fault)
        more = self._provider.accounts, self._meetings.met, self._signed, self._listings
        return Records(self._provider.events, self._calls, faults, self._quiet_at, *more)

    async def listing(self, tool: str, since: float) -> list[tuple[str, Answer]] | None:
        if (now := time.monotonic()) < self._back_at:
            return None
        self._listings += 1
        return self._provider.listing(now, tool, since)

    async def missing(self, tool: str, id: str) -> Rest | None:
        now = time.monotonic()
        return None if now < self._back_at else self._provider.missing(now, tool, id)

    async def read(self, account: str) -> list[int]:
        """It outwaits an outage."""
        await asyncio.sleep(self._back_at - time.monotonic())
        self._provider.land(time.monotonic())
        return self._provider.accounts.get(account, [])

    async def stands(self, receipt: int) -> bool | None:
        self._provider.land(now := time.monotonic())
        return None if now < self._back_at else self._provider.entries[receipt - 1].standing

    async def meet(self, place: str, who: str, patience: float) -> bool:
        await self._meetings.attend(place, who, patience)
        return True

    async def sign(self, item: str) -> bool:
        """An approver is about to decide, so whatever arrived before did so without them."""
        self._signed.setdefault(item, time.monotonic())
        return True


def _end(call: Call) -> None:
    call.ended = call.ended or time.monotonic()


class _Front:
    """HTTP/1.0: one POST to a connection, with a line of JSON for its body."""

    def __init__(self) -> None:
        self._service = _Service(Plan(0, {}))

    async def connected(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError, EOFError):
            verb = (await reader.readuntil(b"\r\n\r\n")).split()[1][1:].decode()
            body = from_json(await reader.readuntil(b"\n"))
            gone = asyncio.ensure_future(_hung_up(reader))
            if (reply := await self._reply(verb, body, gone)) is not None:
                code = HTTPStatus(_CODES.get(reply.status, 200) if type(reply) is Answer else 200)
                writer.write(f"HTTP/1.0 {code} {code.phrase}\r\n\r\n".encode() + to_json(reply))

    async def _reply(self, verb: str, body: dict[str, Any], gone: asyncio.Future[Any]) -> Any:
        if verb in ("send", "lookup", "void"):
            return await self._service.serve(verb, body, gone)
        if verb == "reset":
            await self._service.release()
            body["terms"] = {tool: Terms(*terms) for tool, terms in body["terms"].items()}
            self._service = _Service(_PLAN.validate_python(body))
            return True
        if verb in _OTHER_VERBS:
            return await getattr(self._service, verb)(**body)
        return None


_PLAN = TypeAdapter(Plan)


async def _hung_up(reader: asyncio.StreamReader) -> None:
    with contextlib.suppress(OSError):
        await reader.read()


async def _main() -> None:
    server = await asyncio.start_server(_Front().connected, "127.0.0.1", 0, backlog=1024)
    print(server.sockets[0].getsockname()[1], flush=True)
    await asyncio.to_thread(sys.stdin.read)


@contextlib.contextmanager
def running() -> Iterator[Client]:
    """Starts a provider process. It has no tools until its first `reset`."""
    command = [sys.executable, "-P", "-m", __name__]
    pipe = subprocess.PIPE
    # In a session of its own, so that Ctrl-C reaches only its owner.
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, start_new_session=True) as process:
        try:
            port = process.stdout.readline() if process.stdout else b""
            if not port:
                raise RuntimeError("The provider process ended while starting.")
            yield Client(int(port))
        finally:
            process.kill()


if __name__ == "__main__":
    asyncio.run(_main())
