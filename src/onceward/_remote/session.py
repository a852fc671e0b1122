"""One session: takes in an agent's messages, and ends when that agent falls silent."""

import asyncio
import functools
import logging
from collections.abc import Awaitable, Callable

from pydantic_core import to_json

from .._bus.intake import Forbidden
from .._core.errors import Invalid
from .._core.messaging.producer import Producer
from .._core.records.identity import shorten
from .._core.records.types import Json
from .._tasks import Tasks, elapsed, within
from . import reports, shapes
from .app import RemoteApp
from .nonces import Nonces
from .orders import Orders
from .outbox import Outbox
from .requests import Requests

log = logging.getLogger("onceward")

LONGEST_LISTEN = 3.0
BETWEEN_LISTENS = 0.5
MOST_PENDING = 10_000
MOST_BYTES = 64 << 20  # of those, and again of the messages that the agent has yet to hear


class RemoteSession:
    def __init__(
        self, opening: shapes.Opening, producer: Producer, transactions: asyncio.Semaphore
    ) -> None:
        self.gone: str | None = None  # why it has ended
        self.nonces = Nonces()
        self._lease = opening.lease
        self._outbox = Outbox(opening.doubles)
        self._orders = Orders(self._outbox)
        self.app = RemoteApp(opening, producer, self._orders)
        self._requests = Requests(self.app, self._orders, transactions)
        self._seen = self._listened = elapsed()
        self._listeners = 0
        self._taken = 0
        self._pending = self._pending_bytes = 0
        self._tasks = Tasks()

    async def watch(self) -> None:
        """Returns once its worker has ended."""
        ended = asyncio.wrap_future(self.app.host.ended)
        while not (self.gone or await within(self._seen + self._lease - elapsed(), ended)):
            if elapsed() >= self._seen + self._lease:
                self.cut_off(f"The site had heard nothing for {self._lease:g} seconds.")
        await ended
        self._end("Its worker has stopped.")
        self._orders.release()
        await self._tasks.cancel()

    def cut_off(self, why: str, is_blameless: bool = False) -> None:
        if not self.gone:
            log.info("A session of %s has ended. %s", self.app.name, why)
            self.app.host.cut_off(is_blameless)
            self._end(why)

    def _end(self, why: str) -> None:
        self.gone = self.gone or why
        self._orders.close()
        self._outbox.wake()

    def _meet(self, asked: shapes.Listening, producer: Producer) -> None:
        self._seen, self.app.producer = elapsed(), producer
        try:
            self.app.require_rights()
        except Forbidden as error:
            self.cut_off(str(error), is_blameless=True)
        if not self.gone:
            self._outbox.acknowledge(asked.heard)
        if self._outbox.size > MOST_BYTES:
            self.cut_off("The agent has fallen too far behind the site's messages.")

    def is_away(self) -> bool:
        """Then its worker takes on nothing new, which would only wait for the session's end."""
        return not self._listeners and elapsed() > self._listened + BETWEEN_LISTENS

    async def listen(
        self,
        asked: shapes.Listening,
        producer: Producer,
        arrived: float,
        hang_up: Callable[[], Awaitable[object]],
    ) -> Json:
        """`hang_up` returns if the agent does. An order for nobody would end as unknown."""
        self._meet(asked, producer)
        if self.gone:
            return {"gone": self.gone}
        self._listeners += 1
        hung_up = asyncio.ensure_future(hang_up())
        try:
            is_ours = await self._outbox.wait(min(self._lease / 3, LONGEST_LISTEN), hung_up)
            is_there = not hung_up.done()
        finally:
            hung_up.cancel()
            self._listeners -= 1
        if self.gone:
            return {"gone": self.gone}
        if not (is_ours and is_there):
            return self._outbox.nothing()
        self._listened = elapsed()
        return self._outbox.take(arrived)

    def tell(self, asked: shapes.Telling, producer: Producer) -> Json:
        self._meet(asked, producer)
        if self.gone:
            return {"gone": self.gone}
        if asked.first > self._taken + 1:
            raise Invalid(f"The site has had no message {self._taken + 1} of this session.")
        for message in asked.messages[self._taken + 1 - asked.first :]:
            self._taken += 1
            try:
                self._take(message)
            except Invalid as error:
                if "id" not in message or message.get("op") == "cancel":
                    self.cut_off(str(error), is_blameless=True)  # there is nothing to answer
                    raise
                self._outbox.put(
                    {"op": "answer", "id": message["id"], "error": reports.told(error)}
                )
        return {"taken": self._taken}

    def _take(self, message: dict[str, Json]) -> None:
        match op := message.get("op"):
            case "done":
                self._orders.end(shapes.read(shapes.Done, message, op))
            case "probed":
                self._orders.probed(shapes.read(shapes.Probed, message, "probe"))
            case "heard":
                self._requests.heard(shapes.read(shapes.Heard, message, "report").receipt)
            case "late":
                self._requests.late(shapes.read(shapes.Late, message, "report"))
            case "misfit":
                told = shapes.read(shapes.Misfit, message, "report")
                self.app.host.reject_result(told.effect_id, told.value, shorten(told.why, 500))
            case "cancel":
                id = shapes.read(shapes.Cancelling, message, op).id
                for scope in self._orders.scopes():
                    scope.cancel(id)
            case "close":
                self._tasks.spawn(self._close())
            case str() if op in self._requests.ops:
                self._serve(op, message)
            case _:
                raise Invalid(f"This site knows no op {shorten(repr(op), 60)}.")

    def _serve(self, op: str, message: dict[str, Json]) -> None:
        (shape, serve), size = self._requests.ops[op], len(to_json(message))
        request = shapes.read(shape, message)
        if (scope := self._orders.scope(request.within)) is None:
            raise Invalid("The code that asks for this has ended, so nothing was sent.")
        if request.id in scope.pending:
            raise Invalid(f"The request {request.id} is under way already.")
        if self._pending >= MOST_PENDING or self._pending_bytes + size > MOST_BYTES:
            raise Invalid(
                f"A session can have {MOST_PENDING:,} requests under way, of "
                f"{MOST_BYTES >> 20} MiB in all. Nothing was sent."
            )
        self._count(1, size)
        task = scope.start(request, functools.partial(serve, request)).task
        task.add_done_callback(lambda _: self._count(-1, -size))

    def _count(self, requests: int, size: int) -> None:
        self._pending, self._pending_bytes = self._pending + requests, self._pending_bytes + size

    async def _close(self) -> None:
        await self._requests.catch_up()
        self.app.host.stop()
