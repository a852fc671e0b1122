"""The writes to one server through the gateway: whose turn it is, and what their callers know.

It gives `dedup` the facts on which that tells a repeat. All of them are in the ledger, so that any
gateway comes to the same verdict.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

from . import dedup
from .dedup import Earlier, Nature, Verdict
from .effect import Effect
from .message import Plain
from .records import Fact, Json, Now, Record
from .servers import Kinship

MOST_OPEN = 500  # writes to one server that are without an outcome
MOST_IN_DOUBT = 32  # with an outcome. Older ones move to a stream of their own.
REMEMBERED = 256  # records for which a write is known after it has left the series
CLIENTS = 16  # whose latest write is kept
TASK = 3600.0  # writes this near to one in doubt are taken to be of the same task
NOBODY = ""  # in place of a client that has been given an outcome, but not as its call's answer

_SAME = 4  # of the same call, those that are looked at. The latest may be another server's.
_TOLD = 8

# A keyed write is a repeat only by its key. One that is asked for `again` is none on purpose.
Identity = Literal["fingerprint", "key", "again"]
Span = tuple[float, float]


class Entry(NamedTuple):
    fingerprint: str  # of the tool and the arguments
    answers: str  # a digest of the input that the tool had asked for, if any
    tool: str
    client: str | None  # None if it goes out at nobody's call, as at a commit
    workflow: str | None
    parallel: bool
    at: float = 0.0  # when it was entered; 0 if nothing is known of what its caller heard
    token: str = ""  # a digest of its idempotency tokens
    hides_acts: bool = True  # as in its tool's `Nature`
    overtaken: bool = False  # another write has begun since its outcome
    unheard: Sequence[str] = ()  # the clients that left, or were sent away, with no outcome
    heard: str = ""  # the outcome that its own client got, unless that was a plain reply
    heard_at: float = 0.0  # when a client got an outcome that it had missed
    told: Sequence[str] = ()  # the calls that were turned back since they could be this one
    cleared: bool = False  # one of those came again, so its client knows the facts
    # While it is its client's latest: that has since given up a call, or its gateway has `closed`.
    since: Literal["", "given_up", "closed"] = ""


class Series(Plain):
    """Its last record has the latest write, and those that were unresolved or in doubt by then."""

    writes: Mapping[str, Entry] = {}  # by effect id
    latest: Mapping[str, float] = {}  # when each client last began one
    shelved = 0  # how often a write in doubt has moved to a stream of its own
    count = 0  # of the records that this process has read. The next is known only to it, too.
    left: tuple[tuple[int, str, Entry], ...] = ()  # each with the count at which it left

    def _on_written(self, body: dict[str, Json], fact: Fact) -> None:
        writes = {id: Entry(*entry) for id, entry in body["writes"].items()}
        self.count += 1
        gone = [(self.count, id, old) for id, old in self.writes.items() if id not in writes]
        self.writes, self.latest, self.shelved = writes, body["latest"], body.get("shelved", 0)
        left, start = (*self.left, *gone), 0
        while start < len(left) and left[start][0] <= self.count - REMEMBERED:
            start += 1
        self.left = left[start:]

    def find(self, id: str) -> Entry | None:
        gone = (old._replace(overtaken=True) for _, i, old in reversed(self.left) if i == id)
        return self.writes.get(id) or next(gone, None)

    def record(self, id: str, writes: Mapping[str, Entry], **changes: Json) -> Record:
        body = {"writes": dict(writes), "latest": dict(self.latest), "shelved": self.shelved}
        return Record("written", id, body | changes)


class Sighting(NamedTuple):
    """How a series stood when a write began to wait. No clock is sharp enough to tell that."""

    records: int  # the count of its series
    over: frozenset[str]  # the writes in it that had their outcome


class Elsewhere(NamedTuple):
    """What a client has done at the app's other servers."""

    moved_on: float = 0.0  # when it last began a write there
    tasks: Sequence[Span] = ()  # which it may be running again


class Arrival(NamedTuple):
    entry: Entry
    identity: Identity
    nature: Nature
    window: float  # for which a success makes the same call a repeat
    at: Now = Now(0.0, 0.0)
    saw: Sighting | None = None  # None until it has to wait
    elsewhere: Elsewhere | None = None  # None until that matters


class Gateway(NamedTuple):
    """What only this process knows."""

    epoch: int
    started: float
    waiting: Collection[str]  # effects whose caller is still there
    kinship: Callable[[Effect], Kinship]  # of an effect's server to the one that is called
    is_own: bool = True  # the series is that in which the new write would take its turn


def concerned(series: Series, new: Arrival) -> dict[str, Entry]:
    """The earlier writes that bear on a new one, the latest last."""
    fingerprint = new.entry.fingerprint
    same = [(id, old) for _, id, old in series.left if old.fingerprint == fingerprint]
    gone = {id: old._replace(overtaken=True) for id, old in same[-_SAME:]}
    return gone | dict(series.writes)


def admit(series: Series, effects: Mapping[str, Effect], new: Arrival, here: Gateway) -> Verdict:
    earlier, queue = [], []
    same = repeated(series, effects, new, here)
    for id, old in concerned(series, new).items():
        effect = effects[id]
        alike = id in series.writes and _resembles(new, old, effect, here)
        if alike and _is_attended(effect, old, here):
            # Nobody has a reason to retry it, unless its gateway turns out to be gone.
            alike = False
            if id != same and (id not in here.waiting or effect.state == "unknown"):
                queue.append(Verdict("wait", id))
        if id == same or alike:
            earlier.append(_facts(series, effects, id, old, new, here)._replace(same=id == same))
        if here.is_own and effect.state == "sending" and not (old.parallel and new.entry.parallel):
            queue.append(Verdict("wait", id))
    if here.is_own and sum(not effects[id].resolved for id in series.writes) >= MOST_OPEN:
        queue.append(Verdict("full"))
    return dedup.weightiest([dedup.judge(earlier, new.nature), *queue])


def repeated(
    series: Series, effects: Mapping[str, Effect], new: Arrival, here: Gateway
) -> str | None:
    """The latest write that was the same call."""
    same = [
        (not effects[id].resolved, effects[id].created, id)
        for id, old in concerned(series, new).items()
        if _repeats(new, old) and here.kinship(effects[id]) != "different"
    ]
    return max(same)[2] if same else None


def _facts(
    series: Series, effects: Mapping[str, Effect], id: str, old: Entry, new: Arrival, here: Gateway
) -> Earlier:
    effect, client, elsewhere = effects[id], new.entry.client, new.elsewhere or Elsewhere()
    # Each bound on the clock errs towards taking the call for a repeat.
    ended = max([effect.confirmed_at, *(attempt.ended or 0.0 for attempt in effect.attempts)])
    missed = missed_by(old, effect) if id in series.writes else set()
    # A success at a server that only may be this one is never this call's.
    is_ours = here.kinship(effect) == "same"
    again = bool(old.token) and old.token == new.entry.token and dedup.stands(effect)
    spans = (*tasks(series, effects, new, here), *elsewhere.tasks)
    reworded = old.workflow == new.entry.workflow and not _repeats(new, old)
    if reworded and new.at.earliest < ended + TASK and _may_be_cut_off(series, old, effect, here):
        missed.add(old.client or "")
    in_task = new.window > 0 and any(start <= effect.created <= end for start, end in spans)
    return Earlier(
        effect,
        alike=True,
        overlapped=is_ours and _overlapped(series, id, new.saw),
        missed=(client in missed or again) and (is_ours or not _repeats(new, old)),
        recent=new.window > 0 and new.at.earliest < ended + new.window,
        overtaken=old.overtaken or ended < elsewhere.moved_on,
        rerun=in_task or bool(missed) or again,
        told=old.cleared or new.entry.fingerprint in old.told,
    )


def _overlapped(series: Series, id: str, saw: Sighting | None) -> bool:
    if saw is None or id in saw.over:
        return False
    return id in series.writes or any(at > saw.records for at, i, _ in series.left if i == id)


def _repeats(new: Arrival, old: Entry) -> bool:
    entry = new.entry
    same_place = old.workflow == entry.workflow or old.client is None
    same = old.fingerprint == entry.fingerprint and entry.answers in ("", old.answers)
    return new.identity == "fingerprint" and same and same_place


def _resembles(new: Arrival, old: Entry, effect: Effect, here: Gateway) -> bool:
    """Whether it could be a retry in other words."""
    entry = new.entry
    if new.identity == "key" or (new.identity == "again" and effect.resolved):
        return False
    same_caller = old.tool == entry.tool and old.client in (entry.client, None)
    alike = old.fingerprint == entry.fingerprint or same_caller
    return alike and here.kinship(effect) != "different"


def _is_attended(effect: Effect, old: Entry, here: Gateway) -> bool:
    if effect.resolved:
        return False
    if effect.id in here.waiting:
        return True
    if effect.state != "sending" or old.unheard:
        return False
    return old.client is None or effect.attempts[-1].epoch != here.epoch


def missed_by(entry: Entry, effect: Effect) -> set[str]:
    """The clients that have not been given the effect's outcome, as far as is known."""
    if entry.client is None or entry.heard == effect.outcome or _was_answered(effect):
        return set(entry.unheard)
    return {*entry.unheard, entry.client if entry.at else NOBODY}


def _was_answered(effect: Effect) -> bool:
    """Whether the outcome is the reply to the client's own request. If not, it may have died."""
    if len(effect.attempts) != 1 or effect.decided_by:
        return False
    (attempt,) = effect.attempts
    return attempt.started == effect.created and attempt.seen == effect.outcome


def _in_doubt(entry: Entry, effect: Effect) -> bool:
    nature = Nature(closed_world=not entry.hides_acts)
    return dedup.in_doubt(effect, nature, bool(missed_by(entry, effect)))


def _is_latest(series: Series, entry: Entry) -> bool:
    """Whether its client has begun no write since, whatever other clients have."""
    return entry.client is not None and series.latest.get(entry.client) == entry.at


def _is_unclosed(series: Series, entry: Entry) -> bool:
    return entry.since != "closed" and _is_latest(series, entry)


def _may_be_cut_off(series: Series, entry: Entry, effect: Effect, here: Gateway) -> bool:
    """Whether its client last heard from a gateway that may have died before passing a reply on."""
    if not (effect.attempts and _is_unclosed(series, entry)):
        return False
    return effect.attempts[0].epoch != here.epoch and max(entry.at, entry.heard_at) < here.started


def delivered(series: Series, clients: Collection[str]) -> dict[str, Entry]:
    """What a gateway that has served these clients notes as it stops in good order."""
    return {
        id: entry._replace(since="closed")
        for id, entry in series.writes.items()
        if entry.client in clients and not entry.since and _is_latest(series, entry)
    }


def tasks(
    series: Series, effects: Mapping[str, Effect], new: Arrival, here: Gateway
) -> Iterator[Span]:
    """The times of the writes that a client may be making again, since one of them is in doubt."""
    client, now = new.entry.client, new.at.earliest
    for id, entry in series.writes.items():
        effect = effects[id]
        gave_up = entry.since == "given_up" and _is_latest(series, entry)
        is_open = (
            _in_doubt(entry, effect) or _may_be_cut_off(series, entry, effect, here) or gave_up
        )
        if is_open and entry.client == client and id not in here.waiting:
            yield effect.created - TASK, effect.created + TASK
    # A re-run that has just been given the outcome in doubt has yet to come to what followed it.
    for entry in (*series.writes.values(), *(old for _, _, old in series.left)):
        if entry.client == client and entry.at and now < entry.heard_at + TASK:
            yield entry.at + 1e-6, entry.heard_at


def written(series: Series, effects: Mapping[str, Effect], id: str, new: Entry, now: Now) -> Record:
    """A write comes between each that has its outcome and that one's repeat."""
    kept = {}
    for other, old in series.writes.items():
        if new.fingerprint in old.told:
            old = old._replace(cleared=True, told=())
        if not effects[other].resolved:
            kept[other] = old
        elif old.fingerprint != new.fingerprint and _in_doubt(old, effects[other]):
            kept[other] = old._replace(overtaken=True)
        elif (
            old.client != new.client and _is_unclosed(series, old) and now.earliest < old.at + TASK
        ):
            kept[other] = old._replace(overtaken=True)  # its gateway may turn out to have died
    entry, latest = kept.pop(id, new._replace(at=now.earliest)), dict(series.latest)
    if new.client is not None:
        latest.pop(new.client, None)
        latest[new.client] = now.earliest
    return series.record(id, {**kept, id: entry}, latest=dict(list(latest.items())[-CLIENTS:]))


def missed(entry: Entry, client: str) -> Entry:
    return entry if client in entry.unheard else entry._replace(unheard=[*entry.unheard, client])


def given_up(series: Series, client: str) -> dict[str, Entry]:
    """A client that gives up a call before it is entered cannot tell that nothing was sent."""
    entries = {id: series.find(id) for id in (*(id for _, id, _ in series.left), *series.writes)}
    return {
        id: entry._replace(since="given_up")
        for id, entry in entries.items()
        if entry and entry.client == client and _is_latest(series, entry)
    }


def heard(entry: Entry, effect: Effect, client: str, now: Now, as_answer: bool = True) -> Entry:
    """A client that only looks an outcome up may yet make the call again, and means no new one."""
    if client not in missed_by(entry, effect):
        return entry
    unheard = [other for other in entry.unheard if other not in (client, NOBODY)]
    own = (effect.outcome or "") if client == entry.client else entry.heard
    unheard += [] if as_answer else [NOBODY]
    return entry._replace(unheard=unheard, heard=own, heard_at=now.latest)


def told(series: Series, new: Entry) -> dict[str, Entry]:
    """The entries that a call has been turned back for, or could be next."""
    return {
        id: old._replace(told=[*old.told[1 - _TOLD :], new.fingerprint])
        for id, old in series.writes.items()
        if old.tool == new.tool and not old.cleared and new.fingerprint not in old.told
        if old.client in (new.client, None) or old.fingerprint == new.fingerprint
    }


def to_shelve(series: Series, effects: Mapping[str, Effect], now: Now) -> Iterable[str]:
    """Writes in doubt that bear only on the very same call any more, or that are too many."""
    ids = [id for id, old in series.writes.items() if old.overtaken and effects[id].resolved]
    idle = (i for i in ids if series.writes[i].cleared and effects[i].created + TASK < now.earliest)
    return dict.fromkeys((*ids[:-MOST_IN_DOUBT], *idle))
