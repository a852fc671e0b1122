"""Holds a server to what the user has declared of it: the names of its tools, and its timeouts."""

import asyncio
import logging
from collections.abc import Callable
from typing import Any

from ..._contracts.choice import choose, misnamed
from ..._contracts.format import KEY
from ..._core.errors import Invalid, NotSent
from ..._core.near_misses import did_you_mean
from ..._core.records.identity import shorten
from ..._core.records.types import Json
from ..._tasks import settle
from ..client.transports import Lost
from ..client.upstream import Upstream
from ..config.loading import ServerConfig
from .clients import Audience

log = logging.getLogger("onceward")

MOST_NAMED = 5  # in one message


class Start:
    """Lasts until a client first asks for a tool or a prompt. After that, work is not cut off."""

    def __init__(self) -> None:
        self.refused: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self.over = False

    def refuse(self, why: str) -> None:
        if not self.over:
            settle(self.refused, why)


class Declared(Upstream):
    """A contract or a filter that matches no tool would let the tool that it means pass unguarded.

    So no list is taken until every name has matched, which keeps all calls from being sent.
    `refuse` hears why the gateway should not start.
    """

    def __init__(
        self, entry: ServerConfig, audience: Audience, refuse: Callable[[str], None]
    ) -> None:
        super().__init__(entry, audience)
        self._refuse = refuse
        self._vetted: set[str] | None = None  # the tools when all names last matched

    async def ready(self) -> None:
        try:
            await super().ready()
        except NotSent as error:
            if self.entry.required and self._vetted is None:
                self._refuse(f"{error} Its settings say that it is required.")
            raise

    async def pages(self, method: str, kind: str, key: str) -> tuple[list[Json], float]:
        items, life = await super().pages(method, kind, key)
        return (self._vet(items) if kind == "tools" else items), life

    def _vet(self, tools: list[Json]) -> list[Json]:
        names = {tool["name"] for tool in tools}
        if not (missing := [name for name in self.entry.named if name not in names]):
            if self._vetted is None:
                self._vet_arguments({tool["name"]: tool for tool in tools})
            self._vetted = names
            return tools
        others = names - self.entry.named.keys()
        why = " ".join(
            f"Its {self.entry.named[name]} names {shorten(name)!r}, which is none of its tools."
            + did_you_mean(name, others)
            for name in missing[:MOST_NAMED]
        )
        if self._vetted is None:
            self._refuse(f"The server {self.entry.name} does not fit its settings. {why}")
            raise Invalid(why)
        # The tool may have been renamed. Those that stood beside it cannot be it.
        if new := names - self._vetted:
            withheld = shorten(", ".join(sorted(new)))
            log.warning(
                "The server %s has changed. %s Withheld: %s", self.entry.name, why, withheld
            )
        return [tool for tool in tools if tool["name"] not in new]

    def _vet_arguments(self, listed: dict[str, Json]) -> None:
        """The gate holds such a tool's calls too. One whose pin has changed is left to that."""
        for name, contract in self.entry.contracts.items():
            why = name in listed and misnamed(name, contract, listed)
            if why and why == choose(name, listed, self.entry.contracts).misfit:
                self._refuse(f"The tool {name} of the server {self.entry.name} is unsafe: {why}.")

    async def call(
        self, tool: str, arguments: dict[str, Json], meta: dict[str, Json], *more: Any, **also: Any
    ) -> Json:
        """A write is never cancelled. Its timeout is the runtime's."""
        limit = None if KEY in meta else self.entry.read_timeout
        try:
            async with asyncio.timeout(limit) as timer:
                return await super().call(tool, arguments, meta, *more, **also)
        except TimeoutError:
            if not timer.expired():
                raise
            raise Lost(f"its timeout of {limit:g} seconds has passed") from None
