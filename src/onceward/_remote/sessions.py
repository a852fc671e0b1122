"""A server's sessions, and the routes by which agents reach them."""

import asyncio
import contextlib
import logging
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

from fastapi import FastAPI, Request, Response

from .._bus.intake import Intake
from .._bus.rates import RateLimited, Turn
from .._core.errors import Error, Unavailable
from .._core.messaging import wire
from .._core.messaging.producer import Producer
from .._core.records.envelope import Envelope
from .._core.records.types import Json
from .._ledger.shared_lines import SharedLines
from .._runtime.session import Command
from .._tasks import Tasks, elapsed
from .._web.api import openapi
from .._web.api.site import Site
from . import shapes
from .session import RemoteSession

log = logging.getLogger("onceward")

MOST_SESSIONS = 128
MOST_OF_ONE = MOST_SESSIONS // 2  # so that one producer cannot keep out all others
TRANSACTIONS = 4  # that one producer's handlers can have open
LINES_LEASE = 10.0

_UNKNOWN = "This server has no such session. It has ended, or it is on another server."

Answer = Callable[[Any, Producer, float, Request], Awaitable[Json]]


class Sessions:
    def __init__(self, site: Site) -> None:
        self._site, self._door = site, Intake(site.bus)
        self._open: dict[tuple[str, str], RemoteSession] = {}  # by producer and name
        self._transactions: defaultdict[str, asyncio.Semaphore] = defaultdict(
            lambda: asyncio.Semaphore(TRANSACTIONS)
        )
        self._tasks = Tasks()

    def mount(self, api: FastAPI) -> None:
        self._site.parts.append(self._running())
        self._add(api, "open", shapes.Opening, "Open a remote app's session", self._on_open)
        self._add(api, "tell", shapes.Telling, "Pass messages to a session", self._on_tell)
        self._add(api, "listen", shapes.Listening, "Wait for a session's messages", self._on_listen)

    @contextlib.asynccontextmanager
    async def _running(self) -> AsyncIterator[None]:
        """On the server's loop. The agents go on at another server, or when this one is back."""

        async def connect(_: object) -> SharedLines:
            return SharedLines(self._site.url, LINES_LEASE)

        self._lines = await Command(self._site.host, connect)
        try:
            yield
        finally:
            for session in self._open.values():
                session.cut_off("The server is stopping.", is_blameless=True)
            await self._tasks.join()
            await Command(self._site.host, lambda _: self._lines.close())

    def _add(
        self, api: FastAPI, name: str, shape: type[shapes.Shape], summary: str, answer: Answer
    ) -> None:
        async def verify(body: bytes, turn: Turn) -> tuple[Envelope, Producer, Any]:
            check = self._door.request if name == "open" else self._door.verified
            envelope, producer = await check(body, name, turn)
            asked: Any = shapes.read(shape, wire.value_of(envelope.payload))
            if name != "open" and (session := self._open.get((producer.name, asked.session))):
                session.nonces.spend(envelope.event_id)
                turn.served()
            return envelope, producer, asked

        @api.post(f"/v1/{name}", **openapi.of_request(name, summary, shape))
        async def route(request: Request) -> Response:
            arrived = elapsed()
            envelope, producer, asked = await self._site.serve(request, verify)
            reply = await answer(asked, producer, arrived, request)
            sealed = await self._site.host.ask(lambda _: self._door.answer(envelope, reply))
            return Response(wire.dump(sealed), media_type="application/json")

    async def _on_open(self, asked: shapes.Opening, producer: Producer, *_: object) -> Json:
        name = producer.name, asked.session
        if (session := self._open.get(name)) is None:
            self._require_room(producer)
            session = RemoteSession(asked, producer, self._transactions[producer.name])
            session.app.run_on(self._site.url, self._lines.lend(), session.is_away)
            self._open[name] = session
            self._tasks.spawn(session.watch()).add_done_callback(lambda _: self._open.pop(name))
        try:
            await session.app._session().started()
        except Error as error:
            raise Unavailable(f"A remote app's worker could not start: {error}") from None
        return {}

    def _require_room(self, producer: Producer) -> None:
        if self._site.host.health.draining:
            raise Unavailable("The server is stopping.")
        own = sum(name == producer.name for name, _ in self._open)
        if len(self._open) >= MOST_SESSIONS or own >= MOST_OF_ONE:
            raise RateLimited(
                f"A server takes {MOST_SESSIONS} sessions, and {MOST_OF_ONE} of one producer's.", 1
            )

    async def _on_tell(self, asked: shapes.Telling, producer: Producer, *_: object) -> Json:
        session = self._open.get((producer.name, asked.session))
        return session.tell(asked, producer) if session else {"gone": _UNKNOWN}

    async def _on_listen(
        self, asked: shapes.Listening, producer: Producer, arrived: float, request: Request
    ) -> Json:
        if session := self._open.get((producer.name, asked.session)):
            return await session.listen(asked, producer, arrived, request.receive)
        return {"gone": _UNKNOWN}
