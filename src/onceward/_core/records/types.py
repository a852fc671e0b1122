"""The shapes that pass between the rules and the ledger."""

from typing import Any, NamedTuple, TypeAlias

Json: TypeAlias = Any


class Now(NamedTuple):
    """The database's clock lies between these bounds. A rule reads the one that errs safely."""

    earliest: float
    latest: float


class Record(NamedTuple):
    """One fact, before it is sealed. `kind` becomes the envelope's `route_status`."""

    kind: str
    effect_id: str
    body: dict[str, Json]


class Fact(NamedTuple):
    """A record with the time and the lease under which it was written."""

    record: Record
    at: float
    epoch: int


class Head(NamedTuple):
    """The last place in a stream, and its seal."""

    log_id: int = 0
    seal: str = ""


class Row(NamedTuple):
    """A stream's line in the index. It says when to look at the stream, never what to do."""

    app: str
    label: str | None  # a bare call's id, or a workflow's function with an @ and its tenant's tag
    code: str  # the tool or workflow that a worker needs to move it on; "" for none
    state: str
    owner: int | None = None
    due_at: float | None = None
    held_at: float | None = None
    blocked: bool = False  # a workflow that is suspended until something else moves
    place: int | None = None  # of an ordered message in its lane
    topic: str | None = None  # why it waits: approval, quarantine, pause, residue or mishap


class Part(NamedTuple):
    """What one write adds to one stream, provided that the stream still ends at `after`."""

    stream: str
    after: Head
    records: list[Record]
    row: Row


class Write(NamedTuple):
    """Parts that commit together or not at all. A fenced write also needs its lease alive."""

    parts: list[Part]
    wakes: list[str]
    at: float
    epoch: int
    fenced: bool
    footing: str | None = None  # which the database must still have


class Examination(NamedTuple):
    """What a look at the database shows."""

    footing: str
    server: str  # all who find the same loss give the same
    loss: str | None  # why acknowledged records may be gone
    since: float  # those from before this time are not
    doubtful: bool  # another worker or its witness may yet vouch that nothing was lost
    witnessed: int  # how many changes of server this process has lived through


class Tail(NamedTuple):
    """The verified end of a stream, or why it cannot be trusted."""

    facts: list[Fact]
    head: Head
    fault: str | None = None


class Impossible(RuntimeError):
    """An invariant is broken: a record does not fit the state that it follows."""
