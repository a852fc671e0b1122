"""Whether a worker has acted on a decision, as the ledger tells it."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from .._bus.session import BusCommands
from .._core.effect.state import Effect
from .._core.messaging.message import is_message_id, is_on_bus
from .._core.records.identity import effect_id_in, shorten, workflow_stream
from .._core.safety import secrets
from .._core.workflow.state import FINISHED, Workflow
from .._runtime.session.commands import command
from .._runtime.stream import Stream
from .._runtime.worker import Worker

Unfinished = list[Stream[Workflow]]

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


class Progress(BusCommands):
    @command
    async def unfinished(self, worker: Worker, app: str, ids: Sequence[str]) -> Unfinished:
        """Their heads move on with a decision, whose own records then count as no worker's."""
        streams = [worker.store.workflow(workflow_stream(app, id)) for id in ids]
        await worker.store.read(streams)
        return [stream for stream in streams if stream.state.phase not in FINISHED]

    @command
    async def last_decider(self, worker: Worker, id: str) -> str | None:
        if is_message_id(id):
            await worker.store.read([message := self._bus.message(id)])
            return message.state.decided_by
        if effect_id_in(id):
            await worker.store.read([key := worker.store.key(id)])
            if effect := key.state.find(id):
                approver = effect.approval.by if effect.approval else None
                return effect.accepted_by or effect.decided_by or approver
        return None

    @command
    async def of(self, worker: Worker, trail: Trail) -> str:
        if is_on_bus(trail.id):
            return await self._of_message(trail) if trail.action == "not_happened" else _NOTHING
        if trail.action == "accept":
            return _NOTHING
        if trail.id:
            await worker.store.read([key := worker.store.key(trail.id)])
            if key.fault:
                return "Its records cannot be trusted, so it is unknown whether a worker has acted."
            state = await (await worker.desk.nearby([key])).informed(key.state)
            if (effect := state.find(trail.id)) and (told := _of_effect(trail, effect)):
                return told
        told = " ".join([await self._of_workflow(worker, *one) for one in trail.workflows.items()])
        return told or _NOTHING

    async def _of_message(self, trail: Trail) -> str:
        await self._bus.store.read([stream := self._bus.message(trail.id)])
        if stream.state.finished:
            return f"It is {stream.state.state}."
        if stream.state.failures:
            return "A worker has tried it again, and it has failed again."
        return "No worker has handled it yet."

    async def _of_workflow(self, worker: Worker, name: str, end: int) -> str:
        await worker.store.read([stream := worker.store.workflow(name)])
        workflow, id = stream.state, shorten(stream.state.id, 80)
        if stream.head.log_id > end or workflow.phase in FINISHED:
            state = (await worker.desk.status(workflow.app, workflow.id)).state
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
