"""Lets an `App` run under virtual time: in place of its threads, all is on one process's loop."""

import asyncio
from contextvars import Context
from functools import partial

import onceward
from onceward._app.execute.runner import serving
from onceward._runtime.ports import Caller

from ..program import answer_early, served


def here():
    """The site whose process is running."""
    return asyncio.get_running_loop().site


class Host:
    """Also stands for its own mailbox, and for the places where the user's code runs."""

    def __init__(self, site):
        self.mailbox = self.places = self
        self.stopping = False
        self.answer = partial(answer_early, site)
        self._site = site

    def ask(self, work, caller=None):
        return served(work(self._site.worker), caller or Caller())

    def post(self, callback, *args):
        self._site.process.call_soon(callback, *args, context=Context())

    def start(self, job, is_async, origin):
        async def run():
            try:
                value = await job.work()
            except (Exception, asyncio.CancelledError) as error:
                job.end(None, error)
            else:
                job.end(value, None)

        context = origin.context.copy() if origin else Context()
        job.mailbox, job.task = self, self._site.process.create_task(run(), context=context)


class Running:
    """Every process here is on the same thread, so that thread's host is that of the moment."""

    def __getattr__(self, name):
        return getattr(here().host, name)


class App(onceward.App):
    def __init__(self):
        super().__init__("shop")
        serving.host = Running()

    def _host(self):
        return here().host
