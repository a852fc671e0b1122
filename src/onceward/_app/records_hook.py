"""A tool's hook that lists its provider's records: declaring it, and running it once."""

import asyncio
import inspect
from collections.abc import AsyncIterable, Callable, Iterable
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from .._core.effect.contract import seconds
from .._core.effect.evidence import Reply
from .._core.effect.state import Effect
from .._core.errors import Invalid
from .._core.reconcile.matching import Row, joined
from .._core.records.identity import shorten
from .._files.table import MOST_ROWS
from . import tenants
from .declare.tool_types import Duration
from .execute.executors import Job
from .execute.runner import serving


@dataclass(frozen=True, slots=True)
class Listed:
    """One of the provider's records, as a `records` hook yields it."""

    id: str | int
    """The id that was sent, text that holds it, or else the effect's key."""
    result: Any
    """What the tool would have returned, or `PENDING` or `PARTIAL`."""


class RecordsHook:
    """`reply` reads a result as its tool does."""

    def __init__(
        self,
        tool: str,
        function: Callable[..., Any],
        reply: Callable[[Any], Reply],
        every: Duration = 600,
        looks_back: Duration = 3600,
    ) -> None:
        self.tool, self._function, self._reply = tool, function, reply
        self.every, self.looks_back = seconds("every", every), seconds("looks_back", looks_back)
        parameters = inspect.signature(function).parameters
        # Our connectors take `_effects`, to learn which accounts and repositories to list.
        self._takes = [name for name in ("tenant", "_effects") if name in parameters]
        self.by_tenant = "tenant" in parameters
        try:
            inspect.signature(function).bind(None, **dict.fromkeys(self._takes))
        except TypeError:
            raise Invalid(
                f"The records hook of {tool} must take `since`, and may take `tenant`."
            ) from None
        if not self.every:
            raise Invalid(f"The records hook of {tool} needs `every` to be more than zero.")

    async def rows(
        self, since: float, tenant: str | None, effects: list[Effect], timeout: float
    ) -> list[Row]:
        """Raises whatever kept it from listing them all. `effects` are the recent ones."""
        host, function = serving.host, inspect.unwrap(self._function)
        ended: asyncio.Future[tuple[Any, BaseException | None]] = asyncio.Future()
        is_async = inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)

        def work() -> Any:
            tenants.ambient.set(tenant)
            more = {"tenant": tenant, "_effects": effects}
            found = self._function(
                datetime.fromtimestamp(since, UTC), **{name: more[name] for name in self._takes}
            )
            return self._read_async(found) if is_async else self._read(found, [])

        job = Job(work, lambda *end: host.mailbox.post(ended.set_result, end), repeatable=True)
        host.places.start(job, is_async, None)
        try:
            rows, error = await asyncio.wait_for(asyncio.shield(ended), timeout)
        except TimeoutError:
            raise TimeoutError(f"it did not end within {timeout:g} seconds") from None
        finally:
            job.cancel()
        if error:
            raise error if isinstance(error, Exception) else RuntimeError(repr(error))
        return list(rows)

    async def _read_async(self, found: Any) -> list[Row]:
        found = await found if inspect.isawaitable(found) else found
        rows: list[Row] = []
        if not isinstance(found, AsyncIterable):
            return self._read(found, rows)
        async for item in found:
            self._read([item], rows)
        return rows

    def _read(self, found: Any, rows: list[Row]) -> list[Row]:
        if not isinstance(found, Iterable):
            raise Invalid(f"it returned {shorten(repr(found))}, and must yield onceward.Listed")
        for item in found:
            if not isinstance(item, Listed):
                raise Invalid(f"it yielded a {type(item).__name__}, and must yield onceward.Listed")
            if len(rows) == MOST_ROWS:
                raise Invalid(f"it yielded more than the limit of {MOST_ROWS:,} records")
            if (reply := self._reply(item.result)).seen != "refused":
                value, place = joined([str(item.id)]), f"record {len(rows) + 1}"
                shows = reply.seen == "confirmed", reply.seen == "partial"
                rows.append(Row(place, value, (reply.result,), reply.unstorable, *shows))
        return rows
