"""One call into a tool's code: the last check before it starts, and its timeout."""

import asyncio
import math
from collections.abc import Awaitable, Callable
from contextvars import Context
from typing import Any

from ..._core.effect.evidence import Reply
from ..._tasks import settle
from ..ports import Order, ToolCode

GRACE = 0.1  # for a cancelled call to end, before it is recorded as still running
LONGEST = 3600.0  # to which progress and questions can extend a call

# Records that a call may run for so many seconds more, and whether it is idle. False if it may not.
Extend = Callable[[float, bool], Awaitable[bool]]


class Timeouts:
    """Calls with one timeout expire in the order of their start, so one timer serves them all."""

    def __init__(self) -> None:
        self._running: dict[float, dict[Invocation, float]] = {}

    def watch(self, call: "Invocation", timeout: float) -> dict["Invocation", float]:
        """Returns the mapping from which a call that ends in time removes itself."""
        running = self._running.get(timeout)
        if running is None:
            running = self._running[timeout] = {}
            call.loop.call_later(timeout, self._expire, timeout, context=Context())
        running[call] = call.loop.time() + timeout
        return running

    def _expire(self, timeout: float) -> None:
        loop, running = asyncio.get_running_loop(), self._running[timeout]
        for call, deadline in running.items():
            if deadline > loop.time():
                loop.call_at(deadline, self._expire, timeout)
                return
            settle(call.waking, None)
        del self._running[timeout]


class Invocation:
    """`last` is the reply and the object returned or raised, once the call has really ended."""

    _progressed = -math.inf
    _idle = False

    def __init__(
        self, timeout: float, allowed: Callable[[], bool], extend: Extend | None = None
    ) -> None:
        self.loop = asyncio.get_running_loop()
        self.last: tuple[Reply, Any] | None = None
        self.waking: asyncio.Future[None] = asyncio.Future(loop=self.loop)
        self._timeout = timeout
        self._allowed = allowed
        self._extend = extend
        # Whichever thread is first sets the start: a time, or None for never.
        self._race: dict[str, float | None] = {}
        self._cancelled = False

    def may_start(self) -> bool:
        start = self.loop.time() if self._allowed() else None
        return self._race.setdefault("start", start) is not None

    def note_progress(self) -> None:
        self._progressed = self.loop.time()

    async def set_idle(self, idle: bool) -> bool:
        self._idle = idle
        self.note_progress()
        return self._extend is not None and await self._extend(self._timeout, idle)

    async def first(self, code: ToolCode, order: Order, timeouts: Timeouts) -> tuple[Reply, Any]:
        """The reply, or the timeout if that comes sooner."""
        running = timeouts.watch(self, self._timeout)
        cancel = code.start(order, self._done)
        await self.waking
        del running[self]
        if self.last is None:
            started = self._race.setdefault("start", None)
            if started is None:
                self._done(Reply("not_sent", "its event loop was too busy to start it"), None)
            elif not await self._ends_in_time(started):
                self._cancelled = True
                cancel()
                await self._ends_within(GRACE)
        return self.last or (self._timed_out(), None)

    async def end(self) -> tuple[Reply, Any]:
        while self.last is None:
            await self._ends_within(None)
        return self.last

    async def _ends_in_time(self, started: float) -> bool:
        """Progress is recorded only once the timeout is up, so a quick call costs no write."""
        deadline = started + self._timeout
        while not await self._ends_within(deadline - self.loop.time()):
            now = self.loop.time()
            later = min(
                (now if self._idle else self._progressed) + self._timeout, started + LONGEST
            )
            if later <= max(now, deadline) or self._extend is None:
                return False
            if not await self._extend(later - now, self._idle):
                return self.last is not None
            deadline = later
        return True

    async def _ends_within(self, seconds: float | None) -> bool:
        if self.last is None:
            self.waking = asyncio.Future()
            await asyncio.wait([self.waking], timeout=seconds)
        return self.last is not None

    def _timed_out(self) -> Reply:
        if self._progressed > -math.inf:
            limits = f"{self._timeout:g} seconds of its last progress, or {LONGEST:g} of its start"
            return Reply("unknown", f"no reply within {limits}")
        return Reply("unknown", f"no reply within {self._timeout:g} seconds")

    def _done(self, reply: Reply, value: Any) -> None:
        if self._cancelled and isinstance(value, asyncio.CancelledError):
            reply = self._timed_out()
        self.last = self.last or (reply, value)
        settle(self.waking, None)
