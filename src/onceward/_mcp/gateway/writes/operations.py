"""What the gate has the runtime do. All of it runs on the runtime's loop."""

import asyncio
from collections.abc import Sequence

from ...._core.dedup.series import SeriesEntry
from ...._core.effect import sharing
from ...._core.effect.state import Effect
from ...._core.errors import Conflict, Held
from ...._core.records.types import Json
from ...._runtime.dedup.series import Logs, Named, Writes
from ...._runtime.dedup.series_notes import Write
from ...._runtime.ports import Call, Caller
from ...._runtime.worker import Worker
from ...._runtime.workflow import ordering
from ..ports import Fronted, Rules
from . import own, turns, words
from .catalog import WORKFLOW, Tool
from .kin import Kin, MayBeOne
from .turns import PREFIX, Workflows


class Operations:
    def __init__(
        self, worker: Worker, servers: Sequence[Fronted], rules: Rules, named: Named
    ) -> None:
        logs = Logs(worker, named)
        self.kin = {fronted.name: Kin(worker, fronted) for fronted in servers}
        self._worker = worker
        self._writes = {name: Writes(worker, logs, kin) for name, kin in self.kin.items()}
        self._workflows = Workflows(worker, rules)

    async def open(self) -> None:
        for kin in self.kin.values():
            await kin.enter([other.ref for other in self.kin.values()])

    async def close(self) -> None:
        await asyncio.gather(*(writes.close() for writes in self._writes.values()))

    async def aliases(self) -> dict[str, frozenset[str]]:
        """What else each server has been known as."""
        await next(iter(self.kin.values())).refresh()
        return {name: kin.aliases() for name, kin in self.kin.items()}

    async def server_for(self, effect: Effect) -> str:
        """The name of the server that an effect was for or, failing that, may have been."""
        found = {kin.kinship(effect): name for name, kin in self.kin.items()}
        return found.get("same") or found.get("maybe", "")

    async def write(self, server: str, tool: Tool, write: Write, unsaid: bool) -> Json:
        """`unsaid` is whether the call leaves open if it is in a workflow."""
        write.arrival = write.arrival._replace(at=self._worker.lease.now())
        try:
            with self._writes[server].in_line(write):
                return await self._write(server, tool, write, unsaid)
        except MayBeOne:
            await self.kin[server].refresh()  # a person may just have said
            with self._writes[server].in_line(write):
                return await self._write(server, tool, write, unsaid)
        except Conflict as conflict:
            if write.arrival.identity != "key" or not conflict.effect_id:
                raise
            effect = await self.effect(conflict.effect_id)
            if effect.key != write.request.key or not sharing.differences(effect, write.request):
                raise
            return words.of_conflict(tool, write, effect)

    async def _write(self, server: str, tool: Tool, write: Write, unsaid: bool) -> Json:
        writes, workflow = self._writes[server], write.entry.workflow
        if write.request.key is not None:
            write.request = await self.kin[server].locate(write.request)
        if write.arrival.contract_key:
            write.arrival = write.arrival._replace(contract_key=write.request.key)
        if first := await writes.arrive(write):
            return words.of_effect(tool, write, first)
        if workflow is None:
            if unsaid:
                await self._workflows.require_outside(write.entry.client or "", tool.name)
            return words.of_effect(tool, write, await writes.call(write))
        async with self._workflows.turn(workflow) as run:
            if not tool.staged:
                return words.of_effect(tool, write, await writes.call(write, run))
            quote = await turns.stage(run, write, self.kin[server])
            return words.of_staging(tool, workflow, quote, write.is_repeat)

    async def note(self, server: str, effect_id: str, entry: SeriesEntry) -> None:
        await self._writes[server].log.enter(effect_id, entry)

    async def note_cancel(self, server: str, client: str, write: Write | None) -> None:
        self._writes[server].note_cancel(client, write)

    async def note_waiting(self, server: str, client: str, effect_id: str) -> None:
        await self._writes[server].note_waiting(client, effect_id)

    async def note_reply(self, server: str, write: Write) -> None:
        self._writes[server].note_reply(write)

    async def read(self, workflow: str, call: Call) -> None:
        """Notes what the workflow has seen, so that a write on an old reading is stale."""
        async with self._workflows.turn(workflow) as run:
            await ordering.read(run, call, self._worker.effects.token())

    async def begin(self, client: str, caller: Caller) -> Json:
        id = await self._workflows.begin(client, caller)
        text = f'The workflow {id} is open. Give "{WORKFLOW}": "{id}" with each of its calls.'
        return words.said(text, "open", error=False) | {"structuredContent": {"workflow": id}}

    async def end(self, workflow: str, abort_by: str | None) -> Json:
        try:
            await self._workflows.end(workflow, abort_by)
        except Held:
            if not (await self._worker.desk.status(self._worker.app, workflow)).holds:
                raise
        status = await self._worker.desk.status(self._worker.app, workflow)
        effects = [await self.effect(id) for id in status.effect_ids]
        wanted = "committed" if abort_by is None else "aborted"
        report = own.report([status], effects, [], error=status.state != wanted)
        if status.state == "held":
            then = "be undone" if status.cause else "commit"
            report = words.noted(report, {}, f"It will {then} once the hold is resolved.")
        return report

    async def status(self, client: str, id: str | None) -> Json:
        desk, app = self._worker.desk, self._worker.app
        if id and id.startswith(PREFIX):
            await self._workflows.require_ours(id)
            ids = [id]
        elif id:
            ids = [(await self.effect(id)).id]
        else:
            ids = [id for writes in self._writes.values() for id in await writes.recent(client)]
        statuses = [await desk.status(app, id) for id in ids]
        effects = [await self.effect(id) for status in statuses for id in status.effect_ids]
        for writes in self._writes.values():
            await writes.shown(effects, client)
        return own.report(statuses, effects, [] if id else await self._workflows.open_for(client))

    async def effect(self, text: str) -> Effect:
        stream, id = await self._worker.desk.effect(self._worker.app, text)
        return stream.state[id]
