"""A notice is a keyed message about a hold, so the bus keeps it, retries it and sends it once."""

from dataclasses import asdict, fields
from datetime import datetime
from typing import Any

from ..._core.dedup.decided import PRODUCER
from ..._core.effect.key import Key
from ..._core.messaging.message import Letter, Message
from ..._core.records.identity import canonical, digest, spelt_out
from ..._core.records.types import Json
from ..._core.safety.holds import Hold
from ..._core.workflow.state import Workflow

_START = "holds:"  # no name that a user or a remote producer can send to has a colon


def destination(app: str | None) -> str:
    """That of an app's callback. With None, that of the whole ledger's webhook."""
    return _START + (app or "")


def is_destination(name: str) -> bool:
    return name.startswith(_START)


def letter(to: str, key: str, app: str | None, hold: Hold) -> Letter:
    since = hold.since.isoformat()
    data = {"app": app, **asdict(hold), "workflow_ids": list(hold.workflow_ids), "since": since}
    if hold.kind != "approval":
        data["args"] = None  # a notice is stored, and leaves for a pager
    return Letter(PRODUCER, to, key, {"type": "hold.created", "timestamp": since, "data": data})


def hold_in(payload: Json) -> Hold:
    data = {
        field.name: payload["data"][field.name]
        for field in fields(Hold)
        if field.name in payload["data"]
    }
    data["workflow_ids"] = tuple(data["workflow_ids"])
    data["since"] = datetime.fromisoformat(data["since"])
    return Hold(**data)


def key(stream: str, state: object, hold: Hold) -> str:
    """The same for as long as a hold stands, whatever is tried meanwhile; another if it returns."""
    episode = [round(v, 3) if isinstance(v, float) else v for v in _episode(state, hold)]
    if isinstance(state, Workflow) and state.id:
        stream = spelt_out(state.app, state.id)  # as the keys of stored notices have it
    return digest(stream, hold.effect_id, hold.kind, canonical(episode))


def _episode(state: object, hold: Hold) -> list[Any]:
    """What changes only when a hold is cleared. It comes from sealed records, so all agree."""
    if hold.kind == "bad_seal":
        return []
    if isinstance(state, Key) and (effect := state.find(hold.effect_id)):
        if hold.kind == "residue":
            return [state.residue.get(effect.id)]
        if hold.kind == "approval" and effect.approval:
            returned = [len(effect.attempts)] if effect.attempts else []
            return [effect.approval.by, str(effect.approval.until), *returned]
        if hold.kind in ("disputed", "unverified_undo"):
            return [effect.dispute, effect.confirmed_at]
        if hold.kind == "quarantined" and effect.suspicion:
            return [effect.suspicion.began]
        return [effect.troubled]
    if isinstance(state, Workflow) and state.mishap:
        return [state.mishap.since]
    if isinstance(state, Workflow):
        return [state.number, len(state.asks), len(state.steps), len(state.replaced)]
    if isinstance(state, Message):
        return [state.retried_at]
    return [hold.since.isoformat()] if hold.kind == "unverified_message" else []
