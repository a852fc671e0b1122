"""What keeps effects from being sent across the whole ledger, and a person's word on that."""

from collections.abc import Awaitable, Sequence

from .._core.errors import Conflict
from .._core.safety.brakes import Brakes
from .._runtime.session.commands import Commands, command
from .._runtime.worker import Worker


class BrakeSession(Commands):
    @command
    def brakes(self, worker: Worker) -> Awaitable[Brakes]:
        return worker.watch.brakes()

    def require_no_quarantine(self, done: str) -> None:
        if self.brakes().wait().quarantine:
            raise Conflict(
                f"Stopped, as the ledger is in quarantine. Nothing is {done} while records may be "
                "missing: see `onceward quarantine status`."
            )

    @command
    def impose(self, worker: Worker, by: str, cause: str, since: float | None) -> Awaitable[None]:
        return worker.watch.impose(by, cause, since)

    @command
    def release(
        self, worker: Worker, by: str, tools: Sequence[str], nothing_lost: bool
    ) -> Awaitable[int]:
        return worker.watch.release(by, tools, nothing_lost)

    @command
    def resume(self, worker: Worker, app: str, tool: str, by: str) -> Awaitable[None]:
        return worker.dispatcher.pauses.resume(app, tool, by)
