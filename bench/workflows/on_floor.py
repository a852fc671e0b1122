"""The least that eight durable writes can cost: sealed, group-committed inserts, and no rules."""

import asyncio
import hmac
import secrets
import uuid
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import psycopg
from pydantic_core import to_json

from bench.workflows.contender import STEPS, Contender, Load, Round, expect

WRITES = 2 + 2 * len(STEPS)

_TABLE = """
CREATE TABLE log (
    stream text COLLATE "C", place bigint, event uuid NOT NULL, kind text NOT NULL,
    issued_at timestamptz NOT NULL DEFAULT now(), seal text NOT NULL, payload text NOT NULL,
    PRIMARY KEY (stream, place)
)"""
_INSERT = """
INSERT INTO log (stream, place, event, kind, seal, payload)
SELECT r->>0, (r->1)::bigint, (r->>2)::uuid, r->>3, r->>4, r->>5
FROM jsonb_array_elements(%s::jsonb) r"""


class _Floor:
    def __init__(self, connection: psycopg.AsyncConnection[Any]) -> None:
        self._connection = connection
        self._load = Load()
        self._key = hmac.new(secrets.token_bytes(32), digestmod="sha256")
        self._queue: list[tuple[tuple[Any, ...], asyncio.Future[None]]] = []
        self._flushing: asyncio.Task[None] | None = None

    async def _append(self, order: str, place: int, kind: str, previous: str) -> str:
        event, payload = str(uuid.uuid4()), to_json({"order": order}).decode()
        mac = self._key.copy()
        mac.update(f"{previous}\0{order}\0{place}\0{event}\0{kind}\0{payload}".encode())
        seal, durable = mac.hexdigest(), asyncio.Future[None]()
        self._queue.append(((order, place, event, kind, seal, payload), durable))
        self._flushing = self._flushing or asyncio.create_task(self._flush())
        await durable
        return seal

    async def _flush(self) -> None:
        while self._queue:
            batch, self._queue = self._queue, []
            await self._connection.execute(_INSERT, [to_json([row for row, _ in batch]).decode()])
            for _, durable in batch:
                durable.set_result(None)
        self._flushing = None

    async def _book(self, order: str) -> list[str]:
        seal, results = await self._append(order, 0, "begun", ""), []
        for number, name in enumerate(STEPS):
            seal = await self._append(order, 2 * number + 1, "intent", seal)
            results.append(self._load.step(name, order))
            seal = await self._append(order, 2 * number + 2, "observed", seal)
        await self._append(order, WRITES - 1, "committed", seal)
        return results

    async def round(self, concurrency: int, seconds: float) -> Round:
        return await self._load.on_tasks(self._book, concurrency, seconds)

    async def verify(self, workflows: int) -> None:
        self._load.verify(workflows)
        cursor = await self._connection.execute("SELECT count(*) FROM log")
        expect("stored records", (await cursor.fetchall())[0][0], WRITES * workflows)


@asynccontextmanager
async def contender(url: str) -> AsyncIterator[Contender]:
    async with await psycopg.AsyncConnection.connect(url, autocommit=True) as connection:
        await connection.execute(_TABLE)
        yield _Floor(connection)
