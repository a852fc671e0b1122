"""What a person can ask of the runtime about one app: where things stand, and decisions."""

from collections.abc import Awaitable, Collection
from typing import TYPE_CHECKING

from .._bus.session import BusHost
from .._core.effect.key import Key
from .._core.messaging.message import is_on_bus
from .._core.records.types import Json
from .._core.safety.holds import Hold
from .._runtime.session import Status
from .._runtime.session.commands import Commands, command
from .._runtime.worker import Worker
from .find.found import Found

if TYPE_CHECKING:  # a program that only declares its tools loads no database driver
    from .._bus.admin import MessageAdmin


class OperatorSession(Commands):
    """After a decision the worker looks for work at once, so that what was held goes on."""

    _host: BusHost

    def __init__(self, host: BusHost, app: str) -> None:
        super().__init__(host)
        self._app = app

    @command
    def status(self, worker: Worker, id: str) -> Awaitable[Status]:
        return self._messages().status(id) if is_on_bus(id) else worker.desk.status(self._app, id)

    @command
    async def holds(self, worker: Worker, inboxes: Collection[str]) -> list[Hold]:
        """The app's own and those of these inboxes, oldest first."""
        found = await worker.desk.holds(self._app)
        if inboxes:
            found += await self._messages().holds(inboxes)
        return sorted(found, key=lambda hold: hold.since)

    @command
    def find(self, worker: Worker, text: str | int, limit: int) -> Awaitable[Found]:
        from .find.finder import Finder

        return Finder(worker, self._host.bus.ledger).find(text, self._app, limit)

    @command
    async def effect(self, worker: Worker, text: str) -> tuple[Key, str]:
        """The key of the effect that a person has named, and its id."""
        stream, id = await worker.desk.effect(self._app, text)
        return stream.state, id

    @command
    def tool_types(self, worker: Worker, app: str, tool: str) -> Awaitable[Json]:
        return self._host.bus.ledger.tool_types.read(app, tool)

    @command
    def resolve(
        self, worker: Worker, id: str, happened: bool, result: list[Json], by: str
    ) -> Awaitable[None]:
        """`result` is empty if the person has given none."""
        if is_on_bus(id):
            return self._messages().resolve(id, happened, by)
        return _hurrying(worker, worker.decisions.resolve(self._app, id, happened, result, by))

    @command
    def abort(self, worker: Worker, id: str, by: str) -> Awaitable[None]:
        if is_on_bus(id):
            return self._messages().discard(id, by)
        return _hurrying(worker, worker.decisions.abort(self._app, id, by))

    @command
    def look_again(self, worker: Worker, id: str, by: str) -> Awaitable[None]:
        return _hurrying(worker, worker.decisions.look_again(self._app, id, by))

    @command
    def accept(self, worker: Worker, id: str, by: str, note: str) -> Awaitable[None]:
        return _hurrying(worker, worker.decisions.accept(self._app, id, by, note))

    @command
    def go_on(self, worker: Worker, id: str, by: str) -> Awaitable[None]:
        return _hurrying(worker, worker.decisions.go_on(self._app, id, by))

    @command
    def approve(
        self, worker: Worker, id: str, by: str, changes: dict[str, Json], lasts: float | None
    ) -> Awaitable[None]:
        return _hurrying(worker, worker.decisions.approve(self._app, id, by, changes, lasts))

    @command
    def deny(self, worker: Worker, id: str, by: str, reason: str) -> Awaitable[None]:
        return _hurrying(worker, worker.decisions.deny(self._app, id, by, reason))

    @command
    def react(self, worker: Worker, id: str, by: str, note: str) -> Awaitable[None]:
        return _hurrying(worker, worker.decisions.react(self._app, id, by, note))

    def _messages(self) -> "MessageAdmin":
        from .._bus.admin import MessageAdmin

        return MessageAdmin(self._host.bus)


async def _hurrying(worker: Worker, decision: Awaitable[None]) -> None:
    await decision
    worker.hurry()
