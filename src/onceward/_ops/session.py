"""What a person can ask of the runtime, through any door: where things stand, and decisions."""

import uuid
from collections.abc import Awaitable, Collection
from typing import TYPE_CHECKING

from .._bus.session import BusCommands, BusHost
from .._core.dedup.servers import Servers, stream_of
from .._core.effect.key import Key
from .._core.errors import Conflict, Invalid
from .._core.messaging.message import checked_key, is_on_bus
from .._core.records.identity import checked_name, normal_text, shorten, workflow_stream
from .._core.records.types import Json
from .._core.safety.authorship import require_name
from .._core.safety.holds import Hold
from .._core.workflow.signals import Sending
from .._runtime.session import Seen, Status
from .._runtime.session.commands import command
from .._runtime.stream import Stream
from .._runtime.worker import Worker
from .._runtime.workflow import signals

if TYPE_CHECKING:  # a program that only declares its tools loads no database driver
    from .._bus.admin import MessageAdmin


class OperatorSession(BusCommands):
    """For one app, or with None for any.

    A decision is refused if what the person has `seen` is out of date. After one the worker looks
    for work at once, so that what was held goes on.
    """

    def __init__(self, host: BusHost, app: str | None = None, seen: Seen | None = None) -> None:
        super().__init__(host)
        self._app, self._seen = app, seen

    @command
    def status(self, worker: Worker, id: str) -> Awaitable[Status]:
        return self._messages().status(id) if is_on_bus(id) else worker.desk.status(self._app, id)

    @command
    async def holds(self, worker: Worker, inboxes: Collection[str] | None = ()) -> list[Hold]:
        """The app's own and those of these inboxes, or with None of all. Oldest first."""
        found = await worker.desk.holds(self._app)
        if inboxes or inboxes is None:
            found += await self._messages().holds(inboxes)
        return sorted(found, key=lambda hold: hold.since)

    @command
    def held_for(self, worker: Worker, kind: str) -> Awaitable[list[tuple[str | None, str]]]:
        return worker.desk.held_for(kind, self._app)

    @command
    async def effect(self, worker: Worker, text: str) -> tuple[Key, str]:
        """The key of the effect that a person has named, and its id."""
        stream, id = await worker.desk.effect(self._app, text)
        return stream.state, id

    @command
    def resolve(
        self, worker: Worker, id: str, happened: bool, result: list[Json], by: str
    ) -> Awaitable[None]:
        """`result` is empty if the person has given none."""
        if is_on_bus(id):
            return self._messages().resolve(id, happened, by, self._seen)
        decision = worker.decisions.resolve(self._app, id, happened, result, by, self._seen)
        return _hurrying(worker, decision)

    @command
    async def abort(self, worker: Worker, id: str, by: str) -> bool:
        """For an id that a person has typed. True if it was a message that was discarded."""
        if is_on_bus(id):
            if not await self._names_open_workflow(worker, id):
                await self._messages().discard(id, by, self._seen)
                return True
            if await self._messages().is_open(id):
                raise Conflict(
                    f"{id} names both a message and a workflow, and neither has ended. Nothing "
                    "was recorded. The console's inbox offers each one that is held."
                )
        await self._abort_work(worker, id, by)
        return False

    async def _names_open_workflow(self, worker: Worker, id: str) -> bool:
        apps = [self._app] if self._app else await self._ledger.apps_with(id)
        streams = [await worker.desk.workflow(app, id) for app in apps]
        return any(s and s.state.phase in ("open", "committing") for s in streams)

    @command
    def discard(self, worker: Worker, id: str, by: str) -> Awaitable[None]:
        return self._messages().discard(id, by, self._seen)

    async def _abort_work(self, worker: Worker, id: str, by: str) -> None:
        """A call outside any workflow, or a workflow, even one that is named after a message."""
        from .._runtime.admin.accounts import Accounts

        app = self._app or await Accounts(worker, self._ledger).app_of(id, None)
        await _hurrying(worker, worker.decisions.abort(app, id, by, self._seen))

    abort_work = command(_abort_work)

    @command
    async def signal(
        self,
        worker: Worker,
        id: str,
        name: str,
        payload: Json,
        key: str | None,
        by: str,
        *,
        early: bool = False,
    ) -> bool:
        """False if it is a repeat. A workflow that has not begun gets it only if it is `early`."""
        from .._runtime.admin.accounts import Accounts

        require_name(by)
        workflow_stream("", id)
        name = checked_name("a signal", name)
        key = uuid.uuid4().hex if key is None else normal_text(checked_key(key))
        accounts = Accounts(worker, self._ledger)
        app = await accounts.app_of(id, self._app) or await accounts.app_of(normal_text(id), None)
        if app is None:
            hint = "Name its app with --app." if early else "Nothing was sent."
            raise Invalid(f"There is no workflow with the id {shorten(id)!r}. {hint}")
        too_early = None if early else "nothing was sent. With --early, it is kept until one does"
        sending = Sending(id, name, key, payload, by, too_early)
        is_new = await signals.send(worker.store, app, sending)
        worker.hurry()
        return is_new

    @command
    def look_again(self, worker: Worker, id: str, by: str) -> Awaitable[None]:
        return _hurrying(worker, worker.decisions.look_again(self._app, id, by, self._seen))

    @command
    def accept(self, worker: Worker, id: str, by: str, note: str) -> Awaitable[None]:
        return _hurrying(worker, worker.decisions.accept(self._app, id, by, note, self._seen))

    @command
    def go_on(self, worker: Worker, id: str, by: str, only: str | None = None) -> Awaitable[None]:
        """With no app, `id` is an effect's."""
        return _hurrying(worker, worker.decisions.go_on(self._app, id, by, self._seen, only))

    @command
    def approve(
        self, worker: Worker, id: str, by: str, changes: dict[str, Json], lasts: float | None
    ) -> Awaitable[None]:
        decision = worker.decisions.approve(self._app, id, by, changes, lasts, self._seen)
        return _hurrying(worker, decision)

    @command
    def deny(self, worker: Worker, id: str, by: str, reason: str) -> Awaitable[None]:
        return _hurrying(worker, worker.decisions.deny(self._app, id, by, reason, self._seen))

    @command
    def react(self, worker: Worker, id: str, by: str, note: str) -> Awaitable[None]:
        return _hurrying(worker, worker.decisions.react(self._app, id, by, note))

    @command
    def drop_arrivals(self, worker: Worker, producer: str | None) -> Awaitable[int]:
        return self._messages().drop_arrivals(producer)

    @command
    def compare_servers(
        self, worker: Worker, app: str, one: str, other: str, same: bool, by: str
    ) -> Awaitable[None]:
        return worker.decisions.compare_servers(app, one, other, same, by)

    @command
    async def servers(self, worker: Worker, app: str) -> Servers:
        """Those that the gateways of that app have fronted."""
        stream: Stream[Servers] = worker.store.named(stream_of(app))
        await worker.store.refresh([stream])
        return stream.state

    def _messages(self) -> "MessageAdmin":
        from .._bus.admin import MessageAdmin

        return MessageAdmin(self._bus)


async def _hurrying(worker: Worker, decision: Awaitable[None]) -> None:
    await decision
    worker.hurry()
