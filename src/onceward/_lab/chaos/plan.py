"""What a provider process is to do wrong, and what it notes of each request."""

import random
from dataclasses import dataclass, field

from .provider import Fault, Terms

OUTAGE = "outage"
KEY_EXPIRY = "key expiry"
UNTIL_EXPIRY = "500 until the key expires"
OVERDUE = "commit later than settles_in"
DOUBLED = "request delivered twice"

# Of one operation. After a longer run of bad luck, the pause before the next outlasts the cycle.
UNLUCKY_SENDS = 5


@dataclass(frozen=True)
class Plan:
    """`expiring`, `overdue`, `doubled` and `delayed` name operations: see `provider.operation`."""

    seed: int
    terms: dict[str, Terms]
    rates: dict[Fault, float] = field(default_factory=dict)  # each a share of all sends
    late_by: float = 0.2  # the most that a late commit is late by
    silent: float = 0.0  # the share of losses that leave the connection open, not closed
    batches: tuple[str, ...] = ()  # the tools that can be half applied
    # The first reply is lost, and sends then fail until the provider has forgotten the key.
    expiring: tuple[str, ...] = ()
    # The first send gets a 500, and commits so much later, whatever its `lands_by`.
    overdue: dict[str, float] = field(default_factory=dict)
    # The first send that gets through arrives once more, so much later.
    doubled: dict[str, float] = field(default_factory=dict)
    # For some tools, the share of sends that are half applied beside any other fault.
    fragile: dict[str, float] = field(default_factory=dict)
    # The first send is so long on its way.
    delayed: dict[str, float] = field(default_factory=dict)
    # For some tools, how long the provider works on each send.
    takes: dict[str, float] = field(default_factory=dict)

    def halves(self, tool: str, order: str, nth: int) -> bool:
        dice = random.Random(f"halves:{self.seed}:{tool}:{order}:{nth}")
        return nth <= UNLUCKY_SENDS and dice.random() < self.fragile.get(tool, 0.0)

    def draw(self, tool: str, order: str, nth: int) -> tuple[Fault | None, float, bool]:
        """The fault of an operation's nth send, how late it commits, and whether it is silent."""
        dice = random.Random(f"{self.seed}:{tool}:{order}:{nth}")
        throw, late, silent = dice.random(), dice.random(), dice.random() < self.silent
        for fault in Fault if nth <= UNLUCKY_SENDS else ():
            throw -= self.rates.get(fault, 0.0)
            if throw < 0:
                if fault is Fault.HALF_APPLIED and tool not in self.batches:
                    break
                return fault, late * self.late_by if fault is Fault.LATE_COMMIT else 0.0, silent
        return None, 0.0, False


@dataclass
class Call:
    """One request, as the provider saw it. Times are `time.monotonic()`, which a host shares."""

    verb: str  # send, lookup or void
    tool: str
    id: str
    order: str
    pid: int
    arrived: float
    nth: int = 0  # among the sends of this tool and order, from 1
    fault: str | None = None
    dropped: bool = False  # it would have landed after its `lands_by`
    status: str | None = None  # of the reply, if one was written
    ended: float | None = None  # when it was answered, or either side closed the connection
    cents: int = 0
    doubled: bool = False  # it was delivered twice
    began: float = 0.0  # as its request says
    delayed: bool = False  # the network held it up


@dataclass
class Records:
    events: list[dict[str, object]]  # the world's side of a history
    calls: list[Call]
    faults: dict[str, int]  # how many requests each fault hit
    quiet_at: float  # when the last late commit lands
    accounts: dict[str, list[int]] = field(default_factory=dict)  # the receipts that each lists
    met: list[str] = field(default_factory=list)  # the meetings at which both were at once
    signed: dict[str, float] = field(default_factory=dict)  # when each item's approver decided
    listings: int = 0  # how many were answered
