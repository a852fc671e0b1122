"""Bridges the two ways in which a server asks a client something.

An old server sends a request of its own while the call waits. A new one replies `input_required`,
and the client calls again with the answers.
"""

import asyncio
import contextlib
import secrets
from collections.abc import Coroutine, Mapping
from typing import Any

from mcp.shared.exceptions import MCPError
from mcp_types import INTERNAL_ERROR, INVALID_PARAMS
from mcp_types.methods import is_input_required

from .._core.errors import NotSent
from .._core.records import Json
from .._runtime.tasks import settle
from .clients import PATIENCE, Asker, Context
from .link import Link

MOST_ROUNDS = 10
PAUSE = 0.1  # before a round that brings no answers
MOST_PARKED = 1000


async def request(
    link: Link, method: str, params: Mapping[str, Json], asker: Asker | None, schema: Json = None
) -> Json:
    """Goes through a new server's rounds for an old client.

    If they cannot be finished the last `input_required` stands, since that is all that happened.
    """
    reply = await link.request(method, params, asker, schema)
    for _ in range(MOST_ROUNDS):
        if not (link.modern and asker and asker.session and is_input_required(reply)):
            break
        try:
            answers = await _answers(asker, reply)
        except (MCPError, ValueError):
            break
        if not answers:  # the server could not tell the next round from a second call
            break
        try:
            reply = await link.request(method, {**params, **answers}, asker, schema)
        except NotSent:
            break
    return reply


async def _answers(asker: Asker, reply: Json) -> dict[str, Json]:
    answers = {"requestState": reply["requestState"]} if reply.get("requestState") else {}
    for key, question in (reply.get("inputRequests") or {}).items():
        params = question.get("params") or {}
        if params.get("mode") == "url":
            params = {"elicitationId": secrets.token_hex(8), **params}
        answer = await asker.ask(question.get("method"), params)
        answers.setdefault("inputResponses", {})[key] = answer
    if "inputResponses" not in answers:
        await asyncio.sleep(PAUSE)
    return answers


def unexpected() -> MCPError:
    why = "No call waits for these answers: it has had them already, or has expired."
    return MCPError(INVALID_PARAMS, why)


class _Parked:
    def __init__(self, asker: Asker, owner: object, work: Coroutine[Any, Any, Json]) -> None:
        self.asker, self.owner = asker, owner
        self.woken = asyncio.Event()
        asker.asked = self.woken.set
        self.task = asyncio.create_task(work)
        self.task.add_done_callback(lambda _: self.woken.set())
        self.expiry: asyncio.TimerHandle | None = None

    def end(self) -> None:
        self.asker.leave()
        if not self.task.cancel():
            with contextlib.suppress(asyncio.CancelledError):
                self.task.exception()  # or asyncio would report it as overlooked


class Parking:
    """Keeps a new client's call waiting while the client is asked."""

    def __init__(self) -> None:
        self.mark = f"onceward-{secrets.token_hex(4)}:"  # starts the `requestState` that it gives
        self._parked: dict[str, _Parked] = {}

    async def run(self, asker: Asker, owner: object, work: Coroutine[Any, Any, Json]) -> Json:
        """Only a request with an equal `owner` may resume it."""
        return await self._round(_Parked(asker, owner, work))

    async def resume(self, context: Context, owner: object, params: Mapping[str, Json]) -> Json:
        parked = self._parked.get(params["requestState"])
        if parked is None or parked.owner != owner:
            raise unexpected()
        del self._parked[params["requestState"]]
        if parked.expiry:
            parked.expiry.cancel()
        parked.asker.attach(context)
        for key, given in (params.get("inputResponses") or {}).items():
            if key in parked.asker.questions:
                settle(parked.asker.questions[key][1], given)
        return await self._round(parked)

    async def _round(self, parked: _Parked) -> Json:
        asker, stays = parked.asker, False
        try:
            while True:
                parked.woken.clear()
                questions = {
                    k: q for k, (q, answer) in asker.questions.items() if not answer.done()
                }
                if questions or parked.task.done():
                    break
                await parked.woken.wait()
            if asker.channel:
                await asker.channel.flush()
            if not questions:
                return parked.task.result()
            if len(self._parked) >= MOST_PARKED:
                raise MCPError(INTERNAL_ERROR, f"{MOST_PARKED:,} calls wait for answers already.")
            state, stays, asker.channel = self.mark + secrets.token_urlsafe(24), True, None
            self._parked[state] = parked
            parked.expiry = asyncio.get_running_loop().call_later(PATIENCE, self._expire, state)
            return {
                "resultType": "input_required",
                "inputRequests": questions,
                "requestState": state,
            }
        finally:
            if not stays:
                parked.end()

    def _expire(self, state: str) -> None:
        if parked := self._parked.pop(state, None):
            parked.end()

    def close(self) -> None:
        for state in list(self._parked):
            self._expire(state)
