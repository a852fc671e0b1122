"""Bridges the two ways in which a server asks a client something.

An old server sends a request of its own while the call waits. A new one replies `input_required`,
and the client calls again with the answers.

For a new client, a read's `input_required` and its answers simply pass. For a write, the client
gets the questions under the gateway's own `requestState`, and the server is called again once all
the answers are in.
"""

import asyncio
import contextlib
import secrets
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from typing import Any, NamedTuple

from mcp.shared.exceptions import MCPError
from mcp_types import INTERNAL_ERROR, INVALID_PARAMS
from mcp_types.methods import is_input_required

from ..._core.backoff import Backoff
from ..._core.errors import Error, NotSent
from ..._core.records.identity import same
from ..._core.records.types import Json
from ..._tasks import settle
from ..client.transports import Lost
from .clients import PATIENCE, Asker, Context, refusal
from .ongoing import Ongoing

MOST_ROUNDS = 100
BACKOFF = Backoff(0.1, 2.0)  # before a round that brings no answers
MOST_PARKED = 1000

Round = Callable[[Mapping[str, Json]], Awaitable[Json]]  # one request, with these answers


async def request(
    send: Round, answers: Json, asker: Asker | None, write: Ongoing | None = None
) -> Json:
    """Goes through a new server's rounds, for an old client and for every write.

    A server can act before it asks, so all of a write's rounds are one attempt. If they cannot be
    finished, the reply is the last `input_required`.
    """
    reply = await send(answers or {})
    for done in range(1, MOST_ROUNDS):
        asks: bool = is_input_required(reply)
        if not (asks and (write or (asker and asker.session))):
            break
        answers = {"requestState": reply["requestState"]} if reply.get("requestState") else {}
        try:
            if questions := reply.get("inputRequests"):
                answers["inputResponses"] = await _answers(questions, asker, write)
            elif answers:
                await asyncio.sleep(BACKOFF.after(done))
            else:
                break  # the server could not tell the next round from a second call
            if write:
                await write.resume()
        except (MCPError, ValueError, TimeoutError, Error):
            break
        try:
            reply = await send(answers)
        except NotSent as error:
            if asker is None:  # an error would end an undo for good
                raise Lost(f"A later round was not sent. {error}") from None
            break
    return reply


async def _answers(questions: Json, asker: Asker | None, write: Ongoing | None) -> dict[str, Json]:
    if asker is None:
        raise refusal("no client is there to be asked")
    if write:
        await write.pause()
    async with asyncio.timeout(PATIENCE):
        return await asker.ask_round(questions)


def unexpected() -> MCPError:
    return MCPError(
        INVALID_PARAMS,
        "No call waits for these answers: it has had them already, or has expired. If it was a "
        "write, it may have happened, and onceward_status can tell.",
    )


class Request(NamedTuple):
    """What every round of one call has in common."""

    token: str | None  # the name of its client's
    method: str
    asked: Json  # the name or the URI, the arguments, and the gateway's own entries of `_meta`

    @classmethod
    def of(cls, token: str | None, method: str, params: Mapping[str, Json]) -> "Request":
        meta = {k: v for k, v in (params.get("_meta") or {}).items() if k.startswith("onceward/")}
        asked = [params.get("name"), params.get("uri"), params.get("arguments") or {}, meta]
        return cls(token, method, asked)

    def matches(self, other: "Request") -> bool:
        return self == other and same(self.asked, other.asked)  # to Python, true equals 1


class _Parked:
    def __init__(self, asker: Asker, owner: Request, work: Coroutine[Any, Any, Json]) -> None:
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

    async def run(self, asker: Asker, owner: Request, work: Coroutine[Any, Any, Json]) -> Json:
        """Only a request that matches `owner` may resume it."""
        return await self._round(_Parked(asker, owner, work))

    def state_for(self, owner: Request, client: str) -> str | None:
        """Of the write that this call repeats, if that waits between two of its rounds.

        A client that has dropped a round starts again without its state, and is asked again.
        """
        for state, parked in self._parked.items():
            asker = parked.asker
            if asker.in_round and asker.profile.name == client and parked.owner.matches(owner):
                return state
        return None

    async def resume(self, context: Context, owner: Request, state: str, responses: Json) -> Json:
        parked = self._parked.get(state)
        if parked is None or not parked.owner.matches(owner):
            raise unexpected()
        del self._parked[state]
        if parked.expiry:
            parked.expiry.cancel()
        parked.asker.attach(context)
        for key, given in (responses or {}).items():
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
