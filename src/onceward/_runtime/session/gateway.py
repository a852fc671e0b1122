"""What the MCP gateway asks of the runtime."""

import asyncio
from collections.abc import Awaitable, Sequence
from typing import NamedTuple

from ..._core.dedup.series import SeriesEntry
from ..._core.effect import sharing
from ..._core.effect.state import Effect
from ..._core.errors import Conflict, Held, Stale
from ..._core.records.types import Json
from ..admin.status_queries import Status
from ..dedup import client_blocks
from ..dedup.client_blocks import PREFIX, ClientBlocks, Terms
from ..dedup.kin import Identity, Kin, MayBeOne
from ..dedup.series import Logs, Writes
from ..dedup.series_notes import Write
from ..ports import Call, Caller
from ..worker import Worker
from ..workflow import news, ordering
from ..workspace.client_calls import ClientCalls, InCopy, Judging, Made, TakenBack
from .commands import Commands, Host, command

__all__ = [
    "GatewaySession",
    "Identity",
    "InCopy",
    "Judging",
    "Made",
    "MayBeOne",
    "Report",
    "TakenBack",
    "Target",
    "Terms",
    "Write",
]


class Target(NamedTuple):
    """Where a write is to go."""

    server: str
    tool: str
    staged: bool  # in a workflow, it waits for the commit
    unsaid: bool  # the call leaves open whether it is in a workflow


class Written(NamedTuple):
    effect: Effect | None  # None if it was staged
    quote: Json = None
    conflicts: bool = False  # that effect has its key, with other arguments


class Report(NamedTuple):
    statuses: list[Status]
    effects: list[Effect]
    open_ones: list[str]


class GatewaySession(Commands):
    """That of one gateway, for all of its servers and clients. It must be opened first."""

    def __init__(self, host: Host, servers: Sequence[Identity], terms: Terms) -> None:
        super().__init__(host)
        self.is_open = False
        self._servers = servers
        self._terms = terms

    @command
    async def open(self, worker: Worker) -> None:
        logs = Logs(worker)
        self._kin = {server.name: Kin(worker, server) for server in self._servers}
        self._writes = {name: Writes(worker, logs, kin) for name, kin in self._kin.items()}
        self._blocks = ClientBlocks(worker, self._terms)
        self._in_copies = ClientCalls()
        for kin in self._kin.values():
            await kin.enter([other.ref for other in self._kin.values()])
        self.is_open = True

    @command
    async def close(self, worker: Worker) -> None:
        await asyncio.gather(*(writes.close() for writes in self._writes.values()))

    @command
    async def aliases(self, worker: Worker) -> dict[str, frozenset[str]]:
        """What else each server has been known as."""
        await next(iter(self._kin.values())).refresh()
        return {name: kin.aliases() for name, kin in self._kin.items()}

    @command
    async def server_for(self, worker: Worker, effect: Effect) -> str:
        """The name of the server that an effect was for or, failing that, may have been."""
        found = {kin.kinship(effect): name for name, kin in self._kin.items()}
        return found.get("same") or found.get("maybe", "")

    @command
    async def write(self, worker: Worker, write: Write, to: Target) -> Written:
        write.arrival = write.arrival._replace(at=worker.lease.now())
        try:
            with self._writes[to.server].in_line(write):
                return await self._write(write, to)
        except MayBeOne:
            await self._kin[to.server].refresh()  # a person may just have said
            with self._writes[to.server].in_line(write):
                return await self._write(write, to)
        except Conflict as conflict:
            if write.arrival.identity != "key" or not conflict.effect_id:
                raise
            effect = await _effect(worker, conflict.effect_id)
            if effect.key != write.request.key or not sharing.differences(effect, write.request):
                raise
            return Written(effect, conflicts=True)

    async def _write(self, write: Write, to: Target) -> Written:
        writes, kin, workflow = self._writes[to.server], self._kin[to.server], write.entry.workflow
        if write.request.key is not None:
            write.request = await kin.locate(write.request)
        if write.arrival.contract_key:
            write.arrival = write.arrival._replace(contract_key=write.request.key)
        if first := await writes.arrive(write):
            return Written(first)
        if workflow is None:
            if to.unsaid:
                await self._blocks.require_outside(write.entry.client or "", to.tool)
            return Written(await writes.call(write))
        async with self._blocks.turn(workflow) as run:
            if not to.staged:
                return Written(await writes.call(write, run))
            return Written(None, await client_blocks.stage(run, write, kin))

    @command
    async def note(self, worker: Worker, server: str, effect_id: str, entry: SeriesEntry) -> None:
        await self._writes[server].log.enter(effect_id, entry)

    @command
    async def note_cancel(
        self, worker: Worker, server: str, client: str, write: Write | None
    ) -> None:
        self._writes[server].note_cancel(client, write)

    @command
    async def note_waiting(self, worker: Worker, server: str, client: str, effect_id: str) -> None:
        await self._writes[server].note_waiting(client, effect_id)

    @command
    async def note_reply(self, worker: Worker, server: str, write: Write) -> None:
        self._writes[server].note_reply(write)

    @command
    async def read(self, worker: Worker, call: Call, workflow: str) -> None:
        """Notes what the workflow has seen, so that a write on an old reading is stale."""
        async with self._blocks.turn(workflow) as run:
            await ordering.read(run, call, worker.effects.token())

    @command
    def in_workspace(self, worker: Worker, workflow: str, call: InCopy) -> Awaitable[None]:
        """Its outcome is left in the call."""
        return self._in_copies.make(self._blocks.turn(workflow), call)

    @command
    def note_workspace_reply(self, worker: Worker, call: InCopy, is_heard: bool) -> Awaitable[None]:
        return self._in_copies.note_reply(call, is_heard)

    @command
    def require_outside(self, worker: Worker, client: str, tool: str) -> Awaitable[None]:
        return self._blocks.require_outside(client, tool)

    @command
    async def news(self, worker: Worker, workflow: str) -> list[str]:
        """Of the resources that it has read."""
        stream = await worker.desk.workflow(worker.app, workflow)
        is_open = stream and stream.state.phase == "open"
        return (
            await news.of_reads(worker.store, worker.effects, stream.state)
            if stream and is_open
            else []
        )

    @command
    def begin(self, worker: Worker, caller: Caller, client: str) -> Awaitable[str]:
        return self._blocks.begin(client, caller)

    @command
    async def end(self, worker: Worker, caller: Caller, id: str, abort_by: str | None) -> Report:
        """Commits the workflow, or aborts it."""
        try:
            await self._blocks.end(id, abort_by)
        except Held as held:
            if isinstance(held, Stale) or not (await worker.desk.status(worker.app, id)).holds:
                raise
        return await _report(worker, [id])

    @command
    async def status(self, worker: Worker, client: str, id: str | None) -> Report:
        """Of a workflow or an effect, or else of all that the client may be waiting for."""
        if id and id.startswith(PREFIX):
            await self._blocks.require_ours(id)
            ids = [id]
        elif id:
            ids = [(await _effect(worker, id)).id]
        else:
            ids = [id for writes in self._writes.values() for id in await writes.recent(client)]
        report = await _report(worker, ids)
        for writes in self._writes.values():
            await writes.shown(report.effects, client)
        return report if id else report._replace(open_ones=await self._blocks.open_for(client))

    @command
    def effect(self, worker: Worker, id: str) -> Awaitable[Effect]:
        return _effect(worker, id)

    @command
    async def resolve(
        self, worker: Worker, shown: Effect, by: str, *, happened: bool, drop: bool
    ) -> None:
        """Records a person's word, unless there has been another attempt since it was `shown`."""
        if len((await _effect(worker, shown.id)).attempts) != len(shown.attempts):
            return
        if drop and shown.wanted:
            await worker.decisions.abort(worker.app, shown.id, by)
        await worker.decisions.resolve(worker.app, shown.id, happened, [], by)

    @command
    async def compare(self, worker: Worker, doubt: MayBeOne, by: str, *, same: bool) -> None:
        await worker.decisions.compare_servers(worker.app, *doubt.servers, same, by)


async def _effect(worker: Worker, text: str) -> Effect:
    stream, id = await worker.desk.effect(worker.app, text)
    return stream.state[id]


async def _report(worker: Worker, ids: list[str]) -> Report:
    statuses = [await worker.desk.status(worker.app, id) for id in ids]
    effects = [await _effect(worker, id) for status in statuses for id in status.effect_ids]
    return Report(statuses, effects, [])
