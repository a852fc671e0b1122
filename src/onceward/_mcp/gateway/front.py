"""Answers clients. As the SDK's middleware it sees raw JSON, of which typed handlers drop parts."""

import asyncio
import contextlib
import functools
from collections import deque
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from typing import Any, TypeVar

import mcp_types as types
from mcp.server.context import CallNext, HandlerResult
from mcp.server.lowlevel.server import Server
from mcp.server.subscriptions import ListenHandler
from mcp.shared.exceptions import MCPError
from mcp.shared.subscriptions import ResourceUpdated, ServerEvent, event_to_notification
from mcp_types import methods
from mcp_types.version import MODERN_PROTOCOL_VERSIONS

from ..._contracts import exact
from ..._core.errors import Error
from ..._core.records.types import Json
from ..client.transports import Lost
from ..client.upstream import FAILURES, Upstream
from . import rounds, shapes
from .catalog import LISTS, Catalog
from .clients import GATEWAY, NEEDS, ROOTS, Asker, Audience, Context, Profile, Session
from .gate import Gate
from .ports import Incoming

MOST_SUBSCRIPTIONS = 1000  # of one client
LATEST_CALLS = 32  # for which a cancel that crosses the reply is heeded

T = TypeVar("T")
Work = Callable[[Json], Coroutine[Any, Any, Json]]  # takes the answers to pass on


class Front:
    def __init__(self, catalog: Catalog, gate: Gate, audience: Audience) -> None:
        self._catalog, self._gate, self._audience = catalog, gate, audience
        self._parking = rounds.Parking()
        self._sessions: dict[str | None, Session] = {}
        self._listeners = ListenHandler(audience)
        self._cancels: deque[tuple[object, Callable[[], None]]] = deque(maxlen=LATEST_CALLS)
        self._stopping = False
        self.calls = 0
        self._handlers: dict[str, Callable[[Context, Json], Awaitable[Json]]] = {
            "server/discover": self._discover,
            "tools/list": self._list_tools,
            "tools/call": self._call_tool,
            **dict.fromkeys(LISTS, self._list),
            "prompts/get": self._get_prompt,
            "resources/read": self._read_resource,
            "completion/complete": self._complete,
            "resources/subscribe": self._subscribe,
            "resources/unsubscribe": self._unsubscribe,
            "subscriptions/listen": self._listen,
            "logging/setLevel": self._set_level,
        }
        audience.subscribe(catalog.changed)
        self.server: Server[Any] = Server(
            GATEWAY["name"], version=GATEWAY["version"], get_tool_input_schema=catalog.input_schema
        )
        self.server.middleware[:] = [self._handle]

    def stop(self) -> None:
        """Takes no more calls. Those under way still get their replies."""
        self._stopping = True
        self._parking.close()
        self._listeners.close()

    async def _handle(self, ctx: Context, call_next: CallNext) -> HandlerResult:
        method, revision = ctx.method, ctx.protocol_version
        modern = revision in MODERN_PROTOCOL_VERSIONS
        if ctx.request_id is None:
            if method == "notifications/cancelled":
                self._cancelled((_session_id(ctx), (ctx.params or {}).get("requestId")))
            await call_next(ctx)
            if not modern:
                await self._notified(ctx)
            return None
        if flaws := exact.mark_of(ctx.params or {}):
            why = f"The request has {flaws}, so it cannot be passed on exactly. Nothing was sent."
            raise MCPError(types.INVALID_PARAMS, why)
        if method == "initialize":
            return await self._initialize(ctx.params, await call_next(ctx))
        if method not in self._handlers or (method, revision) not in methods.CLIENT_REQUESTS:
            return await call_next(ctx)
        methods.validate_client_request(method, revision, ctx.params)
        if modern and not self._audience.greeted:
            self._greet(Asker(ctx, None).profile, None)
        elif not modern and ctx.session.client_params is None:
            raise MCPError(types.INVALID_PARAMS, "The session has not been initialized.")
        try:
            result = await self._handlers[method](ctx, ctx.params or {})
        except (Error, Lost) as error:
            if method != "tools/call":
                raise MCPError(types.INTERNAL_ERROR, str(error)) from None
            result = {"content": [{"type": "text", "text": str(error)}], "isError": True}
        return shapes.for_new(method, result) if modern else shapes.for_old(method, result)

    def _cancelled(self, request: object) -> None:
        """A client drops the reply to a call that it has cancelled, so it has missed that."""
        if notes := [note for known, note in self._cancels if known == request]:
            notes[-1]()

    def _greet(self, profile: Profile, old_revision: str | None) -> None:
        self._audience.greet(profile, old_revision)
        for upstream in self._catalog.upstreams:
            upstream.reconsider()

    async def _initialize(self, params: Json, result: Json) -> dict[str, Json]:
        profile = Profile.of(params["clientInfo"], params["capabilities"])
        self._greet(profile, result["protocolVersion"])
        return {**result, **await self._catalog.greeting()}

    async def _discover(self, ctx: Context, params: Json) -> Json:
        return {"supportedVersions": [*MODERN_PROTOCOL_VERSIONS], **await self._catalog.greeting()}

    async def _notified(self, ctx: Context) -> None:
        if ctx.method == "notifications/initialized" and _session_id(ctx) not in self._sessions:
            await self._attend(ctx)
        elif ctx.method == "notifications/roots/list_changed" and not self._audience.shared:
            for upstream in self._catalog.upstreams:
                await upstream.roots_changed()

    async def _attend(self, ctx: Context) -> None:
        """Runs until the SDK cancels it, which is when the session ends."""

        def tell(event: ServerEvent) -> None:
            if not isinstance(event, ResourceUpdated) or event.uri in session.watched:
                notice = event_to_notification(event, {})
                about = {"uri": event.uri} if isinstance(event, ResourceUpdated) else None
                session.channel.tell(notice.method, about)

        session = self._sessions[_session_id(ctx)] = Session(ctx)
        self._audience.join(session)
        unsubscribe = self._audience.subscribe(tell)
        try:
            await asyncio.Event().wait()
        finally:
            unsubscribe()
            del self._sessions[_session_id(ctx)]
            session.channel.close()
            for unwatch in session.watched.values():
                unwatch()

    def _session(self, ctx: Context) -> Session:
        return self._sessions.get(_session_id(ctx)) or Session(ctx)

    def _asker(self, ctx: Context) -> Asker:
        modern = ctx.protocol_version in MODERN_PROTOCOL_VERSIONS
        return Asker(ctx, None if modern else self._session(ctx))

    async def _on_behalf(
        self, ctx: Context, params: Json, asker: Asker, upstream: Upstream | None, work: Work
    ) -> Json:
        """Does the work with the client at hand for the server's progress, logs and questions."""
        answers = {} if asker.session else shapes.answers(params)
        owner = rounds.Request.of(_token_name(ctx), ctx.method, params)
        parks = not asker.session and ctx.method == "tools/call"
        state = answers.get("requestState") or ""
        if parks and not state:
            state = self._parking.state_for(owner, asker.profile.name) or ""
        if state.startswith(self._parking.mark):
            return await self._parking.resume(ctx, owner, state, answers.get("inputResponses"))
        if upstream and not asker.session:
            with contextlib.suppress(Error):  # the gate may have a reply without the server
                await upstream.connected()
            if asker.level:
                await upstream.log_from(asker.level)
            if upstream.link and not upstream.link.modern:
                if state:
                    raise rounds.unexpected()
                answers = {}
                askable = any(need in asker.profile.capabilities for need in NEEDS.values())
                if askable and ctx.method in methods.INPUT_REQUIRED_METHODS:
                    return await self._parking.run(
                        asker, owner, self._rooted(asker, upstream, work)
                    )
        if parks:
            return await self._parking.run(asker, owner, work(answers or None))
        try:
            result = await work(answers or None)
            if asker.channel:
                await asker.channel.flush()
            return result
        finally:
            asker.leave()

    async def _rooted(self, asker: Asker, upstream: Upstream, work: Work) -> Json:
        """An old server is told of roots, but a new client gives them only when a call asks."""
        if (link := upstream.link) and (link.lacks_roots or link.roots is not None):
            self._audience.roots = roots = await asker.ask(ROOTS, None)
            if link.lacks_roots or roots != link.roots:
                link.lacks_roots = True  # until it has taken them in, for other calls too
                await upstream.roots_changed()
                await link.take_in_roots()
        return await work(None)

    async def _list_tools(self, ctx: Context, params: Json) -> Json:
        return {"tools": await self._catalog.tools()}

    async def _call_tool(self, ctx: Context, params: Json) -> Json:
        if self._stopping:
            raise Error("The gateway is stopping, and did not carry this call out.")
        tool, upstream, asker = params["name"], None, self._asker(ctx)
        if tool not in self._catalog.own:
            upstream, tool = self._catalog.named(tool, "tool")
        client = _token_name(ctx) or asker.profile.name
        # Over HTTP, whoever answers may be any program with a token.
        ask = asker.show_form if asker.profile.shows_forms and not self._audience.shared else None

        def on_cancel(note: Callable[[], None]) -> None:
            if _session_id(ctx) or not self._audience.shared:  # or the id could be anybody's
                self._cancels.append(((_session_id(ctx), ctx.request_id), note))

        async def work(answers: Json) -> Json:
            async def send(arguments: dict[str, Json], meta: dict[str, Json]) -> Json:
                if upstream is None:
                    raise Error(f"{tool} is the gateway's own tool, so it has no server.")
                return await upstream.call(tool, arguments, meta, asker, answers)

            arguments, meta = params.get("arguments") or {}, shapes.own_meta(params)
            incoming = Incoming(client, tool, arguments, meta, send, ask=ask, on_cancel=on_cancel)
            return await self._gate.call(upstream.entry.name if upstream else None, incoming)

        self.calls += 1
        try:
            reply = await self._on_behalf(ctx, params, asker, upstream, work)
        finally:
            self.calls -= 1
        if "error" in reply and "content" not in reply:
            raise MCPError.from_error_data(types.ErrorData.model_validate(reply["error"]))
        return shapes.with_flaws_told(reply)

    async def _forward(self, ctx: Context, params: Json, upstream: Upstream) -> Json:
        asker = self._asker(ctx)

        async def send(answers: Mapping[str, Json]) -> Json:
            link = await upstream.connected()
            return await link.request(ctx.method, {**shapes.bare(params), **answers}, asker)

        async def work(answers: Json) -> Json:
            return await rounds.request(send, answers, asker)

        return await self._on_behalf(ctx, params, asker, upstream, work)

    async def _list(self, ctx: Context, params: Json) -> Json:
        if self._catalog.only:
            return await self._forward(ctx, params, self._catalog.only)
        return await self._catalog.merged(ctx.method)

    async def _get_prompt(self, ctx: Context, params: Json) -> Json:
        upstream, name = self._catalog.named(params["name"], "prompt")
        return await self._forward(ctx, {**params, "name": name}, upstream)

    async def _read_resource(self, ctx: Context, params: Json) -> Json:
        return await self._first(params["uri"], functools.partial(self._forward, ctx, params))

    async def _complete(self, ctx: Context, params: Json) -> Json:
        ref = params["ref"]
        if ref["type"] == "ref/resource":
            return await self._first(ref["uri"], functools.partial(self._forward, ctx, params))
        upstream, name = self._catalog.named(ref["name"], "prompt")
        return await self._forward(ctx, {**params, "ref": {**ref, "name": name}}, upstream)

    async def _first(self, uri: str, attempt: Callable[[Upstream], Awaitable[T]]) -> T:
        holders = await self._catalog.holders(uri)
        if not holders:
            raise MCPError(types.INVALID_PARAMS, "Resource not found", {"uri": uri})
        for upstream in holders[:-1]:
            with contextlib.suppress(*FAILURES):
                return await attempt(upstream)
        return await attempt(holders[-1])

    async def _watch(self, uri: str) -> Callable[[], None]:
        """Gives what ends the subscription."""

        async def attempt(upstream: Upstream) -> Callable[[], None]:
            await upstream.watch(uri)
            return functools.partial(upstream.unwatch, uri)

        return await self._first(uri, attempt)

    async def _subscribe(self, ctx: Context, params: Json) -> Json:
        watched, uri = self._session(ctx).watched, params["uri"]
        _limit(len(watched) + 1)
        unwatch = await self._watch(uri)
        if watched.setdefault(uri, unwatch) is not unwatch:
            unwatch()
        return {}

    async def _unsubscribe(self, ctx: Context, params: Json) -> Json:
        if unwatch := self._session(ctx).watched.pop(params["uri"], None):
            unwatch()
        return {}

    async def _listen(self, ctx: Context, params: Json) -> Json:
        asked = types.SubscriptionsListenRequestParams.model_validate(params, by_name=False)
        uris = asked.notifications.resource_subscriptions or []
        _limit(len(uris))
        await self._catalog.gather()
        with contextlib.ExitStack() as stack:
            for uri in list(uris):
                try:
                    stack.callback(await self._watch(uri))
                except FAILURES:
                    uris.remove(uri)  # the acknowledgement lists what is honoured
            ended = await self._listeners(ctx, asked)
        return ended.model_dump(by_alias=True, mode="json", exclude_none=True)

    async def _set_level(self, ctx: Context, params: Json) -> Json:
        self._session(ctx).level = params["level"]
        await asyncio.gather(*(u.log_from(params["level"]) for u in self._catalog.upstreams))
        return {}


def _limit(subscriptions: int) -> None:
    if subscriptions > MOST_SUBSCRIPTIONS:
        raise MCPError(types.INVALID_PARAMS, f"The limit is {MOST_SUBSCRIPTIONS:,} subscriptions.")


def _session_id(ctx: Context) -> str | None:
    headers: Mapping[str, str] = ctx.request.headers if ctx.request else {}
    return headers.get("mcp-session-id")


def _token_name(ctx: Context) -> str | None:
    user = ctx.request.scope.get("user") if ctx.request else None
    return user.username if user else None
