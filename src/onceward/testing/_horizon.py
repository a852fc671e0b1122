"""How much skipped time a trial allows for a hold to end by itself."""

from .._core.effect.contract import Contract
from .._core.effect.steps import BACKOFF
from .._runtime.ports import Order

# Attempts after these are taken for a provider that stays down, so that they cannot put off rest.
TELLING_ATTEMPTS = 3


class Horizon:
    """It counts from the last progress: a telling attempt, a crash or a person's decision."""

    def __init__(self, lease: float) -> None:
        self._lease = lease
        self._contracts: set[Contract] = set()
        self._retry_after = 0.0
        self._since: float | None = None

    def restart(self) -> None:
        self._since = None

    def see(self, contract: Contract, order: Order) -> None:
        """Lookups count too: a crash can come between an attempt's record and its call."""
        self._contracts.add(contract)
        if order.hook == "send" and order.attempt <= TELLING_ATTEMPTS:
            self.restart()

    def allow(self, retry_after: float) -> None:
        self._retry_after = max(self._retry_after, retry_after)

    def waited(self, now: float) -> float:
        if self._since is None:
            self._since = now
        return now - self._since

    def is_behind(self, waited: float) -> bool:
        spans = (c.timeout + _delay(c) + c.wait for c in self._contracts)
        return waited > 2 * self._lease + self._retry_after + max(spans, default=0)

    def stride(self, waited: float) -> float:
        """The least to skip. Days of lookups five minutes apart would take too long to play."""
        if waited < 2 * BACKOFF.longest:
            return 0
        unsettled = [_delay(contract) - waited for contract in self._contracts]
        return min((min(left, waited) for left in unsettled if left > 0), default=0)


def periods(contract: Contract) -> list[float]:
    return [rate.seconds for rate in (contract.limits.rate, contract.limits.tenant_rate) if rate]


def _delay(contract: Contract) -> float:
    """For how long a repeat may have to wait, for proof or for its turn."""
    return max([contract.settles_in or 0, *periods(contract)])
