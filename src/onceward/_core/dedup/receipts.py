"""Which of a gateway's clients have had a write's outcome, and how each reply changes that.

A gateway records a receipt once a success has left for its client, with its next write or after 50
ms. To another gateway a success with no receipt is in doubt, so a call that depends on it waits for
the receipt, for at most a lease.
"""

from collections.abc import Iterator, Mapping

from ..effect.state import Effect
from ..records.types import Now
from . import dedup
from .series import (
    NOBODY,
    Gateway,
    Series,
    SeriesEntry,
    has_token,
)

_TOLD = 8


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


def unsure(entry: SeriesEntry, effect: Effect, epoch: int) -> set[str]:
    """As `missed_by`, but another gateway may have died between recording and replying."""
    if lacks_receipt(entry, effect) and effect.attempts[0].epoch != epoch:
        return {NOBODY}
    return missed_by(entry, effect)


def awaited(series: Series, effects: Mapping[str, Effect], here: Gateway) -> Iterator[str]:
    """The successes whose receipt may be on its way."""
    for id, entry in series.writes.items():
        effect = effects[id]
        is_new = effect.confirmed_at > here.receipts_since
        if is_new and lacks_receipt(entry, effect) and unsure(entry, effect, here.epoch):
            yield id


def missed(entry: SeriesEntry, client: str, since: float) -> SeriesEntry:
    """Unless the client has been offered the outcome `since`, as by another gateway."""
    if client in entry.unheard or entry.heard_at > since:
        return entry
    return entry._replace(unheard=[*entry.unheard, client])


def offered(entry: SeriesEntry, effect: Effect, client: str, now: Now, epoch: int) -> SeriesEntry:
    """Noted before a reply leaves, so that a repeat on purpose cannot join what it has heard."""
    is_own = client == entry.client
    if client not in missed_by(entry, effect) and not (is_own and unsure(entry, effect, epoch)):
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
