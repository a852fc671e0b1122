"""The notice of a person's decision, with which an app can resume an agent's conversation."""

from dataclasses import asdict, dataclass

from .effect import Effect
from .identity import digest
from .message import Letter

PRODUCER = "onceward"


@dataclass(frozen=True, slots=True)
class Decision:
    """What a person has decided on an effect that a conversation has asked for."""

    conversation: str
    effect_id: str
    tool: str
    verdict: str
    """One of approved, denied, happened, not_happened and aborted."""
    by: str
    tenant: str | None = None


def destination(app: str) -> str:
    """No name that a user or a remote producer can send to has a colon."""
    return f"decisions:{app}"


def letter(app: str, conversation: str, effect: Effect, verdict: str, by: str, at: int) -> Letter:
    """`at` is where the effect's stream ended, which tells two like decisions apart."""
    decision = Decision(conversation, effect.id, effect.contract.tool, verdict, by, effect.tenant)
    key = digest(effect.id, str(at), verdict, by, conversation)
    return Letter(PRODUCER, destination(app), key, asdict(decision))
