"""A tool whose code is the runtime's own, and runs on its loop."""

from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from ..._core.effect.contract import Contract
from ..._core.effect.evidence import Reply
from ..._core.errors import NotSent, Refused
from ..._core.records.types import Json
from ..ports import Cancel, Order

Act = Callable[[Order], Awaitable[Json]]
Spawn = Callable[[Coroutine[Any, Any, None]], object]


class OwnTool:
    def __init__(self, contract: Contract, spawn: Spawn, act: Act, undo: Act | None = None) -> None:
        self.contract, self._spawn, self._act = contract, spawn, act
        self.undo_code = OwnTool(contract.undo, spawn, undo) if contract.undo and undo else None

    def can(self, hook: str, live: Any) -> bool:
        return hook == "send"

    def start(self, order: Order, done: Callable[[Reply, Any], None]) -> Cancel:
        async def act() -> None:
            if not order.may_start():
                return done(Reply("not_sent", "its worker's lease had lapsed"), None)
            try:
                result = await self._act(order)
            except Refused as refusal:
                done(Reply("refused", str(refusal), stored=refusal.stored), refusal)
            except Exception as error:
                seen = "not_sent" if isinstance(error, NotSent) else "unknown"
                done(Reply(seen, str(error)), error)
            else:
                done(Reply("confirmed", "", result), result)

        self._spawn(act())
        return lambda: None  # its write may be under way, so it is left to end
