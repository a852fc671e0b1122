"""Judges effect histories for A1 to A8, as docs/histories.md defines them.

It imports nothing else of the project, so it shares no mistake with the runtime.
"""

from collections.abc import Iterable

from . import isolation, outcomes
from .history import History
from .model import PROFILES, Event, Malformed
from .report import ANOMALIES, Finding, Report, Tally

__all__ = ["ANOMALIES", "PROFILES", "Event", "Finding", "Malformed", "Report", "check"]

_JUDGES = (
    outcomes.duplicates,
    outcomes.missing,
    outcomes.blind_undos,
    outcomes.leftovers,
    isolation.premature,
    isolation.broken_dependencies,
    isolation.unordered,
    isolation.outlived,
)


def check(events: Iterable[Event], *profiles: str) -> Report:
    """`profiles` bind every workflow. The types of fields are trusted: `reader` checks a file's."""
    history = History(list(events), profiles)
    tally = Tally(history)
    for judge in _JUDGES:
        judge(history, tally)
    return tally.report()
