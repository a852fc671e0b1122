"""What the provider will do to each order. Both sides meet the same plan."""

import random
from dataclasses import dataclass, field

ORDERS = 40
IN_FLIGHT = 3  # orders whose charge has gone through, unanswered, when the worker is killed

LOST_REQUEST = "lost requests"
LOST_REPLY = "lost replies"
LATE_COMMIT = "late commits"
BUSY = "rate limits"

_CHANCE = 0.15
_MISHAPS = (LOST_REQUEST, LOST_REPLY, LATE_COMMIT)


@dataclass(frozen=True)
class Fate:
    """`faults` strike an action's first requests, one each."""

    faults: dict[str, list[str]] = field(default_factory=dict)
    declined: bool = False
    stalls: bool = False


# Every run has these. Mail is a black box, so each mail that is left unanswered is a hold.
_CERTAIN = (
    Fate({"reserve": [LATE_COMMIT]}),
    Fate({"charge": [LATE_COMMIT]}),
    Fate({"reserve": [LOST_REQUEST], "charge": [LOST_REPLY]}),
    Fate({"charge": [LOST_REPLY, LOST_REQUEST, LOST_REQUEST]}),
    Fate({"reserve": [LOST_REPLY]}, declined=True),
    Fate({"release": [LOST_REPLY]}, declined=True),
    Fate({"email": [BUSY] * 3}),
    Fate({"email": [LOST_REPLY]}),
)


def plan(seed: int, batch: str) -> dict[str, Fate]:
    """Each order's fate, by its id."""
    chance = random.Random(seed)

    def mishaps() -> list[str]:
        return [chance.choice(_MISHAPS)] if chance.random() < _CHANCE else []

    fates = [*_CERTAIN, *[Fate(stalls=True)] * IN_FLIGHT]
    fates += [Fate({"reserve": mishaps(), "charge": mishaps()}) for _ in range(len(fates), ORDERS)]
    chance.shuffle(fates)
    return {f"{batch}-{number:02}": fate for number, fate in enumerate(fates, 1)}
