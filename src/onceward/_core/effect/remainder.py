"""The effects of a key as its remainder holds them. Fields at their defaults are left out."""

from ..records.pruned import Pruned
from ..records.types import Fact, Json
from .contract import Contract
from .state import Effect
from .traces import Approval, Attempt, Look, Report

PLAIN = (
    *("outcome", "result", "unstorable", "refusal", "error", "round", "barred", "decided_by"),
    *("resource", "confirmed_at", "verified", "lapsed", "accepted_by"),
    *("vouched", "tenant", "defaulted", "missed", "retried", "listed", "unlisted"),
)


def stored(effect: Effect, undone: Effect | None = None) -> dict[str, Json]:
    """`undone` is the effect that it undoes, if any."""
    body = {name: getattr(effect, name) for name in (*PLAIN, "look", "reports", "reactions")}
    body = {name: value for name, value in body.items() if value != getattr(Effect, name)}
    body |= {"created": effect.created, "members": effect.members}
    body["attempts"] = [_trimmed(attempt) for attempt in effect.attempts]
    if effect.sender != next(iter(effect.members), None):
        body["sender"] = effect.sender
    if undone is None:
        body["args"] = effect.args
    if undone is None or effect.contract != undone.contract.undo:
        body["contract"] = effect.contract.stored
    if effect.approval:
        body["approval"] = {
            name: value
            for name, value in effect.approval._asdict().items()
            if name not in Approval._field_defaults or value != Approval._field_defaults[name]
        }
    if effect.undo:
        body["undo"] = stored(effect.undo, effect)
    return body


def _trimmed(attempt: Attempt) -> list[Json]:
    values = list(attempt)
    while values[-1] == Attempt._field_defaults.get(Attempt._fields[len(values) - 1], ()):
        values.pop()
    return values


def effects(fact: Fact, pruned: Pruned | None) -> dict[str, Effect]:
    """Every generation, by id. The record's own effect id is that of the latest."""
    _, latest, body = fact.record
    found = ((latest[:32] + ending, one) for ending, one in body["effects"].items())
    return {id: _read(id, body["key"], one, pruned) for id, one in found}


def _read(id: str, key: str | None, body: dict[str, Json], pruned: Pruned | None) -> Effect:
    sender = body.get("sender") or next(iter(body["members"]))
    contract = Contract.read(body["contract"])
    effect = Effect(id, contract, key, body["args"], sender, body["created"])
    vars(effect).update({name: body[name] for name in PLAIN if name in body}, pruned=pruned)
    effect.members = dict(body["members"])
    effect.attempts = tuple(Attempt(*attempt) for attempt in body["attempts"])
    effect.reports = tuple(Report(*report) for report in body.get("reports", ()))
    effect.reactions = tuple(body.get("reactions", ()))
    effect.look = Look(*body["look"]) if "look" in body else None
    if approval := body.get("approval"):
        lists = {name: tuple(approval.get(name, ())) for name in ("fixed", "askers")}
        effect.approval = Approval(**approval | lists)
    if undo := body.get("undo"):
        inherited = {"args": effect.args, "contract": body["contract"].get("undo")}
        effect.undo = _read(id + "u", key, inherited | undo, pruned)
    return effect
