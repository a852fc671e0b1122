"""The site's messages to one agent, each kept until that has heard it."""

import asyncio
from collections import deque
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from pydantic_core import from_json, to_json

from .._bus.remote import MOST_BYTES
from .._core.errors import Invalid
from .._core.messaging.wire import LARGEST_NUMBER, MAX_REPLY
from .._core.records.types import Json
from .._tasks import settle

LARGEST = MAX_REPLY // 2 - (1 << 16)  # its envelope may escape each of its characters


@dataclass(slots=True, eq=False)
class Outgoing:
    fields: dict[str, Json]
    size: int
    start_by: float | None  # by this process's monotonic clock
    has_left: bool = False  # a reply has carried it, so the agent may have it


class Outbox:
    def __init__(self, doubles: bool) -> None:
        self.size = 0  # of those that it has
        self._doubles = doubles
        self._heard = 0
        self._numbered: deque[Outgoing] = deque()
        self._new: dict[Outgoing, None] = {}  # which can still be withdrawn
        self._news: asyncio.Future[None] | None = None

    def put(
        self,
        fields: dict[str, Json],
        start_by: float | None = None,
    ) -> Outgoing:
        """Raises `Invalid` for one that the agent could not read, nor any after it."""
        if len(text := to_json(fields)) > LARGEST:
            raise Invalid(f"The site's {fields['op']} is larger than {LARGEST:,} bytes.")
        fields = _for_doubles(from_json(text)) if self._doubles else from_json(text)
        self._new[message := Outgoing(fields, len(text), start_by)] = None
        self.size += message.size
        self.wake()
        return message

    def withdraw(self, message: Outgoing) -> bool:
        """Whether the agent will never have it."""
        if message in self._new:
            del self._new[message]
            self.size -= message.size
        return not message.has_left

    def wake(self) -> None:
        if self._news:
            settle(self._news, None)

    def acknowledge(self, heard: int) -> None:
        if heard > self._heard + len(self._numbered):
            raise Invalid(f"The site has sent no message {heard}.")
        while self._heard < heard:
            self.size -= self._numbered.popleft().size
            self._heard += 1

    async def wait(self, seconds: float, until: "asyncio.Future[Any]") -> bool:
        """Until there is a message. False if a later listener has taken this one's place."""
        self.wake()
        news = self._news = asyncio.get_running_loop().create_future()
        patience = 0 if self._numbered or self._new else seconds
        await asyncio.wait([news, until], timeout=patience, return_when=asyncio.FIRST_COMPLETED)
        return news is self._news

    def take(self, asked_at: float) -> Json:
        """The reply to a `listen` that came at that time, and so had left its sender by then."""
        room = MOST_BYTES
        messages: list[Json] = []
        for message in (*self._numbered, *self._new):
            if (room := room - message.size) < 0 and messages:
                break
            if not message.has_left:
                del self._new[message]
                self._numbered.append(message)
                message.has_left = True
            within = (
                {} if message.start_by is None else {"start_within": message.start_by - asked_at}
            )
            messages.append(message.fields | within)
        return {"first": self._heard + 1, "messages": messages}

    def nothing(self) -> Json:
        return {"first": self._heard + 1, "messages": []}


def _for_doubles(value: Json) -> Json:
    if type(value) is int and abs(value) > LARGEST_NUMBER:
        is_kept = abs(value) < 10**21 and Decimal(repr(float(value))) == value
        return value if is_kept else str(value)
    if isinstance(value, dict):
        return {name: _for_doubles(item) for name, item in value.items()}
    return [_for_doubles(item) for item in value] if isinstance(value, list) else value
