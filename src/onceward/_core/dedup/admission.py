"""Whether a write through the gateway may go out: the facts for `dedup`, and whose turn it is."""

from collections.abc import Iterator, Mapping

from ..effect.state import Effect
from . import dedup
from .dedup import Earlier, Verdict
from .doubts import may_be_cut_off, tasks
from .receipts import awaited, missed_by, unsure
from .series import (
    NOBODY,
    TASK,
    Arrival,
    Elsewhere,
    Gateway,
    Series,
    SeriesEntry,
    Sighting,
    has_token,
    is_like,
)

MOST_OPEN = 500  # writes to one server that are without an outcome
_SAME = 4  # of the same call, those that are looked at. The latest may be another server's.


def concerned(series: Series, new: Arrival) -> dict[str, SeriesEntry]:
    """The earlier writes that bear on a new one, the latest last."""
    gone = {id: old._replace(overtaken=True) for id, old in series.left_like(new.entry)[-_SAME:]}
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
    missed = unsure(old, effect, here.epoch) if id in series.writes else set()
    reworded = not same and old.workflow == new.entry.workflow and new.at.earliest < ended + TASK
    if reworded and may_be_cut_off(series, old, effect, here):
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


def _is_in_place(new: SeriesEntry, old: SeriesEntry) -> bool:
    return old.workflow == new.workflow or old.client is None


def _repeats(new: Arrival, old: SeriesEntry, effect: Effect) -> bool:
    """Each workflow has its own writes, but none makes again what another could not take back."""
    lasts = _is_in_place(new.entry, old) or effect.state == "uncertain" or effect.is_residue
    by_fingerprint = new.identity == "fingerprint" or new.contract_key not in (None, effect.key)
    return by_fingerprint and is_like(new.entry, old) and lasts


def _resembles(new: Arrival, old: SeriesEntry, effect: Effect, here: Gateway) -> bool:
    """Whether it could be a retry in other words."""
    entry = new.entry
    # Under its own key it gets a `Conflict`, but not before there is an outcome to tell it of.
    rewords = new.contract_key == effect.key and not (effect.at_rest or is_like(entry, old))
    told_by_keys = new.contract_key is None or (dedup.is_business_key(effect.key) and not rewords)
    if (new.identity == "key" and told_by_keys) or (new.identity == "again" and effect.resolved):
        return False
    same_caller = old.tool == entry.tool and old.client in (entry.client, None)
    alike = is_like(entry, old) or same_caller
    return alike and here.kinship(effect) != "different"


def _is_attended(effect: Effect, old: SeriesEntry, here: Gateway) -> bool:
    if effect.resolved:
        return False
    if effect.id in here.waiting:
        return True
    if effect.state != "sending" or old.unheard:
        return False
    return old.client is None or effect.attempts[-1].epoch != here.epoch
