"""One process's connection to the database: statements take time, and can be cut off."""

from functools import partialmethod

from onceward import Unavailable
from onceward._tasks import settle


class Wire:
    id = "simulated"

    def __init__(self, process, database, latency, on_write=None):
        """`on_write` may strike, and gives the extra delays of the write and of its reply."""
        self.away_until = 0.0
        self.writes = 0  # on their way
        self._process, self._clock = process, process.clock
        self._database, self._latency, self._on_write = database, latency, on_write

    def cut(self, seconds):
        self.away_until = max(self.away_until, self._clock.now + seconds)

    @property
    def failure(self):
        return "The database is unreachable." if self._clock.now < self.away_until else None

    def append(self, write):
        future = self._process.create_future()
        if not (self._process.dead or self._clock.stopped):
            there, back = self._on_write(write) if self._on_write else (0.0, 0.0)
            self.writes += 1
            self._clock.after(there + self._latency(), self._arrive, future, back, "append", write)
        return future

    async def _patiently(self, name, *args):
        future = self._process.create_future()
        self._clock.after(self._latency(), self._arrive, future, 0.0, name, *args)
        return await future

    async def _once(self, name, *args):
        if self.failure:
            raise Unavailable(self.failure)
        return await self._patiently(name, *args)

    def _arrive(self, future, back, name, *args):
        if self._clock.now < self.away_until:
            again = self.away_until + self._latency()
            return self._clock.at(again, self._arrive, future, back, name, *args)
        self.writes -= name == "append"
        answer = getattr(self._database, name)(*args)
        self._process.call_later(back + self._latency(), settle, future, answer)

    async def advertise(self, epoch, app, codes):
        """No worker reads it."""

    async def wake_deferred(self, app):
        """They come due by themselves."""

    async def retry_mishaps(self, app, codes):
        """Where no code changes, they come due by themselves."""

    async def strand(self, app, seconds):
        """No deploy here removes a tool for so long."""

    async def backlog(self, app, tools):
        """In no time, since every worker keeps asking."""
        return self._database.backlog(app, tools)

    async def cool(self, app, tool, tenant, until):
        """Where no tool has a limit, each worker learns of a Retry-After by itself."""

    dequeue = partialmethod(_patiently, "dequeue")
    read = partialmethod(_patiently, "read")
    before_last = partialmethod(_patiently, "before_last")
    expiry = partialmethod(_patiently, "expiry")
    sweep = partialmethod(_patiently, "sweep")
    sweep_fairly = partialmethod(_patiently, "sweep_fairly")
    postpone = partialmethod(_patiently, "postpone")
    revisit = partialmethod(_patiently, "revisit")
    held = partialmethod(_patiently, "held")
    named = partialmethod(_once, "named")
    permit = partialmethod(_once, "permit")
    renew = partialmethod(_once, "renew")
    end_lease = partialmethod(_once, "end_lease")
