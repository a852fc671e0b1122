"""Whether a worker has acted on a decision, as the ledger tells it."""

from collections.abc import Awaitable, Callable, Mapping
from typing import NamedTuple

from ..._bus.bus import Bus
from ..._core.effect.state import Effect
from ..._core.messaging.message import is_on_bus
from ..._core.records.identity import shorten, workflow_stream
from ..._core.safety import secrets
from ..._core.workflow.state import FINISHED
from ..._runtime.worker import Worker
from .inbox_items import MOST_WORKFLOWS, Item

_NOTHING = "Nothing is left for a worker to do."
_ATTEMPTS = {
    None: "A worker is sending it.",
    "confirmed": "A worker has sent it, and it happened.",
    "refused": "A worker has sent it, and it was refused",
    "not_sent": "A worker has taken it up, and has not sent it",
}


class Trail(NamedTuple):
    """Where things stood when a decision was recorded."""

    action: str
    id: str
    attempts: int
    workflows: Mapping[str, int]  # where the stream of each unfinished one ended


class Progress:
    def __init__(self, worker: Worker, bus: Bus) -> None:
        self._store, self._desk, self._bus = worker.store, worker.desk, bus

    async def watching(
        self, item: Item, action: str, record: Callable[[], Awaitable[None]]
    ) -> Trail:
        """Records a decision, whose own records then count as no worker's."""
        ids = item.hold.workflow_ids[:MOST_WORKFLOWS]
        streams = [self._store.workflow(workflow_stream(item.app, id)) for id in ids]
        await self._store.read(streams)
        unfinished = [stream for stream in streams if stream.state.phase not in FINISHED]
        await record()
        ends = {stream.name: stream.head.log_id for stream in unfinished}
        attempts = len(item.effect.attempts) if item.effect else 0
        return Trail(action, item.hold.effect_id, attempts, ends)

    async def of(self, trail: Trail) -> str:
        if is_on_bus(trail.id):
            return await self._of_message(trail) if trail.action == "not_happened" else _NOTHING
        if trail.action == "accept":
            return _NOTHING
        if trail.id:
            await self._store.read([key := self._store.key(trail.id)])
            if key.fault:
                return "Its records cannot be trusted, so it is unknown whether a worker has acted."
            state = await (await self._desk.nearby([key])).informed(key.state)
            if (effect := state.find(trail.id)) and (told := _of_effect(trail, effect)):
                return told
        told = " ".join([await self._of_workflow(*one) for one in trail.workflows.items()])
        return told or _NOTHING

    async def _of_message(self, trail: Trail) -> str:
        await self._store.read([stream := self._bus.message(trail.id)])
        if stream.state.finished:
            return f"It is {stream.state.state}."
        if stream.state.failures:
            return "A worker has tried it again, and it has failed again."
        return "No worker has handled it yet."

    async def _of_workflow(self, name: str, end: int) -> str:
        await self._store.read([stream := self._store.workflow(name)])
        workflow, id = stream.state, shorten(stream.state.id, 80)
        if stream.head.log_id > end or workflow.phase in FINISHED:
            state = (await self._desk.status(workflow.app, workflow.id)).state
            now = "has left residue" if state == "residue" else f"is {state}"
            return f"A worker has acted on it, and {id} {now}."
        if workflow.name is None and workflow.phase == "open":
            return f"{id} goes on when its code enters it again."
        return f"No worker has taken {id} further yet."


def _of_effect(trail: Trail, effect: Effect) -> str | None:
    """None if it is for the effect's workflows to go on."""
    effect = secrets.shown(effect)
    if trail.action == "look_again":
        if effect.resolved:
            return f"A worker has asked the provider, and it is {effect.state}."
        if any(
            answer and answer.at >= effect.prompted for answer in (effect.look, effect.suspicion)
        ):
            return "A worker has asked the provider, and its answer proves nothing."
        return "No worker has asked the provider yet."
    if len(effect.attempts) > trail.attempts:
        last = effect.attempts[-1]
        seen = "confirmed" if effect.outcome == "confirmed" else last.seen
        told = _ATTEMPTS.get(seen, "A worker has sent it, and its outcome is unknown")
        note = last.note.removesuffix(".")
        return told if told.endswith(".") else f"{told}{': ' * bool(note)}{note}."
    if trail.action != "abort" and effect.state in ("ready", "parked"):
        if effect.contract.needs_run:
            return "It is an agent's call, so it goes out when its conversation is resumed."
        return "No worker has sent it yet."
    return None
