"""The gateway's clients, and the ways to tell them or ask them something.

An old client or server has a session, from the `initialize` handshake. A new one has none.
"""

import asyncio
import contextlib
import secrets
from collections import deque
from collections.abc import Callable, Mapping
from importlib.metadata import version
from typing import Any, NamedTuple, get_args

import mcp_types as types
from mcp.server.context import ServerRequestContext
from mcp.shared.exceptions import MCPError
from mcp.shared.message import ServerMessageMetadata
from mcp.shared.subscriptions import ServerEvent
from mcp_types.version import LATEST_HANDSHAKE_VERSION
from pydantic import RootModel

from ..._core.records.types import Json

Context = ServerRequestContext[Any, Any]
Params = Mapping[str, Json] | None

GATEWAY = {"name": "onceward", "version": version("onceward")}
LEVELS: tuple[str, ...] = get_args(types.LoggingLevel)
LOG, PROGRESS, ROOTS = "notifications/message", "notifications/progress", "roots/list"
ELICIT = "elicitation/create"
NEEDS = {ELICIT: "elicitation", "sampling/createMessage": "sampling", ROOTS: "roots"}
MOST_UNSENT = 1000
PATIENCE = 600.0  # for a client to answer

_APPS = "io.modelcontextprotocol/ui"
_Notification = types.Notification[dict[str, Any] | None, str]
_Request = types.Request[dict[str, Any] | None, str]
_Result = RootModel[dict[str, Any]]


def extensions(capabilities: Mapping[str, Json]) -> dict[str, Json]:
    """Those that pass. Others, such as tasks, could carry a write or its outcome past the gate."""
    declared = capabilities.get("extensions")
    passing = isinstance(declared, dict) and _APPS in declared
    return {"extensions": {_APPS: capabilities["extensions"][_APPS]}} if passing else {}


def refusal(why: str) -> MCPError:
    return MCPError(types.INVALID_REQUEST, f"Onceward cannot pass this on: {why}.")


class Profile(NamedTuple):
    """What a client says of itself."""

    info: Json
    capabilities: dict[str, Json]

    @classmethod
    def of(cls, info: Json, declared: Mapping[str, Json]) -> "Profile":
        passing = {name: declared[name] for name in NEEDS.values() if name in declared}
        return cls(info or GATEWAY, passing | extensions(declared))

    @property
    def name(self) -> str:
        return "unnamed" if self.info is GATEWAY else self.info["name"] or "unnamed"

    @property
    def shows_forms(self) -> bool:
        """A client that names no mode of elicitation has forms."""
        modes = self.capabilities.get("elicitation")
        return isinstance(modes, dict) and ("form" in modes or "url" not in modes)


class Channel:
    """Sends to a client in order. A client that does not read holds up no server."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._unsent: deque[tuple[str, Params]] = deque(maxlen=MOST_UNSENT)
        self._sending: asyncio.Task[None] | None = None

    def tell(self, method: str, params: Params) -> None:
        self._unsent.append((method, params))
        self._sending = self._sending or asyncio.create_task(self._send())

    async def _send(self) -> None:
        try:
            while self._unsent:
                method, params = self._unsent.popleft()
                notice: Any = _Notification(method=method, params=dict(params or {}) or None)
                await self._context.session.send_notification(notice, self._context.request_id)
        finally:
            self._sending = None

    async def flush(self) -> None:
        if self._sending:
            await asyncio.wait([self._sending])

    def close(self) -> None:
        if self._sending:
            self._sending.cancel()

    async def ask(self, method: str, params: Params) -> Json:
        await self.flush()
        request: Any = _Request(method=method, params=dict(params or {}) or None)
        related = ServerMessageMetadata(related_request_id=self._context.request_id)
        return (await self._context.session.send_request(request, _Result, metadata=related)).root


class Session:
    """An old client."""

    def __init__(self, context: Context) -> None:
        said = context.session.client_params
        raw = said.model_dump(by_alias=True, mode="json", exclude_none=True) if said else {}
        self.profile = Profile.of(raw.get("clientInfo"), raw.get("capabilities", {}))
        self.channel = Channel(context)
        self.level = LEVELS[0]
        self.watched: dict[str, Callable[[], None]] = {}  # by URI, what ends its subscription


class Asker:
    """A client, for as long as it waits for the reply to one request."""

    def __init__(self, context: Context, session: Session | None) -> None:
        self.session = session
        self.questions: dict[str, tuple[Json, asyncio.Future[Json]]] = {}
        self.asked: Callable[[], None] | None = None  # set where a new client can be asked
        self.channel: Channel | None = None
        self.in_round = False  # it is being asked the questions of a new server
        self._left = False
        meta = self.attach(context)
        self.profile = (
            session.profile
            if session
            else Profile.of(
                meta.get(types.CLIENT_INFO_META_KEY), meta[types.CLIENT_CAPABILITIES_META_KEY]
            )
        )

    def attach(self, context: Context) -> Json:
        """From now on it is reached through this request. Gives the request's `_meta`."""
        meta = (context.params or {}).get("_meta") or {}
        self.channel = Channel(context)
        self.progress_token = meta.get("progressToken")
        self.level = self.session.level if self.session else meta.get(types.LOG_LEVEL_META_KEY)
        return meta

    def leave(self) -> None:
        self._left = True
        if self.channel:
            self.channel.close()
        self.channel = None
        for _, answer in self.questions.values():
            answer.cancel()

    def tell(self, method: str, params: Mapping[str, Json]) -> None:
        if method == PROGRESS:
            wanted = self.progress_token is not None
            params = {**params, "progressToken": self.progress_token}
        else:
            wanted = _logs(self.level, params)
        if wanted and self.channel:
            self.channel.tell(method, params)

    async def ask(self, method: str, params: Params, key: str | None = None) -> Json:
        if NEEDS.get(method) not in self.profile.capabilities:
            raise refusal(f"the client does not support {method}")
        answer: asyncio.Future[Json]
        if self.session and self.channel:
            answer = asyncio.create_task(self.channel.ask(method, params))
        elif self.asked and not self._left:
            answer = asyncio.get_running_loop().create_future()
            self.asked()
        else:
            raise refusal("the client is not there to be asked")
        key = key or secrets.token_hex(8)  # or an answer could come before its question
        self.questions[key] = {"method": method, "params": dict(params or {})}, answer
        try:
            await asyncio.wait([answer])
        finally:
            del self.questions[key]
            answer.cancel()
        if answer.cancelled():
            raise refusal("the client has left")
        return answer.result()

    async def ask_round(self, questions: Json) -> dict[str, Json]:
        """A new server's `inputRequests`. A new client gets them together, under their own keys."""
        if not (isinstance(questions, dict) and all(map(_is_question, questions.values()))):
            raise refusal("its questions are malformed")
        if self.session:
            return {key: await self.ask(*_for_old(asked)) for key, asked in questions.items()}
        asking = {
            key: asyncio.create_task(self.ask(asked["method"], asked.get("params"), key))
            for key, asked in questions.items()
        }
        self.in_round = True
        try:
            return dict(zip(asking, await asyncio.gather(*asking.values()), strict=True))
        finally:
            self.in_round = False
            for task in asking.values():
                task.cancel()

    async def show_form(self, message: str, schema: Json) -> Json | None:
        """The gateway's own question. Gives what the person accepted, or None."""
        try:
            async with asyncio.timeout(PATIENCE):
                answer = await self.ask(ELICIT, {"message": message, "requestedSchema": schema})
        except (MCPError, TimeoutError, ValueError):
            return None
        if not isinstance(answer, dict) or answer.get("action") != "accept":
            return None
        content = answer.get("content") or {}
        return content if isinstance(content, dict) else None


def _is_question(asked: Json) -> bool:
    named = isinstance(asked, dict) and isinstance(asked.get("method"), str)
    return named and isinstance(asked.get("params") or {}, dict)


def _for_old(asked: Json) -> tuple[str, Params]:
    params = asked.get("params") or {}
    if params.get("mode") == "url":
        params = {"elicitationId": secrets.token_hex(8), **params}
    return asked["method"], params


def _logs(level: str | None, entry: Mapping[str, Json]) -> bool:
    return level in LEVELS and entry.get("level") in LEVELS[LEVELS.index(level) :]


class Audience:
    """All clients together, as a server meets them. It is also the SDK's `SubscriptionBus`.

    An old server asks for roots when it starts. A new client on stdio is asked for them in each
    call to that server, which is told when they have changed.

    Over HTTP, a question that names no call passes only if all calls at that server are one
    client's. A cancelled or lost call goes on counting, so once it has had a question refused, the
    server is started or connected anew.
    """

    def __init__(self, shared: bool) -> None:
        self.shared = shared
        # A server that clients share must not take one client's roots, or sign one in for all.
        self.profile = Profile(GATEWAY, {"elicitation": {}, "sampling": {}} if shared else {})
        self.old_revision: str | None = None  # of the only client
        self.roots: Json = None  # as the only client last gave them, if it is new
        self._only: asyncio.Future[Session] = asyncio.get_running_loop().create_future()
        self._listeners: dict[object, Callable[[ServerEvent], None]] = {}
        self.greeted = shared
        self.awaited = asyncio.Event()  # set once servers need wait no longer for the only client
        if shared:
            self.awaited.set()

    @property
    def revision(self) -> str:
        return self.old_revision or LATEST_HANDSHAKE_VERSION

    def greet(self, profile: Profile, old_revision: str | None) -> None:
        if not self.greeted:
            self.greeted, self.profile, self.old_revision = True, profile, old_revision
            self.awaited.set()

    def join(self, session: Session) -> None:
        if not self.shared and not self._only.done():
            self._only.set_result(session)

    async def ask(self, asker: Asker | None, method: str, params: Params) -> Json:
        """An old server's request. `asker` is whose call it belongs to, if that is known."""
        if NEEDS[method] not in self.profile.capabilities:
            raise refusal(f"the client does not support {method}")
        if self.old_revision:
            return await (await asyncio.shield(self._only)).channel.ask(method, params)
        if asker is None:
            raise refusal("it cannot tell which client's call this belongs to")
        return await asker.ask(method, params)

    def tell(self, asker: Asker | None, method: str, params: Mapping[str, Json]) -> None:
        if method == LOG and asker and asker.channel:
            asker.tell(method, params)
        elif self._only.done() and (method != LOG or _logs(self._only.result().level, params)):
            self._only.result().channel.tell(method, params)

    def announce(self, event: ServerEvent) -> None:
        for listener in list(self._listeners.values()):
            listener(event)

    async def publish(self, event: ServerEvent) -> None:
        self.announce(event)

    def subscribe(self, listener: Callable[[ServerEvent], None]) -> Callable[[], None]:
        def unsubscribe() -> None:
            with contextlib.suppress(KeyError):
                del self._listeners[unsubscribe]

        self._listeners[unsubscribe] = listener
        return unsubscribe
