"""A server that is started when it is needed, and again when it has died.

After a restart its tools are listed again, and its subscriptions are renewed. A list expires after
the server's `ttlMs`, kept between 1 and 60 seconds. A server that speaks both the old and the new
revisions is addressed as old for an old client on stdio, and otherwise as new.
"""

import asyncio
import contextlib
import logging
import time
from collections import Counter
from collections.abc import Mapping

from mcp.shared import subscriptions as events
from mcp.shared.exceptions import MCPError
from mcp_types import METHOD_NOT_FOUND

from ..._contracts.format import KEY
from ..._core.backoff import Backoff
from ..._core.errors import NotSent, OwnPause, Refused
from ..._core.records.types import Json
from ..._tasks import Tasks, settle, within
from ..config.loading import Program, ServerConfig
from ..gateway import rounds
from ..gateway.clients import LEVELS, Asker, Audience
from ..gateway.ongoing import ongoing
from . import rejections
from .link import Link
from .transports import Lost, TurnedAway, reason, route

log = logging.getLogger("onceward")

START_TIMEOUT = 60.0
LIST_TIMEOUT = 30.0
SHORT_WAIT = 2.0  # for a server to take note of a subscription or a level
BACKOFF = Backoff(0.25, 30.0)
SHORTEST_LIFE, LONGEST_LIFE = 1.0, 60.0  # of a list of tools

FAILURES = (MCPError, NotSent, Lost, TimeoutError)
_LISTS: dict[str, events.ServerEvent] = {
    "tools": events.ToolsListChanged(),
    "prompts": events.PromptsListChanged(),
    "resources": events.ResourcesListChanged(),
}


class Upstream:
    def __init__(self, entry: ServerConfig, audience: Audience) -> None:
        self.entry = entry
        self.listed: Mapping[str, Json] = {}
        self.link: Link | None = None  # the last that was greeted
        self.missed = False  # clients have not been told of its lists as they are now
        self._audience = audience
        self._links: set[Link] = set()
        self._tasks = Tasks()
        self._preparing: asyncio.Task[None] | None = None
        self._expires = 0.0
        self._notices = 0
        self._failures = 0
        self._failure, self._next_start = "", 0.0
        self._level: str | None = None
        self._watched: Counter[str] = Counter()
        self._streams: dict[str | None, asyncio.Task[None]] = {}
        self._stopped = False

    async def ready(self) -> None:
        if self._stopped:
            raise NotSent("The gateway is stopping.")
        if not self._preparing or self._preparing.done():
            if self.link and self.link.usable and time.monotonic() < self._expires:
                return
            if (wait := self._next_start - time.monotonic()) > 0:
                raise OwnPause(self._failure, retry_after=wait)
            self._preparing = self._tasks.spawn(self._prepare())
        await asyncio.shield(self._preparing)

    async def connected(self) -> Link:
        if not (self.link and self.link.usable):
            await self.ready()
        if self.link is None:
            raise NotSent(self._failure)
        return self.link

    async def call(
        self,
        tool: str,
        arguments: dict[str, Json],
        meta: dict[str, Json],
        asker: Asker | None = None,
        answers: Json = None,
    ) -> Json:
        known = self.listed.get(tool)
        params = {"name": tool, "arguments": arguments, "_meta": meta}
        write, sent = ongoing.get(), 0

        async def send(given: Mapping[str, Json]) -> Json:
            nonlocal sent
            link = await self.connected()
            if known and known != self.listed.get(tool):
                raise NotSent(
                    f"The server {self.entry.name} has restarted, and {tool} has changed."
                )
            schema = self.listed.get(tool, {}).get("inputSchema")
            sent += 1
            watcher = write.note_progress if write else None
            return await link.request(
                "tools/call", {**params, **given}, asker, schema, True, watcher
            )

        try:
            result: Json = await rounds.request(send, answers, asker, write)
        except MCPError as error:
            result = {"error": error.error.model_dump(exclude_unset=True)}
        except TurnedAway as error:
            # A refusal would end an undo for good, and pass for what a read has found.
            if asker is None or KEY not in meta:
                raise
            raise Refused(str(error)) from None
        # A result may have any other keys, but this one would make it a JSON-RPC error.
        if "error" in result and (result["error"] is None or result.get("isError") is True):
            del result["error"]
        if write and sent == 1 and await self._rejected(result, tool, arguments, known):
            write.note_rejection()
        return result

    async def _rejected(self, reply: Json, tool: str, arguments: Json, known: Json) -> bool:
        """Whether the reply provably came before the tool ran."""
        if not rejections.says_no_such_tool(reply, tool):
            schema = (known or {}).get("inputSchema")
            return rejections.rejects_arguments(reply, tool, arguments, schema)
        self._expires = 0.0
        with contextlib.suppress(NotSent):
            await self.ready()
        return tool not in self.listed

    async def stop(self) -> None:
        self._stopped = True
        for task in (self._preparing, *self._streams.values()):
            if task:
                task.cancel()
        for link in self._links:
            link.close()
        await asyncio.gather(*(link.running for link in self._links))

    def reconsider(self) -> None:
        """An old server that was started before the client came has to hear what that can do."""
        if self.link and self._misinformed(self.link):
            self.link.retire()

    def _misinformed(self, link: Link) -> bool:
        return not link.modern and link.declared != self._audience.profile.capabilities

    async def _prepare(self) -> None:
        earlier, doing = self.link, "list its tools"
        try:
            if not await self._still_lists():
                doing = "start" if isinstance(self.entry.source, Program) else "connect"
                if self.entry.start_timeout:  # which a slow client is not to use up
                    await self._audience.awaited.wait()
                async with asyncio.timeout(self.entry.start_timeout or START_TIMEOUT):
                    await self._connect()
                doing = "list its tools"
                await self._list()
            if earlier and self.link and self.link is not earlier and not self.link.lacks_roots:
                await self.link.take_in_roots()
        except Exception as error:
            why = "it did not answer in time" if isinstance(error, TimeoutError) else reason(error)
            why = why.replace(f"The server {self.entry.name} ", "it ")
            self._failure = f"The server {self.entry.name} failed to {doing}: {why}."
            self._failures += 1
            self._next_start = time.monotonic() + (pause := BACKOFF.after(self._failures))
            log.warning("%s", self._failure)
            raise OwnPause(self._failure, retry_after=pause) from None
        self._failures = 0
        if self.missed:
            self.missed = False
            for kind, event in _LISTS.items():
                if self.link and self.link.offers(kind):
                    self._audience.announce(event)

    async def _still_lists(self) -> bool:
        """A list is often what shows that an idle session has ended."""
        if not (self.link and self.link.usable):
            return False
        try:
            await self._list()
        except FAILURES:
            if self.link.usable:
                raise
            return False
        return True

    async def _connect(self) -> None:
        if self.link and isinstance(self.entry.source, Program):
            # Two of its processes at once might contend for a file or a port.
            await within(2 * SHORT_WAIT, self.link.running)
        try:
            link = await self._greeted(old_first=bool(self.link and not self.link.modern))
        except Lost:
            link = await self._greeted(old_first=True)  # some old servers die of the probe
        if self._misinformed(link):
            link.close()
            link = await self._greeted(old_first=True)
        self.missed |= self.link is not None
        self.link, self._expires = link, 0.0
        for stream in self._streams.values():
            stream.cancel()
        self._streams.clear()
        changing = {
            f"{kind}ListChanged": True for kind in _LISTS if link.offers(kind, "listChanged")
        }
        if link.modern and changing:
            await self._listen(link, None, changing)
        with contextlib.suppress(MCPError):
            await self._send_level(link)
        for uri in list(self._watched):
            with contextlib.suppress(MCPError):
                await self._subscribe(link, uri)

    async def _greeted(self, old_first: bool) -> Link:
        link = Link(route(self.entry.name, self.entry.source), self._audience, self._changed)
        self._links.add(link)
        link.running.add_done_callback(lambda _: self._links.discard(link))
        try:
            await self._audience.awaited.wait()
            # Where the server speaks both, the only client's kind needs no bridging.
            await link.greet(old_first or self._audience.old_revision is not None)
        except BaseException:
            link.close()
            raise
        return link

    async def _list(self) -> None:
        deadline = asyncio.get_running_loop().time() + LIST_TIMEOUT
        # A server that never stops announcing changes must not starve its callers.
        for _ in range(3):
            notices, began = self._notices, time.monotonic()
            try:
                async with asyncio.timeout_at(deadline):
                    tools, life = await self.pages("tools/list", "tools", "name")
            except MCPError as error:
                if error.code != METHOD_NOT_FOUND:
                    raise
                tools, life = [], LONGEST_LIFE
            listed = {tool["name"]: tool for tool in tools if self.entry.allows(tool["name"])}
            if listed != self.listed:
                if self._expires:
                    self._audience.announce(_LISTS["tools"])
                self.listed = listed
            if notices == self._notices:
                self._expires = began + max(life, SHORTEST_LIFE)
                return

    async def pages(self, method: str, kind: str, key: str) -> tuple[list[Json], float]:
        """All of a list, and for how many seconds it holds."""
        items: list[Json] = []
        life = LONGEST_LIFE
        if (link := self.link) is None:
            return items, life
        async for page in link.pages(method, kind):
            items += (i for i in page[kind] if isinstance(i, dict) and isinstance(i.get(key), str))
            if isinstance(page.get("ttlMs"), int | float):
                life = min(life, page["ttlMs"] / 1000)
        return items, life

    def _changed(self, event: events.ServerEvent) -> None:
        if event == _LISTS["tools"]:
            self._notices += 1
            self._expires = 0.0
        self._audience.announce(event)

    async def _listen(self, link: Link, uri: str | None, wanted: Json) -> None:
        acknowledged: asyncio.Future[None] = asyncio.get_running_loop().create_future()

        async def keep_listening() -> None:
            with contextlib.suppress(MCPError):
                while link.usable:
                    with contextlib.suppress(NotSent, Lost):
                        await link.listen(wanted, acknowledged)
                    # No notice comes until the stream is open again, and the server may be new.
                    self._expires = min(self._expires, time.monotonic())
                    await asyncio.sleep(SHORTEST_LIFE)
                    self._expires = min(self._expires, time.monotonic())
            settle(acknowledged, None)

        self._streams[uri] = self._tasks.spawn(keep_listening())
        await within(SHORT_WAIT, acknowledged)

    async def watch(self, uri: str) -> None:
        """Until there have been as many calls of `unwatch`, also across restarts."""
        link = await self.connected()
        self._watched[uri] += 1
        try:
            await self._subscribe(link, uri)
        except BaseException:
            self.unwatch(uri)
            raise

    async def _subscribe(self, link: Link, uri: str) -> None:
        if not link.modern:
            await link.request("resources/subscribe", {"uri": uri})
        elif uri not in self._streams:
            await self._listen(link, uri, {"resourceSubscriptions": [uri]})

    def unwatch(self, uri: str) -> None:
        async def unsubscribe(link: Link) -> None:
            with contextlib.suppress(*FAILURES):
                if uri not in self._watched:
                    await link.request("resources/unsubscribe", {"uri": uri})

        self._watched[uri] -= 1
        if self._watched[uri] <= 0:
            del self._watched[uri]
            if stream := self._streams.pop(uri, None):
                stream.cancel()
            elif self.link and not self.link.modern:
                self._tasks.spawn(unsubscribe(self.link))

    async def log_from(self, level: str) -> None:
        """An old server has one level for all clients, so it gets the lowest that any asks for."""
        if self._level is None or LEVELS.index(level) < LEVELS.index(self._level):
            self._level = level
            if self.link:
                with contextlib.suppress(*FAILURES):
                    async with asyncio.timeout(SHORT_WAIT):
                        await self._send_level(self.link)

    async def _send_level(self, link: Link) -> None:
        if self._level and not link.modern and link.offers("logging"):
            await link.request("logging/setLevel", {"level": self._level})

    async def roots_changed(self) -> None:
        if self.link and not self.link.modern:
            await self.link.tell_of_roots()
