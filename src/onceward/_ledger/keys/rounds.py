"""Batching: whatever is asked while one request is under way shares the next."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from typing import Generic, TypeVar

Q = TypeVar("Q")
A = TypeVar("A")

MOST_ITEMS = 1000
# Less than a vault takes in one item, so that an item which it refuses for its size goes alone.
MOST_BYTES = 512 << 10


class Rounds(Generic[Q, A]):
    """`request` gives one answer for each item, in their order."""

    def __init__(
        self, request: Callable[[list[Q]], Awaitable[list[A]]], size: Callable[[Q], int]
    ) -> None:
        self._request = request
        self._size = size
        self._queue: deque[tuple[Sequence[Q], asyncio.Future[list[A]]]] = deque()
        self._task: asyncio.Task[None] | None = None

    async def ask(self, items: Sequence[Q]) -> list[A]:
        answers: list[A] = []
        for start in range(0, len(items), MOST_ITEMS):
            future: asyncio.Future[list[A]] = asyncio.Future()
            self._queue.append((items[start : start + MOST_ITEMS], future))
            if self._task is None or self._task.done():
                self._task = asyncio.create_task(self._serve())
            answers += await future
        return answers

    async def _serve(self) -> None:
        while batch := self._take():
            try:
                answers = iter(await self._request([item for items, _ in batch for item in items]))
            except Exception as error:
                for _, future in batch:
                    if not future.done():
                        future.set_exception(error)
                continue
            for items, future in batch:
                own = [next(answers) for _ in items]
                if not future.done():
                    future.set_result(own)
            await asyncio.sleep(0)  # the next link of each chain joins those who have waited

    def _take(self) -> list[tuple[Sequence[Q], "asyncio.Future[list[A]]"]]:
        batch: list[tuple[Sequence[Q], asyncio.Future[list[A]]]] = []
        count = size = 0
        while self._queue:
            items, future = self._queue[0]
            if not future.done():
                count, size = count + len(items), size + sum(map(self._size, items))
                if batch and (count > MOST_ITEMS or size > MOST_BYTES):
                    break
                batch.append((items, future))
            self._queue.popleft()
        return batch
