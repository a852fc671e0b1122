"""How many calls of a tool may be under way, and how often they may start."""

import math
from typing import NamedTuple

PER_WORKER = 64  # calls of a tool at once, by default: each is a hold if its provider hangs
MOST = 100_000  # that a limit can count
LONGEST_COOLDOWN = 600.0  # after which a request finds out whether a Retry-After still holds
QUEUED = "queued:"  # starts the topic of an effect that waits for its turn, before its tenant's tag


class Rate(NamedTuple):
    calls: int
    seconds: float


class Limits(NamedTuple):
    """All but `per_worker` hold across workers."""

    per_worker: float = PER_WORKER
    concurrency: int | None = None
    rate: Rate | None = None
    tenant_concurrency: int | None = None
    tenant_rate: Rate | None = None

    @property
    def are_shared(self) -> bool:
        return any(self[1:])

    @property
    def transit(self) -> float | None:
        """For how long a request that is not answered is taken to be on its way, for a rate."""
        periods = [rate.seconds for rate in (self.rate, self.tenant_rate) if rate]
        return min(min(periods) / 4, 1.0) if periods else None

    def cooled(self, tenant: str) -> str:
        """Whom a Retry-After is about: its own tenant, unless all share one quota."""
        return "" if self.concurrency or self.rate else tenant


NONE = Limits(math.inf)


class PermitRequest(NamedTuple):
    """What a worker tells the ledger of one tool's permits, and asks of it."""

    app: str
    tool: str
    limits: Limits
    timeout: float
    epoch: int
    below: int  # it gives up its permits with lower numbers that are not `kept`
    kept: list[int]
    news: list[tuple[int, int, bool, float | None]]  # epoch, number, running, and when it was sent
    wanted: list[tuple[int, str]]  # a new number, and the tenant's tag
