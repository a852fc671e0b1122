"""The writes to one server through the gateway, as the ledger has them, and a new one beside them.

All that a verdict rests on is in the ledger, so that any gateway comes to the same one.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar, Literal, NamedTuple

from ..effect.state import Effect
from ..records.plain import Changes, Plain
from ..records.types import Fact, Json, Now, Record
from .dedup import Nature
from .servers import Kinship

REMEMBERED = 256  # records for which a write is known after it has left the series
CLIENTS = 16  # whose latest write is kept
TASK = 3600.0  # writes this near to one in doubt are taken to be of the same task
NOBODY = ""  # in place of a client that may have an outcome, so that no call is to join it


# A keyed write is a repeat only by its key. One that is asked for `again` is none on purpose.
Identity = Literal["fingerprint", "key", "again"]
Span = tuple[float, float]


class SeriesEntry(NamedTuple):
    fingerprint: str  # of the tool and the arguments, without idempotency tokens
    token: str  # the same with them, if it has any
    tool: str
    client: str | None  # None if it goes out at nobody's call, as at a commit
    workflow: str | None
    parallel: bool
    at: float = 0.0  # when it was entered; 0 if nothing is known of what its caller heard
    joined: Sequence[str] = ()  # the `token` of each other call that has been given its outcome
    hides_acts: bool = True  # as in its tool's `Nature`
    overtaken: bool = False  # another write has begun since its outcome
    unheard: Sequence[str] = ()  # the clients that left, or were sent away, with no outcome
    heard: str = ""  # the outcome that its own client got, unless that was a plain reply
    heard_at: float = 0.0  # when a client got an outcome that it had missed
    told: Sequence[str] = ()  # the calls that were turned back since they could be this one
    cleared: bool = False  # one of those came again, so its client knows the facts
    closed: bool = False  # while it was its client's latest, that one's gateway stopped in order
    passed: bool = False  # its receipt: a gateway has passed the outcome on to its own client
    resumes: float = 0.0  # since when its client had been in doubt, if this write ends that
    retried: bool = False  # the outcome that was missed went to a later call, not to its own
    asked: float = 0.0  # when its call arrived


class Series(Plain):
    """Its last record has the latest write, and those that were unresolved or in doubt by then."""

    writes: Mapping[str, SeriesEntry] = {}  # by effect id
    latest: Mapping[str, float] = {}  # when each client last began one
    gave_up: Mapping[str, float] = {}  # when each has since left a call that has no entry
    shelved = 0  # how often a write in doubt has moved to a stream of its own
    count = 0  # of the records that this process has read. The next is known only to it, too.
    left: tuple[tuple[int, str, SeriesEntry], ...] = ()  # each with the count at which it left
    _fingerprints: tuple[str, ...] = ()  # of those, which rule most new writes out at a glance

    def _on_written(self, body: dict[str, Json], fact: Fact) -> None:
        writes = {id: SeriesEntry(*entry) for id, entry in body["writes"].items()}
        self.count += 1
        gone = [(self.count, id, old) for id, old in self.writes.items() if id not in writes]
        self.writes, self.latest, self.shelved = writes, body["latest"], body.get("shelved", 0)
        self.gave_up = body.get("gave_up", {})
        left, start = (*self.left, *gone), 0
        while start < len(left) and left[start][0] <= self.count - REMEMBERED:
            start += 1
        self.left = left[start:]
        self._fingerprints = (*self._fingerprints, *(old.fingerprint for *_, old in gone))[start:]

    def left_like(self, new: SeriesEntry) -> list[tuple[str, SeriesEntry]]:
        if set(_likenesses(new)).isdisjoint(self._fingerprints):
            return []
        return [(id, old) for _, id, old in self.left if is_like(new, old)]

    def find(self, id: str) -> SeriesEntry | None:
        gone = (old._replace(overtaken=True) for _, i, old in reversed(self.left) if i == id)
        return self.writes.get(id) or next(gone, None)

    def of_client(self, client: str) -> list[SeriesEntry]:
        known = (*self.writes.values(), *(old for _, _, old in self.left))
        return [entry for entry in known if entry.client == client and entry.at]

    def record(self, id: str, writes: Mapping[str, SeriesEntry], **changes: Json) -> Record:
        body = {"writes": dict(writes), "latest": dict(self.latest), "shelved": self.shelved}
        return Record("written", id, body | {"gave_up": dict(self.gave_up)} | changes)

    CHANGES: ClassVar[Changes] = {"written": _on_written}


class Sighting(NamedTuple):
    """How a series stood when a write began to wait. No clock is sharp enough to tell that."""

    records: int  # the count of its series
    over: frozenset[str]  # the writes in it that had their outcome


class Elsewhere(NamedTuple):
    """What a client has done at the app's other servers."""

    moved_on: float = 0.0  # when it last began a write there
    tasks: Sequence[Span] = ()  # which it may be running again


class Arrival(NamedTuple):
    entry: SeriesEntry
    identity: Identity
    nature: Nature
    window: float  # for which a success makes the same call a repeat
    at: Now = Now(0.0, 0.0)
    saw: Sighting | None = None  # None until it has to wait
    elsewhere: Elsewhere | None = None  # None until that matters
    contract_key: str | None = None  # which earlier writes lack, if their contract was another


class Gateway(NamedTuple):
    """What only this process knows."""

    epoch: int
    started: float
    receipts_since: float  # another gateway may yet give its receipt for a success after that
    waiting: Mapping[str, bool]  # effects that have a caller here, and whether that is their first
    kinship: Callable[[Effect], Kinship]  # of an effect's server to the one that is called
    is_own: bool = True  # the series is that in which the new write would take its turn


def is_like(new: SeriesEntry, old: SeriesEntry) -> bool:
    return old.fingerprint in _likenesses(new)


def _likenesses(new: SeriesEntry) -> tuple[str, str]:
    """A stored fingerprint may have been made with the call's idempotency tokens in it."""
    return new.fingerprint, new.token or new.fingerprint


def has_token(old: SeriesEntry, new: SeriesEntry) -> bool:
    return bool(new.token) and new.token in (old.token, *old.joined)


def with_client(by_client: Mapping[str, Json], client: str, value: Json) -> dict[str, Json]:
    others = [item for item in by_client.items() if item[0] != client]
    return dict([*others, (client, value)][-CLIENTS:])
