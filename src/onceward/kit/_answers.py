"""What the barrier can answer, whatever the protocol."""

from typing import NamedTuple

from .._core.records.types import Json
from ._table import Row

# Of each outcome that is an error: its HTTP status, and the rule under which a contract reads it.
ERRORS = {
    "refused": (400, "refused_for_good"),
    "failed": (500, "refused_for_good"),
    "voided": (410, "refused_for_good"),
    "conflict": (422, "refused"),
    "rejected": (400, "refused"),
    "retry": (503, "not_sent"),
    # This request did nothing, but the one that runs may be a copy of it that a proxy made.
    "running": (409, "unknown"),
    "unknown": (500, "unknown"),
    "pruned": (410, "unknown"),
    "pending": (409, "pending"),
    "held": (409, "pending"),
    "residue": (500, "partial"),
}


class Answer(NamedTuple):
    outcome: str  # done, absent, or one of ERRORS
    message: str = ""
    reply: Json = None  # as its protocol stores it; if None, one is made from the message
    fate: str | None = None
    replayed: bool = False
    passing: bool = False  # asking again in a moment may give more


RUNNING = Answer(
    "running", "A call with this key is still running. Send it again, unchanged.", passing=True
)
CONFLICT = Answer(
    "conflict", "This key was used with other arguments, so nothing was done. Use a new key."
)
ABSENT = Answer("absent", "No call with this key has taken effect so far.")
VOIDED = Answer("voided", "This key was voided. No call with it has taken effect, or ever will.")
PRUNED = Answer("pruned", "This call took effect long ago. Its result is no longer kept.")
UNKNOWN = Answer(
    "unknown",
    "The database did not confirm the commit, so this call may or may not have taken effect. "
    "Send it again with the same key.",
)


def retry(why: str, passing: bool = False) -> Answer:
    return Answer("retry", f"This request did nothing: {why}. Send it again.", passing=passing)


def of_row(row: Row) -> Answer:
    if row.outcome == "voided":
        return VOIDED
    fate = "expired" if row.lapsed else row.fate
    if row.outcome == "refused":
        return Answer("refused", "This call was refused.", row.reply, replayed=True)
    if row.reply is None:
        return PRUNED._replace(fate=fate)
    return Answer("done", "This call took effect.", row.reply, fate, replayed=True)
