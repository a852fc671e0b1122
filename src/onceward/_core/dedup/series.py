"""The writes to one server through the gateway: whose turn it is, and what their callers know.

It gives `dedup` the facts on which that tells a repeat. All of them are in the ledger, so that any
gateway comes to the same verdict.

A gateway records a receipt once a success has left for its client, with its next write or after 50
ms. To another gateway a success with no receipt is in doubt, so a call that depends on it waits for
the receipt, for at most a lease. If a client's write was in doubt, its earlier ones count as
repeats until it has had that outcome, and has then asked for another write to that server.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

from ..effect.state import Effect
from ..messaging.message import Plain
from ..records.types import Fact, Json, Now, Record
from . import dedup
from .dedup import Earlier, Nature, Verdict
from .servers import Kinship

MOST_OPEN = 500  # writes to one server that are without an outcome
MOST_IN_DOUBT = 32  # with an outcome. Older ones move to a stream of their own.
REMEMBERED = 256  # records for which a write is known after it has left the series
CLIENTS = 16  # whose latest write is kept
TASK = 3600.0  # writes this near to one in doubt are taken to be of the same task
NOBODY = ""  # in place of a client that may have an outcome, so that no call is to join it

_SAME = 4  # of the same call, those that are looked at. The latest may be another server's.
_TOLD = 8
_MOMENT = 1e-6
_BESIDE = 0.5  # the calls of one response reach the gateway within so many seconds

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

    def find(self, id: str) -> SeriesEntry | None:
        gone = (old._replace(overtaken=True) for _, i, old in reversed(self.left) if i == id)
        return self.writes.get(id) or next(gone, None)

    def of_client(self, client: str) -> list[SeriesEntry]:
        known = (*self.writes.values(), *(old for _, _, old in self.left))
        return [entry for entry in known if entry.client == client and entry.at]

    def record(self, id: str, writes: Mapping[str, SeriesEntry], **changes: Json) -> Record:
        body = {"writes": dict(writes), "latest": dict(self.latest), "shelved": self.shelved}
        return Record("written", id, body | {"gave_up": dict(self.gave_up)} | changes)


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


def concerned(series: Series, new: Arrival) -> dict[str, SeriesEntry]:
    """The earlier writes that bear on a new one, the latest last."""
    same = [(id, old) for _, id, old in series.left if _is_like(new.entry, old)]
    gone = {id: old._replace(overtaken=True) for id, old in same[-_SAME:]}
    return gone | dict(series.writes)


def admit(series: Series, effects: Mapping[str, Effect], new: Arrival, here: Gateway) -> Verdict:
    queue, same = [], repeated(series, effects, new, here)
    for id in awaited(series, effects, here):
        old = series.writes[id]
        is_own = old.client == new.entry.client and new.identity == "fingerprint"
        if id == same or (is_own and (same or old.tool == new.entry.tool)):
            return Verdict("wait", id)
    for id, old in series.writes.items():
        effect = effects[id]
        # Nobody has a reason to retry what is attended, unless its gateway turns out to be gone.
        attended = _resembles(new, old, effect, here) and _is_attended(effect, old, here)
        if attended and id != same and (id not in here.waiting or effect.state == "unknown"):
            queue.append(Verdict("wait", id))
        at_server = effect.state == "sending" and not effect.attempts[-1].idle
        if here.is_own and at_server and not (old.parallel and new.entry.parallel):
            queue.append(Verdict("wait", id))
    if here.is_own and sum(not effects[id].resolved for id in series.writes) >= MOST_OPEN:
        queue.append(Verdict("full"))
    verdict = dedup.judge(_earlier(series, effects, new, here), new.nature)
    return dedup.weightiest([verdict, *queue])


def objections(
    series: Series, effects: Mapping[str, Effect], new: Arrival, here: Gateway
) -> list[Effect]:
    """All the writes for which a call is to be turned back once."""
    return dedup.objections(_earlier(series, effects, new, here), new.nature)


def _earlier(
    series: Series, effects: Mapping[str, Effect], new: Arrival, here: Gateway
) -> Iterator[Earlier]:
    same = repeated(series, effects, new, here)
    for id, old in concerned(series, new).items():
        alike = id in series.writes and _resembles(new, old, effects[id], here)
        if id == same or (alike and not _is_attended(effects[id], old, here)):
            yield _facts(series, effects, id, old, new, here, id == same)


def repeated(
    series: Series, effects: Mapping[str, Effect], new: Arrival, here: Gateway
) -> str | None:
    """Of the writes that were the same call, one that its client waits for, else the latest."""

    def weight(id: str) -> tuple[bool, bool, float]:
        old, effect = series.writes.get(id), effects[id]
        missed = old is not None and new.entry.client in missed_by(old, effect)
        return not effect.resolved, missed and dedup.stands(effect), effect.created

    same = (
        id
        for id, old in concerned(series, new).items()
        if _repeats(new, old, effects[id]) and here.kinship(effects[id]) != "different"
    )
    return max(same, key=weight, default=None)


def _facts(
    series: Series,
    effects: Mapping[str, Effect],
    id: str,
    old: SeriesEntry,
    new: Arrival,
    here: Gateway,
    same: bool,
) -> Earlier:
    effect, client, elsewhere = effects[id], new.entry.client, new.elsewhere or Elsewhere()
    # Each bound on the clock errs towards taking the call for a repeat.
    ended = max([effect.confirmed_at, *(attempt.ended or 0.0 for attempt in effect.attempts)])
    missed = _unsure(old, effect, here.epoch) if id in series.writes else set()
    reworded = not same and old.workflow == new.entry.workflow and new.at.earliest < ended + TASK
    if reworded and _may_be_cut_off(series, old, effect, here):
        missed.add(NOBODY)
    # Only who surely lacks an outcome joins it. Whoever may lack it is told of it.
    lacks = client in missed or (not same and NOBODY in missed and old.client == client)
    # A success is never this call's if its server only may be this one, or an abort has left it.
    is_ours = here.kinship(effect) == "same" and (not same or _is_in_place(new.entry, old))
    again = has_token(old, new.entry) and dedup.stands(effect)
    left_over = effect.is_residue and new.at.earliest < ended + TASK
    spans = (*tasks(series, effects, new, here), *elsewhere.tasks) if same else ()
    in_task = new.window > 0 and any(start <= effect.created <= end for start, end in spans)
    return Earlier(
        effect,
        same=same,
        alike=True,
        overlapped=is_ours and _overlapped(series, id, new.saw),
        missed=(lacks or again) and (is_ours or not same),
        recent=new.window > 0 and new.at.earliest < ended + new.window,
        overtaken=old.overtaken or ended < elsewhere.moved_on,
        rerun=in_task or bool(missed) or again or left_over or new.contract_key is not None,
        told=old.cleared or new.entry.fingerprint in old.told,
    )


def _overlapped(series: Series, id: str, saw: Sighting | None) -> bool:
    if saw is None or id in saw.over:
        return False
    return id in series.writes or any(at > saw.records for at, i, _ in series.left if i == id)


def _is_like(new: SeriesEntry, old: SeriesEntry) -> bool:
    """A stored fingerprint may have been made with the call's idempotency tokens in it."""
    return old.fingerprint == new.fingerprint or (bool(new.token) and old.fingerprint == new.token)


def has_token(old: SeriesEntry, new: SeriesEntry) -> bool:
    return bool(new.token) and new.token in (old.token, *old.joined)


def _is_in_place(new: SeriesEntry, old: SeriesEntry) -> bool:
    return old.workflow == new.workflow or old.client is None


def _repeats(new: Arrival, old: SeriesEntry, effect: Effect) -> bool:
    """Each workflow has its own writes, but none makes again what another could not take back."""
    lasts = _is_in_place(new.entry, old) or effect.state == "uncertain" or effect.is_residue
    by_fingerprint = new.identity == "fingerprint" or new.contract_key not in (None, effect.key)
    return by_fingerprint and _is_like(new.entry, old) and lasts


def _resembles(new: Arrival, old: SeriesEntry, effect: Effect, here: Gateway) -> bool:
    """Whether it could be a retry in other words."""
    entry = new.entry
    told_by_keys = new.contract_key is None or dedup.is_business_key(effect.key)
    if (new.identity == "key" and told_by_keys) or (new.identity == "again" and effect.resolved):
        return False
    same_caller = old.tool == entry.tool and old.client in (entry.client, None)
    alike = _is_like(entry, old) or same_caller
    return alike and here.kinship(effect) != "different"


def _is_attended(effect: Effect, old: SeriesEntry, here: Gateway) -> bool:
    if effect.resolved:
        return False
    if effect.id in here.waiting:
        return True
    if effect.state != "sending" or old.unheard:
        return False
    return old.client is None or effect.attempts[-1].epoch != here.epoch


def missed_by(entry: SeriesEntry, effect: Effect) -> set[str]:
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


def lacks_receipt(entry: SeriesEntry, effect: Effect) -> bool:
    """Whether it is a success that its gateway has not said anything of yet."""
    has_caller = entry.client is not None and entry.at > 0
    noted = entry.passed or missed_by(entry, effect)
    return has_caller and dedup.stands(effect) and not noted


def _unsure(entry: SeriesEntry, effect: Effect, epoch: int) -> set[str]:
    """As `missed_by`, but another gateway may have died between recording and replying."""
    if lacks_receipt(entry, effect) and effect.attempts[0].epoch != epoch:
        return {NOBODY}
    return missed_by(entry, effect)


def awaited(series: Series, effects: Mapping[str, Effect], here: Gateway) -> Iterator[str]:
    """The successes whose receipt may be on its way."""
    for id, entry in series.writes.items():
        effect = effects[id]
        is_new = effect.confirmed_at > here.receipts_since
        if is_new and lacks_receipt(entry, effect) and _unsure(entry, effect, here.epoch):
            yield id


def _in_doubt(entry: SeriesEntry, effect: Effect, missed: Collection[str]) -> bool:
    """Even of a refusal, a client that has missed it cannot tell that nothing happened."""
    return bool(missed) or dedup.in_doubt(effect, Nature(closed_world=not entry.hides_acts), False)


def _is_unclosed(series: Series, entry: SeriesEntry) -> bool:
    """Whether its client has begun no write since, and no gateway of its has stopped in order."""
    is_latest = entry.client is not None and series.latest.get(entry.client) == entry.at
    return is_latest and not entry.closed


def _may_be_cut_off(series: Series, entry: SeriesEntry, effect: Effect, here: Gateway) -> bool:
    """Whether its client last heard from a gateway that may have died with a call or a reply."""
    if not (effect.attempts and _is_unclosed(series, entry)):
        return False
    return effect.attempts[0].epoch != here.epoch and max(entry.at, entry.heard_at) < here.started


def tasks(
    series: Series, effects: Mapping[str, Effect], new: Arrival, here: Gateway
) -> Iterator[Span]:
    """The times of the writes that a client may be making again, since one of them is in doubt."""
    client, now = new.entry.client or "", new.at.earliest
    for id, entry in series.writes.items():
        effect = effects[id]
        is_open = _in_doubt(entry, effect, _unsure(entry, effect, here.epoch))
        is_open = is_open or _may_be_cut_off(series, entry, effect, here)
        # A retry that has joined it ends no doubt: the calls beside that may be retries too.
        if is_open and entry.client == client and not here.waiting.get(id):
            yield effect.created - TASK, effect.created + TASK
    if (gave_up := series.gave_up.get(client)) is not None:
        yield gave_up - TASK, gave_up + TASK
    own = series.of_client(client)
    asked = max((entry.asked or entry.at for entry in own), default=0.0)
    for entry in own:
        for began, ended in ((entry.at, entry.heard_at), (entry.resumes, entry.at + _BESIDE)):
            if began and now < ended:  # the call was made beside the one that ended the doubt
                yield began - TASK, ended
            elif began and now < ended + TASK:
                if entry.retried and began == entry.at and asked < ended:
                    yield began - TASK, began - _MOMENT  # a task may be run again in another order
                # A re-run has yet to come to what followed that call, which may be in it twice.
                same = (other.at for other in own if other.fingerprint == entry.fingerprint)
                first = min([began, *(at for at in same if at > began - TASK)])
                yield first + _MOMENT, ended - _MOMENT


def written(
    series: Series,
    effects: Mapping[str, Effect],
    id: str,
    new: SeriesEntry,
    now: Now,
    passed: Collection[str] = (),
    here: Gateway | None = None,
) -> Record:
    """A write comes between each that has its outcome and that one's repeat.

    `passed` are receipts that go with it. `here` is needed only for a client's write.
    One that was asked for beside a call that its client gave up does not end that doubt.
    """
    kept, client = {}, new.client
    gave_up = dict(series.gave_up)
    doubts = [gave_up.pop(client)] if client in gave_up and gave_up[client] <= new.asked else []
    for other, old in {**series.writes, **cleared(series, new)}.items():
        effect = effects[other]
        old = old._replace(passed=True) if other in passed else old
        in_doubt = _in_doubt(old, effect, missed_by(old, effect))
        if here and old.client == client and _may_be_cut_off(series, old, effect, here):
            doubts.append(now.earliest)
        replaced = client is not None and _is_like(new, old)
        replaced = replaced and not (here and here.kinship(effect) == "different")
        if other == id or not effect.resolved:  # a late reply can end one that is sent again
            kept[other] = old
        elif replaced and missed_by(old, effect) <= {client, NOBODY}:
            doubts += [old.at] if in_doubt and old.at and old.client == client else []
        elif in_doubt or lacks_receipt(old, effect):
            kept[other] = old._replace(overtaken=True)
        elif old.client != client and _is_unclosed(series, old) and now.earliest < old.at + TASK:
            kept[other] = old._replace(overtaken=True)  # its gateway may turn out to have died
    entry = kept.pop(id, new._replace(at=now.earliest, resumes=min(doubts, default=0.0)))
    latest = series.latest if client is None else _with(series.latest, client, now.earliest)
    return series.record(id, {**kept, id: entry}, latest=dict(latest), gave_up=gave_up)


def _with(by_client: Mapping[str, Json], client: str, value: Json) -> dict[str, Json]:
    others = [item for item in by_client.items() if item[0] != client]
    return dict([*others, (client, value)][-CLIENTS:])


def gave_up(series: Series, client: str, at: float) -> Record:
    """The client has left a call that was never sent, or has had a hold for it."""
    at = max(at, series.gave_up.get(client, 0.0))
    return series.record("", series.writes, gave_up=_with(series.gave_up, client, at))


def has_given_up(series: Series, client: str, now: Now) -> bool:
    """So lately that to note it again would change nothing that matters."""
    return now.latest < series.gave_up.get(client, 0.0) + TASK / 2


def closed(series: Series, clients: Collection[str]) -> dict[str, SeriesEntry]:
    """What a gateway that has served these clients notes as it stops in good order."""
    return {
        id: entry._replace(closed=True)
        for id, entry in series.writes.items()
        if entry.client in clients and _is_unclosed(series, entry)
    }


def missed(entry: SeriesEntry, client: str, since: float) -> SeriesEntry:
    """Unless the client has been offered the outcome `since`, as by another gateway."""
    if client in entry.unheard or entry.heard_at > since:
        return entry
    return entry._replace(unheard=[*entry.unheard, client])


def offered(entry: SeriesEntry, effect: Effect, client: str, now: Now, epoch: int) -> SeriesEntry:
    """Noted before a reply leaves, so that a repeat on purpose cannot join what it has heard."""
    is_own = client == entry.client
    if client not in missed_by(entry, effect) and not (is_own and _unsure(entry, effect, epoch)):
        return entry
    unheard = [*(other for other in entry.unheard if other not in (client, NOBODY)), NOBODY]
    own = (effect.outcome or "") if is_own else entry.heard
    return entry._replace(unheard=unheard, heard=own, heard_at=now.earliest)


def received(entry: SeriesEntry, client: str, now: Now) -> SeriesEntry:
    """Noted once the reply has left that gave the outcome as the answer to the same call."""
    unheard = [other for other in entry.unheard if other != NOBODY]
    # The next call can arrive before this note, and would seem to have been made beside the reply.
    heard_at = now.earliest if entry.retried and NOBODY in entry.unheard else entry.heard_at
    passed = entry.passed or client == entry.client
    return entry._replace(unheard=unheard, passed=passed, heard_at=heard_at)


def joined(entry: SeriesEntry, new: SeriesEntry) -> SeriesEntry:
    """A call that is given a success must be a repeat when it comes again with the same token."""
    if not new.token or has_token(entry, new):
        return entry
    return entry._replace(joined=[*entry.joined[1 - _TOLD :], new.token])


def cleared(series: Series, new: SeriesEntry) -> dict[str, SeriesEntry]:
    """The entries for which the call was turned back before, now that it has come again."""
    writes = series.writes.items()
    return {i: e._replace(cleared=True, told=()) for i, e in writes if new.fingerprint in e.told}


def shown(entry: SeriesEntry, effect: Effect, client: str, now: Now, epoch: int) -> SeriesEntry:
    """A client that only looks an outcome up may yet make the call again, and means no new one."""
    if client not in missed_by(entry, effect):
        return entry
    knows = client == entry.client and dedup.stands(effect)
    return offered(entry, effect, client, now, epoch)._replace(cleared=entry.cleared or knows)


def told(entry: SeriesEntry, new: SeriesEntry) -> SeriesEntry:
    """Noted once the reply has left that turned the call back for it."""
    if entry.cleared or new.fingerprint in entry.told:
        return entry
    return entry._replace(told=[*entry.told[1 - _TOLD :], new.fingerprint])


def untold(entry: SeriesEntry, new: SeriesEntry) -> SeriesEntry:
    """The client has cancelled that call, and so drops the reply."""
    return entry._replace(told=[other for other in entry.told if other != new.fingerprint])


def to_shelve(series: Series, effects: Mapping[str, Effect], now: Now) -> Iterable[str]:
    """Writes in doubt that bear only on the very same call any more, or that are too many."""
    ids = [id for id, old in series.writes.items() if old.overtaken and effects[id].resolved]
    idle = (i for i in ids if series.writes[i].cleared and effects[i].created + TASK < now.earliest)
    return dict.fromkeys((*ids[:-MOST_IN_DOUBT], *idle))
