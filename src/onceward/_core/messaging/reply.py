"""What the sender of an ask is told: the reply, or why there is none."""

from pydantic_core import from_json, to_json

from ..backoff import Backoff
from ..errors import Refused, ReplyTimeout
from ..records.types import Json
from ..workflow.failures import Unusable
from .message import Message, Said

LOOKS = Backoff(0.05, 10.0)  # between two requests for a reply that another site owes
DISCARDED_AWAY = "it was discarded after it had left for somewhere else, which may have handled it"


def outcome(message: Message) -> Said | None:
    """Of an ask that has ended. None if it was discarded before it got anywhere."""
    if message.state == "discarded":
        return Said(None, DISCARDED_AWAY) if message.has_left or message.receipt else None
    return message.said or Said(None, "it was sent as a plain message")


def given(what: str, id: str, said: Said | None) -> Json:
    """A copy of the reply. `what` names the ask."""
    if said is None:
        raise Refused(f"{what} was discarded by an operator, so it has no reply.", effect_id=id)
    if said.lacking:
        raise Unusable(
            f"{what} has ended, but its reply is not at hand: {said.lacking}. Its work may be "
            "done, so do not repeat it under another key.",
            effect_id=id,
        )
    return from_json(to_json(said.result))


def timed_out(what: str, id: str | None, state: str) -> ReplyTimeout:
    return ReplyTimeout(
        f"{what} has no reply yet, and is {state}. The outcome is unknown: it may have been "
        "handled, or may yet be. To go on waiting, make the same ask again.",
        effect_id=id,
    )
