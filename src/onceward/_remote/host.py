"""The worker that a site runs for one session of a remote agent."""

import asyncio
from collections.abc import Callable, Mapping
from typing import Any

from .._app.execute.calling import Do, Script
from .._app.execute.handler_pool import HandlerPool
from .._app.host import Deliver, Host
from .._app.inbox import Inbox
from .._bus import effects
from .._core.effect.evidence import Reply
from .._core.errors import Error
from .._core.records.types import Json
from .._ledger.lines import Lines
from .._runtime.ports import FIRST_PATIENCE, Caller, Code
from .._runtime.session import Command, Work
from .._runtime.worker import Worker
from .scopes import being_served

LAST_WORDS = 0.05  # for the calls that never left to be told so


class _Unpooled(HandlerPool):
    """An agent keeps no connection of the site's."""

    def commit(self, tx: Any, block: Any) -> Script[None]:
        yield from super().commit(tx, block)
        self._idle.remove(tx)
        yield Do(tx.close)


class RemoteHost(Host):
    """Make it on the loop that serves the agent."""

    def __init__(
        self,
        app: str,
        url: str,
        lease: float,
        code: Code,
        inboxes: Mapping[str, Inbox],
        lines: Lines,
        is_away: Callable[[], bool],
    ) -> None:
        self._lines, self._is_away = lines, is_away
        self._cut_off = asyncio.Event()
        self._is_blameless = False
        super().__init__(app, url, False, lease, code, inboxes=inboxes)
        self.places.home = self.places.mailbox()

    def cut_off(self, is_blameless: bool) -> None:
        """Ends it as a death would, since its agent may or may not still be at work.

        Unless that `is_blameless`, this counts towards holding work that keeps killing agents.
        """
        self._is_blameless = is_blameless
        self.post(self._cut_off.set)
        self.stop()

    def report(self, effect_id: str, attempt: int, reply: Reply) -> Command[object]:
        return Command(self, lambda w: effects.report(w, w.app, effect_id, attempt, reply))

    def reject_result(self, effect_id: str, result: Json, why: str) -> None:
        """It changes nothing unless a person has given that very result."""

        async def reject(worker: Worker) -> None:
            await worker.desk.effect(worker.app, effect_id)
            await worker.effects.reject_result(effect_id, result, why)

        self.tell(reject)

    def _submit(self, work: Work[Any], caller: Caller, deliver: Deliver) -> None:
        if pending := being_served():
            pending.leaving.append(lambda: self.post(caller.leave))
        super()._submit(work, caller, deliver)

    def _assemble(self, app: str, url: str, lease: float, code: Code) -> Worker:
        worker = super()._assemble(app, url, lease, code)
        worker.lease.is_away = self._is_away
        return worker

    def _excuse(self, failure: Error) -> str:
        """The cause may name the site's own hosts and files."""
        return "The site's ledger is away"

    def _begin_chores(self, worker: Worker) -> None:
        """The server has a worker of its own for those."""

    async def _free_workspaces(self, worker: Worker) -> None:
        """It has none."""

    def _pool_for(self, inbox: Inbox) -> HandlerPool:
        return _Unpooled(self.url, inbox.is_async, inbox.timeout)

    async def _drain(self, worker: Worker) -> None:
        if not self._cut_off.is_set():
            draining = asyncio.create_task(super()._drain(worker))
            cut_off = asyncio.create_task(self._cut_off.wait())
            await asyncio.wait([draining, cut_off], return_when=asyncio.FIRST_COMPLETED)
            if draining.done():
                return draining.result()
        self._stopping = worker.dispatcher.stopping = True
        if self._is_blameless:
            worker.workflows.note_stop()
        give_up = worker.lease.elapsed() + FIRST_PATIENCE
        await asyncio.sleep(LAST_WORDS)
        while worker.store.writing and worker.lease.elapsed() < give_up:
            await asyncio.sleep(0.01)
