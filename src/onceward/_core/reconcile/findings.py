"""What a provider's rows, or their absence, show of each effect."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from ..effect.evidence import leaves_undo_in_doubt
from ..effect.state import Effect
from ..records import on_effect
from ..records.identity import canonical, plain, shorten
from ..records.types import Record
from ..safety import secrets
from .matching import AS_GIVEN, Match, Matcher, Row, may_stand, name_of

SETTLING = ("happened", "result", "not_happened")
DISPUTES = ("duplicate", "lost", "unexpected")
KINDS = (*SETTLING, *DISPUTES, "unclear", "unproved", "agrees")

# With more losses than these, it is the records that are incomplete.
FEW_LOSSES, SHARE_LOST = 2, 0.05


class Period(NamedTuple):
    """Every request that was sent within it, and took effect, has a row."""

    start: float
    end: float


class Finding(NamedTuple):
    kind: str
    effect: Effect
    rows: Sequence[Row] = ()
    why: str = ""

    @property
    def is_news(self) -> bool:
        """Whether anything is to be recorded. A dispute that is open stays as it is."""
        opens_dispute = self.kind in DISPUTES and not self.effect.dispute
        return self.kind in SETTLING or opens_dispute or self.shows_part

    @property
    def shows_part(self) -> bool:
        """Whether it is the first sign that only a part of an unknown effect happened."""
        effect, rows = self.effect, [row for row in self.rows if row.partial]
        is_current = any((row.sent or (effect.id, 0))[1] == effect.round for row in rows)
        is_first = effect.state == "unknown" and not effect.partial
        return self.kind == "unclear" and is_current and is_first


class Report(NamedTuple):
    findings: list[Finding]
    unexplained: list[Row]
    incomplete: str  # why the rows cannot be complete for their period, which was then not used

    def of(self, *kinds: str) -> list[Finding]:
        return [finding for finding in self.findings if finding.kind in kinds]


class Comparison:
    """Is shown all effects of a tool that may matter, and then gives the report."""

    def __init__(
        self, rows: Sequence[Row], period: Period | None, arguments: Sequence[str] = ()
    ) -> None:
        self._rows, self._period, self._arguments = rows, period, arguments
        self._matcher = Matcher(rows, arguments)
        self.ids = self._matcher.ids  # of the effects that rows name by theirs
        self._exempt: set[str] = set()

    def add(self, effect: Effect, exempt: bool = False) -> str:
        """Gives the effect's name. One that is `exempt` may lack a row even within the period."""
        if exempt:
            self._exempt.add(effect.id)
        name = name_of(effect, self._arguments)
        needed = is_in_doubt(effect) or (may_stand(effect) and _covers(self._period, effect))
        self._matcher.add(effect, name, needed or effect.state == "disputed")
        return name

    def report(self) -> Report:
        matches, strays = self._matcher.matches()
        findings = self._findings(matches, self._period)
        if incomplete := self._incomplete(findings, strays):
            findings = self._findings(matches, None)
        return Report(findings, strays, incomplete)

    def _findings(self, matches: list[Match], period: Period | None) -> list[Finding]:
        found = (
            _duplicate(m) or _single(m, period if self._would_show(m.effect) else None)
            for m in matches
        )
        return sorted(filter(None, found), key=lambda f: (KINDS.index(f.kind), f.effect.created))

    def _would_show(self, effect: Effect) -> bool:
        """Whether its row could be known for its own.

        Keys say nothing of an effect that has none, nor ids of one that a lost record may have sent
        under another.
        """
        is_blind = effect.quarantined and effect.suspicion and effect.suspicion.blind
        by_id = self.ids and not is_blind
        is_named = by_id or not self._rows or name_of(effect, self._arguments)
        return bool(is_named) and effect.id not in self._exempt

    def _incomplete(self, findings: list[Finding], strays: list[Row]) -> str:
        counts = Counter(finding.kind for finding in findings)
        due = (finding.effect for finding in findings if finding.effect.id not in self._exempt)
        lost, covered = counts["lost"], sum(_covers(self._period, effect) for effect in due)
        covered -= counts["not_happened"]
        if lost > FEW_LOSSES + SHARE_LOST * covered:
            return f"{lost:,} effects that are known to have happened in that time have no row"
        if (lost or counts["not_happened"]) and strays and len(strays) == len(self._rows):
            is_near = any(AS_GIVEN in finding.why for finding in findings)
            return "not one row belongs to an effect" + f". {AS_GIVEN}" * is_near
        return ""


def is_in_doubt(effect: Effect) -> bool:
    state = effect.state
    return state in ("unknown", "uncertain") or (state == "quarantined" and not effect.outcome)


def _duplicate(match: Match) -> Finding | None:
    effect, rows, _ = match
    copies = [row for row in rows if row.done]
    # Half of a second batch is a duplicate too. Each completion may leave such a row, but so does
    # a request that was ruled out and then landed, and rows do not tell the two apart.
    explained = 0 if any(a.ruled_out for a in effect.attempts) else len(effect.completions)
    if copies and sum(row.partial for row in rows) > explained:
        copies = [row for row in rows if row.done or row.partial]
    if len(copies) > max(effect.listed or 0, 1) or (effect.dispute and len(copies) > 1):
        places = ", ".join(_told(row, effect) for row in copies)
        return Finding("duplicate", effect, copies, f"it has {len(copies)} rows: {shorten(places)}")
    return None


def _told(row: Row, effect: Effect) -> str:
    """With what a person can find it by at the provider."""
    result = secrets.of(effect).value(plain(next(iter(row.result), None)))
    mark = result.get("id") if isinstance(result, dict) else result
    return f"{row.place} with {shorten(canonical(mark), 60)}" if mark else row.place


def _single(match: Match, period: Period | None) -> Finding | None:
    """None if the effect has no row, and none was to be expected."""
    effect, rows, unclear = match
    done = [row for row in rows if row.done]
    if effect.dispute:
        if effect.listed == 0 and not rows:
            return Finding("lost", effect, (), "it has no row")
        return Finding("unclear", effect, rows, "it is in dispute, which a person must end")
    if rows and not done:
        unclear = f"{rows[0].place} does not say that it was carried out"
    if unclear:
        matters = is_in_doubt(effect) or (effect.state == "confirmed" and _covers(period, effect))
        return Finding("unclear", effect, rows, unclear) if matters else None
    return _with_row(effect, done) if done else _without_row(effect, period)


def _with_row(effect: Effect, rows: list[Row]) -> Finding:
    row, state = rows[-1], effect.state
    if effect.outcome == "confirmed":
        lacks_result = effect.vouched == "missing" or (effect.vouched and effect.unstorable)
        supplies = lacks_result and state == "confirmed" and row.result and len(rows) == 1
        return Finding("result" if supplies else "agrees", effect, rows)
    if len(rows) <= (effect.listed or 0):
        return Finding("agrees" if effect.resolved else "unclear", effect, rows, _OVERRULED)
    if state == "sending" or effect.partial:
        why = "only a part of it is known to have happened" if effect.partial else "it is in flight"
        return Finding("unclear", effect, rows, why)
    if (sent := row.sent) and sent[0] == effect.id and sent[1] != effect.round:
        return Finding("unexpected", effect, rows, f"{row.place} has an id that it had given up")
    if effect.quarantined and effect.contract.undo and not leaves_undo_in_doubt(effect):
        return Finding("unclear", effect, rows, "it happened, but a lost record may have undone it")
    if is_in_doubt(effect):
        return Finding("happened", effect, rows)
    fate = "been refused" if state == "refused" else "not happened"
    return Finding("unexpected", effect, rows, f"{row.place} has it, although it had {fate}")


_OVERRULED = "a person has already said that its row does not count"


def _without_row(effect: Effect, period: Period | None) -> Finding | None:
    covered = _covers(period, effect)
    if is_in_doubt(effect):
        if effect.partial or any(attempt.seen == "pending" for attempt in effect.doubts):
            return Finding("unclear", effect, (), "it has no row, but the provider has taken it on")
        return Finding("not_happened" if covered else "unproved", effect)
    # The provider may have deleted what was undone, and a person may have done it in another way.
    stands = effect.state == "confirmed" and not (effect.undo or effect.pruned)
    is_ours = any(attempt.may_have_acted for attempt in effect.attempts)
    if stands and is_ours and covered and effect.listed != 0:
        return Finding("lost", effect, (), "it has no row")
    return None


def _covers(period: Period | None, effect: Effect) -> bool:
    """Whether every request that may have taken effect was sent, and had settled, within it."""
    if period is None:
        return False
    attempts = [a for a in effect.attempts if a.may_have_acted and a.round == effect.round]
    times = [t for a in attempts for t in (a.started, math.inf if a.ended is None else a.ended)]
    if effect.outcome == "confirmed":
        times.append(effect.confirmed_at)
    elif effect.suspicion and effect.quarantined:
        times += effect.suspicion.since, effect.suspicion.until + effect.contract.timeout
    settled = max(times, default=math.inf) + (effect.contract.settles_in or 0)
    return settled <= period.end and period.start <= min(times)


def disputed(found: Finding, source: str, by: str | None) -> Record:
    """Opens the hold for what no client could have prevented."""
    what = {
        "duplicate": f"it happened more than once, going by {source}",
        "lost": f"it was recorded as having happened, but {source} shows otherwise",
        "unexpected": f"it happened, going by {source}",
    }[found.kind]
    kept = ". If it is sent again, whatever has already used its result keeps the old one"
    said = f"{what} ({found.why})" + kept * (found.effect.outcome == "confirmed")
    dispute = secrets.of(found.effect).text(said)
    body: on_effect.Listed = {"rows": len(found.rows), "source": source, "dispute": dispute}
    return on_effect.LISTED(found.effect.id, body | {"by": by} if by else body)
