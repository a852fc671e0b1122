"""One session's traffic: numbered messages in both directions, until the site says it is gone."""

import asyncio
import json
import random
import time
import uuid
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from pydantic_core import to_json

from ..._core.backoff import Backoff
from ..._core.errors import Error
from ..._core.messaging import wire
from ..._core.records.types import Json
from ..._tasks import elapsed
from .._credential import CredentialFile
from .._link import Link, Unanswered, seal
from .._values import encoded

TURNS = 8  # of the loop, in which the code that a message wakes gets to its next wait
SLOWEST_UPLOAD = 50_000  # bytes a second
ROOM = wire.MAX_PAYLOAD - 1000


@dataclass(slots=True, eq=False)
class Outgoing:
    text: bytes
    has_left: bool = False  # the site may have it
    taken_at: float | None = None


class Gone(Exception):
    """The site has ended the session."""


class Session:
    """`handle` takes each of the site's messages, and the time at which its `listen` left."""

    def __init__(
        self,
        link: Link,
        credential: CredentialFile,
        lease: float,
        handle: Callable[[Json, float], None],
    ) -> None:
        self.name = uuid.uuid4().hex
        self.is_open = False
        self.trouble: Unanswered | None = None  # since the site last answered
        self.answered_at = time.monotonic()
        self._link, self._credential, self._lease, self._handle = link, credential, lease, handle
        self._backoff = Backoff(0.05, min(lease / 4, 2.0))
        self._untaken: deque[Outgoing] = deque()
        self._taken = self._heard = 0
        self._news = asyncio.Event()

    def tell(self, message: Json) -> Outgoing:
        """Raises `Invalid` for what the site would refuse."""
        text = encoded([[message]], "The request")[2:-2]  # as deep as it lies in a `tell`
        wire.require_size(text, ROOM)
        self._untaken.append(outgoing := Outgoing(text))
        self._news.set()
        return outgoing

    def withdraw(self, outgoing: Outgoing) -> bool:
        if not outgoing.has_left and outgoing in self._untaken:
            self._untaken.remove(outgoing)
        return not outgoing.has_left

    async def run(self, opening: dict[str, Json]) -> None:
        """Raises `Gone`, or the error with which the site has refused it."""
        content = encoded({"session": self.name, **opening}, "The app's declarations")
        await self._patiently(lambda: self._post("open", content))
        self.is_open = True
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(self._keep_telling())
                group.create_task(self._keep_listening())
        except* (Gone, Error) as ended:
            raise ended.exceptions[0] from None

    async def _keep_telling(self) -> None:
        while True:
            await self._news.wait()
            self._news.clear()
            while self._untaken:
                await self._patiently(self.flush)

    async def flush(self) -> None:
        room = ROOM
        batch: list[bytes] = []
        for outgoing in self._untaken:
            if (room := room - len(outgoing.text) - 1) < 0 and batch:
                break
            outgoing.has_left = True
            batch.append(outgoing.text)
        head = to_json({"session": self.name, "heard": self._heard, "first": self._taken + 1})
        reply = await self._post("tell", b'%s,"messages":[%s]}' % (head[:-1], b",".join(batch)))
        while self._taken < reply["taken"]:
            self._untaken.popleft().taken_at = time.monotonic()
            self._taken += 1

    async def _keep_listening(self) -> None:
        while True:
            await self._patiently(self._listen)

    async def _listen(self) -> None:
        left = elapsed()
        reply = await self._post("listen", to_json({"session": self.name, "heard": self._heard}))
        for message in reply["messages"][self._heard + 1 - reply["first"] :]:
            self._heard += 1
            self._handle(message, left)
            for _ in range(TURNS):
                await asyncio.sleep(0)

    async def _post(self, operation: str, content: bytes) -> Json:
        request = seal(self._credential.current(), operation, "", "", content)
        headers = {"Onceward-Session": self.name}
        patience = self._lease if operation == "listen" else max(self._lease, 3.0)
        try:
            async with asyncio.timeout(patience + len(content) / SLOWEST_UPLOAD):
                answer = await self._link.post(f"/v1/{operation}", request, wire.REPLY, headers)
        except TimeoutError:
            raise Unanswered(f"No answer came from {self._link.site} in time.") from None
        self.trouble, self.answered_at = None, time.monotonic()
        reply = json.loads(answer.payload)
        if "gone" in reply:
            raise Gone(reply["gone"])
        return reply

    async def _patiently(self, attempt: Callable[[], Awaitable[object]]) -> None:
        failures = 0
        while True:
            try:
                await attempt()
                return
            except Unanswered as error:
                self.trouble, failures = error, failures + 1
                pause = self._backoff.after(failures) * random.uniform(0.5, 1)
                await asyncio.sleep(pause + error.retry_after * (not self.is_open))
