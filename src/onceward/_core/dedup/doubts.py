"""When a gateway's client may be running its task again, and which write ends that.

If one of a client's writes was in doubt, its earlier ones count as repeats until it has had that
outcome, and has then asked for another write to that server.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping

from ..effect.state import Effect
from ..records.types import Now, Record
from . import dedup
from .dedup import Nature
from .receipts import cleared, lacks_receipt, missed_by, unsure
from .series import NOBODY, TASK, Arrival, Gateway, Series, SeriesEntry, Span, is_like, with_client

MOST_IN_DOUBT = 32  # with an outcome. Older ones move to a stream of their own.
_MOMENT = 1e-6
_BESIDE = 0.5  # the calls of one response reach the gateway within so many seconds


def tasks(
    series: Series, effects: Mapping[str, Effect], new: Arrival, here: Gateway
) -> Iterator[Span]:
    """The times of the writes that a client may be making again, since one of them is in doubt."""
    client, now = new.entry.client or "", new.at.earliest
    for id, entry in series.writes.items():
        effect = effects[id]
        is_open = _in_doubt(entry, effect, unsure(entry, effect, here.epoch))
        is_open = is_open or may_be_cut_off(series, entry, effect, here)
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


def _in_doubt(entry: SeriesEntry, effect: Effect, missed: Collection[str]) -> bool:
    """Even of a refusal, a client that has missed it cannot tell that nothing happened."""
    return bool(missed) or dedup.in_doubt(effect, Nature(closed_world=not entry.hides_acts), False)


def _is_unclosed(series: Series, entry: SeriesEntry) -> bool:
    """Whether its client has begun no write since, and no gateway of its has stopped in order."""
    is_latest = entry.client is not None and series.latest.get(entry.client) == entry.at
    return is_latest and not entry.closed


def may_be_cut_off(series: Series, entry: SeriesEntry, effect: Effect, here: Gateway) -> bool:
    """Whether its client last heard from a gateway that may have died with a call or a reply."""
    if not (effect.attempts and _is_unclosed(series, entry)):
        return False
    return effect.attempts[0].epoch != here.epoch and max(entry.at, entry.heard_at) < here.started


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
        if here and old.client == client and may_be_cut_off(series, old, effect, here):
            doubts.append(now.earliest)
        replaced = client is not None and is_like(new, old)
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
    latest = series.latest if client is None else with_client(series.latest, client, now.earliest)
    return series.record(id, {**kept, id: entry}, latest=dict(latest), gave_up=gave_up)


def gave_up(series: Series, client: str, at: float) -> Record:
    """The client has left a call that was never sent, or has had a hold for it."""
    at = max(at, series.gave_up.get(client, 0.0))
    return series.record("", series.writes, gave_up=with_client(series.gave_up, client, at))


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


def to_shelve(series: Series, effects: Mapping[str, Effect], now: Now) -> Iterable[str]:
    """Writes in doubt that bear only on the very same call any more, or that are too many."""
    ids = [id for id, old in series.writes.items() if old.overtaken and effects[id].resolved]
    idle = (i for i in ids if series.writes[i].cleared and effects[i].created + TASK < now.earliest)
    return dict.fromkeys((*ids[:-MOST_IN_DOUBT], *idle))
