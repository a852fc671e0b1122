"""What stands in the ledger for records that have gone to an archive.

A remainder is a stream's next record, of the kind `pruned`. It holds all the state that is still
needed, so the records before it can go. Its body names the seal before it, so it verifies alone.
"""

from typing import NamedTuple

from .identity import digest
from .types import Fact, Head, Json

PRUNED = "pruned"
FORGOTTEN = "forgotten:"  # starts the name of a stream that lists streams which are gone for good

_MARK = 8  # hex digits of a seal


class Pruned(NamedTuple):
    at: float
    archive: str
    records: int  # how many have gone
    changed: float  # when the last of them was written
    erasure: str = ""  # the stream that records it, if the values were erased

    @staticmethod
    def of(fact: Fact) -> "Pruned":
        body = fact.record.body
        records = len(body["marks"]) // _MARK + 1
        return Pruned(fact.at, body["archive"], records, body["changed"], body.get("erasure", ""))


def mark(seal: str) -> str:
    return seal[-_MARK:]


def heading(head: Head, marks: str, ledger_id: str, archive: str, changed: float) -> Json:
    """What every remainder says. `marks` has one for each record up to `head`."""
    chain = {"after": head.seal, "marks": marks[:-_MARK], "ledger": mark(ledger_id)}
    return {**chain, "archive": archive, "changed": changed}


def marks_in(body: dict[str, Json]) -> str:
    """One for each record before a remainder, in order."""
    return str(body["marks"] + mark(body["after"]))


def passed(marks: str, head: Head) -> bool:
    """Whether the chain with these marks went through that head."""
    return marks[(head.log_id - 1) * _MARK : head.log_id * _MARK] == mark(head.seal)


def trace(stream: str) -> str:
    """What a forgotten stream is listed under."""
    return digest(stream)[:12]


def pruned_in(state: Json) -> Pruned | None:
    """Of the stream with this state."""
    first = next(iter(getattr(state, "effects", {}).values()), state)
    return getattr(first, "pruned", None)


def archived(state: Json) -> int:
    """How many records of the stream with this state are no longer in the ledger."""
    return found.records if (found := pruned_in(state)) else 0
