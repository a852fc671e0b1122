"""A line in the log for each unknown outcome, hold, decision and residue that is written here."""

import asyncio
import logging
from collections import OrderedDict
from typing import Any

from ..._core.effect import steps
from ..._core.effect.key import Key
from ..._core.effect.state import BARE, Effect
from ..._core.messaging.message import Message
from ..._core.records.identity import workflow_stream
from ..._core.records.types import Now, Record, Write
from ..._core.safety import holds, secrets
from ..._core.safety.holds import Hold
from ..._core.workflow.state import Workflow
from ..._logs import detail
from ..._runtime.store import Store
from ..._runtime.stream import Draft
from ..._tasks import Tasks
from . import notices

log = logging.getLogger("onceward")

REMEMBERED = 10_000

# What a person did, by the kind of record. Each such record has their name as `by`.
_DECISIONS = {
    "approved": "approved it",
    "denied": "denied it",
    "accepted": "accepted it as residue",
    "prompted": "asked for another look",
    "verified": "said whether its undo has worked",
    "cleared": "cleared its hold",
    "continued": "had it go on",
    "aborting": "gave it up",
    "done": "said that it is done",
    "retried": "had it tried again",
    "discarded": "dropped it",
    "decided": "said that it",
    "resumed": "resumed a tool",
    "quarantined": "began a quarantine",
    "released": "released a quarantine",
}
_KINDS = frozenset((*_DECISIONS, "withdrawn", "observed"))


class Journal:
    def __init__(self, store: Store, tasks: Tasks) -> None:
        self._store, self._tasks = store, tasks
        self._awaited: set[str] = set()  # streams in trouble, that will be holds in time
        self._told: OrderedDict[object, None] = OrderedDict()

    def note(self, write: Write, draft: Draft) -> None:
        """Every write passes here, so what is routine must fall through quickly."""
        for part, state in zip(write.parts, draft.states.values(), strict=False):
            for record in part.records:
                if record[0] in _KINDS and (record[0] != "observed" or _is_unknown(record)):
                    self._of_record(record, state)
            held_at = part.row.held_at
            if held_at is None or part.records[-1].kind == "claimed":  # that run may end the hold
                continue
            if held_at <= write.at:
                self._of_holds(part.stream, state, draft.now)
            elif (
                isinstance(state, Key) and _is_troubled(state) and part.stream not in self._awaited
            ):
                self._awaited.add(part.stream)
                self._tasks.spawn(self._await_hold(part.stream, held_at - write.at))

    async def _await_hold(self, name: str, seconds: float) -> None:
        """A hold can begin with no write."""
        await asyncio.sleep(seconds)
        self._awaited.discard(name)
        await self._store.refresh([stream := self._store.named(name)])
        self._of_holds(name, stream.state, self._store.lease.now())

    def _of_record(self, record: Record, state: Any) -> None:
        kind, effect_id, body = record
        if kind == "observed":
            if self._is_new((effect_id, body["attempt"])):
                effect = state[effect_id]
                note = secrets.of(state.undone_by(effect) or effect).text(body.get("note", ""))
                text, why = "The outcome of attempt %d at %s is unknown%s", detail(note, effect_id)
                _line(logging.WARNING, "unknown", state, effect_id, text, body["attempt"], ..., why)
        elif by := body.get("decided_by" if kind == "withdrawn" else "by"):
            did = _DECISIONS.get(kind, "gave it up")
            if kind == "decided":
                did += " happened" if body["happened"] else " did not happen"
            _line(logging.INFO, "decision", state, effect_id, "On %s, %s %s.", ..., by, did)

    def _of_holds(self, stream: str, state: Any, now: Now) -> None:
        for hold in _holds(state, now):
            if self._is_new(notices.key(stream, state, hold)):
                text = "Held (%s): %s. `onceward holds` says what to do."
                _line(logging.WARNING, "hold", state, hold.effect_id, text, hold.kind, ...)
        for residue in state.residue.items() if isinstance(state, Key) else ():
            if self._is_new(residue):
                text = "Residue: %s is no longer wanted, and could not be undone."
                _line(logging.ERROR, "residue", state, residue[0], text, ...)

    def _is_new(self, event: object) -> bool:
        known = event in self._told
        self._told[event] = None
        self._told.move_to_end(event)
        if len(self._told) > REMEMBERED:
            self._told.popitem(last=False)
        return not known


def _is_unknown(record: Record) -> bool:
    return record.body["seen"] in ("unknown", "uncertain", "partial")


def _is_troubled(key: Key) -> bool:
    effect = key.latest and (key.latest.undo or key.latest)
    return bool(effect and (effect.troubled or effect.deferred or effect.suspicion))


def _holds(state: Any, now: Now) -> list[Hold]:
    if isinstance(state, Key):
        return [
            holds.of_effect(state, effect, now)
            for effect, step in steps.plan(state, now)
            if steps.held_at(effect, step) <= now.latest and effect.state != "sending"
        ]
    if not isinstance(state, Workflow) or state.fault:
        return []  # the store logs a bad seal, and the bus a message that fails
    if state.waiting:
        return [holds.of_wait(state)]
    if own_hold := state.own_hold:
        return [
            Hold(own_hold.effect_id, own_hold.kind, "", "", "", (), holds.moment(state.changed))
        ]
    return [holds.of_mishap(state, state.mishap) if state.mishap else holds.of_stall(state)]


def _line(level: int, event: str, state: Any, effect_id: str, text: str, *values: object) -> None:
    """The name of what it is about takes the place of `...` among the values."""
    app, tool, workflow_id, name = None, None, None, "the ledger"
    if isinstance(state, Key):
        effect = state[effect_id]
        app, tool = state.app, effect.contract.tool
        workflow_id = _workflow_of(state.undone_by(effect) or effect)
        name = f"{tool} (effect {effect_id})"
    elif isinstance(state, Workflow):
        app, workflow_id = state.app, state.id
        name = f"{state.name or 'a block'} ({workflow_stream(app, workflow_id)})"
    elif isinstance(state, Message):
        tool, name = state.letter.destination, f"the message {effect_id}"
    extra = {"event": event, "app": app, "tool": tool}
    # An id holds a business key, so the name of its stream stands for it, as it can in a command.
    stream = app and workflow_id and workflow_stream(app, workflow_id)
    extra |= {"effect_id": effect_id or None, "workflow_id": stream}
    log.log(level, text, *(name if value is ... else value for value in values), extra=extra)


def _workflow_of(effect: Effect) -> str | None:
    return next((m for m in (*effect.members, effect.sender) if not m.startswith(BARE)), None)
