"""Makes one server of several: merges what they list, and finds whose a name or a URI is.

A URI goes to the server that lists it, else to the one whose template has the longest matching
start. If two have the same claim, the request is refused. If none has any, each server with
resources is asked in turn.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import Sequence

from mcp.shared.exceptions import MCPError
from mcp.shared.subscriptions import ResourcesListChanged, ServerEvent
from mcp_types import INTERNAL_ERROR, INVALID_PARAMS

from ..._core.errors import NotSent
from ..._core.records.identity import shorten
from ..._core.records.types import Json
from ..client.upstream import FAILURES, LIST_TIMEOUT, Upstream
from .clients import extensions
from .declared import Start
from .gate import Gate

log = logging.getLogger("onceward")

SEPARATOR = "__"
# How long one of several servers is waited for. Clients give a greeting 10 seconds.
PATIENCE, GREETING_PATIENCE = 20.0, 5.0

# For each method: the capability that it needs, the list in its result, and an item's key.
LISTS = {
    "prompts/list": ("prompts", "prompts", "name"),
    "resources/list": ("resources", "resources", "uri"),
    "resources/templates/list": ("resources", "resourceTemplates", "uriTemplate"),
}
_CAPABILITIES: dict[str, Json] = {
    "prompts": {"listChanged": True},
    "resources": {"listChanged": True},
    "completions": {},
    "logging": {},
}


class Catalog:
    def __init__(
        self, upstreams: Sequence[Upstream], gate: Gate, start: Start | None = None
    ) -> None:
        self.upstreams = upstreams
        self._by_prefix = {upstream.entry.prefix: upstream for upstream in upstreams}
        self.only = self._by_prefix.get("")
        self.own = {tool["name"] for tool in gate.own_tools()}
        self._gate, self._start = gate, start or Start()
        self._began = time.monotonic()
        self._owners: dict[str, dict[str, list[Upstream]]] = {}

    async def gather(self, patience: float = PATIENCE) -> None:
        """Readies the servers. One that is late or down is announced to clients once it is up."""

        async def ready(upstream: Upstream) -> None:
            # One that hangs must not slow every list for good.
            left = self._began + PATIENCE - time.monotonic() if upstream.missed else patience
            needed = self.only or (upstream.entry.required and not self._start.over)
            try:
                async with asyncio.timeout(None if needed else min(left, patience)):
                    await upstream.ready()
                upstream.missed = False
            except (NotSent, TimeoutError):
                upstream.missed = True

        await asyncio.gather(*map(ready, self.upstreams))
        if self._start.refused.done():
            raise MCPError(INTERNAL_ERROR, self._start.refused.result())

    async def greeting(self) -> dict[str, Json]:
        await self.gather(GREETING_PATIENCE)
        capabilities: dict[str, Json] = {"tools": {"listChanged": True}}
        notes = []
        for upstream in self.upstreams:
            link, prefix = upstream.link, upstream.entry.prefix
            for name, offer in _CAPABILITIES.items():
                if link is None or link.offers(name):
                    capabilities.setdefault(name, dict(offer))
            if link is None or link.offers("resources", "subscribe"):
                capabilities["resources"]["subscribe"] = True
            if link:
                capabilities |= extensions(link.greeting["capabilities"])
                if (note := link.greeting.get("instructions")) and isinstance(note, str):
                    notes.append(f"For {prefix}{SEPARATOR}*:\n{note}" if prefix else note)
        instructions = {"instructions": "\n\n".join(notes)} if notes else {}
        return {"capabilities": capabilities, **instructions}

    async def tools(self) -> list[Json]:
        await self.gather()
        if self.only and not self.only.listed:
            await self.only.ready()  # an empty list would hide why
        tools = (
            _renamed(tool, upstream)
            for upstream in self.upstreams
            for tool in self._gate.listed(upstream.entry.name)
        )
        return [*(tool for tool in tools if tool["name"] not in self.own), *self._gate.own_tools()]

    def named(self, name: str, what: str) -> tuple[Upstream, str]:
        """The server of a tool or a prompt, and its own name for it."""
        self._start.over = True
        if self.only:
            return self.only, name
        prefix, _, rest = name.partition(SEPARATOR)
        if not rest or prefix not in self._by_prefix:
            raise MCPError(INVALID_PARAMS, f"Unknown {what}: {shorten(name)}")
        return self._by_prefix[prefix], rest

    def input_schema(self, name: str) -> Json:
        with contextlib.suppress(MCPError):
            upstream, tool = self.named(name, "tool")
            return upstream.listed.get(tool, {}).get("inputSchema")

    def offering(self, capability: str) -> list[Upstream]:
        up = (u for u in self.upstreams if not u.missed)
        return [u for u in up if u.link and u.link.offers(capability)]

    async def merged(self, method: str) -> dict[str, Json]:
        capability, kind, key = LISTS[method]

        async def of(upstream: Upstream) -> list[Json]:
            try:
                async with asyncio.timeout(LIST_TIMEOUT):
                    items, _ = await upstream.pages(method, kind, key)
            except FAILURES as error:
                log.info("%s has no %s: %s", upstream.entry.name, kind, error)
                return []
            return [_renamed(item, upstream) for item in items] if kind == "prompts" else items

        await self.gather()
        offering, found, owners = self.offering(capability), [], dict[str, list[Upstream]]()
        for upstream, items in zip(offering, await asyncio.gather(*map(of, offering)), strict=True):
            for item in items:
                if item[key] not in owners:
                    found.append(item)
                owners.setdefault(item[key], []).append(upstream)
        self._owners[method] = owners
        return {kind: found}

    def changed(self, event: ServerEvent) -> None:
        if isinstance(event, ResourcesListChanged):
            self._owners.clear()

    async def holders(self, uri: str) -> list[Upstream]:
        """The server that lists a resource or has the closest template, else all with resources."""
        if self.only:
            return [self.only]
        for method in ("resources/list", "resources/templates/list"):
            if method not in self._owners:
                await self.merged(method)
            if owners := self._owners.get(method, {}).get(uri):
                return _sole(owners, uri)
        starts: dict[str, list[Upstream]] = {}
        for template, owners in self._owners.get(method, {}).items():
            starts.setdefault(template.partition("{")[0], []).extend(owners)
        if fitting := [start for start in starts if start and uri.startswith(start)]:
            return _sole(starts[max(fitting, key=len)], uri)
        return self.offering("resources")


def _sole(owners: list[Upstream], uri: str) -> list[Upstream]:
    """One server's contents must not pass for another's."""
    if len(distinct := list(dict.fromkeys(owners))) > 1:
        names = " and ".join(owner.entry.name for owner in distinct)
        raise MCPError(
            INVALID_PARAMS,
            f"{shorten(uri)} is a resource of {names}, so it is unclear which is meant. "
            "Give each of them a gateway of its own.",
        )
    return distinct


def _renamed(item: Json, upstream: Upstream) -> Json:
    prefix = upstream.entry.prefix
    return {**item, "name": f"{prefix}{SEPARATOR}{item['name']}"} if prefix else item
