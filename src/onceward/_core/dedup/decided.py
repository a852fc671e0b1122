"""The notice that a hold has ended, with which an app can resume an agent's conversation."""

from dataclasses import asdict, dataclass

from ..effect.key import Key
from ..effect.state import Effect
from ..messaging.message import Letter
from ..records import on_effect
from ..records.identity import digest
from ..records.types import Record

PRODUCER = "onceward"
BY_PROOF = "Onceward"  # in place of a person's name

_VERDICTS = {"confirmed": "happened", "refused": "not_happened", "uncertain": "uncertain"}


@dataclass(frozen=True, slots=True)
class Decision:
    """What a person, or proof, has decided on an effect that a conversation has asked for."""

    conversation: str
    effect_id: str
    tool: str
    verdict: str
    """One of approved, denied, happened, not_happened, uncertain and aborted."""
    by: str
    tenant: str | None = None


def destination(app: str) -> str:
    """No name that a user or a remote producer can send to has a colon."""
    return f"decisions:{app}"


def pause(key: Key, conversation: str, id: str) -> Record | None:
    """Says that the conversation has paused on the effect, and waits for a notice."""
    is_news = (conversation, id) not in key.paused
    return on_effect.NOTED(id, {"of": conversation, "paused": True}) if is_news else None


def end_pause(key: Key, conversation: str, id: str) -> Record | None:
    is_news = (conversation, id) in key.paused
    return on_effect.NOTED(id, {"of": conversation, "paused": False}) if is_news else None


def verdict(before: Effect, effect: Effect) -> str | None:
    """What a paused conversation is told of this change, if it can go on after it."""
    if effect.resolved:
        return _VERDICTS.get(effect.state, "aborted")
    is_cleared = before.state not in ("ready", "parked") and effect.state == "ready"
    return "not_happened" if is_cleared and effect.contract.needs_run else None


def letter(app: str, conversation: str, effect: Effect, verdict: str, by: str, at: int) -> Letter:
    """`at` is where the effect's stream ended, which tells two like decisions apart."""
    decision = Decision(conversation, effect.id, effect.contract.tool, verdict, by, effect.tenant)
    key = digest(effect.id, str(at), verdict, by, conversation)
    return Letter(PRODUCER, destination(app), key, asdict(decision))
