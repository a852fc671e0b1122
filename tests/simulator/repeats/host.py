"""The real `Host` under virtual time. Its thread and its callers' share one process's loop."""

import asyncio
import contextlib
from types import SimpleNamespace
from unittest import mock

from onceward._app import host
from onceward._app.execute.runner import serving
from onceward._mcp.gateway import gate

from .. import loop
from ..mishaps.host import Running, here
from ..plan import LEASE

BETWEEN_THREADS = 0.0002


class Process(loop.Process):
    def call_soon_threadsafe(self, callback, *args, context=None):
        return self.call_later(BETWEEN_THREADS, callback, *args, context=context)

    def is_running(self):
        return True

    def is_closed(self):
        return False

    def close(self):
        for task in asyncio.all_tasks(self) - self._tasks.keys():  # a host makes some itself
            self._tasks[task] = None
            task.add_done_callback(self._tasks.pop)
        super().close()


class Host(host.Host):
    """Only its start and its stop are the simulator's."""

    def __init__(self, site):
        with mock.patch.object(host, "start_thread", lambda *_: None):
            super().__init__("shop", None, False, LEASE, None, loop=site.process)
        self.ledger, self.bus = site.wire, SimpleNamespace(lease=site.worker.lease)
        self._site = site
        self.places._threads = SimpleNamespace(start=lambda _: site.world.fail("a thread is begun"))
        site.spawn(self._live)

    def _answer(self, caller, value, error):
        self._site.answering(caller)
        super()._answer(caller, value, error)

    async def _live(self, site):
        worker = self._worker = site.worker
        for work, caller in self._early:
            self._begin(work, caller)
        worker.tasks.spawn(self._watch(worker))
        await self._stop.wait()
        self._stopping = True
        await worker.drain()
        await asyncio.sleep(0.01)
        await worker.lease.end()
        self.ended.set_result(None)


@contextlib.contextmanager
def virtual(clock):
    serving.host = Running()
    with (
        mock.patch.object(host, "elapsed", lambda: clock.now),
        mock.patch.object(gate, "Host", lambda *_: here().host),
    ):
        yield
