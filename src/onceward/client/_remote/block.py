"""A remote app's block, whose code is its caller's own."""

import asyncio
from contextvars import Token
from types import TracebackType
from typing import Any, Self

from ..._app.scope import restore, scope
from ..._core.errors import Error, Held, Unavailable
from ..._core.records.types import Json
from .line import Line
from .orders import Order, within


class Block:
    """What `App.begin` returns. Leaving it commits, or aborts on an exception."""

    def __init__(self, line: Line, id: str, terms: dict[str, Json]) -> None:
        self.id = id
        self._line, self._terms = line, terms
        self._suspend = False
        self._tokens: list[Token[Any]] = []

    def suspend(self) -> None:
        """Has the end of the block leave the workflow open, for a later turn to enter by id."""
        self._suspend = True

    async def __aenter__(self) -> Self:
        entered: asyncio.Future[Order] = asyncio.Future()
        left: asyncio.Future[BaseException | None] = asyncio.Future()

        async def turn(order: Order) -> dict[str, Json]:
            entered.set_result(order)
            if error := await asyncio.shield(left):
                raise error
            return {"value": None, "suspend": self._suspend}

        asked = self._line.ask("begin", turn, workflow_id=self.id, **self._terms)
        self._left, self._asked, self._suspend = left, asyncio.create_task(asked), False
        try:
            await asyncio.wait([entered, self._asked], return_when=asyncio.FIRST_COMPLETED)
        except BaseException:
            self._asked.cancel()
            raise
        if not entered.done():
            await self._asked
        order = entered.result()
        self._tokens = [within.set(order), scope.set(order.inside())]
        return self

    async def __aexit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        for token in self._tokens:
            restore(token)
        if error and not isinstance(error, Exception):
            self._asked.cancel()
            return
        self._left.set_result(error)
        try:
            await self._asked
        except Exception as outcome:
            if error is None:
                raise
            unfinished = isinstance(outcome, Held | Unavailable) and not isinstance(error, Held)
            if isinstance(outcome, Error) and (unfinished or getattr(outcome, "residue", None)):
                error.add_note(str(outcome))
