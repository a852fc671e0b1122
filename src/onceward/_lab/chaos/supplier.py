"""How tools reach the provider, and what they declare of each kind of it.

A busy host must not break `settles_in` by accident. So the sends of tools that declare it carry the
time at which the tool began, and the provider drops one that would land more than 0.85 seconds
later, as a network with bounded delay would. For the same reason, an ordinary freeze never falls
between a lease check and the first line of its tool.
"""

import time
from collections.abc import AsyncIterator, Callable
from datetime import datetime
from typing import Any

import onceward as ow

from . import terms
from .client import Client
from .provider import Answer, Request

CONTRACTS: dict[str, dict[str, Any]] = {
    terms.DEDUPLICATING: {"dedupes_for": terms.LONG_WINDOW},
    terms.LOOKUP: {"settles_in": terms.SETTLES_IN},
    terms.VOIDABLE: {},
    terms.BLACK_BOX: {},
}
CONTRACTS |= {kind: CONTRACTS[like] | CONTRACTS[terms.LOOKUP] for kind, like in terms.LIKE.items()}
TIMES: dict[str, Any] = {"timeout": terms.TIMEOUT, "wait": terms.WAIT}


class Supplier:
    """`detour` may send a request in its own way. It is called straight after the lease check."""

    provider: Client
    detour: Callable[[Request], Answer | None]

    def add_hook(self, kind: str, name: str, tool: Any) -> None:
        # Only the hooks of an undo or a confirm are given a result.
        async def lookup(result: Any = None) -> Any:
            return _finding(await self.provider.alookup(name, ow.current().effect_id))

        async def void(result: Any = None) -> Any:
            return _finding(await self.provider.avoid(name, ow.current().effect_id))

        async def records(since: datetime) -> AsyncIterator[ow.Listed]:
            start = since.timestamp() - time.time() + time.monotonic()
            for id, answer in await self.provider.ask("listing", tool=name, since=start):
                yield ow.Listed(id, _finding(Answer(*answer)))

        async def complete(order: str) -> Any:
            began, id = time.monotonic(), ow.current().effect_id
            receipt, items = await self.provider.ask("missing", tool=name, id=id)
            rest = Request(name, id, order, adds=tuple(items), to=receipt)
            return await self.send(rest, CONTRACTS[kind], began) if items else receipt

        like = terms.LIKE.get(kind, kind)
        if like == terms.LOOKUP:
            tool.lookup(lookup)
        elif like == terms.VOIDABLE:
            tool.void(void)
        if kind in terms.CAN_LIST:
            tool.records(every=terms.LISTS_EVERY)(records)
        if kind in terms.CAN_COMPLETE and terms.step_of(name) == terms.BATCH:
            tool.complete(complete)

    async def send(self, request: Request, contract: dict[str, Any], began: float = 0.0) -> Any:
        # A busy host must not break `settles_in` by accident. Other contracts promise no bound.
        lands_by = (began or time.monotonic()) + terms.TIMEOUT + terms.LATE_BY
        answer = self.detour(request) or await self.provider.asend(
            request, lands_by=lands_by if "settles_in" in contract else None
        )
        if answer.status == "declined":
            raise ow.Refused("declined", stored="dedupes_for" in contract)
        if answer.status in ("busy", "barred"):
            raise ow.NotSent(answer.status)
        return _finding(answer)


def _finding(answer: Answer) -> Any:
    return {"absent": ow.ABSENT, "partial": ow.PARTIAL}.get(answer.status) or _receipt(answer)


def _receipt(answer: Answer) -> int:
    if answer.status != "done" or answer.receipt is None:
        raise RuntimeError(f"the provider answered: {answer.status}")
    return answer.receipt
