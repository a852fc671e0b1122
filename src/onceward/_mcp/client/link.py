"""One connection to a server, old or new. It sends raw JSON, once, and routes what comes back."""

import asyncio
import contextlib
import contextvars
import itertools
import logging
from collections.abc import AsyncIterator, Callable, Mapping
from typing import Any

import anyio
import mcp_types as types
from mcp.shared import inbound
from mcp.shared.dispatcher import CallOptions
from mcp.shared.exceptions import ConnectionClosedError, MCPError
from mcp.shared.jsonrpc_dispatcher import JSONRPCDispatcher
from mcp.shared.subscriptions import SUBSCRIPTION_ID_META_KEY, ServerEvent, event_from_wire
from mcp_types.methods import validate_server_result
from mcp_types.version import HANDSHAKE_PROTOCOL_VERSIONS, LATEST_MODERN_VERSION

from ..._core.errors import NotSent
from ..._core.records.types import Json
from ..._tasks import settle
from ..gateway.clients import LOG, NEEDS, PROGRESS, ROOTS, Asker, Audience, Params, refusal
from . import transports
from .transports import Lost, Route, TurnedAway

log = logging.getLogger("onceward")

PROBE_TIMEOUT = 10.0  # some old servers ignore a request that they do not know
MOST_PAGES = 1000
ROOTS_TIMEOUT = 2.0
ROOTS_SETTLE = 0.2  # a server does not say when it has taken in new roots

# Over HTTP the SDK hands the sender's context back with all that comes on a request's stream.
_call: contextvars.ContextVar[int | None] = contextvars.ContextVar("call", default=None)


class Link:
    def __init__(
        self, route: Route, audience: Audience, changed: Callable[[ServerEvent], None]
    ) -> None:
        self.usable = False
        self.modern = False
        self.greeting: dict[str, Json] = {}  # the result of `initialize` or `server/discover`
        self.declared: Json = None  # the capabilities that an old server was told of
        self.lacks_roots = False  # it has asked for them in vain
        self.roots: Json = None  # as it last got them from the only client, if that is new
        self._asked_for_roots = False
        self._gave_roots = asyncio.Event()
        self._name, self._route = route.server, route
        self._audience, self._changed = audience, changed
        self._streamable = route.kind == "http"
        self._revision: str | None = None
        self._numbers = itertools.count(1)
        self._calls: dict[int, Asker | None] = {}  # that a server's request may belong to
        # The clients of calls that were cancelled or lost, which the server may still be at.
        self._departed: set[object] = set()
        self._watchers: dict[int, Callable[[], None]] = {}  # of the progress of calls
        self._acknowledged: dict[str, asyncio.Future[None]] = {}
        self._waiting = 0
        self._scope = anyio.CancelScope()
        self._opened: asyncio.Future[str | None] = asyncio.get_running_loop().create_future()
        self.running = asyncio.create_task(self._run(), context=contextvars.Context())

    async def _run(self) -> None:
        why = "it was stopped"
        try:
            with self._scope:
                broken = self.retire if self._streamable else self.close
                async with self._route.open(broken) as (self._read, write):
                    self._peer: JSONRPCDispatcher = JSONRPCDispatcher(self._read, write)
                    try:
                        await self._peer.run(self._asked, _ignore, self._told, task_status=self)
                    finally:
                        if self.usable and self.greeting:
                            log.warning("The server %s has gone.", self._name)
                        self.usable = False
        except Exception as error:
            why = transports.reason(error)
        finally:
            settle(self._opened, why)

    def started(self, value: None = None) -> None:
        self.usable = True
        settle(self._opened, None)

    def close(self) -> None:
        self.usable = False
        if self._route.kind != "stdio":
            self._scope.cancel()
        else:  # a process that is cancelled while it is being started would be left running
            self._opened.add_done_callback(lambda _: self._scope.cancel())

    def retire(self) -> None:
        """It takes no more requests, and closes once those under way have their replies."""
        self.usable = False
        if not self._waiting:
            self.close()

    def offers(self, capability: str, feature: str | None = None) -> bool:
        found = self.greeting["capabilities"].get(capability)
        return isinstance(found, dict) and (feature is None or found.get(feature) is True)

    async def greet(self, old_first: bool) -> None:
        if why := await asyncio.shield(self._opened):
            raise NotSent(why)
        try:
            await (self._initialize() if old_first else self._probe())
        except (MCPError, Lost, TurnedAway, TimeoutError):
            if not self.usable:
                raise
            try:
                await (self._discover() if old_first else self._initialize())
            except MCPError as error:
                # A new server that was slow to start has seen the probe by now.
                if error.code != types.UNSUPPORTED_PROTOCOL_VERSION:
                    raise
                await self._discover()

    async def _probe(self) -> None:
        async with asyncio.timeout(PROBE_TIMEOUT):
            await self._discover()

    async def _discover(self) -> None:
        self.modern, self._revision = True, LATEST_MODERN_VERSION
        found = await self.request("server/discover", {}, cancel_on_abandon=False)
        self._adopt(found, LATEST_MODERN_VERSION in (found.get("supportedVersions") or ()))

    async def _initialize(self) -> None:
        self.modern, self._revision = False, None
        info, self.declared = self._audience.profile
        capabilities = dict(self.declared)
        if "roots" in capabilities and not self._audience.old_revision:
            capabilities["roots"] = {"listChanged": True}
        offer = {"protocolVersion": self._audience.revision, "capabilities": capabilities}
        found = await self.request(
            "initialize", {**offer, "clientInfo": info}, cancel_on_abandon=False
        )
        self._adopt(found, found.get("protocolVersion") in HANDSHAKE_PROTOCOL_VERSIONS)
        self._revision = found["protocolVersion"]
        await self.notify("notifications/initialized")

    def _adopt(self, greeting: dict[str, Json], spoken: bool) -> None:
        if not spoken or not isinstance(greeting.get("capabilities"), dict):
            raise Lost("it speaks no revision of MCP that Onceward knows")
        self.greeting = greeting

    async def notify(self, method: str) -> None:
        await self._peer.notify(method, None, {"headers": self._headers(method, {}, None)})

    async def request(
        self,
        method: str,
        params: Mapping[str, Json],
        asker: Asker | None = None,
        schema: Json = None,
        cancel_on_abandon: bool = True,
        on_progress: Callable[[], None] | None = None,
    ) -> dict[str, Json]:
        """Raises `MCPError` only for the server's own error, else a `NotSent` or `Lost`."""
        if not self.usable:
            raise NotSent(f"The server {self._name} has gone.")
        number = next(self._numbers)
        params = self._stamped(params, asker)
        options: CallOptions = {"cancel_on_abandon": cancel_on_abandon}
        options["headers"] = self._headers(method, params, schema)
        if on_progress or (asker and asker.progress_token is not None):
            params["_meta"]["progressToken"] = number  # two clients may have chosen the same
        if on_progress:
            self._watchers[number] = on_progress
        if asker or method == "tools/call":
            self._calls[number] = asker
        self._waiting += 1
        refusals: list[TurnedAway] = []
        noted = transports.turned_away.set(refusals)
        marked, ended = _call.set(number), False
        try:
            result = await self._peer.send_raw_request(method, params, options)
            ended = True
            return result
        except MCPError as error:
            if isinstance(error, ConnectionClosedError) and not self._streamable:
                self.usable = False
            failure = transports.failure(error, self._name)
            if refusals:
                failure = TurnedAway(f"The server {self._name} turned it away: {refusals[0]}.")
            ended = not isinstance(failure, Lost)
            raise failure from None
        finally:
            _call.reset(marked)
            self._watchers.pop(number, None)
            transports.turned_away.reset(noted)
            if number in self._calls and not ended and len(self._departed) < 2:  # two exclude all
                self._departed.add(_client_of(asker))
            self._calls.pop(number, None)
            self._waiting -= 1
            if not self.usable:
                self.retire()

    def require_valid(self, method: str, result: dict[str, Json]) -> None:
        """For one who draws conclusions from it. The gateway leaves that to its client."""
        try:
            validate_server_result(method, self._revision or "", result)
        except ValueError:
            raise Lost("its reply is not valid MCP") from None

    async def pages(self, method: str, kind: str) -> AsyncIterator[dict[str, Json]]:
        """The results of a list's requests, each of which has a list under `kind`."""
        params: dict[str, Json] = {}
        cursors = []
        for _ in range(MOST_PAGES):
            page = await self.request(method, params)
            if not isinstance(page.get(kind), list):
                raise Lost(f"The server {self._name} answered {method} with no list.")
            yield page
            if not (cursor := page.get("nextCursor")):
                return
            if cursor in cursors:
                raise Lost(f"The server {self._name} has a list whose nextCursor repeats.")
            cursors.append(cursor)
            params = {"cursor": cursor}
        raise Lost(
            f"The server {self._name} has more {kind} than the limit of {MOST_PAGES:,} pages."
        )

    async def listen(self, wanted: Json, acknowledged: "asyncio.Future[None]") -> None:
        """Holds a new server's stream of notices open. Retiring the link does not wait for it."""
        method, name = "subscriptions/listen", f"listen-{next(self._numbers)}"
        self._acknowledged[name] = acknowledged
        params = self._stamped({"notifications": wanted}, None)
        options: CallOptions = {"request_id": name, "headers": self._headers(method, params, None)}
        try:
            await self._peer.send_raw_request(method, params, options)
        except MCPError as error:
            raise transports.failure(error, self._name) from None
        finally:
            del self._acknowledged[name]

    def _stamped(self, params: Mapping[str, Json], asker: Asker | None) -> Json:
        meta = dict(params.get("_meta") or {})
        if self.modern:
            info, capabilities = asker.profile if asker else (self._audience.profile.info, {})
            meta[types.PROTOCOL_VERSION_META_KEY] = self._revision
            meta[types.CLIENT_INFO_META_KEY] = info
            meta[types.CLIENT_CAPABILITIES_META_KEY] = capabilities
            if asker and asker.level:
                meta[types.LOG_LEVEL_META_KEY] = asker.level
        return {**params, "_meta": meta}

    def _headers(self, method: str, params: Mapping[str, Json], schema: Json) -> dict[str, str]:
        if not self._streamable or self._revision is None:
            return {}
        headers = {inbound.MCP_PROTOCOL_VERSION_HEADER: self._revision}
        if self.modern:
            headers[inbound.MCP_METHOD_HEADER] = method
            if key := inbound.NAME_BEARING_METHODS.get(method):
                headers[inbound.MCP_NAME_HEADER] = inbound.encode_header_value(params[key])
            if schema and inbound.find_invalid_x_mcp_header(schema) is None:
                mirrored = inbound.x_mcp_header_map(schema)
                headers |= inbound.mcp_param_headers(mirrored, params["arguments"])
        return headers

    def _whose(self, number: int | None) -> Asker | None:
        """The client that a message is for. `number` is the call on whose stream it came."""
        if number is not None:
            return self._calls.get(number)
        clients = {*map(_client_of, self._calls.values()), *self._departed}
        if self._audience.shared and len(clients) > 1:
            return None
        askers = [asker for asker in self._calls.values() if asker]
        return max(reversed(askers), key=lambda asker: asker.channel is not None, default=None)

    async def _asked(self, _: object, method: str, params: Params) -> dict[str, Any]:
        if method == "ping":
            return {}
        if method not in NEEDS:
            raise MCPError(types.METHOD_NOT_FOUND, "Method not found", method)
        asker = self._whose(_call.get())
        if method != ROOTS:
            if asker is None and self._audience.shared and self._departed:
                self.retire()  # only a new connection is sure to have no abandoned call
            return dict(await self._audience.ask(asker, method, params))
        self._asked_for_roots = True
        roots = await self._roots(asker, params)
        if not self._audience.old_revision:
            self.roots = roots
        self._gave_roots.set()
        return dict(roots)

    async def _roots(self, asker: Asker | None, params: Params) -> Json:
        audience = self._audience
        if audience.old_revision or (asker and asker.asked):
            return await audience.ask(asker, ROOTS, params)
        if audience.roots is None:
            self.lacks_roots = "roots" in audience.profile.capabilities
            raise refusal("the client can be asked for its roots only during a call")
        return audience.roots

    async def tell_of_roots(self) -> None:
        self._gave_roots.clear()
        await self.notify("notifications/roots/list_changed")

    async def take_in_roots(self) -> None:
        """A call that overtook them would be judged by other folders than the client's."""
        if self._asked_for_roots:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._gave_roots.wait(), ROOTS_TIMEOUT)
                await asyncio.sleep(ROOTS_SETTLE)
        self.lacks_roots = False

    def _told(self, method: str, params: Params) -> bool:
        """Runs in the order of arrival, so a call's notices go out before its reply."""
        params = params or {}
        if event := event_from_wire(method, params):
            self._changed(event)
        elif method == PROGRESS:
            token = params.get("progressToken")
            if isinstance(token, int) and (watcher := self._watchers.get(token)):
                watcher()
            if isinstance(token, int) and (asker := self._calls.get(token)):
                asker.tell(method, params)
        elif method in (LOG, "notifications/elicitation/complete"):
            context = getattr(self._read, "last_context", None)
            self._audience.tell(
                self._whose(context.get(_call) if context else None), method, params
            )
        elif method == "notifications/subscriptions/acknowledged":
            name = str((params.get("_meta") or {}).get(SUBSCRIPTION_ID_META_KEY))
            if name in self._acknowledged:
                settle(self._acknowledged[name], None)
        return True


async def _ignore(*_: object) -> None:
    pass


def _client_of(asker: Asker | None) -> object:
    return asker and (asker.session or asker)
