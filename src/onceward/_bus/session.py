"""What a program asks of the bus, and the work that it has done in a transaction of its own."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar

from .._core.effect import evidence, sharing
from .._core.effect.evidence import Reply
from .._core.errors import Conflict, Error, Unavailable
from .._core.messaging.message import Letter, Message, Said
from .._core.records.identity import same
from .._core.workflow.opening import Opening
from .._core.workflow.signals import Sending
from .._runtime.effect import disputes
from .._runtime.ports import Caller
from .._runtime.session import Command, Host
from .._runtime.session.commands import Commands, command
from .._runtime.store import Store
from .._runtime.stream import Draft
from .._runtime.worker import Worker
from .._runtime.workflow import signals
from .._tasks import settle

if TYPE_CHECKING:  # a program that only declares its tools loads no database driver
    from .._ledger.postgres import Execute, Postgres
    from .bus import Bus, Claim

T = TypeVar("T")
Statement = tuple[bytes, Mapping[str, Any]]


class BusHost(Host, Protocol):
    url: str
    bus: "Bus"

    def within(self, execute: "Execute") -> Store: ...


class BusCommands(Commands):
    """Commands whose bodies also use the bus or the database, which exist once the host runs."""

    _host: BusHost

    def __init__(self, host: BusHost) -> None:
        super().__init__(host)

    @property
    def _bus(self) -> "Bus":
        return self._host.bus

    @property
    def _ledger(self) -> "Postgres":
        return self._host.bus.ledger


class _Sender(Caller):
    def __init__(self, what: str) -> None:
        self._what = what

    def turn_away(self, why: str) -> Error:
        super().turn_away(why)
        return Unavailable(
            f"{why.removesuffix('.')}. The {self._what} may yet be recorded. A repeat under the "
            "same key is safe either way."
        )


class Errand(BusCommands, Generic[T]):
    """Work on the runtime's loop that pauses at each statement, for its caller to run."""

    def __init__(self, host: BusHost, work: Callable[[Worker, Store], Awaitable[T]]) -> None:
        super().__init__(host)
        self._work = work
        self._task: asyncio.Task[T] | None = None

    async def _execute(self, statement: bytes, values: Mapping[str, Any]) -> list[Any]:
        self._answered: asyncio.Future[list[Any]] = asyncio.Future()
        settle(self._paused, (statement, values))
        return await self._answered

    async def _run(self, worker: Worker) -> T:
        try:
            return await self._work(worker, self._host.within(self._execute))
        finally:
            settle(self._paused, None)

    @command
    async def advance(self, worker: Worker, rows: list[Any]) -> tuple[Statement | None, T | None]:
        """Takes the rows of the last statement. Gives the next statement, or else the result."""
        self._paused: asyncio.Future[Statement | None] = asyncio.Future()
        if self._task is None:
            self._task = asyncio.create_task(self._run(worker))
        else:
            settle(self._answered, rows)
        statement = await self._paused
        return statement, None if statement else await self._task

    @command
    async def abandon(self, worker: Worker) -> None:
        if self._task:
            self._task.cancel()


class BusSession(BusCommands):
    def send(self, letter: Letter) -> Command[str]:
        return Command(self._host, lambda _: self._bus.send(letter), _Sender("message"))

    @command
    async def rekeyed(self, worker: Worker, letter: Letter, key: str, tenant: str | None) -> Letter:
        """The letter under that key, unless it has been sent under the one that it has."""
        stream = self._bus.message(letter.id(worker.store.ledger.id))
        await worker.store.refresh([stream])
        earlier = stream.state if stream.head.log_id else None
        if earlier and not tenant:
            return letter
        if earlier and same(earlier.letter.payload, letter.payload):
            raise Conflict(
                f"The message {earlier.id} has this key and payload and no tenant, so it may "
                f"be this very one. Nothing was sent. If it is not {tenant}'s, use another key."
            )
        return letter._replace(key=key, tenanted=bool(tenant))

    def sending(self, letter: Letter) -> Errand[str]:
        return Errand(self._host, lambda _, store: self._bus.send(letter, None, store))

    def starting(self, opening: Opening) -> Errand[None]:
        return Errand(self._host, lambda worker, store: worker.workflows.start_in(store, opening))

    def signal(self, sending: Sending) -> Command[bool]:
        """False if it is a repeat."""
        sender = _Sender("signal")
        return Command(self._host, lambda w: signals.send(w.store, w.app, sending), sender)

    def signalling(self, sending: Sending) -> Errand[bool]:
        return Errand(self._host, lambda worker, store: signals.send(store, worker.app, sending))

    def completing(self, claim: "Claim", said: Said | None) -> Errand[bool]:
        return Errand(self._host, lambda _, store: self._bus.complete(claim, None, store, said))

    def reporting(self, id: str, round: int, reply: Reply, message: Message) -> Errand[None]:
        """Records what a webhook says of an effect."""
        return Errand(self._host, lambda _, store: _record(store, id, round, reply, message))


async def _record(store: Store, id: str, round: int, reply: Reply, message: Message) -> None:
    stream = store.key(id)
    await store.refresh([stream])

    def decide(draft: Draft) -> None:
        if record := evidence.reported(draft.state(stream)[id], round, reply, message):
            draft.add(stream, record)
            if not draft.state(stream).undone_by(effect := draft.state(stream)[id]):
                draft.add(stream, sharing.undo_if_abandoned(effect))

    # The mark that the message is done, in the same transaction, is what is fenced.
    await disputes.record(store, stream, id, decide)
