"""A host whose runtime and whose user's code hear of each other late, as two threads do."""

import asyncio
from contextvars import Context

from onceward._app.execute.mailbox import Mailbox
from onceward._runtime.ports import Caller
from onceward._tasks import settle

from ..mishaps import host


class _Lagging:
    """A process's loop, as another thread reaches it."""

    def __init__(self, site):
        self._process, self._random = site.process, site.world.random

    def call_soon_threadsafe(self, callback, context):
        if (luck := self._random.random()) < 0.8:
            self._process.call_soon(callback, context=context)
        else:
            self._process.call_later(0.01 * luck**20, callback, context=context)

    def is_closed(self):
        return False


class Host(host.Host):
    def __init__(self, site):
        super().__init__(site)
        self.mailbox, self._back = Mailbox(_Lagging(site)), Mailbox(_Lagging(site))
        self.post, self.answer = self.mailbox.post, self._answer
        self._waiting = {}

    async def ask(self, work, caller=None):
        caller = caller or Caller()
        answer = self._waiting[caller] = asyncio.Future()
        self.post(self._begin, work, caller)
        try:
            value, error = await answer
        except asyncio.CancelledError:
            self.post(caller.leave)
            raise
        if error:
            raise error
        return value

    def _begin(self, work, caller):
        if self.stopping:
            caller.on_gone = None
            self.answer(caller, None, caller.turn_away("The app has stopped"))
        else:
            self._site.process.create_task(self._serve(work, caller), context=Context())

    async def _serve(self, work, caller):
        try:
            self.answer(caller, await work(self._site.worker))
        except Exception as error:
            self.answer(caller, None, error)

    def _answer(self, caller, value, error=None):
        if answer := self._waiting.pop(caller, None):
            self._back.post(settle, answer, (value, error))

    def start(self, job, is_async, origin):
        super().start(job, is_async, origin)
        job.mailbox = self._back
