"""Takes queued effects out of the ledger a few at a time, and from each tenant in turn."""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable

from ..._core.effect.key import Key
from ..._core.records.identity import tag
from ..ports import Code
from ..store import Store
from ..stream import Stream
from .limiter import Limiter

log = logging.getLogger("onceward")

POLL = 0.25
REFILL = 0.02
BATCH = 64
FEWEST = 16  # of a tenant's effects in memory, below which more are taken
STRANDED_AFTER = 600.0  # for which no worker has had a tool, before its queue turns into holds


class _Queue:
    def __init__(self) -> None:
        self.taken: dict[Stream[Key], str] = {}  # with its tenant's tag, until its turn has come
        self.last: str | None = None  # the tenant that was served last
        self.is_dry = False  # the last look found nothing more to take


class Backlog:
    """`drive` moves a stream on, and `is_driven` tells whether that is still going on."""

    def __init__(
        self,
        app: str,
        store: Store,
        code: Code,
        limiter: Limiter,
        drive: Callable[[Stream[Key]], None],
        is_driven: Callable[[Stream[Key]], bool],
    ) -> None:
        self._app, self._store, self._code, self._limiter = app, store, code, limiter
        self._drive, self._is_driven = drive, is_driven
        self._queues: dict[str, _Queue] = {}

    def has(self, tool: str, tenant: str | None) -> bool:
        """Whether the tenant has effects ahead of a new one."""
        queue = self._queues.get(tool)
        return queue is not None and tag(tenant) in queue.taken.values()

    async def poll(self) -> None:
        """Learns of the cooldowns and the queues that any worker has begun."""
        cooldowns, tools = await self._store.ledger.backlog(self._app, list(self._code.tools))
        self._limiter.learn(cooldowns)
        for tool in tools:
            self._queues.setdefault(tool, _Queue()).is_dry = False

    async def keep(self, is_stopping: Callable[[], bool]) -> None:
        poll_at = (elapsed := self._store.lease.elapsed)() + POLL
        strand_at = elapsed() + STRANDED_AFTER / 10
        while not is_stopping():
            try:
                if elapsed() >= poll_at:
                    poll_at = elapsed() + POLL
                    await self.poll()
                if elapsed() >= strand_at:
                    strand_at = elapsed() + STRANDED_AFTER / 10
                    await self._store.ledger.strand(self._app, STRANDED_AFTER)
                for tool, queue in list(self._queues.items()):
                    await self._refill(tool, queue)
            except Exception:
                log.exception("Queued effects could not be taken, and will be tried again.")
            await asyncio.sleep(REFILL if self._queues else max(poll_at - elapsed(), 0) + 0.001)

    async def _refill(self, tool: str, queue: _Queue) -> None:
        before, taken = len(queue.taken), queue.taken.items()
        queue.taken = {s: tenant for s, tenant in taken if self._is_driven(s) and _is_waiting(s)}
        if queue.is_dry and len(queue.taken) == before:
            if not before:
                del self._queues[tool]
            return
        queue.is_dry = True
        if len(queue.taken) >= 2 * BATCH or self._limiter.cooling(tool, None) > POLL:
            return
        served = [tenant for tenant, n in Counter(queue.taken.values()).items() if n >= FEWEST]
        seconds = self._store.lease.seconds
        rows = await self._store.ledger.dequeue(self._app, tool, queue.last, served, seconds, BATCH)
        queue.is_dry = not rows and queue.last is None
        queue.last = rows[-1][1] if rows else None
        for name, tenant in rows:
            queue.taken[stream := self._store.named(name)] = tenant
            self._drive(stream)


def _is_waiting(stream: Stream[Key]) -> bool:
    return not stream.head.log_id or any(effect.in_queue for effect in stream.state)
