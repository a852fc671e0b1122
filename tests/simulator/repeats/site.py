"""A process with a door in it, to which clients send their calls."""

import asyncio
import math

from onceward import Unavailable

from .. import world
from .client import SILENCE
from .host import Host


class Site(world.Site):
    """A door supplies `_code`, `open`, `close` and `answer`."""

    closing, ended = False, math.inf

    def __init__(self, world, name):
        super().__init__(world, name)
        self.process.site, self.host = self, Host(self)
        self._opened = self.process.create_task(self._open())
        self.started = world.clock.now
        self._serving = {}  # each task, with whom to give its reply
        self._cancel_notes = {}  # by task

    async def _open(self):
        try:
            await self.open()
        except Unavailable:  # a door that cannot reach the database at its start exits
            self.world.kill(self)

    def submit(self, client, call, deliver):
        """Gives the function with which the client cancels."""

        async def serve():
            reply = await self.answer(client, call)
            self._serving.pop(task)(reply)

        def ended(_):
            self._serving.pop(task, None)
            if not task.cancelled() and task.exception():
                self.world.fail(task.exception())

        self.world.faults.strike(self, call.wish.id, "arrival")
        if self.process.dead:
            deliver(SILENCE)
        task = self.process.create_task(serve())
        task.add_done_callback(ended)
        self._serving[task] = deliver
        return lambda: self.process.call_soon(self._cancel, task)

    def on_cancel(self, note):
        """As on MCP, where a cancel is read before the calls that were sent after it."""
        self._cancel_notes[asyncio.current_task()] = note

    def _cancel(self, task):
        if note := self._cancel_notes.pop(task, None):
            note()
        task.cancel()

    def answering(self, caller):
        """The runtime is about to answer one who has asked it for something."""

    @property
    def is_open(self):
        return self._opened.done() and not (self.closing or self.process.dead)

    def hang_up(self):
        for deliver in self._serving.values():
            deliver(SILENCE)

    def stop(self):
        """In good order, as when its client has quit."""

        async def close(_):
            await self.close()
            self.world.kill(self)

        if not self.closing:
            self.closing = True
            self.spawn(close)
