"""A control: the same saga with plain retries, and no Onceward."""

import asyncio
import contextlib

from . import terms
from .client import Client, NoReply
from .provider import Answer, Request
from .script import Order

TRIES = 5


async def book(provider: Client, order: Order) -> str:
    """Returns `committed` or `aborted`."""
    receipts = {}
    for step in order.steps:
        answer = await _retried(provider, order, step, None)
        if answer.status != "done":
            break
        receipts[step] = answer.receipt
    else:
        return "committed"
    for step in reversed(receipts):
        await _retried(provider, order, terms.UNDOS[step], receipts[step])
    return "aborted"


async def _retried(provider: Client, order: Order, step: str, undoes: int | None) -> Answer:
    tool = terms.tool(order.kind, step)
    request = Request(tool, order.operation(step), order.id, undoes, step == order.declined)
    for _ in range(TRIES):
        with contextlib.suppress(NoReply):
            answer = await provider.asend(request, terms.TIMEOUT)
            if answer.status not in ("error", "busy"):
                return answer
        await asyncio.sleep(0.1)
    return Answer("error")
