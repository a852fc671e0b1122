"""Keeps each tool within its limits, and quiet for as long as its provider has asked."""

import contextlib
import functools
import itertools

from ..._core.effect.contract import Contract
from ..._core.effect.evidence import Reply
from ..._core.effect.limits import LONGEST_COOLDOWN
from ..._core.errors import Error
from ..._core.records.identity import tag
from ..._tasks import Tasks
from ..store import Store
from .gate import Gate, Permit

IN_MEMORY = 1.0  # for which a new effect waits for its turn, before it is queued in the ledger


class Limiter:
    """Each contract here is the code's own: limits are not stored with an effect."""

    def __init__(self, app: str, store: Store, tasks: Tasks) -> None:
        self._app, self._store, self._tasks = app, store, tasks
        self._gates: dict[object, Gate] = {}
        self._cooldowns: dict[tuple[str, str], float] = {}  # by tool and tenant's tag: until when
        self._numbers = itertools.count(1)
        self._telling = 0

    @property
    def waiting(self) -> int:
        return sum(gate.waiting for gate in self._gates.values())

    @property
    def has_news(self) -> bool:
        """Whether other workers have yet to be told of something."""
        return bool(self._telling) or any(gate.has_news for gate in self._gates.values())

    def _gate(self, contract: Contract) -> Gate:
        tool, limits = name = contract.tool, contract.limits
        if (gate := self._gates.get(name)) is None:
            cooling = functools.partial(self._cooling, tool)
            parts = self._store, self._tasks, cooling, self._numbers
            gate = self._gates[name] = Gate(self._app, tool, limits, contract.timeout, *parts)
        return gate

    def at_once(
        self, contract: Contract, tenant: str | None, is_nested: bool = False
    ) -> Permit | None:
        if self._cooldowns and self.cooling(contract.tool, tenant):
            return None
        return self._gate(contract).at_once(tag(tenant), is_nested)

    async def acquire(
        self, contract: Contract, tenant: str | None, patience: float, urgent: bool = False
    ) -> Permit | None:
        if self.cooling(contract.tool, tenant) > patience:
            return None
        at_once = self.at_once(contract, tenant)
        return at_once or await self._gate(contract).acquire(tag(tenant), patience, urgent)

    def cooling(self, tool: str, tenant: str | None) -> float:
        """For how much longer nothing may be sent."""
        return self._cooling(tool, tag(tenant)) if self._cooldowns else 0.0

    def _cooling(self, tool: str, tagged: str) -> float:
        if not self._cooldowns:
            return 0.0
        until = max(self._cooldowns.get((tool, whose), 0.0) for whose in ("", tagged))
        return max(until - self._store.lease.now().earliest, 0.0)

    def cool(self, contract: Contract, tenant: str | None, reply: Reply) -> None:
        """Takes a reply's Retry-After, if it has one, for the tool's calls in every worker."""
        if not reply.retry_after or reply.is_own_pause:
            return
        whose = contract.limits.cooled(tag(tenant))
        until = self._store.lease.now().latest + min(reply.retry_after, LONGEST_COOLDOWN)
        self.learn([(contract.tool, whose, until)])
        self._telling += 1
        self._tasks.spawn(self._tell(contract.tool, whose, until))

    async def _tell(self, tool: str, whose: str, until: float) -> None:
        try:
            with contextlib.suppress(Error):
                await self._store.ledger.cool(self._app, tool, whose, until)
        finally:
            self._telling -= 1

    def learn(self, cooldowns: list[tuple[str, str, float]]) -> None:
        now = self._store.lease.now().earliest
        known = {whose: until for whose, until in self._cooldowns.items() if until > now}
        for tool, tenant, until in cooldowns:
            known[tool, tenant] = max(until, known.get((tool, tenant), 0.0))
        self._cooldowns = known
