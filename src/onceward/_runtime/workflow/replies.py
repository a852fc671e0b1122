"""Waiting for the reply to an ask, which is in the stream of its message."""

import asyncio
import contextlib
import math
from collections.abc import Callable, Iterable, Iterator

from ..._core.messaging import message as rules
from ..._core.messaging import reply
from ..._core.messaging.message import Letter, Message, message_stream
from ..._core.records.types import Json
from ..ports import Caller
from ..store import Store
from ..stream import Stream

RECHECK = 1.0


def streams(store: Store, ids: Iterable[str]) -> list[Stream[Message]]:
    return [store.named(message_stream(id)) for id in ids]


async def read(store: Store, ids: Iterable[str]) -> list[Stream[Message]]:
    if asks := streams(store, ids):
        await store.read(asks)
    return asks


def has_ended(store: Store, id: str) -> bool:
    """By what this process remembers, so somebody must be keeping the stream."""
    return streams(store, [id])[0].state.finished


@contextlib.contextmanager
def watching(
    store: Store, asks: Iterable[Stream[Message]], then: Callable[[], None]
) -> Iterator[None]:
    """Meanwhile `then` is called at the end of each."""

    async def watch(ask: Stream[Message]) -> None:
        while not ask.state.finished:
            await store.changed(ask, 60 * RECHECK)
        then()

    tasks = [asyncio.create_task(watch(ask)) for ask in asks]
    try:
        yield
    finally:
        for task in tasks:
            task.cancel()


async def require_same(store: Store, letter: Letter) -> str:
    """Gives the letter's id."""
    id = letter.id(store.ledger.id)
    await store.refresh(found := streams(store, [id]))
    if found[0].head.log_id:
        rules.require_same(found[0].state, letter)
    return id


async def within(store: Store, caller: Caller, id: str, seconds: float) -> Json:
    """The reply. It raises if there will be none, or is none after so long."""
    (ask,), give_up = streams(store, [id]), store.lease.elapsed() + seconds
    caller.outwaits = seconds == math.inf
    await store.refresh([ask])
    while not (ask.state.finished or caller.gone) and (left := give_up - store.lease.elapsed()) > 0:
        await store.changed(ask, min(left, RECHECK))
        if ask.fault:
            await store.refresh([ask])
    what = rules.describe(message := ask.state)
    if not message.finished:
        raise reply.timed_out(what, id, message.shown_state)
    return reply.given(what, id, reply.outcome(message))
