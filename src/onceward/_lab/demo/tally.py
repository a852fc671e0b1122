"""Sets what the workers reported against what the provider's records show."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from .provider import Entry

ACTIONS = ("reserve", "charge", "email")


@dataclass(frozen=True)
class Tally:
    booked: int
    gave_up: int
    held: int
    duplicates: int
    missing: int
    left_standing: int
    faults: dict[str, int]  # how often each kind struck a request
    killed_in_flight: int

    @property
    def clean(self) -> bool:
        return not (self.duplicates or self.missing or self.left_standing)


def tally(
    outcomes: Mapping[str, str], records: Sequence[Entry], faults: Mapping[str, int], killed: int
) -> Tally:
    ends = Counter(outcomes.values())
    done = Counter((entry.order, entry.action) for entry in records)
    standing = Counter((entry.order, entry.action) for entry in records if entry.standing)
    booked = [order for order, outcome in outcomes.items() if outcome == "booked"]
    return Tally(
        booked=ends["booked"],
        gave_up=ends["gave_up"],
        held=ends["held"],
        duplicates=done.total() - len(done),
        missing=sum(not standing[order, action] for order in booked for action in ACTIONS),
        left_standing=sum(n for (order, _), n in standing.items() if outcomes[order] == "gave_up"),
        faults=dict(sorted(faults.items())),
        killed_in_flight=killed,
    )
