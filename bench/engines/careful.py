"""The saga by hand, for any engine that stores each state before it calls `advance` again.

A stored state is the intent to send its next call, and names the process that may send it. Any
other process must assume that it was sent. This relies on the earlier process being dead.
"""

import asyncio
import uuid
from typing import TypedDict

from bench.engines.scenario import ACTIONS, SETTLES_IN, TIMEOUT, UNDO, Outcome, Shop, kind_of
from onceward._lab.chaos.provider import Answer

PAUSE = 0.5
_PROCESS = uuid.uuid4().hex


class State(TypedDict):
    order: str
    calls: list[tuple[str, int | None]]  # still to make: an action, and the receipt that it undoes
    undos: list[tuple[str, int | None]]
    sends: int
    sender: str | None
    aborting: bool
    outcome: Outcome | None


def start(order: str) -> State:
    calls: list[tuple[str, int | None]] = [(action, None) for action in ACTIONS]
    return State(
        order=order, calls=calls, undos=[], sends=0, sender=None, aborting=False, outcome=None
    )


async def advance(shop: Shop, state: State) -> State:
    """Sends at most one request that has an effect."""
    if state["sender"] is None:
        return state | {"sender": _PROCESS}
    order, (action, undoes) = state["order"], state["calls"][0]
    kind = kind_of(order)
    id = f"{order}.{action}" if kind == "deduplicating" else f"{order}.{action}.{state['sends']}"
    if state["sender"] == _PROCESS or kind == "deduplicating":
        answer, settles_in = await shop.send(action, order, id, undoes), SETTLES_IN
    else:
        answer, settles_in = Answer("error"), TIMEOUT + SETTLES_IN
    if answer.status == "error" and kind == "blackbox":
        return state | {"outcome": "held"}
    if answer.status == "error" and kind != "deduplicating":
        if kind == "lookup":
            await asyncio.sleep(settles_in)
        ask = shop.lookup if kind == "lookup" else shop.void
        while (answer := await ask(action, order, id)).status == "error":
            await asyncio.sleep(PAUSE)
    if answer.status in ("busy", "error"):
        await asyncio.sleep(PAUSE)
    return _after(state, answer) | {"sender": _PROCESS}


def decided(state: State, status: str, receipt: int | None = None) -> State:
    """Goes on from a hold, once a person has found the call `done` or `absent`."""
    return _after(state | {"outcome": None, "sender": None}, Answer(status, receipt))


def _after(state: State, answer: Answer) -> State:
    (action, _), *rest = state["calls"]
    if answer.status == "declined":
        state = state | {"calls": state["undos"], "undos": [], "aborting": True}
    elif answer.status == "done":
        undo = [(UNDO[action], answer.receipt)] if action in UNDO else []
        state = state | {"calls": rest, "undos": undo + state["undos"]}
    if state["calls"]:
        return state | {"sends": state["sends"] + 1}
    return state | {"outcome": "aborted" if state["aborting"] else "committed"}
