"""Asks a site for replies. Those that are wanted at about the same time share a request."""

import asyncio
import json
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from .._core.messaging.message import Said
from .._core.messaging.wire import MOST_KEYS
from .._core.records.types import Json

GATHERING = 0.02

Request = Callable[[str, Json, str], Awaitable[tuple[Json, float]]]


class Word(NamedTuple):
    """Where an ask stands at the site."""

    state: str
    said: Said | None = None

    @property
    def has_ended(self) -> bool:
        return self.state in ("done", "discarded")

    @staticmethod
    def read(entry: Json) -> "Word":
        if entry["state"] != "done":
            return Word(entry["state"])
        return Word("done", Said(json.loads(entry.get("reply", "null")), entry.get("lacking")))


class _Batch:
    def __init__(self, fetch: Callable[["_Batch"], Awaitable[dict[str, Word]]]) -> None:
        self.keys: dict[str, None] = {}
        self.waiting = 0
        self.is_open = True
        self.words = asyncio.ensure_future(fetch(self))


class Replies:
    def __init__(self, request: Request) -> None:
        self._request = request
        self._latest: dict[str, _Batch] = {}
        self._under_way: set[asyncio.Future[dict[str, Word]]] = set()

    async def look(self, destination: str, key: str) -> Word:
        while not (word := await self._once(destination, key)):
            pass  # the answer had no room for it
        return word

    async def close(self) -> None:
        """Waits for the requests that nobody wants any more to unwind."""
        await asyncio.gather(*self._under_way, return_exceptions=True)

    async def _once(self, destination: str, key: str) -> Word | None:
        batch = self._latest.get(destination)
        if batch is None or not batch.is_open or len(batch.keys) >= MOST_KEYS:
            batch = self._latest[destination] = _Batch(lambda new: self._fetch(destination, new))
            self._under_way.add(batch.words)
            batch.words.add_done_callback(self._under_way.discard)
        batch.keys[key] = None
        batch.waiting += 1
        try:
            return (await asyncio.shield(batch.words)).get(key)
        finally:
            batch.waiting -= 1
            if not batch.waiting:
                batch.is_open = False
                batch.words.cancel()
                if self._latest.get(destination) is batch:
                    del self._latest[destination]

    async def _fetch(self, destination: str, batch: _Batch) -> dict[str, Word]:
        await asyncio.sleep(GATHERING)
        batch.is_open = False
        answer, _ = await self._request("replies", {"keys": [*batch.keys]}, destination)
        return {entry["key"]: Word.read(entry) for entry in answer["replies"]}
