"""Admits remote producers, and changes their keys and rights. Each change is a sealed record."""

from collections.abc import Callable, Collection

from .._core.errors import Conflict
from .._core.messaging import producer as rules
from .._core.messaging.producer import Producer
from .._core.messaging.wire import Credential
from .._core.records.types import Record
from .._core.safety.authorship import require_name
from .._runtime.session.commands import command
from .._runtime.stream import Draft
from .._runtime.worker import Worker
from .revoked import Leftovers, Revoked
from .session import BusCommands


class Producers(BusCommands):
    @command
    async def all(self, worker: Worker) -> list[Producer]:
        streams = [self._bus.store.named(name) for name in await self._bus.index.producers()]
        await self._bus.store.refresh(streams)
        return [stream.state for stream in streams]

    @command
    async def add(
        self, worker: Worker, name: str, sends_to: Collection[str], reads: Collection[str], by: str
    ) -> Credential:
        rights = rules.allowed(name, sends_to, reads, by)
        return await self._new_key(name, by, rules.require_new, rights)

    @command
    async def rotate(self, worker: Worker, name: str, by: str) -> Credential:
        """Its earlier keys go on working until they are retired. A revoked producer is back."""
        return await self._new_key(name, by, lambda known: rules.require_known(known, name))

    @command
    async def allow(
        self, worker: Worker, name: str, sends_to: Collection[str], reads: Collection[str], by: str
    ) -> Producer:
        """Replaces its rights."""
        return await self._change(name, by, lambda _: rules.allowed(name, sends_to, reads, by))

    @command
    async def retire(self, worker: Worker, name: str, by: str) -> Producer:
        """Only its newest key seals from now on. What the others have sealed is still handled."""
        return await self._change(
            name, by, lambda known: Record("retired", "", {"before": known.newest, "by": by})
        )

    @command
    async def revoke(self, worker: Worker, name: str, by: str) -> Producer:
        """None of its keys so far counts, not even for messages that already wait."""
        return await self._change(name, by, lambda known: rules.revoked(known, by))

    @command
    async def leftovers(self, worker: Worker, name: str) -> Leftovers:
        """What `discard` would discard."""
        return await (await self._revoked(name)).survey()

    @command
    async def discard(self, worker: Worker, name: str, by: str) -> Leftovers:
        """Its unfinished messages under revoked keys, and its arrivals."""
        require_name(by)
        return await (await self._revoked(name)).discard(by)

    async def _revoked(self, name: str) -> Revoked:
        await self._bus.store.refresh([stream := self._bus.producer(name)])
        rules.require_known(stream.state, name)
        if not stream.state.revoked:
            raise Conflict(
                f"{name} is not revoked, so nothing was discarded. Run "
                f"`onceward producers revoke {name}` first."
            )
        return Revoked(self._bus, stream)

    async def _change(self, name: str, by: str, word: Callable[[Producer], Record]) -> Producer:
        require_name(by)
        stream = self._bus.producer(name)

        def decide(draft: Draft) -> None:
            rules.require_known(draft.state(stream), name)
            draft.add(stream, word(draft.state(stream)))

        await self._bus.store.change([stream], decide, fenced=False)
        return stream.state

    async def _new_key(
        self, name: str, by: str, require: Callable[[Producer], None], *first: Record
    ) -> Credential:
        require_name(by)
        bus, stream = self._bus, self._bus.producer(name)
        await bus.store.refresh([stream])
        require(stream.state)
        version = stream.state.newest + 1
        key = await bus.ledger.producer_keys.issue(name, version)

        def decide(draft: Draft) -> bool:
            require(draft.state(stream))
            if draft.state(stream).newest >= version:
                return False  # somebody else has been given that key
            for record in (*first, rules.keyed(version, by)):
                draft.add(stream, record)
            return True

        if not await bus.store.change([stream], decide, fenced=False):
            return await self._new_key(name, by, require, *first)
        return Credential(name, bus.ledger.id, version, key)
