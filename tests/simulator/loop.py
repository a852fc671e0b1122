"""Virtual time, and event loops that stand for processes: each can be frozen or killed."""

import asyncio
import heapq
import itertools
from collections import deque

START = 1_000_000.0
MOST_AT_ONCE = 100_000


class Clock:
    def __init__(self):
        self.now = START
        self.ready = deque()
        self.running = None
        self.stopped = False
        self._timers = []
        self._order = itertools.count()

    def at(self, when, callback, *args):
        heapq.heappush(self._timers, (when, next(self._order), callback, args))

    def after(self, delay, callback, *args):
        self.at(self.now + delay, callback, *args)

    def run(self):
        while not self.stopped:
            when, _, callback, args = heapq.heappop(self._timers)
            self.now = max(self.now, when)
            callback(*args)
            self.run_ready()

    def run_ready(self):
        for _ in range(MOST_AT_ONCE):
            if not self.ready:
                return
            process, handle = self.ready.popleft()
            process.run(handle)
        raise RuntimeError("a process spins without waiting for anything")


class Process(asyncio.AbstractEventLoop):
    def __init__(self, clock, name, on_error):
        self.clock, self.name = clock, name
        self.dead = False
        self._thaws = 0.0
        self._on_error = on_error
        self._stalled = []
        self._tasks = {}

    def kill(self):
        self.dead = True

    def freeze(self, seconds):
        self._thaws = max(self._thaws, self.clock.now + seconds)
        self.clock.at(self._thaws, self._thaw)

    def _thaw(self):
        self.clock.ready += ((self, handle) for handle in self._stalled)
        self._stalled.clear()

    @property
    def is_halted(self):
        return self.dead or self.clock.now < self._thaws

    def run(self, handle):
        if self.is_halted:
            self._stalled.append(handle)
        elif not handle.cancelled():
            if self.clock.running is not self:
                self.clock.running = self
                asyncio._set_running_loop(self)
            handle._run()

    def close(self):
        """Unwinds its tasks now. Left to the collector, they would do so in another schedule."""
        self.dead, self._thaws, self._on_error = False, 0.0, lambda _: None
        self._thaw()
        while self._tasks:
            for task in list(self._tasks):
                task.cancel()
            self.clock.run_ready()

    def time(self):
        return self.clock.now

    def call_soon(self, callback, *args, context=None):
        handle = asyncio.Handle(callback, args, self, context)
        self.clock.ready.append((self, handle))
        return handle

    def call_later(self, delay, callback, *args, context=None):
        return self.call_at(self.clock.now + delay, callback, *args, context=context)

    def call_at(self, when, callback, *args, context=None):
        handle = asyncio.Handle(callback, args, self, context)
        self.clock.at(when, self.run, handle)
        return handle

    def create_future(self):
        return asyncio.Future(loop=self)

    def create_task(self, coro, **options):
        task = asyncio.Task(coro, loop=self, **options)
        self._tasks[task] = None
        task.add_done_callback(self._tasks.pop)
        return task

    def get_debug(self):
        return False

    def call_exception_handler(self, context):
        self._on_error(context.get("exception") or RuntimeError(context["message"]))
