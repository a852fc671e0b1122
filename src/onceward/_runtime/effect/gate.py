"""The calls of one tool in this process: who may start one next, under the tool's limits."""

import asyncio
import itertools
import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from ..._core.effect.limits import Limits, PermitRequest
from ..._core.errors import Error
from ..._tasks import Tasks, settle, within
from ..store import Store

TICK = 0.025  # between two requests that a limit turns down, so that other workers get a turn
LONGEST_PAUSE = 1.0
MOST_ASKED = 64
URGENT = "\0"  # the line of repeats, which have had their turn once, and may bring proof


class Permit:
    """The right to make one call. `start` may be called from any thread."""

    __slots__ = ("_gate", "epoch", "number", "sent_at", "started", "tenant")

    def __init__(self, gate: "Gate", tenant: str, epoch: int = 0, number: int = 0) -> None:
        self._gate, self.tenant, self.epoch, self.number = gate, tenant, epoch, number
        self.started: float | None = None
        self.sent_at: float | None = None  # when its request had surely been made

    def start(self) -> bool:
        """False if the lease that it was given under is over, so that others may have its place."""
        if self.epoch:
            lease = self._gate.lease
            if not lease.holds(self.epoch):
                return False
            self.started = lease.elapsed()
        return True

    def release(self) -> None:
        self._gate.release(self)


class _Ask(NamedTuple):
    tenant: str
    granted: "asyncio.Future[Permit | None]"


class Gate:
    """Tenants take turns. `cooling` gives the seconds for which a tenant must send nothing."""

    def __init__(
        self,
        app: str,
        tool: str,
        limits: Limits,
        timeout: float,
        store: Store,
        tasks: Tasks,
        cooling: Callable[[str], float],
        numbers: Iterator[int],
    ) -> None:
        self.lease = store.lease
        self.waiting = 0
        self._names, self._limits, self._timeout = (app, tool), limits, timeout
        self._is_shared = limits.are_shared
        self._ledger, self._tasks, self._cooling = store.ledger, tasks, cooling
        self._numbers = numbers
        self._running: dict[Permit, None] = {}
        self._changed: dict[Permit, None] = {}  # since the ledger was last told
        self._lines: dict[str, deque[_Ask]] = {}
        self._rest: asyncio.Future[None] | None = None  # of the pump, while that runs
        self._ask_at = -math.inf
        self._is_unsure = False  # the ledger may have granted permits whose reply was lost

    @property
    def has_news(self) -> bool:
        return bool(self._changed) or self._is_unsure

    def at_once(self, tenant: str, is_nested: bool) -> Permit | None:
        is_full = self._lines or len(self._running) >= self._limits.per_worker
        if self._is_shared or (is_full and not is_nested):
            return None
        self._running[permit := Permit(self, tenant)] = None
        return permit

    async def acquire(self, tenant: str, patience: float, urgent: bool) -> Permit | None:
        ask = _Ask(tenant, asyncio.Future())
        self._lines.setdefault(URGENT if urgent else tenant, deque()).append(ask)
        self.waiting += 1
        self._move()
        loop = asyncio.get_running_loop()
        timer = patience < math.inf and loop.call_later(patience, settle, ask.granted, None)
        try:
            return await ask.granted
        finally:
            self.waiting -= 1
            if timer:
                timer.cancel()

    def release(self, permit: Permit) -> None:
        if self._running.pop(permit, self) is self:
            return
        if self._is_shared:
            if permit.started is not None and permit.sent_at is None:
                permit.sent_at = self.lease.now().latest
            self._changed[permit] = None
        if self._lines or self._changed:
            self._move()

    def _move(self) -> None:
        if not self._is_shared:
            for ask in self._next(self._room()):
                self._grant(ask, Permit(self, ask.tenant))
        if self._rest:
            settle(self._rest, None)
        elif self._lines or self._changed:
            self._rest = asyncio.Future()
            self._tasks.spawn(self._pump())

    def _room(self) -> float:
        return self._limits.per_worker - len(self._running)

    def _next(self, most: float) -> list[_Ask]:
        """Those who are next: one of each tenant in turn. They stay in line until granted."""
        found: Iterable[_Ask] = ()
        lines: list[Iterator[_Ask]] = []
        for name, line in list(self._lines.items()):
            while line and line[0].granted.done():
                line.popleft()
            if not line:
                del self._lines[name]
            elif name == URGENT:
                found = (a for a in line if not (a.granted.done() or self._cooling(a.tenant)))
            elif len(lines) < most and not self._cooling(name):
                lines.append(ask for ask in line if not ask.granted.done())
        in_turn = filter(None, itertools.chain.from_iterable(itertools.zip_longest(*lines)))
        count = None if most == math.inf else max(int(most), 0)
        return list(itertools.islice(itertools.chain(found, in_turn), count))

    def _grant(self, ask: _Ask, permit: Permit) -> None:
        self._running[permit] = None
        self._send_back(ask.tenant)
        if ask.granted.done() or self._cooling(ask.tenant):
            self.release(permit)
        else:
            ask.granted.set_result(permit)

    def _send_back(self, tenant: str) -> None:
        if tenant in self._lines:
            self._lines[tenant] = self._lines.pop(tenant)

    async def _pump(self) -> None:
        """Waits out a cooldown, or asks the ledger for permits and tells it of their ends."""
        try:
            while self._lines or self.has_news or self._in_transit():
                rest = self._rest = asyncio.get_running_loop().create_future()
                if self._is_shared:
                    await self._exchange()
                else:
                    for ask in self._next(self._room()):
                        self._grant(ask, Permit(self, ask.tenant))
                await within(TICK, rest)
        finally:
            self._rest = None

    def _in_transit(self) -> list[Permit]:
        has_rate = self._limits.transit is not None
        return [permit for permit in self._running if permit.sent_at is None] if has_rate else []

    async def _exchange(self) -> None:
        lease, now = self.lease, self.lease.elapsed()
        for permit in self._in_transit():
            if permit.started is not None and permit.started + (self._limits.transit or 0) <= now:
                permit.sent_at, self._changed[permit] = lease.now().latest, None
        asks = self._next(min(self._room(), MOST_ASKED) if self._ask_at <= now else 0)
        if not (asks or self.has_news):
            return
        epoch, below = lease.epoch, next(self._numbers)
        wanted = {next(self._numbers): ask for ask in asks}
        told = [(p, (p.epoch, p.number, p in self._running, p.sent_at)) for p in self._changed]
        kept = [permit.number for permit in self._running]
        new = [(number, ask.tenant) for number, ask in wanted.items()]
        terms = *self._names, self._limits, self._timeout
        request = PermitRequest(*terms, epoch, below, kept, [news for _, news in told], new)
        try:
            granted, pause = await self._ledger.permit(request)
        except Error:
            self._is_unsure = True
            return await asyncio.sleep(LONGEST_PAUSE / 4)
        self._is_unsure = False
        for permit, (*_, running, _) in told:
            if running == (permit in self._running):
                del self._changed[permit]
        if len(granted) < len(asks):
            self._ask_at = lease.elapsed() + min(max(pause, TICK), LONGEST_PAUSE)
        for ask in asks if len(self._lines) > MOST_ASKED else ():
            self._send_back(ask.tenant)  # or tenants at their own limit would fill each request
        for number in granted:
            self._grant(wanted[number], Permit(self, wanted[number].tenant, epoch, number))
