"""A record that holds the whole state of its stream, so that a reader can begin there.

Its seal vouches for its stream, its place and the seal before it. Unlike a remainder of a prune it
replaces nothing: the earlier records stay, for whoever verifies the ledger.
"""

from .pruned import PRUNED, mark
from .types import Head, Json, Record, Tail

RESTATED = "restated"
# Read from here, a stream begins at its latest restatement, or with none at its first record.
LATEST = Head(-1)


def record(state: dict[str, Json], ledger_id: str, effect_id: str = "") -> Record:
    """It names the ledger, to which otherwise only the stream's first record is tied."""
    return Record(RESTATED, effect_id, {**state, "ledger": mark(ledger_id)})


def vetted(stream: str, start: Head, tail: Tail, ledger_id: str) -> Tail:
    """The verified records after `start`, if they can stand for those that were skipped.

    A remainder is first if a prune has written it, and is yet to delete what lies behind it.
    """
    if start.log_id and tail.facts:
        kind, _, body = tail.facts[0].record
        if kind not in (RESTATED, PRUNED) or body.get("ledger") != mark(ledger_id):
            fault = f"record {start.log_id + 1} of {stream} does not restate it for this ledger"
            return Tail([], start, fault)
    return tail
