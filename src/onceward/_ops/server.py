"""What a server or a relay asks of a host that has no code of a user's."""

from collections.abc import Mapping

from .._bus import arrivals
from .._bus.effects import RemoteEffects
from .._bus.session import BusCommands
from .._runtime.session.commands import command
from .._runtime.worker import Worker
from .find.indexer import Indexer
from .monitoring.hold_notifier import HoldNotifier


class ServerSession(BusCommands):
    @command
    async def effects(self, worker: Worker) -> RemoteEffects:
        return RemoteEffects(self._bus, worker)

    @command
    async def keep_tidy(self, worker: Worker, rechecks: Mapping[str, arrivals.Recheck]) -> None:
        """Keeps the search index filled, frees expired claims, and looks again at arrivals."""
        worker.tasks.spawn(Indexer(worker, self._ledger).keep())
        worker.tasks.spawn(self._bus.keep_reaping())
        worker.tasks.spawn(arrivals.keep_rechecking(self._bus, rechecks))

    @command
    async def keep_notifying(self, worker: Worker) -> None:
        worker.tasks.spawn(HoldNotifier(worker, self._bus).keep())
